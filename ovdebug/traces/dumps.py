"""Opening the tensors of a dump folder, and what a reader of its comparison must know."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ovdebug.formats import registry
from ovdebug.formats.detection import is_raw
from ovdebug.formats.folders import Dump
from ovdebug.formats.stored import Member, Stored, Wanted
from ovdebug.tensors.elements import ElementType
from ovdebug.tensors.view import View

_FUSION = (
    "A {} dump is named after a node, into which the plugin may have folded the next operation, such as a residual "
    "add. If one tensor differs and those after it match, suspect that."
)
_NOTES = {
    "GPU": _FUSION.format("GPU"),
    "CPU": _FUSION.format("CPU"),
    "transformers": "The transformers debugger keeps only the last forward pass. It is taken as step 0.",
}


class DumpOpener:
    """Opens dumps, and keeps the list of the last archive's tensors so that it is parsed once and not for each."""

    def __init__(self, raw_type: ElementType | None) -> None:
        self._raw_type = raw_type
        self._archive: tuple[Path, dict[str, Member]] | None = None

    def __call__(self, dump: Dump, like: View | None) -> Stored:
        wanted = Wanted(dump.member, like=like if dump.shape is None else None)
        if self._raw_type and is_raw(dump.path):
            wanted = replace(wanted, element=self._raw_type)
        member = self._members(dump.path).get(dump.member) if dump.member is not None else None
        stored = member.open(wanted) if member else registry.read(dump.path, wanted)
        stored = registry.conformed(dump.path, stored, replace(wanted, shape=dump.shape))
        return stored if like is None else registry.shaped_like(stored, like)

    def _members(self, path: Path) -> dict[str, Member]:
        if self._archive is None or self._archive[0] != path:
            self._archive = path, {member.key: member for member in registry.members(path) or []}
        return self._archive[1]


def notes_on(tools: Iterable[str]) -> list[str]:
    """Return what may mislead in the dumps of these tools."""
    return [_NOTES[tool] for tool in sorted(tools) if tool in _NOTES]
