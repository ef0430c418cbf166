"""What `check` gives back."""

from dataclasses import dataclass, field
from typing import Literal

from ovdebug.diagnosis.findings import Finding
from ovdebug.display import rendered

Status = Literal["passed", "failed", "refused", "not judged", "not reached", "skipped"]


@dataclass(frozen=True, slots=True)
class ConditionResult:
    """`features` are the optional ones that it was tried with. GenAI has `refused` what it does not offer here.

    One that has failed has the place of its `finding`, and a `why` if it only looks like that one.
    """

    name: str
    features: tuple[str, ...]
    status: Status
    why: str = ""
    finding: int | None = None


@dataclass(frozen=True, slots=True)
class FoundFault:
    """A finding with the optional features that it `needs`, its case, and a script that needs no ovdebug.

    `shown` says whether that script has failed when it was run, and is None where it was not.
    """

    finding: Finding
    needs: tuple[str, ...]
    case: str
    script: str
    shown: bool | None
    # What `diagnose` needs beside the case.
    flags: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, repr=False)
class CheckResult:
    """`mean_kl` and `top1_agreement` are what the weights' rounding costs over `tokens_measured` of its replies."""

    model: str
    device: str
    reference: str
    seed: int
    budget: float
    seconds: float
    strict: bool
    findings: tuple[FoundFault, ...]
    conditions: tuple[ConditionResult, ...]
    mean_kl: float | None = None
    top1_agreement: float | None = None
    tokens_measured: int | None = None
    # The user's own, with which every condition was tried.
    properties: dict[str, str] = field(default_factory=dict)
    release: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def counts(self, features: tuple[str, ...]) -> bool:
        """Whether the verdict is also about these optional features."""
        return self.strict or not features

    @property
    def open_conditions(self) -> list[ConditionResult]:
        """Those that the verdict is about, and that have none."""
        return [x for x in self.conditions if self.counts(x.features) and x.status in ("not judged", "not reached")]

    @property
    def verdict(self) -> Literal["healthy", "incomplete", "faulty"]:
        failed = (one.features for one in self.conditions if one.status == "failed")
        if any(map(self.counts, [*(one.needs for one in self.findings), *failed])):
            return "faulty"
        is_whole = any(one.status == "passed" for one in self.conditions) and not self.open_conditions
        return "healthy" if is_whole else "incomplete"

    @property
    def healthy(self) -> bool:
        return self.verdict == "healthy"

    def __str__(self) -> str:
        return str(rendered("check", self))

    __repr__ = __str__
