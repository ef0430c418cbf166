"""One input on the lower rungs: the reference, the IR in f32, the IR on the user's device, and the plainest run."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.layers.stage import PRECISION, Stage, precisions
from ovdebug.experiments.data import Setup
from ovdebug.experiments.lab import Lab
from ovdebug.kinds.example import Example
from ovdebug.kinds.gap import Gap, agreement
from ovdebug.kinds.text.example import TextExample
from ovdebug.kinds.text.plainest import Plainest
from ovdebug.kinds.text.requests import Answer, Request
from ovdebug.runners.devices import FULL_PRECISION, PIPELINE_PROPERTIES, is_npu, runs_python_ops, unquantised
from ovdebug.text import first_difference
from ovdebug.traces.event import Run


@dataclass(eq=False, kw_only=True)
class Inquiry:
    """`outputs` and `run` are the `subject`'s. Questions add notes, and see the findings of those before them."""

    lab: Lab
    subject: Setup
    example: Example
    # Whether the reference is the model itself.
    is_self: bool
    outputs: list[np.ndarray]
    run: Run
    gap: Gap = field(init=False)
    stages: list[Stage] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.gap = self.example.gap(self.outputs)

    def found(self, *causes: str) -> bool:
        return any(finding.cause in causes for finding in self.findings)

    @property
    def precision(self) -> str:
        return precisions(self.subject.device, self.run.properties, self.subject.emulate).get(PRECISION, "f32")

    @property
    def agreement(self) -> float:
        return max(agreement([self.precision]), *(stage.agreement for stage in self.stages))

    @property
    def floor(self) -> Gap:
        """The gap of the last probe, which quantises nothing at run time and has no paged attention."""
        return self.example.gap(self.stages[-1].survey.outputs)

    @property
    def parted(self) -> bool:
        """Whether the user sees another result than the reference's."""
        return self.gap.distance > self.agreement

    def gap_with(self, **changes: Any) -> Gap:
        """Run the subject with other properties, or with another `emulate`."""
        said = ", ".join(f"{key}={value}" for key, value in changes.items())
        setup = replace(self.subject, emulate=changes.pop("emulate", self.subject.emulate)).changed(**changes)
        outputs, run = self.example.measure(self.lab, setup, f"Trying {said}")
        if run.backend != self.run.backend and "ATTENTION_BACKEND" not in changes:
            self.notes.append(f"With {said}, GenAI also changed from {self.run.backend} to {run.backend}.")
        return self.example.gap(outputs)

    def gap_in_f32(self) -> Gap | None:
        """Run the subject without 16-bit arithmetic, real or emulated; None on a device that has no other."""
        if is_npu(self.subject.device):
            return None
        return self.gap_with(**{PRECISION: "f32"}, **({"emulate": None} if self.subject.emulate else {}))

    def next_stage(self) -> Stage | None:
        """Measure the layers on the next rung that has something to show.

        Weights and graph are judged in f32, where limits are tight. The device is then judged against the same
        weights, if its outputs stray from those in f32.
        """
        subject, example = self.subject, self.example
        in_f32 = Setup(example.probe_kind, subject.model, "CPU", FULL_PRECISION)
        is_in_f32 = runs_python_ops(subject.device) and self.precision == "f32"
        if not self.stages and not self.is_self:
            probe, origin = in_f32, "export"
        elif not self.stages or (self.stages[-1].origin == "export" and not is_in_f32 and self._strays()):
            own = replace(subject, kind=example.probe_kind).changed(**dict.fromkeys(PIPELINE_PROPERTIES))
            probe, origin = own.changed(**unquantised(subject.device, subject.properties)), "plugin"
            example = example if self.is_self else example.against_itself(self.lab, subject.model)
        else:
            return None
        self.stages.append(Stage.measure(self.lab, probe, example, origin, self.notes))  # type: ignore[arg-type]
        return self.stages[-1]

    def _strays(self) -> bool:
        if self.stages[0].survey.non_finite:
            return False
        gap = self.example.gap(self.outputs, self.stages[0].survey.outputs)
        if not (strays := gap.distance > agreement([self.precision])):
            where = f"{self.subject.device} in {self.precision}"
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

    @property
    def parted(self) -> bool:
        return self.divergence is not None

    def tokens_with(self, **settings: Any) -> list[int]:
        """Generate with other settings."""
        return self.plainest.answer(self.request, **settings).tokens or []
