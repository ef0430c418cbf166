"""Which OpenVINO a process has."""

import re
from dataclasses import dataclass

from ovdebug.errors import OvdebugError

Number = tuple[int, int, int]

OLDEST: Number = (2024, 2, 0)
OLDEST_WITH_GENAI: Number = (2025, 1, 0)
# From here on GenAI takes `extensions`, without which it cannot read an IR with in-line taps.
FIRST_WITH_TAPS: Number = (2026, 2, 0)
# Before this, top_p counts the probabilities of all tokens.
FIRST_WITH_TOP_K_FIRST: Number = (2026, 2, 0)
FIRST_WITH_CHAT_HISTORY: Number = (2025, 4, 0)
# Before these, the GPU plugin refuses the property, and quantises nothing of that kind.
FIRST_ON_GPU: dict[str, Number] = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": (2024, 3, 0), "KV_CACHE_PRECISION": (2024, 5, 0)}


@dataclass(frozen=True)
class Release:
    """The packages in a `folder`, or those of another `python`. If it `converts`, it may get its own tokenizer."""

    number: Number
    folder: str | None = None
    python: str | None = None
    converts: bool = True

    @property
    def name(self) -> str:
        return name_of(self.number)

    def __str__(self) -> str:
        return f"OpenVINO {self.name}" + (f" of {self.python}" if self.python else "")


def number_in(version: str) -> Number | None:
    """Read the release at the start of a package's version or of a build's name."""
    found = re.match(r"([0-9]{4})\.([0-9]{1,3})(?:\.([0-9]{1,3}))?", version)
    return (int(found[1]), int(found[2]), int(found[3] or 0)) if found else None


def name_of(number: Number) -> str:
    """Return what OpenVINO calls a release: 2025.4, and then 2025.4.1."""
    return ".".join(map(str, number if number[2] else number[:2]))


def parse_release(text: str) -> Number:
    """Read a release as a user names it. GenAI's fourth number and a leading v do not matter."""
    cleaned = str(text).strip().removeprefix("v")
    if not re.fullmatch(r"[0-9]{4}(\.[0-9]{1,3}){1,3}", cleaned) or (number := number_in(cleaned)) is None:
        raise OvdebugError(
            f"{text!r} is not a release. Write 2025.2 or 2025.4.1, or give a nightly with --python PATH."
        )
    return number


def oldest(with_genai: bool) -> Number:
    return OLDEST_WITH_GENAI if with_genai else OLDEST


def supported(number: Number, with_genai: bool) -> Number:
    if number < oldest(with_genai):
        raise OvdebugError(
            f"OpenVINO {name_of(number)} is too old. Choose {name_of(OLDEST_WITH_GENAI)} or later, "
            f"or {name_of(OLDEST)} or later for a plain IR with --input."
        )
    return number


def loaded() -> Number:
    """Return the release of this process."""
    import openvino

    return number_in(openvino.get_version()) or OLDEST
