"""`check_model`."""

import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from ovdebug.cases.secrets import without_secrets
from ovdebug.diagnosis.outputs.bug_report import environment_of
from ovdebug.diagnosis.steps.reply import costing
from ovdebug.diagnosis.tolerating import tolerating
from ovdebug.errors import Interrupted, OvdebugError, caveats
from ovdebug.experiments.data import IR, Native, Setup
from ovdebug.experiments.lab import Lab, open_lab
from ovdebug.files import StrPath, check_new_folder, make_private_folder, writing
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.registry import KINDS
from ovdebug.kinds.text.judge import TextJudge
from ovdebug.models.exports import Export
from ovdebug.models.hub import Progress
from ovdebug.models.pipelines import TALKER_IR
from ovdebug.references.models import ExportReference
from ovdebug.references.opening import reference_of
from ovdebug.releases.choosing import choose_release
from ovdebug.releases.processes import trusting
from ovdebug.releases.release import Release
from ovdebug.subjects.arguments import Arguments
from ovdebug.subjects.flags import setup_of_flags
from ovdebug.sweep.budget import Budget
from ovdebug.sweep.findings import Findings
from ovdebug.sweep.hunt import Hunt
from ovdebug.sweep.made import FOLDERS
from ovdebug.sweep.result import CheckResult
from ovdebug.sweep.rounding import cost_of_rounding
from ovdebug.sweep.scope import BUDGET, Scope
from ovdebug.sweep.staged_plan import StagedPlan
from ovdebug.sweep.text_plan import TextPlan
from ovdebug.sweep.triage import Triage
from ovdebug.sweep.workloads import Scenario

_OUT = "ovdebug-findings"


