"""Conditions that stop a run after the step that meets them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ovdebug.debugger.arguments import parse_count, parse_text, parse_token, unquoted
from ovdebug.debugger.expressions import Scope
from ovdebug.debugger.references import StepReference
from ovdebug.debugger.timeline import Timeline
from ovdebug.errors import OvdebugError
from ovdebug.runners.step import Step
from ovdebug.text import counted, listing
from ovdebug.tokens.logits import best_token

KINDS = ("step", "token", "text", "nan", "inf", "margin", "mismatch", "divergence", "if")


@dataclass(frozen=True, slots=True)
class Breakpoint:
    """`reason` says why the step that has just run meets the condition, or gives None."""

    condition: str
    reason: Callable[[Step], str | None]


def parse_breakpoint(text: str, timeline: Timeline, reference: StepReference, scope: Scope) -> Breakpoint:
    """Read a condition, refusing one that could never be met."""
    match text.split(maxsplit=1):
        case ["step", number] | [number] if number.isdecimal():
            index = parse_count(number, least=0)
            return Breakpoint(f"step {index}", lambda step: "reached" if step.index == index else None)
        case ["token", token]:
            ids = _token_ids(parse_token(token), timeline)
            return Breakpoint(text, lambda step: step.label if step.token_id in ids else None)
        case ["text", quoted] if wanted := parse_text(quoted):
            return Breakpoint(text, lambda step: "completed" if _completes(wanted, step, timeline) else None)
        case ["nan" | "inf"]:
            return Breakpoint("NaN or Inf", lambda _: _non_finite(timeline))
        case ["margin", number] if (limit := _number(number)) > 0:
            # A margin of NaN is not known to be wide enough.
            return Breakpoint(text, lambda step: None if step.margin >= limit else f"the margin is {step.margin:.3g}")
        case ["mismatch", *pattern]:
            names = timeline.resolve(unquoted(pattern[0])) if pattern else None
            return Breakpoint(text, lambda _: _mismatch(names, timeline, reference))
        case ["divergence"]:
            return Breakpoint(text, lambda step: _divergence(step, timeline, reference))
        case ["if", expression]:
            scope.check(expression)
            return Breakpoint(text, lambda _: "it is true" if scope.holds(expression) else None)
    raise OvdebugError(
        f"{text!r} is no condition. Use step N, token TOKEN, text TEXT, nan, margin X (above 0), mismatch [NAME], "
        "divergence or if EXPRESSION."
    )


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _token_ids(token: int | str, timeline: Timeline) -> set[int]:
    stepper = timeline.stepper
    if isinstance(token, str):
        spellings = {text.encode(errors="surrogatepass") for text in (token, f" {token}")}
        if token and (ids := {i for i in range(len(stepper.vocabulary)) if stepper.vocabulary.piece(i) in spellings}):
            return ids
        raise OvdebugError(f"No token is {token!r}. `break text TEXT` stops at text that spans several.")
    return {stepper.token_id(token)}


def _completes(wanted: str, step: Step, timeline: Timeline) -> bool:
    reply = "".join(one.text for one in timeline.stepper.steps)
    return bool(step.text) and wanted in reply[-(len(step.text) + len(wanted) - 1) :]


def _non_finite(timeline: Timeline) -> str | None:
    if timeline.non_finite is None:
        return None
    timeline.current = timeline.non_finite.event.name
    return str(timeline.non_finite)


def _mismatch(names: list[str] | None, timeline: Timeline, reference: StepReference) -> str | None:
    results = reference.compare(timeline.stepper.run, timeline.fed, timeline.tensors(names or timeline.names))
    if not (wrong := [name for name, result in results.items() if not result.comparison]):
        if lacking := [name for name in names or () if name not in results]:
            raise OvdebugError(f"{reference.name} has no {listing(lacking, 3)}. Name only what it has.")
        return None
    timeline.current = wrong[0]
    count = f"{len(wrong)} of {counted(len(results), 'tensor')}"
    return f"{count} differ, first {wrong[0]}: {results[wrong[0]].comparison.summary}"


def _divergence(step: Step, timeline: Timeline, reference: StepReference) -> str | None:
    expected = reference.compare(timeline.stepper.run, timeline.fed, timeline.tensors(["logits"]))["logits"].expected
    ours, theirs = best_token(step.logits), best_token(expected.array().reshape(-1))
    if ours == theirs:
        return None
    timeline.current, label = "logits", step.vocabulary.label
    return f"the model prefers {label(ours)}, the reference {label(theirs)}"
