"""`ovdebug env`."""

from ovdebug.cli import options
from ovdebug.report.console import show_json, show_text


def env(as_json: options.Json = False) -> None:
    """Print devices, drivers and versions for a bug report."""
    from ovdebug.report.tables import table
    from ovdebug.runners.environment import describe_environment

    found = describe_environment()
    if as_json:
        return show_json(found)
    show_text(table([("system", found.system), *found.versions.items()]))
    for device, facts in found.devices.items():
        show_text(f"\n{device}\n" + table([(f"  {key}", value) for key, value in facts.items()]))
    for warning in found.warnings:
        show_text(f"\n!! {warning}")
