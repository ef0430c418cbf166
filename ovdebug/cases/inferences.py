"""Writing down each inference of the script's own requests: the tokens of a language model, and any other's tensors.

Each inference is kept with its inputs and a sample of 32,768 values of each output. All are compared with the CPU's in
f32, and the one that is furthest off gets every check of a plain IR. With `--reference`, eight do, and more are
`incomplete`: choose one with `--call N`. A model with state is replayed from each reset.

Each limit, and what happens beyond it:
- 1,000 inferences or 256 MB for one model: The rest is not recorded, and the case is `incomplete`.
- The model comes from an IR file, unedited: Save it with `ov.save_model`, and give that with `--model`.
- A language model keeps its cache as state, and takes `input_ids`: It is judged as any other model, so its loop is not.
- The state is reset, or cut to an earlier length: What follows a state that the script has set otherwise is
  `incomplete`.

Of a language model, a case keeps the ids and the 16 highest logits of each step. That costs little. An export without a
tokenizer needs the `hf` extra, to make one.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import openvino as ov
from openvino._pyopenvino import InferRequest, VariableState

from ovdebug.cases import passes
from ovdebug.cases.folder import INFER, INFER_TOKENS, UNRECORDED, Entry
from ovdebug.cases.overwriting import OutputViews
from ovdebug.cases.recording import Recording, error_text, failed
from ovdebug.cases.samples import sample_of
from ovdebug.graph.ir import port_name
from ovdebug.graph.language import STEP_INPUTS
from ovdebug.runners import interception
from ovdebug.runners.patching import patch, replace_member, script_line
from ovdebug.runners.unheard import is_busy
from ovdebug.tensors.convert import to_numpy

# So much is kept of one model that gives no tokens.
MOST_BYTES, MOST_INFERENCES = 256e6, 1000


@dataclass
class _Model:
    inputs: list[str]
    outputs: list[str]
    states: set[str]
    size: int = 0
    count: int = 0
    is_full: bool = False

    @property
    def is_language(self) -> bool:
        takes_tokens = "input_ids" in self.inputs and {*self.inputs} <= {*STEP_INPUTS}
        return takes_tokens and "logits" in self.outputs and bool(self.states)


@dataclass(eq=False)
class _Request:
    """`kept` is how many tokens the script has left in the state since the last inference, as in a pass."""

    kept: int | None
    number: int = field(default_factory=itertools.count().__next__)
    recording: Recording | None = None
    # The entry of its sequence of tokens, and the ids that it was last fed.
    entry: int | None = None
    ids: list[list[int]] | None = None
    reset_states: set[str] = field(default_factory=set)


@dataclass
class Generating:
    """A `generate` that is under way. Its `entry` goes to the first language model that runs, with `number`."""

    entry: Entry
    number: int | None = None
    has_run: bool = False


class InferenceListener:
    assigns = False

    def __init__(self, recording: Callable[[], Recording], build_of: Callable[[Any], Entry | None]) -> None:
        self._recording, self._build_of = recording, build_of
        self.views = OutputViews(recording, self._request)
        self._models: weakref.WeakKeyDictionary[Recording, dict[int, _Model]] = weakref.WeakKeyDictionary()
        self._requests: weakref.WeakKeyDictionary[Any, _Request] = weakref.WeakKeyDictionary()
        self._slots: weakref.WeakKeyDictionary[Any, dict[int, _Request]] = weakref.WeakKeyDictionary()
        self._states: weakref.WeakKeyDictionary[Any, tuple[_Request, int]] = weakref.WeakKeyDictionary()
        self._thread, self._lock = threading.local(), threading.RLock()

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            patch(stack, InferRequest, "query_state", self._query_state)
            patch(stack, VariableState, "reset", self._reset_one)
            patch(stack, ov.AsyncInferQueue, "__getitem__", self._slot)
            patch(stack, ov.AsyncInferQueue, "__iter__", lambda _, __, queue: map(queue.__getitem__, range(len(queue))))
            held = vars(VariableState)["state"]
            replace_member(stack, VariableState, "state", held.setter(lambda *given: self._set_one(held.fset, *given)))
            stack.enter_context(self.views.attached())
            stack.enter_context(interception.observing(self))
            yield

    @contextmanager
    def during(self, call: Generating) -> Iterator[None]:
        earlier, self._thread.call = getattr(self._thread, "call", None), call
        try:
            yield
        finally:
            self._thread.call = earlier

    def wants(self, request: Any, owner: Any) -> bool:
        if not self._recording().is_on:
            self._request(request).kept = passes.UNKNOWN
        return self._recording().is_on and not is_busy()

    def before(self, request: Any, tensors: list[Any]) -> tuple[Any, dict[int, Any]]:
        recording, token = self._recording(), None
        with recording.own_work(), self._lock:
            if built := self._build_of(request):
                model, own = self._model(request, built), self._request(request)
                if own.recording is not recording:
                    # What it ran before is not in this case.
                    is_used = own.recording is not None or (own.kept is None and built.arguments.get("earlier"))
                    own.kept = own.kept if own.kept is not None else passes.UNKNOWN if is_used else 0
                    own.recording, own.entry = recording, None
                self.views.overwriting(request, built.pipeline)
                feed = dict(zip(model.inputs, map(to_numpy, tensors), strict=True))
                start = self._start_tokens if model.is_language else self._start_tensors
                token = recording, start(recording, built.pipeline, model, own, feed)
                own.kept, own.reset_states = None, set()
        return token, {}

    def after(self, request: Any, token: Any, results: dict[Any, np.ndarray] | None) -> None:
        if token:
            with token[0].own_work():
                token[1](request, None)
                self.views.returned(request, results)

    def failed(self, token: Any, error: BaseException) -> None:
        if token:
            with token[0].own_work():
                token[1](None, error)

    def reset(self, request: Any) -> None:
        self._request(request).kept = 0

    def alias(self, request: Any, same: Any) -> None:
        self._requests[same] = self._request(request)

    def _start_tokens(
        self, recording: Recording, pipeline: int, model: _Model, own: _Request, feed: dict[str, np.ndarray]
    ) -> Callable[..., None]:
        line = script_line()
        fed: dict[str, Any] = passes.describe_inputs(feed)
        fed |= {"request": own.number, "kept": own.kept, "line": line}
        # A loop without a cache feeds the whole sequence each time.
        goes_on, own.ids = [row[:-1] for row in fed["ids"]] == own.ids, fed["ids"]
        call = getattr(self._thread, "call", None)
        if call and not call.has_run:
            call.entry, call.has_run = replace(call.entry, pipeline=pipeline), True
            call.number = recording.write(call.entry)
        if call and call.entry.pipeline == pipeline:
            number, own.entry = call.number, None
        else:
            if own.entry is None or (not goes_on and (own.kept == 0 or passes.starts_anew(fed))):
                own.entry = recording.write_whole(Entry(pipeline, INFER_TOKENS, {}, True, line=line))
            number = own.entry
        recording.append(number, fed)

        def end(request: Any, error: BaseException | None) -> None:
            logits = None if error else to_numpy(request.get_output_tensor(model.outputs.index("logits")))
            outcome = {"error": error_text(error)} if error else passes.describe_logits(logits, fed)
            recording.append(number, outcome)

        return end

    def _start_tensors(
        self, recording: Recording, pipeline: int, model: _Model, own: _Request, feed: dict[str, np.ndarray]
    ) -> Callable[..., None]:
        model.size, model.count = model.size + sum(one.nbytes for one in feed.values()), model.count + 1
        if model.count > 1 and (model.size > MOST_BYTES or model.count > MOST_INFERENCES):
            if not model.is_full:
                recording.write(Entry(pipeline, UNRECORDED, {"after": model.count - 1}, True))
            model.is_full = True
            return lambda *_: None
        state = {0: "empty", None: "kept"}.get(own.kept, "set") if model.states else "empty"
        inputs = {name: x.tolist() if x.dtype.kind in "US" else np.array(x) for name, x in feed.items()}
        entry = Entry(pipeline, INFER, {"inputs": inputs, "request": own.number, "state": state}, line=script_line())
        number = recording.write(entry)

        def end(request: Any, error: BaseException | None) -> None:
            outputs = [] if error else [to_numpy(request.get_output_tensor(at)) for at in range(len(model.outputs))]
            result = {name: sample_of(values) for name, values in zip(model.outputs, outputs, strict=False)}
            model.size += sum(np.asarray(one["values"]).nbytes for one in result.values())
            done = failed(entry, error) if error else replace(entry, finished=True, result=result)
            recording.write_whole(done, number)

        return end

    def _model(self, request: Any, built: Entry) -> _Model:
        if built.pipeline not in (known := self._models.setdefault(self._recording(), {})):
            inputs = [port_name(port, index) for index, port in enumerate(request.model_inputs)]
            outputs = [port_name(port, index, "output") for index, port in enumerate(request.model_outputs)]
            known[built.pipeline] = _Model(inputs, outputs, {state.name for state in request.query_state()})
        return known[built.pipeline]

    def _request(self, request: Any) -> _Request:
        return self._requests.get(request) or self._requests.setdefault(request, _Request(None))

    def _slot(self, name: str, original: Callable[..., Any], queue: Any, index: int) -> Any:
        """A queue gives a new object for the same request each time."""
        request = original(queue, index)
        self._requests[request] = self._slots.setdefault(queue, {}).setdefault(index, _Request(None))
        return request

    def _query_state(self, name: str, original: Callable[..., Any], request: Any) -> Any:
        states = original(request)
        self._states.update(dict.fromkeys(states, (self._request(request), len(states))))
        return states

    def _reset_one(self, name: str, original: Callable[..., Any], state: Any) -> None:
        original(state)
        if known := self._states.get(state):
            own, count = known
            own.reset_states.add(state.name)
            own.kept = 0 if len(own.reset_states) == count else passes.UNKNOWN

    def _set_one(self, original: Callable[..., Any], state: Any, tensor: Any) -> None:
        original(state, tensor)
        if known := self._states.get(state):
            known[0].kept = tensor.shape[2] if len(tensor.shape) == 4 else passes.UNKNOWN
