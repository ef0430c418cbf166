"""Every kind, by the `kind` of a setup."""

from ovdebug.experiments.data import IR
from ovdebug.kinds.kind import Kind
from ovdebug.kinds.plain.kind import Plain
from ovdebug.kinds.staged.registry import STAGED_KINDS
from ovdebug.kinds.text.kind import Text
from ovdebug.runners.pipelines.building import TEXT_KINDS

KINDS: dict[str, Kind] = {**dict.fromkeys(TEXT_KINDS, Text()), IR: Plain(), **STAGED_KINDS}
