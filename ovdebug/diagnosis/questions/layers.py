"""Which module is broken? One whose own error nothing explains, and where the reference mends the outputs."""

from collections.abc import Iterator
from statistics import median

import numpy as np

from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.layers.blame import does_harm, grouped, keys, missing_modules, without_rescaled
from ovdebug.diagnosis.layers.segments import block
from ovdebug.diagnosis.layers.stage import Stage
from ovdebug.diagnosis.layers.suspects import Verdict, rms
from ovdebug.graph.ir import common_module
from ovdebug.kinds.gap import Gap
from ovdebug.text import listing

# Each costs a pass to confirm.
_MOST_FINDINGS = 3
_ADVICE = {
    "export": "Export again to rule out a damaged file. If the fault stays, write a reproducer with --reproducer DIR "
    "and report it to optimum-intel.",
    "plugin": "This is against the same IR on the CPU in f32. Write a reproducer with --reproducer DIR "
    "and report it to OpenVINO.",
}


def ask(stage: Stage) -> Iterator[Finding]:
    if not stage.survey.readings:
        stage.notes.append("Layers were not judged: the reference has none under this model's names and shapes.")
        return
    if stage.survey.non_finite:
        return
    if not stage.survey.complete:
        stage.notes.append("The reference has only some of the layers, so a fault may be missed or named loosely.")
    if coarser := stage.coarser_reference:
        evidence = (f"Its weights are {coarser}, so its own rounding would be blamed on the model.",)
        advice = "Give a reference that is at least as precise as the model."
        yield Finding("unknown", "the reference is coarser than the model", evidence, advice, rank=Rank.LAYER)
        return
    weighted = [verdict for verdict in stage.verdicts if verdict.reading.traits.has_weights]
    if len(off := [verdict for verdict in weighted if verdict.suspect]) > 0.75 * len(weighted) > 3:
        evidence = (
            f"{len(off)} of {len(weighted)} modules with weights have more own error than their types explain.",
        )
        advice = "Check that the reference is the checkpoint that was exported."
        yield Finding(
            "unknown", "the weights differ nearly everywhere", evidence, advice, origin=stage.origin, rank=Rank.LAYER
        )
        return
    groups = grouped(stage, without_rescaled(stage, stage.suspects))
    mended = stage.gap_assigning(keys(verdict for group in groups for verdict in group)) if groups else stage.gap
    for group in groups[:_MOST_FINDINGS]:
        alone = mended if len(groups) == 1 else stage.gap_assigning(keys(group))
        if does_harm(stage, alone) and does_harm(stage, mended):
            stage.notes.append(
                f"{group[0].reading.name} holds something else than in the reference, and was set aside."
            )
        else:
            yield _finding(stage, group, alone, mended)
    if others := [group[0].reading.module for group in groups[_MOST_FINDINGS:]]:
        stage.notes.append(f"More modules have unexplained own error: {listing(others)}.")
    yield from _ask_of_tail(stage)


def _finding(stage: Stage, group: list[Verdict], alone: Gap, mended: Gap) -> Finding:
    modules = list(dict.fromkeys(verdict.reading.module for verdict in group))
    missing = missing_modules(stage).get(block(group[0].reading.name))
    widespread = len({block(module) for module in modules}) > 1
    verdict = group[0] if widespread else max(group, key=lambda one: one.excess)
    module = missing or (modules[0] if widespread else common_module(modules)) or verdict.reading.name
    evidence = [f"The reference runs {missing}, but the IR has none of its ops."] if missing else []
    evidence += _describe(verdict, with_siblings=not widespread)
    if widespread:
        numbers = listing([block(one).rpartition(".")[2] for one in modules], 8)
        evidence.append(f"The same place is off in {len(modules)} blocks ({numbers}), so look at what they share.")
    elif len(modules) > 1:
        evidence.append(f"Several of its parts are off: {listing(modules)}.")
    before = stage.gap
    evidence.append(f"Assigning the reference there: {before} becomes {alone}.")
    if alone is not mended:
        evidence.append(f"With every suspect assigned: {mended}.")
    if stage.compressed:
        # What is left when no suspect is, is the error of compression: this model's healthy level.
        confirmed = alone.distance < 0.97 * before.distance and alone.distance <= 1.05 * mended.distance
    else:
        confirmed = alone.distance <= min(stage.agreement, before.distance / 2)
    where = f"{module} and the same module of {len(modules) - 1} more blocks" if widespread else module
    return Finding(
        "layer",
        f"{where} {'compute' if widespread else 'computes'} wrong values",
        tuple(evidence),
        _ADVICE[stage.origin],
        confirmed=confirmed,
        layer=module,
        origin=stage.origin,
        op=verdict.reading.traits.ops or None,
        rank=Rank.LAYER,
    )


def _describe(verdict: Verdict, with_siblings: bool) -> list[str]:
    reading = verdict.reading
    own, gain, steps = np.array(reading.own), np.array(reading.gain), np.array(reading.steps)
    over = verdict.over
    what = reading.name if reading.name != reading.module else "its output"
    explains = (
        f"its weights ({reading.traits.weight}) explain {rms(reading.explained):.2g}" if reading.explained else ""
    )
    siblings = f"other blocks have {verdict.siblings:.1g}" if verdict.siblings is not None and with_siblings else ""
    reason = explains or siblings or f"its precision explains under {verdict.limits.max():.1g}"
    lines = [f"On the reference's inputs, {what} is off by {rms(own[over]):.2g} (relative L2); {reason}."]
    factor = median(gain[over].tolist())
    if verdict.test == "gain" or abs(factor) > 0.9 * median(own[over].tolist()):
        lines.append(f"The output is the reference's times {1 + factor:.4g}.")
    elif verdict.test == "channel" and reading.channels is not None:
        lines.append(f"The error is largest in output channel {int(reading.channels[0].argmax())}.")
    if verdict.test == "channel" or (reading.explained and verdict.excess < 2):
        return lines  # So near the rounding error, single tokens pass or fail by chance.
    if over[steps == 0].mean() < 0.1 and steps.any() and over[steps > 0].all():
        lines.append("The prompt pass is right, and every decode step is wrong.")
    elif over[steps == 0].any() and steps.any() and not over[steps > 0].any():
        lines.append("Only the prompt pass is wrong.")
    elif steps.any() and (first := int(over.argmax())) > 3:
        lines.append(f"It is right up to position {reading.positions[first] - 1}.")
    return lines


def _ask_of_tail(stage: Stage) -> Iterator[Finding]:
    """With the last layer replaced too, only the ops between it and the output can be wrong."""
    survey = stage.survey
    last = next(reversed(survey.modules))
    if stage.gap.kl is None and len(survey.outputs) > 1:
        return  # Another output may come from layers that the reference lacks.
    if survey.own_outputs is None or not survey.readings or survey.readings[-1].key != last:
        return
    gap = stage.example.gap(survey.own_outputs)
    if gap.distance > stage.agreement / 4:
        module = survey.modules[last]
        evidence = (f"With the reference's values at {last} and at every layer before it: {gap}.",)
        yield Finding(
            "layer",
            f"the ops between {module} and the {'output' if gap.kl is None else 'logits'} are wrong",
            evidence,
            _ADVICE[stage.origin],
            layer=module,
            origin=stage.origin,
            rank=Rank.LAYER,
        )
