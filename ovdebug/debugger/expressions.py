"""Python at the prompt, in which the last step's tensors are variables."""

import ast
import builtins
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ovdebug.debugger.attention import attention_of
from ovdebug.debugger.references import StepReference
from ovdebug.debugger.timeline import Timeline
from ovdebug.errors import OvdebugError
from ovdebug.tensors.preview import preview
from ovdebug.tensors.view import View
from ovdebug.text import listing, nearest

_STRING = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*["]"""
_DOTTED_NAME = r"(?<![\w.])[^\W\d]\w*(?:\.\w+)+(?::input\b)?"
_STRING_OR_DOTTED = re.compile(f"({_STRING})|({_DOTTED_NAME})")
_SHOWN_IN_FULL = 32


class Tensors:
    """One side's tensors: `side["layers.3.mlp"]`, a dict for a pattern, and `side.logits` for a name without dots."""

    def __init__(self, timeline: Timeline, fetch: Callable[[list[str]], Mapping[str, View]], whose: str) -> None:
        self._timeline, self._fetch, self._whose = timeline, fetch, whose

    def __getitem__(self, pattern: str) -> np.ndarray | dict[str, np.ndarray]:
        if not isinstance(pattern, str):
            raise OvdebugError(f'Tensors go by name, as in t["layers.3.mlp"], not by {pattern!r}.')
        names = self._timeline.resolve(pattern)
        if len(names) > 1 and "*" not in pattern:
            raise OvdebugError(f"{pattern!r} means {listing(names, 3)}. Choose one.")
        arrays = {name: _for_numpy(view) for name, view in self._fetch(names).items()}
        if missing := [name for name in names if name not in arrays]:
            raise OvdebugError(f"{self._whose} has no {listing(missing, 3)} at step {self._timeline.last.index}.")
        return arrays if "*" in pattern else arrays[names[0]]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[self._timeline.current if name == "x" else name]

    def __repr__(self) -> str:
        return f'{self._whose}\'s tensors. Take one by its name, as in ["layers.3.mlp"].'


class Scope(dict[str, Any]):
    """The user's variables. Any other name is looked up when it is read, so it is always of the last step."""

    def __init__(self, timeline: Timeline, reference: StepReference) -> None:
        super().__init__()
        self._timeline = timeline

        def expected(names: list[str]) -> dict[str, View]:
            return reference.tensors(timeline.fed, timeline.tensors(names))

        ours, theirs = Tensors(timeline, timeline.tensors, "The model"), Tensors(timeline, expected, "The reference")
        self._given: dict[str, Callable[[], Any]] = {
            "x": lambda: ours.x,
            "t": lambda: ours,
            "ref": lambda: theirs,
            "np": lambda: np,
            "step": lambda: timeline.last,
            "tokens": lambda: timeline.stepper.tokens,
            "prompt_ids": lambda: timeline.stepper.prompt_ids,
            "attention": lambda: lambda block: attention_of(timeline, block).weights,
        }

    def __missing__(self, name: str) -> Any:
        if name in self._given:
            return self._given[name]()
        if not hasattr(builtins, name) and self._timeline.find(name):
            return self["t"][name]
        raise KeyError(name)

    def means_tensors(self, word: str) -> bool:
        """Whether a word is x, or a name or a pattern of tensors, rather than Python."""
        first = _first_name(word)
        if word == "x" or first in self or first in self._given:
            return word == "x"
        # A pattern that matches nothing is no Python either, and deserves the error of a pattern.
        return bool(self._timeline.find(word)) or bool(re.search(r"\.\*|\*\.[^\W\d]|\*$", word))

    def evaluate(self, text: str) -> Any:
        """Return the value of an expression."""
        with self._explaining_errors():
            return eval(compile(self._parsed(text, "eval"), "<prompt>", "eval"), self)

    def check(self, text: str) -> None:
        """Refuse what is no expression."""
        with self._explaining_errors():
            self._parsed(text, "eval")

    def holds(self, text: str) -> bool:
        value = self.evaluate(text)
        with self._explaining_errors():
            return bool(value)

    def execute(self, text: str) -> Any:
        """Run a statement. Return its value if it is an expression."""
        with self._explaining_errors():
            tree = self._parsed(text, "exec")
            if len(tree.body) == 1 and isinstance(tree.body[0], ast.Expr):
                return eval(compile(ast.Expression(tree.body[0].value), "<prompt>", "eval"), self)
            exec(compile(tree, "<prompt>", "exec"), self)
        return None

    def is_python(self, text: str) -> bool:
        """Whether a line is more likely Python than a mistyped command."""
        first = _first_name(text)
        if first in self or first in self._given or first in self._timeline.names or "." in text.split()[0]:
            return True
        try:
            return not text.isidentifier() and bool(ast.parse(self._rewritten(text)))
        except (SyntaxError, ValueError):
            return False

    def _parsed(self, text: str, mode: str) -> Any:
        return ast.parse(self._rewritten(text.strip()), "<prompt>", mode)

    def _rewritten(self, text: str) -> str:
        """Turn `layers.3.mlp.max()`, which is no Python, into `t["layers.3.mlp"].max()`."""
        return _STRING_OR_DOTTED.sub(lambda match: match[1] or self._as_lookup(match[2]), text)

    def _as_lookup(self, dotted: str) -> str:
        side, parts = "t", dotted.split(".")
        if parts[0] in ("t", "ref"):
            side = parts.pop(0)
        elif parts[0] in self or parts[0] in self._given:
            return dotted
        for length in range(len(parts), 1, -1):
            name, attributes = ".".join(parts[:length]), parts[length:]
            if self._timeline.find(name) and (not attributes or hasattr(np.ndarray, attributes[0])):
                return ".".join([f"{side}[{name!r}]", *attributes])
        if any(part.isdecimal() for part in parts):
            self._timeline.resolve(".".join(parts[:-1] if hasattr(np.ndarray, parts[-1]) else parts))
        return dotted

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):
                yield
        except OvdebugError:
            raise
        except SyntaxError as error:
            raise OvdebugError(f"SyntaxError: {error.msg}. `help python` has examples.") from error
        except NameError as error:
            known = [*self._given, *(name for name in self if name != "__builtins__"), *self._timeline.names]
            raise OvdebugError(f"NameError: {error}. Closest: {nearest(error.name or '', known)}.") from error
        except Exception as error:  # The user's code raises what it likes.
            advice = " Change a copy, or use `assign NAME = EXPRESSION`." * ("read-only" in str(error))
            raise OvdebugError(f"{type(error).__name__}: {str(error).rstrip('. ')}.{advice}") from error
        finally:
            # A variable called x or logits would go on showing an old step's values.
            taken = [name for name in self if name in self._given or name in self._timeline.names]
            values = {name: self.pop(name) for name in taken}
        if taken := [name for name, value in values.items() if not (name == "np" and value is np)]:
            raise OvdebugError(f"The name {taken[0]} is the debugger's, and was not changed. Choose another.")


def value_text(value: Any, label: str) -> str:
    """Show a value: an array as a preview, several by their summaries, and anything else as Python does."""
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biuf":
        shown = preview(value, label)
        return f"{shown.summary}\n{value}" if value.size <= _SHOWN_IN_FULL else str(shown)
    if isinstance(value, dict) and value and all(isinstance(one, np.ndarray) for one in value.values()):
        return "\n".join(preview(one, str(name)).summary for name, one in value.items())
    # Without this, each number in a list would be np.float32(...).
    with np.printoptions(legacy="1.25"):
        return repr(value)


def _first_name(text: str) -> str:
    return re.split(r"\W", text, maxsplit=1)[0]


def _for_numpy(view: View) -> np.ndarray:
    """Return values that cannot be changed behind the model's back. A sum in 16 bits would overflow, so they widen."""
    is_narrow = view.element.kind == "float" and view.element.bits < 32
    values = view.array().astype(np.float32 if is_narrow else view.element.wide, copy=False).view()
    values.flags.writeable = False
    return values
