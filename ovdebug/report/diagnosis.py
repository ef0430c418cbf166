"""A diagnosis as text, the answer first."""

from collections.abc import Callable, Sequence

from ovdebug.checks.coverage import Coverage
from ovdebug.diagnosis.bisection import Bisection
from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.result import Diagnosis, Reply, Trial
from ovdebug.report import coverage, verdicts
from ovdebug.report.causes import CAUSES, ORIGINS
from ovdebug.report.findings.words import Words, words_for
from ovdebug.report.glossary import terms_in
from ovdebug.report.tables import table, wrap
from ovdebug.text import listing, visible

_Layout = Callable[[str, str, str], str]
# So many findings after the first line are shown in full. Further ones get only their headline.
_IN_FULL = 1
# The characters of a reply that are shown on either side of the step at which two part.
_BEFORE, _AFTER = 45, 45


def words_of(result: Finding | Coverage | Diagnosis) -> Words | str | verdicts.Caveats:
    if isinstance(result, Finding):
        return words_for(result)
    return coverage.why(result) if isinstance(result, Coverage) else verdicts.caveats(result)


def text_of(result: Finding | Diagnosis) -> str:
    """Return what `str` gives: the answer in whole lines, without the replies and the tables."""
    if isinstance(result, Finding):
        return f"{headline_of(result)}\n{body_of(result, '  ', _unwrapped)}"
    lines = [] if result.verdict == "faulty" else [verdicts.headline(result), *_extent(result)]
    lines += [*map(text_of, result.findings), _fixed(result, _unwrapped)]
    return "\n".join(filter(None, [*lines, *(visible(f"note: {note}") for note in result.notes)]))


def diagnosis_text(result: Diagnosis) -> str:
    """What is wrong, whose fault it is, what to do, and then the evidence."""
    findings = sorted(result.findings, key=lambda one: one.expected)
    if result.verdict == "faulty":
        first, *findings = findings
        sections = [f"Cause: {headline_of(first)}", _texts(result), _action(first, ""), _fixed(result)]
        sections += [_evidence(first, ""), _stages(result)]
    else:
        gaps = (wrap(line, "  - ", "    ") for line in result.gaps)
        sections = ["\n".join([wrap(verdicts.headline(result), "", ""), *gaps]), _texts(result), _stages(result)]
    headlines = [f"{'Not a fault' if one.expected else 'Also found'}: {headline_of(one)}" for one in findings]
    sections += [f"{head}\n{body_of(one, '  ')}" for head, one in zip(headlines[:_IN_FULL], findings, strict=False)]
    sections += ["\n".join(headlines[_IN_FULL:]), _trials(result.trials) if result.trials else "", _footer(result)]
    return with_terms("\n\n".join(filter(None, sections)), result.findings)


def with_terms(text: str, findings: Sequence[Finding]) -> str:
    """Add the meaning of the terms that a report uses."""
    lines = [wrap(meaning, f"  {term}: ", "    ") for term, meaning in terms_in(text).items()]
    if first := min(findings, key=lambda one: one.expected, default=None):
        more = f"{CAUSES[first.cause].meaning} More: `ovdebug explain {first.cause}`"
        lines.append(wrap(more[0].lower() + more[1:], f"  {first.cause}: ", "    "))
    return "\n".join([f"{text}\n\nTerms:", *lines]) if lines else text


def bisection_text(result: Bisection) -> str:
    earlier, later = (result.good, result.bad) if result.change == "regression" else (result.bad, result.good)
    head = f"The fault {'comes' if result.change == 'regression' else 'goes'} between {earlier} and {later}."
    if result.skipped:
        head += f" It could not be judged in between, under {listing(result.skipped)}."
    starts = [f"  {one.release:<10}{one.verdict:<9}" for one in result.tried]
    rows = [
        wrap(one.why, start, " " * len(start)) if one.why else start.rstrip()
        for one, start in zip(result.tried, starts, strict=True)
    ]
    return "\n\n".join([head, "\n".join(rows), diagnosis_text(result.diagnosis)])


def _unwrapped(text: str, first: str, rest: str) -> str:
    return first + visible(text)


def _fixed(result: Diagnosis, lay_out: _Layout = wrap) -> str:
    if (fixed := result.mended) is None:
        return ""
    return "\n".join(
        [lay_out(fixed.summary, "Fixed: ", "  "), *(lay_out(line, "  - ", "    ") for line in fixed.evidence)]
    )


def _footer(result: Diagnosis) -> str:
    backend = "paged attention" if result.backend == "PA" else result.backend
    setup = [result.device, backend, *(f"{key}={value}" for key, value in _settings(result).items())]
    setup += [f"OpenVINO {result.release}"] * bool(result.release)
    reference = result.reference
    reference = reference.replace(result.model, "the same model", 1) if result.self_reference else reference
    lines = [] if result.verdict == "faulty" else _extent(result)
    lines += [f"model: {result.model}", f"ran on: {', '.join(filter(None, setup))}", f"reference: {reference}"]
    lines += [f"note: {note}" for note in result.notes if result.verdict == "faulty" or note not in result.gaps]
    return "\n".join(wrap(line, "", "  ") for line in lines)


def _extent(result: Diagnosis) -> list[str]:
    return [f"checked: {verdicts.extent(result)}", f"not checked: {verdicts.beyond(result)}"]


