"""Reading a text pipeline's result, as a case holds it."""

from typing import Any

from ovdebug.experiments.data import Native


def sequences(result: Any, row: int = 0, rows: int = 1) -> list[str | list[int]]:
    """Return the texts or the ids that one of a call's prompts got, the best first."""
    if isinstance(result, list):
        own = result[row] if row < len(result) else None
        return list(own.fields.get("m_generation_ids") or ()) if isinstance(own, Native) else []
    if not isinstance(result, Native):
        return [result] if isinstance(result, str) else []
    if "generated_ids" in result.fields:
        return [result.fields["generated_ids"]]
    every = result.fields.get("texts") or result.fields.get("tokens") or []
    count = len(every) // rows
    return every[row * count :][:count]
