"""A scratch copy of an export, whose XML can be replaced while its weights stay where they are."""

import shutil
import tempfile
from pathlib import Path

from ovdebug import scratch
from ovdebug.errors import OvdebugError
from ovdebug.files import link
from ovdebug.models.exports import DIFFUSION_INDEX

_PREFIX = ".ovdebug-"
_COPIED_BELOW = 1 << 20
_SETTINGS = (".xml", ".json", ".jinja")


def shadow_of(folder: Path, stem: str | None = None) -> Path:
    """Return a new folder with the same files, or those of one `stem`. The caller removes it."""
    nested = folder.glob("*/*") if stem is None and (folder / DIFFUSION_INDEX).is_file() else ()
    files = [x for x in (*folder.iterdir(), *nested) if x.is_file() and x.suffix.lower() in (".bin", *_SETTINGS)]
    files = [path for path in files if stem in (None, path.stem)]
    failure = None
    # A hard link needs no privilege on Windows, but cannot cross drives. Then the copy goes beside the original.
    for parent in (None, folder.resolve().parent):
        shadow = None
        try:
            shadow = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            scratch.remove_abandoned(shadow.parent, _PREFIX)
            for path in files:
                _mirror(path.resolve(), shadow / path.relative_to(folder))
            return shadow
        except OSError as error:
            failure = error
            if shadow:
                remove(shadow)
    raise OvdebugError(
        f"Cannot link the weights of {folder} into a scratch folder: {failure}. "
        "Point the TMPDIR or TEMP variable at a writable folder on the same drive."
    )


def remove(shadow: Path) -> None:
    """Remove a copy, as soon as whatever was built from it has let go of its weights."""
    scratch.discard(shadow)


def _mirror(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    # Windows keeps a link for as long as its file is mapped, and a tokenizer stays so.
    if target.suffix.lower() != ".xml" and "tokenizer" not in target.name:
        if link(source, target):
            return
        if target.suffix == ".bin" and source.stat().st_size >= _COPIED_BELOW:
            raise OSError(f"no link can be made to {source.name}")
    shutil.copyfile(source, target)
