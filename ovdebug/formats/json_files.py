"""JSON files: which tool wrote one, and so which reader takes it."""

import json
from pathlib import Path

from ovdebug.errors import OvdebugError
from ovdebug.formats import debug_tree, polygraphy
from ovdebug.formats.buffers import require_parsable
from ovdebug.formats.stored import Member

_FOREIGN = "it is neither Polygraphy's results nor the tree of the transformers debugger"


def members(path: Path) -> list[Member]:
    require_parsable(path.stat().st_size, "JSON")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise OvdebugError(f"its JSON is cut short or damaged ({error}). Copy or write it again.") from error
    try:
        if "module_path" in document:
            return debug_tree.members(path, document)
        return polygraphy.members(document)
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise OvdebugError(f"{_FOREIGN}. Save the tensor as .npy.") from error
