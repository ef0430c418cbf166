"""What the name of a reference stands for: stored tensors, an export, or an original for transformers."""

from dataclasses import dataclass
from pathlib import Path

from ovdebug.errors import OvdebugError
from ovdebug.files import StrPath
from ovdebug.models.exports import DIFFUSION_INDEX, Export, find_export, is_export, model_irs
from ovdebug.models.hub import is_exported, is_hub_id
from ovdebug.traces.trace import Trace


@dataclass(frozen=True)
class OriginalModel:
    """A Hugging Face id, or a folder that transformers or diffusers saved."""

    name: str


def is_original(name: StrPath) -> bool:
    folder = Path(name)
    is_saved = (folder / "config.json").is_file() or (folder / DIFFUSION_INDEX).is_file()
    return is_hub_id(name) or (is_saved and not any(folder.glob("*.xml")) and not model_irs(folder))


def resolve_reference(
    given: Trace | Export | OriginalModel | StrPath | None, subject: Export | None = None
) -> Trace | Export | OriginalModel:
    """Return what a name stands for. Without one, it is the subject's original where known, else the subject itself."""
    if given is None:
        assert subject is not None
        return OriginalModel(subject.hub_id) if subject.hub_id else subject
    if isinstance(given, Trace | Export | OriginalModel):
        return given
    if is_hub_id(given) and is_exported(str(given)):
        return find_export(given)
    if is_original(given):
        return OriginalModel(str(given))
    if not Path(given).exists():
        raise OvdebugError(
            f"{given} does not exist. Give a Hugging Face id or folder, an export, a trace or tensor files."
        )
    return find_export(given) if is_export(Path(given)) else Trace(given)


def describe_reference(reference: Trace | Export | OriginalModel) -> str:
    if isinstance(reference, Trace):
        return f"the {'trace' if reference.recorded else 'tensor files in'} {reference.folder}"
    how = "in PyTorch, f32" if isinstance(reference, OriginalModel) else "on CPU, full precision"
    return f"{reference.name} {how}"


def location(model: Export | OriginalModel) -> str:
    """Return a name that stands for the same model from any working folder."""
    if isinstance(model, OriginalModel):
        return model.name if is_hub_id(model.name) else str(Path(model.name).absolute())
    return str((model.irs[0] if len(model.irs) == 1 else model.folder).absolute())
