"""Where two replies part, and how narrowly that was decided."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ovdebug.checks.logits import tie_limit
from ovdebug.kinds.staged.data import Flow, Outcome
from ovdebug.kinds.staged.kind import StagedKind
from ovdebug.runners.pipelines.ends import of_model
from ovdebug.text import first_difference


@dataclass(frozen=True, eq=False)
class Parting:
    """At this `step` of the reply, one side's choice has a `lead` over the other's in these `logits`."""

    step: int
    lead: float
    logits: np.ndarray

    def is_tie(self, level: float) -> bool:
        return self.lead <= tie_limit(self.logits, level)

    def said(self, side: str, level: float) -> str:
        limit = tie_limit(self.logits, level)
        return f"In {side}, the choice at step {self.step} leads by {self.lead:.2g}; rounding explains {limit:.1g}."


def parting(kind: StagedKind, trusted: Flow, other: Outcome) -> Parting | None:
    """Return the closest choice that can have led to the other reply.

    A transcript leaves tokens out, such as its times. Of those, and of a stop token, the other's choice is not known,
    so it is taken to be the second best.
    """
    ours, theirs = trusted.outcome.tokens, other.tokens
    if ours is None or theirs is None:
        return None
    step, found = first_difference(ours, theirs), []
    for row, shown, is_shown in _choices(kind, trusted):
        if is_shown and shown == step and step < len(theirs):
            found.append(Parting(step, abs(float(row[ours[step]] - row[theirs[step]])), row))
        elif shown == step or (step is None and not is_shown):
            second, best = np.partition(row, -2)[-2:]
            found.append(Parting(shown, float(best - second), row))
        if kind.summed_tokens and (shown == step or step is None):
            lead = np.logaddexp.reduce(row[-kind.summed_tokens :]) - row[: -kind.summed_tokens].max()
            found.append(Parting(shown, abs(float(lead)), row))
    return min(found, key=lambda one: one.lead, default=None)


def reply_logits(kind: StagedKind, flow: Flow) -> list[np.ndarray]:
    """Return the logits from which each token of the reply was chosen."""
    return [row for row, _, is_shown in _choices(kind, flow) if is_shown]


def _choices(kind: StagedKind, flow: Flow) -> Iterator[tuple[np.ndarray, int, bool]]:
    """Yield each pass's logits, how many of the reply's tokens came before it, and whether it gives the next."""
    passes, tokens, shown = of_model(flow.passes, kind.decoder or ""), flow.outcome.tokens or [], 0
    for one, following in zip(passes, [*passes[1:], None], strict=False):
        fed = following.inputs.get("input_ids") if following else None
        is_shown = shown < len(tokens) and (fed is None or fed.reshape(-1).tolist() == [tokens[shown]])
        yield one.outputs["logits"].reshape(-1), shown, is_shown
        shown += is_shown
