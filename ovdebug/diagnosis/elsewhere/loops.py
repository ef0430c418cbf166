"""A script's own loop, or transformers', against the same tokens fed properly to a fresh request.

A call is one sequence, from its prompt to the next. Its tokens are read from what the loop fed. The last token is never
fed, so the likeliest stands for it. The script's logits at each step are compared with those of the same tokens, fed
properly to a fresh request. Then the model gets the usual checks, with `--reference` too.

Each has the script's `line`. A wrong input is fed both ways in f32, and is no finding if the logits are the same.

A loop's sampler is not known. Its tokens pass if a temperature of 1.25 could have drawn them, and else the verdict is
`incomplete`. Where the prompt is fed token by token, that is asked of the last four. When a loop stops, and how it
makes and decodes its ids, is not judged.

To notice a late read, an array that shares a request's memory is handed out as a subclass of `np.ndarray`. Native code
can read it unnoticed, so a script is `incomplete` if it keeps three such arrays from one line, or one unread for longer
than a later one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from ovdebug.cases.passes import Feed, Top
from ovdebug.checks.coverage import Compared, Missed, NoOracle
from ovdebug.checks.logits import tie_limit
from ovdebug.checks.plausibility import Plausibility
from ovdebug.checks.precision import AGREEMENT, noise, output_limit
from ovdebug.checks.sampler import Sampler
from ovdebug.diagnosis.code.inputs import StrayToken, is_padded
from ovdebug.diagnosis.elsewhere.check import ElsewhereCheck, Verdict
from ovdebug.diagnosis.elsewhere.feeding import apart, distance, feed_in_turn
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.proof import AGAIN, test
from ovdebug.experiments.channel import WorkerDied
from ovdebug.experiments.data import IR, REFERENCE, Setup, Workload
from ovdebug.graph.routers import find_routers
from ovdebug.kinds import draws
from ovdebug.kinds.draws import Drawn
from ovdebug.kinds.limits import allowance
from ovdebug.kinds.symptoms import Sign, Symptom
from ovdebug.kinds.text.baseline import logits_of
from ovdebug.kinds.text.requests import Answer, Request
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.subjects.replies import NO_STATE, Looped, Misfed, Misread, Seen, Slip, up_to_a_stop
from ovdebug.tokens.logits import best_token

# A loop's temperature is not known. Above this one, its tokens cannot be told from wrong ones.
_WARMEST = Sampler(do_sample=True, temperature=1.25)
_OWN_CODE = "your own code"
# Of a prompt that is fed token by token and its reply, so many of the last are taken to be the loop's choice.
_LAST_CHOICES = 4
# A router's tie puts at most this share of a reply's tokens off.
_TIED = 1 / 4
_SETTINGS = {
    **dict.fromkeys((Slip.NOT_RESET, Slip.RESET_IN_REPLY), "reset_state"),
    Slip.FED_AGAIN: "input_ids",
    Slip.RIGHT_PADDING: "padding_side",
}


@dataclass(frozen=True)
class WronglyFed:
    """`error` is in logits. `tokens` are the labels of the likeliest as it was fed, and when fed properly."""

    mistake: Misfed
    error: float
    tokens: tuple[str | None, str]


@dataclass(frozen=True)
class WronglyRead:
    mistake: Misread
    took: str
    best: str
    lead: float


@dataclass(frozen=True)
class OtherLogits:
    """At this step the script's logits are off by `error`, though nothing is wrong with what it fed."""

    step: int
    error: float
    limit: float
    is_batch: bool


@dataclass(frozen=True)
class InferenceFailed:
    error: str


@dataclass(frozen=True)
class OtherChoice:
    symptom: Symptom


@dataclass(frozen=True)
class DefaultLength:
    count: int


