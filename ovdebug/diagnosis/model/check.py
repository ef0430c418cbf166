"""One input in four runs: the reference, the IR in f32, the IR on the user's device, and the baseline."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ovdebug.checks.coverage import Coverage
from ovdebug.checks.precision import (
    CACHE,
    CLEARLY_MORE,
    GROUP,
    HALF_CACHE_PRECISIONS,
    PRECISION,
    bits,
    noise,
    output_limit,
)
from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.model.layers.probed import ProbedLayers, precisions
from ovdebug.diagnosis.proof import AGAIN, Proof, test
from ovdebug.errors import BuildFailed
from ovdebug.experiments.data import Setup
from ovdebug.experiments.lab import Lab
from ovdebug.graph.weight_check import WeightVerdict
from ovdebug.kinds.example import Example
from ovdebug.kinds.gap import TOLERABLE_LOSS, Gap
from ovdebug.kinds.judge import BACKEND
from ovdebug.kinds.limits import allowed_noise, exact_properties
from ovdebug.references.reference import Reference
from ovdebug.runners.devices import FULL_PRECISION, PIPELINE_PROPERTIES, is_cpu, is_npu, unquantised
from ovdebug.text import counted
from ovdebug.traces.event import Run


@dataclass(frozen=True)
class Change:
    """The subject's gap after a change, and after its control: the backend that GenAI `switched` to, or a repeat."""

    said: str
    gap: Gap
    control: Gap
    switched: str | None = None
    setup: Setup | None = None


@dataclass(frozen=True, eq=False)
class SoundExport:
    """The IR in f32 gives these `outputs`. Over all replies, it is within a `gap` of f32's own from the `oracle`."""

    oracle: Reference
    weights: list[WeightVerdict]
    outputs: list[np.ndarray]
    gap: Gap


