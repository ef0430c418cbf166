"""The job that finds the tokens from which a text was most likely made, and how well they fit a model's logits.

The model runs on the CPU in f32, and follows the text. A text splits into tokens in many ways, so at each step it takes
the likeliest token that fits, and goes back up to four tokens where that leads to a misfit. Special tokens, stray white
space at either end, carriage returns and a cut in mid-token are allowed for.

A token misfits if the settings rule it out by more than 16 bits could round, with 8-bit activations beside quantised
weights. If you know the precision, pass it, as in `--property INFERENCE_PRECISION_HINT=f32 --property
KV_CACHE_PRECISION=f16`, and the limit is tighter. Smaller surprises add up, as a likelihood ratio against a warmer
sampler. `first_divergent_step` is the first misfit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ovdebug.checks.logits import tie_limit
from ovdebug.checks.plausibility import Plausibility, temperature
from ovdebug.checks.sampler import Sampler
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import Setup
from ovdebug.graph.ir import Graph
from ovdebug.runners.decoder import Decoder
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.text import first_difference
from ovdebug.tokens.logits import best_token, log_softmax, top_ids
from ovdebug.tokens.spelling import Pieces, Place, Speller
from ovdebug.tokens.vocabulary import Vocabulary

# So many of the likeliest tokens are tried as one that the text does not show as it is.
_LIKELY = 32
# A character of text takes a model about this many nats. So a sampled token may be that much less likely for each.
_NATS = 2.0
# Where a token does not fit, other splits are tried from so many tokens back, so many at each.
_BACK, _TRIES = 4, 3
# A token that adds this much evidence against the reply is doubted too.
_SURPRISE = 2.0
_KEPT_BYTES = 2e8


@dataclass(frozen=True)
class ReplyContext:
    """What a reply is held against. `stale` tokens are left in the cache, while the ids are numbered from the start."""

    ids: list[int]
    sampler: Sampler
    reply: str | list[int]
    stale: list[int] = field(default_factory=list)
    # Whether a stop token is known to have followed.
    ends: bool = False


@dataclass(frozen=True)
class Choice:
    """`lead` is that of the `best` token over this one, and `slack` the lead that rounding explains."""

    token: int
    best: int
    lead: float
    slack: float
    chance: float
    # The setting that rules it out.
    rule: str | None
    fit: Plausibility


@dataclass(frozen=True)
class Reading:
    """`stop` is the likeliest stop token as the next choice, and `is_next_hidden` says that the best would not show."""

    choices: list[Choice]
    stop: Choice | None = None
    is_next_hidden: bool = False
    is_finite: bool = True

    @property
    def tokens(self) -> list[int]:
        return [one.token for one in self.choices]

    @property
    def fit(self) -> Plausibility:
        return self.choices[-1].fit if self.choices else Plausibility()


def read_reply(bench: Bench, setup: Setup, given: ReplyContext, limit: float, is_whole: bool) -> Reading:
    """`limit` is how far rounding may move the logits. Unless it `is_whole`, the reading ends at the first misfit."""
    model = bench.hold(("reading", setup), lambda: _Model(bench, setup))
    return _Reader(model, given, limit).read(is_whole, bench)


class _Model:
    """The IR on the CPU in f32. It keeps its cache and its logits for as long as the prompt stays the same."""

    def __init__(self, bench: Bench, setup: Setup) -> None:
        export = bench.export(setup.model)
        self.pieces = Pieces(Vocabulary.of(export.tokenizer), export.tokenizer.decode)
        self._decoder = Decoder(Graph.read(export.xml), [], "CPU", FULL_PRECISION)
        self._prompt: tuple[list[int], list[int]] | None = None
        self._fed: list[int] = []
        self._rows: dict[tuple[int, ...], np.ndarray] = {}

    def logits(self, given: ReplyContext, tokens: list[int]) -> np.ndarray:
        decoder, whole = self._decoder, [*given.ids, *tokens]
        if self._prompt != (given.ids, given.stale):
            self._fed = [] if given.stale or (self._prompt and self._prompt[1]) else self._fed
            self._prompt, self._rows = (given.ids, given.stale), {}
        if (row := self._rows.get((*tokens,))) is not None:
            return row
        shared = first_difference(self._fed, whole[:-1])
        kept = len(self._fed) if shared is None else shared
        self._fed, fed = [], self._fed  # Until the pass has run, the cache is not known.
        if given.stale and not 0 < kept == len(fed):
            decoder.truncate(0)
            decoder.forward(decoder.feed(given.stale))
            decoder.length = kept = 0
        elif kept < len(fed) or not kept:
            decoder.truncate(kept := kept * decoder.can_truncate)
        row = decoder.forward(decoder.feed(whole[kept:]))[0, 0]
        self._fed = whole
        if (len(self._rows) + 1) * row.nbytes > _KEPT_BYTES:
            self._rows.pop(next(reversed(self._rows)))
        self._rows[tuple(tokens)] = row
        return row


@dataclass(frozen=True)
class _Step:
    choice: Choice
    place: Place
    others: list[tuple[int, Place]]
    is_doubtful: bool


class _Reader:
    def __init__(self, model: _Model, given: ReplyContext, limit: float) -> None:
        self._model, self._given, self._limit, self._sampler = model, given, limit, given.sampler
        self._speller = Speller(model.pieces, given.reply) if isinstance(given.reply, str) else None

    def read(self, is_whole: bool, bench: Bench) -> Reading:
        path, length = list[_Step](), len(self._speller.text if self._speller else self._given.reply)
        while not self._is_done(path):
            if not np.isfinite(self._row(path)).all():
                return Reading([one.choice for one in path], is_finite=False)
            fits = not path or path[-1].choice.fit.first_misfit is None
            if not (fits or is_whole):
                return Reading([one.choice for one in path])
            path.append(self._step(path))
            path = self._resplit(path) if fits and path[-1].is_doubtful else path
            bench.advance(path[-1].place.at / length if is_whole else 0)
        scores = self._scores(path)
        stop = max(
            (one for one in self._sampler.stop_token_ids if one < scores.size), key=scores.__getitem__, default=None
        )
        next_one = None if stop is None or not np.isfinite(self._row(path)).all() else self._choice(path, stop)
        choices = [*(one.choice for one in path), *([next_one] if next_one and self._given.ends else ())]
        return Reading(choices, next_one, self._model.pieces.is_hidden(best_token(scores)))

    def _is_done(self, path: list[_Step]) -> bool:
        place = path[-1].place if path else Place()
        return self._speller.is_done(place) if self._speller else place.at >= len(self._given.reply)

    def _step(self, path: list[_Step], options: Sequence[tuple[int, Place]] = ()) -> _Step:
        (token, place), *others = options or self._options(path)
        choice, before = self._choice(path, token), path[-1].choice.fit.evidence if path else 0.0
        return _Step(choice, place, others, bool(choice.rule) or not choice.fit.evidence - before <= _SURPRISE)

    def _options(self, path: list[_Step]) -> list[tuple[int, Place]]:
        """Return the tokens that could come next, the likeliest first. One that would end the reply comes last."""
        place, sampler = path[-1].place if path else Place(), self._sampler
        if self._speller is None:
            return [(int(self._given.reply[place.at]), Place(place.at + 1))]
        scores, slack = self._scores(path), tie_limit(self._row(path), self._limit)
        scale, likely = temperature(sampler, slack), top_ids(scores, _LIKELY)
        is_hidden = self._model.pieces.is_hidden

        def order(option: tuple[int, Place]) -> tuple[bool, bool, float]:
            token, after = option
            is_out = bool(sampler.excludes(scores, token, slack))
            # What does not fit anyway is split as a tokenizer would, into long tokens.
            length = (after.at - place.at) * (_NATS if sampler.do_sample or is_out else 0)
            is_unseen = after.at == place.at and is_hidden(token)
            value = length + scores[token] / (max(scale, 1) if is_out else scale)
            return is_out, is_unseen and (is_out or token in sampler.stop_token_ids), -value

        found = [one for one in self._speller.options(place, likely) if one[0] < scores.size]
        # No token spells this character, so the model cannot have given it.
        return sorted(found, key=order) or [(int(scores.argmin()), Place(place.at + 1))]

    def _resplit(self, path: list[_Step]) -> list[_Step]:
        """Return another split of the last tokens that gets as far without a doubt, if there is one."""
        tries = [
            (at, one)
            for at in range(len(path) - 1, max(len(path) - 2 - _BACK, -1), -1)
            for one in path[at].others[:_TRIES]
        ]
        for at, option in tries:
            other = [*path[:at], replace(self._step(path[:at], [option]), others=[])]
            while not other[-1].is_doubtful and other[-1].place.at <= path[-1].place.at and not self._is_done(other):
                other.append(self._step(other))
            if not other[-1].is_doubtful:
                return other
        return path

    def _choice(self, path: list[_Step], token: int) -> Choice:
        scores, slack = self._scores(path), tie_limit(self._row(path), self._limit)
        fit = (path[-1].choice.fit if path else Plausibility()).after(self._sampler, scores, token, slack)
        chance = float(np.exp(log_softmax(scores / temperature(self._sampler, slack))[token]))
        lead, rule = float(scores.max() - scores[token]), self._sampler.excludes(scores, token, slack)
        return Choice(token, best_token(scores), lead, slack, chance, rule, fit)

    def _row(self, path: list[_Step]) -> np.ndarray:
        return self._model.logits(self._given, [one.choice.token for one in path])

    def _scores(self, path: list[_Step]) -> np.ndarray:
        return self._sampler.scores(self._row(path), self._given.ids, [one.choice.token for one in path])
