"""`ovdebug explain`."""

from dataclasses import asdict
from difflib import get_close_matches
from typing import Annotated

import typer

from ovdebug.cli import options
from ovdebug.errors import OvdebugError
from ovdebug.report.causes import CAUSES, ORIGINS, VERDICTS
from ovdebug.report.console import show_json, show_text
from ovdebug.report.glossary import TERMS
from ovdebug.report.tables import table, wrap

_HEADINGS = {"examples": "Typical", "confirmed_by": "How it is confirmed", "what_to_do": "What to do"}


def explain(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[CAUSE]", help="A cause, verdict or term. Default: list them.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Say what a cause means, and what to do about it."""
    entries = _entries()
    if not words:
        causes = table([(f"  {name}", one.meaning) for name, one in CAUSES.items()])
        others = wrap(", ".join(name for name in entries if name not in CAUSES), "  ", "  ")
        return show_json(entries) if as_json else show_text(f"Causes:\n{causes}\n\nVerdicts and terms:\n{others}")
    names, asked = {_spelt(name): name for name in entries}, _spelt(" ".join(words))
    ends = [name for name in names if asked in name.split()]
    if (name := names.get(ends[0] if asked not in names and len(ends) == 1 else asked)) is None:
        nearest = ", ".join(names[one] for one in get_close_matches(asked, names, cutoff=0))
        raise OvdebugError(
            f"{' '.join(words)!r} is no cause or term. Closest: {nearest}. `ovdebug explain` lists them."
        )
    entry = entries[name]
    if as_json:
        return show_json({"name": name, **entry})
    parts = [wrap(entry[key], f"{heading}: ", "  ") for key, heading in _HEADINGS.items() if key in entry]
    show_text("\n\n".join([wrap(entry["meaning"], f"{name}: ", "  "), *parts]))


def _entries() -> dict[str, dict[str, str]]:
    meanings = {str(name): f"as an origin, the fault lies in {who}." for name, who in ORIGINS.items()}
    meanings |= {name: f"{meaning}." for name, meaning in TERMS.items()}
    causes = {str(name): asdict(one) for name, one in CAUSES.items()}
    others = {name: {"meaning": meaning} for name, meaning in (VERDICTS | meanings).items()}
    return causes | {name: entry for name, entry in others.items() if name not in causes}


def _spelt(name: str) -> str:
    return " ".join(name.lower().replace("-", " ").replace("_", " ").strip(" ,:").split())
