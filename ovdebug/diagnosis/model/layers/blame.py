"""From suspects to faults: which belong together."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ovdebug.checks.precision import SIGMAS
from ovdebug.diagnosis.model.layers.probed import ProbedLayers
from ovdebug.diagnosis.model.layers.suspects import Verdict, rms
from ovdebug.graph.ir import ancestry, block, common_module, role, within
from ovdebug.traces.patterns import INPUT_SUFFIX

# One cause leaves errors that are each within the limit for siblings of the one in the middle.
_ALIKE = SIGMAS**2
# Each costs a pass to confirm.
MOST_FINDINGS = 3


@dataclass(frozen=True)
class Place:
    """Where a group of suspects is: the `module` to name, all its `modules`, and the verdict to describe."""

    module: str
    modules: list[str]
    verdict: Verdict
    # Whether it is the same place in several blocks.
    widespread: bool

    @classmethod
    def of(cls, group: Sequence[Verdict]) -> "Place":
        modules = list(dict.fromkeys(verdict.reading.module for verdict in group))
        widespread = len({block(module) for module in modules}) > 1
        verdict = group[0] if widespread else max(group, key=lambda one: one.excess)
        module = (modules[0] if widespread else common_module(modules)) or verdict.reading.name
        # Where export has run a child's weight in its parent, the weight says which child it is.
        holders = {one.module for member in group for one in member.weights}
        if len(group) == len(holders) == 1 and within(holder := holders.pop(), module):
            module = holder
        return cls(module, modules, verdict, widespread)

    def __str__(self) -> str:
        return self.module + f" and the same module of {len(self.modules) - 1} more blocks" * self.widespread


def keys(verdicts: Iterable[Verdict]) -> set[str]:
    return {verdict.reading.key for verdict in verdicts}


def grouped(probed: ProbedLayers, suspects: Sequence[Verdict]) -> list[list[Verdict]]:
    """Gather the suspects that are one fault: one module, its parts, or one place in many blocks. Worst first."""
    missing = missing_modules(probed)
    blocks = len({block(verdict.reading.name) for verdict in probed.verdicts} - {""})
    sizes: dict[str, list[float]] = defaultdict(list)
    for verdict in suspects:
        sizes[role(verdict.reading.name)].append(rms(verdict.reading.own))
    groups: dict[str, list[Verdict]] = defaultdict(list)
    for verdict in suspects:
        name, alike = verdict.reading.name, sizes[role(verdict.reading.name)]
        widespread = len(alike) >= max(2, blocks / 3) and max(alike) <= _ALIKE * min(alike)
        groups[role(name) if widespread else missing.get(block(name)) or _parent(verdict)].append(verdict)
    return sorted(groups.values(), key=lambda group: -max(verdict.excess for verdict in group))


def missing_modules(probed: ProbedLayers) -> dict[str, str]:
    """Return, by block, the module that the reference runs and the IR lacks, although other blocks have it."""
    names, lacking = probed.survey.names, defaultdict(list)
    roles = {role(name) for name in names}
    for name in probed.example.reference.entries(0):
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
