"""Is a reply what the baseline would give? That one follows its tokens, so the subject needs no tap."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from ovdebug.checks.logits import tie_limit
from ovdebug.checks.precision import CACHE, bits, noise, output_limit
from ovdebug.experiments.documents import digest
from ovdebug.kinds.text.baseline import Baseline, logits_of
from ovdebug.kinds.text.requests import Answer, Request
from ovdebug.runners.devices import has_taps, is_cpu
from ovdebug.text import counted, first_difference
from ovdebug.tokens.logits import best_token, log_softmax
from ovdebug.traces.event import Run
from ovdebug.traces.runs import roundings

# A trace of more steps than this is too large to keep in case it is wanted again.
_KEPT_STEPS = 64


class Sign(Enum):
    CRASH = auto()
    ERROR = auto()
    # The reply ends for no reason.
    SHORT = auto()
    WRONG = auto()
    # Another token than the baseline's, but no further behind than rounding explains.
    TIE = auto()
    UNJUDGED = auto()


@dataclass(frozen=True)
class Symptom:
    sign: Sign
    evidence: str
    step: int | None = None


@dataclass(frozen=True)
class Followed:
    """By step: the baseline's best token, how far the taken one is behind it, and what is a tie."""

    best: list[int]
    behind: np.ndarray
    limits: np.ndarray
    log_probability: float


@dataclass(frozen=True, eq=False)
class Judge:
    """`also` are further types that the judged reply has passed through."""

    baseline: Baseline
    also: Sequence[str] = ()
    _followed: dict[str, Followed] = field(default_factory=dict)

    def symptom(self, request: Request) -> Symptom | None:
        answer = request.answer
        assert answer is not None
        if answer.error:
            return Symptom(Sign.ERROR, f"GenAI raised: {answer.error}.")
        if answer.tokens is None:
            return Symptom(Sign.UNJUDGED, "GenAI gave only text")
        if request.adapters and not (self.baseline.tapped or has_taps("CPU")):
            return Symptom(Sign.UNJUDGED, "following a reply with adapters needs OpenVINO 2026.2 installed")
        found = self._of_tokens(request, answer, answer.tokens) if answer.tokens else None
        if found is None and request.is_cut_short(answer.tokens) and not request.ended_early:
            whole = self.baseline.answer(request, max_new_tokens=len(answer.tokens) + 1).tokens or []
            if len(whole) > len(answer.tokens) and whole[: len(answer.tokens)] == answer.tokens:
                evidence = f"It gave {counted(len(answer.tokens), 'token')}, and the baseline goes on."
                return Symptom(Sign.SHORT, evidence, len(answer.tokens))
        return found

    def follow(self, request: Request, tokens: list[int]) -> Followed:
        if (key := digest((self.baseline.ids(request), request.adapters, tokens))) not in self._followed:
            trace = self.baseline.follow(request, tokens)
            limit = output_limit(self._noise(trace.run))
            with np.errstate(all="ignore"):
                steps = [
                    (
                        best_token(row),
                        row.max() - row[token],
                        tie_limit(row, limit),
                        log_softmax(row)[token],
                    )
                    for row, token in zip(logits_of(trace, tokens), tokens, strict=True)
                ]
            best, behind, limits, logs = (np.array(column) for column in zip(*steps, strict=True))
            self._followed[key] = Followed(best.tolist(), behind, limits, float(logs.sum()))
            if len(tokens) > _KEPT_STEPS:
                self.baseline.lab.forget(trace)
        return self._followed[key]

    def _of_tokens(self, request: Request, answer: Answer, tokens: list[int]) -> Symptom | None:
        followed, label = self.follow(request, tokens), self.baseline.vocabulary.label
        if not np.isfinite(followed.limits).all() or np.isnan(followed.behind).any():
            return Symptom(Sign.UNJUDGED, "the baseline's logits are not finite")
        if request.settings["num_beams"] > 1:
            return _of_beams(request, answer, tokens, followed)
        rivals, behind = followed.best, followed.behind
        if request.grammar:
            # The grammar is known to allow only what one of the two took, and only up to where they part.
            rivals = self.baseline.answer(request, max_new_tokens=len(tokens)).tokens or []
            if (step := first_difference(tokens, rivals)) is None or step >= min(len(tokens), len(rivals)):
                return None
            lead = behind[step] - self.follow(request, rivals).behind[step]
            behind = np.where(np.arange(len(tokens)) == step, max(lead, np.finfo(np.float32).tiny), 0)
        clear = behind > followed.limits
        if not behind.any():
            return None
        step = int((clear if clear.any() else behind > 0).argmax())
        evidence = (
            f"At step {step} it took {label(tokens[step])}. In the baseline {label(rivals[step])} leads "
            f"that by {behind[step]:.2g}; rounding explains {followed.limits[step]:.1g}."
        )
        return Symptom(Sign.WRONG if clear.any() else Sign.TIE, evidence, step)

    def _noise(self, run: Run) -> float:
        """Return that of the types that round between the subject's logits and the baseline's."""
        types, caches = roundings(run)
        is_sdpa_alone = not self.baseline.tapped and run.backend != "PA" and self.baseline.asked_backend != "SDPA"
        if is_sdpa_alone and CACHE not in self.baseline.pipeline.properties:
            # The follower has no paged form. On a GPU, the pipeline's has a cache as narrow as the weights.
            caches.append("u4" if bits(run.weights) < 8 and not is_cpu(self.baseline.pipeline.device) else "i8")
        return noise([*types, *self.also], caches)


def _of_beams(request: Request, answer: Answer, tokens: list[int], followed: Followed) -> Symptom | None:
    """A tie can prune any beam, so the tokens say nothing. The score that GenAI gives them does."""
    if answer.score is None:
        return Symptom(Sign.UNJUDGED, "GenAI gave no score for its beams")
    claimed = answer.score * len(tokens) ** request.settings["length_penalty"]
    error, limit = abs(claimed - followed.log_probability), float(np.linalg.norm(followed.limits))
    evidence = (
        f"It gives its best beam a log-probability of {claimed:.4g}. "
        f"The baseline gives those tokens {followed.log_probability:.4g}."
    )
    # Sums in f32 alone leave this much.
    return None if error <= 1e-4 * abs(claimed) else Symptom(Sign.WRONG if error > limit else Sign.TIE, evidence)
