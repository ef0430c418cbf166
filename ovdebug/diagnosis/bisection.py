"""`bisect`: between which two releases does a fault come or go?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.errors import OvdebugError
from ovdebug.experiments.lab import Lab, open_lab
from ovdebug.files import StrPath
from ovdebug.models.exports import Export
from ovdebug.models.hub import Progress
from ovdebug.releases.installing import available, install
from ovdebug.releases.processes import trusting
from ovdebug.releases.release import Number, Release, name_of, parse_release
from ovdebug.subjects.arguments import Arguments
from ovdebug.traces.trace import Trace


@dataclass(frozen=True, slots=True)
class GoodUnder:
    release: str


@dataclass(frozen=True, slots=True)
class Tried:
    """`why` is the fault of a bad release, or what kept one from being judged."""

    release: str
    verdict: Literal["good", "bad", "skipped"]
    why: str | None = None


@dataclass(frozen=True, slots=True)
class Bisection:
    """`good` and `bad` are neighbours, but for those that are `skipped` between them. `diagnosis` is of the bad one."""

    good: str
    bad: str
    change: Literal["regression", "fix"]
    skipped: tuple[str, ...]
    tried: tuple[Tried, ...]
    diagnosis: Diagnosis


def bisect(
    model: Export | StrPath,
    prompt: Any = None,
    reference: Trace | Export | StrPath | None = None,
    *,
    good: str,
    bad: str,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Bisection:
    """Find the two neighbouring releases between which a fault comes or goes, and diagnose the bad one.

    The fault is what `diagnose` finds under `bad` and not under `good`, which may be the later one. Other keywords are
    those of `diagnose`. Without a reference, it is the model itself under the good release, on the CPU in f32.
    """
    asked = Arguments.of(model=model, prompt=prompt, reference=reference, **options)
    ends = parse_release(good), parse_release(bad)
    if ends[0] == ends[1]:
        raise OvdebugError(f"--good and --bad are both {name_of(ends[0])}. Give two releases.")
    if asked.is_received:
        raise OvdebugError(f"{model} cannot be run again. Give a case or a model.")
    with trusting(trust_remote_code), open_lab(progress, confined=asked.is_case, converts=True) as lab:
        return _ReleaseSearch(lab, asked).run(*ends)


def narrow(line: Sequence[Number], is_bad: Callable[[Number], bool | None]) -> tuple[Number, Number]:
    """Halve a line of releases from a good one to a bad one. One that cannot be judged gives way to the next."""
    left = list(line)
    while len(left) > 2:
        middle = len(left) // 2
        if (found := is_bad(left[middle])) is None:
            del left[middle]
        else:
            left = left[: middle + 1] if found else left[middle:]
    return left[0], left[1]


class _ReleaseSearch:
    def __init__(self, lab: Lab, asked: Arguments) -> None:
        self._lab, self._asked, self._with_genai = lab, asked, not asked.inputs
        self._tried: dict[Number, Tried] = {}
        # What the good end has too, and what only the bad end has.
        self._shared: list[Finding] = []
        self._fault: list[Finding] = []

    def run(self, good: Number, bad: Number) -> Bisection:
        self._lab.trusted = self._install(good)
        self._install(bad)
        self._check_ends(good, bad)
        between = [one for one in available(self._with_genai) if min(good, bad) < one < max(good, bad)]
        good, bad = narrow([good, *(between if good < bad else between[::-1]), bad], self._is_bad)
        self._lab.trusted = self._install(good)
        diagnosis = self._diagnose(self._asked, bad)
        findings = sorted(diagnosis.findings, key=lambda one: not _is_among(one, self._fault))
        findings = [_with_release(one, good) if _is_among(one, self._fault) else one for one in findings]
        return Bisection(
            name_of(good),
            name_of(bad),
            "regression" if good < bad else "fix",
            tuple(name_of(one) for one in between if min(good, bad) < one < max(good, bad)),
            tuple(self._tried[one] for one in sorted(self._tried)),
            replace(diagnosis, findings=tuple(findings)),
        )

    def _check_ends(self, good: Number, bad: Number) -> None:
        self._shared, of_bad = self._faults_of_end(good), self._faults_of_end(bad)
        self._fault = [one for one in of_bad if not _is_among(one, self._shared)]
        if self._fault:
            self._tried = {good: Tried(name_of(good), "good"), bad: Tried(name_of(bad), "bad", self._fault[0].summary)}
        elif only_good := [one for one in self._shared if not _is_among(one, of_bad)]:
            raise OvdebugError(
                f"It is {name_of(good)} that has a fault which {name_of(bad)} lacks: {only_good[0].summary}. "
                "Swap --good and --bad."
            )
        elif of_bad:
            raise OvdebugError(
                f"{name_of(good)} and {name_of(bad)} have the same fault: {of_bad[0].summary}. "
                "Give another --good, or run `ovdebug diagnose`."
            )
        else:
            raise OvdebugError(
                f"Neither {name_of(good)} nor {name_of(bad)} shows a fault; any other token is a near tie or rounding. "
                "Give the inputs, the device and the properties that show it, or capture the script."
            )

    def _faults_of_end(self, number: Number) -> list[Finding]:
        try:
            return self._faults(number)
        except OvdebugError as error:
            raise OvdebugError(f"Under {name_of(number)}: {error}") from error

    def _is_bad(self, number: Number) -> bool | None:
        self._install(number)  # A download that fails says nothing of the release, so it ends the search.
        name = name_of(number)
        try:
            found = [one for one in self._faults(number) if not _is_among(one, self._shared)]
        except (OvdebugError, RuntimeError) as error:
            self._tried[number] = Tried(name, "skipped", str(error))
            return None
        if same := [one for one in found if _is_among(one, self._fault)]:
            self._tried[number] = Tried(name, "bad", same[0].summary)
            return True
        if found:
            self._tried[number] = Tried(name, "skipped", f"another fault may hide this one: {found[0].summary}")
            return None
        self._tried[number] = Tried(name, "good")
        return False

    def _faults(self, number: Number) -> list[Finding]:
        result = self._diagnose(replace(self._asked, reproducer=None), number)
        if result.verdict == "incomplete" and not self._asked.partial:
            raise OvdebugError(f"Not all was compared. {result.gaps[0]} --partial accepts that.")
        return [one for one in result.findings if one.rank < Rank.RISK or one.rank == Rank.UNEXPLAINED]

    def _diagnose(self, asked: Arguments, number: Number) -> Diagnosis:
        from ovdebug.diagnosis.running import run_diagnosis

        try:
            return run_diagnosis(self._lab, asked, self._install(number))[1]
        finally:
            self._lab.stop()

    def _install(self, number: Number) -> Release:
        return install(number, self._with_genai, self._lab.progress)


def _is_among(finding: Finding, others: Sequence[Finding]) -> bool:
    return any((finding.identity, finding.call) == (other.identity, other.call) for other in others)


def _with_release(finding: Finding, good: Number) -> Finding:
    return replace(finding.adding(GoodUnder(name_of(good))), fix=finding.fix or {"release": name_of(good)})
