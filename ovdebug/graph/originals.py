"""The values that an IR's weights were made from: those of its original, or of another export."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.graph.ir import Graph, block, role
from ovdebug.graph.strays import find_original
from ovdebug.graph.weights import Weight, find_vectors, find_weights
from ovdebug.models.checkpoint import Checkpoint
from ovdebug.models.exports import Export
from ovdebug.models.references import OriginalModel
from ovdebug.traces.trace import Trace

# These families' norms multiply by one more than their weight.
_SHIFTED_NORMS = ("gemma", "nemotron", "qwen3_next", "qwen3_5")


@dataclass(frozen=True, eq=False)
class Original:
    """`values` have the shape of the weight in the IR. `slack` is how far the reference has itself rounded them.

    `module` is the one that holds it in the original, where the IR names another, and `expert` its place in a stack.
    """

    values: np.ndarray
    slack: np.ndarray | float = 0.0
    module: str | None = None
    expert: int | None = None


def is_turned(weight: Weight) -> bool:
    """Whether the IR has a matrix transposed. A Linear holds [outputs, inputs], and GPT-2's Conv1D the reverse."""
    is_conv1d = weight.reader.type == "MatMul" and any(op in weight.reader.name for op in ("::addmm", "::conv1d"))
    return is_conv1d != weight.is_transposed


class Originals:
    def __init__(self, reference: Trace | Export | OriginalModel | Checkpoint) -> None:
        reference = Checkpoint(reference.name) if isinstance(reference, OriginalModel) else reference
        self._checkpoint = reference if isinstance(reference, Checkpoint) else None
        self._weights: dict[str, Weight] = {}
        # The checkpoint's tensors that were paired by their values.
        self._found: set[str] = set()
        if isinstance(reference, Export):
            graph = Graph.read(reference.xml)
            self._weights = find_weights(graph) | find_vectors(graph)
        elif not isinstance(reference, Checkpoint):
            raise OvdebugError(
                f"{reference.folder} is not a model, so it has no weights. Give an export or its original model."
            )

    @property
    def has_batch_norms(self) -> bool:
        return self._checkpoint is not None and self._checkpoint.has_batch_norms

    @property
    def adds_one_to_norms(self) -> bool:
        return self._checkpoint is not None and any(name in self._checkpoint.family for name in _SHIFTED_NORMS)

    def lacking(self, weights: Sequence[Weight]) -> dict[str, bool]:
        """Return the weights that only the reference has in the IR's kinds of block, and whether each is a matrix."""
        if self._checkpoint is None:
            paired = {weight.name for weight in weights} & self._weights.keys()
            others = {name: not one.is_vector for name, one in self._weights.items() if name not in paired}
        else:
            keys = (self._checkpoint.key(one.name if one.is_vector else f"{one.name}.weight") for one in weights)
            paired = {*filter(None, keys)}
            others = self._checkpoint.parameters_besides(paired | self._found)
        kinds = {role(block(name)) for name in paired} - {""}
        return {name: is_matrix for name, is_matrix in others.items() if role(block(name)) in kinds}

    def of(self, weight: Weight) -> Original | None:
        """Return the partner of a weight, in whatever shape it has, with its axes in the weight's order."""
        if self._checkpoint is None:
            if (other := self._weights.get(weight.name)) is None:
                return None
            stored = other.rounded()
            values, turned = other.dequantise(), other.is_transposed != weight.is_transposed
            if stored.codes.element.bits >= 32:
                return Original(values.T if turned else values)
            with np.errstate(all="ignore"):
                low, high = (side.reshape(values.shape) for side in stored.cells())
                slack = np.maximum(high - values, values - low)
            return Original(values.T, slack.T) if turned else Original(values, slack)
        module, _, part = weight.name.rpartition(".") if weight.is_vector else (weight.name, "", "weight")
        if self._checkpoint.get(f"{module}.running_var"):
            return None
        view = self._checkpoint.get(f"{module}.{part}")
        if not weight.is_vector and (view is None or (view.size != weight.type.size and len(view.shape) == 3)):
            return self._stray(weight, self._checkpoint)
        if view is None:
            return None
        if view.element.kind != "float" or view.element.bits < 16:
            return None  # It is quantised, with scales of its own.
        if weight.is_vector:
            return Original(view.array().reshape(weight.type.shape)) if view.size == weight.type.size else None
        values = view.array().T if is_turned(weight) else view.array()
        grouped = weight.reader.type == "GroupConvolution" and values.size == weight.type.size
        return Original(values.reshape(weight.type.shape) if grouped else values)

    def _stray(self, weight: Weight, checkpoint: Checkpoint) -> Original | None:
        where = block(weight.name)
        if not where or (original := find_original(weight, checkpoint, checkpoint.unquantised_in(where))) is None:
            return None
        self._found.update(original.keys)
        # A file may name experts as an older transformers did, so only a convolution takes its module from there.
        inner = original.keys[0].partition(f".{where.rpartition('.')[2]}.")[2].rpartition(".")[0]
        module = f"{where}.{inner}" if "Convolution" in weight.reader.type else None
        return Original(original.values(weight.type.shape), module=module, expert=original.expert)
