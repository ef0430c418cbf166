"""`--fix`: a copy of the model with the edit that cured it, written once all that was asked of the model goes well."""

import shutil
import timeit
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from ovdebug.checks.precision import PRECISION
from ovdebug.diagnosis.bundles.sending import Sent
from ovdebug.diagnosis.findings import Diagnosis, Finding, Mended, Rank
from ovdebug.diagnosis.job import Job
from ovdebug.diagnosis.kernels.twins import edited_twin
from ovdebug.errors import OvdebugError, native_reason
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import Setup
from ovdebug.experiments.lab import Lab
from ovdebug.experiments.reviving import Reviver
from ovdebug.files import new_folder
from ovdebug.graph.edits import Edit
from ovdebug.graph.extraction import Parts
from ovdebug.graph.ir import Graph
from ovdebug.kinds.text.plainest import FEATURES
from ovdebug.kinds.text.requests import GREEDY
from ovdebug.releases import genai
from ovdebug.runners.devices import compile_model, plugin_properties
from ovdebug.text import counted

NONE = "No mended model was written"
_REPEATS = 5


def mend(lab: Lab, job: Job, result: Diagnosis, folder: Path) -> Diagnosis:
    """Return the diagnosis with the mended model, or with a note on why there is none."""
    finding = next((one for one in result.findings if one.confirmed and "edit" in (one.fix or {})), None)
    if finding is None or finding.fix is None:
        return noted(result, f"{NONE}: {why_not(result)}")
    edit, sent = Edit.of(finding.fix), job.sent(finding)
    original, is_plain = Path(sent.model), sent.inputs is not None
    try:
        edited = edited_twin(lab, Parts(Graph.read(original)), edit, sent.setup.release, is_plain)
        after = job.again(sent.model, edited)
    except OvdebugError as error:
        return noted(result, f"{NONE}: with {edit}, it could not be checked. {error}")
    if left := next(filter(partial(is_uncured, result), after.findings), None):
        note = f"{NONE}: with {edit}, another diagnosis still finds this. {left.cause}: {left.summary}."
        return noted(result, note)
    slowdown, cost = _cost(lab, sent, edited)
    try:
        _write(original, edited, is_plain, folder)
    except OvdebugError as error:
        return noted(result, f"{NONE}. {error}")
    evidence = [_checked(after), *(f"Not cured by it: {one.summary}." for one in after.findings), cost]
    evidence += ["The model's own outputs come first, and the extra ones can be ignored."] * (edit.kind == "output")
    summary = f"{folder / original.name if is_plain else folder} is a copy of the model with {edit}."
    return replace(result, mended=Mended(str(folder), finding.fix, summary, tuple(evidence), slowdown))


def noted(result: Diagnosis, note: str) -> Diagnosis:
    return replace(result, notes=(*result.notes, note))


def is_among(finding: Finding, others: Iterable[Finding]) -> bool:
    identity = finding.cause, finding.layer, finding.setting, finding.model
    return any(identity == (one.cause, one.layer, one.setting, one.model) for one in others)


def why_not(result: Diagnosis) -> str:
    if not result.findings:
        return "no fault was found."
    if "emulate" in result.properties:
        return "only the device itself can show that an edit cures it. Run this there, without --emulate."
    known = (one.fix["properties"] for one in result.findings if one.confirmed and one.fix and "properties" in one.fix)
    passing = ", ".join(f"{key}={value}" for key, value in next(known, {}).items())
    return "no edit of the model was shown to cure the fault." + f" Pass {passing} instead." * bool(passing)


def is_uncured(before: Diagnosis, finding: Finding) -> bool:
    """Whether a finding of the edited model keeps the edit from being a fix. The weights' rounding is not its job."""
    if finding.cause in ("near-tie", "weight-compression") or finding.rank in (Rank.RISK, Rank.MINOR):
        return False
    if finding.cause == "runtime-setting":
        return finding.setting == PRECISION
    return finding.origin in ("plugin", None) or not is_among(finding, before.findings)


def _checked(after: Diagnosis) -> str:
    if after.expected is None:
        return f"Run untouched on {after.device}, its outputs are within {after.distance or 0:.1g} of the reference's."
    step, count = after.first_divergent_step, len(after.expected.tokens)
    gives = (
        f"the reference's {counted(count, 'token')}" if step is None else f"the reference's tokens up to step {step}"
    )
    return f"Untapped, in your pipeline on {after.device}, it gives {gives}; mean KL {after.mean_kl:.2g}."


def _cost(lab: Lab, sent: Sent, edited: Path) -> tuple[float | None, str]:
    """Time the plainest pipeline on as many tokens as the reference has, so that both models do the same work."""
    setup, reply = sent.setup.changed(**dict.fromkeys(FEATURES)), sent.reply
    work = (list(reply.prompt_ids), len(reply.tokens)) if reply else (sent.inputs, 0)
    try:
        before, after = (
            lab.compute("Timing it", _seconds, replace(setup, model=model), *work)
            for model in (sent.model, str(edited))
        )
    except OvdebugError as error:
        return None, f"Its cost in speed is not known. {error}"
    what = counted(len(reply.tokens), "token") if reply else "an inference"
    return cost_of(before, after, what)


def cost_of(before: list[float], after: list[float], what: str) -> tuple[float, str]:
    slowdown, spread = min(after) / min(before), max(max(times) / min(times) for times in (before, after)) - 1
    is_noise = max(slowdown, 1 / slowdown) - 1 < spread
    return slowdown, (
        f"It takes {slowdown:.2f} times as long here: {min(after):.3g} s against {min(before):.3g} s for {what}. "
        f"Each is the best of {len(before)} runs, which differ by up to {spread:.0%}{', so that is noise' * is_noise}."
    )


def _seconds(bench: Bench, setup: Setup, inputs: Any, tokens: int) -> list[float]:
    bench.release()
    properties = Reviver(bench.kept)(setup.properties)
    try:
        if tokens:
            pipeline = genai.LLMPipeline(bench.export(setup.model).loadable, setup.device, **properties)
            settings = GREEDY | {"max_new_tokens": tokens, "ignore_eos": True}
            run = partial(pipeline.generate, ov.Tensor(np.array([inputs], np.int64)), **settings)
        else:
            graph, given = Graph.read(Path(setup.model)), plugin_properties(setup.device, properties)
            request = compile_model(graph.model, setup.device, given, setup.model).create_infer_request()
            run = partial(request.infer, [inputs[name] for name in graph.inputs])
        # The first runs choose and compile kernels.
        run()
        number = timeit.Timer(run).autorange()[0]
        return [total / number for total in timeit.repeat(run, number=number, repeat=_REPEATS)]
    except RuntimeError as error:
        raise OvdebugError(f"{native_reason(error)}.") from error


def _write(original: Path, edited: Path, is_plain: bool, folder: Path) -> None:
    """Files are copied, not linked, so that nothing done to the copy can reach the original."""
    files = [path for path in original.parent.iterdir() if path.is_file()]
    with new_folder(folder) as draft:
        for path in files:
            if not is_plain or path == original.with_suffix(".bin"):
                shutil.copyfile(path, draft / path.name)
        shutil.copyfile(edited, draft / original.name)
