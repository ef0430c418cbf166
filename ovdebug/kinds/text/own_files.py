"""What an export's own tokenizer.json and chat template, or a GGUF file's metadata, say a prompt's ids should be."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ovdebug.errors import OvdebugError
from ovdebug.models.exports import Export, read_json
from ovdebug.models.gguf_file import GgufFile
from ovdebug.models.hub import is_hub_id, original_file
from ovdebug.runners.prompts import render_prompt
from ovdebug.tokens.chat import Chat, Prompt
from ovdebug.tokens.clock import reads_clock
from ovdebug.tokens.templates import render
from ovdebug.tokens.vocabulary import Vocabulary, token_ids

_MARKER = "ovdebug-marker"


def files_of(model: str) -> Export:
    """Return where an export or an original model has those files. Of a Hugging Face id, only they are fetched."""
    if not is_hub_id(model):
        return Export(model, Path(model) if Path(model).is_dir() else Path(model).parent, ())
    found = [original_file(model, name) for name in ("config.json", "tokenizer_config.json", "chat_template.jinja")]
    return Export(model, next((one.parent for one in found if one), Path(model)), ())


@dataclass(eq=False)
class OwnFiles:
    """`converted` is GenAI's tokenizer. It stands in for whatever the files lack."""

    export: Export
    converted: Any

    @property
    def names(self) -> list[str]:
        """What the ids are held against."""
        if self.export.gguf:
            return ["the GGUF file's metadata"]
        return ["the export's tokenizer.json"] * bool(self._tokenizer) + ["its chat template in Jinja"] * bool(
            self.template
        )

    @property
    def splits_text(self) -> bool:
        return self._tokenizer is not None

    def ids(self, prompt: str | Chat, templated: bool) -> list[int]:
        text = self.rendered(prompt, templated) or render_prompt(self.converted, prompt, templated)
        start = self._gguf.get("tokenizer.ggml.bos_token_id") if self._gguf else None
        adds_start = self._gguf.get("tokenizer.ggml.add_bos_token") if self._gguf and start is not None else None
        if self._gguf and adds_start is None:
            adds_start = token_ids(self.converted.encode("a"))[:1] == [start]
        special = text is None and not self._gguf
        encoded = (self._tokenizer or self.converted).encode(text or prompt, add_special_tokens=special)
        ids: list[int] = encoded.ids if self._tokenizer else token_ids(encoded)
        return [start, *ids] if start is not None and adds_start and text is None else ids

    def rendered(self, prompt: str | Chat, templated: bool) -> str | None:
        return self._rendered(prompt, templated, self.template)

    def text(self, tokens: list[int]) -> str | None:
        """A converted detokenizer may also take out the spaces before punctuation, as transformers can."""
        if self._gguf or not self._tokenizer:
            return None
        ours, theirs = self.converted.decode(tokens), str(self._tokenizer.decode(tokens))
        cleaned = [re.sub(r" (?=[.?!,']|n't)|(?<=') ", "", one) for one in (ours, theirs)]
        return ours if cleaned[0] == cleaned[1] else theirs

    def is_misrendered(self, prompt: Prompt, templated: bool) -> bool:
        """Whether GenAI's engine makes other text of the converted tokenizer's template than Jinja does."""
        original = getattr(self.converted, "get_original_chat_template", lambda: self.converted.chat_template)()
        theirs = None if isinstance(prompt, list) else self._rendered(prompt, templated, original)
        return theirs is not None and theirs != render_prompt(self.converted, prompt, templated)

    @cached_property
    def end_of_turn(self) -> int | None:
        """The special token that the template puts right behind an answer."""
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _MARKER}]
        rest = (render(self.converted.chat_template, Chat(turns), self._special, False) or "").partition(_MARKER)[2]
        ids = token_ids(self.converted.encode(rest.strip(), add_special_tokens=False)) if rest.strip() else []
        special = (one for one in ids if Vocabulary.of(self.converted).text([one]).strip())
        return first if (first := next(special, None)) is not None and not self.converted.decode([first]) else None

    def _rendered(self, prompt: str | Chat, templated: bool, template: str) -> str | None:
        chat = Chat([{"role": "user", "content": prompt}]) if isinstance(prompt, str) else prompt
        template = chat.template or template
        if not template or (isinstance(prompt, str) and not templated) or (reads_clock(template) and not chat.clock):
            return None
        return render(template, chat, self._special)

    @cached_property
    def _special(self) -> dict[str, str]:
        named = self._config | {
            f"{key}_token": getattr(self.converted, f"get_{key}_token")() for key in ("bos", "eos", "pad")
        }
        return {
            key: value for key, value in named.items() if key.endswith("_token") and value and isinstance(value, str)
        }

    @cached_property
    def _config(self) -> dict[str, Any]:
        return read_json(self.export.folder / "tokenizer_config.json")

    @cached_property
    def template(self) -> str:
        if self._gguf:
            return str(self._gguf.get("tokenizer.chat_template") or "")
        path, listed = self.export.folder / "chat_template.jinja", self._config.get("chat_template")
        try:
            return path.read_text("utf-8-sig") if path.is_file() else listed if isinstance(listed, str) else ""
        except (OSError, ValueError) as error:
            raise OvdebugError(f"Cannot read {path}: {error}. Save it as UTF-8, or remove it.") from error

    @cached_property
    def _gguf(self) -> GgufFile | None:
        return GgufFile(self.export.gguf) if self.export.gguf else None

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        if self._gguf:
            return self._gguf.tokenizer()
        if not (path := self.export.folder / "tokenizer.json").is_file():
            return None
        try:
            tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # The package has no class of its own for them.
            raise OvdebugError(
                f"Cannot read {path}: {error}. Copy it from the original model, or remove it."
            ) from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
