"""Climbing from the reference to the plainest run, for any kind of model."""

from copy import copy
from dataclasses import dataclass, replace

from ovdebug.diagnosis import details
from ovdebug.diagnosis.findings import SELF_REFERENCE, Diagnosis
from ovdebug.diagnosis.inquiry import Inquiry, TextInquiry
from ovdebug.diagnosis.kernels.regions import is_made_by_cuts
from ovdebug.diagnosis.layers.stage import Stage
from ovdebug.diagnosis.questions import (
    cache,
    compression,
    kernels,
    layers,
    overflow,
    paging,
    remainder,
    routing,
    settings,
)
from ovdebug.diagnosis.reporting import Reporter


@dataclass
class Ladder:
    """The first finding that names a layer goes to the `reporter`, while the values that show it are at hand."""

    reporter: Reporter | None = None

    def climb_text(self, inquiry: TextInquiry, blank: Diagnosis) -> Diagnosis:
        # The questions may take ties out of what they measure. What is shown is the run as it was.
        result = self.climb(copy(inquiry), blank)
        return replace(
            result,
            backend=inquiry.run.backend if inquiry.plainest.tapped or inquiry.run.backend == "PA" else blank.backend,
            first_divergent_step=inquiry.divergence,
            actual=details.reply(inquiry.plainest.vocabulary, inquiry.request, inquiry.fed_ids, inquiry.answer),
            expected=details.reference_reply(inquiry),
            steps=details.step_details(
                inquiry.gap, inquiry.outputs, inquiry.example.logits, inquiry.plainest.vocabulary
            ),
        )

    def climb(self, inquiry: Inquiry, blank: Diagnosis) -> Diagnosis:
        """Ask the questions about layers and settings, and fill a diagnosis in."""
        gap = inquiry.gap
        if inquiry.is_self:
            routing.settle(inquiry)
        for stage in inquiry.climb_stages():
            _ask_of_stage(inquiry, stage)
            if stage.errs_at_once:
                break
            if stage.origin == "export":
                routing.settle(inquiry)
        located = None
        if any(stage.errs_at_once for stage in inquiry.stages):
            inquiry.unchecked.append("The settings and the kernels were not judged, since they would get the blame.")
        elif paged := paging.is_doubtful(inquiry) and paging.ask(inquiry):
            inquiry.findings.append(paged)
        else:
            inquiry.findings += settings.ask(inquiry)
            located = kernels.ask(inquiry)
            paging.refine(inquiry)
        for ask in (overflow.ask_of_headroom, compression.ask, remainder.ask):
            inquiry.findings += ask(inquiry)
        findings = sorted(inquiry.findings, key=lambda finding: finding.rank)
        blamed = next((finding for finding in findings if finding.layer), None)
        stages = sorted(inquiry.stages, key=lambda one: not (blamed and one.origin == blamed.origin))
        shown = stages[0] if stages else None
        if self.reporter and blamed:
            self.reporter.reproduce(blamed, located[1] if located and located[0] is blamed else shown)
        # Where a device is compared with the CPU, its outputs alone can show that it is right.
        gaps = [*inquiry.gaps]
        if shown is not None and not shown.verdicts:
            gaps.append("No layer was judged.")
        weights = inquiry.stages[0].weights if inquiry.stages else []
        properties = {key: value for key, value in inquiry.run.properties.items() if key != "enable_prefix_caching"}
        return replace(
            blank,
            findings=tuple(findings),
            properties=properties | ({"emulate": inquiry.subject.emulate} if inquiry.subject.emulate else {}),
            notes=(*([SELF_REFERENCE] if inquiry.is_self else []), *inquiry.notes),
            unchecked=(*inquiry.unchecked, *gaps),
            gaps=tuple(gaps),
            self_reference=inquiry.is_self,
            weights_checked=sum(one.status != "unknown" for one in weights),
            mean_kl=gap.kl,
            top1_agreement=gap.top1,
            distance=gap.distance,
            paired=shown.survey.paired if shown and shown.probe.cuts is None else None,
            layers=details.layer_details(shown) if shown else (),
        )


def _ask_of_stage(inquiry: Inquiry, stage: Stage) -> None:
    """On a device, the probe's cuts can make faults of their own. Only what the untouched model has is a finding."""
    first = stage.survey.non_finite
    if first and stage.gap.kl is None and stage.gap.finite and inquiry.gap.finite:
        # Among single ops, a mask's -Inf goes no further.
        inquiry.notes.append(f"{first.name} holds NaN or Inf, which does not reach the outputs.")
        stage.survey = replace(stage.survey, non_finite=None)
    if stage.origin == "plugin" and stage.example.gap(stage.example.outputs).finite:
        untouched = stage.example.gap(inquiry.outputs)
        if is_made_by_cuts(stage.gap, untouched, inquiry.agreement):
            inquiry.notes.append(f"With a cut at every layer: {stage.gap}. That is the cuts' doing, and was set aside.")
            inquiry.stages.remove(stage)
            return
        if untouched.worst <= inquiry.agreement and (stage.suspects or stage.survey.non_finite):
            name = first.name if first else stage.suspects[0].reading.name
            inquiry.notes.append(f"Once it is cut, {name} is off. The untouched model's outputs do not show that.")
            stage.survey = replace(stage.survey, non_finite=None)
            return
    inquiry.findings += [*cache.ask_beside(stage, [*layers.ask(stage)]), *overflow.ask(inquiry, stage)]
