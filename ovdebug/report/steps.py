"""Steps of generation as rows of text."""

from ovdebug.runners.step import Step

HEADER = f"{'step':>4}  {'token':<24} {'prob':>6} {'margin':>7}  runners-up"


def step_row(step: Step, others: int = 2) -> str:
    """Return a step's token, probability, margin and nearest rivals, under `HEADER`."""
    rivals = [candidate for candidate in step.top(others + 1) if candidate.token_id != step.token_id][:others]
    flags = "".join(f"  ({flag})" if flag[0] != "!" else f"  {flag}" for flag in step.flags)
    figures = f"{step.probability:>6.1%} {step.margin:>7.2f}"
    return f"{step.index:>4}  {step.label:<24} {figures}  {', '.join(map(str, rivals))}{flags}".rstrip()


def step_document(step: Step, top: int) -> dict[str, object]:
    fields = ("index", "token_id", "text", "probability", "margin", "forced", "is_stop")
    return {name: getattr(step, name) for name in fields} | {"top": step.top(top)}
