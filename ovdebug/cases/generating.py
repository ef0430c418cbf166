"""Writing down optimum-intel's `generate`, which is transformers', and the conversations that its ids came from."""

import inspect
import json
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from transformers import GenerationConfig, GenerationMixin, PreTrainedTokenizerBase

from ovdebug.cases.folder import BUILD, Entry
from ovdebug.cases.inferences import Generating, InferenceListener
from ovdebug.cases.recording import Recording, failed
from ovdebug.runners.patching import patch, script_line
from ovdebug.tokens.chat import Chat
from ovdebug.tokens.clock import now, reads_clock

# These mean the same in GenAI.
_SETTINGS = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size"),
    *("num_beams", "min_new_tokens", "max_new_tokens", "max_length", "eos_token_id", "stop_strings"),
)
# These change which token is chosen, in ways that ovdebug does not follow.
_OTHER_SETTINGS = (
    *("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h", "penalty_alpha", "dola_layers", "guidance_scale"),
    *("bad_words_ids", "force_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens", "min_length"),
    *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "watermarking_config"),
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size"),
)
_OTHER_ARGUMENTS = ("logits_processor", "prefix_allowed_tokens_fn", "custom_generate")
_REMEMBERED = 64


class GenerateListener:
    def __init__(self, recording: Callable[[], Recording], inferences: InferenceListener) -> None:
        self._recording, self._inferences = recording, inferences
        # The latest conversations, each with its tokenizer and the text that the template made of it.
        self._rendered = deque[tuple[Chat, Any, str]](maxlen=_REMEMBERED)

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            patch(stack, GenerationMixin, "generate", self._generate)
            patch(stack, PreTrainedTokenizerBase, "apply_chat_template", self._render)
            yield

    def _render(self, name: str, original: Callable[..., Any], tokenizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(tokenizer, *args, **kwargs)
        # A conversation that is no plain JSON is judged by its ids alone.
        with self._recording().own_work(), suppress(TypeError, ValueError):
            given = inspect.signature(original).bind(tokenizer, *args, **kwargs).arguments
            if any(map(given.get, ("chat_template", "continue_final_message", "documents"))):
                return result
            context, every = given.get("kwargs", {}), given["conversation"]
            own = {key: given[key] for key in ("tools", "add_generation_prompt") if key in given}
            clock = now() if reads_clock(str(tokenizer.chat_template)) else ""
            for messages in every if isinstance(every[0], list | tuple) else [every]:
                if messages[-1]["role"] != "assistant":
                    text = original(tokenizer, messages, **own, **context, tokenize=False)
                    parts = json.loads(json.dumps([messages, given.get("tools") or [], context]))
                    self._rendered.append((replace(Chat(*parts), clock=clock), tokenizer, text))
        return result

    def _generate(self, name: str, original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
        recording, call = self._recording(), None
        if recording.is_on and any(kind.__module__.startswith("optimum.intel.") for kind in type(model).__mro__):
            with recording.own_work():
                given = inspect.signature(original).bind_partial(model, *args, **kwargs).arguments
                call = Generating(Entry(-1, "generate", self._described(model, given), line=script_line()))
        if call is None:
            return original(model, *args, **kwargs)
        try:
            with self._inferences.during(call):
                result = original(model, *args, **kwargs)
        except BaseException as error:
            with recording.own_work():
                _complete(recording, model, call, failed(call.entry, error))
            raise
        with recording.own_work():
            rows = getattr(result, "sequences", result)
            rows = rows.tolist() if call.has_run and hasattr(rows, "tolist") else None
            _complete(recording, model, call, replace(call.entry, finished=True, result=rows))
        return result

    def _described(self, model: Any, given: dict[str, Any]) -> dict[str, Any]:
        keywords, passed = given.get("kwargs", {}), given.get("generation_config")
        ids = given["inputs"] if given.get("inputs") is not None else keywords.get("input_ids")
        if getattr(ids, "ndim", 0) != 2 or ids.is_floating_point():
            return {}
        try:
            config = model._prepare_generation_config(passed, **keywords)[0]
        except (ValueError, TypeError):  # `generate` is about to raise the same.
            return {}
        settings = {key: value for key in _SETTINGS if (value := getattr(config, key, None)) is not None}
        passed_on = passed.to_diff_dict() if isinstance(passed, GenerationConfig) else {}
        chosen = {key for key, value in (passed_on | keywords).items() if value is not None}
        lengths = ("max_new_tokens", "max_length")
        if not any(key in chosen or key in model.generation_config.to_diff_dict() for key in lengths):
            settings["default_length"] = not given.get("stopping_criteria") and not settings.get("stop_strings")
        others = [key for key in _OTHER_SETTINGS if _is_set(key, getattr(config, key, None))]
        mask, pad = keywords.get("attention_mask"), config.pad_token_id
        filler = next(iter(np.ravel(settings.get("eos_token_id", ()) if pad is None else pad).tolist()), None)
        rows = [row if mask is None or mask.shape != ids.shape else row[mask[at] != 0] for at, row in enumerate(ids)]
        return {
            "prompts": [row.tolist() for row in rows],
            "width": ids.shape[1],
            # A row of a batch that these stop is filled up with this token.
            "filler": filler if given.get("stopping_criteria") or settings.get("stop_strings") else None,
            "chats": [self._chat_of(row.tolist()) for row in rows],
            "settings": json.loads(json.dumps(settings, default=lambda value: value.tolist())),
            "given": [key for key in _SETTINGS if key in chosen],
            "others": others + [key for key in _OTHER_ARGUMENTS if given.get(key)],
        }

    def _chat_of(self, ids: list[int]) -> Chat | None:
        """Return the conversation whose text these ids spell, whole or cut, but for special tokens and spaces."""

        def letters(tokenizer: Any, tokens: list[int]) -> str:
            return "".join(tokenizer.decode(tokens, skip_special_tokens=True).split())

        cut = None
        for chat, tokenizer, text in reversed([*self._rendered]):
            if all(0 <= one < len(tokenizer) for one in (min(ids, default=0), max(ids, default=0))):
                fed, whole = letters(tokenizer, ids), letters(tokenizer, tokenizer.encode(text))
                if fed == whole:
                    return chat
                cut = cut or (chat if fed and (whole.startswith(fed) or whole.endswith(fed)) else None)
        return cut


def _is_set(key: str, value: Any) -> bool:
    is_factor = key in ("typical_p", "guidance_scale", "encoder_repetition_penalty")
    return value not in (None, 1) if is_factor else bool(value) or (key.endswith("_id") and value is not None)


def _complete(recording: Recording, model: Any, call: Generating, entry: Entry) -> None:
    """A call in which no language model ran is written as that of a pipeline which is not replayed."""
    if not call.has_run:
        built = {"kind": type(model).__name__, "model": "", "device": "", "properties": {}}
        entry = replace(entry, pipeline=recording.new_pipeline())
        recording.write(Entry(entry.pipeline, BUILD, built, finished=True))
    recording.write_whole(entry, call.number)
