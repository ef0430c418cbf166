"""Loading and saving a tensor in whichever format its file has.

`load`, `read_tensor`, `show`, `compare` and `convert` read every format below. A file's first bytes and its suffix, in
either case, choose the reader. A mapped file is never read into memory whole, and has no size limit.

- .npy: mapped. No object arrays. bf16 or f8 from `numpy.save` needs `--dtype`, and its f8e5m2 is unreadable. Writing
  widens bf16, f8 and packed types.
- .npz: mapped unless compressed, and then 2 GB a tensor. No pickles, so not cross_check_tool's.
- .safetensors: mapped from 4 MiB on. No F4, F6, complex or strings. Writing widens packed types in memory.
- .pt, .pth or a zipped .bin: dense tensors in dicts and lists, loaded with `weights_only`.
- Raw bytes (.bin, .raw, .f32 and the like; any file with `--dtype`): mapped, and the size must fit exactly. Packed
  values with a `--layout` are decoded in memory.
- Text (.txt, .csv, any other suffix): 2 GB. A .txt is written with one value a line, and a .csv as one line.
- The GPU plugin's text (program*_dst0.txt): 2 GB. Six decimals, and integers are inexact above 2^24.
- Its binary (*__f16__1_5_896_1__bfyx.bin) and text_raw: any plain order of axes. Blocked or padded memory is refused.
- The CPU plugin's .ieb: as text, 2 GB and six significant digits. As binary, no packed types, and type codes as they
  are numbered now and in early 2025. A code that fits two types takes `--dtype`, or an unambiguous .ieb beside it.
- NPUW's .bin with its .txt: names are subgraph and port numbers, so pairing needs `--map`.
- Polygraphy's .json: 2 GB. Names are `runner/name@iteration`, without the parts that never vary.
- transformers' *_debug_tree_FULL_TENSORS.json: needs `use_repr=False` for tensors of over 1,000 values. It holds the
  last forward pass, taken as step 0.
- LiteRT-LM's .csv has six significant digits. llama.cpp's files have the last token's logits only.
- A trace: a newer version, or a manifest that names a file outside its folder, is refused.

A tensor has at most 32 axes. An empty, truncated or pickled file, a Git LFS pointer, or a header that claims more than
the file holds gives one message and exit status 2. A failed write leaves any earlier file as it was.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError
from ovdebug.files import StrPath, replacing
from ovdebug.formats.buffers import reshaped
from ovdebug.formats.detection import reader_name
from ovdebug.formats.stored import Member, Stored, Wanted
from ovdebug.tensors.casting import cast
from ovdebug.tensors.convert import as_view, to_tensor
from ovdebug.tensors.elements import element_type
from ovdebug.tensors.view import View, describe
from ovdebug.text import counted, listing, nearest

# The name that a tensor gets in a format that needs one, and the names that other tools give for the same reason.
_UNNAMED = ("data", "arr_0", "tensor")
_ARCHIVE_WRITERS = {".npz": "npz.write_all", ".safetensors": "safetensors.write_all"}


def _call(name: str, *args: Any) -> Any:
    """Call `module.function`. A format is imported when first used, so that commands start fast."""
    module, _, function = name.partition(".")
    return getattr(import_module(f"ovdebug.formats.{module}"), function)(*args)


def _write_alone(name: str, path: Path, view: View) -> None:
    _call(name, path, {_UNNAMED[0]: view})


WRITERS: dict[str, Callable[[Path, View], None]] = {
    ".npy": partial(_call, "npy.write"),
    **{suffix: partial(_write_alone, name) for suffix, name in _ARCHIVE_WRITERS.items()},
    ".bin": partial(_call, "raw.write"),
    ".txt": partial(_call, "text.write"),
    ".csv": partial(_call, "text.write_csv"),
}


@contextmanager
def reading(path: StrPath) -> Iterator[None]:
    """Put the file's name before whatever stops a reader."""
    try:
        yield
    except OSError as error:
        advice = "Check the path." if isinstance(error, FileNotFoundError) else "Check the file, or copy it again."
        raise OvdebugError(f"Cannot read {path}: {error.strerror or error}. {advice}") from error
    except MemoryError as error:
        raise OvdebugError(
            f"Cannot read {path}: it does not fit in memory. Save it as .npy, which is mapped."
        ) from error
    except OvdebugError as error:
        raise type(error)(f"Cannot read {path}: {error}") from error


def members(path: StrPath, typed: bool = False) -> list[Member] | None:
    """List the tensors of a file whose format names them. Return None for a format of one tensor."""
    with reading(path):
        reader = reader_name(Path(path), may_be_empty=True, typed=typed)
        if not reader.endswith(".members"):
            return None
        found: list[Member] = _call(reader, Path(path))
        if not found:
            raise OvdebugError("it holds no tensors. Write it again.")
        if len({member.key for member in found}) < len(found):
            raise OvdebugError("two of its tensors have the same name. Write it again with distinct names.")
    return [replace(member, open=partial(_open_member, path, member)) for member in found]


def holds_several(path: StrPath, typed: bool = False) -> bool:
    """Whether this is a folder, or a file of more than one tensor."""
    return Path(path).is_dir() or len(members(path, typed) or ()) > 1


def read(path: StrPath, wanted: Wanted | None = None) -> Stored:
    """Open a file's tensor as it is stored, without reading more of it than needed."""
    wanted = wanted or Wanted()
    with reading(path):
        reader = reader_name(Path(path), 0 in (wanted.likely_shape or ()), typed=wanted.element is not None)
        if not reader.endswith(".members"):
            stored: Stored = _call(reader, Path(path), wanted)
            return stored
    return _choose(path, members(path) or [], wanted.name).open(wanted)


