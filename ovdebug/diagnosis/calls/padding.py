"""A fault that needs a batch: is it in how the IR treats a padded row?"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ovdebug.checks.precision import AGREEMENT
from ovdebug.diagnosis.calls.differences import Attempt
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model.layers import survey
from ovdebug.diagnosis.proof import Proof
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import STEPPER, Setup
from ovdebug.graph.language import language_inputs
from ovdebug.graph.layers import Point
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.text.baseline import Baseline
from ovdebug.kinds.text.requests import Request, requests
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.runners.probe import ForwardPass

_STEPS = 2
# A padded token sees nothing but padding, however much of it there is and whatever follows.
_SHORT_ROW = 8
_DOING = "Running the IR on a padded row"
_NOT_FINITE = "a batch's padding makes values that are not finite"
_ADVICE = "Generate one prompt a call, and export the model again: the fault is in the IR."


def ask_of_batching(baseline: Baseline, prompts: Sequence[Request]) -> Finding | None:
    """These prompts were asked one by one. Would the shortest still give numbers in a batch with the others?"""
    rows = sorted(map(baseline.ids, prompts), key=len)
    if not (count := min(len(rows[-1]) - len(rows[0]), _SHORT_ROW)):
        return None
    probe, passes, logits = _try_padding(baseline, rows[0][:_SHORT_ROW], [], count)
    alone, padded, other = (not np.isfinite(one).all() for one in logits)
    if alone or not padded:
        return None
    module = baseline.lab.compute(_DOING, first_to_differ, probe, *passes[:2])
    evidence = (
        "The prompts differ in length, so a batch pads the shorter. They were asked one by one.",
        f"Without GenAI, on the CPU in f32, {count} masked tokens before a row make its logits NaN or Inf.",
    )
    return Finding(
        "overflow",
        f"{_NOT_FINITE}, first in {module}" if module else _NOT_FINITE,
        evidence,
        _ADVICE,
        proof=Proof.of_signs("leaving the padding out", "padding with other tokens", padded, alone, other),
        layer=module,
        setting="batch",
        origin="export",
        rank=Rank.RISK,
    )


def refine(baseline: Baseline, attempt: Attempt, request: Request, finding: Finding) -> Finding:
    """Feed the IR the row as a batch pads it, with the right mask and positions, and without GenAI."""
    rows = [
        one for one in requests(attempt.setup, attempt.workload, baseline.own, []) if one.place == len(attempt.before)
    ]
    ids, tokens = baseline.ids(request), ((request.answer and request.answer.tokens) or [])[: _STEPS - 1]
    if not (count := max(len(baseline.ids(one)) for one in rows) - len(ids)):
        return finding
    probe, passes, (alone, padded, other) = _try_padding(baseline, ids, tokens, count)
    gap = Gap.of_logits(padded, alone)
    if gap.distance <= AGREEMENT:
        return replace(
            finding, evidence=(*finding.evidence, "The IR itself treats a padded row rightly, on the CPU in f32.")
        )
    module = baseline.lab.compute(_DOING, first_to_differ, probe, *passes[:2])
    evidence = [f"Without GenAI, on the CPU in f32, {count} masked tokens before this row give {gap}."]
    if not gap.finite:
        summary = _NOT_FINITE
    elif Gap.of_logits(other, padded).distance > AGREEMENT:
        summary = "attention sees a batch's padding"
        evidence.append("Other tokens in the padding change the result, although the mask hides them.")
    else:
        summary = "positions count a batch's padding"
        evidence.append("Other tokens in the padding change nothing, so it acts only by its length.")
    return replace(
        finding,
        cause="overflow" if not gap.finite else "layer" if module else "state",
        summary=f"{summary}, first in {module}" if module else summary,
        evidence=(*finding.evidence, *evidence),
        advice=_ADVICE,
        layer=module,
        origin="export",
    )


def first_to_differ(bench: Bench, setup: Setup, alone: list[ForwardPass], padded: list[ForwardPass]) -> str | None:
    """Return the first module whose values for the real tokens change with the padding, or are not finite."""
    probe = survey.open_probe(bench, setup)
    known: dict[tuple[int, Point], np.ndarray] = {}
    found = []

    def keep(one: ForwardPass, _: object, point: Point, values: np.ndarray) -> None:
        known[one.step, point] = values.swapaxes(0, point.token_axis or 0)

    def compare(one: ForwardPass, _: object, point: Point, values: np.ndarray) -> None:
        expected = known.pop((one.step, point))
        real = values.swapaxes(0, point.token_axis or 0)[-len(expected) :]
        if real.shape == expected.shape and np.isfinite(expected).all():
            is_off = not np.isfinite(values).all() or Gap.of_outputs([real], [expected]).distance > AGREEMENT
            if is_off:
                found.append(point.layers[0].module)

    probe.run(alone, observe=keep)
    probe.run(padded, observe=compare)
    return found[0] if found else None


def _try_padding(
    baseline: Baseline, ids: list[int], tokens: list[int], count: int
) -> tuple[Setup, list[list[ForwardPass]], list[list[np.ndarray]]]:
    """Run a row alone, after `count` padding tokens, and after as many other tokens that are masked too."""
    probe = Setup(STEPPER, baseline.pipeline.model, "CPU", FULL_PRECISION)
    pad = max(baseline.tokenizer.get_pad_token_id(), 0)
    other = pad - 1 if pad else 1
    passes = [_passes(ids, tokens, padding) for padding in ([], [pad] * count, [other] * count)]
    return probe, passes, [baseline.lab.compute(_DOING, survey.replay, probe, one, None, set()) for one in passes]


def _passes(ids: list[int], tokens: list[int], padding: list[int]) -> list[ForwardPass]:
    passes, length = [], 0
    for step, fed in enumerate([[*padding, *ids], *([token] for token in tokens)]):
        inputs = language_inputs(fed, length)
        inputs["attention_mask"][:, : len(padding)] = 0
        inputs["position_ids"] = np.maximum(inputs["position_ids"] - len(padding), 0)
        passes.append(ForwardPass(step, inputs))
        length += len(fed)
    return passes
