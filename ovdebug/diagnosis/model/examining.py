"""The questions about a model, in their order, for any kind."""

from collections.abc import Callable
from dataclasses import replace

from ovdebug.checks.coverage import MODEL, Compared, Coverage, Missed, NoOracle
from ovdebug.checks.precision import noise, output_limit
from ovdebug.diagnosis.findings import Finding, InF32, Rank
from ovdebug.diagnosis.model import (
    cache,
    compression,
    details,
    faulty_modules,
    faulty_ops,
    near_ties,
    overflow,
    paging,
    routing,
    settings,
)
from ovdebug.diagnosis.model.check import ModelCheck
from ovdebug.diagnosis.model.kernels.regions import is_made_by_cuts
from ovdebug.diagnosis.model.kernels.search import Location
from ovdebug.diagnosis.model.layers.probed import ProbedLayers
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.errors import OvdebugError
from ovdebug.experiments.channel import WorkerDied
from ovdebug.runners.devices import is_cpu

# Gets the first finding that names a layer, while the values that show it are at hand.
Reproduce = Callable[[Finding, Location | ProbedLayers | None], None]


def examine_model(check: ModelCheck, blank: Diagnosis, reproduce: Reproduce | None) -> Diagnosis:
    """Ask the questions about layers and settings, and fill a diagnosis in."""
    gap, located = check.gap, None
    if check.is_self or check.sound:
        routing.settle(check)
    for probed in check.probe_layers():
        _ask_of_layers(check, probed)
        if probed.errs_at_once:
            break
        if probed.origin == "export":
            routing.settle(check)
    if any(probed.errs_at_once for probed in check.probes):
        check.coverage.append(Coverage.of(MODEL, Missed.PASS_SHAPE))
    else:
        located = _ask_of_the_device(check) or _ask_in_f32(check)
    for ask in (overflow.ask_of_headroom, compression.ask, near_ties.ask):
        check.findings += ask(check)
    findings = sorted(check.findings, key=lambda finding: finding.rank)
    blamed = next((finding for finding in findings if finding.layer), None)
    shown = min(check.probes, key=lambda one: not (blamed and one.origin == blamed.origin), default=None)
    if reproduce and blamed:
        reproduce(blamed, located[1] if located and located[0].identity == blamed.identity else shown)
    against = "the same model on the CPU in f32" if check.is_self else check.reference.description
    coverage = [Coverage.of(MODEL, Compared.WHOLE, against=against), *check.reference.lacks(), *check.coverage]
    # Where a device is compared with the CPU, its outputs alone can show that it is right.
    if shown is not None and not shown.verdicts:
        coverage.append(Coverage.of(MODEL, Missed.NO_LAYERS))
    if not gap.finite and all(one.expected for one in findings):
        coverage.append(Coverage.of(MODEL, Missed.NOT_FINITE, name="their outputs"))
    if _hides_in_rounding(check):
        coverage.append(Coverage.of(MODEL, Missed.ROUNDING_UNPROVEN))
    if _hides_in_activations(check):
        coverage.append(Coverage.of(MODEL, Missed.QUANTISED_ACTIVATIONS, gap=str(gap)))
    if check.reference.trace and check.is_compressed:
        coverage.append(Coverage.of(MODEL, NoOracle.NO_WEIGHTS))
    weights = check.sound.weights if check.sound else check.probes[0].weights if check.probes else []
    properties = {key: value for key, value in check.run.properties.items() if key != "enable_prefix_caching"}
    return replace(
        blank,
        findings=tuple(findings),
        coverage=tuple(coverage),
        properties=properties | ({"emulate": check.subject.emulate} if check.subject.emulate else {}),
        remarks=(*filter(None, [check.agreed]), *check.notes),
        self_reference=check.is_self,
        weights_checked=0 if check.reference.trace else sum(one.status != "unknown" for one in weights),
        mean_kl=gap.kl,
        top1_agreement=gap.top1,
        distance=gap.distance,
        paired=shown.survey.paired if shown and shown.probe.cuts is None else None,
        layers=details.layer_details(shown) if shown else (),
    )


