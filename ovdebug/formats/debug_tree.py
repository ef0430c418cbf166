"""What transformers' `model_addition_debugger_context` writes, under the names that our traces use."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ovdebug.errors import OvdebugError
from ovdebug.formats import printed
from ovdebug.formats.stored import Member, Stored, Wanted

SUFFIX = "_debug_tree_FULL_TENSORS.json"
_STEM = re.compile(r"(?:\.(.+?))?_(inputs_args_|inputs_kwargs_|outputs_|outputs$)(.*)")
_NEXT_BLOCK = re.compile(r"(.+\.)([1-9]\d{0,5}):input")


def members(path: Path, tree: dict[str, Any]) -> list[Member]:
    root = tree["module_path"]
    values = dict(_walk(tree))
    if values and all(value is None for value in values.values()):
        raise OvdebugError(f"the debugger's summary holds no values. Give the {root}{SUFFIX} beside it.")
    if any(isinstance(value, str) for value in values.values()):
        # The tree drops all blocks but the first and the last, and the model's outputs. Their files are still there.
        files = (file.stem for file in sorted(path.parent.glob("*.safetensors")))
        values |= {stem: stem for stem in files if stem.startswith((f"{root}.", f"{root}_"))}
    first = (tree.get("inputs", {}).get("args") or [None])[0]
    takes_ids = isinstance(first, dict) and first.get("dtype") == "torch.int64"
    found: dict[str, Member] = {}
    for stem, value in values.items():
        name = _name(stem.removeprefix(root), takes_ids)
        name = stem if name in found else name
        opener = partial(_read_file, path.parent, stem) if isinstance(value, str) else partial(_read_print, value)
        found[name] = Member(name, opener)
    # Only modules without children have outputs, but a block's output is the next block's input.
    for name, member in list(found.items()):
        if match := _NEXT_BLOCK.fullmatch(name):
            block = f"{match[1]}{int(match[2]) - 1}"
            if f"{block}:input" in found and _is_chained(match[1]):
                found.setdefault(block, Member(block, member.open))
    return list(found.values())


def _is_chained(prefix: str) -> bool:
    """Whether a list of modules runs one after the other, unlike a list of experts or heads."""
    return prefix.rstrip(".").rpartition(".")[2] in ("layers", "layer", "h", "blocks", "block")


def _walk(node: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the file stem that the debugger gives each tensor, and its value, in the order of the run."""
    yield from _tensors(node.get("inputs"), f"{node['module_path']}_inputs")
    for child in node.get("children", []):
        yield from _walk(child)
    yield from _tensors(node.get("outputs"), f"{node['module_path']}_outputs")


def _tensors(value: Any, stem: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and "dtype" in value and "shape" in value:
        yield stem, value.get("value")
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(item, f"{stem}_{key}")


def _name(stem: str, takes_ids: bool) -> str:
    match = _STEM.fullmatch(stem)
    if match is None:
        return stem
    module, side, key = match.groups()
    if module is None:
        if side == "inputs_args_":
            return "input_ids" if takes_ids and key == "0" else f"input{key}"
        return f"output{key}" if key.isdigit() or not key else key
    if side.startswith("outputs"):
        return f"{module}:output_{key}" if key else module
    return f"{module}:input" if key in ("0", "hidden_states") else f"{module}:input_{key}"


def _read_file(folder: Path, stem: str, wanted: Wanted) -> Stored:
    from ovdebug.formats.safetensors import Archive

    file = folder / f"{stem}.safetensors"
    if re.search(r"[/\\:\0]", stem) or not file.is_file():
        raise OvdebugError(f"{file.name} is not beside it. Copy the debugger's whole folder.")
    try:
        archive = Archive(file)
        if "data" not in archive.names:
            raise OvdebugError("the debugger did not write it. Copy the debugger's whole folder.")
        return Stored(archive.view("data"))
    except OvdebugError as error:
        raise OvdebugError(f"{file.name}: {error}") from error


def _read_print(lines: Any, wanted: Wanted) -> Stored:
    text = "\n".join(map(str, lines)) if isinstance(lines, list) else ""
    if "..." in text or not text:
        raise OvdebugError("the debugger printed this tensor elided with '...'. Run it again with use_repr=False.")
    return printed.parse(text)
