"""Every kind, by the `kind` of a setup."""

from ovdebug.experiments.data import IR
from ovdebug.kinds.kind import Kind
from ovdebug.kinds.plain.kind import PlainKind
from ovdebug.kinds.staged.registry import STAGED_KINDS
from ovdebug.kinds.text.kind import TextKind
from ovdebug.runners.pipelines.building import TEXT_KINDS

KINDS: dict[str, Kind] = {**dict.fromkeys(TEXT_KINDS, TextKind()), IR: PlainKind(), **STAGED_KINDS}
