"""Feeding tokens to a stateful language model, and reaching its KV cache."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ovdebug.checks.judge import is_whole_state
from ovdebug.errors import OvdebugError, native_reason
from ovdebug.graph.ir import Graph
from ovdebug.graph.language import fed_length, language_inputs, one_more, slice_head, sliceable_head, vocabulary_size
from ovdebug.graph.layers import Point
from ovdebug.graph.states import find_states, is_cache
from ovdebug.runners.devices import (
    Properties,
    is_gpu,
    is_npu,
    npu_limits,
    plugin_properties,
    settings_in_force,
)
from ovdebug.runners.request import TappedRequest, Visit
from ovdebug.tensors.convert import to_numpy, to_tensor


class Decoder:
    """One sequence in a model that keeps its own cache, as [batch, heads, `length`, head size]."""

    def __init__(
        self,
        graph: Graph,
        points: Sequence[Point],
        device: str,
        properties: Properties,
        *,
        portable: bool = False,
        emulate: str | None = None,
        shifting: bool = False,
        hosted: bool = False,
    ) -> None:
        head = sliceable_head(graph, (point.port for point in points))
        if head and not is_npu(device):
            slice_head(head)
        self._prepare(graph, device, properties)
        self._request = TappedRequest(
            graph, points, device, portable=portable, emulate=emulate, shifting=shifting, hosted=hosted
        )
        # The LLM mode fixes the shapes of the tokens by itself.
        fixed = {"encoder_hidden_states"} & {*graph.inputs} if is_npu(device) else ()
        self._request.compile_when_fed(plugin_properties(device, properties, npu_llm=True), fixed)
        self.properties = settings_in_force(graph.model, self._request.compiled, device, properties)
        variables = [node.op.get_variable_id() for node in graph.nodes if node.type == "ReadValue"]
        # The NPU keeps its cache to itself, and other state, such as a recurrent layer's, has no token axis.
        self.can_truncate = not is_npu(device) and all(map(is_cache, variables))
        is_compressed = self.properties.get("KV_CACHE_PRECISION", "u")[0] not in "fb"
        self.truncates_exactly = self.can_truncate and not is_compressed
        self._is_gpu = is_gpu(device)
        # A GPU may refuse to show a cache that it has compressed.
        self.can_truncate &= not (self._is_gpu and is_compressed)
        # Where the last pass began and ended, and its inputs.
        self._last: tuple[int, int, Mapping[str, np.ndarray]] | None = None

    def _prepare(self, graph: Graph, device: str, properties: Properties) -> None:
        self.graph, self.length = graph, 0
        self.capacity = npu_limits(properties)[1] if is_npu(device) else None
        self._logits = list(graph.outputs).index("logits")
        self.vocabulary_size = vocabulary_size(graph)
        self._states = {state.variable: state for state in find_states(graph)}

    @property
    def request(self) -> TappedRequest:
        return self._request

    def shift(self, shifts: Mapping[Point, np.ndarray]) -> None:
        self._request.shifts = shifts

    def feed(self, ids: Sequence[int]) -> dict[str, np.ndarray]:
        """Return the inputs that append these tokens."""
        end = self.length + len(ids)
        if self.capacity is not None and end > self.capacity:
            raise OvdebugError(
                f"The sequence would have {end} tokens, but MAX_PROMPT_LEN and MIN_RESPONSE_LEN allow {self.capacity}. "
                "Raise MIN_RESPONSE_LEN."
            )
        return {name: values for name, values in language_inputs(ids, self.length).items() if name in self.graph.inputs}

    def forward(
        self,
        feed: Mapping[str, np.ndarray],
        visit: Visit | None = None,
        preset: Mapping[Point, np.ndarray] | None = None,
    ) -> np.ndarray:
        """Run the inputs, and return the last token's logits as [1, 1, vocabulary]."""
        start, end = self.length, self.length + fed_length(feed)
        # State without a token axis cannot be cut back for a second pass, so it is kept beforehand.
        repeats = visit is not None and self._request.cuts and start and not self.can_truncate and not self._hides_state
        kept = [(state, _values(state).copy()) for state in self._request.native.query_state()] if repeats else []

        def undo() -> None:
            if kept:
                self._change_shapes(start)
                for state, values in kept:
                    state.state = to_tensor(values.copy())
            else:
                self.truncate(start)
            self._last = start, end, feed

        self._last = start, end, feed
        self._request.run(feed, visit, preset, undo)
        self.length = end
        return self._request.output(self._logits)[:, -1:].astype(np.float32)

    def truncate(self, length: int) -> None:
        """Forget the tokens from `length` on. Only zero is allowed without `can_truncate`."""
        self._change_shapes(length)
        if length == 0:
            self._request.reset()
        else:
            for state in self._request.native.query_state():
                state.state = to_tensor(_values(state)[:, :, :length])
        self.length = length

    def cache(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Return copies of these parts of the KV cache, or of other states."""
        states = self._named_states()
        return {name: _values(states[name]).copy() if is_whole_state(name) else _values(states[name]) for name in names}

    def set_cache(self, name: str, values: np.ndarray) -> None:
        # The CPU plugin grows a block's keys and values together. Setting one alone makes it write out of bounds.
        for own, state in self._named_states().items():
            if own == name:
                state.state = to_tensor(values.copy())
            elif own.rpartition(".")[0] == name.rpartition(".")[0] and not is_whole_state(own):
                state.state = to_tensor(state.state)

    def _named_states(self) -> dict[str, Any]:
        return {self._states[x.name].name: x for x in self._request.native.query_state() if x.name in self._states}

    @property
    def _hides_state(self) -> bool:
        try:
            return any(state.state is None for state in self._request.native.query_state()[:1])
        except RuntimeError:
            return True

    def _change_shapes(self, length: int) -> None:
        """Run a spare token before going back to where the last pass began.

        After its state was set or reset, the GPU plugin gives wrong values in a pass with the shapes of the last one.
        """
        last, self._last = self._last, None
        if self._is_gpu and last and last[0] == length:
            self._request.infer(one_more(last[2], last[1]), {})


def _values(state: Any) -> np.ndarray:
    try:
        return to_numpy(state.state)
    except RuntimeError as error:
        raise OvdebugError(
            f"The device does not show its cache: {native_reason(error)}. Reading it, and assigning a layer after the "
            "first step, need KV_CACHE_PRECISION=f16."
        ) from error
