"""Another machine's bundle or trace against the models here. Nothing of it is run.

1. The model here is `--model`, or the one at the same path, or an export of the reference. A note says whether its
   files are that machine's, and names those that differ.
2. That model is diagnosed against the reference on the CPU in f32. If all its files are that machine's, this makes that
   model's calls from the bundle's case, and covers the tokenizer and the generation settings. So does a pipeline of
   several models. Otherwise it starts from the trace's tokens, and its findings count only if it behaves as that
   machine's did. Then calls and tokens beyond the trace make the verdict `incomplete`, unless they met a reference
   there.
3. Each of its layers then gets that machine's inputs. What it computes is what that machine should have computed. A
   layer is confirmed if adding its error here brings that machine's outputs, and adding those of all sound layers does
   not.

With the same IR, such a layer has the `origin` `plugin`. With another it is null, since the files may be why. A model
that is compressed otherwise than yours gives `unknown`: get a copy of it.

That machine's own findings are kept, and marked as its own. What it missed makes the verdict here `incomplete` too.
Only its findings cover its paged attention, its cache and the pipeline's features. To replay its calls on a device
here, unzip the bundle and diagnose its folder `case`.

A private bundle has no values, so nothing is compared: you see its findings, and whether the files differ. Without a
fault, it is `incomplete`.

A trace folder from `run --record` can be the subject too. It has no hashes, so the `origin` is null.

A bundle is data. Only its trace and its case are unpacked, into the scratch folder, and the case is screened as any
other. A bundle that unpacks to more than 2 GB is refused.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any

from ovdebug.cases.folder import BUILD, CaseWriter, read_case
from ovdebug.checks.coverage import CALL, MODEL, Compared, Coverage, Missed, NoOracle, Reason, completed
from ovdebug.checks.precision import bits
from ovdebug.diagnosis.bundles import mirroring
from ovdebug.diagnosis.bundles.archive import CASE, TRACE, Bundle, hashes, is_model_file, read_bundle
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model import details
from ovdebug.diagnosis.model.check import ModelCheck
from ovdebug.diagnosis.model.examining import examine_model
from ovdebug.diagnosis.model.layers.probed import ProbedLayers
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.diagnosis.running import run_diagnosis
from ovdebug.diagnosis.tolerating import tolerating
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import Call, Setup, Workload
from ovdebug.experiments.lab import Lab
from ovdebug.files import is_remote
from ovdebug.graph.ir import Graph
from ovdebug.graph.language import require_language_model, vocabulary_size
from ovdebug.kinds.example import Example
from ovdebug.kinds.plain.example import plain_example
from ovdebug.kinds.text.baseline import open_baseline
from ovdebug.kinds.text.example import TextExample
from ovdebug.kinds.text.kind import PROMPT
from ovdebug.kinds.text.needs import Needs
from ovdebug.models import hub
from ovdebug.models.exports import Export, find_export
from ovdebug.models.references import location
from ovdebug.references.models import ExportReference
from ovdebug.references.opening import reference_of
from ovdebug.references.recorded import TraceReference
from ovdebug.references.reference import Reference
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.runners.plain import checked_inputs
from ovdebug.shell import command_line
from ovdebug.subjects.arguments import Arguments
from ovdebug.text import first_difference, listing
from ovdebug.traces.patterns import EVERY_LAYER
from ovdebug.traces.trace import Trace

_MACHINE = ("FULL_DEVICE_NAME", "driver", "NPU_DRIVER_VERSION")
# A finding of these on a copy means that the copy cannot stand for a healthy model.
_UNSOUND = ("layer", "overflow", "unknown")


@dataclass(frozen=True)
class OtherIdsThere:
    position: int
    theirs: list[int]
    ours: list[int]


@dataclass(frozen=True)
class FoundThere:
    pass


def examine_received(lab: Lab, asked: Arguments) -> Diagnosis:
    path, folder = Path(str(asked.model)), lab.scratch / "received"
    if path.is_dir():
        run = (trace := Trace(path)).run
        bundle = Bundle(run.model or "", run.device or "an unknown device", versions=trace.versions)
    else:
        bundle = read_bundle(path, folder)
    reference = None if asked.reference is None else reference_of(asked.reference)
    if reference and reference.trace:
        instead = command_line(["ovdebug", "compare", "ACTUAL", reference.name])
        raise OvdebugError(f"A run is judged against a model. For two traces: {instead}")
    copy = _copy_here(lab, bundle, asked)
    reference = reference or (reference_of(copy.hub_id) if copy and copy.hub_id else None)
    received = _Received(lab, bundle, copy, reference, asked.max_kl)
    result = Diagnosis(f"{bundle.model} on another machine ({path})", "none", bundle.device, versions=bundle.versions)
    if (values := path if path.is_dir() else folder / TRACE).is_dir():
        result = received.compared(Trace(values), asked.max_new_tokens, result)
    else:
        received.without_values()
    for line in bundle.unchecked:
        received.note(CALL, Missed.QUOTED if line in bundle.gaps else Compared.QUOTED, text=f"On that machine: {line}")
    return replace(
        result,
        findings=_joined(result.findings, bundle.findings),
        coverage=completed(received.coverage, [(None, MODEL)], Missed.NOT_REACHED),
        remarks=tuple(dict.fromkeys([_of_the_machine(bundle), *received.notes, *lab.warnings])),
    )


def _copy_here(lab: Lab, bundle: Bundle, asked: Arguments) -> Export | None:
    """Return the model as this machine has it: the one that is named, or the one at the same path."""
    if asked.moved_model:
        return find_export(str(asked.moved_model), asked.weights, lab.progress)
    path = Path(bundle.model)
    # Looking at a network path would already send something.
    return find_export(path) if path.is_absolute() and not is_remote(bundle.model) and path.exists() else None


@dataclass
class _Received:
    lab: Lab
    bundle: Bundle
    copy: Export | None
    reference: Reference | None
    max_kl: float | None
    notes: list[str] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)

    def note(self, step: str, reason: Reason, **values: object) -> None:
        self.coverage.append(Coverage.of(step, reason, **values))

    def without_values(self) -> None:
        export = self.copy or (self.reference.export if self.reference else None)
        self.notes.append(self._compare_files(export)[2] if export else "Give --model to compare the model's files.")
        self.note(MODEL, Missed.NO_VALUES)

    def compared(self, trace: Trace, steps: int | None, blank: Diagnosis) -> Diagnosis:
        """Judge an IR here against the reference, and that machine's layers against that IR's."""
        export, reference = self.copy or self._reference_as_ir(trace), self.reference
        _check_fit(self._ir(export), trace)
        same, is_whole, said = self._compare_files(export)
        self.notes.append(said)
        whole = own = None
        if reference and reference.export is not export:
            # With all of that machine's files, its calls can go through every check of a diagnosis.
            whole = self._of_all_calls(export, reference, trace, steps) if self.bundle.part or is_whole else None
            own = whole or self._of_the_trace(export, reference, trace, steps, blank)
        if own and not same and any(one.cause in _UNSOUND for one in own.findings):
            self.notes.append(
                f"{export.name} differs from the reference itself: {own.findings[0].summary}. It was not used."
            )
            export, own = self._reference_as_ir(trace), None
            same = self._compare_files(export)[0]
        example = self._example(self._ir(export), trace, steps, TraceReference(trace))
        probe = Setup(example.probe_kind, location(self._ir(export)), "CPU", FULL_PRECISION)
        probed = ProbedLayers(self.lab, probe, example, "export", [], self.notes, self.coverage)
        findings = [*mirroring.ask(probed, same)]
        if own and (same or not findings):
            findings += own.findings
        elif own and own.findings:
            self.notes.append(f"Of {export.name} here, which is not that machine's model: {own.findings[0].summary}.")
        self.note(MODEL, Compared.WHOLE if probed.verdicts else Missed.NO_LAYERS, against=f"{export.name} here")
        self.coverage += [*TraceReference(trace).lacks(), *(one.at(None) for one in (own.coverage if own else ()))]
        if not probed.gap.finite and not findings:
            self.note(MODEL, Missed.NOT_FINITE, name="their outputs")
        if probed.verdicts and not probed.survey.complete:
            self.note(MODEL, Compared.SOME_LAYERS, share=probed.survey.paired)
        if is_self := (reference is None and same is not False) or bool(
            reference and reference.export is export and same
        ):
            self.note("export", NoOracle.SELF_REFERENCE)
        elif self.bundle.has_more and not (whole and same):
            self.note(MODEL, Missed.BEYOND_THE_TRACE)
        result = replace(
            blank,
            reference=f"{(reference or ExportReference(export)).description}, run here",
            properties={key: str(value) for key, value in trace.run.properties.items()},
            self_reference=is_self,
            weights_checked=own.weights_checked if own and same else 0,
            mean_kl=probed.gap.kl,
            top1_agreement=probed.gap.top1,
            distance=probed.gap.distance,
            layers=tuple(replace(x, actual=x.expected, expected=x.actual) for x in details.layer_details(probed)),
        )
        if isinstance(example, TextExample):
            vocabulary = open_baseline(self.lab, probe, export.name, True).vocabulary
            shown = details.step_details(probed.gap, example.logits, probed.survey.outputs, vocabulary)
            result = replace(result, steps=shown, prompt=vocabulary.text(example.prompt_ids))
            findings += [] if own and whole else self._ask_of_ids(reference or ExportReference(export))
        return replace(result, findings=tuple(findings))

    def _ir(self, export: Export) -> Export:
        """Return the one of a model's IRs that the trace is of."""
        if self.bundle.part is None:
            return export
        if own := [xml for xml in export.irs if xml.relative_to(export.folder).as_posix() == self.bundle.part]:
            return replace(export, irs=(*own,))
        raise OvdebugError(f"{export.name} has no {self.bundle.part}. Give the whole folder of the model with --model.")

    def _compare_files(self, export: Export) -> tuple[bool | None, bool, str]:
        """Return whether the IR is that machine's, whether all files are, and what to say of them."""
        if not (theirs := self.bundle.files):
            return None, False, "A trace has no hashes, so it is not known whether that machine has the same files."
        self.lab.progress("Hashing the model's files")
        ours = hashes(model := export.gguf or self._ir(export).xml)
        # The IR's own files may have other names here.
        names = {name: model.with_suffix(Path(name).suffix).name for name in self.bundle.graph}
        of_the_ir = [name for name, own in names.items() if ours.get(own) != theirs.get(name)]
        others = sorted(filter(is_model_file, {*ours, *theirs} - {*names, *names.values()}))
        if changed := of_the_ir + [name for name in others if ours.get(name) != theirs.get(name)]:
            return (
                not of_the_ir,
                False,
                f"The model's files differ from those of {export.name} here: {listing(changed, 12)}.",
            )
        return True, True, f"The model's files are the same as those of {export.name} here."

    def _reference_as_ir(self, trace: Trace) -> Export:
        if self.reference and self.reference.export:
            return self.reference.export
        if self.reference is None or not trace.prompt_ids:
            raise OvdebugError(
                f"{self.bundle.model or 'The model'} is not on this machine. Give its folder with --model"
                + (", or the original model with --reference." if trace.prompt_ids else ".")
            )
        name, weights = self.reference.name, {4: "int4", 8: "int8"}.get(bits(trace.run.weights), "fp32")
        if hub.is_hub_id(name):
            return find_export(name, weights, self.lab.progress)
        folder = hub.export_folder(Path(name), weights, self.lab.scratch / "exported", self.lab.progress)
        return replace(find_export(folder), name=f"an export of {name}")

    def _example(self, export: Export, trace: Trace, steps: int | None, reference: Reference) -> Example:
        """Return that machine's inputs, with what the reference makes of them."""
        if not trace.prompt_ids:
            inputs = checked_inputs(graph := Graph.read(export.xml), _inputs(trace))
            outputs = ExportReference(export).record(self.lab, Workload.of("infer", inputs=inputs, outputs=[]), ())
            call = Call("infer", {"inputs": inputs})
            return plain_example(self.lab, reference, call, {name: outputs[0, name] for name in graph.outputs})
        theirs = TextExample.read(trace, steps or len(trace.steps), Needs(Graph.read(export.xml)))
        ours = reference.record(self.lab, Workload.of("generate", inputs=theirs.prompt_ids), EVERY_LAYER, theirs.tokens)
        self.lab.stop_original()
        return TextExample.read(ours, len(theirs.tokens), theirs.needs)

    def _of_all_calls(self, export: Export, reference: Reference, trace: Trace, steps: int | None) -> Diagnosis | None:
        """Make that machine's calls on the CPU in f32, and hold them against the reference."""
        here = Arguments(
            export,
            None,
            reference.export or reference.name,
            "CPU",
            steps,
            max_kl=self.max_kl,
            properties={**FULL_PRECISION},
        )
        try:
            if (case := self.lab.scratch / "received" / CASE).is_dir():
                here = replace(here, model=_of_one_model(case, self.bundle.model), moved_model=export.folder)
            else:
                here = replace(here, inputs=_inputs(trace))
            return run_diagnosis(self.lab, here, None)[1]
        except OvdebugError as error:
            if self.bundle.part:  # Only its pipeline can feed the original model.
                raise
            self.notes.append(f"That machine's calls could not be made here. {error}")
            return None

    def _of_the_trace(
        self, export: Export, reference: Reference, trace: Trace, steps: int | None, blank: Diagnosis
    ) -> Diagnosis:
        example = self._example(export, trace, steps, reference)
        setup = Setup(example.probe_kind, location(export), "CPU", FULL_PRECISION)
        outputs, run = example.measure(self.lab, setup, "Running the model here")
        check = ModelCheck(lab=self.lab, subject=setup, example=example, reference=reference, outputs=outputs, run=run)
        return tolerating(examine_model(check, blank, None), self.max_kl)

    def _ask_of_ids(self, reference: Reference) -> list[Finding]:
        self.note("detokenizer", NoOracle.OTHER_MACHINE, what="detokenizer and generation settings")
        if self.bundle.prompt is None:
            self.note(PROMPT, NoOracle.OTHER_MACHINE, what="tokenizer and template")
            return []
        asked = {"inputs": self.bundle.prompt, "apply_chat_template": self.bundle.templated, "max_new_tokens": 1}
        ours, theirs = (
            reference.record(self.lab, Workload.of("generate", **asked), ()).prompt_ids,
            self.bundle.prompt_ids,
        )
        self.note(PROMPT, Compared.WHOLE, against=reference.description)
        if (place := first_difference(theirs, ours)) is None:
            return []
        return [Finding("input", OtherIdsThere(place, theirs[place:][:8], ours[place:][:8]), rank=Rank.INPUT)]


