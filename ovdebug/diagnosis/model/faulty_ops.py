"""Which ops does the plugin compute wrongly? Asked once the untouched model is wrong, and no setting says why."""

from dataclasses import dataclass, replace
from typing import Any

from ovdebug.checks.precision import PRECISION
from ovdebug.diagnosis.findings import Finding, Op, Rank
from ovdebug.diagnosis.model.check import ModelCheck
from ovdebug.diagnosis.model.kernels.faults import Fault, FaultKind
from ovdebug.diagnosis.model.kernels.regions import CutEffect
from ovdebug.diagnosis.model.kernels.search import Cure, KernelSearch, Location
from ovdebug.diagnosis.model.text_check import TextCheck
from ovdebug.diagnosis.proof import Proof
from ovdebug.errors import OvdebugError
from ovdebug.graph.ir import common_module
from ovdebug.graph.states import is_hybrid
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.judge import BACKEND
from ovdebug.runners.devices import is_npu
from ovdebug.runners.kernels import Kernel


@dataclass(frozen=True)
class OpsAlone:
    """What `ops` do on the CPU's values. `peak` is that of the op that is `over` the range, or else of all of them."""

    kind: FaultKind
    ops: list[str]
    further: list[str]
    gap: Gap
    over: str | None
    peak: float
    varies: bool
    is_right_in_f32: bool | None


@dataclass(frozen=True)
class FaultyOps:
    """`gap` is the untouched model's. `alone` is None where the ops are right outside it. No kernel has `absorbed`."""

    device: str
    precision: str
    gap: Gap
    module: str
    cuts: CutEffect | None
    alone: OpsAlone | None
    kernels: list[Kernel]
    absorbed: list[str]
    cure: Cure | None
    workarounds: tuple[tuple[str, Any], ...] = ()
    # The whole model's gap on that device in f32, and whether that is right.
    in_f32: tuple[Gap, bool] | None = None


def ask(check: ModelCheck) -> tuple[Finding, Location] | None:
    """Put a finding that names the ops in the place of those that only say that the plugin is at fault."""
    vague = [finding for finding in check.findings if _is_vague(check, finding)]
    # An NPU's language model cannot be taken apart, and emulation has no kernels.
    is_whole = bool(check.subject.emulate) or (is_npu(check.subject.device) and check.gap.kl is not None)
    # Only GenAI can feed a hybrid's paged form.
    is_whole |= isinstance(check, TextCheck) and check.run.backend == "PA" and is_hybrid(check.baseline.graph)
    if not vague or is_whole or not check.example.gap(check.outputs_in_f32).finite:
        return None
    own = check.against_the_same_weights().unquantised()
    if own.excess(own.gap) <= 1 or (location := KernelSearch(own).locate()) is None:
        return None
    if (probed := location.region.probed) and not check.is_probed:
        check.probes.append(probed)
    finding = _finding(own, location)
    if location.fault is None and (paged := next((one for one in vague if _is_of_paging(one)), None)):
        finding = _placed(paged, finding)
        check.findings[check.findings.index(paged)] = finding
        return finding, location
    in_f32 = next((one for one in vague if one.setting == PRECISION and one.confirmed), None)
    if finding.cause == "overflow" and not finding.confirmed and in_f32:
        finding = replace(finding.adding(in_f32.facts), proof=in_f32.proof)
    replaced = [one for one in vague if finding.confirmed or not one.confirmed]
    check.findings[:] = [one for one in check.findings if one not in replaced]
    finding = _with_workarounds(finding, replaced)
    check.findings.append(finding)
    return finding, location


def _is_vague(check: ModelCheck, finding: Finding) -> bool:
    if finding.origin != "plugin" or finding.rank == Rank.RISK:
        return False
    if finding.cause == "runtime-setting":
        # Where every layer was measured and none stands out, the precision's cost is spread over all of them.
        return finding.setting == PRECISION and (not check.is_probed or check.found("layer"))
    return finding.cause in ("layer", "overflow", "state", "unknown")


def _is_of_paging(finding: Finding) -> bool:
    return finding.setting == BACKEND and finding.confirmed


