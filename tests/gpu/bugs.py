"""Graphs of a few ops that some release of the GPU plugin gets wrong. Numbers are OpenVINO's pull requests."""

from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops

BUGS = {}


@dataclass(frozen=True)
class Bug:
    """`faulty` is a release, or None for the installed one. `types` must be among the ops named, and `spared` not."""

    build: object
    faulty: str | None
    fixed: str | None
    types: set
    spared: set

    def save(self, folder):
        """Write the IR, and return its path and its inputs."""
        graph = Sketch()
        outputs = self.build(graph)
        model = ov.Model(outputs if isinstance(outputs, list) else [outputs], graph.parameters)
        ov.save_model(model, folder / "model.xml", compress_to_fp16=False)
        return folder / "model.xml", graph.values


class Sketch:
    def __init__(self):
        self.parameters, self.values, self._random = [], {}, np.random.default_rng(7)

    def normal(self, *shape, size=1):
        return self._random.normal(0, size, shape).astype(np.float32)

    def input(self, name, values, open_axes=()):
        shape = [-1 if axis in open_axes else length for axis, length in enumerate(values.shape)]
        self.parameters.append(parameter := ops.parameter(shape, values.dtype, name=name))
        parameter.output(0).set_names({name})
        self.values[name] = values
        return parameter


def bug(faulty, fixed, types, spared=""):
    def register(build):
        BUGS[build.__name__] = Bug(build, faulty, fixed, {*types.split()}, {*spared.split()})
        return build

    return register


def normed(x, gain):
    mean = ops.reduce_mean(ops.power(x, np.float32(2)), np.array([-1]), True)
    factor = ops.divide(np.float32(1), ops.sqrt(ops.add(mean, np.float32(1e-5))))
    return ops.multiply(ops.constant(gain), ops.multiply(x, factor))


def softmax_of_halves(x, sizes):
    return [ops.softmax(half, 2) for half in ops.variadic_split(x, np.int64(2), np.array(sizes)).outputs()]


def halves(graph, shape, axis, open_axes=()):
    x = ops.relu(graph.input("x", graph.normal(*shape), open_axes))
    return ops.variadic_split(x, np.int64(axis), np.array([shape[axis] // 2] * 2)).outputs()


@bug("2024.2", "2024.6", "VariadicSplit MatMul")
def product_with_a_view(graph):
    """27294."""
    return ops.matmul(graph.input("y", graph.normal(2, 4, 8)), halves(graph, (2, 16, 16), 1)[1], False, False)


@bug("2024.3", "2024.4", "VariadicSplit Unsqueeze")
def view_given_an_axis(graph):
    """25836."""
    return ops.multiply(*(ops.unsqueeze(half, np.array([1])) for half in halves(graph, (2, 6, 32), 2, [0, 1])))


@bug("2024.3", "2024.4", "VariadicSplit Reshape MVN")
def heads_of_a_view_normed(graph):
    """26032."""
    heads = (ops.reshape(half, np.array([0, 0, 2, 16]), True) for half in halves(graph, (2, 6, 64), 2, [0, 1]))
    return [ops.mvn(one, np.array([3]), True, 1e-5, "inside_sqrt") for one in heads]


@bug("2026.0", "2026.1", "Gather Multiply", "Relu")
def multiply_fused_into_gather(graph):
    """34897."""
    x, y = graph.input("x", graph.normal(1, 3, 4, 6, 16), [0]), graph.input("y", graph.normal(1, 4, 6, 16), [0])
    return ops.relu(ops.multiply(ops.gather(x, np.int64(2), np.int64(1)), y))


@bug("2026.3.1", "2026.4.1", "Squeeze Add")
def add_lifted_over_squeeze(graph):
    """37490."""
    mixed = ops.convolution(
        graph.input("x", graph.normal(1, 3, 6, 6)), graph.normal(1, 3, 1, 1), *[[1, 1], [0, 0], [0, 0], [1, 1]]
    )
    return ops.add(ops.squeeze(mixed, np.array([1])), graph.normal(1, 1, 6))


@bug("2026.3", "2026.3.1", "Power ReduceMean Multiply")
def norm_with_one_gain(graph):
    """37062."""
    heads = graph.normal(1, 5, 4, 32) * np.float32([[1], [2], [4], [8]])
    return normed(graph.input("x", heads, [0, 1]), np.float32([0.75]))


@bug("2026.1", "2026.2", "VariadicSplit Reshape")
def split_axis_dropped(graph):
    """35616."""
    split = ops.variadic_split(
        ops.relu(graph.input("x", abs(graph.normal(2, 7, 4)), [0, 1])), np.int64(2), np.array([1] * 4)
    )
    left, top, right, bottom = (ops.reshape(part, np.array([0, 0]), True) for part in split.outputs())
    return ops.add(ops.multiply(left, right), ops.multiply(top, bottom))


@bug("2026.3.1", "2026.4.1", "MatMul")
def batch_of_the_right_operand(graph):
    """37499."""
    x, y = graph.input("x", graph.normal(1, 3, 16), [1]), graph.input("y", graph.normal(4, 16, 8), [0, 2])
    return ops.matmul(x, y, False, False)


@bug("2026.0", "2026.3.1", "MatMul", "Concat")
def late_positions_in_f16(graph):
    """37291."""
    positions = graph.input("position_ids", np.arange(6001, 6007)[None], [0, 1])
    column = ops.convert(ops.unsqueeze(positions, np.array([2])), np.float32)
    angles = ops.matmul(column, np.float32([np.geomspace(1, 1e-3, 8)]), False, False)
    return ops.concat([ops.sin(angles), ops.cos(angles)], -1)


@bug(None, None, "MatMul", "Sqrt")
def projection_beyond_f16(graph):
    """36504."""
    x = graph.input("x", graph.normal(1, 5, 64, size=120), [0, 1])
    return normed(ops.add(x, ops.matmul(x, graph.normal(64, 64, size=35), False, True)), graph.normal(64))


@bug(None, None, "VariadicSplit Softmax")
def softmax_of_a_view(graph):
    """Not reported, and not confirmed on hardware."""
    return softmax_of_halves(ops.relu(graph.input("x", graph.normal(2, 5, 96, size=2), [0, 1])), [64, 32])