def _of_one_model(folder: Path, model: str) -> Path:
    """Return a case without the pipelines of other models."""
    case, own = read_case(folder), PureWindowsPath(model)
    builds = [one for one in case.entries if one.method == BUILD]
    others = {one.pipeline for one in builds if PureWindowsPath(one.setup.model) not in (own, own.parent)}
    if len(others) in (0, len(builds)):
        return folder
    writer = CaseWriter(folder.with_name("one-model"))
    for entry in (one for one in case.entries if one.pipeline not in others):
        writer.write(entry)
    writer.note(entries=writer.count)
    return writer.folder


def _inputs(trace: Trace) -> dict[str, Any]:
    return {name: trace[0, name] for name, entry in trace.entries(0).items() if entry.kind == "input"}


def _check_fit(export: Export, trace: Trace) -> None:
    """Refuse a language model that cannot be the one that ran."""
    if not trace.prompt_ids or (0, "logits") not in trace or trace.statistics_only:
        return
    graph, theirs = Graph.read(export.xml), trace[0, "logits"].shape[-1]
    if "logits" not in graph.outputs or vocabulary_size(graph) not in (None, theirs):
        raise OvdebugError(
            f"{export.name} is not the model that ran, which gives {theirs:,} logits. Give that one with --model."
        )
    require_language_model(graph)


def _joined(ours: Sequence[Finding], theirs: Sequence[Finding]) -> tuple[Finding, ...]:
    """Of a fault that both machines found, keep one that is confirmed, then one with an origin, then ours."""
    found: dict[tuple[str, str | None], Finding] = {}
    every = [*ours, *(one.adding(FoundThere()) for one in theirs)]
    for finding in sorted(every, key=lambda one: (one.expected, not one.confirmed, one.origin is None)):
        found.setdefault((finding.cause, finding.layer or finding.setting), finding)
    return tuple(sorted(found.values(), key=lambda one: one.rank))


def _of_the_machine(bundle: Bundle) -> str:
    devices = [
        f"{name} {', '.join(facts[key] for key in _MACHINE if key in facts)}"
        for name, facts in bundle.environment.get("devices", {}).items()
    ]
    release = f"OpenVINO {bundle.versions.get('openvino', 'of an unknown release')}"
    return f"That machine: {'; '.join(filter(None, [bundle.environment.get('system'), release, *devices]))}."
