"""Which weights get 8 bits: by our ranking, and by NNCF's."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.graph.weights import Weight
from ovdebug.recipe.results import WeightCost
from ovdebug.runners.pytorch.costs import CostedReply, kl_shares, linear_shapes
from ovdebug.runners.pytorch.language import Transformers

_MODES = {"u4": "int4_asym", "i4": "int4_sym", "nf4": "nf4"}
# Each probe halves what NNCF may leave unspent, which starts at its largest weight.
_PROBES = 2
# Bytes are not quite in proportion to values, so NNCF may overshoot by a little more than its largest weight.
_OVERSHOOT = 1.1
# Rounding and AWQ's scaling keep a weight's sign. Unrelated weights differ in half of their signs.
_MOST_FLIPPED = 0.25


def four_bit(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    return {name: weight for name, weight in weights.items() if weight.type.storage in _MODES}


def compression_options(weights: Mapping[str, Weight], model: str) -> dict[str, Any]:
    """Return the arguments with which NNCF gives every weight the 4-bit format that this model has."""
    if not (small := four_bit(weights).values()):
        found = ", ".join(sorted({weight.type.storage for weight in weights.values()})) or "none"
        raise OvdebugError(
            f"{model} has no int4 or nf4 weights (it has {found}), and a recipe chooses which of those get 8 bits. "
            "Give a 4-bit export."
        )
    formats = Counter((w.type.storage, getattr(w.type.quantisation, "group_size", None) or -1) for w in small)
    storage, group_size = formats.most_common(1)[0][0]
    options = {"mode": _MODES[storage], "group_size": group_size}
    return options | ({"all_layers": True} if any(weight.reader.type == "Gather" for weight in small) else {})


def require_original(reference: Transformers, weights: Mapping[str, Weight], model: str) -> None:
    """Refuse a reference that the model was not made from: its recipe would build another model."""
    shapes, small = linear_shapes(reference), four_bit(weights)
    names = [name for name in small if name in shapes]
    if not names or any(_shape(small[name]) != shapes[name] for name in names):
        cause = "their layers differ in name or shape"
    else:
        ours, theirs = _matrix(small[names[0]]), reference.matrix(names[0])
        if np.count_nonzero(ours * theirs < 0) < _MOST_FLIPPED * ours.size:
            return
        cause = f"their weights in {names[0]} are unrelated"
    raise OvdebugError(
        f"{model} was not made from {reference.name}: {cause}. Give its original model as the reference."
    )


def rank(reference: Transformers, weights: Mapping[str, Weight], replies: Sequence[CostedReply]) -> list[WeightCost]:
    """Return the 4-bit matrices of linear modules, the most KL per added byte first."""
    shapes, readers = linear_shapes(reference), Counter(weight.stored for weight in weights.values())
    # A head that is tied to the embedding cannot change alone.
    own = {n: w for n, w in four_bit(weights).items() if shapes.get(n) == _shape(w) and readers[w.stored] == 1}
    shares = kl_shares(reference, {name: partial(_matrix, weight) for name, weight in own.items()}, replies)
    if not all(map(math.isfinite, shares.values())):
        raise OvdebugError(f"{reference.name} gives NaN or Inf on these prompts. `ovdebug diagnose` finds where.")
    costs = [WeightCost(name, shares[name], extra_bytes(weight)) for name, weight in own.items()]
    return sorted(costs, key=lambda cost: -cost.kl / max(cost.extra_bytes, 1))


def extra_bytes(weight: Weight) -> int:
    """Return what 8 bits add: a byte for each value, and an f16 scale and a zero point for each output."""
    shape = _shape(weight)
    return math.prod(shape) + 3 * math.prod(shape[:-1]) - weight.nbytes


def spend(costs: Sequence[WeightCost], room: int) -> list[WeightCost]:
    """Mark as kept, in order, each weight that gains something and still fits."""
    marked = []
    for cost in costs:
        kept = cost.kl > 0 and cost.extra_bytes <= room
        if kept:
            room -= cost.extra_bytes
        marked.append(replace(cost, kept=kept))
    return marked


def nncf_ratio(extras: Sequence[int], room: int, fits: Callable[[float], bool]) -> float:
    """Return the lowest `ratio` found to fit. NNCF takes a share of the weights, and overshoots it by up to one."""
    if room < min(extras):
        return 1.0
    if room >= sum(extras):
        return 0.0
    low = 1 - room / sum(extras)
    high = min(low + _OVERSHOOT * max(extras) / sum(extras), 1.0)
    for _ in range(_PROBES):
        middle = round((low + high) / 2, 5)
        low, high = (low, middle) if fits(middle) else (middle, high)
    return round(high, 5)


def _shape(weight: Weight) -> tuple[int, ...]:
    return weight.type.shape[::-1] if weight.is_transposed else weight.type.shape


def _matrix(weight: Weight) -> np.ndarray:
    return weight.dequantise().T if weight.is_transposed else weight.dequantise()
