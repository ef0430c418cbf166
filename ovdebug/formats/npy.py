"""NumPy's .npy files."""

from pathlib import Path

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.formats.stored import Stored, Wanted
from ovdebug.tensors.view import View


def read(path: Path, wanted: Wanted) -> Stored:
    """Map a .npy file of any version, byte order or axis order."""
    try:
        return Stored(View.of_array(np.asarray(np.lib.format.open_memmap(path, mode="r"))))
    except (ValueError, EOFError) as error:
        raise OvdebugError(f"it is not a readable .npy file ({error}). Save it again with numpy.save.") from error


def write(path: Path, view: View) -> None:
    """Write version 1, C order, little-endian, as GenAI's C++ `from_npy` needs. bf16 and the like are widened."""
    array = view.array()
    dtype = array.dtype if view.element.kind == "string" else view.element.wide
    with path.open("wb") as file:
        np.lib.format.write_array(file, array.astype(dtype.newbyteorder("<"), order="C", copy=False), version=(1, 0))