@dataclass(eq=False)
class LoopCheck(ElsewhereCheck[Looped]):
    def _judge(self, request: Request, reply: Looped) -> Verdict:
        baseline, tokens = self._baseline, reply.tokens
        if reply.rows > 1 and reply.settings is None:
            # A row that has ended is fed padding until the others have.
            tokens = up_to_a_stop(tokens, request.settings["stop_token_ids"])
        is_greedy = all(x.top and tokens[step] == x.top.ids[0] for step, x in reply.seen.items() if step < len(tokens))
        is_free = (reply.settings is None and not (is_greedy and len(reply.seen) >= len(tokens))) or reply.others
        answer = Answer(tokens, baseline.tokenizer.decode(tokens) if tokens else "")
        request = replace(request, answer=answer, chosen_by=_OWN_CODE if is_free else "")
        ids = baseline.ids(request)
        self._note(request, Compared.WHOLE, against="the same tokens, fed properly to a fresh request")
        if reply.rows > 1 and is_padded(ids, baseline.tokenizer):
            facts = StrayToken(baseline.vocabulary.label(baseline.tokenizer.get_pad_token_id()), reply.row, True)
            return Verdict(request, Finding("input", facts, origin="application", rank=Rank.INPUT))
        for mistake in reply.mistakes:
            finding = self._of_misread(mistake) if isinstance(mistake, Misread) else self._of_misfed(reply, mistake)
            if finding:
                return Verdict(request, replace(finding, line=mistake.line), max(len(mistake.tokens) - len(ids), 0))
        if reply.error:
            return Verdict(request, Finding("unknown", InferenceFailed(reply.error), rank=Rank.INPUT))
        if not tokens:
            self._note(request, Missed.EMPTY)
            return Verdict(request)
        return self._of_logits(request, reply) or self._of_choices(request, reply, is_greedy) or Verdict(request)

    def _of_misfed(self, reply: Looped, mistake: Misfed) -> Finding | None:
        """Feed it both ways in f32, where limits are tight. A mistake that changes nothing is none."""
        alone, feeds = self._alone(mistake.tokens), reply.feeds[: mistake.seen.feeds]
        fed = self._fed("Feeding a request as your script did", self._exact, feeds, mistake.seen.row)
        if distance(fed, alone) <= AGREEMENT or not np.isfinite(alone).all():
            return None
        own, limit = mistake.seen.top, self._limit(None)
        if self._is_exact and distance(own, alone) <= limit < apart(own, fed, alone):
            return None  # The script's state was not as it seemed.
        right = self._fed("Feeding the same tokens correctly", self._exact, mistake.right, mistake.seen.row)
        seen = own if self._is_exact and distance(own, alone) > AGREEMENT else fed
        change, control = ("feeding it properly", right), ("feeding it as before", fed)
        proof = test(lambda top: distance(top, alone), seen, change, control, AGREEMENT)
        label = self._baseline.vocabulary.label
        labels = label(seen.ids[0]) if seen else None, label(best_token(alone))
        facts = WronglyFed(mistake, proof.before * tie_limit(alone, 1), labels)
        setting = _SETTINGS.get(mistake.slip) or next(iter(mistake.inputs)).split()[0]
        # Inside transformers' `generate`, only the mask and the padding are the script's.
        is_own = reply.settings is None or setting in ("padding_side", "attention_mask")
        finding = Finding("state" if setting in ("reset_state", "beam_idx") else "input", facts, proof=proof)
        return replace(finding, setting=setting, origin="application" if is_own else None, rank=Rank.INPUT)

    def _of_misread(self, mistake: Misread) -> Finding:
        alone, label = self._alone(mistake.tokens), self._baseline.vocabulary.label

        def behind(token: int) -> float:
            return float(alone.max() - alone[token])

        change, control = ("reading the last token's row", mistake.best), ("reading that row again", mistake.took)
        proof = test(
            behind, mistake.took, change, control, min(behind(mistake.best), tie_limit(alone, self._limit(None)))
        )
        facts = WronglyRead(mistake, label(mistake.took), label(mistake.best), behind(mistake.took))
        setting = "padding_side" if mistake.slip == Slip.RIGHT_PADDING else "logits"
        return Finding("input", facts, proof=proof, setting=setting, origin="application", rank=Rank.INPUT)

    def _of_logits(self, request: Request, reply: Looped) -> Verdict | None:
        """With another setup than the script's, its passes are made again there."""
        tokens, setup = self._tokens(request), replace(self.subject.setup, kind=IR)
        seen = {step: one for step, one in reply.seen.items() if step < len(tokens)}
        if not seen:
            self._note(request, Missed.UNJUDGED, why="its logits could not be told from the other rows'")
            return None
        if not self._is_exact:
            again = self._baseline.lab.compute("Feeding a request as your script did", feed_in_turn, setup, reply.feeds)
            seen = {step: one._replace(top=_top(again, one)) for step, one in seen.items()}
        trace = self._baseline.follow(request, tokens)
        limit = self._limit(allowance(trace.run))
        # Where the baseline has NaN too, the checks of the model say why.
        rows = (
            (step, row) for step, row in enumerate(logits_of(trace, tokens)) if step in seen and np.isfinite(row).all()
        )
        errors = {step: error for step, row in rows if (error := distance(seen[step].top, row)) > limit}
        if not errors:
            return None
        step, is_rare = min(errors), len(errors) <= max(_TIED * len(seen), 1) and max(errors.values()) < np.inf
        row = next(islice(logits_of(trace, tokens), step, None))
        finding = self._of_other_logits(request, reply, step, seen[step], row, limit, is_rare)
        return Verdict(request, finding, step) if finding else None

    def _of_other_logits(
        self, request: Request, reply: Looped, step: int, seen: Seen, row: np.ndarray, limit: float, is_rare: bool
    ) -> Finding | None:
        setup, feeds, scale = replace(self.subject.setup, kind=IR), reply.feeds[: seen.feeds], tie_limit(row, 1)
        facts = OtherLogits(step, distance(seen.top, row) * scale, limit * scale, len(feeds[-1].ids) > 1)
        again = self._fed("Feeding a request as your script did", setup, feeds, seen.row)
        if apart(seen.top, again, row) > limit:
            if not reply.is_state_assumed:
                return Finding("unknown", facts, rank=Rank.SYMPTOM)
            self._note(request, Missed.UNJUDGED, why=NO_STATE)
            return None
        measure, finding = partial(distance, logits=row), Finding("state", facts, origin="plugin", rank=Rank.CALLS)
        if "CACHE_DIR" in setup.properties:
            anew = self._fed("Trying without CACHE_DIR", setup.changed(CACHE_DIR=None), feeds, seen.row)
            if (proof := test(measure, seen.top, ("leaving CACHE_DIR out", anew), (AGAIN, again), limit)).holds:
                fix = {"properties": {"CACHE_DIR": None}}
                return replace(finding, cause="runtime-setting", proof=proof, setting="CACHE_DIR", fix=fix)
        alone = self._alone([*self._baseline.ids(request), *self._tokens(request)[:step]])
        if distance(self._fed("Feeding it so in f32", self._exact, feeds, seen.row), alone) > AGREEMENT:
            finding = replace(finding, origin="export")
        elif find_routers(self._baseline.graph):
            why = "its logits are right in f32 only, for more tokens than a router's tie explains"
            self._note(request, Compared.ROUTER_TIE if is_rare else Missed.UNJUDGED, why=why)
            return None
        lone = Top([best := best_token(row)], row[[best]])
        proof = test(measure, seen.top, ("feeding the sequence alone", lone), (AGAIN, again), limit)
        return replace(finding, proof=proof, setting="batch" if facts.is_batch else None)

    def _of_choices(self, request: Request, reply: Looped, is_greedy: bool) -> Verdict | None:
        if not self._is_exact:
            self._chosen(request, NoOracle.OTHER_SETUP)
        elif reply.settings is None and is_greedy:
            self._chosen(request, Compared.WHOLE, against="its own logits: each token is the likeliest")
        elif reply.others or (reply.settings or {}).get("num_beams", 1) > 1:
            self._chosen(request, NoOracle.OWN_CHOICE, what=", ".join(reply.others) or "transformers' beam search")
        else:
            return self._of_draws(request, reply)
        return None

    def _of_draws(self, request: Request, reply: Looped) -> Verdict | None:
        tokens, ids = self._tokens(request), self._baseline.ids(request)
        trace = self._baseline.follow(request, tokens)
        limit, rows = self._limit(allowance(trace.run)), partial(logits_of, trace, tokens)
        if reply.settings is None:
            choices = {*(reply.choices if len(ids) > 1 else reply.choices[-_LAST_CHOICES:])}
            run = Plausibility()
            for step, row in enumerate(rows()):
                run = run.after(_WARMEST, row, tokens[step], tie_limit(row, limit)) if step in choices else run
            reason = NoOracle.OWN_CHOICE if run.first_misfit is None else Missed.UNLIKELY_TOKENS
            self._chosen(request, reason, what=_OWN_CODE, step=run.first_misfit)
            return None
        self._chosen(request, Compared.WHOLE, against="the baseline's logits, put through the settings in NumPy")
        found = draws.of_tokens(
            Drawn.read(Sampler.of(reply.settings), ids, tokens, rows, limit), self._baseline.vocabulary.label
        )
        if found and found.sign == Sign.WRONG:
            return Verdict(request, Finding("unknown", OtherChoice(found), rank=Rank.SYMPTOM), found.step)
        if reply.settings.get("default_length") and tokens[-1] not in reply.settings.get("stop_token_ids", ()):
            finding = Finding("generation-config", DefaultLength(len(tokens)), setting="max_new_tokens")
            self._found(request, replace(finding, origin="application", rank=Rank.SETTING))
        return None

    def _fed(self, doing: str, setup: Setup, feeds: Sequence[Feed], row: int) -> Top | None:
        """Return one row's likeliest tokens after the last pass, if that runs."""
        try:
            return _top(self._baseline.lab.compute(doing, feed_in_turn, setup, [*feeds]), Seen(None, len(feeds), row))
        except WorkerDied:
            return None

    def _alone(self, tokens: list[int]) -> np.ndarray:
        """Return the logits after these tokens, from a fresh request on the CPU in f32."""
        setup, asked = Setup(REFERENCE, self._exact.model), Workload.of("generate", inputs=tokens, at_once=True)
        trace = self._baseline.lab.run("Feeding the same tokens to a fresh request", setup, asked, taps=(), follow=[0])
        return next(logits_of(trace, [0]))

    def _limit(self, known: float | None) -> float:
        """Return how far the script's logits may be from a run here. Without one at hand, 16 bits are assumed."""
        assert self.subject.observed is not None
        return max(known or output_limit(noise(["bf16"])), output_limit(noise(self.subject.observed.types)))

    @staticmethod
    def _tokens(request: Request) -> list[int]:
        return (request.answer and request.answer.tokens) or []

    @property
    def _exact(self) -> Setup:
        return Setup(IR, self._baseline.pipeline.model, "CPU", FULL_PRECISION)

    @property
    def _is_exact(self) -> bool:
        return self.subject.observed is not None and self.subject.observed.is_exact


def _top(passes: list[list[Top]], seen: Seen) -> Top | None:
    return passes[seen.feeds - 1][seen.row] if len(passes) >= seen.feeds and passes[seen.feeds - 1] else None
