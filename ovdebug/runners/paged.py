"""A language model in the form that GenAI's default backend runs, with paged attention, in a request of our own.

In that form tokens lie on the batch axis. Values are shown and taken in the layout of the model as it is on disk.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovdebug.errors import OvdebugError, native_reason
from ovdebug.graph.ir import Graph, core, dims_of
from ovdebug.graph.language import SAMPLED, sliceable_head
from ovdebug.graph.layers import Point
from ovdebug.runners.decoder import Decoder
from ovdebug.runners.devices import Properties, executing_devices, plugin_properties, settings_in_force
from ovdebug.runners.request import TappedRequest, Visit
from ovdebug.tensors.convert import to_tensor
from ovdebug.text import listing

_CACHES = ("key_cache.", "value_cache.")
# How many tokens a block of the cache holds. GenAI has the same two figures; no plugin tells.
_GPU_BLOCK, _CPU_BLOCK = 16, 32


class NoPagedForm(OvdebugError):
    """The model has no paged form, or one that only GenAI's scheduler can feed."""


class PagedDecoder(Decoder):
    """One sequence, whose blocks of the cache lie in order."""

    def __init__(
        self,
        graph: Graph,
        points: Sequence[Point],
        device: str,
        properties: Properties,
        *,
        portable: bool = False,
        emulate: str | None = None,
    ) -> None:
        self._prepare(graph, device, properties)
        head = sliceable_head(graph, (point.port for point in points))
        self._request = request = TappedRequest(graph, points, device, portable=portable, emulate=emulate)
        parameters, model = graph.model.get_parameters(), graph.model
        try:
            page(graph)
            if head:
                _gather_before(model, head.op)
            request.cuts = {
                point: replace(cut, flag=(flag := model.get_parameter_index(parameters[cut.flag])), value=flag + 1)
                for point, cut in request.cuts.items()
            }
            request.compile(plugin_properties(device, properties))
        except (RuntimeError, OvdebugError) as error:
            raise NoPagedForm(f"{graph.path} does not run with paged attention: {native_reason(error)}.") from error
        self._inputs = {name: port for port in request.compiled.inputs for name in port.get_names()}
        known = (*_CACHES, "ovdebug.", *self._scheduled({}, 0, 1))
        if unknown := [name for name in self._inputs if not name.startswith(known)]:
            raise NoPagedForm(f"With paged attention, {graph.path} takes {listing(unknown)}, which only GenAI feeds.")
        if any(port.get_partial_shape().rank != 4 for port in self._cache_ports().values()):
            raise NoPagedForm(f"With paged attention, {graph.path} has a cache that only GenAI can lay out.")
        self.properties = settings_in_force(model, request.compiled, device, properties)
        executing = executing_devices(device)[0]
        self._context = core().get_default_context(executing) if executing.startswith("GPU") else None
        self._block = _CPU_BLOCK if self._context is None else _GPU_BLOCK
        self._caches: dict[str, Any] = {}
        self._room = 0
        self.can_truncate = True
        # A quantised block is rounded again as tokens join it.
        self.truncates_exactly = all(port.get_element_type().is_real() for port in self._cache_ports().values())

    def forward(
        self,
        feed: Mapping[str, np.ndarray],
        visit: Visit | None = None,
        preset: Mapping[Point, np.ndarray] | None = None,
    ) -> np.ndarray:
        end = self.length + feed["input_ids"].shape[1]
        self._make_room(math.ceil(end / self._block))
        for name, values in self._scheduled(feed, end, self._block).items():
            if (port := self._inputs.get(name)) is not None:
                self._request.native.set_tensor(port, to_tensor(values, port.get_element_type()))

        def seen(point: Point, values: np.ndarray) -> np.ndarray | None:
            changed = visit(point, _turned(point, values)) if visit else None
            return None if changed is None else _turned(point, changed)

        preset = {point: _turned(point, values) for point, values in (preset or {}).items()}
        self._request.run({}, seen if visit else None, preset)
        self.length = end
        logits = self._request.output(self._logits)
        return logits.reshape(1, -1, logits.shape[-1])[:, -1:].astype(np.float32)

    def truncate(self, length: int) -> None:
        self.length = length

    def cache(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        raise OvdebugError("A paged cache has the plugin's own layout. Tap 'kv.**' to see what enters it, or use SDPA.")

    def _scheduled(self, feed: Mapping[str, np.ndarray], end: int, block: int) -> dict[str, Any]:
        """Return the inputs that GenAI's scheduler gives for a lone sequence."""
        start, blocks = self.length, math.ceil(end / block)
        return {
            "input_ids": feed["input_ids"][0] if feed else [],
            "position_ids": feed["position_ids"][0] if "position_ids" in feed else np.arange(start, end),
            "past_lens": [start],
            "subsequence_begins": [0, end - start],
            "block_indices": np.arange(blocks),
            "block_indices_begins": [0, blocks],
            "max_context_len": end,
            "score_aggregation_window": [1],
            SAMPLED: [end - start - 1],
        }

    def _cache_ports(self) -> dict[str, Any]:
        return {name: port for name, port in self._inputs.items() if name.startswith(_CACHES)}

    def _make_room(self, blocks: int) -> None:
        if blocks <= self._room:
            return
        self._room = 2 * blocks
        for name, port in self._cache_ports().items():
            shape = ov.Shape([self._room, *(size.get_length() for size in list(port.get_partial_shape())[1:])])
            self._caches[name] = self._grown(self._caches.get(name), port.get_element_type(), shape)
            self._request.native.set_tensor(name, self._caches[name])

    def _grown(self, old: Any, element: Any, shape: Any) -> Any:
        if self._context is not None:
            new = self._context.create_tensor(element, shape, {})
            if old is not None:
                ov.RemoteTensor(new, ov.Coordinate([0] * len(shape)), ov.Coordinate([*old.get_shape()])).copy_from(old)
            return new
        new = ov.Tensor(element, shape)
        stored = new.data.reshape(-1)
        stored[:] = 0
        if old is not None:
            stored[: old.data.size] = old.data.reshape(-1)
        return new


def page(graph: Graph) -> None:
    """Apply GenAI's transformation. Each new attention op gets the name of the one that it stands for."""
    from openvino._offline_transformations import paged_attention_transformation as transform

    model = graph.model
    transform(model, **({"allow_score_aggregation": True} if "allow_score_aggregation" in transform.__doc__ else {}))
    for parameter in model.get_parameters():
        if parameter.get_friendly_name().startswith(_CACHES) and parameter.get_partial_shape().rank == 3:
            _leave_layout_to_the_plugin(parameter)
    model.validate_nodes_and_infer_types()
    before = [node.name for node in graph.nodes if node.type == "ScaledDotProductAttention"]
    after = [op for op in model.get_ordered_ops() if op.get_type_name() == "PagedAttentionExtension"]
    for op, name in zip(after, before, strict=True) if len(before) == len(after) else ():
        op.set_friendly_name(name)


def _leave_layout_to_the_plugin(cache: Any) -> None:
    """Older releases leave this step to GenAI. The plugin then takes a cache's sizes from its attention op."""
    half, (_, heads, size) = cache.get_friendly_name()[0], dims_of(cache.output(0)) or ()
    for reader in cache.output(0).get_target_inputs():
        facts = reader.get_node().get_rt_info()
        facts[f"num_{half}_heads"], facts[f"{half}_head_size"] = str(heads), str(size)
    cache.set_element_type(ov.Type.dynamic)
    cache.set_partial_shape(ov.PartialShape.dynamic(4))


def _gather_before(model: Any, head: Any) -> None:
    """Compute logits for the last token only, as GenAI does."""
    rows = ops.parameter([-1], ov.Type.i64, name=SAMPLED)
    rows.output(0).set_names({SAMPLED})
    head.input(0).replace_source_output(ops.gather(head.input_value(0), rows, np.array([0])).output(0))
    model.add_parameters([rows])


def _turned(point: Point, values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values.swapaxes(0, point.token_axis)) if point.token_axis else values
