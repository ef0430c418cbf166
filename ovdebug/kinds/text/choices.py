"""Were a reply's tokens chosen as its settings say? The baseline follows them, so the user's pipeline needs no tap."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ovdebug.checks.precision import CACHE, bits, noise, output_limit
from ovdebug.checks.sampler import Sampler
from ovdebug.experiments.documents import digest
from ovdebug.kinds import draws
from ovdebug.kinds.draws import Drawn
from ovdebug.kinds.symptoms import OtherScore, OtherToken, Sign, Symptom
from ovdebug.kinds.text.baseline import Baseline, logits_of
from ovdebug.kinds.text.requests import Answer, Request
from ovdebug.runners.devices import is_cpu
from ovdebug.text import first_difference
from ovdebug.traces.event import Run
from ovdebug.traces.runs import roundings

# The logits that are kept on disk for the comparison with the reference. Beyond that, they are computed again.
_KEPT_BYTES = 1e9


@dataclass(eq=False)
class ChoiceCheck:
    """`also` are further types that the judged reply has passed through."""

    baseline: Baseline
    is_exact: bool = False
    also: Sequence[str] = ()
    _drawn: dict[str, Drawn] = field(default_factory=dict)
    _kept_bytes: int = 0

    def sampler(self, request: Request) -> Sampler:
        is_first = draws.is_top_p_first(self.baseline.release)
        return Sampler() if request.has_beams else Sampler.of(request.settings, top_p_first=is_first)

    def read(self, request: Request, tokens: list[int], keep: bool = True) -> Drawn:
        baseline, sampler, ids = self.baseline, self.sampler(request), self.baseline.ids(request)
        if (key := digest((ids, request.adapters, tokens, sampler))) not in self._drawn:
            trace = baseline.follow(request, tokens)
            limit = output_limit(self._noise(trace.run))
            self._drawn[key] = Drawn.read(
                sampler, ids, tokens, lambda: logits_of(baseline.follow(request, tokens), tokens), limit
            )
            self._kept_bytes += trace[0, "logits"][0, -1].nbytes * len(tokens) * keep
            if self._kept_bytes > _KEPT_BYTES or not keep:
                baseline.lab.forget(trace)
        return self._drawn[key]

    def symptom(self, request: Request, answer: Answer) -> Symptom | None:
        if not answer.tokens:
            return None
        drawn = self.read(request, answer.tokens)
        if drawn.choices.is_finite and request.has_beams:
            return self._of_a_beam(request, answer, drawn)
        if drawn.choices.is_finite and request.grammar:
            return None if request.is_sampled else self._under_a_grammar(request, answer.tokens, drawn)
        return draws.of_tokens(drawn, self.baseline.vocabulary.label)

    def could_stop(self, request: Request, tokens: list[int]) -> bool:
        """Whether a stop token could have come next. Some releases keep that from a streamer."""
        stops = () if request.settings["ignore_eos"] else sorted(request.settings["stop_token_ids"])
        known = (one for one in stops if one in self.baseline.vocabulary)
        return any(len(tokens) not in self.read(request, [*tokens, one], False).choices.impossible for one in known)

    def _under_a_grammar(self, request: Request, tokens: list[int], drawn: Drawn) -> Symptom | None:
        """The grammar is known to allow only what this reply or the baseline's took, up to where they part."""
        rivals = self.baseline.answer(request, max_new_tokens=len(tokens)).tokens or []
        if (step := first_difference(tokens, rivals)) is None or step >= min(len(tokens), len(rivals)):
            return None
        lead = float(drawn.choices.behind[step] - self.read(request, rivals).choices.behind[step])
        label, limit = self.baseline.vocabulary.label, float(drawn.choices.limits[step])
        seen = OtherToken(label(tokens[step]), label(rivals[step]), max(lead, 0.0), limit)
        return Symptom(Sign.WRONG if lead > limit else Sign.TIE, seen, step)

    def _of_a_beam(self, request: Request, answer: Answer, drawn: Drawn) -> Symptom | None:
        """A tie can prune any beam, so the tokens say little. The score that GenAI gives them says more."""
        if answer.score is None:
            return Symptom(Sign.UNJUDGED, "GenAI gave no score for its beams")
        settings, choices = request.settings, drawn.choices
        claimed = answer.score * len(drawn.tokens) ** settings["length_penalty"]
        error, limit = choices.log_probability - claimed, float(np.linalg.norm(choices.limits))
        if settings["num_beam_groups"] > 1 and (penalty := settings["diversity_penalty"]) and np.isfinite(error):
            # A beam pays it once for each beam of an earlier group that takes its token at the same step.
            error -= penalty * max(round(error / penalty), 0)
        # Sums in f32 alone leave this much.
        if not abs(error) <= 1e-4 * abs(claimed):
            return Symptom(Sign.TIE if abs(error) <= limit else Sign.WRONG, OtherScore(claimed, claimed + error))
        has_bans = settings["no_repeat_ngram_size"] < len(drawn.prompt) + len(drawn.tokens)
        found = None if has_bans else draws.of_a_beam(drawn, settings["num_beams"])
        # Among many tokens that are about as likely, rounding changes a rank by far.
        return found and replace(found, sign=Sign.WRONG if self.is_exact else Sign.TIE)

    def allowing(self, types: Sequence[str]) -> "ChoiceCheck":
        return replace(self, also=types, _drawn={})

    def _noise(self, run: Run) -> float:
        """Return that of the types that round between the subject's logits and the baseline's."""
        types, caches = roundings(run)
        is_sdpa_alone = not self.baseline.tapped and run.backend != "PA" and self.baseline.asked_backend != "SDPA"
        if is_sdpa_alone and CACHE not in self.baseline.pipeline.properties:
            # The follower has no paged form. On a GPU, the pipeline's has a cache as narrow as the weights.
            caches.append("u4" if bits(run.weights) < 8 and not is_cpu(self.baseline.pipeline.device) else "i8")
        return noise([*types, *self.also], caches)
