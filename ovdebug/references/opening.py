"""From what a user names to a reference."""

from ovdebug.files import StrPath
from ovdebug.models.exports import Export
from ovdebug.models.references import OriginalModel, resolve_reference
from ovdebug.references.models import ExportReference, OriginalReference
from ovdebug.references.recorded import TraceReference
from ovdebug.references.reference import Reference
from ovdebug.traces.trace import Trace


def reference_of(given: Trace | Export | OriginalModel | StrPath) -> Reference:
    match resolve_reference(given):
        case OriginalModel() as original:
            return OriginalReference(original)
        case Export() as export:
            return ExportReference(export)
        case trace:
            return TraceReference(trace)
