"""A reference that has the adapter merged in. Its layers are not the bare model's, but its logits are the call's."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ovdebug.checks.coverage import MODEL, Compared, Coverage, Missed, NoOracle
from ovdebug.checks.precision import AGREEMENT, SIGMAS
from ovdebug.diagnosis.code.gguf import wrong_weights
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import Native, Setup, Workload
from ovdebug.graph.ir import Graph
from ovdebug.graph.low_rank import fitting, merged_scale
from ovdebug.graph.originals import Originals
from ovdebug.kinds.gap import TOLERABLE_LOSS, Gap
from ovdebug.kinds.text.baseline import FOLLOWING, Baseline, follow_ids, logits_of
from ovdebug.kinds.text.requests import Request
from ovdebug.models.adapters import read_adapter
from ovdebug.models.references import OriginalModel, is_original
from ovdebug.references.reference import Reference
from ovdebug.runners.devices import FULL_PRECISION, has_taps

# A factor that is fitted to rounded weights is this close to the true one, beyond its standard error.
SAME_SCALE = 0.02


@dataclass(frozen=True)
class OffTheMerged:
    name: str
    gap: Gap


@dataclass(frozen=True)
class Merged:
    """`scales` has the factor of each adapter in the reference's weights, and its standard error, by its path."""

    baseline: Baseline
    reference: Reference
    scales: dict[str, tuple[float, float]]

    @classmethod
    def find(cls, baseline: Baseline, reference: Reference) -> "Merged | None":
        model, scales = baseline.pipeline.model, dict[str, tuple[float, float]]()
        if reference.location is None or reference.is_model(model):
            return None
        for path in files_of(baseline.adapters) or ():
            doing = "Looking for the adapter in the reference"
            scale, error = baseline.lab.compute(doing, _fit, model, reference.location, path)
            scales |= {path: (scale, error)} if abs(scale) > max(SIGMAS * error, SAME_SCALE) else {}
        return cls(baseline, reference, scales) if scales else None

    def added_to(self, result: Diagnosis, replies: list[tuple[Request, list[int]]]) -> Diagnosis:
        """`result` is of the bare model against itself. It stays so where no reply has the reference's adapters."""
        name, own = (
            self.reference.name,
            [x for x in replies if (files_of(x[0].adapters) or {}).keys() == self.scales.keys()],
        )
        note = (
            f"{name} has the adapter merged in. So layers were compared with the model's own in f32, and not with its."
        )
        result = replace(result, remarks=(*result.remarks, note))
        if not own or not all(one.expected for one in result.findings):
            return result
        baseline, verdicts = (
            self.baseline,
            self.reference.compare_weights(self.baseline.lab, self.baseline.pipeline.model),
        )
        adapted = {
            x.name for path in self.scales for x in fitting(baseline.graph, read_adapter(Path(path)).products).values()
        }
        verdicts = [one for one in verdicts if one.name not in adapted]
        wrong = [one for one in verdicts if one.status == "wrong"]
        findings = [wrong_weights(wrong, len(verdicts), name, "export")] if wrong else []
        same_ids, gap = self._compared(own)
        is_rounded = any(one.status in ("rounded", "rescaled") for one in verdicts)
        entry = Coverage.of(MODEL, Compared.WHOLE, against=self.reference.description)
        if not same_ids or (is_rounded and gap.loss >= TOLERABLE_LOSS):
            why = f"It gives {gap}, which may be rounding" if same_ids else "Its prompt has other ids"
            entry = Coverage.of(MODEL, Missed.MERGED, name=name, why=why)
        elif gap.worst > AGREEMENT and not (is_rounded or wrong):
            findings.append(Finding("unknown", OffTheMerged(name, gap), rank=Rank.UNEXPLAINED))
        by_files = {"reason": Compared.WHOLE, "values": {"against": "the export's own files"}}
        entries = (replace(x, **by_files) if x.reason == NoOracle.SELF_REFERENCE else x for x in result.coverage)  # type: ignore[arg-type]
        result = replace(result, findings=(*findings, *result.findings), coverage=(*entries, entry))
        return replace(
            result, self_reference=False, mean_kl=gap.kl, top1_agreement=gap.top1, weights_checked=len(verdicts)
        )

    def _compared(self, replies: list[tuple[Request, list[int]]]) -> tuple[bool, Gap]:
        """Return whether the reference makes the same ids of each prompt, and the gap of the worst reply."""
        baseline, theirs = self.baseline, []
        for request, tokens in replies:
            templated = request.settings["apply_chat_template"]
            asked = Workload.of("generate", inputs=request.prompt, apply_chat_template=templated)
            theirs.append(self.reference.record(baseline.lab, asked, (), tokens))
        baseline.lab.stop_original()
        pairs = [*zip(replies, theirs, strict=True)]
        gaps = [Gap.of_logits(in_genai(baseline, *reply), logits_of(trace, reply[1])) for reply, trace in pairs]
        return all(x.prompt_ids == baseline.ids(reply[0]) for reply, x in pairs), max(gaps, key=lambda one: one.worst)


def files_of(adapters: Native | None) -> dict[str, float] | None:
    """Return each adapter's alpha by its path. None is for adapters that cannot be read here."""
    listed = adapters.fields.get("adapters") if adapters else []
    if listed is None or not all(str(one["path"]).endswith(".safetensors") for one in listed):
        return None
    return {one["path"]: one["alpha"] for one in listed}


def in_genai(
    baseline: Baseline, request: Request, tokens: list[int], alphas: dict[str, float] | None = None, attempt: int = 0
) -> list[np.ndarray]:
    """Return GenAI's logits for a reply with the request's adapters, or at these alphas, on the CPU in f32."""
    assert request.adapters is not None
    listed = [{"path": path, "alpha": alpha} for path, alpha in (alphas or files_of(request.adapters) or {}).items()]
    properties = FULL_PRECISION | {"adapters": request.adapters.changed(adapters=listed)}
    release = baseline.release if has_taps("CPU", baseline.release) else None
    setup = Setup("LLMPipeline", baseline.pipeline.model, "CPU", properties, release=release)
    return [*logits_of(follow_ids(baseline.lab, FOLLOWING, setup, baseline.ids(request), tokens, attempt), tokens)]


def _fit(bench: Bench, model: str, reference: str, path: str) -> tuple[float, float]:
    products = read_adapter(Path(path)).products
    pairs = [(x, products[name]) for name, x in fitting(Graph.read(bench.export(model).xml), products).items()]
    return merged_scale(
        pairs, Originals(OriginalModel(reference) if is_original(reference) else bench.export(reference))
    )
