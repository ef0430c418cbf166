"""Does the same input give the same outputs twice?"""

from collections.abc import Iterator

from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.inquiry import Inquiry
from ovdebug.kinds.gap import AGREEMENT


def ask(inquiry: Inquiry) -> Iterator[Finding]:
    if not inquiry.gap.finite:
        return
    outputs, _ = inquiry.example.measure(inquiry.lab, inquiry.subject, "Repeating that", attempt=1)
    if (again := inquiry.example.gap(outputs, inquiry.outputs)).distance > AGREEMENT:
        yield Finding(
            "state",
            f"the same request gives other {'outputs' if again.kl is None else 'logits'} when it is repeated",
            (f"Between two runs on the same input: {again}.",),
            "State leaks from one request to the next, or a kernel is not deterministic. Report it with `ovdebug env`.",
            confirmed=True,
            origin="plugin",
            rank=Rank.STATE,
        )
