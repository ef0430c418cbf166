"""The user's calls, against each of them made alone in the baseline: on the CPU in f32."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np

from ovdebug.cases.folder import Entry
from ovdebug.checks.coverage import CALL, SAMPLER, Compared, Coverage, Missed, NoOracle
from ovdebug.checks.logits import tie_limit
from ovdebug.checks.precision import AGREEMENT, ALIKE, noise, output_limit
from ovdebug.checks.sampler import Sampler
from ovdebug.experiments.data import Call, Setup, Workload
from ovdebug.experiments.documents import digest
from ovdebug.experiments.lab import Lab
from ovdebug.graph.ir import Graph
from ovdebug.kinds import delivery, draws
from ovdebug.kinds.draws import Drawn, SampledRun, is_top_p_first
from ovdebug.kinds.judge import Attempt, Feature
from ovdebug.kinds.limits import allowance, exact_properties
from ovdebug.kinds.staged import features, jobs, ties
from ovdebug.kinds.staged.choices import Follower
from ovdebug.kinds.staged.data import Flow, Outcome
from ovdebug.kinds.staged.features import APART
from ovdebug.kinds.staged.kind import StagedKind, in_force
from ovdebug.kinds.symptoms import Broken, CutShort, OtherResult, OtherToken, Raised, Sign, Symptom
from ovdebug.kinds.text.requests import GREEDY, are_valid
from ovdebug.models.exports import Export, read_json
from ovdebug.models.pipelines import SPEECH
from ovdebug.runners.devices import is_npu
from ovdebug.runners.prompts import non_greedy, settings_text
from ovdebug.tokens.vocabulary import Vocabulary, token_ids
from ovdebug.traces.event import Run

_PLAIN_WORDS = re.compile(r"( [A-Z]?[a-z]+[,.?!]?)+")


@dataclass(frozen=True, eq=False)
class StagedRequest:
    """`given` is the call as it was made, and `alone` has all that earlier calls have left for it too."""

    call: int
    place: int
    given: Call
    alone: Call
    setup: Setup
    run: Run
    outcome: Outcome
    is_empty: bool = False
    # The settings in force, where the model gives tokens.
    settings: dict[str, Any] = field(default_factory=dict)
    in_chat: bool = False
    sampled: SampledRun = field(default_factory=lambda: SampledRun(1))

    row, rows = 0, 1

    @property
    def choosing(self) -> dict[str, Any]:
        """The settings that can make it pass over the likeliest token."""
        size = self.settings.get("no_repeat_ngram_size") or sys.maxsize
        return non_greedy(SimpleNamespace(**self.settings)) | (
            {"no_repeat_ngram_size": size} if size < sys.maxsize else {}
        )

    @property
    def is_sampled(self) -> bool:
        return bool(self.settings.get("do_sample"))


@dataclass(eq=False)
class StagedJudge:
    """`limit` is that of the first run. No later one is allowed more, whatever it changes."""

    lab: Lab
    kind: StagedKind
    export: Export
    limit: float | None = None
    is_exact: bool = False
    _plain: dict[str, Outcome] = field(default_factory=dict)
    # What was made last. Without a decoder a call leaves nothing behind, so one baseline serves all of these.
    _made: list[StagedRequest] = field(default_factory=list)

    def make(self, doing: str, setup: Setup, workload: Workload, attempt: int = 0) -> list[StagedRequest]:
        kind, places = self.kind, workload.asking
        calls = [call.changed(**{APART: None}) for call in workload.calls]
        groups = [kind.alone(x) if APART in y.arguments else [x] for x, y in zip(calls, workload.calls, strict=True)]
        made = [call for group in groups for call in group]
        results, run = self.lab.compute(doing, jobs.make_calls, setup, made, attempt)
        outcomes = self._gathered([groups[place] for place in places], results)
        self.limit = self._limit_of(run) if self.limit is None else self.limit
        self._made, own = [], read_json(self.export.folder / "generation_config.json") if kind.decoder else {}
        for number, (place, alone) in enumerate(zip(places, kind.requests(calls, outcomes), strict=True)):
            settings = ({} if "generation_config" in alone.arguments else own) | in_force(alone)
            outcome, in_chat = outcomes[number], not isinstance(alone.arguments.get("prompt", ""), str)
            is_empty = not outcome.error and kind.is_empty(outcome)
            facts = setup, run, outcome, is_empty, settings if kind.decoder else {}, in_chat
            request = StagedRequest(number, place, calls[place], alone, *facts)
            self._made.append(request if request.choosing else replace(request, alone=self.greedy(alone)))
        sampled = SampledRun(sum(one.is_sampled for one in self._made))
        self._made = [replace(one, sampled=sampled) for one in self._made]
        return self._made

    def unanswered(self, setup: Setup, workload: Workload, call: int) -> tuple[Attempt, StagedRequest]:
        attempt = Attempt.of(setup, workload, place := workload.asking[call], 0)
        return attempt, StagedRequest(call, place, attempt.call, attempt.call, setup, Run(setup.kind), Outcome())

    def comparable(
        self, setup: Setup, workload: Workload, asked: Sequence[StagedRequest]
    ) -> tuple[Setup, Workload, list[Coverage]]:
        calls = [*workload.calls]
        coverage = [x.at(one.call) for one in asked for x in self.kind.unjudged(one.alone, one.outcome, self.export)]
        for one in (one for one in asked if one.choosing and not one.outcome.error):
            calls[one.place], entry = self.greedy(calls[one.place]), Coverage.of(SAMPLER, Compared.BEAMS_BY_GENAI)
            is_free = not one.settings.get("structured_output_config")
            if self.kind.can_follow(one.alone) and one.outcome.tokens is not None and is_free:
                entry = Coverage.of(SAMPLER, Compared.WHOLE, against="the baseline's logits, put through the settings")
            elif one.is_sampled or not is_free:
                entry = Coverage.of(SAMPLER, Missed.SAMPLER, settings=settings_text(one.choosing))
            coverage.append(entry.at(one.call))
        return setup, Workload(tuple(calls)), coverage

    def symptom(self, request: StagedRequest) -> Symptom | None:
        kind, own = self.kind, request.outcome
        if own.error:
            is_invalid = bool(request.choosing) and not are_valid(request.choosing | {"max_new_tokens": 1})
            return Symptom(Sign.ERROR, Raised(own.error, is_invalid))
        if broken := next(self._broken(request, own), None):
            return Symptom(Sign.WRONG, broken)
        limit = min(self.limit or np.inf, self._limit_of(request.run))
        if request.choosing:
            return self._of_choices(request, limit)
        plain = self.plain(request)
        if request.is_empty and not (plain.error or kind.is_empty(plain)):
            return Symptom(Sign.SHORT, CutShort(None))
        if (distance := kind.distance(own, plain)) <= AGREEMENT:
            return None
        if kind.decoder and not plain.error:
            flow = self.lab.compute(
                "Reading the logits", jobs.follow, kind.baseline(request.setup), request.alone, [], 0
            )
            if (found := ties.parting(kind, flow, own)) and found.is_tie(limit):
                return Symptom(Sign.TIE, OtherToken(None, None, found.lead, tie_limit(found.logits, limit)), found.step)
        adds_up = kind.accumulates and max(limit, AGREEMENT) < distance <= ALIKE and limit > AGREEMENT
        seen = OtherResult(kind.against(own, plain), adds_up)
        return Symptom(Sign.TIE if distance <= limit or adds_up else Sign.WRONG, seen)

    def _broken(self, request: StagedRequest, outcome: Outcome) -> Iterator[Broken]:
        def unstopped(count: int) -> str:
            longer = request.alone.changed(stop_strings=set(), max_new_tokens=count)
            return self.plain(replace(request, alone=longer)).text or ""

        return self.kind.broken(request.alone, outcome, self.export, unstopped)

    def _of_choices(self, request: StagedRequest, limit: float) -> Symptom | None:
        kind, own, label = self.kind, request.outcome, Vocabulary.of(self.export.tokenizer).label
        follower = Follower(self.lab, kind, self.export, kind.baseline(request.setup), request.alone)
        if own.tokens is None or not kind.can_follow(request.alone) or request.settings.get("structured_output_config"):
            if request.is_sampled:
                return None
            if kind.distance(own, plain := self.plain(request)):
                return Symptom(Sign.WRONG if self.is_exact else Sign.TIE, OtherResult(kind.against(own, plain)))
            return self._of_the_best_beam(request, follower, limit)
        stops = request.settings.get("stop_token_ids") or {self.export.tokenizer.get_eos_token_id()}
        sampler = Sampler.of(
            request.settings | {"stop_token_ids": stops}, top_p_first=is_top_p_first(request.setup.release)
        )
        drawn = follower.read(sampler, own.tokens, limit) if own.tokens else None
        found = draws.of_tokens(drawn, label) if drawn else None
        if not request.is_sampled or (found and found.sign != Sign.TIE):
            return found

        def draw(seeds: Sequence[int]) -> Iterator[Drawn]:
            asked = request.alone.changed(max_new_tokens=draws.LENGTH, stop_strings=set())
            calls = [asked.changed(rng_seed=seed) for seed in seeds]
            outcomes = self.each_alone("Drawing more replies, to test the sampler", request.setup, calls)
            return (follower.read(sampler, one.tokens, limit) for one in outcomes if one.tokens)

        is_first = request.sampled.is_first(sampler, request.place)
        return draws.of_distribution(drawn, sampler, request.sampled.replies, is_first, draw, label) or found

    def _of_the_best_beam(self, request: StagedRequest, follower: Follower, limit: float) -> Symptom | None:
        """GenAI gives only its text. Whisper's plain words are split as its tokenizer splits them."""
        text, is_followed = (
            request.outcome.text or "",
            self.kind.pipeline == SPEECH and self.kind.can_follow(request.alone),
        )
        if not (is_followed and _PLAIN_WORDS.fullmatch(text)):
            return None
        tokens = token_ids(self.export.tokenizer.encode(text, add_special_tokens=False))
        return draws.of_a_beam(follower.read(Sampler(), tokens, limit), request.settings.get("num_beams", 1))

    def plain(self, request: StagedRequest) -> Outcome:
        """Return the baseline's result."""
        setup = self.kind.baseline(request.setup)
        if (key := digest((setup, request.alone))) not in self._plain:
            others = [] if self.kind.decoder else [one for one in self._made if one.setup == request.setup]
            wanted = {digest((setup, one.alone)): one.alone for one in (request, *others)}
            wanted = {name: one for name, one in wanted.items() if name not in self._plain}
            self._plain |= zip(
                wanted, self.each_alone("Making each call alone", setup, [*wanted.values()]), strict=True
            )
        return self._plain[key]

    def each_alone(self, doing: str, setup: Setup, requests: Sequence[Call]) -> list[Outcome]:
        """Return the result of each request, made in its simplest way in one pipeline."""
        groups = [self.kind.alone(request) for request in requests]
        calls = [call for group in groups for call in group]
        return self._gathered(groups, self.lab.compute(doing, jobs.make_calls, setup, calls, 0)[0])

    def outside_the_chat(self, asked: StagedRequest) -> None:
        return None

    def features(self, attempt: Attempt, request: StagedRequest, crashed: bool) -> Iterator[Feature]:
        yield from features.of_calls(self.kind, attempt, request.alone)
        if attempt.setup.release:
            yield from features.of_resizing(attempt.setup, request.alone, self.kind.scaled(self.export, request.alone))
        longest = max((len(text.encode()) for text in request.alone.arguments.get("texts", ())), default=0)
        longest += len(request.alone.arguments.get("query", "").encode())
        if request.outcome.error and (room := self.export.context_length) and longest > room // 2:
            yield from features.of_length(self.kind, room)
        is_detected = request.outcome.language and not in_force(request.alone).get("language")
        if is_detected and (language := self.plain(request).language):
            yield features.of_detecting(language)
        if is_npu(attempt.setup.device):
            yield from features.of_the_npu(attempt.setup, self.export)
        yield from features.of_setup(self.kind, attempt.setup, request.run, crashed or bool(request.outcome.error))

    def in_f32(self, attempt: Attempt) -> tuple["StagedJudge", Attempt] | None:
        exact = exact_properties(attempt.setup)
        return None if exact is None else (replace(self, limit=None, is_exact=True), features.exactly(attempt, exact))

    def on_its_device(self, setup: Setup) -> "StagedJudge":
        return self

    def against_script(self, entry: Entry, asked: StagedRequest, types: Sequence[str]) -> Symptom | None:
        if not entry.finished or asked.outcome.error:
            return None
        if entry.error:
            return Symptom(Sign.ERROR, Raised(entry.error))
        if entry.result is None:
            return None  # The script did not wait for the result.
        got = self.kind.captured(asked.given, entry.result)
        limit = max(self._limit_of(asked.run), output_limit(noise(types)))
        if self.kind.distance(got, asked.outcome) <= (ALIKE if self.kind.is_random else limit):
            return None
        return Symptom(Sign.UNJUDGED, self.kind.against(got, asked.outcome))

    def delivered(self, entry: Entry, asked: StagedRequest) -> Iterator[Broken | Coverage]:
        if self.kind.is_random and not entry.error:
            yield Coverage.of(CALL, NoOracle.RANDOM_DROPOUT)
        if entry.error or entry.result is None or not self.kind.decoder:
            return
        got = self.kind.captured(asked.given, entry.result)
        if not (asked.outcome.error or any(self._broken(asked, asked.outcome))):
            yield from self._broken(asked, got)
        yield from delivery.check(entry, got.text or "", 0, self.export.tokenizer.decode)

    def time(self, setup: Setup, workload: Workload, attempt: int) -> list[float]:
        return self.lab.compute("Timing it", jobs.time_calls, setup, list(workload.calls), attempt)

    def greedy(self, call: Call) -> Call:
        return call.changed(**GREEDY) if self.kind.decoder and call.gives_result else call

    def _gathered(self, groups: Sequence[Sequence[Call]], results: Sequence[Outcome]) -> list[Outcome]:
        flows = (Flow([], one) for one in results)
        return [
            next(flows).outcome if len(group) == 1 else self.kind.gathered([*islice(flows, len(group))]).outcome
            for group in groups
        ]

    def _limit_of(self, run: Run) -> float:
        return max(allowance(run), self._least_limit)

    @cached_property
    def _least_limit(self) -> float:
        """A graph that quantises its activations rounds them at any precision."""
        nodes = (node for xml in self.export.irs for node in Graph.read(xml).nodes)
        return output_limit(noise(["i8"] * any(node.type == "FakeQuantize" for node in nodes)))
