"""One rung's look at the layers: the probe on a device, against a reference."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from ovdebug.diagnosis.findings import Origin
from ovdebug.diagnosis.layers import survey as jobs
from ovdebug.diagnosis.layers.suspects import SAME_WEIGHTS, Verdict, compression_ratio, judge
from ovdebug.experiments.data import Setup
from ovdebug.experiments.lab import Lab
from ovdebug.kinds.example import Example
from ovdebug.kinds.gap import Gap, agreement
from ovdebug.runners.devices import is_npu
from ovdebug.runners.probe import ForwardPass
from ovdebug.tensors.elements import element_type

PRECISION, CACHE, GROUP = "INFERENCE_PRECISION_HINT", "KV_CACHE_PRECISION", "DYNAMIC_QUANTIZATION_GROUP_SIZE"
# The most that f32 arithmetic alone leaves in one matrix product.
_F32_ERROR = 2e-5


@dataclass(eq=False)
class Stage:
    """A fault that shows here has this `origin`. The probe quantises neither its cache nor its activations."""

    lab: Lab
    probe: Setup
    example: Example
    origin: Origin
    survey: jobs.Survey
    notes: list[str]
    gap: Gap = field(init=False)
    # The precisions of the probe, and of the reference as far as its trace says.
    settings: dict[str, str] = field(init=False)
    reference_settings: dict[str, str] = field(init=False)
    verdicts: list[Verdict] = field(init=False)

    def __post_init__(self) -> None:
        run = self.example.reference.run
        self.gap = self.example.gap(self.survey.outputs)
        self.settings = precisions(self.probe.device, self.survey.properties, self.probe.emulate)
        self.reference_settings = precisions("", run.properties, run.emulate) | {"weights": run.weights or "f32"}
        if element_type(self.reference_settings["weights"]).bits >= 16:
            self.reference_settings.pop(GROUP, None)  # It applies to quantised weights only.
        self.verdicts = judge(self.survey.readings, [self.settings, self.reference_settings])

    @classmethod
    def measure(cls, lab: Lab, probe: Setup, example: Example, origin: Origin, notes: list[str]) -> "Stage":
        doing = f"Measuring each layer's own error on {probe.device}"
        survey = lab.compute(doing, jobs.take_survey, probe, example.passes, jobs.Recording.of(example.reference))
        return cls(lab, probe, example, origin, survey, notes)

    def replay(self, passes: Sequence[ForwardPass], assigned: Collection[str] = ()) -> list[np.ndarray]:
        recording = jobs.Recording.of(self.example.reference) if assigned else None
        doing = f"Measuring each layer's own error on {self.probe.device}"
        return self.lab.compute(doing, jobs.replay, self.probe, list(passes), recording, set(assigned))

    def gap_assigning(self, keys: Collection[str]) -> Gap:
        """Run the probe with the reference's values at these points."""
        return self.example.gap(self.replay(self.example.passes, keys))

    @property
    def suspects(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.suspect]

    @property
    def quantised(self) -> bool:
        return any(reading.traits.storage for reading in self.survey.readings)

    @property
    def coarser_reference(self) -> str | None:
        """The reference's weight type, where it is quantised to fewer bits than the model's."""
        theirs = self.reference_settings["weights"]
        ours = min((element_type(r.traits.storage).bits for r in self.survey.readings if r.traits.storage), default=16)
        return theirs if element_type(theirs).bits < ours else None

    @property
    def compressed(self) -> bool:
        """Whether the model's weights are rounded where the reference's are not."""
        readings = self.survey.readings
        if (ratio := compression_ratio(readings)) is not None:
            return ratio > SAME_WEIGHTS and self.origin == "export"
        rounded = (r for r in readings if r.traits.has_weights and (r.traits.storage or r.traits.constants != "f32"))
        return self.origin == "export" and any(max(reading.own, default=0) > _F32_ERROR for reading in rounded)

    @property
    def agreement(self) -> float:
        """The distance up to which outputs agree, given the probe's precision and the reference's own settings."""
        reference, sides = self.reference_settings, (self.settings, self.reference_settings)
        types = [side.get(PRECISION) for side in sides]
        types += [cache] if (cache := reference.get(CACHE)) != "f16" else []
        types += [stored] if (stored := reference["weights"]) in ("f16", "bf16") else []
        types += ["i8"] if self.survey.fake_quantised else []
        return agreement(types + ["i8" for side in sides if self.quantised and side.get(GROUP, "0") != "0"])


def precisions(device: str, properties: dict[str, str], emulate: str | None) -> dict[str, str]:
    """Return the settings that a run computes with. The NPU does not tell, so its coarsest are assumed."""
    if is_npu(device):
        return {PRECISION: "f16", GROUP: "32"}
    return properties | ({PRECISION: emulate} if emulate else {})