def headline_of(finding: Finding) -> str:
    return visible(f"{finding.cause}, {'confirmed' if finding.confirmed else 'not confirmed'}: {finding.summary}")


def body_of(finding: Finding, indent: str, lay_out: _Layout = wrap) -> str:
    return "\n".join(filter(None, [_action(finding, indent, lay_out), _evidence(finding, indent, lay_out)]))


def whose_fault(finding: Finding) -> str:
    who = ORIGINS[finding.origin] if finding.origin else "not known"
    who = "nobody, since a healthy model does this too" if finding.expected else who
    where = f", at {finding.line}" if finding.line else ""
    return f"{who}{where}." + f" Seen in call {finding.call}, counted from 0." * (finding.call is not None)


def what_to_do(finding: Finding) -> str:
    is_reported = finding.tracker and "report it" in finding.advice.lower()
    return finding.advice + f" Reports go to {finding.tracker}" * bool(is_reported)


def _action(finding: Finding, indent: str, lay_out: _Layout = wrap) -> str:
    """Lines of Python have no indent, so that they can be pasted as they are."""
    lines = [lay_out(whose_fault(finding), f"{indent}Whose fault: ", f"{indent}  ")]
    lines.append(lay_out(what_to_do(finding), f"{indent}What to do: ", f"{indent}  "))
    if python := finding.python:
        lines += ["", python, *[""] * bool(indent)]
    return "\n".join(lines)


def _evidence(finding: Finding, indent: str, lay_out: _Layout = wrap) -> str:
    lines = [lay_out(line, f"{indent}  - ", f"{indent}    ") for line in finding.grounds]
    return "\n".join([f"{indent}Evidence:", *lines]) if lines else ""


def _stages(result: Diagnosis) -> str:
    if not result.stages:
        return ""
    width = max(len(one.name) for one in result.stages)
    starts = [f"  {one.name:<{width}}  {one.verdict.replace('wrong', 'WRONG'):<11}  " for one in result.stages]
    rows = [
        wrap(x.detail, start, " " * len(start)) or start.rstrip()
        for x, start in zip(result.stages, starts, strict=True)
    ]
    if result.actual is None:  # Otherwise the replies say that.
        rows.append(wrap(f"Your final result against the reference's: {result.outcome}.", "  ", "  "))
    return "\n".join(["Each stage alone, against the reference:", *rows])


def _texts(result: Diagnosis) -> str:
    if result.actual is None:
        return ""
    step, ending = result.first_divergent_step, f"Yours ended at {result.actual.ended}." * bool(result.actual.ended)
    if result.call is not None and (result.calls_checked or 0) > 1:
        ending = f"{ending} This is call {result.call}.".strip()
    if result.expected is None:
        why = f"With {result.actual.chosen_by}, no single reply is the right one. " * bool(result.actual.chosen_by)
        why += f"The first wrong token, number {step}, is marked with >>> <<<. " * (step is not None)
        return f"  your reply  {_marked(result.actual, step)}\n{wrap(why + ending, '  ', '  ')}".rstrip("\n")
    if step is None:
        same = f"The {min(len(result.actual.tokens), len(result.expected.tokens))} tokens are the same. {ending}"
        return f"  both        {_marked(result.actual, None)}\n{wrap(same, '  ', '  ')}"
    sides = ((result.actual.run or "your reply", result.actual), (result.expected.run or "reference", result.expected))
    lines = [f"  {label:<11} {_marked(reply, step)}" for label, reply in sides]
    return "\n".join(
        [*lines, wrap(f"They differ from token {step} on, which is marked with >>> <<<. {ending}", "  ", "  ")]
    )


def _marked(reply: Reply, step: int | None) -> str:
    if step is None:
        return _clip("".join(reply.pieces), _BEFORE + _AFTER)
    before = "".join(reply.pieces[:step])
    before = before if len(before) <= _BEFORE else "..." + before[-_BEFORE:]
    token = reply.pieces[step] if step < len(reply.pieces) else "(ends)"
    after = _clip("".join(reply.pieces[step + 1 :]), _AFTER + _BEFORE - len(before) - len(token))
    return f"{before}>>>{token}<<<{after}"


def _clip(text: str, width: int) -> str:
    return text if len(text) <= width else text[: max(width, 0)] + "..."


def _trials(trials: tuple[Trial, ...]) -> str:
    rows: list[tuple[object, ...]] = [("prompt", "its tokens", "mean KL", "top-1 agreement", "finding")]
    for trial in trials:
        figures = ("", "") if trial.mean_kl is None else (f"{trial.mean_kl:.2g}", f"{trial.top1_agreement:.0%}")
        found = "none" if trial.verdict == "healthy" else trial.verdict
        rows.append((_clip(trial.prompt, 40), trial.prompt_tokens or "", *figures, found))
    head = "Each prompt. The figures compare the model with the reference, so they do not show a fault of a call:\n"
    if all(trial.call is None for trial in trials):
        return head + table(rows, "<>>>")
    calls = ["call", *(trial.call for trial in trials)]
    return head + table([(call, *row) for call, row in zip(calls, rows, strict=True)], "><>>>")


def _settings(result: Diagnosis) -> dict[str, str]:
    hidden = ("EXECUTION_MODE_HINT", "ATTENTION_BACKEND", "scheduler_config")
    return {key: value for key, value in result.properties.items() if key not in hidden}
