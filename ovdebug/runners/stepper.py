"""Generation, one token at a time."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from operator import index as as_index
from typing import Any, NamedTuple

import numpy as np

from ovdebug.checks.judge import is_whole_state
from ovdebug.errors import OvdebugError, TapWarning
from ovdebug.files import StrPath
from ovdebug.graph.ir import Graph
from ovdebug.graph.language import fed_length, require_language_model
from ovdebug.graph.layers import Point, choose, find_layers, group
from ovdebug.graph.states import find_states
from ovdebug.graph.weights import narrowest_weights
from ovdebug.models.exports import Export, find_export
from ovdebug.runners import static
from ovdebug.runners.decoder import Decoder
from ovdebug.runners.devices import check_device, check_prompt_fits, describe_build, has_taps, is_npu, under_emulation
from ovdebug.runners.emitter import Emitter
from ovdebug.runners.fronts import front_of
from ovdebug.runners.history import FedPass, History
from ovdebug.runners.media import listed
from ovdebug.runners.paged import NoPagedForm, PagedDecoder
from ovdebug.runners.pipelines.building import asked_backend
from ovdebug.runners.prompts import check_prompt, encode_prompt, non_greedy, settings_text
from ovdebug.runners.step import Step, added_text
from ovdebug.tensors.convert import conform
from ovdebug.tensors.view import View
from ovdebug.text import listing
from ovdebug.tokens.chat import Chat
from ovdebug.tokens.logits import best_token
from ovdebug.tokens.vocabulary import Vocabulary, token_ids
from ovdebug.traces.event import Hook, Rows, Run, Tokens, as_hooks, finish
from ovdebug.traces.patterns import KV_PARTS, Patterns, as_patterns, kv_name


class KeysAndValues(NamedTuple):
    """One block's cache, each [batch, heads, tokens, head size]."""

    key: np.ndarray
    value: np.ndarray


