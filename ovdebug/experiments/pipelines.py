"""Replaying a workload in one of GenAI's text pipelines."""

import shutil
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.errors import BuildFailed, OvdebugError, OvdebugWarning, ignoring, native_reason
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import ASKING, Call, Native, Setup, Workload
from ovdebug.experiments.describing import KEPT
from ovdebug.experiments.documents import digest
from ovdebug.experiments.reviving import Reviver
from ovdebug.experiments.stopping import ENDLESS, Measuring
from ovdebug.models.gguf import is_gguf
from ovdebug.releases import genai
from ovdebug.runners import npu
from ovdebug.runners.devices import is_npu
from ovdebug.runners.following import follow
from ovdebug.runners.pipelines import building
from ovdebug.runners.pipelines.calls import LiveCall
from ovdebug.runners.pipelines.conversation import Conversation
from ovdebug.runners.pipelines.opening import open_pipeline
from ovdebug.runners.pipelines.replies import can_stream, generate, spelt, with_ids
from ovdebug.scratch import discard
from ovdebug.tokens.chat import Chat
from ovdebug.tokens.clock import stopped_clock
from ovdebug.traces.event import Event, Hook, Run, Tokens

# The output that each call's run has, whatever else is tapped: the score of each prompt's best sequence.
SCORES = "scores"
# Where a run's `generation` has each prompt's further sequences.
OTHERS = "other_sequences"
# Where it has the text that its streamer was given.
STREAMED = "streamed"
_CACHED_FILES = (".blob", ".cl_cache")
# A pipeline compiles the same program with or without these.
_NOT_COMPILED_IN = ("CACHE_DIR", "ATTENTION_BACKEND", "tokenizer", "enable_save_ov_model")


@dataclass
class _Build:
    pipeline: Any
    revive: Reviver
    # Holds a tapped pipeline open.
    stack: ExitStack = field(default_factory=ExitStack)


def run_pipeline(
    bench: Bench, setup: Setup, workload: Workload, taps: Sequence[str] | None, tokens: list[int] | None, hook: Hook
) -> None:
    """A tapped pipeline is kept where it has no prefix cache, and the calls leave no other trace in it either."""
    alone = all(call.method == "generate" and not isinstance(call.arguments["inputs"], Chat) for call in workload.calls)
    keep = taps is not None and alone and "scheduler_config" not in setup.properties
    with ExitStack() as stack:
        if not keep:
            bench.release()
            stack.callback(bench.release)
        shares_tokenizer = all(call.method != "set_chat_template" for call in workload.calls)
        build = partial(_build, bench, setup, taps, shares_tokenizer, stack)
        built = bench.hold((setup, taps), build)
        if keep and built.pipeline.last_run.properties.get("enable_prefix_caching") == "True":
            stack.callback(bench.release)
        if tokens is None:
            _Replay(bench, setup, built).play(workload, hook)
            return
        arguments = built.revive(workload.calls[0].changed(inputs=None).arguments)
        try:
            for _ in follow(built.pipeline, workload.calls[0].arguments["inputs"], tokens, **arguments):
                pass
        except RuntimeError as error:
            raise OvdebugError(f"The baseline pipeline fails: {native_reason(error)}.") from error


def _build(bench: Bench, setup: Setup, taps: Sequence[str] | None, shares_tokenizer: bool, stack: ExitStack) -> _Build:
    revive, kind = Reviver(bench.kept), getattr(genai, setup.kind)
    properties = revive(with_copied_caches(_guard_blobs(bench, setup), bench, stack))
    if shares_tokenizer and "CACHE_DIR" not in properties and not is_gguf(Path(setup.model)):
        properties.setdefault("tokenizer", bench.export(setup.model).tokenizer)
    if taps is not None or setup.emulate:
        # Emulation needs taps, but the user's own pipeline keeps the prefix cache that GenAI would give it.
        properties["prefix_caching"] = (
            taps is None and setup.kind == "LLMPipeline" and "scheduler_config" not in properties
        )
        built, export = _Build(None, revive), bench.export(setup.model)
        opened = open_pipeline(
            kind, export, setup.device, taps=taps or (), hooks=bench.relay, emulate=setup.emulate, **properties
        )
        built.pipeline = built.stack.enter_context(opened)
        return built
    folder = Path(setup.model) if is_gguf(Path(setup.model)) else bench.export(setup.model).loadable
    try:
        return _Build(building.construct(kind, setup.kind, setup.device, folder, properties), revive)
    except (RuntimeError, TypeError) as error:
        draft = setup.properties.get("draft_model")
        used_up = isinstance(draft, Native) and draft.type == KEPT
        advice = ["A draft model serves one build: give its folder instead"] * used_up
        raise BuildFailed(f"GenAI cannot load {folder} on {setup.device}", error, *advice) from error