def check_model(
    model: Export | StrPath,
    device: str = "CPU",
    *,
    reference: Export | StrPath | None = None,
    budget: float = BUDGET,
    seed: int = 0,
    features: int | None = None,
    skip: str | Sequence[str] = (),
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
    GenAI's makes the verdict faulty only if `strict`. At most so many `features` are tried together, and no condition
    with a text of `skip` in its name or its features. The other arguments are those of `diagnose`.
    """
    asked = Arguments(model, None, reference, device, weights=weights, max_kl=max_kl, properties=properties)
    if asked.is_case or asked.is_received or asked.is_transcript:
        raise OvdebugError(f"{asked.name} is no model. Give a model's folder, or give this to `ovdebug diagnose`.")
    scope = Scope(budget, seed, features, [skip] if isinstance(skip, str) else skip)
    folder = None if out is None else Path(out).absolute()
    if folder:
        check_new_folder(folder, "the findings")
    with trusting(trust_remote_code), open_lab(progress, converts=bool(release or python)) as lab, caveats() as warned:
        lab.start()
        chosen = choose_release(release, python, True, lab.progress)
        result, was_interrupted = _in_the_lab(lab, asked, chosen, scope, folder)
        result = replace(result, strict=strict, notes=(*dict.fromkeys([*warned, *result.notes]),))
    if was_interrupted:
        raise Interrupted(result)
    return result


def _in_the_lab(
    lab: Lab, asked: Arguments, release: Release | None, scope: Scope, folder: Path | None
) -> tuple[CheckResult, bool]:
    """Also return whether Ctrl-C has ended it."""
    setup, original = setup_of_flags(lab, asked, release)
    setup = KINDS[setup.kind].prepared(setup, ())
    if lab.kept:
        raise OvdebugError(
            "GenAI's loaded objects cannot be written to a case. Give an adapter or a draft by its path."
        )
    given = asked.reference if asked.reference is not None else original
    reference = None if given is None else reference_of(given)
    if reference and reference.trace:
        raise OvdebugError(f"{reference.name} is the answer to one prompt. Give the original model or an export.")
    if asked.max_kl is not None and reference is None:
        raise OvdebugError("--max-kl limits the distance from the original model. Give that with --reference.")
    start = time.monotonic()
    machine = lab.compute("Starting", environment_of, Setup(IR, "", release=release))
    time_left = Budget(lab, scope.budget, lab.progress, start)
    judge, cost, was_interrupted = KINDS[setup.kind].open(lab, setup, asked.name, False), None, False
    was_there, out = bool(folder and folder.exists()), _made(folder)
    findings = Findings(lab, out, machine, asked.max_kl)
    hunt = Hunt(setup, scope, Triage(lab, asked.name, time_left, findings), reference)
    plan = (
        TextPlan(judge.baseline, setup, out, scope.seed)
        if isinstance(judge, TextJudge)
        else StagedPlan(judge.export, setup, scope.seed)
    )
    lab.patience.ends_hangs = True
    # Hundreds of small ones would push out those that took long.
    lab.keeps_answers = False
    # The steps of each run would drown what is being tried.
    lab.progress = lambda _: None
    try:
        exports, defaults = hunt.plan(plan.of_the_export() if reference else []), hunt.plan(plan.of_defaults())
        if not defaults or (reference and not exports):
            left = "to compare with the reference" if defaults else "with GenAI's defaults"
            raise OvdebugError(f"--skip leaves no condition {left}. Skip fewer.")
        hunt.sweep(defaults[:1])
        if exports and not hunt.is_blocked:
            cost = _of_the_export(hunt, plan, exports[0], asked.max_kl)
        hunt.sweep(defaults[1:])
        hunt.sweep(hunt.plan(plan.of_options(hunt.answered)))
        hunt.finish()
    except KeyboardInterrupt:
        was_interrupted = True
        time_left.end()
        hunt.plan(plan.of_options(hunt.answered) if not any(one.features for one in hunt.results.values()) else [])
        hunt.finish()
    finally:
        lab.stop()
        _tidy(out, findings, was_there)
    names = [name for one in hunt.results.values() for name in (one.name, *one.features)]
    notes = [*hunt.triage.notes, *(f"No condition has {text!r} in its name." for text in scope.unused(names))]
    if Path(setup.model, TALKER_IR).is_file():
        notes.append("Only the text was checked, in a VLMPipeline. `ovdebug diagnose` examines the speech too.")
    result = CheckResult(
        asked.name,
        setup.device,
        (reference or ExportReference(judge.export)).description,
        scope.seed,
        scope.budget,
        round(time.monotonic() - start, 1),
        False,
        tuple(findings.found),
        tuple(hunt.results.values()),
        mean_kl=cost.kl if cost else None,
        top1_agreement=cost.top1 if cost else None,
        tokens_measured=len(cost.distances) if cost else None,
        properties={key: _shown(value) for key, value in without_secrets(setup.properties).items()},
        release=release.name if release else None,
        versions=machine["versions"],
        notes=(*notes, *["Ctrl-C has ended the check early."] * was_interrupted),
    )
    return result, was_interrupted


def _shown(value: Any) -> str:
    return value.type if isinstance(value, Native) else str(value)


def _made(folder: Path | None) -> Path:
    """Without a name, take the first that is free. Another check may be choosing one too."""
    paths = (Path(f"{_OUT}-{number}" if number > 1 else _OUT).absolute() for number in count(1))
    while folder is None:
        with writing(path := next(paths)), suppress(FileExistsError):
            path.mkdir()
            folder = path
    make_private_folder(folder)
    return folder


def _of_the_export(hunt: Hunt, plan: TextPlan | StagedPlan, scenario: Scenario, max_kl: float | None) -> Gap | None:
    """Diagnose each condition whole. Rounding is judged by what it costs on more text than one reply has."""
    judge, cost = hunt.triage.judge_of(hunt.setup), None
    if isinstance(plan, TextPlan) and plan.baseline.needs.is_rounded:
        assert isinstance(judge, TextJudge) and hunt.reference
        try:
            with hunt.budget.share(1):
                hunt.budget.announce("Measuring what the weights' rounding costs")
                cost = cost_of_rounding(judge, hunt.reference)
        except OvdebugError as error:
            hunt.give_up(scenario, scenario.conditions, error)
            hunt.sweep(hunt.plan(plan.of_rounding()))
        if cost is None:
            return None
    for condition, run, result in hunt.examine(scenario):
        hunt.conclude(scenario, condition, run, tolerating(costing(result, cost), max_kl) if cost else result)
    return cost


def _tidy(out: Path, findings: Findings, was_there: bool) -> None:
    """Remove the adapter and the draft model unless a finding uses them, and a folder that has stayed empty."""
    for feature, name in FOLDERS.items():
        if not any(feature in one.needs for one in findings.found):
            shutil.rmtree(out / name, ignore_errors=True)
    if not was_there:
        with suppress(OSError):
            out.rmdir()
