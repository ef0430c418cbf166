"""A pipeline of several stages on a device without in-line taps: each of its models is run again there, with cuts."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError, native_reason
from ovdebug.graph.layers import Point
from ovdebug.models.exports import part_name
from ovdebug.releases import genai
from ovdebug.runners import static
from ovdebug.runners.decoder import Decoder
from ovdebug.runners.devices import (
    FULL_PRECISION,
    PIPELINE_PROPERTIES,
    describe_build,
    has_taps,
    is_npu,
)
from ovdebug.runners.npu_parts import placed
from ovdebug.runners.pipelines import building
from ovdebug.runners.pipelines.calls import LiveCall
from ovdebug.runners.pipelines.conversation import brought_to
from ovdebug.runners.pipelines.ends import Ends, Pass, episodes, of_model
from ovdebug.runners.pipelines.session import TappedSession
from ovdebug.runners.pipelines.tapped import TappedModel
from ovdebug.runners.request import TappedRequest, open_stateless

_REFUSAL = "The pipeline has finished and this is a replay, so an edit cannot reach it. Assign on the CPU."


class StagesSession(TappedSession):
    """The pipeline runs untapped. A copy on the CPU makes the same calls, and says what each model is fed."""

    def build(self, construct: building.Constructor, kind: str, properties: Mapping[str, Any]) -> Any:
        device = self._device
        if not has_taps("CPU"):
            raise OvdebugError(f"A {kind} can be tapped from OpenVINO 2026.2 on. Upgrade, or use `ovdebug diagnose`.")
        if "adapters" in properties or building.speculates(properties):
            raise OvdebugError(
                f"The models of this {kind} cannot be run outside it, with adapters or a draft model. "
                "Tap it on the CPU, without a draft model, or use `ovdebug diagnose`."
            )
        self._describe(kind, properties)
        self.run.backend = building.asked_backend(kind, device, properties) or "GenAI's choice"
        self.run.build = describe_build(device, self._layers, True)
        self.run.notes.append(
            f"The pipeline runs untapped on {device}, and gives the result. Events come from running each of its "
            "models there again, on the inputs and tokens that the pipeline has on the CPU in f32."
        )
        try:
            pipeline = construct(self._export.loadable, properties)
        except RuntimeError as error:
            raise OvdebugError(f"GenAI cannot build a {kind} on {device}: {native_reason(error)}.") from error
        own = {key: value for key, value in properties.items() if key not in (*PIPELINE_PROPERTIES, "CACHE_DIR")}
        self._kind, self._properties = kind, own
        self._ends, self._kept = Ends(self._export), ExitStack()
        settings = {key: value for key, value in own.items() if key.islower()} | FULL_PRECISION
        self._on_cpu = self._kept.enter_context(self._ends.pipeline(kind, settings))
        self._runners: dict[str, Decoder | TappedRequest] = {}
        self._histories: dict[int, tuple[Any, Any]] = {}
        for model in self._models:
            model.plan(paged=False)
            model.refusal = _REFUSAL
        return pipeline

    def call(self, pipeline: Any, call: LiveCall, method: Callable[..., Any]) -> Any:
        result = method(*call.args, **call.kwargs)
        if call.method.startswith(("start_", "wait_")):
            building.warn_once(self.run, f"`{call.method}` gave no events: only whole calls are replayed.")
            return result
        if call.settings(pipeline).get("num_beams", 1) > 1:
            raise OvdebugError(f"Beams cannot be replayed on {self._device}. Tap this call on the CPU.")
        self._begin(pipeline, call)
        if hasattr(pipeline, "set_generation_config"):
            self._on_cpu.set_generation_config(pipeline.get_generation_config())
        if hasattr(pipeline, "set_chat_template"):
            self._on_cpu.get_tokenizer().set_chat_template(pipeline.get_tokenizer().chat_template)
        self._ends.passes.clear()
        if call.has_history:
            # A history holds the pictures of the pipeline that it was given to, so the copy needs one of its own.
            _, history = self._histories.setdefault(id(call.inputs), (call.inputs, genai.ChatHistory()))
            call = call.with_inputs(brought_to(history, call.inputs.get_messages()))
        with self._ends.listening():
            self.tell(call.with_streamer(None) if call.streamer else call)
        self._replay(self._ends.passes)
        self._conclude(result)
        return result

    def tell(self, call: LiveCall) -> None:
        """Make a call in the copy."""
        getattr(self._on_cpu, call.method)(*call.args, **call.kwargs)

    def _replay(self, passes: list[Pass]) -> None:
        models = {part_name(model.path): model for model in self._models}
        decoders = [name for name, model in models.items() if model.graph.is_stateful]
        firsts = {group[0] for name in decoders for group in episodes(of_model(passes, name), True)}
        for one in passes:
            model, runner = models[one.model], self._runner(models[one.model])
            feed = one.inputs | ({"beam_idx": np.zeros(1, np.int32)} if "beam_idx" in model.graph.inputs else {})
            model.listen(0, [feed[name].copy() for name in model.inputs])

            def visit(point: Point, values: np.ndarray, model: TappedModel = model) -> None:
                model.listen(model.points.index(point) + 1, [values])

            if isinstance(runner, TappedRequest):
                runner.run(feed, visit)
            else:
                # In a chat, the mask tells how much of the earlier turns is still cached.
                mask, new = feed.get("attention_mask"), feed.get("inputs_embeds")
                cached = mask.shape[1] - new.shape[1] if mask is not None and new is not None else 0
                if one in firsts and (not cached or cached != runner.length):
                    runner.truncate(cached)
                runner.forward(feed, visit)
            request = runner if isinstance(runner, TappedRequest) else runner.request
            for index in range(len(model.graph.outputs)):
                model.listen(len(model.points) + 1 + index, [request.output(index).copy()])

    def _runner(self, model: TappedModel) -> Decoder | TappedRequest:
        if (name := part_name(model.path)) not in self._runners:
            graph, points = model.graph, model.points
            device, properties = placed(self._kind, self._export, graph.is_stateful, self._device, self._properties)
            if not graph.is_stateful:
                self._runners[name] = open_stateless(graph, points, device, properties)
            elif is_npu(device):
                building.warn_once(self.run, static.NOTE)
                self._runners[name] = static.StaticDecoder(graph, points, device, properties)
            else:
                self._runners[name] = Decoder(graph, points, device, properties, portable=True)
        return self._runners[name]