def _guard_blobs(bench: Bench, setup: Setup) -> dict[str, Any]:
    """Return properties that write no blob, and that import one only for the setup that it came with.

    That is the first to name it, since the user's own calls run before any experiment. GenAI would import it for a
    changed setup too, and ignore the change. The scratch folder remembers the first, as a worker may be replaced.
    """
    if not is_npu(setup.device) and "draft_model" not in setup.properties:
        return setup.properties
    properties: dict[str, Any] = _without_exports(setup.properties)
    if (blob := npu.imported_blob(properties)) is None:
        return properties
    model = setup.model if is_gguf(Path(setup.model)) else str(bench.export(setup.model).xml)
    program = digest([model, {key: properties[key] for key in sorted(properties) if key not in _NOT_COMPILED_IN}])
    first = bench.scratch / f"blob-{digest(str(blob))[:16]}"
    if not first.exists():
        first.write_text(program)
    if first.read_text() == program:
        npu.warn_of_import(blob)
        return properties
    note = f"An experiment with another model or other properties compiled the IR, since {blob} would hide the change."
    warnings.warn(note, OvdebugWarning, stacklevel=2)
    return npu.without_blob(properties)


def _without_exports(value: Any) -> Any:
    """Take EXPORT_BLOB and its path away, a draft model's too."""
    if isinstance(value, Native):
        return replace(value, fields=_without_exports(value.fields))
    if not isinstance(value, dict):
        return value
    kept = value if npu.imported_blob(value) else npu.without_blob(value)
    return {key: _without_exports(item) for key, item in kept.items()}


def with_copied_caches(value: Any, bench: Bench, stack: ExitStack) -> Any:
    """Point every CACHE_DIR at a copy. OpenVINO writes to it, which would also destroy the evidence."""
    if isinstance(value, Native):
        return replace(value, fields=with_copied_caches(value.fields, bench, stack))
    if not isinstance(value, dict):
        return value
    result = {key: with_copied_caches(item, bench, stack) for key, item in value.items()}
    if cache := value.get("CACHE_DIR"):
        result["CACHE_DIR"] = copy = tempfile.mkdtemp(prefix="cache-", dir=bench.scratch)
        stack.callback(discard, copy)
        for path in Path(cache).iterdir() if Path(cache).is_dir() else ():
            if path.suffix in _CACHED_FILES and path.is_file():
                shutil.copyfile(path, Path(copy, path.name))
    return result