def _hides_in_rounding(check: ModelCheck) -> bool:
    """The weights' rounding cannot explain how the run differs from the same weights in f32."""
    causes = {one.cause for one in check.findings} - {"near-tie"}
    return (
        causes == {"weight-compression"}
        and check.example.gap(check.outputs, check.outputs_in_f32).worst > check.allowance
    )


def _hides_in_activations(check: ModelCheck) -> bool:
    """The outputs are further off than the run's arithmetic explains, and pass only because of FakeQuantize."""
    is_clean = all(one.cause in ("near-tie", "weight-compression") for one in check.findings)
    is_quantised = any(one.survey.fake_quantised for one in check.probes)
    return is_clean and is_quantised and check.gap.worst > output_limit(noise([check.precision]))


def _ask_of_the_device(check: ModelCheck) -> tuple[Finding, Location] | None:
    if paged := paging.is_doubtful(check) and paging.ask(check):
        check.findings.append(paged)
        return None
    check.findings += settings.ask(check)
    located = faulty_ops.ask(check)
    paging.refine(check)
    return located


def _ask_in_f32(check: ModelCheck) -> tuple[Finding, Location] | None:
    """What has passed only under the limit of 16 bits or of a quantised cache must be right without those."""
    subject, in_f32, limit = check.subject, check.outputs_in_f32, check.f32_limit
    # On the CPU, that run has shown the export sound, or is the one without paged attention that judged its layers.
    is_judged = check.sound is not None or check.run.backend != "PA"
    is_known = is_cpu(subject.device) and is_judged and subject.release == check.lab.trusted
    if is_known or check.exact is None or any(one.rank < Rank.RISK for one in check.findings):
        return None
    if not limit < (own := check.example.gap(check.outputs, in_f32).worst) < float("inf"):
        return None
    try:
        outputs, run = check.example.measure(check.lab, check.exact, "Running it in f32")
    except WorkerDied:
        raise
    except OvdebugError as error:
        check.coverage.append(Coverage.of(MODEL, Missed.NOT_IN_F32, error=str(error)))
        return None
    # A far larger error is not one that the user's run can hide, but one of other kernels.
    if not limit < check.example.gap(outputs, in_f32).worst < 2 * own:
        return None
    probes = [one for one in check.probes if one.origin == "export"]
    strict = replace(check, subject=check.exact, outputs=outputs, run=run, probes=probes, findings=[])
    strict.accepted, strict.summed = [], []
    located = _ask_of_the_device(strict)
    check.findings += [one.adding(InF32()) for one in strict.findings or near_ties.ask(strict) if not one.expected]
    return located


def _ask_of_layers(check: ModelCheck, probed: ProbedLayers) -> None:
    """On a device, the probe's cuts can make faults of their own. Only what the untouched model has is a finding."""
    first = probed.survey.non_finite
    if first and probed.gap.kl is None and probed.gap.finite and check.gap.finite:
        # Among single ops, a mask's -Inf goes no further.
        check.notes.append(f"{first.name} holds NaN or Inf, which does not reach the outputs.")
        probed.survey = replace(probed.survey, non_finite=None)
    if probed.origin == "plugin" and probed.example.gap(probed.example.outputs).finite:
        untouched = probed.example.gap(check.outputs)
        if is_made_by_cuts(probed.gap, untouched, check.agreement):
            check.notes.append(f"Adding debug outputs caused an error that the unchanged model lacks: {probed.gap}.")
            check.probes.remove(probed)
            return
        if untouched.worst <= check.agreement and (probed.suspects or probed.survey.non_finite):
            name = first.name if first else probed.suspects[0].reading.name
            check.notes.append(f"With debug outputs added, {name} is off. The unchanged model does not show that.")
            probed.survey = replace(probed.survey, non_finite=None)
            return
    check.findings += [*cache.ask_beside(probed, [*faulty_modules.ask(probed)]), *overflow.ask(check, probed)]
