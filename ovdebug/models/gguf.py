"""The IR that GenAI makes of a GGUF file."""

from pathlib import Path

from ovdebug.errors import OvdebugError, native_reason
from ovdebug.files import link_or_copy
from ovdebug.models.integrity import require_data
from ovdebug.releases.release import loaded, name_of

_FIRST_THAT_SAVES = (2025, 3, 0)


def is_gguf(path: Path) -> bool:
    return path.suffix == ".gguf"


def convert_gguf(path: Path, folder: Path) -> None:
    """Write the model and its tokenizer into an empty folder. GenAI saves them beside the file that it reads."""
    import openvino_genai

    require_data(path)
    if loaded() < _FIRST_THAT_SAVES:
        raise OvdebugError(
            f"GenAI {name_of(loaded())} cannot save the IR that it makes of {path}, which ovdebug needs. "
            f"Choose {name_of(_FIRST_THAT_SAVES)} or later."
        )
    twin = folder / path.name
    try:
        link_or_copy(path.resolve(), twin)
        openvino_genai.LLMPipeline(twin, "CPU", enable_save_ov_model=True, ATTENTION_BACKEND="SDPA")
    except (OSError, RuntimeError, IndexError) as error:
        raise OvdebugError(
            f"GenAI cannot read {path}: {native_reason(error)}. Check that the file is whole, and that GenAI takes "
            "its architecture and quantisation."
        ) from error
