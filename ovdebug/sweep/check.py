"""`check_model`."""

import math
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from ovdebug.diagnosis.outputs.bug_report import environment_of
from ovdebug.diagnosis.steps.reply import costing
from ovdebug.diagnosis.tolerating import tolerating
from ovdebug.errors import OvdebugError, caveats
from ovdebug.experiments.data import IR, Setup
from ovdebug.experiments.lab import Lab, open_lab
from ovdebug.files import StrPath, check_new_folder, make_private_folder
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.registry import KINDS
from ovdebug.kinds.text.judge import TextJudge
from ovdebug.models.exports import Export
from ovdebug.models.hub import Progress
from ovdebug.references.models import ExportReference
from ovdebug.references.opening import reference_of
from ovdebug.references.reference import Reference
from ovdebug.releases.choosing import choose_release
from ovdebug.releases.processes import trusting
from ovdebug.releases.release import Release
from ovdebug.subjects.arguments import Arguments
from ovdebug.subjects.flags import setup_of_flags
from ovdebug.sweep.budget import Budget
from ovdebug.sweep.findings import Findings
from ovdebug.sweep.hunt import Hunt
from ovdebug.sweep.made import ADAPTER, DRAFT
from ovdebug.sweep.result import CheckResult
from ovdebug.sweep.rounding import cost_of_rounding
from ovdebug.sweep.staged_plan import StagedPlan
from ovdebug.sweep.text_plan import TextPlan
from ovdebug.sweep.triage import Triage
from ovdebug.sweep.workloads import Scenario

BUDGET = 300.0
_OUT = "ovdebug-findings"


def check_model(
    model: Export | StrPath,
    device: str = "CPU",
    *,
    reference: Export | StrPath | None = None,
    budget: float = BUDGET,
    seed: int = 0,
    out: StrPath | None = None,
    strict: bool = False,
    max_kl: float | None = None,
    weights: str | None = None,
    trust_remote_code: bool = False,
    release: str | None = None,
    python: StrPath | None = None,
    progress: Progress | None = None,
    **properties: Any,
) -> CheckResult:
    """Hunt for faults of a model on a device for so many seconds, with no prompt that is known to fail.

    Each finding is written to the new folder `out`, as a case and a script. One that needs an optional feature of
    GenAI's makes the verdict faulty only if `strict`. The other arguments are those of `diagnose`.
    """
    asked = Arguments(model, None, reference, device, weights=weights, max_kl=max_kl, properties=properties)
    if asked.is_case or asked.is_received or asked.is_transcript:
        raise OvdebugError(f"{asked.name} is no model. Give a model's folder, or give this to `ovdebug diagnose`.")
    if not 0 < budget < math.inf or not 0 <= seed < 2**32:
        raise OvdebugError("--budget takes seconds above 0, and --seed a number from 0 to 4294967295.")
    folders = (Path(f"{_OUT}-{number}" if number > 1 else _OUT) for number in count(1))
    folder = (Path(out) if out is not None else next(one for one in folders if not one.exists())).absolute()
    check_new_folder(folder, "the findings")
    with trusting(trust_remote_code), open_lab(progress, converts=bool(release or python)) as lab, caveats() as warned:
        lab.start()
        chosen = choose_release(release, python, True, lab.progress)
        result = _in_the_lab(lab, asked, chosen, budget, seed, folder)
        return replace(result, strict=strict, notes=(*dict.fromkeys([*warned, *result.notes]),))


def _in_the_lab(
    lab: Lab, asked: Arguments, release: Release | None, budget: float, seed: int, out: Path
) -> CheckResult:
    setup, source = setup_of_flags(lab, asked, release)
    setup = KINDS[setup.kind].prepared(setup, ())
    if lab.kept:
        raise OvdebugError(
            "GenAI's loaded objects cannot be written to a case. Give an adapter or a draft by its path."
        )
    given = asked.reference if asked.reference is not None else source
    reference = None if given is None else reference_of(given)
    if reference and reference.trace:
        raise OvdebugError(f"{reference.name} is the answer to one prompt. Give the original model or an export.")
    if asked.max_kl is not None and reference is None:
        raise OvdebugError("--max-kl limits the distance from the original model. Give that with --reference.")
    start, was_there = time.monotonic(), out.exists()
    machine = lab.compute("Starting", environment_of, Setup(IR, "", release=release))
    time_left = Budget(lab, budget, lab.progress, start)
    findings = Findings(lab, out, machine, asked.max_kl)
    hunt = Hunt(setup, Triage(lab, asked.name, time_left, findings))
    judge, cost = hunt.triage.judge_of(setup), None
    plan = (
        TextPlan(judge.baseline, setup, out, seed)
        if isinstance(judge, TextJudge)
        else StagedPlan(judge.export, setup, seed)
    )
    make_private_folder(out)
    lab.patience.ends_hangs = True
    # The steps of each run would drown what is being tried.
    lab.progress = lambda _: None
    try:
        exports, defaults = hunt.plan(plan.of_the_export() if reference else []), hunt.plan(plan.of_defaults())
        hunt.sweep(defaults[:1], reference)
        if reference and exports and not hunt.is_blocked:
            cost = _of_the_export(hunt, exports[0], reference, asked.max_kl)
        hunt.sweep(defaults[1:], reference)
        hunt.sweep(hunt.plan(plan.of_options(hunt.answered or ())))
        hunt.finish()
    finally:
        lab.stop()
        _tidy(out, findings, was_there)
    return CheckResult(
        asked.name,
        setup.device,
        (reference or ExportReference(judge.export)).description,
        seed,
        budget,
        round(time.monotonic() - start, 1),
        False,
        tuple(findings.found),
        tuple(hunt.results.values()),
        mean_kl=cost.kl if cost else None,
        top1_agreement=cost.top1 if cost else None,
        tokens_measured=len(cost.distances) if cost else None,
        release=release.name if release else None,
        versions=machine["versions"],
        notes=tuple(hunt.triage.notes),
    )


def _of_the_export(hunt: Hunt, scenario: Scenario, reference: Reference, max_kl: float | None) -> Gap | None:
    """Diagnose each condition whole. Rounding is judged by what it costs on more text than one reply has."""
    judge, cost = hunt.triage.judge_of(hunt.setup), None
    if isinstance(judge, TextJudge) and judge.baseline.needs.is_rounded:
        with hunt.budget.share(1):
            hunt.budget.announce("Measuring what the weights' rounding costs")
            cost = cost_of_rounding(judge.baseline, reference)
        if cost is None:
            return None
    for condition, run, result in hunt.examine(scenario, reference):
        hunt.conclude(scenario, condition, run, tolerating(costing(result, cost), max_kl) if cost else result)
    return cost


def _tidy(out: Path, findings: Findings, was_there: bool) -> None:
    """Remove the adapter and the draft model unless a finding uses them, and a folder that has stayed empty."""
    for folder in (out / name for name in (ADAPTER, DRAFT)):
        if not findings.uses(folder):
            shutil.rmtree(folder, ignore_errors=True)
    if not was_there:
        with suppress(OSError):
            out.rmdir()
