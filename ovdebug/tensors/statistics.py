"""Range, mean, spread and counts of special values, in one pass."""

import math
from dataclasses import dataclass

import numpy as np

from ovdebug.tensors.counting import count_values, is_worth_counting
from ovdebug.tensors.view import CHUNK, View


@dataclass(frozen=True, slots=True)
class Statistics:
    """A summary of a numeric tensor. Range, mean and spread cover its finite values; without any they are None."""

    size: int
    nan: int
    inf: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None

    @property
    def all_zeros(self) -> bool:
        return self.min == self.max == 0 and not self.nan and not self.inf

    @property
    def alarms(self) -> list[str]:
        """What a reader must not miss."""
        counts = [f"{count} {label}" for count, label in ((self.nan, "NaN"), (self.inf, "Inf")) if count]
        return ["all zeros"] if self.all_zeros else counts

    def __str__(self) -> str:
        if not self.size:
            return "empty"
        parts = []
        if self.min is not None:
            low, high = (str(x) if isinstance(x, int) else f"{x:.4g}" for x in (self.min, self.max))
            parts.append(f"min={low} max={high} mean={self.mean:.4g} std={self.std:.4g}")
        if self.alarms:
            parts.append(f"!! {', '.join(self.alarms)}")
        return " ".join(parts)


def measure(view: View) -> Statistics:
    """Summarise a numeric tensor."""
    return _measure_by_counting(view) if is_worth_counting(view) else _measure_in_pieces(view)


def _measure_by_counting(view: View) -> Statistics:
    values, counts = count_values(view)
    nan, inf = int(counts[np.isnan(values)].sum()), int(counts[np.isinf(values)].sum())
    finite = np.isfinite(values)
    values, counts = values[finite], counts[finite]
    if not values.size:
        return Statistics(view.size, nan, inf, None, None, None, None)
    number = float if view.element.kind == "float" else int
    count = int(counts.sum())
    mean = math.fsum((values * counts).tolist()) / count
    std = math.sqrt(float((np.square(values - mean) * counts).sum()) / count)
    return Statistics(view.size, nan, inf, number(values.min()), number(values.max()), mean, std)


def _measure_in_pieces(view: View) -> Statistics:
    nan = inf = count = 0
    low, high, mean, spread = math.inf, -math.inf, 0.0, 0.0
    is_float = view.element.kind == "float"
    # One buffer serves every piece. The system would take new ones back each time, and clear their pages again.
    buffer = np.empty(min(view.size, CHUNK))
    with np.errstate(all="ignore"):
        for start in range(0, view.size, CHUNK):
            values = view.wide(start, start + CHUNK)
            if values.dtype == np.float16:  # NumPy finds its extremes slowly.
                values = values.astype(np.float32)
            least, most = values.min(), values.max()
            if is_float and not (np.isfinite(least) and np.isfinite(most)):
                nan += int(np.isnan(values).sum())
                inf += int(np.isinf(values).sum())
                values = values[np.isfinite(values)]
                if not values.size:
                    continue
                least, most = values.min(), values.max()
            least, most = (float(x) if is_float else int(x) for x in (least, most))
            low, high = min(low, least), max(high, most)
            # Pieces are merged by their means and root sums of squares, which neither cancel nor overflow.
            scale = float(max(abs(least), abs(most))) or 1.0
            scaled = np.divide(values, scale, out=buffer[: values.size], dtype=np.float64)
            centre = float(scaled.mean())
            scaled -= centre
            share = values.size / (count + values.size)
            shift = centre * scale - mean
            spread = math.hypot(spread, math.sqrt(dot(scaled, scaled)) * scale, shift * math.sqrt(count * share))
            mean += shift * share
            count += values.size
    if not count:
        return Statistics(view.size, nan, inf, None, None, None, None)
    return Statistics(view.size, nan, inf, low, high, mean, spread / math.sqrt(count))


def dot(a: np.ndarray, b: np.ndarray) -> float:
    """Return the dot product of two f64 pieces. BLAS would wake its threads for each, at a loss."""
    return float(np.einsum("i,i->", a, b))
