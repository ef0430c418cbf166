"""Which module is broken? One whose own error nothing explains, and where the reference mends the logits."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

import numpy as np

from ovdebug.diagnosis.case import Case
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.gap import Gap
from ovdebug.diagnosis.segments import block, role
from ovdebug.diagnosis.suspects import Verdict, rms
from ovdebug.graph.ir import ancestry, common_module
from ovdebug.text import listing
from ovdebug.traces.patterns import INPUT_SUFFIX

# Each costs a pass to confirm.
_MOST_FINDINGS = 3
_ADVICE = (
    "Export again to rule out a damaged file. If the fault stays, or shows on one device only, "
    "write a reproducer with --reproducer DIR and report it."
)


def ask(case: Case) -> Iterator[Finding]:
    if not case.survey.readings:
        case.notes.append("Layers were not judged: the reference has none under this model's names and shapes.")
        return
    if case.survey.non_finite:
        return
    suspects = [verdict for verdict in case.verdicts if verdict.suspect]
    weighted = [verdict for verdict in case.verdicts if verdict.reading.traits.has_weights]
    if len(off := [verdict for verdict in weighted if verdict.suspect]) > 0.75 * len(weighted) > 3:
        evidence = (
            f"{len(off)} of {len(weighted)} modules with weights have more own error than their types explain.",
        )
        advice = "Check that the reference is the checkpoint that was exported, and not more coarsely compressed."
        yield Finding("unknown", "the weights differ nearly everywhere", evidence, advice, rank=Rank.LAYER)
        return
    groups = _grouped(case, _without_rescaled(case, suspects))
    everything = {verdict.reading.key for group in groups for verdict in group}
    mended = case.gap_assigning(everything) if groups else None
    for group in groups[:_MOST_FINDINGS]:
        assert mended is not None
        alone = mended if len(groups) == 1 else case.gap_assigning({verdict.reading.key for verdict in group})
        if _worse(case, alone):
            case.notes.append(f"{group[0].reading.name} holds something else than in the reference, and was set aside.")
        else:
            yield _finding(case, group, alone, mended)
    if others := [group[0].reading.module for group in groups[_MOST_FINDINGS:]]:
        case.notes.append(f"More modules have unexplained own error: {listing(others)}.")
    yield from _ask_of_tail(case)


def _without_rescaled(case: Case, suspects: list[Verdict]) -> list[Verdict]:
    """Drop the modules that trade a scale with a later one, as after AWQ. Mending only the first of them does harm."""
    by_block: dict[str, list[Verdict]] = defaultdict(list)
    for verdict in suspects:
        by_block[block(verdict.reading.name)].append(verdict)
    chains = [chain for name, chain in by_block.items() if name and len({v.reading.key for v in chain}) > 1]
    if not chains or not _worse(case, case.gap_assigning({chain[0].reading.key for chain in chains})):
        return suspects
    # Where many blocks are rescaled alike, a module that is off in just one of them is still a suspect.
    roles = Counter(role(verdict.reading.name) for chain in chains for verdict in chain)
    rescaled = [v for chain in chains for v in chain if len(chains) < 3 or roles[role(v.reading.name)] > 1]
    names = listing([verdict.reading.module for verdict in rescaled], 3)
    case.notes.append(f"These modules trade a scale among themselves, so their own error says nothing: {names}.")
    return [verdict for verdict in suspects if verdict not in rescaled]


def _worse(case: Case, after: Gap) -> bool:
    return after.distance > (1.25 if case.compressed else 2) * case.probe_gap.distance + case.agreement


def _grouped(case: Case, suspects: Sequence[Verdict]) -> list[list[Verdict]]:
    """Gather the suspects that are one fault: the same module, or the same place in many blocks. Worst first."""
    missing = _missing_modules(case)
    blocks = len({block(verdict.reading.name) for verdict in case.verdicts} - {""})
    roles = Counter(role(verdict.reading.name) for verdict in suspects)
    groups: dict[str, list[Verdict]] = defaultdict(list)
    for verdict in suspects:
        name = verdict.reading.name
        widespread = roles[role(name)] >= max(2, blocks / 3)
        groups[role(name) if widespread else missing.get(block(name)) or verdict.reading.module].append(verdict)
    return sorted(groups.values(), key=lambda group: -max(verdict.excess for verdict in group))


def _missing_modules(case: Case) -> dict[str, str]:
    """Return, by block, the module that the reference runs and the IR lacks, although other blocks have it."""
    names, lacking = case.survey.names, defaultdict(list)
    roles = {role(name) for name in names}
    for name in case.baseline.trace.entries(0):
        if name not in names and role(name) in roles and not name.endswith(INPUT_SUFFIX) and block(name):
            lacking[block(name)].append(name)
    # A branch that was dropped takes its norm along. The largest module that is gone names the branch.
    return {
        where: max(gone, key=lambda name: sum(name in ancestry(other) for other in gone))
        for where, gone in lacking.items()
    }


def _finding(case: Case, group: list[Verdict], alone: Gap, mended: Gap) -> Finding:
    modules = list(dict.fromkeys(verdict.reading.module for verdict in group))
    missing = _missing_modules(case).get(block(group[0].reading.name))
    widespread = len({block(module) for module in modules}) > 1
    verdict = group[0] if widespread else max(group, key=lambda one: one.excess)
    module = missing or (modules[0] if widespread else common_module(modules)) or verdict.reading.name
    evidence = [f"The reference runs {missing}, but the IR has none of its ops."] if missing else []
    evidence += _describe(verdict, with_siblings=not widespread)
    if widespread:
        evidence.append(f"The same place is off in {len(modules)} blocks, so look at what they share.")
    before = case.probe_gap
    evidence.append(f"Assigning the reference there: {before} becomes {alone}.")
    if alone is not mended:
        evidence.append(f"With every suspect assigned: {mended}.")
    if case.compressed:
        # What is left when no suspect is, is the error of compression: this model's healthy level.
        confirmed = alone.distance < 0.97 * before.distance and alone.distance <= 1.05 * mended.distance
    else:
        confirmed = alone.distance <= min(case.agreement, before.distance / 2)
    where = f"{module} and the same module of {len(modules) - 1} more blocks" if widespread else module
    return Finding(
        "layer",
        f"{where} {'compute' if widespread else 'computes'} wrong values",
        tuple(evidence),
        _ADVICE,
        confirmed=confirmed,
        layer=module,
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
    elif (first := int(over.argmax())) > 3:
        lines.append(f"It is right up to position {reading.positions[first] - 1}.")
    return lines


def _ask_of_tail(case: Case) -> Iterator[Finding]:
    """With the last layer replaced too, only the ops between it and the logits can be wrong."""
    survey = case.survey
    last = next(reversed(survey.modules))
    if survey.own_logits is None or survey.readings[-1].key != last:
        return
    gap = Gap.between(survey.own_logits, case.baseline.logits)
    if gap.distance > case.agreement / 4:
        module = survey.modules[last]
        evidence = (f"With the reference's values at {last} and at every layer before it: {gap}.",)
        yield Finding(
            "layer",
            f"the ops between {module} and the logits are wrong",
            evidence,
            _ADVICE,
            layer=module,
            rank=Rank.LAYER,
        )
