"""What generation settings do to logits, in NumPy: could each token have been drawn, and do the draws fit?

The test of the draws is a likelihood ratio against rival samplers. Under a sound sampler the ratio has a mean of at
most 1 after any number of tokens, so it ever reaches R with a chance of at most 1 / R (Ville's inequality). That
holds although more tokens are drawn only where the first leave doubt.

The baseline is made to take the reply's tokens. Its logits go through the penalties, `temperature`, `top_k`, `top_p`
and `min_p`, which mean what they do in transformers. `presence_penalty` and `frequency_penalty` are subtracted, as in
OpenAI's API. Before GenAI 2026.2, `top_p` counts all tokens and not only the `top_k`.

1. Could each token have been drawn? One that only rounding excuses sends the call to f32, where limits are tight.
2. Do the draws fit? They are held against rival samplers: a temperature of 1/4 to 4 times yours, and each filter or
   penalty left out. A rival is a finding once the draws are so much likelier under it that a sound sampler gets there
   in at most 1 of 1,000 diagnoses, counted over all rivals and sampled replies. While there is doubt, your pipeline
   draws 4 and then 16 more replies of 32 tokens with other seeds. So a sampler that is off by little, such as a
   temperature by a tenth, is not told apart.
3. The same calls with sampling off are judged too, since a fault that bends the logits can hide among draws.

A grammar changes each token's chance. So step 1 is left out under one, and step 2 draws without it. If the script drew
other tokens than its replay, its own text is judged. Performance has the measured rates.

A beam's score must be its tokens' log-probability, less whole multiples of `diversity_penalty`. Each token must be
among the best few, and the beams distinct and in order. In a chat, GenAI gives no tokens for beams or for several
sequences: the same ids are then asked outside it.

A `VLMPipeline` and Whisper get the same test of their draws. Whisper with timestamps, or over 30 seconds, cannot be
followed token by token, and sampling there is `incomplete`. Their beams are held against the baseline's with the same
settings, and Whisper's words must also be among the best few.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from ovdebug.checks.logits import tie_limit
from ovdebug.tokens.logits import best_token, log_softmax

# The share of healthy diagnoses that the test of the draws may fail.
FALSE_ALARMS = 1e-3
_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_FILTERS = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
_TEMPERATURES = (1 / 4, 1 / 2, 2 / 3, 3 / 2, 2, 4)
# A rival keeps this share of the true chances, so that one token at a rounded edge cannot rule it out.
_SHARED = 0.02
# Odds of 20 to 1, which settle a doubt but make no finding.
CLEAR = math.log(20)
# The chance of a token that is wrong for some other reason, when a fault is given a name.
_SLIP = 1e-3
# GenAI adds up a vocabulary's probabilities in f32.
_SUM_ERROR = 1e-3


@dataclass(frozen=True)
class Sampler:
    """The settings mean what they do in transformers, and the two additive penalties what they do in OpenAI's API."""

    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    min_new_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()
    # Whether top_p counts all tokens, and not only the top_k.
    top_p_first: bool = False
    # Whether the additive penalties raise a negative logit, which is a fault.
    raises_negative: bool = False

    @classmethod
    def of(cls, settings: Mapping[str, Any], **more: Any) -> "Sampler":
        known = {one.name: settings[one.name] for one in fields(cls) if settings.get(one.name) is not None}
        known["stop_token_ids"] = tuple(sorted(known.get("stop_token_ids", ())))
        return cls(**known, **more)

    @cached_property
    def rivals(self) -> list[tuple[str, "Sampler"]]:
        """The ways in which this one may have been got wrong, each with the setting concerned."""
        found = self._without(_PENALTIES)
        if additive := next((key for key, _ in found if key != "repetition_penalty"), None):
            found.append((additive, replace(self, raises_negative=True)))
        if not self.do_sample:
            return found
        warmer = [("temperature", replace(self, temperature=self.temperature * one)) for one in _TEMPERATURES]
        return [*self._without(_FILTERS), *found, *warmer]

    def scores(self, logits: np.ndarray, prompt: Sequence[int], reply: Sequence[int]) -> np.ndarray:
        """Return one row of logits after the penalties and bans that these earlier tokens bring."""
        scores = logits.astype(np.float64)
        if self.repetition_penalty != 1:
            seen = [token for token in {*prompt, *reply} if 0 <= token < scores.size]
            scores[seen] *= np.where(scores[seen] < 0, self.repetition_penalty, 1 / self.repetition_penalty)
        for token, count in Counter(reply).items() if self.presence_penalty or self.frequency_penalty else ():
            for penalty in (self.presence_penalty, self.frequency_penalty * count):
                scores[token] += penalty if self.raises_negative and scores[token] < 0 else -penalty
        if len(reply) < self.min_new_tokens:
            scores[[token for token in self.stop_token_ids if token < scores.size]] = -np.inf
        scores[banned([*prompt, *reply], self.no_repeat_ngram_size)] = -np.inf
        return scores

    def excludes(self, scores: np.ndarray, token: int, slack: float) -> str | None:
        """Return the setting that rules a token out, even if any lead is off by `slack`."""
        own, best = scores[token] + slack * max(self.repetition_penalty, 1 / self.repetition_penalty), scores.max()
        if not self.do_sample or own == -np.inf:
            return None if own >= best else "do_sample"
        if 0 < self.top_k <= np.count_nonzero(scores > own):
            return "top_k"
        if self.min_p and own < best + self.temperature * math.log(self.min_p):
            return "min_p"
        if self.top_p >= 1 or own >= best:
            return None
        pool = scores if self.top_p_first else self._top(scores, own - scores[token])
        ahead = np.exp((pool[pool > own] - best) / self.temperature).sum()
        rest = np.exp((pool[pool <= own] + own - scores[token] - best) / self.temperature).sum()
        return "top_p" if ahead / (ahead + rest) > self.top_p + _SUM_ERROR else None

    def chance(self, scores: np.ndarray, token: int) -> float:
        """Return the probability with which a token is drawn."""
        best, kept = scores.max(), self._top(scores)
        lowest = max(kept.min(), best + self.temperature * math.log(self.min_p) if self.min_p else -np.inf)
        if self.top_p < 1:
            pool = -np.sort(-(scores if self.top_p_first else kept))
            sums = np.exp((pool - best) / self.temperature).cumsum()
            lowest = max(lowest, pool[min(np.searchsorted(sums, self.top_p * sums[-1], "right"), pool.size - 1)])
        if scores[token] < lowest:
            return 0.0
        total = np.exp((kept[kept >= lowest] - best) / self.temperature).sum()
        return math.exp((scores[token] - best) / self.temperature) / float(total)

    def _top(self, scores: np.ndarray, slack: float = 0) -> np.ndarray:
        if not 0 < self.top_k < scores.size:
            return scores
        return scores[scores >= np.partition(scores, -self.top_k)[-self.top_k] - slack]

    def _without(self, neutral: Mapping[str, Any]) -> list[tuple[str, "Sampler"]]:
        # GenAI's own value for "no top_k" is the largest number.
        used = (key for key, value in neutral.items() if value != getattr(self, key) < 2**31)
        return [(key, replace(self, **{key: neutral[key]})) for key in used]


