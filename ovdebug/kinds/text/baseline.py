"""GenAI's baseline for a setup: its device, precisions and backend, and none of its features."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.channel import WorkerDied
from ovdebug.experiments.data import STEPPER, Native, Setup, Workload
from ovdebug.experiments.describing import Describer, defaults
from ovdebug.experiments.documents import digest
from ovdebug.experiments.lab import Lab
from ovdebug.experiments.reviving import Reviver
from ovdebug.graph.ir import Graph
from ovdebug.graph.language import require_language_model
from ovdebug.graph.states import is_hybrid
from ovdebug.kinds.text.needs import Needs
from ovdebug.kinds.text.own_files import OwnFiles
from ovdebug.kinds.text.requests import Answer, Request, answers
from ovdebug.models.exports import MAIN_IR, Export, find_export
from ovdebug.models.gguf import FIRST_THAT_SAVES, convert_gguf, is_gguf
from ovdebug.releases.release import Release
from ovdebug.runners.devices import FULL_PRECISION, PIPELINE_PROPERTIES, has_taps
from ovdebug.runners.pipelines.building import asked_backend
from ovdebug.runners.prompts import encode_prompt, is_partly_masked
from ovdebug.runners.window import Window
from ovdebug.tokens.chat import Chat
from ovdebug.tokens.vocabulary import Vocabulary
from ovdebug.traces.trace import Trace

FEATURES = ("scheduler_config", "draft_model", "prompt_lookup", "adapters", "CACHE_DIR", "enable_save_ov_model")
FOLLOWING = "Reading the model's logits for these tokens"
LOADING = "Loading the tokenizer"
PLAIN_SCHEDULER = {"enable_prefix_caching": False, "max_num_batched_tokens": sys.maxsize}
# What `LLMPipeline` schedules with unless it is told otherwise.
_DEFAULT_SCHEDULER = Native("SchedulerConfig", PLAIN_SCHEDULER | {"enable_prefix_caching": True})


@dataclass(frozen=True, eq=False)
class Baseline:
    """`pipeline` generates. `follower` gives logits: it is the same, tapped, or a stepper where taps cannot run."""

    lab: Lab
    export: Export
    graph: Graph
    needs: Needs
    tokenizer: Any
    # The generation settings that the model comes with.
    own: dict[str, Any]
    pipeline: Setup
    follower: Setup
    adapters: Native | None
    # The subject's.
    release: Release | None
    # None is for a tokenizer of the script's own.
    files: OwnFiles | None
    # The ids that GenAI has fed for a text, with and without the template.
    _fed: dict[tuple[str, bool], list[int]] = field(default_factory=dict, init=False)

    @property
    def tapped(self) -> bool:
        return self.follower.kind != STEPPER

    @property
    def asked_backend(self) -> str | None:
        return asked_backend(self.pipeline.kind, self.pipeline.device, self.pipeline.properties)

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.tokenizer)

    def changed(self, **properties: Any) -> "Baseline":
        return replace(self, pipeline=self.pipeline.changed(**properties), follower=self.follower.changed(**properties))

    def ids(self, request: Request) -> list[int]:
        """Return the ids that the subject's own release makes of a prompt."""
        prompt, templated = request.prompt, request.settings["apply_chat_template"]
        if self.pipeline.release is None or isinstance(prompt, list):
            return encode_prompt(self.tokenizer, prompt, templated)
        tokenizing = replace(self.pipeline, properties={}).changed(tokenizer=self.pipeline.properties.get("tokenizer"))
        return self.lab.compute("Encoding a prompt", _encode, tokenizing, prompt, templated)

    def fed_ids(self, request: Request, tokens: Sequence[int] = (0,)) -> list[int]:
        """Return the ids that GenAI itself feeds, where a tap can show them. It is made to take `tokens` after them."""
        if not (self.tapped and isinstance(text := request.prompt, str)):
            return self.ids(request)
        if (key := (text, request.settings["apply_chat_template"])) not in self._fed:
            workload = Workload.of("generate", inputs=text, apply_chat_template=key[1])
            self._fed[key] = []
            try:
                trace = self.lab.run(FOLLOWING, self.follower, workload, taps=(), follow=[*tokens])
            except WorkerDied:
                raise
            except OvdebugError:  # A text that GenAI cannot answer shows in the user's own call.
                return self.ids(request)
            self._fed[key] = trace.prompt_ids
            # Only the installed release's mask can be seen here.
            if self.pipeline.release is None and not is_partly_masked(self.tokenizer, *key):
                earlier = _followed(self.lab, self.follower, _after(trace.prompt_ids), 0)
                earlier.append((workload, [*tokens], trace.folder))
        return self._fed[key] or self.ids(request)

    def window(self, request: Request) -> Window | None:
        """Return what a reference records of a request's prompt."""
        return self.needs.window(len(self.ids(request)))

    def generate(self, request: Request, **changes: Any) -> Trace:
        """Make the request alone, in a pipeline that has seen no other. A conversation goes in as its ids."""
        inputs = request.prompt if isinstance(request.prompt, str) else np.array([self.ids(request)], np.int64)
        setup = self.pipeline.changed(adapters=request.adapters and self.adapters)
        taps = () if self.tapped else None
        return self.lab.run("Running the baseline", setup, request.alone(inputs, **changes), taps=taps)

    def answer(self, request: Request, **changes: Any) -> Answer:
        return self.without_echo(request, answers(self.generate(request, **changes))[0][0])

    def without_echo(self, request: Request, answer: Answer) -> Answer:
        if not (request.settings["echo"] and answer.tokens):
            return answer
        others = tuple(self.without_echo(request, one) for one in answer.others)
        return replace(answer, tokens=request.without_echo(answer.tokens, self.ids(request)), others=others)

    def follow(self, request: Request, tokens: list[int]) -> Trace:
        """Return a trace with the logits of each step, when the request is made to take these tokens."""
        setup, ids = self.follower, self.ids(request)
        if request.adapters:
            # A stepper has no adapters, so off the CPU the CPU's pipeline follows.
            setup = setup if self.tapped else Setup("LLMPipeline", setup.model, "CPU", FULL_PRECISION)
            setup = setup.changed(adapters=self.adapters)
        else:
            self.fed_ids(request, tokens)  # One reading of the prompt then gives both its ids and these logits.
        return follow_ids(self.lab, FOLLOWING, setup, ids, tokens, adapters=request.adapters)