class Stepper:
    """Runs a stateful LLM export greedily, one token at a time, as `LLMPipeline` does with the SDPA backend.

    With `ATTENTION_BACKEND="PA"` it runs the paged form of the model instead, whose cache cannot be read.

    `taps` are patterns of the layers that `hooks` see besides inputs and logits. `portable` reaches them with
    built-in ops only, as on a GPU. `emulate` rounds every module's output to "f16" or "bf16". `weights` is the format
    in which a Hugging Face id is exported. Other keywords are OpenVINO properties.
    """

    def __init__(
        self,
        model: Export | StrPath,
        device: str = "CPU",
        *,
        taps: Patterns = (),
        hooks: Hook | Iterable[Hook] = (),
        portable: bool = False,
        emulate: str | None = None,
        weights: str | None = None,
        **properties: Any,
    ) -> None:
        self.hooks = list(as_hooks(hooks))
        self.device, properties = check_device(device, properties), under_emulation(properties, emulate)
        if "scheduler_config" in properties:
            raise OvdebugError("The stepper has no scheduler. Use open_pipeline, or `ovdebug run --pipeline`.")
        backend = asked_backend("LLMPipeline", self.device, properties) or "SDPA"
        if refused := [key for key in ("adapters", "draft_model") if key in properties]:
            raise OvdebugError(f"The stepper takes no {refused[0]}. Use open_pipeline.")
        self.export = find_export(model, weights)
        if (front := front_of(self.export, self.device, properties)) and backend == "PA":
            raise OvdebugError(f"The stepper runs a {front.kind} with SDPA only. Use open_pipeline, or `ovdebug run`.")
        self._front, graph = front, Graph.read(front.xml if front else self.export.xml)
        if not (front and graph.is_stateful):
            require_language_model(graph)
        self.graph, self.tokenizer = graph, self.export.tokenizer
        self.vocabulary = Vocabulary.of(self.tokenizer)
        self.config = self.export.generation_config()
        self.stop_token_ids = frozenset(self.config.stop_token_ids)
        taps = as_patterns(taps)
        known = find_layers(graph) if taps else []
        chosen = choose(known, taps)
        self.layers = [layer.name for layer in chosen]
        self._given = properties
        self._cache_reader: Decoder | None = None
        self._edit(graph)
        is_static = is_npu(self.device) and bool(chosen)
        reads_states = backend == "SDPA" and not is_static
        self._states = [layer.name for layer in chosen if layer.kind == "state" and reads_states]
        self._points = group(layer for layer in chosen if layer.name not in self._states)
        if is_static and not emulate:
            self._decoder: Decoder = static.StaticDecoder(graph, self._points, self.device, properties)
        else:
            form = PagedDecoder if backend == "PA" else Decoder
            self._decoder = form(graph, self._points, self.device, properties, portable=portable, emulate=emulate)
        self.properties = self._decoder.properties
        self._emitter = Emitter(self.hooks, Run("stepper", -1, self.export.name, self.device, backend))
        self.run.properties, self.run.weights, self.run.emulate = self.properties, narrowest_weights(graph), emulate
        self.run.taps = list(taps)
        self.run.build = describe_build(self.device, self.layers, portable or not has_taps(self.device))
        self.run.generation = {"stop_token_ids": sorted(self.stop_token_ids)}
        if is_static:
            self._emitter.warn(static.NOTE)
        self.run.notes += [front.note] if front else []
        stop_strings = {"stop_strings": sorted(self.config.stop_strings)} if self.config.stop_strings else {}
        if settings := non_greedy(self.config) | stop_strings:
            self._emitter.warn(
                f"The stepper is greedy, but generation_config.json sets {settings_text(settings)}, "
                "so GenAI may choose other tokens.",
                TapWarning,
            )
        self.steps: list[Step] = []
        self._history = History(self._decoder)
        self._sequence = Tokens([])
        self._busy = self._stale = False

    @property
    def run(self) -> Run:
        """What the events of the current generation say of it."""
        return self._emitter.run

    @property
    def notes(self) -> list[str]:
        return self.run.notes

    @property
    def prompt_ids(self) -> list[int]:
        return list(self._sequence.prompt_ids)

    @property
    def tokens(self) -> list[int]:
        """The tokens generated so far."""
        return list(self._sequence.tokens)

    @property
    def text(self) -> str:
        """The reply so far, as GenAI decodes it."""
        return self.tokenizer.decode(self.tokens) if self.steps else ""

    @property
    def finished(self) -> bool:
        """Whether the last token was a stop token. Stepping on is allowed."""
        return bool(self.steps) and self.steps[-1].is_stop

    def start(
        self,
        prompt: Any = None,
        *,
        chat_template: bool | None = None,
        images: Any = (),
        audio: Any = None,
        generation: Mapping[str, Any] | None = None,
    ) -> "Stepper":
        """Begin with a text, which gets the chat template as in GenAI, or with ids, which are fed as they are.

        A vision-language model also takes `images`, and Whisper takes `audio` alone, as files or as arrays. For those
        two, `generation` has the arguments of `generate` that shape the prompt, such as Whisper's language.
        """
        self._require_idle()
        templated = self.config.apply_chat_template if chat_template is None else chat_template
        if self._front:
            self._front.start(prompt, listed(images), audio, {"apply_chat_template": templated, **(generation or {})})
            ids = self._front.ids
        elif prompt is None or listed(images) or audio is not None or generation:
            raise OvdebugError(f"{self.export.name} is a model for text alone. Give it a prompt and nothing else.")
        elif isinstance(prompt, str | Chat):
            if isinstance(prompt, str):
                check_prompt(prompt)
            ids = encode_prompt(self.tokenizer, prompt, templated)
        else:
            ids = [self._checked(token_id) for token_id in token_ids(prompt)]
        if not ids:
            raise OvdebugError("The prompt is empty. Give some text or ids.")
        check_prompt_fits(self.device, self._given, len(ids))
        self._decoder.truncate(0)
        self.steps, self._history, self._stale = [], History(self._decoder), False
        self._begin_run(Tokens(ids), prompt if isinstance(prompt, str) else None)
        return self

    def step(self, force: int | str | None = None) -> Step:
        """Run one step and take the likeliest token, or `force`: an id or one token's text.

        When a hook raises, the step has not happened and can be run again.
        """
        self._require_idle()
        if not self._sequence.prompt_ids:
            raise OvdebugError("There is no prompt yet. Call `start` first.")
        forced = None if force is None else self.token_id(force)
        if self._stale:
            self._restore()
        self._busy = self._stale = True
        try:
            fed, logits = self._forward()
        finally:
            self._busy = False
        best = self._front.best(logits, len(self.steps)) if self._front else best_token(logits)
        token = best if forced is None else forced
        is_stop = token in self.stop_token_ids and not self.config.ignore_eos
        text = added_text(self.vocabulary, self._sequence.tokens, token)
        step = Step(len(self.steps), token, text, logits, force is not None, is_stop, self.vocabulary)
        self._history.passes.append(fed)
        self._sequence.tokens.append(token)
        self.steps.append(step)
        self._stale = False
        return step

    def generate(self, max_new_tokens: int) -> Iterator[Step]:
        """Step until a stop token, or for this many steps."""
        for _ in range(max_new_tokens):
            if self.finished:
                return
            yield self.step()

    def rewind(self, n: int = 1) -> None:
        """Undo the last `n` steps. What follows is a new run to the hooks."""
        self._require_idle()
        if not 0 <= n <= len(self.steps):
            raise OvdebugError(f"Cannot go back {n} steps: {len(self.steps)} have been taken.")
        if n:
            del self.steps[-n:]
            self._stale = True
            self._begin_run(Tokens(self.prompt_ids, self.tokens[:-n]), self.run.prompt)

    def kv(self, layer: int) -> KeysAndValues:
        """Return one block's cached keys and values: those of the prompt and of every token but the last."""
        self._require_idle()
        if not self.steps:
            raise OvdebugError("The cache is empty until the first step has run.")
        names = [kv_name(layer, "key"), kv_name(layer, "value")]
        known = [state.name for state in find_states(self.graph)]
        if names[0] not in known and (whole := [name for name in known if is_whole_state(name)]):
            keyed = sorted(int(name.split(".")[1]) for name in known if name.endswith(".key"))
            raise OvdebugError(
                f"Block {layer} has no KV cache. These have: {listing(keyed, 12)}. Tap 'kv.**' for the other states, "
                f"such as {min(whole)}."
            )
        if names[0] not in known:
            raise OvdebugError(f"The KV cache has no layer {layer}. It has {len(known) // 2}, counted from 0.")
        if self._stale:
            self._restore()
        source = self._replayed_cache() if is_npu(self.device) and not {*names} <= {*self.layers} else self._decoder
        return KeysAndValues(*source.cache(names).values())

    def assign_kv(self, layer: int, key: Any = None, value: Any = None) -> None:
        """Replace one block's cached keys, values or both, in the shape that `kv` gives.

        The next steps read them, as the cache's type rounds them. Undoing the last step undoes this too.
        """
        if key is None and value is None:
            raise OvdebugError("Nothing was assigned: give `key`, `value` or both.")
        if is_npu(self.device):
            raise OvdebugError("The NPU's cache cannot be assigned. Assign the projection that feeds it, in a hook.")
        changes = {}
        for part, own, given in zip(KV_PARTS, self.kv(layer), (key, value), strict=True):
            if given is not None:
                changes[kv_name(layer, part)] = own, np.array(conform(given, View.of_array(own).element, own.shape))
        for name, (own, new) in changes.items():
            self._history.assign_cache(name, own, new)

    def token_id(self, token: int | str) -> int:
        """Return the id of a token that is given by its id or by its exact text."""
        if not isinstance(token, str):
            return self._checked(as_index(token))
        if len(ids := self.ids_of(token)) > 1:
            pieces = " ".join(map(self.vocabulary.label, ids))
            raise OvdebugError(f"{token!r} is not one token, but {pieces}. Give one token or its id.")
        return ids[0]

    def ids_of(self, text: str) -> list[int]:
        """Return tokens that spell exactly this text."""
        if (found := self.vocabulary.find(text)) is not None:
            return [found]
        ids = token_ids(self.tokenizer.encode(text, add_special_tokens=False)) if text else []
        if not ids or self.vocabulary.text(ids) != text:
            pieces = " ".join(map(self.vocabulary.label, ids)) or "nothing"
            raise OvdebugError(f"{text!r} is not one token, but {pieces}, which spell another text. Give ids.")
        return ids

    def close(self) -> None:
        """Tell the hooks that the run is over. A check that compared nothing raises here."""
        self.run.text = self.text
        finish(self.hooks)

    def __enter__(self) -> "Stepper":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()

    def _edit(self, graph: Graph) -> None:
        """Lets a subclass change the model before it is tapped and compiled."""

    def _forward(self) -> tuple[FedPass, np.ndarray]:
        emitter, start = self._emitter, self._decoder.length
        emitter.step, emitter.assigned = len(self.steps), False
        ids = self._sequence.tokens[-1:] or self._sequence.prompt_ids
        feed = self._front.feed(ids[0] if self.steps else None, start) if self._front else self._decoder.feed(ids)
        end = start + fed_length(feed)
        if (limit := self.export.context_length) and end > limit:
            emitter.warn(f"The sequence is longer than the {limit} positions that the model was made for.")
        rows = Rows(0, tuple(range(start, end)), tuple(ids))
        for name, values in feed.items():
            if (changed := emitter.send("input", name, values, rows)) is not None:
                feed[name] = changed
                rows = replace(rows, token_ids=tuple(changed[0].tolist())) if name == "input_ids" else rows

        fed, replays = FedPass(feed, {}, {}), not self._decoder.can_truncate

        def visit(point: Point, values: np.ndarray) -> np.ndarray | None:
            if (changed := emitter.send_point(point, values, rows)) is not None and replays:
                fed.layers[point] = changed.copy()
            return changed

        logits = self._decoder.forward(feed, visit if self._points else None)
        for name, cached in self._decoder.cache(self._states).items() if self._states else ():
            new, whose = (cached, Rows()) if is_whole_state(name) else (cached[:, :, start:].copy(), rows)
            if (changed := emitter.send("state", name, new, whose)) is not None:
                self._history.set_state(name, cached, changed)
                fed.states.update({name: changed} if replays else {})
        if not self.steps:
            emitter.report_silent(self._points)
        if emitter.assigned:
            self._history.note_assignment(len(self.steps))
        last = Rows(0, (end - 1,), (rows.token_ids or ())[-1:])
        changed = emitter.send("output", "logits", logits, last, ends_step=True)
        return fed, (logits if changed is None else changed)[0, 0]

    def _restore(self) -> None:
        """Bring the cache back to the steps that stand, after a rewind or a step that failed."""
        del self._sequence.tokens[len(self.steps) :]
        self._history.go_back_to(len(self.steps))
        self._stale = False

    def _replayed_cache(self) -> Decoder:
        if self._history.assigned_at is not None and self._points:
            raise OvdebugError(f"After an assignment, {self.device} shows only a tapped cache. Add the tap 'kv.**'.")
        if self._cache_reader is None:
            graph = Graph.read(self.export.xml)
            points = group(layer for layer in find_layers(graph) if layer.kind == "state")
            self._cache_reader = static.StaticDecoder(graph, points, self.device, self._given)
            self._emitter.warn("The NPU's cache cannot be read. This one is recomputed by a static-shape copy.")
        self._cache_reader.truncate(0)
        ids = [token for fed in self._history.passes for token in fed.feed["input_ids"][0].tolist()]
        self._cache_reader.forward(self._cache_reader.feed(ids))
        return self._cache_reader

    def _begin_run(self, sequence: Tokens, prompt: str | list[str] | None) -> None:
        self._sequence, run = sequence, self.run
        self._emitter.run = replace(
            run, number=run.number + 1, prompt=prompt, text=None, notes=[*run.notes], sequences=[sequence]
        )

    def _checked(self, token_id: int) -> int:
        # The embedding would give zeros for such an id, without an error.
        size = self._decoder.vocabulary_size or len(self.vocabulary)
        if not 0 <= token_id < size:
            raise OvdebugError(f"The id {token_id} is outside the model's vocabulary, 0 to {size - 1}.")
        return token_id

    def _require_idle(self) -> None:
        if self._busy:
            raise OvdebugError("The stepper is in the middle of a step. A hook can use its event, not the stepper.")


def open_follower(model: Export, device: str, **options: Any) -> Stepper:
    """Return a stepper in a pipeline's stead. Where the paged form is asked for and cannot be had, it has SDPA."""
    try:
        return Stepper(model, device, **options)
    except NoPagedForm as error:
        options["ATTENTION_BACKEND"] = "SDPA"
        stepper = Stepper(model, device, **options)
        stepper.notes.append(f"Logits and layers are those of SDPA. {error}")
        return stepper
