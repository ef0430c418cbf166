"""One input on the lower rungs: the reference, the IR in f32, the IR on the user's device, and the plainest run."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ovdebug.checks.precision import CLEARLY_MORE, PRECISION, bits, noise, output_limit
from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.layers.stage import Stage, precisions
from ovdebug.diagnosis.layers.survey import check_weights
from ovdebug.diagnosis.proof import Proof
from ovdebug.experiments.data import Setup
from ovdebug.experiments.lab import Lab
from ovdebug.graph.weight_check import WeightVerdict
from ovdebug.kinds.example import Example
from ovdebug.kinds.gap import TOLERABLE_LOSS, Gap
from ovdebug.kinds.text.example import TextExample
from ovdebug.kinds.text.plainest import Plainest
from ovdebug.kinds.text.requests import Answer, Request
from ovdebug.models.exports import Export
from ovdebug.models.references import Reference, location
from ovdebug.runners.devices import FULL_PRECISION, PIPELINE_PROPERTIES, is_cpu, is_npu, unquantised
from ovdebug.text import counted, first_difference
from ovdebug.traces.event import Run
from ovdebug.traces.runs import roundings
from ovdebug.traces.trace import Trace

BACKEND = "ATTENTION_BACKEND"


@dataclass(frozen=True)
class Change:
    """The subject's gap after a change, and after its control: the backend that GenAI `switched` to, or a repeat."""

    said: str
    gap: Gap
    control: Gap
    switched: str | None = None


