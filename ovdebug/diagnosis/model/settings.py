"""Does a runtime setting, or the attention backend, cost the agreement? Change one at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from ovdebug.checks.precision import CACHE, PRECISION, SUMMED_IN_F16
from ovdebug.diagnosis.findings import Finding, Origin, Rank
from ovdebug.diagnosis.model import llm_mode
from ovdebug.diagnosis.model.check import Change, ModelCheck
from ovdebug.diagnosis.model.text_check import TextCheck
from ovdebug.graph.states import is_hybrid
from ovdebug.kinds.gap import TOLERABLE_LOSS, Gap
from ovdebug.kinds.judge import BACKEND
from ovdebug.kinds.limits import is_coarse
from ovdebug.runners.devices import is_npu


@dataclass(frozen=True)
class CostlySetting:
    """`control` is the gap with only the backend that GenAI `switched` to, and `together` that with several changes."""

    current: str
    wanted: str
    gap: Gap
    changed: Gap
    switched: str | None
    control: Gap
    together: tuple[dict[str, str], Gap] | None = None
    same_weights: bool = False


@dataclass(frozen=True)
class UnexplainedBySettings:
    """The `gap` is in `what`, since a run without that has only the `other`."""

    what: Literal["paged attention", "device", "fusions"]
    device: str
    gap: Gap
    other: Gap


def ask(check: ModelCheck) -> Iterator[Finding]:
    if check.probes and check.probes[-1].survey.non_finite:
        return
    if not check.is_probed:
        yield from _ask_against_the_same_weights(check)
        return
    yield from _ask_of_precision(check)
    if check.accepted:
        return
    gap, floor = check.gap, check.floor
    if _worse(check, gap, floor):
        yield from _ask_of_quantising(check)
    elif check.found("layer", "state") and check.run.backend == "PA" and _is_far_worse(check, floor, gap):
        way = "" if any(probed.errs_in_pieces for probed in check.probes) else " with paged attention"
        check.notes.append(f"Layers were measured with SDPA: {floor}. Your run{way} is less affected: {gap}.")
    elif check.is_compressed:
        yield from _ask_against_the_same_weights(check)


def _worse(check: ModelCheck, gap: Gap, than: Gap) -> bool:
    return check.excess(gap, than) > 1


def _is_far_worse(check: ModelCheck, gap: Gap, than: Gap) -> bool:
    return _worse(check, gap, than) and gap.distance > 2 * than.distance


def _ask_of_precision(check: ModelCheck) -> Iterator[Finding]:
    """Rounding that costs little is no finding, even where it turns a token: that is a near tie."""
    if check.precision == "f32" or check.excess(check.gap) <= 1:
        return
    if (wide := check.in_f32()) is not None and wide.gap.distance < check.gap.distance / 2:
        # It may explain a layer that is off on the device, but not one that is off in f32.
        is_broken = any(one.cause == "layer" and one.origin == "export" for one in check.findings)
        if _amplifies(check) and check.gap.loss < TOLERABLE_LOSS and check.excess(wide.gap) <= 1:
            check.accept(f"In {check.precision}: {check.gap}. That is its rounding; in f32: {wide.gap}.")
            check.summed.append(check.accepted[-1])
            return
        yield _finding(check, PRECISION, check.precision, "f32", wide, Rank.SETTING if is_broken else Rank.PRECISION)


def _amplifies(check: ModelCheck) -> bool:
    """After a router's tie or through a recurrence, one token can pass any limit. Then only the whole cost counts."""
    is_recurrent = isinstance(check, TextCheck) and is_hybrid(check.baseline.graph)
    return (is_recurrent or check.router_tie is not None) and not check.found("layer")


def _ask_of_quantising(check: ModelCheck) -> Iterator[Finding]:
    subject, effective = check.subject, check.run.properties
    gap, floor = check.gap, check.floor
    exact = check.exact_settings()
    is_default = not any(key in subject.properties for key in exact)
    is_cheap = bool(exact) and is_default and gap.loss - floor.loss < TOLERABLE_LOSS
    measure = "the outputs' error" if gap.kl is None else "mean KL"
    defaults = " and ".join(f"{key}={effective[key]}" for key in exact)
    cost = f"With the default {defaults}, {measure} goes from {floor.loss:.2g} to {gap.loss:.2g}."
    healthy = check.example.gap(check.outputs, check.floor_outputs).worst <= check.allowance
    if is_cheap and healthy and not is_coarse(effective.get(CACHE)):
        check.notes.append(cost)
        return
    trials: dict[str, Change] = {}
    for key, value in exact.items():
        trials[key] = check.changing(**{key: value})
        if not _worse(check, trials[key].gap, floor):
            break
    best = min(trials, key=lambda key: trials[key].gap.distance, default=None)
    restored = best is not None and not _worse(check, trials[best].gap, floor)
    together = check.changing(**exact) if len(trials) > 1 and not restored else None
    if best is None or not (restored or (together and not _worse(check, together.gap, floor))):
        yield from _ask_of_backend(check) if check.is_probed else _ask_of_the_device(check)
        return
    if (cure := together or trials[best]).switched and not _worse(check, cure.control, floor):
        yield from _ask_of_backend(check)  # GenAI changed the backend too, and that alone does it.
        return
    if is_cheap and (is_coarse(effective.get(CACHE)) or _amplifies(check)):
        # So wide a limit would hide a fault, but the trial has shown that there is none.
        check.accept(cost)
        return
    minor = check.is_compressed and floor.loss > gap.loss / 2 and best not in subject.properties
    rank = Rank.MINOR if minor else Rank.SETTING
    finding = _finding(check, best, effective[best], exact[best], trials[best], rank)
    if together:
        facts = replace(finding.facts, together=(exact, together.gap))
        finding = replace(finding, facts=facts, proof=check.proof(together), fix={"properties": exact})
    yield finding