def scheduler_of(setup: Setup) -> Native:
    """Return the scheduler that a setup has under paged attention."""
    default = _DEFAULT_SCHEDULER if setup.kind == "LLMPipeline" else Native("SchedulerConfig")
    return setup.properties.get("scheduler_config", default)


def follow_ids(
    lab: Lab,
    doing: str,
    setup: Setup,
    ids: list[int],
    tokens: list[int],
    attempt: int = 0,
    adapters: Native | None = None,
) -> Trace:
    """Return a trace with the logits before each token. It may go on, where a longer reply began the same way."""
    earlier = _followed(lab, setup, workload := _after(ids, adapters), attempt)
    fitting = ((asked, one) for asked, one, folder in earlier if leads_to(one, tokens) and folder.is_dir())
    workload, tokens = next(fitting, (workload, tokens))
    trace = lab.run(doing, setup, workload, taps=(), follow=tokens, attempt=attempt)
    if all(folder != trace.folder for *_, folder in earlier):
        earlier.append((workload, tokens, trace.folder))
    return trace


def _after(ids: list[int], adapters: Native | None = None) -> Workload:
    return Workload.of("generate", inputs=ids, adapters=adapters)


def _followed(lab: Lab, setup: Setup, workload: Workload, attempt: int) -> list[tuple[Workload, list[int], Path]]:
    return lab.followed.setdefault(digest((setup, workload, attempt, lab.trusted)), [])


def leads_to(longer: Sequence[int], tokens: Sequence[int]) -> bool:
    """Whether a model that takes the longer reply is fed all that these tokens follow from."""
    return len(tokens) <= len(longer) and longer[: len(tokens) - 1] == tokens[:-1]


