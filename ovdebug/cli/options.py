"""Options that several commands share, and their parsing."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

from ovdebug.errors import OvdebugError

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document, alone, on stdout.")]
Rtol = Annotated[float | None, typer.Option(help="Relative tolerance. The default follows the type.")]
Atol = Annotated[float | None, typer.Option(help="Absolute tolerance. The default follows the type.")]
Dtype = Annotated[str | None, typer.Option(metavar="TYPE", help="Element type of a file that has none: f32, bf16, u4.")]
Shape = Annotated[str | None, typer.Option(metavar="DIMS", help="Shape of a file that has none: 1,5,576.")]
NameMap = Annotated[
    list[str] | None,
    typer.Option(
        "--map",
        metavar="OURS=THEIRS",
        help="Pair a name, or its leading parts, with another in the reference; or a JSON file of such pairs.",
    ),
]


def parse_pairs(items: list[str] | None, flag: str) -> dict[str, str]:
    """Parse the NAME=VALUE arguments of a flag."""
    pairs: dict[str, str] = {}
    for item in items or []:
        name, equals, value = item.partition("=")
        if not equals or not name.strip():
            raise OvdebugError(f"{flag} takes NAME=VALUE, not {item!r}.")
        if pairs.setdefault(name.strip(), value.strip()) != value.strip():
            raise OvdebugError(f"{flag} gives {name} twice, with different values. Keep one.")
    return pairs


def parse_name_map(items: list[str] | None) -> dict[str, str]:
    """Parse --map arguments, each a pair or a JSON file of pairs."""
    names = parse_pairs([item for item in items or [] if "=" in item], "--map")
    for path in (item for item in items or [] if "=" not in item):
        try:
            names |= {str(ours): str(theirs) for ours, theirs in json.loads(Path(path).read_bytes()).items()}
        except (OSError, ValueError, AttributeError) as error:
            raise OvdebugError(f"--map takes OURS=THEIRS or a file with a JSON object, not {path}: {error}.") from error
    return names


def parse_shape(text: str | None) -> tuple[int, ...] | None:
    """Parse `1,5,576`, `[1, 5, 576]` or `1x5x576`."""
    if text is None:
        return None
    words = re.findall(r"[^\s,x\[\]()]+", text)
    if not all(re.fullmatch(r"[0-9]+|-1", word) for word in words):
        raise OvdebugError(f"--shape takes whole numbers such as 1,5,576, not {text!r}.")
    return tuple(map(int, words))


def parse_steps(text: str | None) -> range | None:
    """Parse `3`, `2-5` (both ends included) or `2-`."""
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]+)(-([0-9]*))?", text.strip())
    if match is None or (match[3] and int(match[3]) < int(match[1])):
        raise OvdebugError(f"--steps takes a step or a range, such as 3, 2-5 or 2-, not {text!r}.")
    return range(int(match[1]), int(match[3] or 2**62 if match[2] else match[1]) + 1)
