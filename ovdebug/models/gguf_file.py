"""A GGUF file's own metadata and weights, read by the `gguf` package and not by GenAI."""

from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.models.gguf import gguf_parts

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LATER = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# How each family's own tokenizer cuts a text before it merges, by the name in `tokenizer.ggml.pre`.
_SPLITS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    **{name: [_LATER % ""] for name in ("qwen2", "deepseek-r1-qwen")},
    **{name: [_LATER % "{1,3}"] for name in ("llama-bpe", "llama3", "llama-v3")},
}
# The types of the control tokens and the user's own, which are never cut.
_WHOLE = (3, 4)


class GgufFile:
    def __init__(self, path: Path) -> None:
        import gguf

        try:
            readers = [gguf.GGUFReader(part) for part in gguf_parts(path)]
        except (OSError, ValueError, KeyError, IndexError) as error:
            raise OvdebugError(f"Cannot read {path}: {error}. Check that the file is whole.") from error
        self._fields = readers[0].fields
        self.tensors = {one.name: one for reader in readers for one in reader.tensors}
        self.family = str(self.get("general.architecture"))
        kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
        self._names = gguf.get_tensor_name_map(kinds[self.family], self.setting("block_count") or 0)

    def get(self, key: str) -> Any:
        return self._fields[key].contents() if key in self._fields else None

    def setting(self, key: str) -> Any:
        """Return one of the architecture's own."""
        return self.get(f"{self.family}.{key}")

    def tokenizer(self) -> Any:
        """Return the file's byte-level BPE for the `tokenizers` package, or None for a kind that is not known."""
        from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers

        kind, family, words, merges, types = (
            self.get(f"tokenizer.ggml.{key}") for key in ("model", "pre", "tokens", "merges", "token_type")
        )
        if kind != "gpt2" or family not in _SPLITS or not (words and merges and types):
            return None
        vocabulary = {word: number for number, word in enumerate(words)}
        pairs = [pair for one in merges if {*(pair := tuple(one.split(" "))), "".join(pair)} <= vocabulary.keys()]
        tokenizer = Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=family.startswith("llama")))
        splits = [pre_tokenizers.Split(Regex(one), "isolated") for one in _SPLITS[family]]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
        )
        tokenizer.add_tokens(
            [AddedToken(x, normalized=False) for x, own in zip(words, types, strict=False) if own in _WHOLE]
        )
        return tokenizer

    def name_of(self, parameter: str) -> str | None:
        """Return the file's standard name for a parameter of the original model. A tied head is stored once."""
        name = self._names.get_name(parameter, (".weight", ".bias"))
        name = "token_embd.weight" if name == "output.weight" and name not in self.tensors else name
        return name if name in self.tensors else None

    def type_of(self, name: str) -> str:
        return str(self.tensors[name].tensor_type.name)

    def values(self, name: str) -> np.ndarray:
        """Return a tensor in f32, laid out as in the original model."""
        import gguf

        tensor = self.tensors[name]
        values = gguf.dequantize(tensor.data, tensor.tensor_type).reshape(tensor.shape.tolist()[::-1])
        role = name.split(".")[-2]
        if self.family != "llama" or role not in ("attn_q", "attn_k"):
            return values
        # For a Llama, GGUF keeps the two halves of each rotary pair side by side.
        heads = (role == "attn_k" and self.setting("attention.head_count_kv")) or self.setting("attention.head_count")
        return values.reshape(heads, -1, 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
