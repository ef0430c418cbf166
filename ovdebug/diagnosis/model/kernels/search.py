"""The whole search on one input: a region, its faulty ops, their kernels, and a cure.

An extra output undoes the fusion that is at fault, and can make an error of its own. So the search starts from the
untouched model, and uses few cuts.

1. The untouched model must be wrong against the same IR on the CPU in f32, with nothing quantised at run time.
2. A cut behind each block finds the first wrong one. If those cuts cure the fault, halving finds the one that does. If
   they make a NaN or twice the error, they are set aside, and the whole model goes to the next step.
3. The block's ops run alone, on the CPU's values. Ops are dropped, by halves and then singly, while the rest stays
   wrong. A smaller set counts only if its wrong values, given to the CPU, explain the error of the whole block.
4. Edits are tried on the untouched model. One that cures it confirms the finding.

A pipeline with paged attention is cut in its paged form. Ops that run alone have plain attention. Where they are right
that way, cuts between modules narrow the block down, and the finding names a module with all of its ops.

An op that ranks, compares or rounds floats, and is right in f32, is not blamed: the finding is then the precision.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from ovdebug.checks.precision import CLEARLY_MORE, SCALE, SUMMED_IN_F16
from ovdebug.diagnosis.model.check import ModelCheck
from ovdebug.diagnosis.model.kernels import cures
from ovdebug.diagnosis.model.kernels.edited_copies import edited_copy
from ovdebug.diagnosis.model.kernels.faults import Fault, FaultKind, isolate
from ovdebug.diagnosis.model.kernels.isolation import Isolation
from ovdebug.diagnosis.model.kernels.jobs import find_kernels, find_peaks
from ovdebug.diagnosis.model.kernels.regions import Cutter, Region
from ovdebug.diagnosis.model.text_check import TextCheck
from ovdebug.diagnosis.proof import AGAIN, Proof, test
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import IR, Setup
from ovdebug.graph.edits import Edit
from ovdebug.graph.extraction import Parts
from ovdebug.graph.ir import Graph, Node, within
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.judge import BACKEND
from ovdebug.kinds.text.example import TextExample
from ovdebug.runners.devices import FULL_PRECISION, PIPELINE_PROPERTIES, unquantised
from ovdebug.runners.kernels import Kernel

# Each edit that is tried costs a compile of the whole model.
_MOST_BOUNDARIES = 3
_FAR_LESS = 4
_DECIDING = (
    *("TopK", "Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual"),
    *("Floor", "Ceiling", "Round", "Sign", "NonMaxSuppression"),
)


@dataclass(frozen=True, eq=False)
class Cure:
    """An edit, the `gap` that it leaves on the device, and that of the control."""

    edit: Edit
    gap: Gap
    control: Gap
    proof: Proof


@dataclass(frozen=True, eq=False)
class Location:
    """Without a `fault`, the region's ops are right when they run alone. `gap` is the untouched model's."""

    gap: Gap
    region: Region
    ops: list[Node]
    kernels: list[Kernel]
    isolation: Isolation
    fault: Fault | None
    cure: Cure | None


class KernelSearch:
    """The `check` expects the same IR's outputs on the CPU in f32, and its subject quantises nothing at run time."""

    def __init__(self, check: ModelCheck) -> None:
        self._check, self._lab = check, check.lab
        subject = check.subject
        self._parts = Parts(Graph.read(Path(subject.model)))
        # The copy that has each edit.
        self._models: dict[Edit, str] = {}
        own = subject.changed(**dict.fromkeys((*PIPELINE_PROPERTIES, "CACHE_DIR")))
        paged = "PA" if check.run.backend == "PA" else None
        self._probe = replace(own, kind=check.example.probe_kind, cuts=()).changed(**{BACKEND: paged})
        # A part has none of the model's runtime options, so it is given what they came to.
        scale = check.run.properties.get(SCALE, "0")
        self._device = replace(own, kind=IR).changed(
            **unquantised(own.device, own.properties, own.release), **({SCALE: scale} if float(scale) > 0 else {})
        )
        # What a GPU's sums in f16 would cost this model without the fault cannot be measured. Far less than it, then.
        summed = min(SUMMED_IN_F16, check.gap.worst / _FAR_LESS) / CLEARLY_MORE
        self._rough = replace(check, summed=[summed]) if check.precision == "f16" else check
        first_wrong = int((check.gap.distances > self._rough.agreement).argmax())
        # A kernel may be wrong only for many rows, so the prompt is not split at a window.
        example = replace(check.example, window=None) if isinstance(check.example, TextExample) else check.example
        self._passes = [one for one in example.passes if check.gap.kl is None or one.step <= first_wrong]

    def locate(self) -> Location | None:
        check, parts = self._check, self._parts
        example = check.own_example
        cutter = Cutter(self._lab, parts, self._probe, example, check.gap, self._rough.agreement)
        region = cutter.by_blocks()
        if not region.ops:
            return None
        isolation = Isolation(self._lab, parts, self._device, check.precision, self._passes, region.ops, region.ends)
        if (fault := isolate(isolation)) and self._only_decides_otherwise(fault):
            return None
        if fault:
            ops = sorted({*fault.ops, *(node for more in fault.further for node in more)}, key=lambda node: node.index)
            kernels = self._kernels(ops)
            if not any(kernel.name for kernel in kernels):
                # A pass that moves an op makes a new one, which is named after its type.
                types = tuple(node.type for node in ops)
                kernels += [one for one in fault.outcome.kernels if one.name and one.ops[0].startswith(types)]
            return Location(check.gap, region, ops, kernels, isolation, fault, self._cure(region, isolation, fault))
        found = cutter.by_modules(region) or region
        if found.proof is None or not (found.probed and (found.probed.suspects or found.probed.survey.non_finite)):
            return None
        # What other modules compute for it, such as a mask, comes along with a region.
        ops = [node for node in found.ops if within(node.module, found.ends[0].node.module or "")]
        return Location(check.gap, found, ops, self._kernels(ops), isolation, fault=None, cure=None)

    def _only_decides_otherwise(self, fault: Fault) -> bool:
        """An op that ranks, compares or rounds floats turns the least rounding into another result. That is no bug."""
        deciding = next((x for x in fault.ops if x.type in _DECIDING and x.inputs[0].is_float), None)
        if deciding is None or fault.kind != FaultKind.WRONG or self._check.precision == "f32":
            return False
        if (wide := self._check.in_f32()) is None or self._check.excess(wide.gap) > 1:
            return False
        self._check.notes.append(f"{deciding.type} gives another result on rounded values. It is right in f32.")
        return True

    def _kernels(self, ops: list[Node]) -> list[Kernel]:
        """Return those of the untouched model, which may not be the ones that the ops get alone."""
        every = self._lab.compute("Asking which kernels run", find_kernels, self._probe, self._passes)
        return [kernel for kernel in dict.fromkeys(every) if _runs_any(kernel, ops)]

    def _cure(self, region: Region, isolation: Isolation, fault: Fault) -> Cure | None:
        """Take the first edit that leaves no more than one rounding a value does, or else the best within `_rough`."""
        check, rough = self._check, self._rough
        gaps: dict[Edit, Gap] = {}
        try:
            for edit in self._edits(region, isolation, fault):
                if (gap := self._gap_with(edit)) is not None and rough.excess(gap) <= 1:
                    gaps[edit] = gap
                    if check.excess(gap) <= 1:
                        break
        except OvdebugError as error:
            check.notes.append(f"Not every edit of the model could be tried. {error}")
        if not gaps:
            return None
        edit = min(gaps, key=lambda one: check.excess(gaps[one]))
        innocent = cures.control_of(self._parts, edit, fault)
        control = self._gap_with(innocent) if innocent else None
        other = "the same edit of unrelated ops" if control else AGAIN
        control = control or check.example.gap(check.repeated)
        proof = test(rough.excess, check.gap, (str(edit), gaps[edit]), (other, control), limit=1.0)
        return Cure(edit, gaps[edit], control, proof)

    def _edits(self, region: Region, isolation: Isolation, fault: Fault) -> Iterator[Edit]:
        parts = self._parts
        if fault.kind == FaultKind.OVERFLOW:
            in_f32 = Setup(IR, self._probe.model, "CPU", FULL_PRECISION)
            peaks = self._lab.compute("Measuring every value's range", find_peaks, in_f32, self._check.example.passes)
            yield from cures.against_overflow(parts, fault, peaks)
            return
        # Other precisions can hide a faulty kernel by chance, so where ops meet, a boundary is tried first.
        for edit in islice(cures.boundaries(isolation, fault, self._edited), _MOST_BOUNDARIES):
            yield from cures.widened(parts, edit, region.alike)
        for edit in cures.against_rounding(parts, fault):
            yield from cures.widened(parts, edit, region.alike)

    def _gap_with(self, edit: Edit) -> Gap | None:
        """Return None where the edited model does not run."""
        example, setup = self._check.example, replace(self._check.subject, model=self._edited(edit))
        try:
            outputs, run = example.measure(self._lab, setup, f"Trying {edit}")
        except OvdebugError:
            return None
        return example.gap(outputs) if run.backend == self._check.run.backend else None

    def _edited(self, edit: Edit) -> str:
        if edit not in self._models:
            is_plain = not isinstance(self._check, TextCheck)
            self._models[edit] = str(edited_copy(self._lab, self._parts, edit, self._probe.release, is_plain))
        return self._models[edit]


def _runs_any(kernel: Kernel, ops: list[Node]) -> bool:
    return any(node.name in kernel.ops for node in ops)
