"""Which ops does the plugin compute wrongly? Asked once the untouched model is wrong, and no setting says why."""

from collections import Counter
from dataclasses import replace

from ovdebug.checks.precision import F16_MAX, PRECISION
from ovdebug.diagnosis.findings import Finding, Op, Rank
from ovdebug.diagnosis.model.check import BACKEND, ModelCheck, TextCheck
from ovdebug.diagnosis.model.kernels.faults import Fault, Kind
from ovdebug.diagnosis.model.kernels.search import Location, Search
from ovdebug.diagnosis.proof import Proof
from ovdebug.graph.edits import short_name
from ovdebug.graph.ir import common_module
from ovdebug.graph.states import is_hybrid
from ovdebug.runners.devices import is_npu
from ovdebug.text import joined, listing

_REPRODUCE = "Write a reproducer with --reproducer DIR, and report it to OpenVINO."
# More than these are too many to read in a sentence.
_NAMED_TYPES = 4
_MOST_KERNELS = 6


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
    if own.excess(own.gap) <= 1 or (location := Search(own).locate()) is None:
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
        finding = replace(finding, proof=in_f32.proof, evidence=(*finding.evidence, *in_f32.evidence[-1:]))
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
    summary, evidence = f"{paged.summary}, from {found.layer} on", (*paged.evidence, *found.evidence[1:])
    return replace(paged, summary=summary, evidence=evidence, layer=found.layer, op=found.op, kernel=found.kernel)


def _finding(check: ModelCheck, location: Location) -> Finding:
    fault, cure, ops = location.fault, location.cure, location.ops
    device, has_modules = check.subject.device, location.isolation.parts.graph.has_modules
    named = (
        [fault.over.node] if fault and fault.kind == Kind.OVERFLOW and fault.over and fault.over.node in ops else ops
    )
    module = common_module(node.module for node in named if node.module is not None) if has_modules else ""
    evidence = [
        f"Untouched, on {device} in {check.precision}, against the same IR on the CPU in f32: {location.gap}.",
        *location.region.evidence,
        *(_of_the_fault(location, fault) if fault else [_NOT_ALONE]),
        *_of_the_kernels(location),
    ]
    if cure:
        evidence.append(f"With {cure.edit}: {cure.gap}. As a control, {cure.proof.control}: {cure.control}.")
    is_overflow = fault is not None and fault.kind == Kind.OVERFLOW
    kernels = dict.fromkeys(kernel.name for kernel in location.kernels if kernel.name)
    advice = "" if is_overflow else _REPRODUCE
    return Finding(
        "overflow" if is_overflow else "layer",
        _summary(location, module, device),
        tuple(evidence),
        f"--fix DIR writes a copy of the model with that edit. {advice}".strip() if cure else advice,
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


_NOT_ALONE = (
    "Taken out of the model, with plain attention, these ops are right. So they were not narrowed down further."
)


def _summary(location: Location, module: str, device: str) -> str:
    fault, ops = location.fault, location.ops
    types = Counter(node.type for node in ops)
    if fault is None:
        subject = module or "the model"
    else:
        named = joined([kind if count == 1 else f"{count} {kind} ops" for kind, count in types.items()])
        subject = named if len(types) <= _NAMED_TYPES else f"{len(ops)} ops from {ops[0].type} to {ops[-1].type}"
        if module:
            subject += f" in {module}"
    is_singular = fault is None or len(ops) == 1
    s = "s" if is_singular else ""
    together = "" if is_singular else "together "
    what = {
        Kind.OVERFLOW: f"overflow{s} f16",
        Kind.UNSTEADY: f"give{s} values that change from run to run",
        Kind.NOT_FINITE: f"give{s} NaN or Inf from values that are in range",
        Kind.WRONG: f"{together}give{s} wrong values",
    }
    return f"{subject} {what[fault.kind if fault else Kind.WRONG]} on {device}"


def _of_the_fault(location: Location, fault: Fault) -> list[str]:
    region, names = location.isolation, listing([short_name(node.name) for node in fault.ops], 8)
    lines = [f"With only {names}, fed the CPU's values: {fault.outcome.gap}."]
    if len(fault.ops) > 1:
        lines[0] += " No op can be left out."
    if fault.further:
        lines.append(f"Wrong alone too: {listing([short_name(node.name) for ops in fault.further for node in ops])}.")
    if fault.over:
        what = f"{short_name(fault.over.node.name)} reaches {region.peak(fault.over):,.0f}"
        lines.append(f"In f32, {what}; f16 ends at {F16_MAX:,.0f}.")
    elif not fault.outcome.gap.finite:
        ports = [*region.parts.inputs(fault.outcome.part), *(port for node in fault.ops for port in node.outputs)]
        lines.append(f"It is no overflow of these values, which reach {max(map(region.peak, ports)):.3g}.")
    if fault.again:
        lines.append("A second run gives other values, as memory does that nobody wrote, or a race.")
    if fault.in_f32 is not None:
        lines.append(f"On the same device in f32 they are {'right' if fault.is_right_in_f32 else 'wrong too'}.")
    return lines


def _of_the_kernels(location: Location) -> list[str]:
    said = []
    for kernel in location.kernels:
        names = joined([*map(short_name, kernel.ops)])
        if kernel.name is None:
            said.append(f"{names}: only a view")
        elif len(kernel.ops) > 1:
            said.append(f"{names}: fused into {kernel.name}")
        else:
            said.append(f"{names}: {kernel.name}")
    if said and location.fault and (gone := _absorbed(location)):
        said.append(f"none of their own: {listing([*map(short_name, gone)], 8)}")
    if len(said) > _MOST_KERNELS:
        said = [*said[:_MOST_KERNELS], "and more"]
    return [f"Kernels: {'; '.join(said)}."] if said else []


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
    ways = [f"{key}={value}" for one in known for key, value in (one.fix or {})["properties"].items()]
    if not ways:
        return replace(finding, advice=finding.advice or "Rescale the weights so that this value fits.")
    otherwise = f"Or: {finding.advice}" if finding.fix else finding.advice
    return replace(
        finding,
        advice=f"Pass {' or '.join(dict.fromkeys(ways))}. {otherwise}".strip(),
        setting=finding.setting or known[0].setting,
        fix=finding.fix or known[0].fix,
    )
