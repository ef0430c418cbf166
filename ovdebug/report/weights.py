"""The verdicts on a model's weights, as JSON and as text."""

from collections import Counter
from typing import Any

from ovdebug.graph.weight_check import WeightVerdict, other_checkpoint
from ovdebug.report.tables import table
from ovdebug.text import counted
from ovdebug.traces.coverage import PARTIAL

_LISTED = 30
_SAID = {
    "same": "equal",
    "rounded": "within half a step",
    "rescaled": "within half a step, with scales that cancel",
    "unknown": "not judged",
}


def weights_document(verdicts: list[WeightVerdict], partial: bool) -> dict[str, Any]:
    counts = Counter(one.status for one in verdicts)
    verdict = "MISMATCH" if counts["wrong"] else "INCOMPLETE" if counts["unknown"] and not partial else "match"
    return {
        "close": verdict == "match",
        "verdict": verdict,
        "counts": dict(counts),
        "other_checkpoint": other_checkpoint(verdicts) is not None,
        "weights": verdicts,
    }


def weights_text(document: dict[str, Any]) -> str:
    verdicts, counts = document["weights"], document["counts"]
    head = counted(len(verdicts), "weight")
    head = f"{counts['wrong']} of {head} are not the reference's, rounded" if "wrong" in counts else head
    parts = "; ".join(f"{counts[status]} {said}" for status, said in _SAID.items() if status in counts)
    lines = [f"{document['verdict']}: {head}" + f" ({parts})" * bool(parts)]
    if why := other_checkpoint(verdicts):
        lines.append(f"  {why}, so the reference may be another checkpoint, such as the base of a fine-tuned model.")
    lines += [f"  {PARTIAL}"] * (document["verdict"] == "INCOMPLETE")
    odd = [one for status in ("wrong", "unknown") for one in verdicts if one.status == status]
    rows = [(x.name, x.stored, "" if x.error is None else f"{x.error:.2g}", x.detail) for x in odd[:_LISTED]]
    if rows:
        lines += ["", table([("weight", "stored as", "rel L2", ""), *rows], "<<>")]
    if len(odd) > _LISTED:
        lines.append(f"... and {len(odd) - _LISTED} more. --json lists them all.")
    return "\n".join(lines)