@dataclass(eq=False, kw_only=True)
class ModelCheck:
    """`outputs` and `run` are the `subject`'s. Questions add notes, and see the findings of those before them."""

    lab: Lab
    subject: Setup
    example: Example
    reference: Reference
    outputs: list[np.ndarray]
    run: Run
    gap: Gap = field(init=False)
    # The verdicts on the weights, where they were compared already.
    weights: list[WeightVerdict] | None = None
    probes: list[ProbedLayers] = field(default_factory=list)
    # Takes the place of the probe of the export.
    sound: SoundExport | None = None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)
    # The note that only says that the device is right.
    agreed: str | None = None
    # Distances from the IR in f32 that an experiment has shown to be a default's rounding.
    accepted: list[float] = field(default_factory=list)
    # The same for a device's own arithmetic, with nothing quantised.
    summed: list[float] = field(default_factory=list)
    # What to say if the replies part, where ties in a router have been taken out of `outputs`.
    router_tie: Finding | None = None

    def __post_init__(self) -> None:
        self.gap = self.example.gap(self.outputs)

    def accept(self, note: str) -> None:
        self.accepted.append(self.example.gap(self.outputs, self.outputs_in_f32).worst)
        self.notes.append(note)

    def found(self, *causes: str) -> bool:
        return any(finding.cause in causes for finding in self.findings)

    @property
    def is_self(self) -> bool:
        """Whether the reference is the model itself."""
        return self.reference.is_model(self.subject.model)

    @property
    def precision(self) -> str:
        return precisions(self.subject.device, self.run.properties, self.subject.emulate).get(PRECISION, "f32")

    @property
    def agreement(self) -> float:
        """How far the subject's arithmetic takes the outputs, and the reference's own."""
        measured = [*(probed.agreement for probed in self.probes), *(CLEARLY_MORE * one for one in self.summed)]
        return max([output_limit(noise([self.precision])), *measured])

    @property
    def allowance(self) -> float:
        """The same, with the subject's quantised cache and activations."""
        limit = output_limit(allowed_noise(self.run))
        return max(self.agreement, limit, *(CLEARLY_MORE * distance for distance in self.accepted))

    @property
    def f32_limit(self) -> float:
        """How far two runs in f32 may be apart. A graph that quantises its activations does so at any precision."""
        return output_limit(noise(["i8"] * any(one.survey.fake_quantised for one in self.probes)))

    @property
    def exact(self) -> Setup | None:
        """The subject with nothing rounded or quantised, if its device can do that."""
        changes = exact_properties(self.subject)
        return None if changes is None else replace(self.subject, emulate=None).changed(**changes)

    @property
    def floor(self) -> Gap:
        """The gap of the last probe, which quantises nothing at run time and has no paged attention."""
        return self.example.gap(self.floor_outputs)

    @property
    def floor_outputs(self) -> list[np.ndarray]:
        probes = [probed for probed in self.probes if probed.probe.cuts is None]
        return probes[-1].survey.outputs if probes else self.outputs_in_f32

    @property
    def is_probed(self) -> bool:
        """Whether every layer was measured on the subject's own device."""
        on_device = any(probed.origin == "plugin" and probed.probe.cuts is None for probed in self.probes)
        return on_device or is_cpu(self.subject.device)

    @property
    def export_probe(self) -> ProbedLayers | None:
        return next((probed for probed in self.probes if probed.origin == "export"), None)

    @property
    def is_compressed(self) -> bool:
        """Whether the weights are rounded where the reference's are not."""
        if self.sound:
            return self.sound.oracle != self.reference
        return self.export_probe is not None and self.export_probe.compressed

    @property
    def outputs_in_f32(self) -> list[np.ndarray]:
        """Those of the same IR on the CPU at full precision."""
        if self.sound:
            return self.sound.outputs
        return self.export_probe.survey.outputs if self.export_probe else self.example.outputs

    @property
    def own_example(self) -> Example:
        """The example with the layers of the same IR on the CPU at full precision."""
        has_them = self.is_self and not self.sound
        return self.example if has_them else self.example.against_itself(self.lab, self.subject.model)

    @property
    def repeated(self) -> list[np.ndarray]:
        return self.example.measure(self.lab, self.subject, "Running the model again", attempt=1)[0]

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
        setup = setup.changed(scheduler_config=None) if changes.get(BACKEND) == "SDPA" else setup
        outputs, run = self.example.measure(self.lab, setup, f"Trying {said}")
        if run.backend == self.run.backend or BACKEND in changes:
            return Change(f"passing {said}", self.example.gap(outputs), self.example.gap(self.repeated), setup=setup)
        self.notes.append(f"With {said}, GenAI also changed from {self.run.backend} to {run.backend}.")
        control = self.changing(**{BACKEND: run.backend}).gap
        return Change(f"passing {said}", self.example.gap(outputs), control, run.backend, setup)

    def against_the_same_weights(self) -> "ModelCheck":
        """Return it with the IR's own outputs in f32 as those that are expected."""
        return replace(self, example=self.example.expecting(self.outputs_in_f32))

    def exact_settings(self) -> dict[str, str]:
        """Return the changes with which the subject quantises neither its cache nor its activations."""
        effective, exact = self.run.properties, unquantised(self.subject.device, self.subject.properties)
        if self.run.backend == "PA" and effective.get(PRECISION) == "bf16":
            # In bf16, paged attention cannot be built with an f32 cache.
            exact |= {key: "bf16" for key in (CACHE, *HALF_CACHE_PRECISIONS) if key in exact}
        # The group size applies to quantised weights only, and the cache to a model that has one.
        if self.probes:
            quantised = self.probes[0].quantised or not self.probes[0].survey.readings
        else:
            quantised = bits(self.run.weights) <= 8
        applies = {GROUP: quantised, CACHE: self.gap.kl is not None or bits(effective.get(CACHE)) <= 8}
        return {
            key: value for key, value in exact.items() if effective.get(key, value) != value and applies.get(key, True)
        }

    def unquantised(self) -> "ModelCheck":
        """Return it for a subject with those changes."""
        if not (exact := self.exact_settings()):
            return self
        subject = self.subject.changed(**exact)
        outputs, run = self.example.measure(self.lab, subject, "Trying with nothing quantised at run time")
        return replace(self, subject=subject, outputs=outputs, run=run)

    def in_the_pipeline(self, setup: Setup) -> tuple[bool, str] | None:
        """Where a stepper stands in for a pipeline, return whether that bears an experiment out, and how."""
        return None

    def in_f32(self) -> Change | None:
        """Run the subject without 16-bit arithmetic, real or emulated; None on a device that has no other."""
        if is_npu(self.subject.device):
            return None
        return self.changing(**{PRECISION: "f32"}, **({"emulate": None} if self.subject.emulate else {}))

    def proof(self, change: Change) -> Proof:
        control = f"changing only to {change.switched}" if change.switched else AGAIN
        after = change.gap
        if self.excess(after) <= 1 and change.setup and (tried := self.in_the_pipeline(change.setup)):
            self.notes += [] if (note := f"With {change.said}: {tried[1]}") in self.notes else [note]
            after = after if tried[0] else self.gap
        return test(self.excess, self.gap, (change.said, after), (control, change.control), 1)

    def probe_layers(self) -> Iterator[ProbedLayers]:
        """Measure the layers in each run that has something to show.

        Weights and graph are judged in f32, where limits are tight. The device is then judged against the same
        weights, if its outputs stray from those in f32. On a GPU that is left to a search with few cuts.
        """
        subject, example = self.subject, self.example
        if not (self.is_self or self.sound):
            in_f32 = Setup(example.probe_kind, subject.model, "CPU", FULL_PRECISION)
            self.probes.append(
                ProbedLayers(self.lab, in_f32, example, "export", self._weights(), self.notes, self.coverage)
            )
            yield self.probes[0]
        if is_cpu(subject.device):
            is_in_f32 = self.precision == "f32" and subject.release == self.lab.trusted
            is_wanted = (self.is_self and not self.sound) or (not is_in_f32 and self._strays())
        else:
            is_wanted = self._strays() and is_npu(subject.device)
        if is_wanted:
            own = replace(subject, kind=example.probe_kind).changed(**dict.fromkeys(PIPELINE_PROPERTIES))
            probe = own.changed(**unquantised(subject.device, subject.properties))
            example = self.own_example
            try:
                self.probes.append(ProbedLayers(self.lab, probe, example, "plugin", [], self.notes, self.coverage))
            except BuildFailed as error:
                if not is_npu(subject.device):
                    raise
                self.notes.append(f"No layer was measured on the NPU, which takes no copy with debug outputs. {error}")
                return
            yield self.probes[-1]

    def _weights(self) -> list[WeightVerdict]:
        verdicts = (
            self.reference.compare_weights(self.lab, self.subject.model) if self.weights is None else self.weights
        )
        self.note_unknown(verdicts)
        return verdicts

    def note_unknown(self, verdicts: list[WeightVerdict]) -> None:
        if unknown := [one for one in verdicts if one.status == "unknown"]:
            self.notes.append(
                f"{counted(len(unknown), 'weight')} of {len(verdicts)}, such as {unknown[0].name}, could be judged "
                f"only on this input: {unknown[0].detail}."
            )

    def _strays(self) -> bool:
        if self.probes and self.probes[0].survey.non_finite:
            return False
        gap = self.example.gap(self.outputs, self.outputs_in_f32)
        if not (strays := gap.worst > output_limit(noise([self.precision]))):
            release = self.subject.release
            where = self.subject.device + f" in {self.precision}" * (not is_npu(self.subject.device))
            where += f" under {release.name}" if release else ""
            self.agreed = (
                f"Layers were judged on the CPU in f32. On {where}, the model gives the same outputs as there."
                if self.probes
                else f"On {where}, the logits agree with those in f32, so no layer was measured. --thorough does that."
                if self.sound and is_cpu(self.subject.device)
                else f"On {where}, the model's outputs agree with the CPU's in f32, so no layer was measured."
            )
        return strays
