"""One pipeline's ladder: its calls against the baseline one, and that stage by stage against the reference."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ovdebug.diagnosis.calls.captured import ask_of_the_end
from ovdebug.diagnosis.code import ending, processing
from ovdebug.diagnosis.code.examination import Examination
from ovdebug.diagnosis.details import without_cache_precision
from ovdebug.diagnosis.findings import SELF_REFERENCE, Diagnosis, Exhibit, Finding, Rank, Reply, StageResult
from ovdebug.diagnosis.model.examining import Ladder
from ovdebug.diagnosis.stages import parts
from ovdebug.diagnosis.stages.calls import CallsRung, allowance
from ovdebug.diagnosis.stages.subjects import StagedSubject
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import Call
from ovdebug.experiments.lab import Lab
from ovdebug.graph.ir import Graph
from ovdebug.kinds.staged.data import Flow, Outcome
from ovdebug.kinds.staged.kind import gives_result, in_force
from ovdebug.models.exports import Export, find_export, read_json
from ovdebug.models.pipelines import IMAGE, pipeline_of
from ovdebug.models.references import Reference, Source
from ovdebug.runners.devices import has_taps
from ovdebug.runners.prompts import non_greedy, settings_text
from ovdebug.text import first_difference, listing
from ovdebug.tokens.vocabulary import Vocabulary
from ovdebug.traces.trace import Trace


@dataclass(eq=False)
class StagedDiagnoser:
    """`results` gets a diagnosis for each request that is looked into, and `checked` is how many were compared."""

    lab: Lab
    subject: StagedSubject
    given: Reference | None
    steps: int
    ladder: Ladder
    blank: Diagnosis
    results: list[Diagnosis]
    unchecked: list[str]
    checked: int = 0
    _export: Export = field(init=False)
    _reference: Export | Source = field(init=False)

    def __post_init__(self) -> None:
        setup = self.subject.setup
        if not has_taps("CPU"):
            raise OvdebugError(
                f"Following a {setup.kind} needs OpenVINO 2026.2 or later here. Upgrade, and give yours with --release."
            )
        self._export = replace(find_export(Path(setup.model)), name=self.blank.model)
        self._export.require_tokenizer()
        self._reference = reference = self._chosen_reference()
        library = "diffusers" if setup.kind == IMAGE else "transformers"
        how = "on CPU, full precision" if isinstance(reference, Export) else f"in {library}, f32"
        self.blank = replace(self.blank, reference=f"{reference.name} {how}", device=setup.device)

    def diagnose(self) -> None:
        """Of a case, look into the first call that is off, or else into the largest of each method."""
        subject, rung = self.subject, CallsRung(self.lab, self.subject)
        wanted = [i for i in range(len(rung.requests)) if subject.only in (None, subject.number(i))]
        rounded: dict[int, Finding | str] = {}
        off = []
        for index in wanted:
            self.checked += 1
            if not rung.is_off(index):
                continue
            if explained := rung.rounding(index):
                rounded[index] = explained
            else:
                off.append(index)
                if subject.numbers is not None:
                    break
        followed = wanted if subject.numbers is None else off or _largest(rung, wanted)
        for index in followed:
            self.results.append(self._examine(rung, index, index in off, rounded.pop(index, None)))
        ties = {index: found for index, found in rounded.items() if isinstance(found, Finding)}
        for index, tie in ties.items():
            call = subject.number(index)
            self.results.append(replace(self.blank, findings=(replace(tie, call=call),), call=call))
        if self.checked < len(wanted):
            self.unchecked.append(f"The calls from {subject.number(wanted[self.checked])} on were not checked.")
        if self.checked > len(followed):
            numbers = listing([subject.number(index) for index in followed])
            self.unchecked.append(
                f"Only call {numbers} was followed stage by stage. The others were compared with the baseline "
                "pipeline. --call N follows one."
            )
        self.results += [replace(self.blank, findings=(one,), call=one.call) for one in ask_of_the_end(subject)]
        self._note_the_replay(rung, wanted[: self.checked])

    def _chosen_reference(self) -> Export | Source:
        given, kind = self.given or self._export, self.subject.kind
        if isinstance(given, Trace):
            raise OvdebugError(f"A {kind.pipeline} needs its source or an export as the reference, not a trace.")
        if isinstance(given, Export) and pipeline_of(given, True) != pipeline_of(self._export, True):
            raise OvdebugError(f"{given.name} is no model for {kind.pipeline}. Give a whole export, or the source.")
        if isinstance(given, Source) and not kind.has_source(self._export):
            self.unchecked.append(f"{given.name} was not run: ovdebug cannot pair its steps with GenAI's.")
            return self._export
        return given

    def _examine(self, rung: CallsRung, index: int, is_off: bool, rounded: Finding | str | None) -> Diagnosis:
        kind, setup, asked = self.subject.kind, self.subject.setup, rung.requests[index]
        request = kind.plainly(asked, self.steps)
        exam = Examination(self.lab, kind, self._export, setup.changed(adapters=None), request, self._reference)
        if "adapters" in setup.properties:
            exam.unchecked.append("The stages were checked without the adapters, which the reference lacks.")
        if dropped := [
            key for key in in_force(asked) if key != "adapters" and _has(asked, key) and not _has(request, key)
        ]:
            exam.unchecked.append(f"The stages were checked without {listing(dropped)}, which the reference lacks.")
        flow, mended = processing.check(exam)
        for word, stage in kind.set_by.items():
            if any(word in one for one in self.subject.omitted) and stage in exam.verdicts:
                exam.verdicts[stage] = StageResult(stage, "not checked", f"the script's {word} was not replayed")
        results = parts.check(exam, mended, self.ladder, self.blank)
        ending.check(exam)
        faults = [one for one in exam.findings if one.rank < Rank.RISK]
        if is_off and not any(one.origin == "plugin" or one.cause == "overflow" for one in faults):
            exam.findings.append(rung.explain(index))
        elif isinstance(rounded, str):
            exam.notes.append(rounded)
        elif rounded and not faults:
            exam.findings.append(rounded)
        is_as_asked = exam.setup == setup and _has_no_more(asked, request)
        own = rung.outcomes[index] if is_as_asked else exam.outcome("Running your pipeline", exam.setup)
        return self._diagnosis(exam, rung, index, own, flow, results)

    def _diagnosis(
        self, exam: Examination, rung: CallsRung, index: int, own: Outcome, flow: Flow, results: dict[str, Diagnosis]
    ) -> Diagnosis:
        kind, wanted, call = exam.kind, exam.expected.flow, self.subject.number(index)
        order = [stage.name for stage in kind.stages]
        findings = sorted(exam.findings, key=lambda one: (one.rank, order.index(one.stage) if one.stage else 0))
        # The layers that are shown are those of the model that is blamed, or else of the one that strays most.
        blamed = next((one.model for one in findings if one.layer and one.model), None)
        shown = blamed or max(results, key=lambda x: (bool(results[x].layers), results[x].distance or 0), default=None)
        ours, theirs = (kind.pictures(exam.request, x, exam.expected.files) for x in (Flow(flow.passes, own), wanted))
        result = replace(
            self.blank,
            backend=rung.run.backend,
            prompt=kind.prompt(exam.request),
            findings=tuple(replace(one, call=call) for one in findings),
            properties=_shown_properties(rung),
            notes=(*([SELF_REFERENCE] if exam.is_self else []), *exam.notes),
            unchecked=(*exam.unchecked, *exam.gaps),
            gaps=tuple(exam.gaps),
            call=call,
            self_reference=exam.is_self,
            weights_checked=sum(one.weights_checked for one in results.values()),
            stages=tuple(exam.verdicts.get(name, StageResult(name, "not checked")) for name in order),
            outcome=kind.against(own, wanted.outcome),
            exhibits=tuple(Exhibit(title, values, theirs[title]) for title, values in ours.items() if title in theirs),
        )
        if not self._has_cache():
            result = without_cache_precision(result, rung.setup.properties)
        if shown is not None:
            result = replace(result, layers=results[shown].layers, paired=results[shown].paired, layers_of=shown)
        if own.tokens is None or wanted.outcome.tokens is None:
            return replace(result, distance=kind.distance(own, wanted.outcome))
        vocabulary, limit = Vocabulary.of(self._export.tokenizer), exam.request.arguments.get("max_new_tokens")
        actual, expected = (_reply(vocabulary, side, limit) for side in (own, wanted.outcome))
        return replace(
            result,
            actual=actual,
            expected=expected,
            first_divergent_step=first_difference(actual.tokens, expected.tokens),
        )

    def _has_cache(self) -> bool:
        """A language model that embeds or ranks texts may have one too."""
        return bool(self.subject.kind.decoder) or any(Graph.read(xml).is_stateful for xml in self._export.irs)

    def _note_the_replay(self, rung: CallsRung, checked: list[int]) -> None:
        """Say what the replay changed, and where it did not give what the script got."""
        subject, kind = self.subject, self.subject.kind
        asking = [call for call in subject.calls if gives_result(call)]
        defaults = self._export.folder / "generation_config.json"
        sampled: dict[str, object] = {}
        for index, request in enumerate(kind.requests(subject.calls, rung.outcomes)):
            if index not in checked:
                continue
            settings = ({} if "generation_config" in request.arguments else read_json(defaults)) | in_force(request)
            changed = non_greedy(SimpleNamespace(**settings)) if kind.decoder else {}
            sampled |= changed
            entry = subject.captured[index] if subject.is_exact and not changed else None
            if entry and entry.finished and not entry.error and not rung.outcomes[index].error:
                got = kind.captured(asking[index], entry.result)
                if kind.distance(got, rung.outcomes[index]) > allowance(rung.run):
                    said = kind.against(got, rung.outcomes[index])
                    gap = f"In call {subject.number(index)}, the script got another result than its replay: {said}."
                    last = self.results[-1]
                    self.results[-1] = replace(last, gaps=(*last.gaps, gap))
                    self.unchecked.append(gap)
                    break
        if sampled:
            self.unchecked.append(f"The replies were made greedily, without {settings_text(sampled)}.")


def _shown_properties(rung: CallsRung) -> dict[str, str]:
    """Return the plugin's settings, and then the pipeline's own, whose names are in lower case."""
    setup = rung.setup
    emulated = {"emulate": setup.emulate} if setup.emulate else {}
    own = {key: str(value) for key, value in setup.properties.items() if key.islower() and key != "adapters"}
    return rung.run.properties | emulated | own


def _has(request: Call, key: str) -> bool:
    return isinstance(value := in_force(request).get(key), np.ndarray) or bool(value)


def _has_no_more(asked: Call, request: Call) -> bool:
    """Whether the reference was asked all that the user's call asks."""
    before, after = in_force(asked), in_force(request)
    known = (key for key in before | after if key not in ("generation_config", "ignore_eos", "stop_strings"))
    same = all(before.get(key) is after.get(key) or before.get(key) == after.get(key) for key in known)
    return same and not (before.get("ignore_eos") or before.get("stop_strings"))


def _largest(rung: CallsRung, wanted: list[int]) -> list[int]:
    """Pictures and sound have most to show, and then the longest text."""

    def size(index: int) -> tuple[int, int]:
        values = rung.requests[index].arguments.values()
        items = [item for value in values for item in (value if isinstance(value, list) else [value])]
        arrays = sum(item.size for item in items if isinstance(item, np.ndarray))
        return arrays, max(len(str(item)) for item in items)

    methods = dict.fromkeys(rung.requests[index].method for index in wanted)
    return sorted(max((i for i in wanted if rung.requests[i].method == method), key=size) for method in methods)


def _reply(vocabulary: Vocabulary, outcome: Outcome, limit: int | None) -> Reply:
    tokens = outcome.tokens or []
    ended = "the token limit" if limit and len(tokens) >= limit else "a stop token"
    return Reply((), tuple(tokens), tuple(map(vocabulary.show, tokens)), outcome.text or "", ended)