def logits_of(trace: Trace, steps: Sequence[object]) -> Iterator[np.ndarray]:
    return (trace[step, "logits"][0, -1].astype(np.float32) for step in range(len(steps)))


def open_baseline(lab: Lab, setup: Setup, name: str, portable: bool) -> Baseline:
    """Read the model's files. The worker tries the tokenizer first, since one of another release can crash."""
    release, gguf = setup.release, Path(setup.model) if is_gguf(Path(setup.model)) else None
    if gguf and release and release.number < FIRST_THAT_SAVES:
        setup = replace(setup, release=None)  # That release cannot save what it reads, so the installed one reads it.
    trying = Setup("LLMPipeline", setup.model, release=setup.release)
    model, loadable = lab.compute(LOADING, try_model, trying)
    if setup.release:
        loadable = lab.compute(LOADING, try_model, Setup("LLMPipeline", model))[1]
    export = replace(find_export(Path(model)), name=name, gguf=gguf)
    loaded = replace(export, folder=Path(loadable))
    graph = Graph.read(export.xml)
    require_language_model(graph)
    if export.xml.name != MAIN_IR:
        raise OvdebugError(f"LLMPipeline reads {MAIN_IR}, not {export.xml.name}. Give a folder that has it.")
    tokenizer = Reviver(lab.kept)(setup.properties.get("tokenizer")) or loaded.tokenizer
    backend = asked_backend(setup.kind, setup.device, setup.properties)
    pipeline = replace(setup, kind="LLMPipeline", model=str(export.xml)).changed(**dict.fromkeys(FEATURES))
    pipeline = pipeline.changed(generation_config=None)
    if backend != asked_backend(pipeline.kind, pipeline.device, pipeline.properties):
        pipeline = pipeline.changed(ATTENTION_BACKEND=backend)
    tapped = has_taps(setup.device, setup.release) and not portable
    if tapped and is_hybrid(graph) and not scheduler_of(setup).fields.get("enable_prefix_caching"):
        # A hybrid's states take another path without prefix caching, so that is part of what runs the model.
        pipeline = pipeline.changed(scheduler_config=Native("SchedulerConfig", PLAIN_SCHEDULER))
    stepper = replace(pipeline, kind=STEPPER).changed(**dict.fromkeys(PIPELINE_PROPERTIES))
    # Left to itself, GenAI takes paged attention where it can, and so does the stepper that stands in for it.
    stepper = stepper.changed(ATTENTION_BACKEND=None if backend == "SDPA" else "PA")
    follower = pipeline if tapped else stepper
    own = Describer().fields(loaded.generation_config())
    if isinstance(given := setup.properties.get("generation_config"), Native):
        own = defaults("GenerationConfig") | given.fields
        if own["eos_token_id"] == -1 and (end := tokenizer.get_eos_token_id()) >= 0:
            own |= {"eos_token_id": end, "stop_token_ids": {*own["stop_token_ids"], end}}
    adapters = setup.properties.get("adapters")
    files = None if "tokenizer" in setup.properties else OwnFiles(export, tokenizer)
    return Baseline(lab, export, graph, Needs(graph), tokenizer, own, pipeline, follower, adapters, release, files)


def try_model(bench: Bench, setup: Setup, attempt: int = 0) -> tuple[str, str]:
    """Return the model's IR, which for a GGUF file is made in the scratch folder, and the folder that GenAI loads."""
    model = setup.model
    if is_gguf(Path(model)):
        folder = Path(tempfile.mkdtemp(prefix="gguf-", dir=bench.scratch))
        convert_gguf(Path(model), folder)
        model = str(folder / MAIN_IR)
    if (export := bench.export(model)).has_tokenizer:
        export.tokenizer.decode(encode_prompt(export.tokenizer, "a", False))
    return model, str(export.loadable)


def _encode(bench: Bench, setup: Setup, prompt: str | Chat, templated: bool) -> list[int]:
    own = Reviver(bench.kept)(setup.properties.get("tokenizer"))
    return encode_prompt(own or bench.export(setup.model).tokenizer, prompt, templated)
