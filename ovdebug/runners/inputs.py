"""A model's inputs from files, fitted to a static length on request."""

import warnings
from collections.abc import Mapping
from typing import Literal

import numpy as np

from ovdebug.errors import OvdebugError, OvdebugWarning
from ovdebug.formats import registry
from ovdebug.formats.stored import Wanted
from ovdebug.graph.ir import Graph
from ovdebug.runners.plain import Dims, accepts, input_name, input_types, type_text
from ovdebug.tensors.elements import ElementType
from ovdebug.tensors.fitting import Fitted, fit


def read_inputs(
    graph: Graph, files: Mapping[str, str], side: Literal["left", "right"] | None = None, pad: float = 0
) -> dict[str, np.ndarray]:
    """Read each input's file. With `side`, sequences are fitted, and a mask and positions are made where not given."""
    types, inputs = input_types(graph), {}
    fitted: Fitted | None = None
    for given, path in files.items():
        name = input_name(graph, given)
        element, dims = types[name]
        if side and dims and len(dims) == 2 and dims[0] in (1, None) and dims[1]:
            values = registry.read(path, Wanted(name, element)).view.array()
            is_helper = name in ("attention_mask", "position_ids", "token_type_ids")
            result = fit(values, dims[1], pad=0 if is_helper else pad, side=side)
            if result.dropped:
                note = f"{path}: the first {result.dropped} of {values.size} values were dropped to fit {name}."
                warnings.warn(note, OvdebugWarning, stacklevel=2)
            inputs[name], fitted = result.values, fitted if is_helper and fitted else result
        else:
            inputs[name] = _shaped(path, name, element, dims)
    made = {"attention_mask": fitted.mask, "position_ids": fitted.positions} if fitted else {}
    return {name: values for name, values in made.items() if name in types} | inputs


def _shaped(path: str, name: str, element: ElementType, dims: Dims) -> np.ndarray:
    static = None if dims is None or None in dims else tuple(size or 0 for size in dims)
    stored = registry.read(path, Wanted(name, element, static))
    values = stored.view.array()
    if dims is None or accepts(dims, values.shape) or (stored.has_shape and values.ndim > 1):
        return values
    # A flat file fills the last open axis, and the other open axes are 1.
    shape = [size or 1 for size in dims]
    if open_axes := [axis for axis, size in enumerate(dims) if size is None]:
        shape[open_axes[-1]] = -1
    try:
        return values.reshape(shape)
    except ValueError:
        raise OvdebugError(
            f"{path} holds {values.size} values, which do not fill {name}, {type_text(element, dims)}. "
            "Pad or truncate a sequence with --fit left or --fit right."
        ) from None
