"""What a diagnosis shows beside its findings."""

from collections.abc import Sequence

import numpy as np

from ovdebug.diagnosis.model.layers.probed import ProbedLayers
from ovdebug.diagnosis.model.layers.suspects import Verdict
from ovdebug.diagnosis.model.overflow import f32_peaks
from ovdebug.diagnosis.model.text_check import TextCheck
from ovdebug.diagnosis.result import LayerDetail, Reply, StepDetail
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.text.requests import Answer, Request
from ovdebug.tokens.logits import candidates
from ovdebug.tokens.vocabulary import Vocabulary

_ALTERNATIVES = 5
# Where a reference's reply ends that is known only so far.
PARTED = "the first token that differs"


def reply(vocabulary: Vocabulary, request: Request, ids: list[int], answer: Answer) -> Reply:
    tokens = answer.tokens or []
    if answer.error:
        ended = f"an error: {answer.error}"
    elif request.has_stopped(tokens):
        ended = f"the stop token {vocabulary.label(tokens[-1])}"
    elif not request.is_cut_short(tokens):
        ended = "the token limit"
    else:
        ended = "a stop string" if request.settings["stop_strings"] else "an unknown reason"
    return Reply(tuple(ids), tuple(tokens), tuple(map(vocabulary.show, tokens)), answer.text, ended)


def reference_reply(check: TextCheck) -> Reply:
    example, vocabulary = check.example, check.baseline.vocabulary
    ended = f"the stop token {vocabulary.label(example.tokens[-1])}" if example.stopped else "the token limit"
    if example.forced and check.divergence is not None:
        ended = PARTED
    text = check.baseline.tokenizer.decode(example.tokens) if example.text is None else example.text
    return Reply(
        tuple(example.prompt_ids), tuple(example.tokens), tuple(map(vocabulary.show, example.tokens)), text, ended
    )


def step_details(
    gap: Gap, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], vocabulary: Vocabulary
) -> tuple[StepDetail, ...]:
    assert gap.steps is not None
    return tuple(
        StepDetail(step.kl, *(tuple(candidates(row, vocabulary, _ALTERNATIVES)) for row in rows))
        for step, *rows in zip(gap.steps, actual, expected, strict=True)
    )


def layer_details(probed: ProbedLayers) -> tuple[LayerDetail, ...]:
    """Return each value once, under its innermost name, and under a further name where that is a suspect."""
    peaks, count = f32_peaks(probed), probed.example.passes[-1].step + 1
    shown = [verdict for verdict in probed.verdicts if verdict.suspect or verdict.reading.name == verdict.reading.key]
    return tuple(_layer_detail(probed, one, count, peaks.get(one.reading.key, float("nan"))) for one in shown)


def _layer_detail(probed: ProbedLayers, verdict: Verdict, count: int, peak: float) -> LayerDetail:
    reading = verdict.reading
    assert reading.worst is not None
    at, actual, expected = reading.worst

    def by_step(errors: list[float]) -> np.ndarray:
        steps = np.array(reading.steps[: len(errors)])
        with np.errstate(all="ignore"):
            return np.sqrt(np.bincount(steps, np.square(errors), count) / np.bincount(steps, minlength=count))

    return LayerDetail(
        name=reading.name,
        module=reading.module,
        own=by_step(reading.own),
        accumulated=by_step(probed.survey.accumulated[reading.key]),
        limit=float(verdict.limits.max()),
        peak=peak,
        step=reading.steps[at],
        position=reading.positions[at],
        actual=actual,
        expected=expected,
    )
