"""Results as strict JSON."""

import dataclasses
import json
import math
from pathlib import PurePath
from typing import Any

import numpy as np

from ovdebug.checks.comparison import Comparison
from ovdebug.traces.diff import Diff
from ovdebug.traces.trace import Trace


def dumps(document: Any) -> str:
    """Return strict JSON. A NaN or an Inf, which it cannot hold, becomes the string "nan", "inf" or "-inf"."""
    return json.dumps(plain(document), indent=2, allow_nan=False)


def plain(value: Any) -> Any:
    """Reduce results, arrays and paths to what JSON holds."""
    match value:
        case None | str() | bool() | int():
            return value
        case np.ndarray() | np.generic():
            return plain(value.tolist())
        case float():
            return value if math.isfinite(value) else str(value)
        case dict():
            return {str(key): plain(item) for key, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
        case Comparison():
            return {"close": bool(value), "worst_index": plain(value.worst_index), **_fields(value)}
        case Diff():
            return plain(_diff(value))
        case Trace():
            return plain(_trace(value))
        case PurePath():
            return str(value)
    return _fields(value) if dataclasses.is_dataclass(value) else str(value)


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value) if field.repr}


def _diff(result: Diff) -> dict[str, Any]:
    pairs = [
        {
            "step": pair.step,
            "name": pair.name,
            "kind": pair.kind,
            "close": bool(pair.comparison),
            "error": pair.error,
            "max_abs": pair.comparison.max_abs,
            "mismatches": pair.comparison.mismatches,
            "problem": pair.comparison.problem,
            "hint": pair.comparison.hint,
            "kl": pair.kl,
            "same_top1": pair.same_top1,
        }
        for pair in result.pairs
    ]
    return {
        "close": bool(result),
        "parted_at": result.parted_at,
        "mean_kl": result.mean_kl,
        "top1_agreement": result.top1_agreement,
        "only_actual": result.only_actual,
        "only_expected": result.only_expected,
        "remarks": result.remarks,
        "pairs": pairs,
        "kv": {name: {"positions": at, "errors": errors} for name, (at, errors) in result.kv_errors().items()},
    }


def _trace(trace: Trace) -> dict[str, Any]:
    return {
        "folder": trace.folder,
        "complete": trace.complete,
        "statistics_only": trace.statistics_only,
        "runs": trace.runs,
        "run": trace.run,
        "versions": trace.versions,
        "steps": trace.steps,
        "names": trace.names(),
    }
