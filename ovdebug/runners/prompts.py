"""Prompts and generation settings, as GenAI reads them."""

from collections.abc import Mapping
from typing import Any

from ovdebug.errors import OvdebugError, native_reason
from ovdebug.releases import genai
from ovdebug.tokens.chat import Chat, Prompt
from ovdebug.tokens.clock import at_time
from ovdebug.tokens.vocabulary import Vocabulary, token_ids

# The settings that make GenAI take another token than the likeliest, each with the value that does nothing.
NEUTRAL: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "min_new_tokens": 0,
}
# How many tokens are generated where the user does not say.
STEPS = 32
_SAMPLING = {"temperature": (1.0,), "top_p": (1.0,), "top_k": (0, 2**64 - 1)}
# Arguments that change how long the reply is or what shape it has, which a diagnosis decides itself.
_RESERVED = ("max_new_tokens", "max_length", "echo", "num_return_sequences")


def render_prompt(tokenizer: Any, prompt: Prompt, chat_template: bool) -> str | None:
    """Return a conversation, or a text as a user's turn, in the model's chat template; None where none applies."""
    if not isinstance(prompt, Chat):
        if not (isinstance(prompt, str) and chat_template and tokenizer.chat_template):
            return None
        prompt = Chat([{"role": "user", "content": prompt}])
    template = at_time(prompt.template or tokenizer.chat_template, prompt.clock) if prompt.clock else prompt.template
    try:
        # GenAI knows these two from 2025.4 on.
        extras = (prompt.tools or None, prompt.extra_context or None) if prompt.tools or prompt.extra_context else ()
        return tokenizer.apply_chat_template(prompt.messages, True, template, *extras)
    except RuntimeError as error:
        raise OvdebugError(f"The chat template failed: {native_reason(error)}. Try --no-chat-template.") from error


def encode_prompt(tokenizer: Any, prompt: Prompt, chat_template: bool = True) -> list[int]:
    """Return the ids that `LLMPipeline.generate(prompt)` feeds."""
    if isinstance(prompt, list):
        return prompt
    if isinstance(prompt, Chat) and prompt.ids is not None:
        return prompt.ids
    return token_ids(_encoded(tokenizer, prompt, chat_template))


def is_partly_masked(tokenizer: Any, text: str, chat_template: bool) -> bool:
    """Whether the tokenizer's attention mask hides some tokens, so that a text is another input than its ids."""
    return not _encoded(tokenizer, text, chat_template).attention_mask.data.all()


def _encoded(tokenizer: Any, prompt: str | Chat, chat_template: bool) -> Any:
    rendered = render_prompt(tokenizer, prompt, chat_template)
    return tokenizer.encode(prompt if rendered is None else rendered, add_special_tokens=rendered is None)


def is_templated(tokenizer: Any, prompt: str) -> bool:
    """Whether a prompt begins as the chat template's output does, with a special token."""
    try:
        rendered = render_prompt(tokenizer, "?", True)
    except OvdebugError:
        return False
    ids = token_ids(tokenizer.encode(rendered, add_special_tokens=False)) if rendered else []
    markers = {Vocabulary.of(tokenizer).text([token]) for token in ids if not tokenizer.decode([token])}
    return any(len(marker) > 2 and prompt.lstrip().startswith(marker) for marker in markers)


def check_prompt(prompt: str) -> None:
    if not prompt.strip():
        raise OvdebugError("The prompt is empty. Give some text.")
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise OvdebugError("The prompt is not valid Unicode. Give it as UTF-8.") from error


def non_greedy(config: Any) -> dict[str, Any]:
    """Return the settings of a generation config that can make it pass over the likeliest token."""
    values = {key: getattr(config, key, None) for key in NEUTRAL}
    changed = {key: value for key, value in values.items() if value is not None and value != NEUTRAL[key]}
    if changed.get("do_sample"):
        shaping = {key: getattr(config, key, None) for key in _SAMPLING}
        changed |= {key: value for key, value in shaping.items() if value not in (None, *_SAMPLING[key])}
    return {key: round(value, 6) if isinstance(value, float) else value for key, value in changed.items()}


def shipped_settings(config: Any) -> dict[str, Any]:
    """Return what a reference's run records of the settings that its model comes with."""
    limits = {key: getattr(config, key) for key in ("max_new_tokens", "max_length")}
    return {"stop_token_ids": sorted(config.stop_token_ids)} | non_greedy(config) | limits


def settings_text(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items())


def check_generation(arguments: Mapping[str, Any], kind: str = "GenerationConfig") -> dict[str, Any]:
    """Return arguments for `generate`, refusing those that GenAI would ignore or reject."""
    checked: dict[str, Any] = {}
    for key, value in arguments.items():
        if key in _RESERVED:
            raise OvdebugError(f"A diagnosis cannot take {key}. It compares one reply, whose length -n sets.")
        checked[key] = set(value) if isinstance(value, list) and key.startswith("stop_") else value
        try:
            setattr(getattr(genai, kind)(), key, checked[key])
        except (AttributeError, TypeError) as error:
            raise OvdebugError(f"GenAI's {kind} does not take {key}={value!r}. Check both.") from error
    return checked
