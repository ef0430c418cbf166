"""Does an adapter fit the model, and does GenAI add it as PEFT would? The oracle is the IR with its products added.

The model itself is compared with the reference without the adapter. A reference that has the adapter merged in is
recognised by its weights; it is then held to the alpha, the other weights, the prompt's ids and the logits of every
token.

An adapter that is given in memory or as GGUF, that replaces the embeddings or the head, or that is for another pipeline
than text, makes the verdict `incomplete`.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ovdebug.checks.coverage import ADAPTER, Compared, Coverage, Missed
from ovdebug.checks.precision import AGREEMENT, SIGMAS
from ovdebug.diagnosis.code.merged import SAME_SCALE, Merged, files_of, in_genai
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.proof import AGAIN, test
from ovdebug.experiments.bench import Bench
from ovdebug.files import is_remote
from ovdebug.graph.ir import Graph
from ovdebug.graph.low_rank import add_products, fitting
from ovdebug.graph.weight_check import other_checkpoint
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.text.baseline import Baseline
from ovdebug.kinds.text.requests import Request
from ovdebug.models.adapters import Adapter, read_adapter
from ovdebug.models.hub import is_hub_id
from ovdebug.models.references import is_original
from ovdebug.references.reference import Reference
from ovdebug.references.weights import weight_verdicts
from ovdebug.runners.devices import has_taps
from ovdebug.runners.one_pass import OnePass, can_read_at_once
from ovdebug.traces.event import Event

# A product acts on every token alike, and the reply is held against the baseline with the adapter to its end.
_STEPS = 32
# What a copy of a model has at the end of its name.
_SUFFIXES = re.compile(r"^meta-|(-(unsloth|bnb|\dbit|gptq|awq|int\d|fp\d+|bf16|ov|hf|openvino))+$")


@dataclass(frozen=True)
class UnusedTensors:
    """So many of a file's products fit the model, and the tensors or modules in `unused` do not."""

    file: str
    fitting: int
    unused: list[str]
    example: str


@dataclass(frozen=True)
class OtherBase:
    """`difference` is how the weights differ, where the base model is on this machine."""

    file: str
    base: str
    model: str
    difference: str | None


@dataclass(frozen=True)
class OtherScale:
    """GenAI uses the factor `given`. `wanted` are PEFT's, or else that which the `merged` reference has."""

    file: str
    given: float
    wanted: list[float]
    gap: Gap
    fixed: Gap | None
    merged: str | None


@dataclass(frozen=True)
class Misapplied:
    """The gap to the products added by ovdebug."""

    gap: Gap


