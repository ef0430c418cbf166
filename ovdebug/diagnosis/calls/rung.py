"""Running the user's calls, and judging each against the baseline."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ovdebug.checks.precision import PRECISION
from ovdebug.diagnosis.calls import captured
from ovdebug.diagnosis.calls.differences import Attempt
from ovdebug.diagnosis.calls.search import Search, crash_symptom
from ovdebug.diagnosis.calls.symptoms import Judge, Sign, Symptom
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.subjects import TextSubject
from ovdebug.errors import OvdebugError
from ovdebug.experiments.channel import WorkerDied
from ovdebug.experiments.data import Setup, Workload
from ovdebug.experiments.describing import defaults
from ovdebug.graph.routers import find_routers
from ovdebug.kinds.text.baseline import Baseline, scheduler_of
from ovdebug.kinds.text.requests import GREEDY, SHAPING, Request, answers, requests, with_settings
from ovdebug.runners.devices import is_gpu, is_npu, unquantised
from ovdebug.runners.pipelines.building import asked_backend
from ovdebug.runners.prompts import settings_text
from ovdebug.text import first_difference, listing

_LOSSY = {"use_cache_eviction": "Cache eviction", "use_sparse_attention": "Sparse attention"}


@dataclass(eq=False)
class CallsRung:
    """`asked` are the requests as the user made them, and `judged` the same as they can be judged.

    A sampled or penalised reply follows from no single logit, and eviction drops tokens by design. Those calls are
    judged on a greedy twin without that loss, which uses every other feature.
    """

    subject: TextSubject
    baseline: Baseline
    unchecked: list[str]
    asked: list[Request] = field(default_factory=list)
    judged: list[Request] = field(default_factory=list)
    # The indices of the requests whose reply is the baseline's, as far as the device lets that be told.
    sound: set[int] = field(default_factory=set)

    def run(self) -> Finding | None:
        """Make the calls. Return a finding only if the process dies in them."""
        self._setup, self._workload = self.subject.setup, self.subject.workload
        self._judge, self._replays_alike = Judge(self.baseline), self.subject.is_exact
        try:
            self.asked = self.judged = self._run("Running your calls", self._setup, self._workload)
            self._setup, self._workload = self._without_losses(), self._greedy_twin()
            self.judged = self._run("Running your calls without what is random or lossy", self._setup, self._workload)
        except WorkerDied as death:
            return self._explain_crash(death)
        return None

    def check(self, index: int) -> Finding | None:
        """Judge one request, and search for the cause if it is wrong."""
        request, judge = self.judged[index], self._judge
        symptom = judge.symptom(request)
        attempt = Attempt.of(self._setup, self._workload, request.place, request.row)
        if symptom and symptom.sign == Sign.ERROR and (finding := self._of_error(request, symptom)):
            return finding
        if symptom and request.in_chat and isinstance(request.prompt, list) and self._fell_back():
            symptom = Symptom(Sign.UNJUDGED, "it gives ids in a chat, and only SDPA adds those to a history")
        if symptom is None and (finding := self._of_beams_in_a_chat(self.asked[index])):
            return finding
        if symptom is None or (symptom.sign == Sign.TIE and not self.baseline.tapped):
            self.sound.add(index)
        if symptom and symptom.sign == Sign.UNJUDGED:
            self.unchecked.append(f"{self._name(request)} was not judged against the baseline: {symptom.evidence}.")
        elif symptom and symptom.sign == Sign.TIE:
            return self._look_closer(attempt, request, symptom) or self._against_captured(index)
        elif symptom and symptom.sign == Sign.WRONG and self._may_reroute():
            if finding := self._at_full_precision(attempt, request, symptom):
                return finding
            self.unchecked.append(
                f"{self._name(request)} differs from the baseline, but not at full precision, as after a tie "
                f"in a router. {symptom.evidence}"
            )
        elif symptom:
            return self._explain(judge, attempt, request, symptom)
        return self._against_captured(index)

    def _of_error(self, request: Request, symptom: Symptom) -> Finding | None:
        """Return a finding for an error that needs no search."""
        entry, call = self.subject.entry(request.call), self._call(request)
        if self.subject.is_exact and entry and entry.finished and not entry.error and entry.method == "generate":
            return replace(captured.failed_replay(symptom), call=call)
        if not request.is_valid():
            advice, summary = "Mend the arguments of generate.", "GenAI refuses the generation settings"
            return Finding(
                "generation-config",
                summary,
                (symptom.evidence,),
                advice,
                origin="application",
                call=call,
                rank=Rank.SETTING,
            )
        return None

    def _of_beams_in_a_chat(self, asked: Request) -> Finding | None:
        """In a chat, GenAI gives no tokens for beams. The chat was judged on its twin, and the beams are without it."""
        if not (_has_plain_beams(asked) and asked.answer and asked.answer.tokens is None):
            return None
        ids = self.baseline.ids(asked)
        alone = replace(asked, prompt=ids, in_chat=False, place=0, answer=self.baseline.answer(asked))
        if (symptom := self._judge.symptom(alone)) is None or symptom.sign != Sign.WRONG:
            return None
        setup = self.baseline.pipeline.changed(adapters=asked.adapters and self.baseline.adapters)
        return self._explain(
            self._judge, Attempt.of(setup, alone.alone(np.array([ids], np.int64)), 0, 0), alone, symptom
        )

    def _run(self, doing: str, setup: Setup, workload: Workload) -> list[Request]:
        return requests(setup, workload, self.baseline.own, answers(self.baseline.lab.run(doing, setup, workload)))

    def _greedy_twin(self) -> Workload:
        calls = list(self._workload.calls)
        for one in self.asked:
            other = _not_greedy(one)
            if (
                not other
                or not one.answer
                or one.answer.error
                or (_has_plain_beams(one) and one.answer.tokens is not None)
            ):
                continue
            # A greedy reply may never end, so it gets the length of the real one.
            replies = [row.answer for row in self.asked if row.call == one.call and row.answer]
            length = max(min(max(len(x.tokens or x.text) for x in replies), one.settings["max_new_tokens"]), 1)
            calls[one.place] = with_settings(calls[one.place], **GREEDY, max_new_tokens=length)
            if self.subject.is_case:
                self.unchecked.append(
                    f"Calls with {settings_text(other)} were judged on a greedy twin, not their own tokens."
                )
        return Workload(tuple(calls))

    def _without_losses(self) -> Setup:
        scheduler = scheduler_of(self._setup)
        fields = defaults("SchedulerConfig") | scheduler.fields
        lengths = (len(self.baseline.ids(one)) + len(one.answer.tokens or ()) for one in self.asked if one.answer)
        if (
            fields["use_cache_eviction"]
            and max(lengths, default=0) <= fields["cache_eviction_config"].fields["max_cache_size"]
        ):
            fields["use_cache_eviction"] = False  # Nothing was long enough to be evicted.
        if not (lossy := [key for key in _LOSSY if fields[key]]):
            return self._setup
        setup = self._setup.changed(scheduler_config=scheduler.changed(**dict.fromkeys(lossy, False)))
        effect = "changed no reply"
        for one, whole in zip(
            self.asked, self._run("Running your calls without losses", setup, self._workload), strict=True
        ):
            step = one.answer and whole.answer and first_difference(one.answer.tokens or (), whole.answer.tokens or ())
            if step is not None:
                effect = f"changes {self._name(one).lower()} from step {step}"
                break
        what = " and ".join(_LOSSY[key] for key in lossy)
        self.unchecked.append(f"{what} drops tokens by design, and {effect}. The calls were judged without it.")
        return setup

    def _look_closer(self, attempt: Attempt, request: Request, symptom: Symptom) -> Finding | None:
        """A tie that rounding made is gone at full precision, where limits are tight. A small fault is not."""
        if not self.subject.is_case and (request.call % 2 or not self.baseline.tapped):
            return None  # The lower rungs measure a lone prompt's logits themselves.
        return self._at_full_precision(attempt, request, symptom)

    def _may_reroute(self) -> bool:
        """Whether rounding can send a token to another expert, which moves logits by more than any limit."""
        setup = self._setup
        return bool(find_routers(self.baseline.graph)) and not (is_npu(setup.device) or setup.emulate)

    def _at_full_precision(self, attempt: Attempt, request: Request, symptom: Symptom) -> Finding | None:
        setup = attempt.setup
        try:
            if "CACHE_DIR" in setup.properties and not is_gpu(setup.device):
                # A compiled model from the cache must not differ in a single bit. On a GPU, any two runs may.
                search = Search(self._judge, self._is_paged())
                if search.observe(attempt.with_properties(CACHE_DIR=None), "Trying without CACHE_DIR") is None:
                    return self._explain(self._judge, attempt, request, symptom)
            if is_npu(setup.device) or setup.emulate:
                return None
            exact = unquantised(setup.device, setup.properties) | {PRECISION: "f32"}
            judge, attempt = Judge(self.baseline.changed(**exact)), attempt.with_properties(**exact)
            closer = Search(judge, self._is_paged()).observe(attempt, "Running your calls at full precision")
        except WorkerDied:
            raise
        except OvdebugError as error:
            note = f"{self._name(request)} took another token in a near tie, which was not tried at full precision."
            self.unchecked.append(f"{note} {error}")
            return None
        if closer is None or closer.sign != Sign.WRONG:
            return None
        finding = self._explain(judge, attempt, request, closer)
        return replace(
            finding, evidence=(*finding.evidence, "This was measured at full precision, where rounding hides nothing.")
        )

    def _against_captured(self, index: int) -> Finding | None:
        """Compare with what the script got. After one difference, later calls have another history."""
        request, entry = self.asked[index], self.subject.entry(self.asked[index].call)
        if not (entry and self._replays_alike and captured.differs(entry, request)):
            return None
        self._replays_alike = not request.in_chat
        is_greedy = request.answer == self.judged[index].answer and not request.choosing and not request.grammar
        finding = captured.ask(entry, request, Judge(self.baseline, self.subject.captured_types)) if is_greedy else None
        if finding is None:
            why = "they part in a near tie" if is_greedy else "a tie or the random numbers may be why"
            self.unchecked.append(f"{self._name(request)} gave the script another reply than its replay; {why}.")
        elif self.subject.omitted:
            evidence = (*finding.evidence, f"The replay lacks {listing(self.subject.omitted)}.")
            advice = "Make it from a path, and after the capture has begun. `ovdebug capture` sees the whole script."
            finding = replace(finding, evidence=evidence, advice=advice)
        return finding and replace(finding, call=self.subject.number(request.call))

    def _explain(self, judge: Judge, attempt: Attempt, request: Request, symptom: Symptom) -> Finding:
        if request.rows > 1:
            symptom = replace(symptom, evidence=f"Prompt {request.row} of the batch: {symptom.evidence}")
        paged = self._is_paged(crashed=symptom.sign == Sign.CRASH)
        finding = Search(judge, paged).explain(attempt, request, symptom, self.subject.number)
        return replace(finding, call=self._call(request))

    def _explain_crash(self, death: WorkerDied) -> Finding:
        setup, workload = self._setup, self._workload
        workload = workload if workload.asking else Workload.of("generate", inputs="Hi", max_new_tokens=1)
        place = workload.asking[death.call or 0]
        # A chat's history is made of the earlier replies.
        earlier = Workload(workload.calls[:place])
        has_history = earlier.asking and workload.calls[place].method == "generate"
        got = answers(self.baseline.lab.run("Running the calls before that", setup, earlier)) if has_history else []
        request = next(one for one in requests(setup, workload, self.baseline.own, got) if one.place == place)
        symptom = crash_symptom(death, self.subject.number)
        finding = self._explain(self._judge, Attempt.of(setup, workload, place, 0), request, symptom)
        return finding if death.call is not None else replace(finding, call=None)

    def _is_paged(self, crashed: bool = False) -> bool:
        """Read back what GenAI builds, since it falls back to SDPA without a word."""
        setup = self._setup
        if (asked := asked_backend(setup.kind, setup.device, setup.properties)) or crashed or not self.baseline.tapped:
            return asked != "SDPA"
        return self.baseline.follow(replace(self.judged[0], prompt=[0]), [0]).run.backend == "PA"

    def _fell_back(self) -> bool:
        return (
            asked_backend(self._setup.kind, self._setup.device, self._setup.properties) is None and not self._is_paged()
        )

    def _call(self, request: Request) -> int | None:
        return self.subject.number(request.call) if self.subject.is_case else None

    def _name(self, request: Request) -> str:
        return f"Call {self.subject.number(request.call)}" if self.subject.is_case else "The reply"


def _not_greedy(request: Request) -> dict[str, Any]:
    settings, empty = request.settings, defaults("GenerationConfig")
    return request.choosing | {key: settings[key] for key in SHAPING if settings[key] != empty[key]}


def _has_plain_beams(request: Request) -> bool:
    """Whether a beam's score is no more than its tokens' log-probability."""
    return {*_not_greedy(request)} == {"num_beams"} and not (request.settings["stop_strings"] or request.grammar)
