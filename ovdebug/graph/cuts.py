"""Reading and replacing values with built-in ops alone, which every device can run.

A cut gives a value to a new Result, and lets a new Parameter stand in for it when a flag is set. One compiled model
then serves any choice of replacements.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import openvino as ov
import openvino.opset13 as ops

from ovdebug.graph.inline import splice


@dataclass(frozen=True, slots=True)
class Cut:
    """The indices, among the model's outputs and inputs, of one cut's three ends."""

    own: int
    flag: int
    value: int


def insert_cuts(model: Any, sources: list[Any], flag_shapes: list[list[int]], shifting: bool = False) -> list[Cut]:
    """Cut a model at each of these outputs. A flag is a scalar, or a mask that broadcasts over the value.

    In a `shifting` cut, the Parameter is added to the value when the flag is not set.
    """

    def joined(flag: Any, value: Any, own: Any) -> Any:
        return ops.select(flag, value, ops.add(own, value) if shifting else own).output(0)

    first_output, first_input = len(model.outputs), len(model.inputs)
    results, parameters = [], []
    for number, (source, flag_shape) in enumerate(zip(sources, flag_shapes, strict=True)):
        flag = ops.parameter(flag_shape, ov.Type.boolean, name=f"ovdebug.flag.{number}")
        value = ops.parameter(
            _unbounded(source.get_partial_shape()), source.get_element_type(), name=f"ovdebug.value.{number}"
        )
        splice(source, partial(joined, flag, value))
        results.append(ops.result(source, name=f"ovdebug.own.{number}"))
        # The transformation to paged attention asks every output for its name.
        results[-1].output(0).add_names({f"ovdebug.own.{number}"})
        parameters += [flag, value]
    model.add_results(results)
    model.add_parameters(parameters)
    return [Cut(first_output + i, first_input + 2 * i, first_input + 2 * i + 1) for i in range(len(sources))]


def _unbounded(shape: Any) -> Any:
    """An idle cut is given one value along each open axis, which a bound such as `2..` would refuse."""
    return (
        ov.PartialShape([dim.get_length() if dim.is_static else -1 for dim in shape]) if shape.rank.is_static else shape
    )
