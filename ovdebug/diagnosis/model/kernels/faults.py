"""What kind of wrong a set of ops is, and whether the rest of its region is right."""

from dataclasses import dataclass
from enum import Enum, auto
from math import inf

from ovdebug.diagnosis.model.kernels.isolation import Isolation, PartOutcome
from ovdebug.diagnosis.proof import Proof, test
from ovdebug.graph.ir import Node, Port
from ovdebug.kinds.gap import Gap

# Each further set of ops costs a search of its own.
_MOST_SETS = 4


class FaultKind(Enum):
    # A value is beyond the range of the device's type.
    OVERFLOW = auto()
    # Two runs give other values.
    UNSTEADY = auto()
    # NaN or Inf, although every value fits.
    NOT_FINITE = auto()
    WRONG = auto()


@dataclass(frozen=True, eq=False)
class Fault:
    """`ops` are wrong alone, as in `outcome`. `further` are the region's other such sets.

    `in_f32` is their gap on the device in f32, `again` that between two runs, and `over` the first value out of range.
    """

    ops: list[Node]
    outcome: PartOutcome
    kind: FaultKind
    in_f32: Gap | None
    is_right_in_f32: bool
    again: Gap | None
    over: Port | None
    further: list[list[Node]]
    proof: Proof


def isolate(region: Isolation) -> Fault | None:
    """Return None where the region's ops are right when they run alone."""
    whole = region.alone(region.part(region.ops))
    if whole is None or not region.is_wrong(whole):
        return None
    ops = region.smallest(whole)
    outcome = region.alone(region.part(ops)) if ops != region.ops else whole
    if outcome is None or not region.is_wrong(outcome):
        ops, outcome = region.ops, whole  # They were wrong only that once.
    wide, again = region.in_f32(outcome.part), region.varies(outcome)
    over = next((port for node in ops for port in node.outputs if region.overflows(port)), None)
    over = over or next(filter(region.overflows, region.parts.inputs(outcome.part)), None)
    if over and not region.is_wrong(wide):
        kind = FaultKind.OVERFLOW
    elif again:
        kind = FaultKind.UNSTEADY
    else:
        kind = FaultKind.WRONG if outcome.gap.finite else FaultKind.NOT_FINITE
    further, rest = _in_the_rest(region, ops) if kind != FaultKind.OVERFLOW else ([], inf)
    # The control keeps these ops on the device, and gives the CPU those before them instead.
    onward = [node for node in region.ops if node in ops or node not in region.parts.behind(_outputs(ops))]
    control = region.alone(region.part(onward))
    before_them = "running the ops before them on the CPU", control.gap.worst if control else 0.0
    proof = test(float, whole.gap.worst, ("running these ops on the CPU", rest), before_them, region.limit)
    return Fault(
        ops=ops,
        outcome=outcome,
        kind=kind,
        in_f32=wide.gap if wide else None,
        is_right_in_f32=wide is not None and not region.is_wrong(wide),
        again=again,
        over=over,
        further=further,
        proof=proof,
    )


def _in_the_rest(region: Isolation, found: list[Node]) -> tuple[list[list[Node]], float]:
    """Return the further sets that are wrong, and the error of what is left without any of them."""
    sets = [found]
    while rest := [node for node in region.ops if not any(node in ops for ops in sets)]:
        if (outcome := region.alone(region.part(rest))) is None:
            return sets[1:], inf
        if not region.is_wrong(outcome) or len(sets) == _MOST_SETS:
            return sets[1:], outcome.gap.worst
        sets.append(region.smallest(outcome))
    return sets[1:], 0.0


def _outputs(ops: list[Node]) -> list[Port]:
    return [port for node in ops for port in node.outputs]
