"""Results as fragments for Jupyter: no script, and colours that work on a light and on a dark theme."""

from typing import Any

from ovdebug.checks.comparison import Comparison
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.report.html.diagnoses import diagnosis_page
from ovdebug.report.html.picture import picture
from ovdebug.report.html.rendering import templates
from ovdebug.runners.step import Step
from ovdebug.tensors.preview import Preview
from ovdebug.traces.results import Diff, Pair

_LISTED = 8


def fragment(result: object) -> str:
    macros: Any = templates().get_template("notebook.html").module
    match result:
        case Preview():
            drawn = None if result.thumbnail is None else picture(result.thumbnail, result.shape)
            return str(macros.preview(result, drawn))
        case Comparison():
            return str(macros.comparison(result))
        case Step():
            return str(macros.step(result, result.top()))
        case Diff():
            return str(macros.diff(result, _first_mismatches(result)))
        case Diagnosis():
            return str(macros.diagnosis(diagnosis_page(result, with_layers=False)))
    raise TypeError(f"{type(result).__name__} has no HTML.")


def _first_mismatches(result: Diff) -> list[Pair]:
    first: dict[str, Pair] = {}
    for pair in result.mismatches:
        first.setdefault(pair.name, pair)
    return list(first.values())[:_LISTED]