@dataclass(eq=False)
class AdapterCheck:
    """`tokens` are a reply to the request."""

    baseline: Baseline
    reference: Reference
    merged: Merged | None
    request: Request
    tokens: list[int]
    coverage: list[Coverage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def ask(self) -> list[Finding]:
        if (alphas := files_of(self.request.adapters)) is None or not has_taps("CPU"):
            return self._missed("It was given in memory, or is no safetensors file, or this OpenVINO is before 2026.2.")
        adapters = {path: read_adapter(Path(path)) for path in alphas}
        if any(one.replaces_weights for one in adapters.values()):
            return self._missed("It also replaces the embeddings or the head, which ovdebug cannot follow.")
        findings = [finding for path, one in adapters.items() for finding in self._of_the_file(path, one)]
        self.tokens = self.tokens[:_STEPS] or [0]
        scale = [*self._of_the_scale(alphas, adapters)]
        if any(isinstance(one.facts, Misapplied) for one in scale):
            off = dict.fromkeys(alphas, 0.0)
            if self._gap(self._in_genai(off), off, False).worst > AGREEMENT:
                return findings + self._missed("GenAI's logits are off with an alpha of 0 too.")
        findings += scale
        against = "the same model with the adapter's products added by ovdebug, on the CPU in f32"
        self.coverage.append(Coverage.of(ADAPTER, Compared.WHOLE, against=against))
        return findings

    def _missed(self, why: str) -> list[Finding]:
        self.coverage.append(Coverage.of(ADAPTER, Missed.ADAPTER, why=why))
        return []

    def _of_the_file(self, path: str, adapter: Adapter) -> Iterator[Finding]:
        fits, name = fitting(self.baseline.graph, adapter.products), Path(path).name
        if (unused := [*(one for one in adapter.products if one not in fits), *adapter.others]) or not fits:
            example = next(
                x.module for x in self.baseline.graph.nodes if x.type == "MatMul" and x.module != "model.rotary_emb"
            )
            yield _of_the_script(UnusedTensors(name, len(fits), unused, example or ""), Rank.GENERATION)
        elif base := adapter.base_model:
            yield from self._of_the_base(name, base)

    def _of_the_base(self, name: str, base: str) -> Iterator[Finding]:
        """Only a base model that is on this machine is read. One on the hub is judged by its name."""
        export = self.baseline.export
        if is_remote(base):
            return
        if not is_hub_id(base):
            if is_original(base) and any(Path(base).glob("*.safetensors")):
                verdicts = weight_verdicts(self.baseline.lab, self.baseline.pipeline.model, str(Path(base).absolute()))
                if difference := other_checkpoint(verdicts):
                    yield _of_the_script(OtherBase(name, base, export.name, difference), Rank.GENERATION)
            return
        known = [export.hub_id, export.config.get("_name_or_path"), None if self.merged else self.reference.location]
        names = [one for one in known if isinstance(one, str) and one and is_hub_id(one)]
        if names and _stem(base) not in map(_stem, names):
            yield _of_the_script(OtherBase(name, base, names[0], None), Rank.RISK)
        elif not names:
            self.notes.append(f"{name} was made for {base}. Nothing here says whether {export.name} is that model.")

    def _of_the_scale(self, alphas: dict[str, float], adapters: dict[str, Adapter]) -> Iterator[Finding]:
        ours = self._in_genai(alphas)
        scales = {path: {one.scale or 1.0 for one in adapter.products.values()} for path, adapter in adapters.items()}
        is_peft = any(one != {1.0} for one in scales.values()) and self._gap(ours, alphas, True).worst <= AGREEMENT
        if not is_peft and (plain := self._gap(ours, alphas, False)).worst > AGREEMENT:
            yield Finding("pipeline", Misapplied(plain), setting="adapters", origin="genai", rank=Rank.CALLS)
            return
        for path, alpha in alphas.items():
            wanted, merged = sorted(scales[path]), None
            if self.merged and path in self.merged.scales and len(wanted) == 1:
                (scale, error), merged = self.merged.scales[path], self.merged.reference.name
                own = wanted[0] if is_peft else 1.0
                if abs(scale - alpha * own) <= SIGMAS * error + SAME_SCALE * abs(scale):
                    continue
                wanted = [round(scale / own, 3)]
            elif (
                is_peft or not wanted or all(math.isclose(one, alpha, rel_tol=1e-3) for one in wanted) or wanted == [1]
            ):
                continue
            elif alpha != 1:
                self.notes.append(
                    f"You give {Path(path).name} alpha={alpha:g}, and GenAI takes that as its whole scale. "
                    f"PEFT would use {wanted[0]:g}, from its lora_alpha and rank."
                )
                continue
            yield self._other_scale(path, alphas, wanted, merged, is_peft)

    def _other_scale(
        self, path: str, alphas: dict[str, float], wanted: list[float], merged: str | None, is_peft: bool
    ) -> Finding:
        """A scale for each module is more than one alpha can give."""
        right = alphas | {path: wanted[0]}
        theirs = self._by_ovdebug(right, is_peft) if len(wanted) == 1 else self._by_ovdebug(alphas, True)
        before, proof, after = Gap.of_logits(self._in_genai(alphas), theirs), None, None
        if len(wanted) == 1:
            after, again = (Gap.of_logits(self._in_genai(*one), theirs) for one in ((right,), (alphas, 1)))
            proof = test(
                lambda gap: gap.worst, before, (f"passing alpha={wanted[0]:g}", after), (AGAIN, again), AGREEMENT
            )
        return Finding(
            "pipeline",
            OtherScale(Path(path).name, alphas[path], wanted, before, after, merged),
            proof=proof,
            setting="adapters",
            origin="genai" if alphas[path] == 1 else "application",
            fix={"adapters": right} if after else None,
            rank=Rank.GENERATION,
        )

    def _in_genai(self, alphas: dict[str, float], attempt: int = 0) -> list[np.ndarray]:
        return in_genai(self.baseline, self.request, self.tokens, alphas, attempt)

    def _by_ovdebug(self, alphas: dict[str, float], as_peft: bool) -> list[np.ndarray]:
        arguments = self.baseline.pipeline.model, self.baseline.ids(self.request), self.tokens, alphas, as_peft
        return self.baseline.lab.compute("Adding the adapter without GenAI", _read_adapted, *arguments)

    def _gap(self, ours: Sequence[np.ndarray], alphas: dict[str, float], as_peft: bool) -> Gap:
        return Gap.of_logits(ours, self._by_ovdebug(alphas, as_peft))


def _of_the_script(facts: UnusedTensors | OtherBase, rank: Rank) -> Finding:
    return Finding("generation-config", facts, setting="adapters", origin="application", rank=rank)


def _stem(name: str) -> str:
    return _SUFFIXES.sub("", name.rpartition("/")[2].lower())


def _read_adapted(
    bench: Bench, model: str, ids: list[int], tokens: list[int], alphas: dict[str, float], as_peft: bool
) -> list[np.ndarray]:
    def keep(event: Event) -> None:
        rows.append(event.array[0, -1])

    bench.release()
    graph, scaled, rows = Graph.read((export := bench.export(model)).xml), [], list[np.ndarray]()
    for path, alpha in alphas.items():
        products = read_adapter(Path(path)).products
        for name, weight in fitting(graph, products).items():
            scaled.append((weight, products[name], alpha * ((as_peft and products[name].scale) or 1.0)))
    at_once = len(tokens) if can_read_at_once(export) else 1
    OnePass.of(export, at_once, add_products(graph, scaled)).read(ids, tokens, keep)
    return rows