def _ask_against_the_same_weights(check: ModelCheck) -> Iterator[Finding]:
    """Coarse weights hide what a setting or a device costs, until both sides have them."""
    own = check.against_the_same_weights()
    if (check.is_probed and own.gap.worst <= own.allowance) or not _worse(own, own.gap, own.floor):
        return
    for finding in _ask_of_quantising(own):
        if check.is_compressed and finding.cause == "runtime-setting":
            facts = replace(finding.facts, same_weights=True)
            is_minor = finding.origin != "application" and own.gap.loss < 2 * check.floor.loss
            finding = replace(finding, facts=facts, rank=Rank.MINOR if is_minor else Rank.SETTING)
        if finding.confirmed or not check.is_probed:
            yield finding


def _ask_of_the_device(check: ModelCheck) -> Iterator[Finding]:
    """Without a probe, what is left is the precision, the backend, or a kernel."""
    exact = check.unquantised()
    if _is_summed_in_f16(exact):
        # What the cache and the activations cost can be told only now.
        yield from _ask_of_quantising(check) if _worse(check, check.gap, check.floor) else ()
        return
    found = [*_ask_of_precision(exact)]
    yield from found if any(one.confirmed for one in found) else _ask_of_backend(exact)


def _is_summed_in_f16(check: ModelCheck) -> bool:
    """Whether a gap is that of a healthy GPU, which is then allowed from here on. It must be gone in f32."""
    gap = check.gap
    if check.precision != "f16" or check.summed or gap.worst > SUMMED_IN_F16 or gap.loss >= TOLERABLE_LOSS:
        return False
    if (wide := check.in_f32()) is None or wide.switched or check.excess(wide.gap) > 1:
        return False
    check.summed.append(gap.worst)
    check.notes.append(f"In f16, {check.subject.device} gives {gap}. That is its rounding; in f32: {wide.gap}.")
    return True


def _ask_of_backend(check: ModelCheck) -> Iterator[Finding]:
    gap, floor, device = check.gap, check.floor, check.subject.device
    if any(one.setting == PRECISION and one.confirmed for one in check.findings):
        return
    rank = Rank.SYMPTOM if check.found("layer") else Rank.STATE
    if check.run.backend == "PA" and _worse(check, gap, (other := check.changing(**{BACKEND: "SDPA"})).gap):
        finding = Finding("state", UnexplainedBySettings("paged attention", device, gap, other.gap), setting=BACKEND)
        unscheduled = {"scheduler_config": None} if "scheduler_config" in check.subject.properties else {}
        proof, fix = check.proof(other), {"properties": {BACKEND: "SDPA", **unscheduled}}
        # The backends give a layer other shapes, so a faulty one may act on each otherwise. No experiment tells.
        finding = finding if check.found("layer") else replace(finding, proof=proof, origin="plugin", fix=fix)
        yield replace(finding, rank=rank)
    elif is_npu(device) and gap.kl is not None:
        found = llm_mode.explain(check, check.example, lambda one: _worse(check, one, floor))
        if not isinstance(found, Finding):
            check.coverage.append(found)
            return
        finding = found.adding(llm_mode.RightWithoutCache(floor)) if check.is_probed else found
        yield replace(finding, rank=max(rank, finding.rank))
    else:
        facts = UnexplainedBySettings("fusions" if check.is_probed else "device", device, gap, floor)
        yield Finding("unknown", facts, origin="plugin", rank=Rank.SYMPTOM)


def _finding(check: ModelCheck, setting: str, current: str, wanted: str, change: Change, rank: Rank) -> Finding:
    facts = CostlySetting(current, wanted, check.gap, change.gap, change.switched, change.control)
    origin: Origin = "application" if setting in check.subject.properties else "plugin"
    proof, fix = check.proof(change), {"properties": {setting: wanted}}
    return Finding("runtime-setting", facts, proof=proof, setting=setting, origin=origin, fix=fix, rank=rank)