@dataclass(frozen=True)
class Choices:
    """A reply against a model's logits. The arrays have an item for each token.

    `behind` is how far its score is behind that of the `best`, `ranks` how many scores are higher, and `limits` the
    lead that rounding explains. `excluded` has the steps whose token a setting rules out, with that setting, and
    `impossible` those where rounding does not explain that. `evidence` has each rival's log-likelihood ratio.
    """

    best: np.ndarray
    behind: np.ndarray
    ranks: np.ndarray
    limits: np.ndarray
    excluded: dict[int, str]
    impossible: dict[int, str]
    evidence: np.ndarray
    # Under the bare model, and under the sampler.
    log_probability: float
    log_chance: float

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.limits).all() and not np.isnan(self.behind).any())


def read_choices(
    sampler: Sampler, rows: Iterable[np.ndarray], prompt: Sequence[int], tokens: Sequence[int], limit: float
) -> Choices:
    """`limit` is how far the logits that chose the tokens may be from these, on the scale of `output_limit`."""
    steps, excluded, impossible = [], dict[int, str](), dict[int, str]()
    evidence, log_chance = np.zeros(len(sampler.rivals)), 0.0
    with np.errstate(all="ignore"):
        for step, (row, token) in enumerate(zip(rows, tokens, strict=True)):
            scores, slack = sampler.scores(row, prompt, tokens[:step]), tie_limit(row, limit)
            behind, rank = scores.max() - scores[token], np.count_nonzero(scores > scores[token])
            steps.append((best_token(scores), behind, rank, slack, log_softmax(row)[token]))
            if not math.isfinite(slack):
                continue
            if setting := sampler.excludes(scores, token, 0):
                excluded[step] = setting
                impossible |= {step: setting} if sampler.excludes(scores, token, slack) else {}
            elif sampler.do_sample and (chance := sampler.chance(scores, token)):
                others = [one.chance(one.scores(row, prompt, tokens[:step]), token) for _, one in sampler.rivals]
                evidence += np.log(_SHARED + (1 - _SHARED) * np.array(others) / chance)
                log_chance += math.log(chance)
    best, behind, ranks, limits, logs = (np.array(column) for column in zip(*steps, strict=True))
    return Choices(best, behind, ranks, limits, excluded, impossible, evidence, float(logs.sum()), log_chance)


def rival_that_fits(
    sampler: Sampler, rows: Iterable[np.ndarray], prompt: Sequence[int], tokens: Sequence[int], limit: float
) -> tuple[str, Sampler] | None:
    """Return the rival that rules out no token, if the tokens are clearly likelier under it than under the sampler."""
    own = ("", sampler)
    fits = dict.fromkeys([own, *sampler.rivals], 0.0)
    for step, (row, token) in enumerate(zip(rows, tokens, strict=True)):
        for rival in [*fits]:
            scores, one = rival[1].scores(row, prompt, tokens[:step]), rival[1]
            if rival is not own and one.excludes(scores, token, tie_limit(row, limit)):
                del fits[rival]
            else:
                chance = one.chance(scores, token) if one.do_sample else float(scores[token] == scores.max())
                fits[rival] += math.log(chance + _SLIP)
    best = max(fits, key=fits.__getitem__)
    return best if fits[best] > fits[own] + CLEAR else None


def needed_evidence(sampler: Sampler, replies: int) -> float:
    """Return the log-likelihood ratio that is a finding. A diagnosis's tests share one rate of false alarms."""
    # One more test of each reply asks whether its seed is used.
    return math.log((len(sampler.rivals) + 1) * replies / FALSE_ALARMS)


def banned(earlier: Sequence[int], size: int) -> list[int]:
    """Return the tokens that would complete an n-gram of this size for the second time."""
    if not 0 < size <= len(earlier):
        return []
    windows = np.lib.stride_tricks.sliding_window_view(np.array(earlier), size)
    return windows[(windows[:, :-1] == earlier[len(earlier) - size + 1 :]).all(axis=1), -1].tolist()
