"""Climbing from the reference to the baseline run, for any kind of model."""

from copy import copy
from dataclasses import dataclass, replace

from ovdebug.diagnosis import details
from ovdebug.diagnosis.findings import SELF_REFERENCE, Diagnosis
from ovdebug.diagnosis.model import (
    cache,
    compression,
    faulty_modules,
    faulty_ops,
    near_ties,
    overflow,
    paging,
    routing,
    settings,
)
from ovdebug.diagnosis.model.check import ModelCheck, TextCheck
from ovdebug.diagnosis.model.kernels.regions import is_made_by_cuts
from ovdebug.diagnosis.model.layers.probed import ProbedLayers
from ovdebug.diagnosis.outputs.bug_report import Reporter


@dataclass
class Ladder:
    """The first finding that names a layer goes to the `reporter`, while the values that show it are at hand."""

    reporter: Reporter | None = None

    def climb_text(self, check: TextCheck, blank: Diagnosis) -> Diagnosis:
        # The questions may take ties out of what they measure. What is shown is the run as it was.
        result = self.climb(copy(check), blank)
        return replace(
            result,
            backend=check.run.backend if check.baseline.tapped or check.run.backend == "PA" else blank.backend,
            first_divergent_step=check.divergence,
            actual=details.reply(check.baseline.vocabulary, check.request, check.fed_ids, check.answer),
            expected=details.reference_reply(check),
            steps=details.step_details(check.gap, check.outputs, check.example.logits, check.baseline.vocabulary),
        )

    def climb(self, check: ModelCheck, blank: Diagnosis) -> Diagnosis:
        """Ask the questions about layers and settings, and fill a diagnosis in."""
        gap = check.gap
        if check.is_self:
            routing.settle(check)
        for probed in check.probe_layers():
            _ask_of_layers(check, probed)
            if probed.errs_at_once:
                break
            if probed.origin == "export":
                routing.settle(check)
        located = None
        if any(probed.errs_at_once for probed in check.probes):
            check.unchecked.append("The settings and the kernels were not judged, since they would get the blame.")
        elif paged := paging.is_doubtful(check) and paging.ask(check):
            check.findings.append(paged)
        else:
            check.findings += settings.ask(check)
            located = faulty_ops.ask(check)
            paging.refine(check)
        for ask in (overflow.ask_of_headroom, compression.ask, near_ties.ask):
            check.findings += ask(check)
        findings = sorted(check.findings, key=lambda finding: finding.rank)
        blamed = next((finding for finding in findings if finding.layer), None)
        probes = sorted(check.probes, key=lambda one: not (blamed and one.origin == blamed.origin))
        shown = probes[0] if probes else None
        if self.reporter and blamed:
            self.reporter.reproduce(blamed, located[1] if located and located[0] is blamed else shown)
        # Where a device is compared with the CPU, its outputs alone can show that it is right.
        gaps = [*check.gaps]
        if shown is not None and not shown.verdicts:
            gaps.append("No layer was judged.")
        weights = check.probes[0].weights if check.probes else []
        properties = {key: value for key, value in check.run.properties.items() if key != "enable_prefix_caching"}
        return replace(
            blank,
            findings=tuple(findings),
            properties=properties | ({"emulate": check.subject.emulate} if check.subject.emulate else {}),
            notes=(*([SELF_REFERENCE] if check.is_self else []), *check.notes),
            unchecked=(*check.unchecked, *gaps),
            gaps=tuple(gaps),
            self_reference=check.is_self,
            weights_checked=sum(one.status != "unknown" for one in weights),
            mean_kl=gap.kl,
            top1_agreement=gap.top1,
            distance=gap.distance,
            paired=shown.survey.paired if shown and shown.probe.cuts is None else None,
            layers=details.layer_details(shown) if shown else (),
        )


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
            check.notes.append(f"With a cut at every layer: {probed.gap}. That is the cuts' doing, and was set aside.")
            check.probes.remove(probed)
            return
        if untouched.worst <= check.agreement and (probed.suspects or probed.survey.non_finite):
            name = first.name if first else probed.suspects[0].reading.name
            check.notes.append(f"Once it is cut, {name} is off. The untouched model's outputs do not show that.")
            probed.survey = replace(probed.survey, non_finite=None)
            return
    check.findings += [*cache.ask_beside(probed, [*faulty_modules.ask(probed)]), *overflow.ask(check, probed)]