class _Replay:
    def __init__(self, bench: Bench, setup: Setup, built: _Build) -> None:
        self._bench, self._setup, self._pipeline, self._revive = bench, setup, built.pipeline, built.revive
        self._conversation = Conversation()
        self._results: list[tuple[Run, list[float]]] = []
        self._added: list[int] = []
        self._handles: dict[int, tuple[Any, Run]] = {}

    def play(self, workload: Workload, hook: Hook) -> None:
        with ignoring(DeprecationWarning):  # GenAI's, of start_chat.
            for call in workload.calls:
                self._make(call)
        self._steps(None)
        for handle, run in self._handles.values():
            self._read(handle, run)
        for run, scores in self._results:
            hook(Event("output", SCORES, 0, np.array(scores, np.float32), run, ends_step=True))

    def _make(self, call: Call) -> None:
        if call.method in ASKING:
            with stopped_clock(self._pipeline.get_tokenizer(), call.arguments.get("clock", "")):
                self._ask(call)
            return
        pipeline, method, arguments = self._pipeline, call.method, self._revive(call.arguments)
        if method == "step":
            self._steps(arguments["count"])
        elif method in ("stop", "cancel"):
            if arguments["call"] in self._handles:
                handle, run = self._handles.pop(arguments["call"])
                self._read(handle, run)
                getattr(handle, method)()
        elif method == "set_generation_config":
            pipeline.set_generation_config(*arguments.values())
        else:
            self._conversation.note(method, *arguments.values())
            getattr(pipeline.get_tokenizer() if method == "set_chat_template" else pipeline, method)(
                *arguments.values()
            )

    def _ask(self, call: Call) -> None:
        setup, pipeline, number = self._setup, self._pipeline, len(self._results)
        backend = building.asked_backend(setup.kind, setup.device, setup.properties)
        run, scores = Run(setup.kind, number, setup.model, setup.device, backend), list[float]()
        self._bench.reached(number, 0)
        earlier = getattr(pipeline, "last_run", None)
        try:
            if call.method == "add_request":
                handle = pipeline.add_request(call.arguments["request_id"], *self._live(call).args)
                self._handles[number] = handle, run
                self._added.append(number)
            else:
                run, scores = self._generate(self._ending_alike(call), call.arguments.get("clock", ""), run)
        except (RuntimeError, ValueError, TypeError) as error:
            # A tapped pipeline may have recorded the start of the call already.
            run = last if (last := getattr(pipeline, "last_run", None)) is not earlier and last else run
            run.error = native_reason(error)
        self._results.append((run, scores))

    def _live(self, call: Call, **settings: Any) -> LiveCall:
        """Return a call with GenAI's objects, and with these settings changed."""
        config = call.arguments.get("generation_config")
        if isinstance(config, list):
            call = call.changed(generation_config=[one.changed(**settings) for one in config])
        else:
            call = call.changed(generation_config=config.changed(**settings)) if config else call.changed(**settings)
        overruled = dict.fromkeys(settings) if config else {}
        arguments = self._revive(call.changed(clock=None, **overruled).arguments)
        given = [arguments.pop(key) for key in ("inputs", "generation_config") if key in arguments]
        return LiveCall(call.method, tuple(given), arguments)

    def _ending_alike(self, call: Call) -> LiveCall:
        """Return the call so that it ends where the script's did, also if GenAI ran ahead of the script's streamer."""
        live, streamer = self._live(call), call.arguments.get("streamer", Native("")).fields
        if "reply" not in streamer or "structured_output" in (settings := live.settings(self._pipeline)):
            return live
        tokens, limit = streamer["reply"], settings["max_new_tokens"]
        stops = () if settings["ignore_eos"] else settings["stop_token_ids"] or self._own_stops()
        if isinstance(tokens, str):
            measuring = Measuring(self._pipeline.get_tokenizer().decode, tokens, stops, limit)
            trial = self._live(call, **ENDLESS).with_streamer(measuring)
            # The class's own method, so that a tapped pipeline does not count a run.
            getattr(genai, self._setup.kind).generate(self._pipeline, *trial.args, **trial.kwargs)
            tokens = measuring.tokens
        if not tokens or (streamer["status"] == "CANCEL" and len(tokens) < limit and tokens[-1] not in stops):
            return live
        count = min(len(tokens), limit)
        ended = self._live(call, max_new_tokens=count, min_new_tokens=min(settings["min_new_tokens"], count))
        return ended.with_streamer(None)

    def _own_stops(self) -> set[int]:
        return self._pipeline.get_config().stop_token_ids if hasattr(self._pipeline, "get_config") else set()

    def _generate(self, call: LiveCall, clock: str, run: Run) -> tuple[Run, list[float]]:
        pipeline, settings = self._pipeline, call.settings(self._pipeline)
        prompts = self._conversation.prompts(call.inputs, settings["apply_chat_template"], clock)
        in_chat = self._conversation.messages is not None or call.has_history
        if not (in_chat or can_stream(call, settings, len(prompts)) or isinstance(prompts[0], list)):
            call = with_ids(pipeline, call, prompts)
        replies = generate(pipeline, pipeline.generate, call, len(prompts), partial(self._bench.reached, run.number))
        if not replies.cancelled:
            self._conversation.answered(prompts[0], replies.texts[0], None)
        run = getattr(pipeline, "last_run", run)
        fed = [one.prompt_ids for one in run.sequences] + [[]] * len(prompts)
        run.sequences = [Tokens(ids, tokens) for ids, tokens in zip(fed, replies.tokens or (), strict=False)]
        run.text = replies.texts
        run.generation = run.generation | ({OTHERS: replies.others} if any(replies.others) else {})
        if hasattr(call.streamer, "seen"):
            run.generation = run.generation | {STREAMED: "".join(call.streamer.seen)}
        return run, replies.scores

    def _read(self, handle: Any, run: Run) -> None:
        """Note what a request has generated so far. `read_all` would wait for one that is running."""
        found: dict[int, tuple[list[int], float]] = {}
        while handle.can_read():
            running = handle.get_status() == genai.GenerationStatus.RUNNING
            for number, one in enumerate(handle.read().values() if running else handle.read_all()):
                found[number] = [*found.get(number, ([], 0.0))[0], *one.generated_ids], one.score
        (tokens, text, score), *others = (
            spelt(self._pipeline.get_tokenizer(), *one) for one in found.values() or [([], 0.0)]
        )
        run.sequences, run.text = [Tokens([], tokens or [])], [text]
        run.generation = run.generation | ({OTHERS: [others]} if others else {})
        self._results[run.number][1][:] = [] if score is None else [score]

    def _steps(self, count: int | None) -> None:
        """Step this often, or until every request has ended."""
        done = 0
        while self._added and done != count and self._pipeline.has_non_finished_requests():
            self._bench.reached(self._added[-1], done)
            try:
                self._pipeline.step()
            except RuntimeError as error:
                for handle, run in self._handles.values():
                    if handle.get_status() == genai.GenerationStatus.RUNNING:
                        run.error = native_reason(error)
                        handle.stop()
                return
            done += 1
