"""`ovdebug check`."""

from pathlib import Path
from typing import Annotated

import typer

from ovdebug.cli import options, pages
from ovdebug.cli.diagnose import MaxKl
from ovdebug.cli.help import HelpAll
from ovdebug.errors import Interrupted, OvdebugError
from ovdebug.files import write_text
from ovdebug.report.console import progress, say, show_json, show_text
from ovdebug.sweep.scope import BUDGET


def _check_junit(path: Path | None) -> Path | None:
    """An IR is an .xml too."""
    if path is not None and (path.is_dir() or (path.exists() and b"<testsuite" not in _start_of(path))):
        raise OvdebugError(f"{path} exists and is no JUnit report. Give --junit a name such as junit.xml.")
    return path


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1024) or b"<testsuite"


def check(
    model: options.Model,
    device: options.Device = "CPU",
    properties: options.Property = None,
    reference: Annotated[
        str | None, typer.Option(metavar="REF", help="The original model or another export, to check this export too.")
    ] = None,
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="How long to search.")] = BUDGET,
    seed: Annotated[int, typer.Option(metavar="N", help="Chooses the prompts and the adapter.")] = 0,
    features: Annotated[
        int | None,
        typer.Option(metavar="N", help="How many optional features to combine in one test. 0 tries only the defaults."),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="Leave out what has this in its name. Repeatable."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder for the findings. Default: ovdebug-findings.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Also fail on features that are off by default.")] = False,
    partial: Annotated[bool, typer.Option("--partial", help="Exit with 0 although not all was tried.")] = False,
    max_kl: MaxKl = None,
    weights: options.Weights = None,
    trust_remote_code: options.Trust = False,
    release: options.Release = None,
    python: options.Python = None,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE", callback=_check_junit, help="Also write a JUnit report.")
    ] = None,
    html: options.Html = None,
    as_json: options.Json = False,
    help_all: HelpAll = False,
) -> None:
    """Search for faults, without a prompt that is known to fail."""
    from ovdebug.report import sweep
    from ovdebug.sweep.check import check_model

    interruption = None
    try:
        with progress() as doing:
            result = check_model(
                model,
                device,
                reference=reference,
                budget=budget,
                seed=seed,
                features=features,
                skip=skip or (),
                out=out,
                strict=strict,
                max_kl=max_kl,
                weights=weights,
                trust_remote_code=trust_remote_code,
                release=release,
                python=python,
                progress=doing,
                **options.parse_properties(properties),
            )
    except Interrupted as raised:
        result, interruption = raised.result, raised
    show_json(result) if as_json else show_text(result)
    if junit:
        write_text(junit, sweep.junit(result, partial))
        say(f"wrote {junit}")
    if html:
        pages.write_check(html, result)
    raise interruption or typer.Exit(0 if result.healthy or (partial and result.verdict == "incomplete") else 1)
