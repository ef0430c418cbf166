"""Another machine's bundle or trace as the subject. Nothing of it is run, and the reference runs here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ovdebug.cases.screening import is_remote
from ovdebug.checks.precision import bits
from ovdebug.diagnosis import details
from ovdebug.diagnosis.asking import Asking
from ovdebug.diagnosis.bundles import mirroring
from ovdebug.diagnosis.bundles.archive import TRACE, Bundle, hashes, read_bundle
from ovdebug.diagnosis.findings import SELF_REFERENCE, Diagnosis, Finding, Rank
from ovdebug.diagnosis.merging import concluded
from ovdebug.diagnosis.model.check import ModelCheck
from ovdebug.diagnosis.model.examining import Ladder
from ovdebug.diagnosis.model.layers.probed import ProbedLayers
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import Setup, Workload
from ovdebug.experiments.lab import Lab
from ovdebug.experiments.references import record_reference
from ovdebug.graph.ir import Graph
from ovdebug.graph.language import require_language_model, vocabulary_size
from ovdebug.kinds.example import Example
from ovdebug.kinds.plain import plain_example
from ovdebug.kinds.text.baseline import open_baseline
from ovdebug.kinds.text.example import TextExample
from ovdebug.kinds.text.needs import Needs
from ovdebug.models import hub
from ovdebug.models.exports import Export, find_export
from ovdebug.models.references import Source, describe_reference, location, resolve_reference
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.runners.plain import checked_inputs
from ovdebug.text import first_difference, listing
from ovdebug.traces.patterns import EVERY_LAYER
from ovdebug.traces.trace import Trace

_MACHINE = ("FULL_DEVICE_NAME", "driver", "NPU_DRIVER_VERSION")
# A finding of these on a copy means that the copy cannot stand for a sound model.
_UNSOUND = ("layer", "overflow", "unknown")


def diagnose_received(lab: Lab, asking: Asking) -> Diagnosis:
    path = Path(str(asking.model))
    trace: Trace | None
    if path.is_dir():
        trace = Trace(path)
        bundle = Bundle(trace.run.model or "", trace.run.device or "an unknown device", versions=trace.versions)
    else:
        bundle = read_bundle(path, folder := lab.scratch / "received")
        trace = Trace(folder / TRACE) if (folder / TRACE).is_dir() else None
    reference = None if asking.reference is None else resolve_reference(asking.reference)
    if isinstance(reference, Trace):
        raise OvdebugError(
            f"A run is judged against a model. For two traces: ovdebug compare ACTUAL {reference.folder}"
        )
    copy = _copy_here(lab, bundle, asking)
    reference = reference or (Source(copy.hub_id) if copy and copy.hub_id else None)
    blank = Diagnosis(f"{bundle.model} on another machine ({path})", "none", bundle.device, None, "", ())
    judging = _Judging(lab, bundle, copy, reference, asking.max_new_tokens, replace(blank, versions=bundle.versions))
    result = judging.without_values() if trace is None else judging.of(trace)
    said = tuple(f"On that machine: {line}" for line in bundle.unchecked)
    notes = (*_of_the_machine(bundle), *result.notes, *lab.warnings)
    result = replace(result, findings=_joined(result.findings, bundle.findings), notes=notes)
    return concluded(result, said, asking.partial)


def _copy_here(lab: Lab, bundle: Bundle, asking: Asking) -> Export | None:
    """Return the model as this machine has it: the one that is named, or the one at the same path."""
    if asking.moved_model:
        return find_export(str(asking.moved_model), asking.weights, lab.progress)
    path = Path(bundle.model)
    # Looking at a network path would already send something.
    return find_export(path) if path.is_absolute() and not is_remote(bundle.model) and path.exists() else None


@dataclass
class _Judging:
    lab: Lab
    bundle: Bundle
    copy: Export | None
    reference: Export | Source | None
    steps: int | None
    blank: Diagnosis

    def without_values(self) -> Diagnosis:
        export = self.copy or (self.reference if isinstance(self.reference, Export) else None)
        gap = "The bundle holds no values, so nothing was compared here."
        notes = self._compare_files(export)[2] if export else ["Give --model to compare the model's files."]
        findings = [] if self.bundle.findings else [_nothing_compared(gap)]
        return replace(self.blank, findings=tuple(findings), notes=tuple(notes), unchecked=(gap,))

    def of(self, trace: Trace) -> Diagnosis:
        """Judge an IR here against the reference, and that machine's layers against that IR's."""
        export = self.copy or self._reference_as_ir(trace)
        _check_fit(export, trace)
        same, changed, notes = self._compare_files(export)
        # With all of that machine's files, its prompt can go through every check of a diagnosis.
        is_whole = bool(same) and not changed and self.bundle.prompt is not None
        own = self._against_the_reference(export, trace, is_whole)
        if own and not same and any(one.cause in _UNSOUND for one in own.findings):
            notes.append(
                f"{export.name} differs from the reference itself: {own.findings[0].summary}. It was not used."
            )
            export, own = self._reference_as_ir(trace), None
            same = self._compare_files(export)[0]
        example, unchecked = self._example(export, trace, trace), list(own.unchecked if own else ())
        probe = Setup(example.probe_kind, str(export.xml.absolute()), "CPU", FULL_PRECISION)
        probed = ProbedLayers(self.lab, probe, example, "export", [], notes, unchecked)
        findings = [*mirroring.ask(probed, same)]
        if own and (same or not findings):
            findings += own.findings
        elif own and own.findings:
            notes.append(f"Of {export.name} here, which is not that machine's model: {own.findings[0].summary}.")
        gaps = [] if probed.verdicts else ["No layer was judged."]
        if not trace.complete:
            gaps.append("Its recording did not finish.")
        if trace.runs > 1:
            gaps.append(f"It holds {trace.runs} runs, and only the first was compared.")
        if not probed.gap.finite and not findings:
            gaps.append("Both sides have NaN or Inf in their outputs, which compares nothing.")
        if probed.verdicts and not probed.survey.complete:
            unchecked.append("The trace has only some of the layers, so a fault may be missed or named loosely.")
        is_self = (self.reference is None and same is not False) or (self.reference is export and bool(same))
        if is_self:
            notes.append(SELF_REFERENCE)
        result = replace(
            self.blank,
            reference=f"{describe_reference(self.reference or export)}, run here",
            properties={key: str(value) for key, value in trace.run.properties.items()},
            gaps=(*gaps, *(own.gaps if own else ())),
            self_reference=is_self,
            weights_checked=own.weights_checked if own and same else 0,
            mean_kl=probed.gap.kl,
            top1_agreement=probed.gap.top1,
            distance=probed.gap.distance,
            layers=tuple(
                replace(one, actual=one.expected, expected=one.actual) for one in details.layer_details(probed)
            ),
        )
        if isinstance(example, TextExample):
            vocabulary = open_baseline(self.lab, probe, export.name, True).vocabulary
            steps = details.step_details(probed.gap, example.logits, probed.survey.outputs, vocabulary)
            result = replace(result, steps=steps, prompt=vocabulary.text(example.prompt_ids))
            if not (own and is_whole):
                findings += self._ask_of_ids(export, unchecked)
                unchecked.append("That machine's detokenizer and generation settings were not judged here.")
        elif not Graph.read(export.xml).is_stateful:
            result = details.without_cache_precision(result, {})
        return replace(result, findings=tuple(findings), notes=tuple(notes), unchecked=tuple(unchecked))

    def _compare_files(self, export: Export) -> tuple[bool | None, list[str], list[str]]:
        """Return whether the IR is that machine's, the names of all files that differ, and what to say of them."""
        if not (theirs := self.bundle.files):
            return None, [], ["A trace has no hashes, so it is not known whether that machine has the same files."]
        self.lab.progress("Hashing the model's files")
        ours = hashes(model := export.gguf or export.xml)
        # The IR's own files may have other names here.
        twins = {name: model.with_suffix(Path(name).suffix).name for name in self.bundle.graph}
        of_the_ir = [name for name, twin in twins.items() if ours.get(twin) != theirs.get(name)]
        others = sorted({*ours, *theirs} - {*twins, *twins.values()})
        changed = of_the_ir + [name for name in others if ours.get(name) != theirs.get(name)]
        if changed:
            said = f"The model's files differ from those of {export.name} here: {listing(changed, 12)}."
        else:
            said = f"The model's files are the same as those of {export.name} here."
        return not of_the_ir, changed, [said]

    def _reference_as_ir(self, trace: Trace) -> Export:
        if isinstance(self.reference, Export):
            return self.reference
        if self.reference is None or not trace.prompt_ids:
            raise OvdebugError(
                f"{self.bundle.model or 'The model'} is not on this machine. Give its folder with --model"
                + (", or its source with --reference." if trace.prompt_ids else ".")
            )
        name, weights = self.reference.name, {4: "int4", 8: "int8"}.get(bits(trace.run.weights), "fp32")
        if hub.is_hub_id(name):
            return find_export(name, weights, self.lab.progress)
        folder = hub.export_folder(Path(name), weights, self.lab.scratch / "exported", self.lab.progress)
        return replace(find_export(folder), name=f"an export of {name}")

    def _example(self, export: Export, trace: Trace, reference: Trace | Export | Source) -> Example:
        """Return that machine's inputs, with what the reference makes of them."""
        if not trace.prompt_ids:
            graph, held = Graph.read(export.xml), trace.entries(0)
            inputs = checked_inputs(graph, {name: trace[0, name] for name in held if held[name].kind == "input"})
            outputs = record_reference(self.lab, export, Workload.of("infer", inputs=inputs, outputs=[]), ())
            return plain_example(self.lab, reference, inputs, {name: outputs[0, name] for name in graph.outputs})
        needs = Needs(Graph.read(export.xml))
        theirs = TextExample.read(trace, self.steps or len(trace.steps), needs)
        if isinstance(reference, Trace):
            return theirs
        workload = Workload.of("generate", inputs=theirs.prompt_ids)
        ours = record_reference(self.lab, reference, workload, EVERY_LAYER, theirs.tokens)
        return TextExample.read(ours, len(theirs.tokens), needs)

    def _against_the_reference(self, export: Export, trace: Trace, with_prompt: bool) -> Diagnosis | None:
        if self.reference is None or self.reference is export:
            return None
        if with_prompt:
            reference = self.reference if isinstance(self.reference, Export) else self.reference.name
            asked = {"max_new_tokens": self.steps or len(trace.steps), "chat_template": self.bundle.templated}
            asking = Asking.of(model=export, prompt=self.bundle.prompt, reference=reference, **asked, **FULL_PRECISION)
            return asking.put_to(self.lab, None).result(partial=True)
        example = self._example(export, trace, self.reference)
        setup = Setup(example.probe_kind, location(export), "CPU", FULL_PRECISION)
        outputs, run = example.measure(self.lab, setup, "Running the model here")
        check = ModelCheck(
            lab=self.lab, subject=setup, example=example, reference=self.reference, outputs=outputs, run=run
        )
        return Ladder().climb(check, self.blank)

    def _ask_of_ids(self, export: Export, unchecked: list[str]) -> list[Finding]:
        if self.bundle.prompt is None:
            unchecked.append("The ids were that machine's, so its tokenizer and template were not judged here.")
            return []
        asked = {"inputs": self.bundle.prompt, "apply_chat_template": self.bundle.templated, "max_new_tokens": 1}
        ids = record_reference(self.lab, self.reference or export, Workload.of("generate", **asked), ()).prompt_ids
        theirs = self.bundle.prompt_ids
        if (place := first_difference(theirs, ids)) is None:
            return []
        evidence = (f"From position {place} it was fed {theirs[place:][:8]}, and the reference {ids[place:][:8]}.",)
        advice = "Compare the tokenizer's files and the chat template on both machines."
        summary = "that machine made other ids of the prompt"
        return [Finding("input", summary, evidence, advice, rank=Rank.INPUT)]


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


