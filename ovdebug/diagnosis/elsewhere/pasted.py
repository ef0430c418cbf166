"""Is a reply that was made elsewhere one that this model gives? If not, under which hypothesis is it?"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

from ovdebug.checks.causes import Cause
from ovdebug.checks.coverage import Compared, Missed, NoOracle
from ovdebug.checks.precision import GROUP, PRECISION, cache_types, noise, output_limit, quantises_activations
from ovdebug.checks.sampler import Sampler
from ovdebug.diagnosis.elsewhere.check import ElsewhereCheck, Verdict
from ovdebug.diagnosis.elsewhere.hypotheses import Guess, Hypotheses, Hypothesis
from ovdebug.diagnosis.elsewhere.reading import Choice, Reading, ReplyContext, read_reply
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.proof import test
from ovdebug.diagnosis.result import TokenFit
from ovdebug.diagnosis.search import of_a_promise
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import STEPPER, Setup
from ovdebug.experiments.documents import digest
from ovdebug.graph.weights import narrowest_weights
from ovdebug.kinds import room
from ovdebug.kinds.symptoms import OtherToken, Promise, Sign, Symptom
from ovdebug.kinds.text import promises
from ovdebug.kinds.text.requests import Answer, Request
from ovdebug.subjects.replies import Pasted

# In units of a reading's cost, which are nats: what makes one hypothesis better than another, and than none.
# Clearly better is by odds of about the number of hypotheses.
_BETTER, _CLEARLY_BETTER = 2.0, 4.0
# The cuts of a prompt that are tried: at least so many, at most so many, and so many weights times tokens.
_FEWEST_CUTS, _MOST_CUTS, _WORK = 12, 400, 2e12
_CAUSES: dict[Guess, Cause] = {
    Guess.NAN: "overflow",
    Guess.PREVIOUS_REQUEST: "state",
    **dict.fromkeys((Guess.PENALTY, Guess.PENALTY_IGNORED), "generation-config"),
}


@dataclass(frozen=True)
class Misfit:
    """The first of a reply's tokens that the model does not give. `took` and `best` are labels."""

    step: int
    took: str
    best: str
    choice: Choice
    sampler: Sampler
    tried: int = 0


@dataclass(frozen=True)
class Explained:
    """`rivals` are other guesses that fit about as well."""

    misfit: Misfit
    guess: Guess
    values: dict[str, Any]
    count: int
    rivals: tuple[Guess, ...]


@dataclass(frozen=True)
class Suspected:
    """Rounding explains the reply, and so would this guess."""

    misfit: Misfit
    guess: Guess
    values: dict[str, Any]


@dataclass(frozen=True)
class EndsEarly:
    """The model would go on with `best`. `said` is how many tokens the server counted, and `hidden` labels token 0."""

    count: int
    best: str
    lead: float
    said: int | None
    hidden: str | None


@dataclass(frozen=True)
class TooLong:
    count: int
    limit: int


