"""Taking from a few ops all that tells of the model and the prompt that they came from.

With `--private`, weights and inputs are random, ops are named by their types, and the report has no layer, path or
prompt. Shapes, single numbers such as an epsilon, positions and masks stay, and each float tensor keeps its range, mean
and spread. If the fault does not survive that, or lies in a `Loop` or an `If`, only the report is written.
"""

from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovdebug.graph.states import is_cache

# These ops hold models of their own, which `disguise` does not enter.
NESTING = ("If", "Loop", "TensorIterator")
# These inputs say where tokens are, not which.
_PLACES = ("position_ids", "attention_mask", "beam_idx")
# A list of whole numbers that is no longer than this is a shape, or some axes.
_MOST_AXES = 8


def disguise(model: Any, random: np.random.Generator) -> None:
    """Give a model random weights, and each op the name of its type. Single numbers, shapes and axes stay."""
    for number, variable in enumerate(model.get_variables()):
        if not is_cache((info := variable.get_info()).variable_id):
            info.variable_id = f"state_{number}"
            variable.update(info)
    for op in model.get_ordered_ops():
        if op.get_type_name() == "Constant" and _is_weight(op):
            constant = _random_constant(op, random)
            for key in {*op.get_rt_info()} & {"precise_0", "keep_const_precision_0"}:
                constant.get_rt_info()[key] = op.get_rt_info()[key]
            for reader in op.output(0).get_target_inputs():
                reader.replace_source_output(constant.output(0))
    for number, op in enumerate(model.get_ordered_ops()):
        op.set_friendly_name(f"{op.get_type_name()}_{number}")
        for key in [key for key in op.get_rt_info() if key.startswith("fused_names")]:
            del op.get_rt_info()[key]
        for output in op.outputs():
            output.get_tensor().set_names({*output.get_names()} & {*_PLACES})


def disguised_input(name: str, values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return values if name in _PLACES or values.dtype.kind == "b" else _like(values, random)


def _is_weight(constant: Any) -> bool:
    element, size = constant.get_element_type(), int(np.prod(constant.get_output_shape(0)))
    return size > (1 if element.is_real() or element.bitwidth <= 8 else _MOST_AXES) and element != ov.Type.boolean


def _random_constant(constant: Any, random: np.random.Generator) -> Any:
    element, shape = constant.get_element_type(), constant.get_output_shape(0)
    if element.bitwidth <= 8 and (element.is_integral_number() or element == ov.Type.nf4):
        tensor = ov.Tensor(element, shape)
        tensor.data.view(np.uint8).reshape(-1)[:] = random.integers(0, 256, tensor.byte_size, np.uint8)
        return ops.constant(tensor)
    values = constant.get_data(dtype=np.float32 if element.is_real() else np.int64, copy=True)
    return ops.constant(_like(values.reshape(shape), random), element)


def _like(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return random values of the same range and, if they are floats, of the same mean and spread."""
    known = values[np.isfinite(values)].astype(np.float64)
    if not known.size:
        return values
    if values.dtype.kind != "f":
        # The largest of a few ids is an id, so only its number of bits is kept.
        top = 1 << max(int(known.max()).bit_length() - 1, 0)
        return random.integers(min(int(known.min()), 0), top, values.shape, endpoint=True).astype(values.dtype)
    drawn = np.clip(random.normal(known.mean(), known.std(), values.shape), known.min(), known.max())
    return np.where(np.isfinite(values), drawn, values).astype(values.dtype)
