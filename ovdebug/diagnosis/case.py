"""One prompt on both sides. Each experiment runs when a question first needs it, and once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ovdebug.diagnosis.baseline import Baseline
from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.gap import AGREEMENT, Gap
from ovdebug.diagnosis.probe import Probe
from ovdebug.diagnosis.subject import Answer, Subject
from ovdebug.diagnosis.survey import Survey, take_survey
from ovdebug.diagnosis.suspects import SAME_WEIGHTS, Verdict, compression_ratio, judge
from ovdebug.errors import OvdebugError
from ovdebug.runners.devices import is_npu
from ovdebug.tensors.elements import element_type
from ovdebug.tokens.vocabulary import Vocabulary

# How much further than AGREEMENT healthy logits stray under each setting that rounds.
_SLACK = {"f16": 5, "bf16": 40, "u8": 60, "i8": 60, "u4": 200, "i4": 200}


@dataclass(eq=False)
class Case:
    """Questions read the experiments, add notes, and see the findings of the questions before them."""

    subject: Subject
    baseline: Baseline
    prompt: str
    steps: int
    chat_template: bool
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        # The user's own pipeline, generating freely. Under paged attention the second call reads the prefix cache.
        self.answer, self.second_answer = self.answer_with(), self.answer_with()

    def found(self, *causes: str) -> bool:
        return any(finding.cause in causes for finding in self.findings)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.subject.export.tokenizer)

    def answer_with(self, without: str = "", **overrides: Any) -> Answer:
        return self.subject.answer(self.prompt, self.steps, self.chat_template, without, **overrides)

    @cached_property
    def fed_ids(self) -> list[int]:
        return self.subject.fed_ids(self.prompt, self.answer.settings["apply_chat_template"])

    @property
    def same_input(self) -> bool:
        return self.fed_ids == self.baseline.prompt_ids

    @cached_property
    def divergence(self) -> int | None:
        """The first step at which the two sides take other tokens, or at which only one goes on."""
        ours, theirs = self.answer.tokens, self.baseline.tokens
        step = first_difference(ours, theirs)
        stopped = theirs[-1] in self.baseline.generation.get("stop_token_ids", ())
        return None if step == len(theirs) and not stopped else step

    @cached_property
    def logits(self) -> np.ndarray:
        """The pipeline's logits with the reference's ids and tokens."""
        baseline = self.baseline
        logits = self.subject.forced(baseline.prompt_ids, baseline.tokens)
        if logits.shape != baseline.logits.shape:
            raise OvdebugError(
                f"The model gives {logits.shape[1]} logits a step and the reference {baseline.logits.shape[1]}, so "
                "they are not the same model. Give the source that this one was exported from."
            )
        return logits

    @cached_property
    def answer_logits(self) -> np.ndarray:
        """The logits along the pipeline's own answer."""
        count = len(self.answer.tokens)
        if (
            self.same_input
            and count <= len(self.logits)
            and self.answer.tokens[:-1] == self.baseline.tokens[: count - 1]
        ):
            return self.logits[:count]
        return self.subject.forced(self.fed_ids, self.answer.tokens)

    @cached_property
    def gap(self) -> Gap:
        return Gap.between(self.logits, self.baseline.logits)

    def gap_with(self, **changes: Any) -> Gap:
        """Run the pipeline with one thing changed."""
        baseline = self.baseline
        return Gap.between(self.subject.forced(baseline.prompt_ids, baseline.tokens, **changes), baseline.logits)

    @cached_property
    def gap_in_f32(self) -> Gap | None:
        """The gap without 16-bit arithmetic, real or emulated; None on a device that has no other."""
        if self.subject.emulate:
            return self.gap_with(emulate=None)
        return None if is_npu(self.subject.device) else self.gap_with(INFERENCE_PRECISION_HINT="f32")

    @property
    def probe(self) -> Probe:
        return self.subject.hold("probe", "Measuring each layer's own error", lambda: Probe(self.subject))

    @cached_property
    def survey(self) -> Survey:
        return take_survey(self.probe, self.baseline)

    @cached_property
    def probe_gap(self) -> Gap:
        """The gap with SDPA, and with neither the cache nor the activations quantised."""
        return Gap.between(self.survey.logits, self.baseline.logits)

    def gap_assigning(self, keys: Collection[str]) -> Gap:
        """Run the probe with the reference's values at these points."""
        return Gap.between(self.probe.run(self.baseline, keys), self.baseline.logits)

    @cached_property
    def probe_settings(self) -> dict[str, str]:
        """The precisions that the probe computes with. The NPU does not tell, so its coarsest are assumed."""
        if is_npu(self.subject.device):
            return {"INFERENCE_PRECISION_HINT": "f16", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "32"}
        emulated = {"INFERENCE_PRECISION_HINT": self.subject.emulate} if self.subject.emulate else {}
        return self.survey.properties | emulated

    @cached_property
    def reference_settings(self) -> dict[str, str]:
        """The precisions that the reference was computed with, as far as its trace says."""
        run = self.baseline.trace.run
        emulated = {"INFERENCE_PRECISION_HINT": run.emulate} if run.emulate else {}
        settings = run.properties | emulated | {"weights": run.weights or "f32"}
        if element_type(settings["weights"]).bits >= 16:
            settings.pop("DYNAMIC_QUANTIZATION_GROUP_SIZE", None)  # It applies to quantised weights only.
        return settings

    @cached_property
    def coarser_reference(self) -> str | None:
        """The reference's weight type, where it is quantised to fewer bits than the model's."""
        theirs = self.reference_settings["weights"]
        ours = min((element_type(r.traits.storage).bits for r in self.survey.readings if r.traits.storage), default=16)
        return theirs if element_type(theirs).bits < ours else None

    @cached_property
    def verdicts(self) -> list[Verdict]:
        return judge(self.survey.readings, [self.probe_settings, self.reference_settings])

    @cached_property
    def compressed(self) -> bool:
        """Whether the model's weights are rounded where the reference's are not."""
        readings = self.survey.readings
        if (ratio := compression_ratio(readings)) is not None:
            return ratio > SAME_WEIGHTS
        rounded = (r for r in readings if r.traits.has_weights and (r.traits.storage or r.traits.constants != "f32"))
        return any(max(reading.own, default=0) > 2e-5 for reading in rounded)

    @cached_property
    def agreement(self) -> float:
        """The distance up to which logits agree, given the probe's precision and the reference's own settings."""
        reference = self.reference_settings
        types = [side.get("INFERENCE_PRECISION_HINT") for side in (self.probe_settings, reference)]
        types += [cache] if (cache := reference.get("KV_CACHE_PRECISION")) != "f16" else []
        types += [stored] if (stored := reference["weights"]) in ("f16", "bf16") else []
        quantised = any(reading.traits.storage for reading in self.survey.readings)
        for side in (self.probe_settings, reference):
            types += ["i8"] if quantised and side.get("DYNAMIC_QUANTIZATION_GROUP_SIZE", "0") != "0" else []
        return AGREEMENT * max(_SLACK.get(str(name), 1) for name in types)


def first_difference(ours: Sequence[object], theirs: Sequence[object]) -> int | None:
    """Return the first index at which two sequences differ, or at which one has ended."""
    pairs = enumerate(zip(ours, theirs, strict=False))
    shorter = None if len(ours) == len(theirs) else min(len(ours), len(theirs))
    return next((index for index, (a, b) in pairs if a != b), shorter)