@dataclass(eq=False)
class PastedCheck(ElsewhereCheck[Pasted]):
    # How each token fits, by its call.
    fits: dict[int, tuple[TokenFit, ...]] = field(default_factory=dict)

    def _judge(self, request: Request, reply: Pasted) -> Verdict:
        baseline = self._baseline
        request = replace(request, settings=request.settings | reply.settings)
        given = ReplyContext(baseline.ids(request), Sampler.of(request.settings), reply.reply)
        if why := self._why_not(request, given):
            self._note(request, Missed.UNJUDGED, why=why)
            return Verdict(replace(request, answer=Answer([])))
        reading = self._read("Reading the reply", given, True)
        show = baseline.vocabulary.show
        self.fits[request.call] = tuple(TokenFit(show(x.best), x.lead, x.slack, x.rule) for x in reading.choices)
        text = reply.reply if isinstance(reply.reply, str) else baseline.tokenizer.decode(reading.tokens)
        asked = replace(request, answer=Answer(reading.tokens, text))
        shown = replace(asked, settings=asked.settings | {"max_new_tokens": max(len(reading.tokens), 1)})
        if not reading.is_finite:
            self._note(request, Missed.UNJUDGED, why="the model's logits are not finite here")
            return Verdict(shown)
        # Many tokens leave the same broken character, and a sample may have taken any of them.
        is_ambiguous = request.is_sampled and isinstance(reply.reply, str) and "\ufffd" in text
        if is_ambiguous and (
            reading.fit.first_misfit is not None or {*reading.tokens} & {*given.sampler.stop_token_ids}
        ):
            why = "it was sampled and has bytes that make no character, so its tokens cannot be told from its text"
            self._note(request, Missed.UNJUDGED, why=why)
            return Verdict(shown)
        finding, step = self._of_the_tokens(asked, reply, given, reading) or (None, None)
        if finding is None or finding.expected:
            tie, (finding, step) = finding, self._of_the_end(asked, reply, given, reading)
            if tie := None if finding else tie or self._first_tie(request, reading):
                self._found(request, tie)
        if finding and not reply.is_paired and not (finding.confirmed and finding.cause == "input"):
            why = "it does not fit, but requests overlap in the log, so it may be the reply to another"
            self._note(request, Missed.UNJUDGED, why=why)
            return Verdict(replace(shown, answer=Answer([])))
        spelt = b"".join(map(baseline.vocabulary.piece, reading.tokens))
        if not finding and text.count("\ufffd") > sum(byte > 127 for byte in spelt):
            self._note(request, Missed.UNJUDGED, why="it has more broken characters than its tokens could be told for")
        if reply.prompt_tokens not in (None, len(given.ids)):
            counts = f"The server counted {reply.prompt_tokens} tokens of the prompt, and here it has {len(given.ids)}."
            self.remarks.append(f"Call {self.subject.numbers[request.call]}: {counts}")
        against = "the model's logits on the CPU in f32, with room for any device's rounding"
        self._note(request, Compared.WHOLE, against=against)
        self._chosen(request, Compared.WHOLE, against=against)
        return Verdict(shown, finding, step)

    def _why_not(self, request: Request, given: ReplyContext) -> str | None:
        if request.has_beams or request.grammar or request.adapters or self._baseline.adapters:
            return "a reply from beams, a grammar or an adapter cannot be read from its text alone"
        if not given.ids:
            return "its prompt has no tokens"
        is_long = len(given.ids) > (self._baseline.export.context_length or len(given.ids))
        return "its prompt is longer than the model's context" if is_long else None

    def _of_the_tokens(
        self, request: Request, reply: Pasted, given: ReplyContext, reading: Reading
    ) -> tuple[Finding, int] | None:
        """A greedy reply that only just passes is still wrong if a hypothesis explains far more of it."""
        fit, guesses = reading.fit, Hypotheses(self._baseline, request, given)
        is_doubtful = not request.is_sampled and fit.cost >= _BETTER
        if fit.first_misfit is None and not is_doubtful:
            return None
        # A hypothesis must take away most of a greedy reply's cost. Less may be chance.
        share = 1 if request.is_sampled else 1 / 4 if fit.first_misfit is None else 1 / 2

        def explains(other: Reading, margin: float = _CLEARLY_BETTER) -> bool:
            fits = other.is_finite and other.fit.first_misfit is None
            return fits and other.fit.cost <= min(fit.cost - margin, fit.cost * share)

        every = chain(guesses.of_nan(), guesses.of_the_prompt(), guesses.of_penalties())
        if fit.first_misfit is not None and self._verdicts and self._verdicts[-1].request.answer:
            every = chain(every, guesses.of_the_previous(self._verdicts[-1].request))
        known = {digest(given)}
        tried = [*self._tried(every, known)]
        good_enough = fit.cost / 2 if request.is_sampled else _BETTER
        if fit.first_misfit is not None and not any(explains(x) and x.fit.cost < good_enough for _, x in tried):
            for one in self._tried(self._affordable(guesses.of_cuts(reply.prompt_tokens)), known):
                tried.append(one)
                if explains(one[1]) and not one[1].fit.cost:
                    break
        step = fit.first_misfit
        step = next(at for at, one in enumerate(reading.choices) if one.lead) if step is None else step
        choice, label = reading.choices[step], self._baseline.vocabulary.label
        misfit = Misfit(step, label(choice.token), label(choice.best), choice, given.sampler, len(tried))
        fitting = sorted((one for one in tried if explains(one[1])), key=_by_cost)
        if fitting:
            return self._explained(misfit, fitting, reading)
        if fit.first_misfit is not None:
            return Finding("unknown", misfit, rank=Rank.SYMPTOM), step
        faint = min((one for one in tried if explains(one[1], _BETTER)), key=_by_cost, default=None)
        return faint and (Finding("near-tie", Suspected(misfit, faint[0].guess, faint[0].values), rank=Rank.TIE), step)

    def _explained(
        self, misfit: Misfit, fitting: list[tuple[Hypothesis, Reading]], asked: Reading
    ) -> tuple[Finding, int]:
        (best, reading), *others = fitting
        others = [one for one in others if one[0].guess != best.guess and best.guess != Guess.NAN]
        limit = reading.fit.cost + _BETTER
        control = ("the next best hypothesis", others[0][1]) if others else ("every other hypothesis", asked)
        proof = test(lambda one: one.fit.cost, asked, ("assuming that", reading), control, limit)
        rivals = tuple(dict.fromkeys(one.guess for one, own in others if own.fit.cost <= limit))
        facts = Explained(misfit, best.guess, best.values, len(reading.choices), rivals)
        finding = Finding(_CAUSES.get(best.guess, "input"), facts, proof=proof, rank=Rank.INPUT)
        step = len(reading.choices) if best.guess == Guess.NAN else misfit.step
        return replace(finding, setting=best.values.get("setting")), step

    def _of_the_end(
        self, request: Request, reply: Pasted, given: ReplyContext, reading: Reading
    ) -> tuple[Finding | None, int | None]:
        assert request.answer is not None
        baseline, count, stop = self._baseline, len(reading.tokens), reading.stop
        kept = (Promise.PAST_STOP_TOKEN, Promise.PAST_STOP_STRING)
        for broken in promises.broken(request, request.answer, baseline.ids(request), baseline.tokenizer.decode):
            if broken.promise in kept:
                return replace(of_a_promise(broken), origin=None), broken.values.get("step")
        spare = 2 + count // 8  # The text may have been made from so many tokens more or fewer.
        limit, least = reply.settings.get("max_new_tokens"), reply.reply_tokens or count - spare
        if limit and least > limit:
            return Finding(
                "generation-config",
                TooLong(reply.reply_tokens or count, limit),
                setting="max_new_tokens",
                rank=Rank.SETTING,
            ), limit
        could_stop = request.has_stopped(reading.tokens) or (stop is not None and stop.fit.first_misfit is None)
        # Tokens that leave no text, or no valid one, may have followed.
        is_open = (reading.is_next_hidden and not could_stop) or request.answer.text.endswith("\ufffd")
        wanted = reply.reply_tokens if reply.finish == "length" else None
        wanted = wanted or (limit if reply.finish in (None, "length") else None)
        is_short = (
            reply.finish == "stop" or (not count and reply.finish != "open") or bool(wanted and count + spare < wanted)
        )
        if could_stop or (wanted and not is_short):
            return None, None
        if is_open or not is_short or request.settings["stop_strings"] or stop is None:
            self._note(request, NoOracle.UNKNOWN_END if count else Missed.EMPTY)
            return None, None
        hidden = None if baseline.tokenizer.decode([0]) else baseline.vocabulary.label(0)
        said = reply.reply_tokens if reply.reply_tokens and reply.reply_tokens > count + spare else None
        ended = replace(reading, choices=[*reading.choices, stop])
        found = None if said else self._of_the_tokens(request, reply, replace(given, ends=True), ended)
        if found and isinstance(found[0].facts, Explained):
            return found
        facts = EndsEarly(count, baseline.vocabulary.label(stop.best), stop.lead, said, hidden)
        return Finding("overflow" if said and hidden else "unknown", facts, rank=Rank.SYMPTOM), count

    def _first_tie(self, request: Request, reading: Reading) -> Finding | None:
        label = self._baseline.vocabulary.label
        for step, one in enumerate(() if request.is_sampled else reading.choices):
            if one.lead:
                seen = OtherToken(label(one.token), label(one.best), one.lead, one.slack)
                return Finding("near-tie", Symptom(Sign.TIE, seen, step), rank=Rank.TIE)
        return None

    def _tried(self, hypotheses: Iterable[Hypothesis], known: set[str]) -> Iterator[tuple[Hypothesis, Reading]]:
        for one in hypotheses:
            if one.given.ids and (key := digest(one.given)) not in known:
                known.add(key)
                try:
                    yield one, self._read("Trying what is known to go wrong", one.given, False)
                except OvdebugError:
                    continue  # The model cannot run so, as past its positions. Then that is not what happened.

    def _affordable(self, cuts: Iterable[Hypothesis]) -> Iterator[Hypothesis]:
        weights, work = room.bytes_in_f32(self._baseline.graph) / 4, 0.0
        for count, one in enumerate(cuts):
            if count >= _MOST_CUTS or (count >= _FEWEST_CUTS and work > _WORK):
                return
            work += weights * len(one.given.ids)
            yield one

    def _read(self, doing: str, given: ReplyContext, is_whole: bool) -> Reading:
        setup = Setup(STEPPER, self._baseline.pipeline.model)
        return self._baseline.lab.compute(doing, read_reply, setup, given, self._limit, is_whole)

    @cached_property
    def _limit(self) -> float:
        """Unless told, a device may compute in 16 bits and quantise its cache, and activations beside weights."""
        assert self.subject.observed is not None
        properties, weights = self.subject.setup.properties, narrowest_weights(self._baseline.graph)
        told = properties if self.subject.observed.types else {}
        is_quantised = quantises_activations({GROUP: 32, **told}, weights)
        types = [told.get(PRECISION, "bf16"), *["i8"] * is_quantised]
        return output_limit(noise(types, [one or "u8" for one in cache_types(told)]))


def _by_cost(tried: tuple[Hypothesis, Reading]) -> tuple[bool, float]:
    return tried[0].guess != Guess.NAN, tried[1].fit.cost
