"""From suspects to faults: which belong together, and which only trade a scale."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from ovdebug.diagnosis.layers.segments import block, role
from ovdebug.diagnosis.layers.stage import Stage
from ovdebug.diagnosis.layers.suspects import Verdict, rms
from ovdebug.graph.ir import ancestry
from ovdebug.kinds.gap import Gap
from ovdebug.text import listing
from ovdebug.traces.patterns import INPUT_SUFFIX

# One cause leaves errors in its blocks that are within this factor of one another.
_ALIKE = 30


def keys(verdicts: Iterable[Verdict]) -> set[str]:
    return {verdict.reading.key for verdict in verdicts}


def does_harm(stage: Stage, after: Gap) -> bool:
    """Whether an assignment left the outputs clearly worse than they were."""
    return after.distance > (1.25 if stage.compressed else 2) * stage.gap.distance + stage.agreement


def without_rescaled(stage: Stage, suspects: list[Verdict]) -> list[Verdict]:
    """Drop the modules that trade a scale with a later one, whose own error says nothing."""
    rest = drop_cancelling_scale_pairs(stage, _without_awq(suspects) if stage.survey.awq else suspects)
    if names := [verdict.reading.module for verdict in suspects if verdict not in rest]:
        how = "AWQ moved scales between these modules" if stage.survey.awq else "These modules trade a scale"
        stage.notes.append(f"{how}, so their own error was not judged: {listing(names, 3)}.")
    return rest


def _without_awq(suspects: list[Verdict]) -> list[Verdict]:
    """AWQ rescales the same quantised modules in every block, by anything from a few percent to many times."""
    roles = Counter(role(verdict.reading.name) for verdict in suspects)
    return [v for v in suspects if not (v.reading.traits.storage and roles[role(v.reading.name)] > 1)]


def drop_cancelling_scale_pairs(stage: Stage, suspects: list[Verdict]) -> list[Verdict]:
    """Find a trade by experiment: mending only its first module does harm."""
    chains = _chains(suspects)
    if not chains or not does_harm(stage, stage.gap_assigning(keys(chain[0] for chain in chains))):
        return suspects
    # Where many blocks are rescaled alike, a module that is off in just one of them is still a suspect.
    roles = Counter(role(verdict.reading.name) for chain in chains for verdict in chain)
    rescaled = [v for chain in chains for v in chain if len(chains) < 3 or roles[role(v.reading.name)] > 1]
    rest = [verdict for verdict in suspects if verdict not in rescaled]
    # If the scales cancel, replacing these modules does not improve the outputs.
    with_trade = stage.gap_assigning(keys(rest)) if rest else stage.gap
    if with_trade.distance > 1.25 * stage.gap_assigning(keys(suspects)).distance + stage.agreement and len(chains) < 3:
        return suspects
    return rest


def grouped(stage: Stage, suspects: Sequence[Verdict]) -> list[list[Verdict]]:
    """Gather the suspects that are one fault: one module, its parts, or one place in many blocks. Worst first."""
    missing = missing_modules(stage)
    blocks = len({block(verdict.reading.name) for verdict in stage.verdicts} - {""})
    sizes: dict[str, list[float]] = defaultdict(list)
    for verdict in suspects:
        sizes[role(verdict.reading.name)].append(rms(verdict.reading.own))
    groups: dict[str, list[Verdict]] = defaultdict(list)
    for verdict in suspects:
        name, alike = verdict.reading.name, sizes[role(verdict.reading.name)]
        widespread = len(alike) >= max(2, blocks / 3) and max(alike) <= _ALIKE * min(alike)
        groups[role(name) if widespread else missing.get(block(name)) or _parent(verdict)].append(verdict)
    return sorted(groups.values(), key=lambda group: -max(verdict.excess for verdict in group))


def missing_modules(stage: Stage) -> dict[str, str]:
    """Return, by block, the module that the reference runs and the IR lacks, although other blocks have it."""
    names, lacking = stage.survey.names, defaultdict(list)
    roles = {role(name) for name in names}
    for name in stage.example.reference.entries(0):
        if name not in names and role(name) in roles and not name.endswith(INPUT_SUFFIX) and block(name):
            lacking[block(name)].append(name)
    # A branch that was dropped takes its norm along. The largest module that is gone names the branch.
    return {
        where: max(gone, key=lambda name: sum(name in ancestry(other) for other in gone))
        for where, gone in lacking.items()
    }


def _parent(verdict: Verdict) -> str:
    """Return the part of its block that a suspect is in, such as the MLP; outside a block, its own module."""
    module = verdict.reading.module
    return next((path for path in reversed(ancestry(module)) if len(path) > len(block(module)) > 0), module)


def _chains(suspects: Sequence[Verdict]) -> list[list[Verdict]]:
    """Return the runs of suspects that could cancel: within one part of a block or, failing that, within the block."""
    by_block: dict[str, dict[str, list[Verdict]]] = defaultdict(lambda: defaultdict(list))
    for verdict in suspects:
        by_block[block(verdict.reading.name)][_parent(verdict)].append(verdict)
    by_block.pop("", None)
    chains = []
    for parts in by_block.values():
        whole = [verdict for part in parts.values() for verdict in part]
        # A norm is a part of its own, and hands its scale to the projections after it.
        from_norm = not whole[0].reading.traits.has_weights
        chains += [whole] if from_norm else list(parts.values())
    return [chain for chain in chains if len(keys(chain)) > 1]
