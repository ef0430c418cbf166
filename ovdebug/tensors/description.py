"""What a tensor is, apart from its values: shape, types and quantisation."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ovdebug.tensors.convert import as_view
from ovdebug.tensors.elements import element_type
from ovdebug.tensors.view import describe


@dataclass(frozen=True, slots=True, eq=False)
class Quantisation:
    """A value is `(stored - zero_point) * scale`.

    Per axis, each index of `axis` has a scale. Grouped, each run of `group_size` values along `axis` has one.
    """

    scheme: Literal["per tensor", "per axis", "grouped"]
    scales: np.ndarray
    zero_points: np.ndarray | None = None
    axis: int | None = None
    group_size: int | None = None

    @property
    def symmetric(self) -> bool:
        return self.zero_points is None

    def __str__(self) -> str:
        layout = {
            "per tensor": "per tensor",
            "per axis": f"per axis {self.axis}",
            "grouped": f"group {self.group_size}",
        }
        return f"{'symmetric' if self.symmetric else 'asymmetric'}, {layout[self.scheme]}"


@dataclass(frozen=True, slots=True, eq=False)
class TensorType:
    """`storage` is the element type in memory, `expressed` the type of the values that it stands for."""

    shape: tuple[int, ...]
    storage: str
    expressed: str
    quantisation: Quantisation | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of the stored values, without scales and zero points."""
        return element_type(self.storage).nbytes(self.size)

    def difference(self, other: "TensorType", *, values: bool = True) -> str | None:
        """Say which part differs, or None. With `values=False`, scales and zero points are set aside."""
        ours, theirs = self.quantisation, other.quantisation
        parts: list[tuple[str, Any, Any]] = [
            ("shape", list(self.shape), list(other.shape)),
            ("storage type", self.storage, other.storage),
            ("expressed type", self.expressed, other.expressed),
            ("quantisation", str(ours or "none"), str(theirs or "none")),
            ("quantised axis", ours and ours.axis, theirs and theirs.axis),
        ]
        for part, a, b in parts:
            if a != b:
                return f"the {part} differs: {a} against {b}"
        if values and ours and theirs:
            for part, a, b in (
                ("scales", ours.scales, theirs.scales),
                ("zero points", ours.zero_points, theirs.zero_points),
            ):
                if a is not None and b is not None and not np.array_equal(a, b, equal_nan=True):
                    return f"the {part} differ"
        return None

    def __eq__(self, other: object) -> bool:
        return self.difference(other) is None if isinstance(other, TensorType) else NotImplemented

    def __hash__(self) -> int:
        return hash((self.shape, self.storage, self.expressed))

    def __str__(self) -> str:
        stored = describe(self.storage, self.shape)
        return f"{stored}, {self.quantisation}" if self.quantisation else stored


def tensor_type(x: Any) -> TensorType:
    """Describe a tensor, or a weight of `ovdebug.weights`."""
    if isinstance(getattr(x, "type", None), TensorType):
        return x.type
    view = as_view(x)
    return TensorType(view.shape, view.element.name, view.element.name)
