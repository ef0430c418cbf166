"""A diagnosis or a check as the content of a page."""

import math
from dataclasses import replace

from ovdebug.checks.coverage import Compared
from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.result import Diagnosis, LayerDetail
from ovdebug.report import sweep, verdicts
from ovdebug.report.coverage import calls_text
from ovdebug.report.diagnosis import what_to_do, whose_fault
from ovdebug.report.glossary import terms_in
from ovdebug.report.html.content import SIDES, CoverageRow, LayerRow, Page, Statement, Text
from ovdebug.report.html.profile import profile
from ovdebug.sweep.result import CheckResult
from ovdebug.tensors.view import View


def diagnosis_page(result: Diagnosis, *, with_layers: bool = True) -> Page:
    blamed = [finding.layer for finding in result.findings if finding.layer]
    first, shown = result.first_step, result.layers if with_layers else ()
    layers = [_layer(one, one.name in blamed or one.module in blamed, first) for one in shown]
    focus = (one.name for name in blamed for one in result.layers if name in (one.name, one.module))
    run = {"model": result.model, "reference": result.reference, "device": result.device}
    fixed = [Statement(result.mended.summary, (), result.mended.evidence, label="Fixed")] if result.mended else []
    statements = [*_verdict(result), *map(_statement, sorted(result.findings, key=lambda one: one.expected)), *fixed]
    return Page(
        subject=result.model,
        fine=result.healthy,
        statements=statements,
        sides=SIDES,
        setup={
            "Run": run | {"backend": result.backend or "unknown"},
            "Effective properties": result.properties,
            "Versions": result.versions,
        },
        notes=result.notes,
        prompt=result.prompt,
        texts=_texts(result),
        divergence=result.first_divergent_step,
        choices=dict(enumerate(result.steps, first)),
        trials=result.trials,
        layers=layers,
        steps=range(first, first + len(layers[0].accumulated)) if layers else (),
        focus=next(focus, None),
        stages=result.stages,
        outcome=None if result.actual else result.outcome,  # The replies say that.
        exhibits=result.exhibits,
        layers_of=result.layers_of,
        coverage=_coverage(result),
        terms=_terms(statements),
    )


def check_page(result: CheckResult) -> Page:
    statements = [Statement(sweep.headline(result), [result.verdict], sweep.extent(result))]
    for number, fault in enumerate(result.findings, 1):
        own = _statement(fault.finding)
        evidence = [*own.evidence, *sweep.about(result, fault)]
        statements.append(replace(own, evidence=evidence, label=f"Finding {number}"))
    run = {"model": result.model, "reference": result.reference, "device": result.device, "seed": str(result.seed)}
    setup = {"Run": run | result.properties, "Versions": result.versions}
    conditions = sorted(result.conditions, key=lambda one: (one.status == "passed", one.status != "failed"))
    page = Page(result.model, result.healthy, statements, SIDES, setup, result.notes, conditions=conditions)
    return replace(page, terms=_terms(statements))


def _statement(finding: Finding) -> Statement:
    badges = [finding.cause, "confirmed" if finding.confirmed else "not confirmed"]
    action = what_to_do(finding), whose_fault(finding), finding.python
    label = "Not a fault" if finding.expected else "Also found"
    return Statement(finding.summary, badges, finding.grounds, *action, label)


def _terms(statements: list[Statement]) -> dict[str, str]:
    return terms_in(" ".join(line for one in statements for line in (one.title, *one.badges, *one.evidence)))


def _coverage(result: Diagnosis) -> list[CoverageRow]:
    """Return what was missed first. Steps that were checked alike, for the same calls, share a row."""
    calls: dict[tuple[str, str, str], list[int]] = {}
    for one in sorted(result.coverage, key=lambda one: (not one.is_gap, one.checked)):
        status = "missed" if one.is_gap else "checked" if one.checked else "nothing to compare with"
        own = calls.setdefault((one.step, "not used" if one.reason == Compared.UNUSED else status, one.why), [])
        own += [] if one.call is None or one.call in own else [one.call]
    steps: dict[tuple[str, str, str], list[str]] = {}
    for (step, status, why), numbers in calls.items():
        steps.setdefault((calls_text(sorted(numbers)) if numbers else "", status, why), []).append(step)
    return [CoverageRow(", ".join(names), *row) for row, names in steps.items()]


def _verdict(result: Diagnosis) -> list[Statement]:
    if result.verdict == "faulty":
        return []
    lines = [*result.gaps, f"Checked {verdicts.extent(result)}.", f"Not checked: {verdicts.beyond(result)}."]
    return [Statement(verdicts.headline(result), [result.verdict], lines)]


def _texts(result: Diagnosis) -> list[Text]:
    # Each step's KL is measured on the reference's tokens, so it says nothing of the model's own after they part.
    # Steps that begin later are measured on the model's tokens.
    end = result.first_step + len(result.steps)
    parted = end if result.first_divergent_step is None else result.first_divergent_step + 1
    ours, theirs = (end, parted) if result.first_step else (parted if result.expected else 0, end)
    sides = (("model", result.actual, ours), ("reference", result.expected, theirs))
    return [
        Text(reply.run or label, reply.pieces, measured, reply.text, reply.ended, reply.fits)
        for label, reply, measured in sides
        if reply
    ]


def _layer(detail: LayerDetail, blamed: bool, first_step: int) -> LayerRow:
    return LayerRow(
        detail.name,
        detail.accumulated,
        detail.own,
        detail.limit,
        None if math.isnan(detail.peak) else detail.peak,
        blamed,
        f"The values below are from the run in which this layer is fed the reference's inputs, so they show only its "
        f"own error. They are of its worst token: step {first_step + detail.step}, position {detail.position}.",
        profile(View.of_array(detail.actual), View.of_array(detail.expected)),
    )