def read_for(
    path: StrPath, like: View, name: str | None = None, dtype: Any = None, layout: Sequence[int] | None = None
) -> Stored:
    """Open a file as the reference for a tensor, which lends its type and shape to a file that records none."""
    wanted = replace(wanted_of(name, dtype, None, layout), like=like)
    stored = read(path, wanted)
    view = stored.view
    if view.size != like.size:
        raise OvdebugError(
            f"{path} holds {view.size} values, but the tensor {describe(like.element, like.shape)} has {like.size}. "
            "Check that it is the reference for this tensor and this step."
        )
    return shaped_like(conformed(path, stored, wanted), like)


def shaped_like(stored: Stored, like: View) -> Stored:
    """Give a file's tensor the shape of its partner, where the file is flat or differs only in axes of length one."""
    view = stored.view
    if view.shape == like.shape or view.size != like.size:
        return stored
    if stored.has_shape and len(view.shape) > 1 and _squeezed(view.shape) != _squeezed(like.shape):
        return stored
    return replace(stored, view=reshaped(view, like.shape))


def wanted_of(name: str | None, dtype: Any, shape: Sequence[int] | None, layout: Sequence[int] | None) -> Wanted:
    """Gather what a user says about a file."""
    return Wanted(
        name,
        None if dtype is None else element_type(dtype),
        None if shape is None else tuple(map(int, shape)),
        None if layout is None else tuple(map(int, layout)),
    )


def read_as(
    path: StrPath, name: str | None, dtype: Any, shape: Sequence[int] | None, layout: Sequence[int] | None = None
) -> Stored:
    """Open a file's tensor in the type, the shape and the order of axes that the user gives, where given."""
    wanted = wanted_of(name, dtype, shape, layout)
    return conformed(path, read(path, wanted), wanted)


def conformed(path: StrPath, stored: Stored, wanted: Wanted) -> Stored:
    """Convert and reshape a file's tensor as the user asks."""
    with reading(path):
        if wanted.element is not None:
            view = stored.view
            if wanted.element is not view.element:
                view = View(wanted.element, view.shape, cast(view.array(), wanted.element))
            stored = replace(stored, view=view, has_type=True)
        shape = wanted.shape if wanted.layout is None else wanted.likely_shape
        if shape is not None:
            return replace(stored, view=reshaped(stored.view, shape, wanted.layout), has_shape=True, has_rank=True)
        if wanted.layout is not None:
            raise OvdebugError("a layout orders the axes of a shape. Give --shape too.")
    return stored


def load(
    path: StrPath,
    *,
    name: str | None = None,
    dtype: Any = None,
    shape: Sequence[int] | None = None,
    layout: Sequence[int] | None = None,
) -> np.ndarray:
    """Return a file's tensor as a NumPy array, in `dtype` and `shape` where they are given.

    `name` chooses among several tensors. `layout` lists the axes of `shape` as they are stored, the fastest first.
    """
    view = read_as(path, name, dtype, shape, layout).view
    with reading(path):
        return np.array(view.array(), order="C")


def from_npy(path: StrPath) -> Any:
    """Return a .npy file as an `ov.Tensor` that owns its memory."""
    return to_tensor(read(path).view)


def save(path: StrPath, x: Any) -> None:
    """Write a tensor in the format that the suffix names. A failed write leaves any earlier file as it was."""
    save_all(path, {_UNNAMED[0]: as_view(x)})


def save_all(path: StrPath, views: Mapping[str, View]) -> None:
    """Write tensors under their names, where the format has names."""
    suffix = writable_suffix(path)
    if len(views) > 1 and suffix not in _ARCHIVE_WRITERS:
        raise OvdebugError(
            f"Cannot write {path}: {suffix} holds one tensor, and there are {len(views)}: {listing(list(views))}. "
            f"Choose one with --name, or write {' or '.join(_ARCHIVE_WRITERS)}."
        )
    with replacing(path) as scratch:
        try:
            if suffix in _ARCHIVE_WRITERS:
                _call(_ARCHIVE_WRITERS[suffix], scratch, views)
            else:
                WRITERS[suffix](scratch, *views.values())
        except OvdebugError as error:
            raise OvdebugError(f"Cannot write {path}: {error}") from error


def writable_suffix(path: StrPath) -> str:
    """Return the suffix that chooses a writer, or refuse."""
    suffix = Path(path).suffix.lower()
    if suffix not in WRITERS:
        raise OvdebugError(f"Cannot write {path}: its suffix names no format. Use one of {', '.join(WRITERS)}.")
    return suffix


def _choose(path: StrPath, found: list[Member], name: str | None) -> Member:
    if len(found) == 1 and (name is None or found[0].name in _UNNAMED):
        return found[0]
    if exact := [member for member in found if member.key == name]:
        return exact[0]
    keys = [member.key for member in found if name is None or name in (member.name, member.name.partition("/")[2])]
    if len(keys) > 1:
        raise OvdebugError(f"{path} holds {counted(len(keys), 'tensor')}: {listing(keys)}. Choose one with --name.")
    closest = nearest(name or "", keys or (member.key for member in found))
    raise OvdebugError(f"{path} has no tensor {name!r}. Closest: {closest}.")


def _open_member(path: StrPath, member: Member, wanted: Wanted) -> Stored:
    with reading(path if member.name in _UNNAMED else f"{member.key!r} in {path}"):
        return member.open(wanted)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
