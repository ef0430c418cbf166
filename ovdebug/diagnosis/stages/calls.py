"""The top rung: the user's calls, against each of them made alone in the baseline."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ovdebug.checks.precision import GROUP, PRECISION, SUMMED_IN_F16, bits, output_limit
from ovdebug.diagnosis.code.examination import alone
from ovdebug.diagnosis.findings import REPORT_IT, TIE_ADVICE, Cause, Finding, Origin, Rank
from ovdebug.diagnosis.model.check import BACKEND
from ovdebug.diagnosis.proof import Proof
from ovdebug.diagnosis.stages.subjects import StagedSubject, baseline, said
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import Call, Setup
from ovdebug.experiments.lab import Lab
from ovdebug.kinds.limits import allowed_noise
from ovdebug.kinds.staged import jobs, ties
from ovdebug.kinds.staged.data import Outcome
from ovdebug.kinds.staged.kind import gives_result
from ovdebug.kinds.text.requests import GREEDY
from ovdebug.runners.devices import FULL_PRECISION, is_cpu, is_gpu, is_npu, unquantised
from ovdebug.runners.pipelines.building import TWO_BACKENDS
from ovdebug.traces.event import Run

# Two pictures that have nothing in common are 1.4 apart. Within this, most of one is still in the other.
ALIKE = 0.5
_PLAINEST = "Making each call alone, in the baseline"


def allowance(run: Run) -> float:
    """Return how far a healthy run with these settings strays from one in f32."""
    limit = output_limit(allowed_noise(run))
    is_summed = is_gpu(run.device or "CPU") and run.properties.get(PRECISION) == "f16"
    return max(limit, SUMMED_IN_F16) if is_summed else limit


@dataclass(frozen=True)
class _Change:
    """An experiment, and what it means if it cures. With `is_alone`, the call has no other before or beside it."""

    said: str
    setup: Setup
    cause: Cause
    summary: str
    origin: Origin
    properties: dict[str, Any] | None = None
    is_alone: bool = False


class CallsRung:
    """An index counts the calls that give a result. Sampling is turned off in all, so that two runs can be compared."""

    def __init__(self, lab: Lab, subject: StagedSubject) -> None:
        self._lab, self._kind, self.setup = lab, subject.kind, subject.setup
        self._calls = [x.changed(**GREEDY) if self._kind.decoder and gives_result(x) else x for x in subject.calls]
        self.outcomes, self.run = lab.compute("Making your calls", jobs.make_calls, self.setup, self._calls, 0)
        self.requests = self._kind.requests(self._calls, self.outcomes)

    def plain(self, index: int) -> Outcome:
        return self._plain(self.requests[index]) if self._kind.decoder else self._all_plain[index]

    def is_off(self, index: int) -> bool:
        return self._kind.distance(self.outcomes[index], self.plain(index)) > allowance(self.run)

    def rounding(self, index: int) -> Finding | str | None:
        """Return a near tie, or a note, if rounding explains a call that is off."""
        kind = self._kind
        own, plain = self.outcomes[index], self.plain(index)
        level = allowance(self.run)
        exact = self._exact()
        if kind.accumulates:
            if kind.distance(own, plain) > ALIKE or (exact and self._shows(index, exact)):
                return None
            return f"Rounding adds up from step to step. Against the CPU in f32, it gives {kind.against(own, plain)}."
        if kind.decoder is None or own.error or plain.error:
            return None
        flow = self._lab.compute("Reading the logits", jobs.follow, baseline(self.setup), self.requests[index], [], 0)
        if not ((found := ties.parting(kind.decoder, flow, own)) and found.is_tie(level)):
            return None
        proof = self._proof(index, exact) if exact else None
        if proof and proof.after > proof.healthy:
            return None
        evidence = (found.said("f32", level), *(["With nothing rounded, your calls do not flip."] if proof else []))
        summary = f"step {found.step} is a toss-up between two tokens"
        return Finding("near-tie", summary, evidence, TIE_ADVICE, proof=proof, origin="plugin", rank=Rank.TIE)

    def explain(self, index: int) -> Finding:
        """Change one thing at a time, until the call gives what the baseline gives."""
        symptom = f"Your call against the baseline: {self._kind.against(self.outcomes[index], self.plain(index))}."
        if self._shows_again(index) is False:
            evidence = symptom, "Made again in the same way, it gives the baseline's result."
            summary = "the same calls give another result each time"
            return Finding("state", summary, evidence, REPORT_IT, origin="plugin", rank=Rank.CALLS)
        tried = []
        for change in self._changes(index):
            if self._shows(index, change) is False:
                settings = change.properties or {}
                return Finding(
                    change.cause,
                    change.summary,
                    (symptom, f"With {change.said}, the two agree."),
                    _advice(settings),
                    proof=self._proof(index, change),
                    setting=next(iter(settings), None),
                    origin=change.origin,
                    fix={"properties": settings} if settings else None,
                    rank=Rank.CALLS,
                )
            tried.append(change.said)
        evidence = symptom, f"It stays with each of these: {'; '.join(tried) or 'there is nothing to change'}."
        return Finding("unknown", "your call differs from the baseline", evidence, REPORT_IT, rank=Rank.SYMPTOM)

    @cached_property
    def _all_plain(self) -> list[Outcome]:
        """Without a decoder, a call leaves nothing behind, so one pipeline serves all."""
        return alone(self._lab, self._kind, _PLAINEST, baseline(self.setup), self.requests)

    def _plain(self, request: Call) -> Outcome:
        return alone(self._lab, self._kind, _PLAINEST, baseline(self.setup), [request])[0]

    def _shows(self, index: int, change: _Change, attempt: int = 0) -> bool | None:
        """Whether the call is still off after a change. None is for one that GenAI refuses."""
        kind, doing = self._kind, f"Trying {change.said}" if change.said else "Making your calls again"
        try:
            if change.is_alone:
                [own], plain = alone(self._lab, kind, doing, change.setup, [self.requests[index]]), self.plain(index)
                return kind.distance(own, plain) > allowance(self.run)
            outcomes, run = self._lab.compute(doing, jobs.make_calls, change.setup, self._up_to(index), attempt)
        except OvdebugError:
            return None
        # In a chat, other replies make another request.
        plain = self._plain(kind.requests(self._up_to(index), outcomes)[index]) if kind.decoder else self.plain(index)
        return kind.distance(outcomes[index], plain) > allowance(run)

    def _shows_again(self, index: int) -> bool | None:
        unchanged = _Change(said="", setup=self.setup, cause="state", summary="", origin="plugin")
        return self._shows(index, unchanged, attempt=1)

    def _up_to(self, index: int) -> list[Call]:
        places = [place for place, call in enumerate(self._calls) if gives_result(call)]
        return self._calls[: places[index] + 1]

    def _proof(self, index: int, change: _Change) -> Proof:
        after = self._shows(index, change) is not False
        control = self._shows_again(index) is True
        return Proof.of_signs(change.said, "making the calls again", True, after, control)

    def _exact(self) -> _Change | None:
        """Return the change after which the device rounds nothing, if it can do that."""
        setup = self.setup
        if is_npu(setup.device):
            return None
        others = FULL_PRECISION if is_cpu(setup.device) else unquantised(setup.device, setup.properties)
        settings = {PRECISION: "f32"} | others
        summary = f"{PRECISION}={setup.emulate or self.run.properties.get(PRECISION)} costs accuracy"
        exact = replace(setup, emulate=None).changed(**settings)
        return _Change(said(settings), exact, "runtime-setting", summary, "plugin", settings)

    def _changes(self, index: int) -> Iterator[_Change]:
        """The most particular come first, since a wider change would cure their faults too."""
        setup, kind, request = self.setup, self._kind, self.requests[index]

        def passing(settings: dict[str, Any], cause: Cause, summary: str, origin: Origin) -> _Change:
            return _Change(said(settings), setup.changed(**settings), cause, summary, origin, settings)

        for settings in kind.paddings(setup):
            origin: Origin = "application" if {*settings} & {*setup.properties} else "export"
            yield passing(settings, "preprocessing", "padding changes the result of a batch", origin)
        for key in (key for key in setup.properties if key not in baseline(setup).properties or key in FULL_PRECISION):
            summary = f"{said({key: setup.properties[key]}) if key.isupper() else key} changes the result"
            if key.isupper() and key not in ("CACHE_DIR", BACKEND):
                yield passing({key: None}, "runtime-setting", summary, "application")
            else:
                yield passing({key: None}, "pipeline", summary, "genai")
        if len(kind.alone(request)) > 1:
            summary = "a batch differs from its texts alone"
            yield _Change("one text a call", setup, "pipeline", summary, "genai", is_alone=True)
        elif self._up_to(index)[:-1]:
            summary = "earlier calls change this one's result"
            yield _Change("this call alone, in a new pipeline", setup, "state", summary, "genai", is_alone=True)
        if setup.kind in TWO_BACKENDS and self.run.backend != "SDPA":
            change = passing({BACKEND: "SDPA"}, "state", "paged attention differs from SDPA", "plugin")
            yield replace(change, setup=change.setup.changed(scheduler_config=None))
        for key, value in _rounding(self.run, unquantised(setup.device, setup.properties), bool(kind.decoder)):
            yield passing({key: value}, "runtime-setting", f"{key}={self.run.properties[key]} costs accuracy", "plugin")
        if exact := self._exact():
            yield exact
        if not is_cpu(setup.device):
            summary = f"{setup.device} gives another result than the CPU"
            yield _Change("the CPU", replace(baseline(setup), release=setup.release), "unknown", summary, "plugin")
        if setup.release:
            summary = f"GenAI {setup.release.name} gives another result than the installed release"
            yield _Change("the installed release", replace(setup, release=None), "pipeline", summary, "genai")


def _advice(settings: dict[str, Any]) -> str:
    """Say how to make the change that cured a call. None is for a property to leave out."""
    if not settings:
        return REPORT_IT
    if None in settings.values():
        return f"Leave {next(iter(settings))} out."
    return f"Pass {said(settings)}."


def _rounding(run: Run, exact: dict[str, str], has_cache: bool) -> Sequence[tuple[str, str]]:
    """Return the settings that quantise something in this run, each with the value that does not."""
    applies = [(k, v) for k, v in exact.items() if (bits(run.weights) <= 8 if k == GROUP else has_cache)]
    return [(key, value) for key, value in applies if run.properties.get(key, value) != value]
