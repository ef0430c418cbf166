"""Whether every mismatch lies in one row, head or channel."""

import numpy as np

from ovdebug.checks.tally import Tally, tally
from ovdebug.checks.tolerance import Tolerance
from ovdebug.tensors.view import View

_HEAD_WIDTHS = (16, 32, 48, 64, 80, 96, 128, 256)
# A region of packed values can only be cut from the decoded tensor.
_MAX_DECODED = 1 << 22
# Counting a larger region again would be felt in the time of the comparison.
_MAX_REGION = 1 << 23


def axis_name(view: View, axis: int) -> str:
    """Return what an axis of this rank holds in a language model."""
    ids = view.element.kind != "float"
    names = {
        1: ["token" if ids else "position"],
        2: ["row", "token" if ids else "channel"],
        3: ["batch entry", "token", "channel"],
        4: ["batch entry", "head", "token", "channel"],
    }
    return names[len(view.shape)][axis] if len(view.shape) in names else "index"


def confined(actual: View, expected: View, tolerance: Tolerance, found: Tally, wrong: np.ndarray) -> str | None:
    """Name the region that holds all mismatches. `wrong` has the flat indices of some; all are then counted."""
    shape = actual.shape
    if sum(size > 1 for size in shape) < 2 or not wrong.size:
        return None
    if (actual.is_packed or expected.is_packed) and actual.size > _MAX_DECODED:
        return None

    def holds_all(region: dict[int, slice]) -> bool:
        cut = tuple(region.get(axis, slice(None)) for axis in range(len(shape)))
        parts = [View.of_array((view.array() if view.is_packed else view.storage)[cut]) for view in (actual, expected)]
        # A few scattered values share a row by chance.
        is_dense = max(parts[0].size / 4, min(parts[0].size, 3)) <= found.mismatches <= parts[0].size
        if not is_dense or parts[0].size > _MAX_REGION:
            return False
        return tally(parts[0], parts[1], tolerance).mismatches == found.mismatches

    index = np.unravel_index(wrong, shape)
    shared = {axis: int(at[0]) for axis, at in enumerate(index) if shape[axis] > 1 and not np.ptp(at)}
    # The first mismatches lie side by side, so they may share more axes than all do.
    for axes in [list(shared), *([axis] for axis in reversed(shared) if len(shared) > 1)]:
        if axes and holds_all({axis: slice(shared[axis], shared[axis] + 1) for axis in axes}):
            where = ", ".join(f"{axis_name(expected, axis)} {shared[axis]}" for axis in axes)
            cut = ", ".join(str(shared[axis]) if axis in axes else ":" for axis in range(len(shape)))
            noun = "the row of " if len(shape) > 2 and axes[-1] == len(shape) - 2 else ""
            return f"the error is confined to {noun}{where}: [{cut}]"
    for width in _HEAD_WIDTHS if len(shape) in (2, 3) else ():
        head, last = (int(at) // width for at in (index[-1].min(), index[-1].max()))
        start, stop = head * width, (head + 1) * width
        if head == last and shape[-1] % width == 0 and shape[-1] > width:
            region = {axis: slice(at, at + 1) for axis, at in shared.items()} | {len(shape) - 1: slice(start, stop)}
            if holds_all(region):
                return (
                    f"the error is confined to channels {start} to {stop - 1}: head {head}, if heads are {width} wide"
                )
    return None
