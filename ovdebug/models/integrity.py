"""Whether a model's files are all there. OpenVINO says only that the weights are incorrect, and not of which file."""

import re
from pathlib import Path

from ovdebug.errors import OvdebugError
from ovdebug.formats.detection import refuse_pointer

# Where a constant lies in the .bin. Parsing the XML of a large model would take far longer than searching it.
_CONSTANT = re.compile(rb'" offset="([0-9]{1,18})" size="([1-9][0-9]{0,17})"')
_POINTER_START = 64


def require_whole_ir(xml: Path) -> None:
    """Refuse an IR of which either file is a Git LFS pointer, or whose .bin lacks bytes that the .xml uses."""
    constants = _CONSTANT.findall(_read_data(xml))
    if not (needed := max((int(offset) + int(size) for offset, size in constants), default=0)):
        return
    weights = xml.with_suffix(".bin")
    if not weights.exists():
        raise OvdebugError(f"Cannot read {xml}: {weights.name} is missing. Copy or export the model again.")
    # A pointer can be longer than a small model's weights, and OpenVINO would then compute with its text.
    require_data(weights)
    if (size := weights.stat().st_size) < needed:
        raise OvdebugError(
            f"Cannot read {weights}: it is cut short or belongs to another model. It has {size:,} bytes, and "
            f"{xml.name} needs {needed:,}. Copy, download or export the model again."
        )


def require_data(path: Path) -> None:
    """Refuse a file that cannot be opened, or that is a Git LFS pointer."""
    _read_data(path, _POINTER_START)


def _read_data(path: Path, count: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            refuse_pointer(content := file.read(count))
    except OSError as error:
        raise OvdebugError(f"Cannot read {path}: {error.strerror}. Copy or export the model again.") from error
    except OvdebugError as error:
        raise OvdebugError(f"Cannot read {path}: {error}") from error
    return content
