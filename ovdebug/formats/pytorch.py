"""What `torch.save` writes: a tensor, or dicts and lists of them. Only `weights_only` loading is ever used."""

import io
import pickle
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ovdebug.errors import OvdebugError, ignoring, native_reason, require_hf
from ovdebug.formats.stored import Member, Stored, Wanted
from ovdebug.tensors.convert import as_view


def members(source: Path | io.BytesIO) -> list[Member]:
    """List the tensors under dotted names, such as `past.0.key`. A bare tensor is named `data`."""
    require_hf("a file of torch.save", "torch")
    import torch

    try:
        with ignoring():
            can_map = isinstance(source, Path) and zipfile.is_zipfile(source)
            content = torch.load(source, map_location="cpu", weights_only=True, mmap=can_map)
    except pickle.UnpicklingError as error:
        raise OvdebugError(
            "it is damaged, or holds pickled objects other than tensors, which ovdebug never loads because they can "
            "run code. Save a tensor, or a dict of tensors."
        ) from error
    except Exception as error:  # What torch raises on a damaged file is not limited to any set.
        cause = native_reason(error).partition(". ")[0]
        raise OvdebugError(f"it is cut short or is no file of torch.save ({cause}). Copy or save it again.") from error
    found, seen = [], set()
    pending: list[tuple[str, Any]] = [("", content)]
    while pending:
        name, value = pending.pop()
        if isinstance(value, torch.Tensor):
            found.append(Member(name or "data", partial(_read, value)))
        elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
            seen.add(id(value))  # A pickled list can hold itself.
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            pending += reversed([(f"{name}.{key}" if name else str(key), item) for key, item in items])
    return found


def _read(tensor: Any, wanted: Wanted) -> Stored:
    try:
        return Stored(as_view(tensor))
    except (TypeError, RuntimeError) as error:
        raise OvdebugError(f"its tensor has no plain values ({native_reason(error)}). Save a dense one.") from error