def _nothing_compared(why: str) -> Finding:
    evidence = (why, "That machine's own diagnosis found nothing.")
    return Finding("unknown", "not all was compared", evidence, "Ask for a full bundle.", rank=Rank.UNEXPLAINED)


def _joined(ours: Sequence[Finding], theirs: Sequence[Finding]) -> tuple[Finding, ...]:
    """Of a fault that both machines found, keep one that is confirmed, then one with an origin, then ours."""
    sent = [replace(one, evidence=(*one.evidence, "That machine found this itself.")) for one in theirs]
    found: dict[tuple[str, str | None], Finding] = {}
    for finding in sorted([*ours, *sent], key=lambda one: (not one.confirmed, one.origin is None)):
        found.setdefault((finding.cause, finding.layer or finding.setting), finding)
    return tuple(sorted(found.values(), key=lambda one: one.rank))


def _of_the_machine(bundle: Bundle) -> list[str]:
    devices = [
        f"{name} {', '.join(facts[key] for key in _MACHINE if key in facts)}"
        for name, facts in bundle.environment.get("devices", {}).items()
    ]
    release = f"OpenVINO {bundle.versions.get('openvino', 'of an unknown release')}"
    return [f"That machine: {'; '.join(filter(None, [bundle.environment.get('system'), release, *devices]))}."]
