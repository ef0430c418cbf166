"""Showing each token for what it is. Decoding ids one at a time would drop spaces, special tokens and bad ids."""

import re
import weakref
from collections.abc import Iterable
from itertools import count
from typing import Any

from ovdebug.errors import OvdebugError, native_reason
from ovdebug.tensors.convert import as_view
from ovdebug.tensors.view import describe
from ovdebug.text import visible

_KNOWN: "weakref.WeakKeyDictionary[Any, Vocabulary]" = weakref.WeakKeyDictionary()
_BLOCK = 1024


class Vocabulary:
    """The real bytes of every token of a GenAI tokenizer."""

    def __init__(self, pieces: dict[int, bytes]) -> None:
        self._pieces = pieces

    @classmethod
    def of(cls, tokenizer: Any) -> "Vocabulary":
        """Return a tokenizer's vocabulary, which is read once."""
        if not hasattr(tokenizer, "get_eos_token_id"):
            raise OvdebugError(f"Expected an openvino_genai.Tokenizer, not {type(tokenizer).__name__}.")
        if tokenizer not in _KNOWN and not hasattr(tokenizer, "get_vocab"):
            _KNOWN[tokenizer] = cls(_by_decoding(tokenizer))
        if tokenizer not in _KNOWN:
            try:
                ids = tokenizer.get_vocab()
            except RuntimeError as error:
                raise OvdebugError(
                    f"The tokenizer has no vocabulary: {native_reason(error)}. "
                    "Load it from a folder that holds openvino_detokenizer.xml."
                ) from error
            _KNOWN[tokenizer] = cls({token_id: piece for piece, token_id in ids.items()})
            _KNOWN[tokenizer]._add_duplicates(tokenizer)
        return _KNOWN[tokenizer]

    def __len__(self) -> int:
        return max(self._pieces, default=-1) + 1

    def __contains__(self, token_id: int) -> bool:
        return token_id in self._pieces

    def piece(self, token_id: int) -> bytes:
        """Return a token's bytes; none for an id outside the vocabulary."""
        return self._pieces.get(token_id, b"")

    def find(self, text: str) -> int | None:
        """Return the id of the token that is exactly this text."""
        wanted = text.encode(errors="surrogatepass")
        return max((token_id for token_id, piece in self._pieces.items() if piece == wanted), default=None)

    def text(self, ids: Iterable[int]) -> str:
        """Return the tokens' bytes joined as text, special tokens included."""
        return b"".join(map(self.piece, ids)).decode(errors="replace")

    def show(self, token_id: int) -> str:
        r"""Return a token's text, with control characters and the bytes of a split character escaped (\n, \xe6)."""
        if token_id not in self._pieces:
            return "<not in vocabulary>"
        text = self._pieces[token_id].replace(b"\\", b"\\\\").decode(errors="backslashreplace")
        return visible(text)

    def label(self, token_id: int) -> str:
        """Return `id[text]`."""
        return f"{token_id}[{self.show(token_id)}]"

    def _add_duplicates(self, tokenizer: Any) -> None:
        # get_vocab() is keyed by text, so of two tokens with the same bytes it keeps one. SentencePiece has
        # both 'a' and its byte fallback, which it spells <0x61>.
        for token_id, piece in self._pieces.items():
            if len(piece) == 6 and (byte := re.fullmatch(rb"<0x([0-9A-F]{2})>", piece)):
                self._pieces[token_id] = bytes.fromhex(byte[1].decode())
        if gaps := [token_id for token_id in range(len(self)) if token_id not in self._pieces]:
            texts = tokenizer.decode([[token_id] for token_id in gaps], skip_special_tokens=False)
            self._pieces |= {token_id: text.encode() for token_id, text in zip(gaps, texts, strict=True) if text}


def _by_decoding(tokenizer: Any) -> dict[int, bytes]:
    """GenAI 2025.1 tells no vocabulary. Behind another token a piece keeps its space, but not a split character."""
    anchor = token_ids(tokenizer.encode("a", add_special_tokens=False))
    skipped, pieces = len(tokenizer.decode(anchor)), dict[int, bytes]()
    for start in count(0, _BLOCK):
        rows = [[*anchor, token_id] for token_id in range(start, start + _BLOCK)]
        texts = [text[skipped:] for text in tokenizer.decode(rows, skip_special_tokens=False)]
        if not any(texts):
            break
        pieces |= {token_id: text.encode() for token_id, text in enumerate(texts, start) if text}
    return pieces


def token_ids(ids: Any) -> list[int]:
    """Return one sequence of ids, given as a list, an array or a tensor of shape [n] or [1, n]."""
    if isinstance(ids, list | tuple) and all(type(token_id) is int for token_id in ids):
        return list(ids)
    view = as_view(getattr(ids, "input_ids", ids))
    if view.size and (view.element.kind != "integer" or view.size != (view.shape or (1,))[-1]):
        raise OvdebugError(
            f"Token ids are one row of whole numbers, but this is {describe(view.element, view.shape)}. "
            "Of a batch, give one row at a time."
        )
    return view.array().astype(view.element.wide).reshape(-1).tolist()


def print_token_id(ids: Any, prefix: str, last_num: int, tokenizer: Any) -> str:
    """Return the last `last_num` tokens as `prefix = id[text],id[text],`. Like its C++ namesake, it does not print."""
    if last_num < 0:
        raise OvdebugError(f"last_num is {last_num}, but it counts tokens. Give zero or more.")
    vocabulary, sequence = Vocabulary.of(tokenizer), token_ids(ids)
    tail = sequence[max(len(sequence) - last_num, 0) :]
    return f"{prefix} = " + "".join(f"{vocabulary.label(token_id)}," for token_id in tail)
