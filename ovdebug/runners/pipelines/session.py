"""A tapped pipeline on the CPU: building it, and running its calls so that errors and Ctrl-C come out whole."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ovdebug import scratch
from ovdebug.errors import OvdebugError, native_reason
from ovdebug.graph.inline import Switchboard
from ovdebug.graph.ir import read_graphs
from ovdebug.graph.layers import choose_among
from ovdebug.graph.states import is_hybrid
from ovdebug.graph.weights import narrowest_weights
from ovdebug.models.exports import Export
from ovdebug.models.pipelines import EMBEDDINGS_IR, LANGUAGE_IR
from ovdebug.runners.devices import describe_build, predicted_properties
from ovdebug.runners.pipelines import building, shadow
from ovdebug.runners.pipelines.calls import LiveCall, is_greedy, numbers, outcome, scores
from ovdebug.runners.pipelines.tapped import TappedModel
from ovdebug.traces.event import Hook, Run

NO_PAGED_ATTENTION = "This model cannot use paged attention with these settings, so GenAI runs it with SDPA."
_STATES_HIDDEN = 'Paged attention keeps conv and recurrent states to itself. ATTENTION_BACKEND="SDPA" shows them.'
_PREFIX_CACHE_EDIT_ERROR = (
    "With prefix caching on, the edit would stay in the cache and change later runs. Turn prefix caching off."
)


def _let_go(boards: list[Switchboard]) -> None:
    boards.clear()
    scratch.remove_released()


class TappedSession:
    """Owns the taps of one pipeline."""

    def __init__(
        self,
        export: Export,
        device: str,
        taps: Sequence[str],
        hooks: Sequence[Hook],
        emulate: str | None,
        prefix_caching: bool,
    ) -> None:
        graphs = read_graphs(export)
        chosen = choose_among(graphs, taps)
        self._models = [TappedModel(graph, chosen[label], hooks, label, emulate) for label, graph in graphs.items()]
        by_file = {model.path.name: model for model in self._models}
        if LANGUAGE_IR in by_file:
            by_file[LANGUAGE_IR].table = by_file.get(EMBEDDINGS_IR)
        self._export, self._device, self._prefix_caching = export, device, prefix_caching
        self._busy = threading.Lock()
        self._open = False
        self.run = Run("pipeline", -1, export.name, device, emulate=emulate, taps=list(taps))
        self._layers = [layer.name for layers in chosen.values() for layer in layers]
        self.run.build = describe_build(device, self._layers, False)
        if any(layer.kind == "state" for layers in chosen.values() for layer in layers):
            self.run.notes.append("KV events show keys and values as they enter the cache, before it rounds them.")

    @property
    def assigned(self) -> bool:
        """Whether a hook changed the last call."""
        return any(model.emitter.assigned for model in self._models)

    def build(self, construct: building.Constructor, kind: str, properties: Mapping[str, Any]) -> Any:
        """Construct the pipeline on the backend that the same arguments would give without taps."""
        building.register_tap()
        self._describe(kind, properties)
        folder = shadow.shadow_of(self._export.loadable)
        try:
            return self._build_in(folder, construct, kind, properties)
        finally:
            shadow.remove(folder)

    def last_as_long_as(self, pipeline: Any) -> None:
        """A pipeline's models need their taps even where nobody listens. Its scratch folder goes when it does."""
        weakref.finalize(pipeline, _let_go, [model.board for model in self._models]).atexit = False

    def _build_in(self, folder: Path, construct: building.Constructor, kind: str, properties: Mapping[str, Any]) -> Any:
        asked = building.asked_backend(kind, self._device, properties)
        given = properties.get("scheduler_config")
        evicts = getattr(given, "use_cache_eviction", False)
        # A cache of a fixed size can take a prompt in parts, and GenAI asks for no logits before the last.
        slices = kind in building.SAMPLING and not (given and (given.num_kv_blocks or given.cache_size))
        hybrid = any(is_hybrid(model.graph) for model in self._models)
        for backend in [asked] if asked else ["PA", "SDPA"]:
            for model in self._models:
                model.plan(backend == "PA", slices)
                model.write(folder / model.path.relative_to(self._export.folder), evicts)
            options, notes = building.tapped_properties(kind, backend, properties, self._prefix_caching, hybrid)
            try:
                pipeline = construct(folder, options)
                break
            except RuntimeError as error:
                self._explain(error, kind, backend, asked, properties)
        self.run.backend = backend
        self.run.notes += notes + [_STATES_HIDDEN] * any(model.hides_states for model in self._models)
        scheduler = options.get("scheduler_config")
        if scheduler:
            self.run.properties["enable_prefix_caching"] = str(scheduler.enable_prefix_caching)
        is_asked = self._prefix_caching or "scheduler_config" in properties
        for model in self._models:
            reuses = is_asked and scheduler and scheduler.enable_prefix_caching
            model.refusal = _PREFIX_CACHE_EDIT_ERROR if reuses else None
        return pipeline

    def call(self, pipeline: Any, call: LiveCall, method: Callable[..., Any]) -> Any:
        """Run one of the pipeline's methods with the taps listening."""
        if not self._busy.acquire(blocking=False):
            raise OvdebugError("This pipeline is running already. A hook or another thread must wait for it to end.")
        try:
            # `step` serves requests that were added earlier, so it goes on with the same run.
            stepwise = call.method in ("step", "add_request") or call.method.startswith("wait_")
            if not (stepwise and self._open):
                self._begin(pipeline, call)
            self._open = call.method in ("step", "add_request") or call.method.startswith("start_")
            result = self._listening(lambda: method(*call.args, **call.kwargs))
            if not self._open:
                self._conclude(result)
            return result
        finally:
            self._busy.release()

    def _describe(self, kind: str, properties: Mapping[str, Any]) -> None:
        main = max((model.graph for model in self._models), key=lambda graph: (graph.is_stateful, len(graph.nodes)))
        self.run.properties = predicted_properties(main.model, self._device, properties)
        self.run.producer, self.run.weights = kind, narrowest_weights(main)

    def _begin(self, pipeline: Any, call: LiveCall) -> None:
        run = self.run
        self.run = replace(
            run,
            number=run.number + 1,
            prompt=call.prompt,
            text=None,
            generation=call.settings(pipeline),
            notes=[*run.notes],
            sequences=[],
            returned=None,
            scores=None,
            error=None,
        )
        self.begin()

    def begin(self) -> None:
        """Count steps anew."""
        for model in self._models:
            model.begin(self.run)

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Let the taps act on whatever the pipeline does."""
        for model in self._models:
            model.board.listener = model.listen
        try:
            yield
        finally:
            errors = [error for model in self._models if (error := model.board.take_error()) is not None]
            for model in self._models:
                model.board.listener = None
        if errors:
            raise errors[0]

    def _listening(self, work: Callable[[], Any]) -> Any:
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        with self.attached():
            # Python sees Ctrl-C only on the main thread, which GenAI would keep in C++ until the reply is complete.
            if threading.current_thread() is threading.main_thread() and threading.main_thread().is_alive():
                (thread := threading.Thread(target=run)).start()
                try:
                    while not wait([future], timeout=0.1).done:
                        pass
                except BaseException as interrupt:
                    for model in self._models:
                        model.board.abort(interrupt)
                thread.join()
            else:
                run()
        return future.result()

    def _conclude(self, result: Any) -> None:
        """Note the reply. Its last token is never fed, so the taps have not seen it."""
        for model in self._models:
            model.emitter.report_silent(model.points)
        if (values := numbers(result)) is not None:
            emitter = self._models[-1].emitter
            emitter.refusal = "The pipeline has made its result already."
            emitter.send("output", "result", values, ends_step=True)
        replies = outcome(result)
        if replies and all(isinstance(reply, str) for reply in replies):
            self.run.text = replies[0] if len(replies) == 1 else list(replies)
        if not self.run.generation or not replies:
            return
        if all(isinstance(reply, list) for reply in replies):
            self.run.returned = [[*map(int, reply)] for reply in replies]
        if self.run.generation["num_beams"] > 1:
            self.run.scores = scores(result)
        best = max((model.best for model in self._models), key=len)
        for index, sequence in enumerate(self.run.sequences):
            reply = replies[index] if len(replies) == len(self.run.sequences) else None
            if self.run.generation["num_beams"] > 1:
                continue
            if isinstance(reply, list) and len(reply) == len(sequence.tokens) + 1:
                sequence.tokens.append(reply[-1])
            elif is_greedy(self.run.generation) and index in best:
                sequence.tokens.append(best[index])

    def _explain(
        self, error: RuntimeError, kind: str, backend: str, asked: str | None, properties: Mapping[str, Any]
    ) -> None:
        """Find out whether the taps are to blame. Return only where GenAI itself would turn to SDPA."""
        plain = dict(properties) | ({"ATTENTION_BACKEND": backend} if kind in building.TWO_BACKENDS else {})
        try:
            building.construct(getattr(building.genai, kind), kind, self._device, self._export.loadable, plain)
        except RuntimeError as own:
            if asked is None and backend == "PA":
                self.run.notes.append(NO_PAGED_ATTENTION)
                return
            raise OvdebugError(f"GenAI cannot build a {kind} from {self._export.name}: {native_reason(own)}.") from own
        other = ', or pass ATTENTION_BACKEND="SDPA"' if backend == "PA" else ""
        raise OvdebugError(
            f"With these taps GenAI cannot build on {backend}: {native_reason(error)}. Tap fewer layers{other}."
        ) from error
