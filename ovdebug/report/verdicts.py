"""A diagnosis's verdict in words: what it rests on, and what it does not cover."""

from dataclasses import dataclass

from ovdebug.checks.coverage import Compared, Missed, NoOracle
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.report.coverage import sentences
from ovdebug.text import counted

# These need no sentence.
_ROUTINE = (Compared.WHOLE, Compared.UNUSED, NoOracle.SELF_REFERENCE)


@dataclass(frozen=True)
class Caveats:
    """Each holds the one before."""

    gaps: tuple[str, ...]
    unchecked: tuple[str, ...]
    notes: tuple[str, ...]


def caveats(result: Diagnosis) -> Caveats:
    is_case, entries = result.calls_checked is not None, [x for x in result.coverage if x.reason not in _ROUTINE]
    # Where a lone prompt has a fault, it goes without saying that the diagnosis ended there.
    entries = [one for one in entries if is_case or one.reason != Missed.AFTER_FAULT]
    gaps, others = (sentences((x for x in entries if x.is_gap == wanted), is_case) for wanted in (True, False))
    itself = sentences((one for one in result.coverage if one.reason == NoOracle.SELF_REFERENCE), False)
    itself = () if _is_of_text(result) else itself
    return Caveats(gaps, (*others, *gaps), tuple(dict.fromkeys([*itself, *result.remarks, *others, *gaps])))


def headline(result: Diagnosis) -> str:
    """Return the first line of a diagnosis that is not faulty."""
    if result.verdict == "incomplete":
        return "Incomplete: no fault was found, but not all was compared. --partial accepts that."
    tie = " The texts differ by a near tie, which is not a bug." if result.findings else ""
    if any(one.is_tolerated for one in result.findings):
        tie = " Rounding makes it differ from the reference, which is not a bug."
    if _is_of_text(result):
        tie = " It has a near tie, which is not a bug." * bool(result.findings)
        return f"Healthy as far as checked: this model can give that reply.{tie}"
    if result.self_reference:
        unchecked = "The export itself was not checked."
        return f"Healthy as far as checked: no fault in the calls, the device or the settings. {unchecked}{tie}"
    is_narrow = any(not one.checked or one.reason not in (*_ROUTINE, Compared.USER_LIMIT) for one in result.coverage)
    return f"Healthy{' as far as checked' if is_narrow else ''}: no fault found.{tie}"


def extent(result: Diagnosis) -> str:
    """Say how much was compared."""
    calls = "" if result.calls_checked is None else f"{counted(result.calls_checked, 'call')}; "
    calls += f"in call {result.call}, " * (
        (result.calls_checked or 0) > 1 and result.call is not None and not result.stages
    )
    tokens = f"{counted(result.tokens_checked, 'token')}, " if result.tokens_checked else ""
    weights = f", {counted(result.weights_checked, 'weight tensor')}" if result.weights_checked else ""
    if _is_of_text(result):
        return f"{calls}{tokens}each against the model's logits in f32"
    if result.stages:
        stages = counted(sum(one.verdict != "not checked" for one in result.stages), "stage")
        return f"{calls}{tokens}{stages} of {len(result.stages)}{weights}"
    if result.mean_kl is None:
        layers = f"{counted(len(result.layers), 'layer')}{weights}, " if result.layers or weights else ""
        return calls + ("no values" if result.distance is None else f"{layers}outputs within {result.distance:.1g}")
    share = f" ({result.paired:.0%} paired)" if result.paired is not None and result.paired < 1 else ""
    steps, rest = counted(len(result.steps), "step"), f"{weights}, mean KL {result.mean_kl:.2g}"
    if not result.layers:
        is_part = result.steps and result.tokens_checked and len(result.steps) < result.tokens_checked
        rest += f" over the reference's first {counted(len(result.steps), 'token')}" if is_part else ""
        return f"{calls}the logits of {tokens.removesuffix(', ') or steps}{rest}"
    return f"{calls}{tokens}{counted(len(result.layers), 'layer')}{share} over {steps}{rest}"


def _is_of_text(result: Diagnosis) -> bool:
    return not result.steps and any(one.reason == Compared.AS_TEXT for one in result.coverage)


def beyond(result: Diagnosis) -> str:
    """Say what no diagnosis of these inputs can speak for."""
    inputs = "other inputs" if result.mean_kl is None and not result.actual else "other prompts, longer replies"
    return f"{inputs}, and devices or settings other than these"
