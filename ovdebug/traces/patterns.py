"""Choosing tensors by name. `*` stays within one dotted part, `**` crosses parts, and all else is literal."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from ovdebug.checks.judge import WHOLE_PARTS
from ovdebug.errors import OvdebugError
from ovdebug.text import nearest

Patterns = str | Iterable[str]

INPUT_SUFFIX = ":input"
KV_PREFIX = "kv."
KV_PARTS = ("key", "value")
# Every module's output, and each value that enters a module without being another's output.
EVERY_LAYER = ("**", f"**{INPUT_SUFFIX}")


def as_patterns(patterns: Patterns) -> tuple[str, ...]:
    """Accept one pattern as well as several."""
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether any pattern selects the name. Module inputs and the KV cache must be asked for as such."""
    return any(_compile(pattern).fullmatch(name) for pattern in patterns)


def select(patterns: Patterns, names: Sequence[str], *, optional: Iterable[str] = EVERY_LAYER[1:]) -> list[str]:
    """Return the names that the patterns select, in their given order. Each pattern must select something."""
    wanted = as_patterns(patterns)
    for pattern in wanted:
        # An empty selection would record nothing, and nothing looks like "no bugs".
        if pattern not in optional and not any(map(_compile(pattern).fullmatch, names)):
            endings = [name for name in names if _compile(f"**.{pattern}").fullmatch(name)]
            raise OvdebugError(
                f"No layer matches {pattern!r}. Closest: {nearest(pattern, endings or names)}. "
                "`ovdebug layers MODEL` lists them all."
            )
    return [name for name in names if matches(name, wanted)]


def kv_name(layer: int, part: str) -> str:
    """Return the name of the keys, the values or another state that one block keeps."""
    return f"{KV_PREFIX}{layer}.{part}"


def routing_name(block: str, call: int = 0) -> str:
    """Return the name of the scores by which a block chooses its experts."""
    return f"{block}.routing:{call}" if call else f"{block}.routing"


@lru_cache(maxsize=4096)
def _compile(pattern: str) -> re.Pattern[str]:
    parts = re.split(r"(\*+)", pattern)
    body = "".join("[^.]*" if part == "*" else ".*" if part.startswith("*") else re.escape(part) for part in parts)
    guards = "" if pattern.endswith(INPUT_SUFFIX) else f"(?!.*{INPUT_SUFFIX}$)"
    states = "|".join((*KV_PARTS, *WHOLE_PARTS))
    guards += "" if pattern.startswith(KV_PREFIX) else rf"(?!{re.escape(KV_PREFIX)}\d+\.({states})$)"
    return re.compile(guards + body, re.DOTALL)
