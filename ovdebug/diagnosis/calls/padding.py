"""A fault that needs a batch: is it in how the IR treats a padded row?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ovdebug.checks.causes import Cause
from ovdebug.checks.precision import AGREEMENT
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model.layers import survey
from ovdebug.diagnosis.proof import test
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import STEPPER, Setup
from ovdebug.graph.language import language_inputs
from ovdebug.graph.layers import Point
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.judge import Attempt
from ovdebug.kinds.text.baseline import Baseline
from ovdebug.kinds.text.requests import Request, requests
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.runners.probe import ForwardPass

_STEPS = 2
# A padded token sees nothing but padding, however much of it there is and whatever follows.
_SHORT_ROW = 8
_DOING = "Running the IR on a padded row"


@dataclass(frozen=True)
class Padded:
    """What `count` masked tokens before a row do to its logits, without GenAI on the CPU in f32."""

    count: int
    gap: Gap
    # Whether it matters which tokens those are.
    is_seen: bool = False


def ask_of_batching(baseline: Baseline, prompts: Sequence[Request]) -> Finding | None:
    """These prompts were asked one by one. Would the shortest still give numbers in a batch with the others?"""
    rows = sorted(map(baseline.ids, prompts), key=len)
    if not (count := min(len(rows[-1]) - len(rows[0]), _SHORT_ROW)):
        return None
    probe, passes, logits = _try_padding(baseline, rows[0][:_SHORT_ROW], [], count)
    alone, padded, other = logits
    proof = test(_has_nan, padded, ("leaving the padding out", alone), ("padding with other tokens", other))
    if proof.after or not proof.before:
        return None
    module = baseline.lab.compute(_DOING, first_to_differ, probe, *passes[:2])
    facts = Padded(count, Gap.of_logits(padded, alone))
    return Finding("overflow", facts, proof=proof, layer=module, setting="batch", origin="export", rank=Rank.RISK)


def _has_nan(logits: list[np.ndarray]) -> bool:
    return not np.isfinite(logits).all()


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
    finding = finding.adding(Padded(count, gap, Gap.of_logits(other, padded).distance > AGREEMENT))
    if gap.distance <= AGREEMENT:
        return finding
    module = baseline.lab.compute(_DOING, first_to_differ, probe, *passes[:2])
    cause: Cause = "overflow" if not gap.finite else "layer" if module else "state"
    return replace(finding, cause=cause, layer=module, origin="export")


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
