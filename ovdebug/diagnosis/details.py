"""A finished case as a `Diagnosis`."""

import numpy as np

from ovdebug.diagnosis.case import Case
from ovdebug.diagnosis.findings import LayerDetail, Reply, StepDetail
from ovdebug.diagnosis.questions.generation import why_ended
from ovdebug.diagnosis.questions.overflow import f32_peaks
from ovdebug.diagnosis.suspects import Verdict
from ovdebug.tokens.logits import candidates

_ALTERNATIVES = 5


def replies(case: Case) -> tuple[Reply, Reply]:
    """Return the model's reply and the reference's."""
    answer, baseline, vocabulary = case.answer, case.baseline, case.vocabulary

    def reply(ids: list[int], tokens: list[int], text: str, ended: str) -> Reply:
        return Reply(tuple(ids), tuple(tokens), tuple(map(vocabulary.show, tokens)), text, ended)

    stopped = baseline.tokens[-1] in baseline.generation.get("stop_token_ids", ())
    ended = f"the stop token {vocabulary.label(baseline.tokens[-1])}" if stopped else "the token limit"
    text = case.subject.export.tokenizer.decode(baseline.tokens) if baseline.text is None else baseline.text
    return (
        reply(case.fed_ids, answer.tokens, answer.text, why_ended(case, answer)),
        reply(baseline.prompt_ids, baseline.tokens, text, ended),
    )


def step_details(case: Case) -> tuple[StepDetail, ...]:
    return tuple(
        StepDetail(float(kl), *(tuple(candidates(row, case.vocabulary, _ALTERNATIVES)) for row in rows))
        for kl, *rows in zip(case.gap.kls, case.logits, case.baseline.logits, strict=True)
    )


def layer_details(case: Case) -> tuple[LayerDetail, ...]:
    """Return each value once, under its innermost name, and under a further name where that is a suspect."""
    peaks = f32_peaks(case)
    shown = [verdict for verdict in case.verdicts if verdict.suspect or verdict.reading.name == verdict.reading.key]
    return tuple(_layer_detail(case, verdict, peaks.get(verdict.reading.key, float("nan"))) for verdict in shown)


def _layer_detail(case: Case, verdict: Verdict, peak: float) -> LayerDetail:
    reading = verdict.reading
    assert reading.worst is not None
    at, actual, expected = reading.worst
    steps = np.array(reading.steps)

    def by_step(errors: list[float]) -> np.ndarray:
        with np.errstate(all="ignore"):
            count = len(case.baseline.tokens)
            return np.sqrt(np.bincount(steps, np.square(errors), count) / np.bincount(steps, minlength=count))

    own, accumulated = by_step(reading.own), by_step(case.survey.accumulated[reading.key])
    where = reading.steps[at], reading.positions[at]
    return LayerDetail(
        reading.name, reading.module, own, accumulated, float(verdict.limits.max()), peak, *where, actual, expected
    )
