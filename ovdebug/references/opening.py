"""From what a user names to a reference."""

from ovdebug.files import StrPath
from ovdebug.models.exports import Export
from ovdebug.models.references import Source, resolve_reference
from ovdebug.references.models import ExportReference, SourceReference
from ovdebug.references.recorded import TraceReference
from ovdebug.references.reference import Reference
from ovdebug.traces.trace import Trace


def reference_of(given: Trace | Export | Source | StrPath) -> Reference:
    match resolve_reference(given):
        case Source() as source:
            return SourceReference(source)
        case Export() as export:
            return ExportReference(export)
        case trace:
            return TraceReference(trace)
