"""The user's calls, against each of them made alone in the baseline: on the CPU in f32."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np

from ovdebug.cases.folder import Entry
from ovdebug.checks.coverage import Coverage, NoOracle
from ovdebug.checks.logits import tie_limit
from ovdebug.checks.precision import AGREEMENT, noise, output_limit
from ovdebug.experiments.data import Call, Setup, Workload
from ovdebug.experiments.documents import digest
from ovdebug.experiments.lab import Lab
from ovdebug.graph.ir import Graph
from ovdebug.kinds.judge import Attempt, Feature
from ovdebug.kinds.limits import allowance, exact_properties
from ovdebug.kinds.staged import features, jobs, ties
from ovdebug.kinds.staged.data import Flow, Outcome
from ovdebug.kinds.staged.features import APART
from ovdebug.kinds.staged.kind import StagedKind, in_force
from ovdebug.kinds.symptoms import CutShort, OtherResult, OtherToken, Raised, Sign, Symptom
from ovdebug.kinds.text.requests import GREEDY, are_valid
from ovdebug.models.exports import Export, read_json
from ovdebug.runners.prompts import non_greedy, settings_text
from ovdebug.traces.event import Run

# Two pictures that have nothing in common are 1.4 apart. Within this, most of one is still in the other.
ALIKE = 0.5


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
    # The settings that were turned off, so that two runs can be compared.
    choosing: dict[str, Any] = field(default_factory=dict)
    in_chat: bool = False

    row, rows = 0, 1


@dataclass(eq=False)
class StagedJudge:
    """`limit` is that of the first run. No later one is allowed more, whatever it changes."""

    lab: Lab
    kind: StagedKind
    export: Export
    limit: float | None = None
    _plain: dict[str, Outcome] = field(default_factory=dict)
    # What was made last. Without a decoder a call leaves nothing behind, so one baseline serves all of these.
    _made: list[StagedRequest] = field(default_factory=list)

    def make(self, doing: str, setup: Setup, workload: Workload, attempt: int = 0) -> list[StagedRequest]:
        kind, places = self.kind, workload.asking
        calls = [call.changed(**{APART: None}) for call in workload.calls]
        groups = [kind.alone(x) if APART in y.arguments else [x] for x, y in zip(calls, workload.calls, strict=True)]
        made = [self._greedy(call) for group in groups for call in group]
        results, run = self.lab.compute(doing, jobs.make_calls, setup, made, attempt)
        outcomes = self._gathered([groups[place] for place in places], results)
        self.limit = self._limit_of(run) if self.limit is None else self.limit
        self._made, own = [], read_json(self.export.folder / "generation_config.json") if kind.decoder else {}
        for number, (place, alone) in enumerate(zip(places, kind.requests(calls, outcomes), strict=True)):
            settings = ({} if "generation_config" in alone.arguments else own) | in_force(alone)
            choosing = non_greedy(SimpleNamespace(**settings)) if kind.decoder else {}
            outcome, in_chat = outcomes[number], not isinstance(alone.arguments.get("prompt", ""), str)
            is_empty = not outcome.error and kind.is_empty(outcome)
            facts = setup, run, outcome, is_empty, choosing, in_chat
            self._made.append(StagedRequest(number, place, calls[place], self._greedy(alone), *facts))
        return self._made

    def unanswered(self, setup: Setup, workload: Workload, call: int) -> tuple[Attempt, StagedRequest]:
        attempt = Attempt.of(setup, workload, place := workload.asking[call], 0)
        return attempt, StagedRequest(call, place, attempt.call, attempt.call, setup, Run(setup.kind), Outcome())

    def comparable(
        self, setup: Setup, workload: Workload, asked: Sequence[StagedRequest]
    ) -> tuple[Setup, Workload, list[Coverage]]:
        sampled = [(one.call, settings_text(one.choosing)) for one in asked if one.choosing]
        return setup, workload, [Coverage.of("sampler", NoOracle.SAMPLER, settings=x).at(call) for call, x in sampled]

    def symptom(self, request: StagedRequest) -> Symptom | None:
        kind, own = self.kind, request.outcome
        if own.error:
            return Symptom(Sign.ERROR, Raised(own.error))
        plain, limit = self.plain(request), min(self.limit or np.inf, self._limit_of(request.run))
        if request.is_empty and not (plain.error or kind.is_empty(plain)):
            return Symptom(Sign.SHORT, CutShort(None))
        if (distance := kind.distance(own, plain)) <= AGREEMENT:
            return None
        if kind.decoder and not plain.error:
            flow = self.lab.compute(
                "Reading the logits", jobs.follow, kind.baseline(request.setup), request.alone, [], 0
            )
            if (found := ties.parting(kind.decoder, flow, own)) and found.is_tie(limit):
                return Symptom(Sign.TIE, OtherToken(None, None, found.lead, tie_limit(found.logits, limit)), found.step)
        adds_up = kind.accumulates and max(limit, AGREEMENT) < distance <= ALIKE and limit > AGREEMENT
        seen = OtherResult(kind.against(own, plain), adds_up)
        return Symptom(Sign.TIE if distance <= limit or adds_up else Sign.WRONG, seen)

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
        if request.outcome.error and (room := self.export.context_length):
            yield from features.of_length(self.kind, room)
        yield from features.of_setup(self.kind, attempt.setup, request.run, crashed or bool(request.outcome.error))

    def in_f32(self, attempt: Attempt) -> tuple["StagedJudge", Attempt] | None:
        exact = exact_properties(attempt.setup)
        return None if exact is None else (replace(self, limit=None), features.exactly(attempt, exact))

    def against_script(
        self, entry: Entry, asked: StagedRequest, judged: StagedRequest, types: Sequence[str]
    ) -> Symptom | None:
        if not entry.finished or asked.outcome.error:
            return None
        if entry.error:
            # The replay is greedy, so it cannot meet what is wrong with the other settings.
            is_invalid = bool(asked.choosing) and not are_valid(asked.choosing | {"max_new_tokens": 1})
            return Symptom(Sign.ERROR, Raised(entry.error, is_invalid))
        if asked.choosing or entry.result is None:
            return None  # The script has sampled, or did not wait for the result.
        got = self.kind.captured(asked.given, entry.result)
        if self.kind.distance(got, asked.outcome) <= max(self._limit_of(asked.run), output_limit(noise(types))):
            return None
        return Symptom(Sign.UNJUDGED, self.kind.against(got, asked.outcome))

    def time(self, setup: Setup, workload: Workload, attempt: int) -> list[float]:
        return self.lab.compute("Timing it", jobs.time_calls, setup, list(workload.calls), attempt)

    def _greedy(self, call: Call) -> Call:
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
