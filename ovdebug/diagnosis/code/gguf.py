"""Is the IR that GenAI makes of a GGUF file what the file says? Its own weights and metadata are the oracle.

The IR that GenAI makes of a Llama, Qwen2 or Qwen3 file gets the original model's module paths, so weights and layers
pair with a reference's. The `gguf` package reads the file itself, and GenAI's IR is held to its weights, its rotary
settings, its norms' epsilon, its template and its tokenizer. A tensor that GenAI does not read is a finding. How text
is split is known for the tokenizers of GPT-2, SmolLM, Qwen2 and Llama 3; any other needs a `--reference`, and a note
says so.

GenAI rounds the offset of each block of Q4_1 and Q4_K to a whole step, which counts as rounding. No K-quantised file
has been run.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ovdebug.checks.causes import Origin
from ovdebug.checks.coverage import Compared, Coverage, Missed
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.experiments.bench import Bench
from ovdebug.graph.ir import Graph, upstream
from ovdebug.graph.weight_check import WeightVerdict
from ovdebug.graph.weights import Weight, find_vectors, find_weights
from ovdebug.kinds.text.baseline import Baseline
from ovdebug.models.gguf_file import GgufFile

STEP = "GGUF reader"
_ROPE_FACTORS = "rope_freqs.weight"
_USUAL_BASE = 10_000.0
# GenAI computes a rotary table in f32, and may keep an epsilon in f16.
_CLOSE = 1e-3
# An error of this share of a tensor's spread is less than 8 bits leave.
_FLOOR = 0.01


@dataclass(frozen=True)
class OtherWeights:
    """Of so many `compared` with those of `against`, these are `wrong`, each with its detail."""

    wrong: list[tuple[str, str]]
    compared: int
    against: str


@dataclass(frozen=True)
class Unread:
    """The file has this tensor or key, and the IR is as if it did not. `effect` says how the IR is off."""

    name: str
    effect: str | None = None


def wrong_weights(wrong: Sequence[WeightVerdict], compared: int, against: str, origin: Origin) -> Finding:
    facts = OtherWeights([(one.name, one.detail) for one in wrong], compared, against)
    return Finding("layer", facts, layer=wrong[0].module, origin=origin, rank=Rank.LAYER)


def ask(baseline: Baseline) -> tuple[list[Finding], list[Coverage]]:
    if (path := baseline.export.gguf) is None:
        return [], []
    if not baseline.graph.has_modules:
        return [], [Coverage.of(STEP, Missed.GGUF)]
    verdicts, unread = baseline.lab.compute(
        "Comparing the IR with the GGUF file", _compare, baseline.pipeline.model, str(path)
    )
    findings = [
        Finding("layer", one, layer=module, setting=one.name, origin="genai", rank=Rank.LAYER) for module, one in unread
    ]
    if wrong := [one for one in verdicts if one.status == "wrong"]:
        findings.append(wrong_weights(wrong, len(verdicts), f"the GGUF file {path.name}", "genai"))
    is_whole = all(one.status != "unknown" for one in verdicts)
    reason = Compared.WHOLE if is_whole else Missed.GGUF
    return findings, [Coverage.of(STEP, reason, against="the file's own weights and metadata")]


def _compare(bench: Bench, model: str, path: str) -> tuple[list[WeightVerdict], list[tuple[str | None, Unread]]]:
    bench.release()
    graph, file, verdicts = Graph.read(bench.export(model).xml), GgufFile(Path(path)), []
    weights = {f"{name}.weight": one for name, one in find_weights(graph).items()} | find_vectors(graph)
    names = {parameter: name for parameter in weights if (name := file.name_of(parameter))}
    for done, (parameter, weight) in enumerate(weights.items(), 1):
        verdicts.append(_verdict(weight, file, names.get(parameter)))
        bench.advance(done / len(weights))
    unread = [
        (None, Unread(name))
        for name in sorted(file.tensors.keys() - {*names.values(), _ROPE_FACTORS})
        # GenAI leaves out a norm of ones.
        if not (file.values(name) == name.endswith("norm.weight")).all()
    ]
    return verdicts, [*_of_the_rotary_table(graph, file), *_of_the_norms(graph, file), *unread[:1]]


def _verdict(weight: Weight, file: GgufFile, name: str | None) -> WeightVerdict:
    blank = WeightVerdict(weight.name, weight.reader.module or weight.name, str(weight.type), "unknown", "")
    if name is None or (theirs := file.values(name)).size != weight.size:
        return blank
    steps = weight.steps() if weight.has_rounded_offsets else None
    groups = (1, 1, -1) if steps is None else (*steps.shape, -1)
    ours, theirs = weight.dequantise().reshape(groups), theirs.reshape(groups)
    # Scales pass through f16. A block whose scale is zero loses its offset, which is small.
    allowed = _CLOSE * 2 * np.abs(theirs) + _FLOOR * theirs.std() + (0 if steps is None else 0.51 * steps[..., None])
    if count := np.count_nonzero(~(np.abs(ours - theirs) <= allowed)):
        detail = f"{count:,} of {theirs.size:,} values are not what its {file.type_of(name)} data hold"
        return replace(blank, status="wrong", detail=detail)
    return replace(blank, status="same")


def _of_the_rotary_table(graph: Graph, file: GgufFile) -> Iterator[tuple[str, Unread]]:
    cosine = next(node for node in graph.nodes if node.type == "Cos")
    constants = (one.op.get_data() for one in upstream(cosine, lambda _: True) if one.type == "Constant")
    ours = max((one.reshape(-1) for one in constants if one.dtype.kind == "f"), key=len)
    wanted = (file.setting("rope.freq_base") or _USUAL_BASE) ** -(np.arange(len(ours)) / len(ours))
    plain, name, kind = wanted, f"{file.family}.rope.freq_base", file.setting("rope.scaling.type")
    if _ROPE_FACTORS in file.tensors:
        wanted, name = wanted / file.values(_ROPE_FACTORS), _ROPE_FACTORS
    if (factor := file.setting("rope.scaling.factor") or 1) != 1 and kind != "none":
        wanted, name = wanted / factor, f"{file.family}.rope.scaling"
        # Other kinds of scaling lie between none and the linear one.
        wanted = wanted if kind in (None, "linear") or np.allclose(ours, plain, _CLOSE) else ours
    if not np.allclose(ours, wanted, _CLOSE, 0):
        worst = int(np.abs(np.log(ours / wanted)).argmax())
        effect = f"Rotary frequency {worst} is {ours[worst]:.4g} in the IR, and the file calls for {wanted[worst]:.4g}"
        yield "model.rotary_emb", Unread(name, effect)


def _of_the_norms(graph: Graph, file: GgufFile) -> Iterator[tuple[str | None, Unread]]:
    key = "attention.layer_norm_rms_epsilon"
    added = (one for one in graph.nodes if one.type == "Add" and one.inputs[0].node.type == "ReduceMean")
    for node in added if (wanted := file.setting(key)) else ():
        stored = next(one for one in upstream(node.inputs[1].node, lambda _: True) if one.type == "Constant")
        if not np.isclose(ours := float(stored.op.get_data().reshape(-1)[0]), wanted, _CLOSE, 0):
            yield node.module, Unread(f"{file.family}.{key}", f"The IR has {ours:.3g}, and the file {wanted:.3g}")
            return
