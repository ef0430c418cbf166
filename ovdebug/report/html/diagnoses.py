"""A diagnosis or a check as the content of a page."""

import math
from dataclasses import replace

from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.result import Diagnosis, LayerDetail
from ovdebug.report import sweep, verdicts
from ovdebug.report.findings.words import grounds
from ovdebug.report.html.content import SIDES, LayerRow, Page, Statement, Text
from ovdebug.report.html.profile import profile
from ovdebug.sweep.result import CheckResult
from ovdebug.tensors.view import View


def diagnosis_page(result: Diagnosis, *, with_layers: bool = True) -> Page:
    blamed = [finding.layer for finding in result.findings if finding.layer]
    layers = [_layer(one, one.name in blamed or one.module in blamed) for one in result.layers] if with_layers else []
    focus = (one.name for name in blamed for one in result.layers if name in (one.name, one.module))
    run = {"model": result.model, "reference": result.reference, "device": result.device}
    mended = [Statement(result.mended.summary, ["fixed"], result.mended.evidence)] if result.mended else []
    return Page(
        subject=result.model,
        fine=result.healthy,
        statements=[*_verdict(result), *map(_statement, result.findings), *mended],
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
        choices=dict(enumerate(result.steps)),
        trials=result.trials,
        layers=layers,
        steps=range(len(layers[0].accumulated) if layers else 0),
        focus=next(focus, None),
        stages=result.stages,
        outcome=result.outcome,
        exhibits=result.exhibits,
        layers_of=result.layers_of,
    )


def check_page(result: CheckResult) -> Page:
    statements = [Statement(sweep.headline(result), [result.verdict], sweep.extent(result))]
    for fault in result.findings:
        own = _statement(fault.finding)
        statements.append(replace(own, evidence=[*own.evidence, *sweep.about(result, fault)]))
    run = {"model": result.model, "reference": result.reference, "device": result.device, "seed": str(result.seed)}
    setup = {"Run": run, "Versions": result.versions}
    return Page(result.model, result.healthy, statements, SIDES, setup, result.notes, conditions=result.conditions)


def _statement(finding: Finding) -> Statement:
    badges = [finding.cause, "confirmed" if finding.confirmed else "not confirmed"]
    badges += [f"origin: {finding.origin}"] * bool(finding.origin) + [f"call {finding.call}"] * (
        finding.call is not None
    )
    return Statement(finding.summary, badges, grounds(finding), finding.advice)


def _verdict(result: Diagnosis) -> list[Statement]:
    if result.verdict == "faulty":
        return []
    lines = [*result.gaps, f"Checked {verdicts.extent(result)}.", f"Not checked: {verdicts.beyond(result)}."]
    return [Statement(verdicts.headline(result), [result.verdict], lines)]


def _texts(result: Diagnosis) -> list[Text]:
    # Each step's KL is measured on the reference's tokens, so it says nothing of the model's own after they part.
    parted = len(result.steps) if result.first_divergent_step is None else result.first_divergent_step + 1
    parted = parted if result.expected else 0
    sides = (("model", result.actual, parted), ("reference", result.expected, len(result.steps)))
    return [
        Text(reply.run or label, reply.pieces, measured, reply.text, reply.ended)
        for label, reply, measured in sides
        if reply
    ]


def _layer(detail: LayerDetail, blamed: bool) -> LayerRow:
    return LayerRow(
        detail.name,
        detail.accumulated,
        detail.own,
        detail.limit,
        None if math.isnan(detail.peak) else detail.peak,
        blamed,
        f"The token with the largest own error: step {detail.step}, position {detail.position}.",
        profile(View.of_array(detail.actual), View.of_array(detail.expected)),
    )
