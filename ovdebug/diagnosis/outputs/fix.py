"""`--fix`: a copy of the model with what cured it, written once all that was asked of the model goes well."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from ovdebug.checks.precision import PRECISION
from ovdebug.diagnosis.findings import Diagnosis, Finding, Mended, Rank
from ovdebug.diagnosis.job import Job
from ovdebug.diagnosis.merging import identity
from ovdebug.diagnosis.model.kernels.mending import ModelMender
from ovdebug.diagnosis.stages.mending import StagedMender
from ovdebug.errors import OvdebugError
from ovdebug.experiments.lab import Lab

_NONE = "No mended model was written"


class Mender(Protocol):
    """The steps of mending that depend on the kind of model, in their order."""

    # What is done to the model, as a phrase.
    changes: str

    def try_out(self) -> Diagnosis:
        """Change a twin of the model, and ask of it all that was asked of the original."""

    def measure_cost(self) -> tuple[float | None, str]:
        """Return the twin's time over the original's, and a sentence on it."""

    def write(self, folder: Path) -> Path:
        """Write the copy, and return the path to load it by."""

    def how_it_went(self, after: Diagnosis) -> str:
        """Say in a sentence what the twin's diagnosis has shown."""

    def remarks(self) -> list[str]:
        """Return what a user of the copy should know."""


def mend(lab: Lab, job: Job, result: Diagnosis, folder: Path) -> Diagnosis:
    """Return the diagnosis with the mended model, or with a note on why there is none."""
    is_staged = bool(result.stages)
    usable = {"edit", "settings"} if is_staged else {"edit"}
    cured = [one for one in result.findings if one.confirmed and one.fix and usable & one.fix.keys()]
    if not cured:
        return _noted(result, f"{_NONE}: {_why_not(result)}")
    mender: Mender = StagedMender(lab, job, cured) if is_staged else ModelMender(lab, job, cured[0])
    try:
        after = mender.try_out()
    except OvdebugError as error:
        tried = "" if is_staged else f"with {mender.changes}, "
        return _noted(result, f"{_NONE}: {tried}it could not be checked. {error}")
    for left in after.findings:
        if _is_uncured(result, left) or (is_staged and _is_among(left, cured)):
            still = f"another diagnosis still finds this. {left.cause}: {left.summary}."
            return _noted(result, f"{_NONE}: with {mender.changes}, {still}")
    slowdown, cost = mender.measure_cost()
    try:
        copy = mender.write(folder)
    except OvdebugError as error:
        return _noted(result, f"{_NONE}. {error}")
    others = [f"Not cured by it: {one.summary}." for one in after.findings]
    mended = Mended(
        folder=str(folder),
        fix=cured[0].fix or {},
        summary=f"{copy} is a copy of the model with {mender.changes}.",
        evidence=(mender.how_it_went(after), *others, cost, *mender.remarks()),
        slowdown=slowdown,
    )
    return replace(result, mended=mended)


def _noted(result: Diagnosis, note: str) -> Diagnosis:
    return replace(result, notes=(*result.notes, note))


def _why_not(result: Diagnosis) -> str:
    if not result.findings:
        return "no fault was found."
    if "emulate" in result.properties:
        return "only the device itself can show that an edit cures it. Run this there, without --emulate."
    known = (one.fix["properties"] for one in result.findings if one.confirmed and one.fix and "properties" in one.fix)
    passing = ", ".join(f"{key}={value}" for key, value in next(known, {}).items())
    instead = f" Pass {passing} instead." if passing else ""
    return f"no edit of the model was shown to cure the fault.{instead}"


def _is_uncured(before: Diagnosis, finding: Finding) -> bool:
    """Whether a finding of the edited model keeps the edit from being a fix. The weights' rounding is not its job."""
    if finding.cause in ("near-tie", "weight-compression") or finding.rank in (Rank.RISK, Rank.MINOR):
        return False
    if finding.cause == "runtime-setting":
        return finding.setting == PRECISION
    return finding.origin in ("plugin", None) or not _is_among(finding, before.findings)


def _is_among(finding: Finding, others: Iterable[Finding]) -> bool:
    return identity(finding) in map(identity, others)
