"""From a reply's choices to a symptom: a token that could not be drawn, or draws that fit other settings."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ovdebug.checks.sampler import CLEAR, Choices, Sampler, banned, needed_evidence, read_choices, rival_that_fits
from ovdebug.kinds.symptoms import Broken, OtherToken, Promise, Sign, Symptom
from ovdebug.releases.release import FIRST_WITH_TOP_K_FIRST, Release, loaded

# The replies that are added in each round, and the tokens of each.
ROUNDS, LENGTH = (4, 16), 32
# The first round is drawn unless every rival is 400 times less likely than the settings, the second if one is likelier.
_DOUBT = (-2 * CLEAR, 1.0)
_FIRST_SEED = 1_000_003


@dataclass(frozen=True)
class Drawn:
    """A reply with the logits that it should have been chosen from. `limit` is how far rounding may move those."""

    sampler: Sampler
    prompt: Sequence[int]
    tokens: Sequence[int]
    rows: Callable[[], Iterable[np.ndarray]]
    limit: float
    choices: Choices

    @classmethod
    def read(
        cls,
        sampler: Sampler,
        prompt: Sequence[int],
        tokens: Sequence[int],
        rows: Callable[[], Iterable[np.ndarray]],
        limit: float,
    ) -> "Drawn":
        return cls(sampler, prompt, tokens, rows, limit, read_choices(sampler, rows(), prompt, tokens, limit))


@dataclass(eq=False)
class SampledRun:
    """So many `replies` of one run are sampled, and share its rate of false alarms."""

    replies: int
    _firsts: dict[Sampler, object] = field(default_factory=dict)

    def is_first(self, sampler: Sampler, reply: object) -> bool:
        """Whether this is the first reply with these settings to be judged."""
        return self._firsts.setdefault(sampler, reply) == reply


def is_top_p_first(release: Release | None) -> bool:
    return (release.number if release else loaded()) < FIRST_WITH_TOP_K_FIRST


def of_tokens(drawn: Drawn, label: Callable[[int], str], is_extra: bool = False) -> Symptom | None:
    """Return the first token that the settings rule out: as a tie, if rounding explains every such token."""
    choices, sampler = drawn.choices, drawn.sampler
    if not choices.is_finite:
        return Symptom(Sign.UNJUDGED, "the baseline's logits are not finite")
    if not choices.excluded:
        return None
    step, setting = next(iter((choices.impossible or choices.excluded).items()))
    took, lead, limit = label(drawn.tokens[step]), float(choices.behind[step]), float(choices.limits[step])
    seen = OtherToken(took, label(int(choices.best[step])), lead, limit)
    if not choices.impossible:
        return Symptom(Sign.TIE, seen, step)
    if lead == math.inf and drawn.tokens[step] in banned(
        [*drawn.prompt, *drawn.tokens[:step]], sampler.no_repeat_ngram_size
    ):
        values = {"size": sampler.no_repeat_ngram_size, "step": step, "text": took}
        return Symptom(Sign.WRONG, Broken.of(Promise.NGRAM, "no_repeat_ngram_size", **values), step)
    rival = sampler.rivals and rival_that_fits(sampler, drawn.rows(), drawn.prompt, drawn.tokens, drawn.limit)
    if not (rival or sampler.do_sample):
        return Symptom(Sign.WRONG, seen, step)
    values = {"step": step, "seen": seen, "rank": int(choices.ranks[step]) + 1, "rule": setting, "is_extra": is_extra}
    setting, other = rival or (setting, None)
    return Symptom(Sign.WRONG, Broken.of(Promise.DRAWABLE, setting, sampler=sampler, rival=other, **values), step)


def of_a_beam(drawn: Drawn, beams: int) -> Symptom | None:
    """A beam goes on with one of its best tokens: two for each beam, and those that earlier groups have taken."""
    step = int(drawn.choices.ranks.argmax())
    if drawn.choices.ranks[step] < 3 * beams or drawn.choices.behind[step] <= drawn.choices.limits[step]:
        return None
    values = {"step": step, "rank": int(drawn.choices.ranks[step]) + 1, "beams": beams}
    return Symptom(Sign.WRONG, Broken.of(Promise.BEAM, "num_beams", **values), step)


def of_distribution(
    drawn: Drawn | None,
    sampler: Sampler,
    replies: int,
    is_first: bool,
    draw: Callable[[Sequence[int]], Iterable[Drawn]],
    label: Callable[[int], str],
) -> Symptom | None:
    """Test the draws of one of a diagnosis's `replies`, and `draw` more with other seeds while there is doubt.

    Only the `is_first` reply with these settings gets more although nothing speaks against it.
    """
    evidence = drawn.choices.evidence.copy() if drawn else np.zeros(len(sampler.rivals))
    count, needed, seed = len(drawn.tokens) if drawn else 0, needed_evidence(sampler, replies), _FIRST_SEED
    for more, doubt in zip(ROUNDS, _DOUBT if is_first else (CLEAR, _DOUBT[1]), strict=True):
        if not doubt < evidence.max() < needed:
            break
        others, seed = [*draw(range(seed, seed + more))], seed + more
        if len(others) > 1 and len({(*one.prompt, -1, *one.tokens) for one in others}) == 1:
            if others[0].choices.log_chance < -needed:
                return Symptom(Sign.WRONG, Broken.of(Promise.SEED_USED, "rng_seed", count=len(others)))
            break
        for one in others:
            if (found := of_tokens(one, label, True)) and isinstance(found.seen, Broken):
                return Symptom(Sign.WRONG, found.seen)
            evidence, count = evidence + one.choices.evidence, count + len(one.tokens)
    if evidence.max() < needed:
        return None
    setting, rival = sampler.rivals[int(evidence.argmax())]
    values = {"count": count, "own": len(drawn.tokens) if drawn else 0, "odds": float(evidence.max()) / math.log(10)}
    return Symptom(Sign.WRONG, Broken.of(Promise.DISTRIBUTION, setting, sampler=sampler, rival=rival, **values))
