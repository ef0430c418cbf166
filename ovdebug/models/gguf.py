"""The IR that GenAI makes of a GGUF file."""

import re
from pathlib import Path

from ovdebug.errors import OvdebugError, native_reason
from ovdebug.files import link_or_copy, native_path
from ovdebug.models.gguf_names import name_modules
from ovdebug.models.integrity import require_data
from ovdebug.releases.release import loaded, name_of

FIRST_THAT_SAVES = (2025, 3, 0)
_PART = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.gguf)")


def is_gguf(path: Path) -> bool:
    return path.suffix == ".gguf"


def gguf_parts(path: Path) -> list[Path]:
    """Return the files of a model. GenAI is given the first, and finds the others beside it by their names."""
    if (name := _PART.fullmatch(path.name)) is None:
        return [path]
    parts = [path.with_name(f"{name[1]}{number:05d}{name[3]}") for number in range(1, max(int(name[4]), 1) + 1)]
    if path != parts[0]:
        raise OvdebugError(f"{path} is part {int(name[2])} of a model. Give the first part, {parts[0].name}.")
    if missing := [part.name for part in parts if not part.exists()]:
        raise OvdebugError(f"Cannot read {path}: its part {missing[0]} is missing. Put all parts into one folder.")
    return parts


def convert_gguf(path: Path, folder: Path) -> None:
    """Write the model and its tokenizer into an empty folder. GenAI saves them beside the file that it reads."""
    import openvino_genai

    for part in (parts := gguf_parts(path)):
        require_data(part)
    if loaded() < FIRST_THAT_SAVES:
        raise OvdebugError(
            f"GenAI {name_of(loaded())} cannot save the IR that it makes of {path}, which ovdebug needs. "
            f"Choose {name_of(FIRST_THAT_SAVES)} or later."
        )
    copy = folder / path.name
    try:
        for part in parts:
            link_or_copy(part.resolve(), folder / part.name)
        openvino_genai.LLMPipeline(native_path(copy), "CPU", enable_save_ov_model=True, ATTENTION_BACKEND="SDPA")
    except (OSError, RuntimeError, IndexError) as error:
        raise OvdebugError(
            f"GenAI cannot read {path}: {native_reason(error)}. Check that the file is whole, and that GenAI takes "
            "its architecture and quantisation."
        ) from error
    name_modules(folder / "openvino_model.xml")
