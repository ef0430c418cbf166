"""Near ties, and differences that no experiment explains."""

from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.model.near_ties import GenerateError, NearTie, PartedReplies, UnexplainedGap
from ovdebug.diagnosis.model.routing import RouterTie
from ovdebug.kinds.gap import Gap
from ovdebug.report.findings.words import Words, describe, token
from ovdebug.text import counted, joined

TIE_ADVICE = "Nothing: a near tie is not a bug. In your own tests, feed both sides the same tokens, and compare logits."


def on_the_same_input(gap: Gap) -> str:
    return f"Fed the same {'inputs' if gap.kl is None else 'tokens'} as the reference: {gap}."


def near_tie_at(step: int) -> str:
    return f"token {step} is a near tie between two choices"


@describe.register
def _near_tie(facts: NearTie, finding: Finding) -> Words:
    lead = f"The reference prefers {token(facts.theirs)} to {token(facts.ours)} by {facts.lead:.2g} logits"
    evidence = [f"{lead}; two healthy runs in f32 differ by up to {facts.limit:.1g}."]
    if finding.origin == "plugin":
        evidence = [
            f"{lead}; rounding in this run could explain up to {facts.limit:.1g}.",
            "The same IR in f32 takes the reference's token.",
        ]
    return Words(near_tie_at(facts.step), tuple(evidence), TIE_ADVICE)


@describe.register
def _router_tie(facts: RouterTie, finding: Finding) -> Words:
    tie, trusted = facts.widest, "the reference" if facts.against_reference else "the same IR in f32"
    lost, won = (joined([*map(str, experts)]) for experts in (tie.lost, tie.won))
    evidence = (
        f"At position {tie.position}, {tie.name} takes expert {won} instead of {lost}, which leads it by "
        f"{tie.margin:.2g} in {trusted}. The scores agree within {tie.error:.1g} (relative L2).",
        f"Against {trusted}: {facts.before}. With {counted(facts.count, 'such tie')} decided as there: {facts.after}.",
    )
    advice = "A near tie is not a bug. Compare layers with `diagnose`, which gives both sides the same experts."
    return Words("a router's choice of experts is a near tie", evidence, advice)


@describe.register
def _unexplained(facts: UnexplainedGap, finding: Finding) -> Words:
    gap, evidence = facts.gap, [on_the_same_input(facts.gap)]
    if gap.steps is not None and gap.finite:
        worst = int(gap.distances.argmax())
        evidence.append(f"The difference is largest at token {facts.first_step + worst}: {gap.steps[worst]}.")
    if facts.has_layers:
        evidence.append("No layer adds more error than rounding explains.")
    elif facts.has_layers is not None:
        evidence.append("The reference has no layers to compare.")
    advice = "Try other inputs, and report it with the output of `ovdebug env`."
    if not facts.is_complete:
        advice = "Pass --reference with the original model, or a trace with every layer (`ovdebug run --record DIR`)."
    summary = f"the {'outputs' if gap.kl is None else 'logits'} differ, and no experiment says why"
    return Words(summary, tuple(evidence), advice)


@describe.register
def _parted(facts: PartedReplies, finding: Finding) -> Words:
    return Words(
        f"the replies differ at token {facts.step}, although the logits agree",
        (on_the_same_input(facts.gap), "The choice of that token was not a near tie."),
        "Check how the reference was generated: it may have sampled, or been given other tokens.",
    )


@describe.register
def _failed(facts: GenerateError, finding: Finding) -> Words:
    return Words("GenAI's generate failed", (f"{facts.error}.",), "Check the generation settings and the properties.")
