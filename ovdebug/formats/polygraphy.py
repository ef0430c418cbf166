"""Polygraphy's JSON: the results of `--save-outputs`, and the feed dicts of `--save-inputs`."""

import base64
import io
from functools import partial
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.formats import npy
from ovdebug.formats.stored import Member, Stored, Wanted


def members(document: Any) -> list[Member]:
    """List the outputs by name, as `runner/name` where there are several runners. An iteration is a step."""
    if isinstance(document, list):
        runners = [("", document)]
    else:
        runners = [(runner, [one["outputs"] for one in iterations]) for runner, iterations in document["lst"]]
    return [
        Member(
            f"{runner}/{name}" if len(runners) > 1 else name,
            partial(_read, value.get("values", value)),
            step if len(iterations) > 1 else None,
        )
        for runner, iterations in runners
        for step, arrays in enumerate(iterations)
        for name, value in arrays.items()
    ]


def _read(encoded: Any, wanted: Wanted) -> Stored:
    try:
        is_torch = "tensor" in encoded
        text = encoded["tensor" if is_torch else "array"]
        # Early versions wrote the bytes as Latin-1.
        data = text.encode("latin-1") if text.startswith("\x93") else base64.b64decode(text, validate=True)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise OvdebugError("an array in it is damaged. Save the results again.") from error
    if not is_torch:
        return npy.decode(np.frombuffer(data, np.uint8), wanted)
    from ovdebug.formats import pytorch

    tensors = pytorch.members(io.BytesIO(data))
    if len(tensors) != 1:
        raise OvdebugError("a torch tensor in it is damaged. Save the results again.")
    return tensors[0].open(wanted)
