"""Does the same input give the same outputs twice?"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ovdebug.checks.precision import AGREEMENT, SUMMED_IN_F16, noise, output_limit
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model.check import ModelCheck
from ovdebug.diagnosis.proof import AGAIN, test
from ovdebug.kinds.gap import Gap
from ovdebug.runners.devices import is_gpu
from ovdebug.traces.runs import roundings


@dataclass(frozen=True)
class Unrepeatable:
    """The gaps from the first run to a second one, and between two that each had a new process."""

    again: Gap
    fresh: Gap


def ask(check: ModelCheck) -> Iterator[Finding]:
    example, limit = check.example, _limit(check)
    if not check.gap.finite or (again := example.gap(check.repeated, check.outputs)).worst <= limit:
        return

    def once_more(attempt: int) -> Gap:
        return example.gap(
            example.measure(check.lab, check.subject, "Running the model again", attempt)[0], check.outputs
        )

    control = once_more(2)
    first, second = (_in_a_new_process(check, attempt) for attempt in (3, 4))
    fresh = example.gap(second, first)
    proof = test(lambda gap: gap.worst, again, ("loading the model again", fresh), (AGAIN, control), limit)
    yield Finding("state", Unrepeatable(again, fresh), proof=proof, origin="plugin", rank=Rank.STATE)


def _in_a_new_process(check: ModelCheck, attempt: int) -> list[np.ndarray]:
    """The check's own run is no yardstick, since others may have come before it."""
    check.lab.stop()
    return check.example.measure(check.lab, check.subject, "Running the model again", attempt)[0]


def _limit(check: ModelCheck) -> float:
    """A GPU changes to kernels for the shapes that it has met, once they are compiled. Those round otherwise."""
    if not is_gpu(check.subject.device):
        return AGREEMENT
    return max(output_limit(noise(*roundings(check.run))), SUMMED_IN_F16 * (check.precision == "f16"))
