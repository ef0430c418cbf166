"""Does the same input give the same outputs twice?"""

from collections.abc import Iterator

from ovdebug.checks.precision import AGREEMENT, SUMMED_IN_F16, noise, output_limit
from ovdebug.diagnosis.findings import REPORT_IT, Finding, Rank
from ovdebug.diagnosis.model.check import ModelCheck
from ovdebug.diagnosis.proof import Proof
from ovdebug.kinds.gap import Gap
from ovdebug.runners.devices import is_gpu
from ovdebug.traces.runs import roundings


def ask(check: ModelCheck) -> Iterator[Finding]:
    example, limit = check.example, _limit(check)
    if not check.gap.finite or (again := example.gap(check.repeated, check.outputs)).worst <= limit:
        return

    def once_more(attempt: int) -> Gap:
        return example.gap(example.measure(check.lab, check.subject, "Repeating that", attempt)[0], check.outputs)

    control = once_more(2)
    check.lab.stop()
    fresh = once_more(3)
    proof = Proof.of_gaps("building it anew", "asking the same build again", again, fresh, control, limit)
    cause = "State leaks from one request to the next" if proof.holds else "A kernel may not be deterministic"
    yield Finding(
        "state",
        f"the same request gives other {'outputs' if again.kl is None else 'logits'} when it is repeated",
        (f"Between two runs on the same input: {again}.", f"Between the first and one in a new process: {fresh}."),
        f"{cause}. {REPORT_IT}",
        proof=proof,
        origin="plugin",
        rank=Rank.STATE,
    )


def _limit(check: ModelCheck) -> float:
    """A GPU changes to kernels for the shapes that it has met, once they are compiled. Those round otherwise."""
    if not is_gpu(check.subject.device):
        return AGREEMENT
    return max(output_limit(noise(*roundings(check.run))), SUMMED_IN_F16 * (check.precision == "f16"))