@dataclass(eq=False, kw_only=True)
class Inquiry:
    """`outputs` and `run` are the `subject`'s. Questions add notes, and see the findings of those before them."""

    lab: Lab
    subject: Setup
    example: Example
    reference: Reference
    outputs: list[np.ndarray]
    run: Run
    gap: Gap = field(init=False)
    stages: list[Stage] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # What the verdict does not cover, and those of such things that keep it from being a pass.
    unchecked: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.gap = self.example.gap(self.outputs)

    def found(self, *causes: str) -> bool:
        return any(finding.cause in causes for finding in self.findings)

    @property
    def is_self(self) -> bool:
        """Whether the reference is the model itself."""
        return isinstance(self.reference, Export) and self.reference.xml.samefile(self.subject.model)

    @property
    def precision(self) -> str:
        return precisions(self.subject.device, self.run.properties, self.subject.emulate).get(PRECISION, "f32")

    @property
    def agreement(self) -> float:
        """How far the subject's arithmetic takes the outputs, and the reference's own."""
        return max([output_limit(noise([self.precision])), *(stage.agreement for stage in self.stages)])

    @property
    def allowance(self) -> float:
        """The same, with the subject's quantised cache and activations."""
        types, caches = roundings(self.run)
        return max(self.agreement, output_limit(noise(types, [name for name in caches if bits(name) >= 8])))

    @property
    def floor(self) -> Gap:
        """The gap of the last probe, which quantises nothing at run time and has no paged attention."""
        return self.example.gap(self.stages[-1].survey.outputs)

    @property
    def outputs_in_f32(self) -> list[np.ndarray]:
        """Those of the same IR on the CPU at full precision."""
        return self.stages[0].survey.outputs if self.stages[0].origin == "export" else self.example.outputs

    @property
    def repeated(self) -> list[np.ndarray]:
        return self.example.measure(self.lab, self.subject, "Repeating that", attempt=1)[0]

    def excess(self, gap: Gap, healthy: Gap | None = None) -> float:
        """Return how many times a gap is over what rounding adds to a healthy one, by default that of the IR in f32."""
        healthy = healthy or self.example.gap(self.outputs_in_f32)
        if not (gap.finite and healthy.finite):
            return 0.0 if not healthy.finite else math.inf
        excesses = [gap.worst / (CLEARLY_MORE * healthy.worst + self.agreement)]
        excesses.append(gap.distance / (CLEARLY_MORE * healthy.distance + self.agreement))
        return max(*excesses, (gap.kl or 0) / (CLEARLY_MORE**2 * (healthy.kl or 0) + TOLERABLE_LOSS))

    def changing(self, **changes: Any) -> Change:
        """Run the subject with other properties, or with another `emulate`, and read back what GenAI built."""
        said = ", ".join(f"{key}={value}" for key, value in changes.items())
        setup = replace(self.subject, emulate=changes.pop("emulate", self.subject.emulate)).changed(**changes)
        outputs, run = self.example.measure(self.lab, setup, f"Trying {said}")
        if run.backend == self.run.backend or BACKEND in changes:
            return Change(f"passing {said}", self.example.gap(outputs), self.example.gap(self.repeated))
        self.notes.append(f"With {said}, GenAI also changed from {self.run.backend} to {run.backend}.")
        return Change(
            f"passing {said}", self.example.gap(outputs), self.changing(**{BACKEND: run.backend}).gap, run.backend
        )

    def in_f32(self) -> Change | None:
        """Run the subject without 16-bit arithmetic, real or emulated; None on a device that has no other."""
        if is_npu(self.subject.device):
            return None
        return self.changing(**{PRECISION: "f32"}, **({"emulate": None} if self.subject.emulate else {}))

    def proof(self, change: Change) -> Proof:
        control = f"changing only to {change.switched}" if change.switched else "running it again"
        before, after, after_control = map(self.excess, (self.gap, change.gap, change.control))
        return Proof(change.said, control, before, after, after_control, 1.0)

    def next_stage(self) -> Stage | None:
        """Measure the layers on the next rung that has something to show.

        Weights and graph are judged in f32, where limits are tight. The device is then judged against the same
        weights, if its outputs stray from those in f32.
        """
        subject, example = self.subject, self.example
        in_f32 = Setup(example.probe_kind, subject.model, "CPU", FULL_PRECISION)
        is_in_f32 = is_cpu(subject.device) and self.precision == "f32" and subject.release == self.lab.trusted
        if not self.stages and not self.is_self:
            stage = Stage(self.lab, in_f32, example, "export", self._weights(), self.notes, self.unchecked)
        elif not self.stages or (self.stages[-1].origin == "export" and not is_in_f32 and self._strays()):
            own = replace(subject, kind=example.probe_kind).changed(**dict.fromkeys(PIPELINE_PROPERTIES))
            probe = own.changed(**unquantised(subject.device, subject.properties))
            example = example if self.is_self else example.against_itself(self.lab, subject.model)
            stage = Stage(self.lab, probe, example, "plugin", [], self.notes, self.unchecked)
        else:
            return None
        self.stages.append(stage)
        return stage

    def _weights(self) -> list[WeightVerdict]:
        if isinstance(self.reference, Trace):
            self.notes.append("A trace has no weights, so they were judged only by what they did to this input.")
            return []
        doing = "Comparing the weights with the reference's"
        verdicts = self.lab.compute(doing, check_weights, self.subject.model, location(self.reference))
        if unknown := [one for one in verdicts if one.status == "unknown"]:
            self.notes.append(
                f"{counted(len(unknown), 'weight')} of {len(verdicts)}, such as {unknown[0].name}, could be judged "
                f"only on this input: {unknown[0].detail}."
            )
        return verdicts

    def _strays(self) -> bool:
        if self.stages[0].survey.non_finite:
            return False
        gap = self.example.gap(self.outputs, self.stages[0].survey.outputs)
        if not (strays := gap.worst > output_limit(noise([self.precision]))):
            release = self.subject.release
            where = f"{self.subject.device} in {self.precision}" + (f" under {release.name}" if release else "")
            self.notes.append(f"Layers were judged on the CPU in f32. On {where}, the outputs agree with those.")
        return strays


@dataclass(eq=False, kw_only=True)
class TextInquiry(Inquiry):
    """`request` has no adapter and no grammar, which the reference lacks too. `given` names the caller's settings."""

    example: TextExample
    plainest: Plainest
    request: Request
    answer: Answer
    fed_ids: list[int]
    given: frozenset[str]

    @property
    def tokens(self) -> list[int]:
        return self.answer.tokens or []

    @property
    def steps(self) -> int:
        return self.request.settings["max_new_tokens"]

    @property
    def divergence(self) -> int | None:
        """The first step at which the two sides take other tokens, or at which only one goes on."""
        step = first_difference(self.tokens, self.example.tokens)
        return None if step == len(self.example.tokens) and not self.example.stopped else step

    def tokens_with(self, **settings: Any) -> list[int]:
        """Generate with other settings."""
        return self.plainest.answer(self.request, **settings).tokens or []
