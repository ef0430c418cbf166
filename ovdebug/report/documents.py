"""Results as strict JSON."""

import dataclasses
import json
import math
from pathlib import PurePath
from typing import Any

import numpy as np

from ovdebug.checks.comparison import Comparison
from ovdebug.checks.coverage import Coverage
from ovdebug.diagnosis.bisection import Bisection
from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.sweep.result import CheckResult, FoundFault
from ovdebug.traces.checking import CheckHook
from ovdebug.traces.results import Diff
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
        case CheckHook():
            return plain(
                {"close": bool(value), "parted_at": value.parted_at, "results": value.results} | _verdict(value)
            )
        case Diagnosis():
            words = _attributes(value, "notes", "gaps", "unchecked")
            return _attributes(value, "verdict", "healthy") | _fields(value) | words
        case Finding():
            words = _attributes(value, "cause", "summary", "evidence", "advice", "python", "confirmed", "expected")
            return words | _fields(value)
        case CheckResult():
            return _attributes(value, "verdict", "healthy") | _fields(value)
        case FoundFault():
            found = _fields(value)
            return found.pop("finding") | found
        case Coverage():
            return _attributes(value, "call", "step", "checked", "why")
        case Bisection():
            found = _fields(value)
            return found.pop("diagnosis") | found
        case Trace():
            return plain(_trace(value))
        case PurePath():
            return str(value)
    return _fields(value) if dataclasses.is_dataclass(value) else str(value)


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value) if field.repr}


def _attributes(value: Any, *names: str) -> dict[str, Any]:
    return {name: plain(getattr(value, name)) for name in names}


def _verdict(result: Diff | CheckHook) -> dict[str, Any]:
    return _attributes(result, "verdict", "limits", "differences", "jump", "other_results", "gaps")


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
            "shared_nans": pair.comparison.shared_nans,
            "kl": pair.kl,
            "same_top1": pair.same_top1,
        }
        for pair in result.pairs
    ]
    return {
        "close": bool(result),
        **_verdict(result),
        "run": result.actual.run.number,
        "other_runs": [{"run": other.actual.run.number, "differs": other.differs} for other in result.others],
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