def _placed(paged: Finding, found: Finding) -> Finding:
    """Say where paged attention goes wrong, if the cuts have shown it."""
    if not found.confirmed:
        return paged
    return replace(paged.adding(found.facts), layer=found.layer, op=found.op, kernel=found.kernel)


def _finding(check: ModelCheck, location: Location) -> Finding:
    fault, cure, ops = location.fault, location.cure, location.ops
    device, has_modules = check.subject.device, location.isolation.parts.graph.has_modules
    named = (
        [fault.over.node]
        if fault and fault.kind == FaultKind.OVERFLOW and fault.over and fault.over.node in ops
        else ops
    )
    module = common_module(node.module for node in named if node.module is not None) if has_modules else ""
    alone, effect = _alone(location, fault) if fault else None, location.region.effect
    gap, absorbed = location.gap, _absorbed(location)
    whole = _in_f32(check) if alone and alone.is_right_in_f32 is not None else None
    is_overflow = fault is not None and fault.kind == FaultKind.OVERFLOW
    kernels = dict.fromkeys(kernel.name for kernel in location.kernels if kernel.name)
    return Finding(
        "overflow" if is_overflow else "layer",
        FaultyOps(device, check.precision, gap, module, effect, alone, location.kernels, absorbed, cure, (), whole),
        proof=_proof(location),
        layer=module or named[-1].name,
        setting=PRECISION if fault and fault.is_right_in_f32 else None,
        origin="plugin",
        op=tuple(Op(node.name, node.type) for node in ops),
        kernel=", ".join(kernels) or None,
        fused=_fused(location) or None,
        fix=cure.edit.data if cure else None,
        rank=Rank.BLOCKING if is_overflow else Rank.LAYER,
    )


def _in_f32(check: ModelCheck) -> tuple[Gap, bool] | None:
    """The plugin may fuse the ops otherwise within the model than alone."""
    if check.exact is None:
        return None
    try:
        gap = check.example.gap(check.example.measure(check.lab, check.exact, "Running it in f32")[0])
    except OvdebugError:
        return None
    return gap, check.excess(gap) <= 1


def _alone(location: Location, fault: Fault) -> OpsAlone:
    region, over = location.isolation, fault.over
    ports = [*region.parts.inputs(fault.outcome.part), *(port for node in fault.ops for port in node.outputs)]
    return OpsAlone(
        kind=fault.kind,
        ops=[node.name for node in fault.ops],
        further=[node.name for ops in fault.further for node in ops],
        gap=fault.outcome.gap,
        over=over.node.name if over else None,
        peak=region.peak(over) if over else 0.0 if fault.outcome.gap.finite else max(map(region.peak, ports)),
        varies=fault.again is not None,
        is_right_in_f32=None if fault.in_f32 is None else fault.is_right_in_f32,
    )


def _absorbed(location: Location) -> list[str]:
    """Return the ops that a pass has replaced, so that no kernel names them."""
    return [node.name for node in location.ops if not any(node.name in kernel.ops for kernel in location.kernels)]


def _fused(location: Location) -> tuple[str, ...]:
    if location.fault and len(location.kernels) == 1 and (gone := _absorbed(location)):
        return *gone, *location.kernels[0].ops
    return tuple(name for kernel in location.kernels if len(kernel.ops) > 1 for name in kernel.ops)


def _proof(location: Location) -> Proof | None:
    """An edit that cures the untouched model is the best. Else the region must be at fault, and in it these ops."""
    if location.cure and location.cure.proof.holds:
        return location.cure.proof
    region, fault = location.region, location.fault
    is_whole = region.probed is None and {*region.ops} == {*location.isolation.parts.behind(region.ends)}
    if fault is None or not (is_whole or (region.proof and region.proof.holds)):
        return region.proof
    return fault.proof


def _with_workarounds(finding: Finding, replaced: list[Finding]) -> Finding:
    """A setting that was shown to cure the fault is still a way round it."""
    known = [one for one in replaced if one.confirmed and one.fix and "properties" in one.fix]
    if not (ways := tuple(way for one in known for way in (one.fix or {})["properties"].items())):
        return finding
    facts = replace(finding.facts, workarounds=ways)
    return replace(finding, facts=facts, setting=finding.setting or known[0].setting, fix=finding.fix or known[0].fix)
