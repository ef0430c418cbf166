"""A fault that needs a batch: is it in how the IR treats a padded row?"""

from dataclasses import replace

import numpy as np

from ovdebug.diagnosis.calls.differences import Attempt
from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.layers import survey
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import STEPPER, Setup
from ovdebug.graph.language import language_inputs
from ovdebug.graph.layers import Point
from ovdebug.kinds.gap import AGREEMENT, Gap
from ovdebug.kinds.text.plainest import Plainest
from ovdebug.kinds.text.requests import Request, requests
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.runners.probe import ForwardPass

_STEPS = 2
_DOING = "Running the IR on a padded row"


def refine(plainest: Plainest, attempt: Attempt, request: Request, finding: Finding) -> Finding:
    """Feed the IR the row as a batch pads it, with the right mask and positions, and without GenAI."""
    rows = [
        one for one in requests(attempt.setup, attempt.workload, plainest.own, []) if one.place == len(attempt.before)
    ]
    ids, tokens = plainest.ids(request), ((request.answer and request.answer.tokens) or [])[: _STEPS - 1]
    if not (count := max(len(plainest.ids(one)) for one in rows) - len(ids)):
        return finding
    probe, lab = Setup(STEPPER, plainest.pipeline.model, "CPU", FULL_PRECISION), plainest.lab
    pad = max(plainest.tokenizer.get_pad_token_id(), 0)
    alone, padded, other = (_passes(ids, tokens, padding) for padding in ([], [pad] * count, [pad + 1] * count))
    logits = [lab.compute(_DOING, survey.replay, probe, passes, None, set()) for passes in (alone, padded, other)]
    gap = Gap.of_logits(logits[1], logits[0])
    if gap.distance <= AGREEMENT:
        return replace(
            finding, evidence=(*finding.evidence, "The IR itself treats a padded row rightly, on the CPU in f32.")
        )
    module = lab.compute(_DOING, first_to_differ, probe, alone, padded)
    evidence = [f"Without GenAI, on the CPU in f32, {count} masked tokens before this row give {gap}."]
    if not gap.finite:
        summary = "a batch's padding makes values that are not finite"
    elif Gap.of_logits(logits[2], logits[1]).distance > AGREEMENT:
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
        advice="Generate one prompt a call, and export the model again: the fault is in the IR.",
        layer=module,
        origin="export",
    )


def first_to_differ(bench: Bench, setup: Setup, alone: list[ForwardPass], padded: list[ForwardPass]) -> str | None:
    """Return the first module whose values for the real tokens change with the padding, or are not finite."""
    probe, known, found = survey.open_probe(bench, setup), {}, []

    def keep(one: ForwardPass, _: object, point: Point, values: np.ndarray) -> None:
        known[one.step, point] = values.swapaxes(0, point.token_axis or 0)

    def compare(one: ForwardPass, _: object, point: Point, values: np.ndarray) -> None:
        expected = known.pop((one.step, point))
        real = values.swapaxes(0, point.token_axis or 0)[-len(expected) :]
        if real.shape == expected.shape and np.isfinite(expected).all():
            is_off = not np.isfinite(values).all() or Gap.of_outputs([real], [expected]).distance > AGREEMENT
            found.extend([point.layers[0].module] * is_off)

    probe.run(alone, observe=keep)
    probe.run(padded, observe=compare)
    return found[0] if found else None


def _passes(ids: list[int], tokens: list[int], padding: list[int]) -> list[ForwardPass]:
    passes, length = [], 0
    for step, fed in enumerate([[*padding, *ids], *([token] for token in tokens)]):
        inputs = language_inputs(fed, length)
        inputs["attention_mask"][:, : len(padding)] = 0
        inputs["position_ids"] = np.maximum(inputs["position_ids"] - len(padding), 0)
        passes.append(ForwardPass(step, inputs))
        length += len(fed)
    return passes
