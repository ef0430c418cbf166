"""A diagnosis as one screen of text, the answer first."""

import textwrap

from ovdebug.checks.coverage import Coverage
from ovdebug.diagnosis.bisection import Bisection
from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.result import Diagnosis, Reply, Trial
from ovdebug.report import coverage, verdicts
from ovdebug.report.findings.words import Words, grounds, words_for
from ovdebug.report.tables import table
from ovdebug.text import listing, visible

_WIDTH = 110
# So many findings after the first line are shown in full. Further ones get only their headline.
_IN_FULL = 1
# The characters of a reply that are shown on either side of the step at which two part.
_BEFORE, _AFTER = 45, 45


def words_of(result: Finding | Coverage | Diagnosis) -> Words | str | verdicts.Caveats:
    if isinstance(result, Finding):
        return words_for(result)
    return coverage.why(result) if isinstance(result, Coverage) else verdicts.caveats(result)


def text_of(result: Finding | Diagnosis) -> str:
    """Return what `str` gives: the answer, without the replies and the tables."""
    if isinstance(result, Finding):
        head = f"{result.cause} ({'confirmed' if result.confirmed else 'not confirmed'}): {result.summary}"
        return "\n".join(
            map(visible, [head, *(f"  - {line}" for line in grounds(result)), f"  advice: {result.advice}"])
        )
    lines = [] if result.verdict == "faulty" else [verdicts.headline(result), *_extent(result)]
    lines += map(text_of, result.findings)
    if mended := result.mended:
        lines += map(visible, [f"fixed: {mended.summary}", *(f"  - {line}" for line in mended.evidence)])
    return "\n".join([*lines, *(visible(f"note: {note}") for note in result.notes)])


def diagnosis_text(result: Diagnosis) -> str:
    findings = sorted(result.findings, key=lambda one: one.expected)
    if result.verdict == "faulty":
        first, *findings = findings
        sections = [f"Cause: {headline_of(first)}", _stages(result), _texts(result), body_of(first)]
    else:
        gaps = (wrap(line, "  - ", "    ") for line in result.gaps)
        sections = ["\n".join([wrap(verdicts.headline(result), "", ""), *gaps]), _stages(result), _texts(result)]
    headlines = [f"{'Expected:' if one.expected else 'Also'} {headline_of(one)}" for one in findings]
    sections += [f"{head}\n{body_of(one)}" for head, one in zip(headlines[:_IN_FULL], findings, strict=False)]
    sections.append("\n".join(headlines[_IN_FULL:]))
    if mended := result.mended:
        lines = [wrap(line, "  - ", "    ") for line in mended.evidence]
        sections.append("\n".join([wrap(mended.summary, "Fixed: ", "  "), *lines]))
    if result.trials:
        sections.append(_trials(result.trials))
    sections.append(_footer(result))
    return "\n\n".join(filter(None, sections))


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


def _footer(result: Diagnosis) -> str:
    settings = [f"{key}={value}" for key, value in _settings(result).items()]
    setup = " ".join(filter(None, [result.device, result.backend, *settings]))
    if result.release:
        setup += f", under {result.release}"
    lines = [] if result.verdict == "faulty" else _extent(result)
    lines += [f"model: {result.model}, {setup}", f"reference: {result.reference}"]
    lines += [f"note: {note}" for note in result.notes if result.verdict == "faulty" or note not in result.gaps]
    return "\n".join(wrap(line, "", "  ") for line in lines)


def _extent(result: Diagnosis) -> list[str]:
    return [f"checked: {verdicts.extent(result)}", f"not checked: {verdicts.beyond(result)}"]


def headline_of(finding: Finding) -> str:
    return visible(f"{finding.cause}, {'confirmed' if finding.confirmed else 'not confirmed'}: {finding.summary}")


def body_of(finding: Finding) -> str:
    lines = [wrap(line, "  - ", "    ") for line in grounds(finding)]
    where = "" if finding.call is None else f", in call {finding.call}"
    where += f", at {visible(finding.line)}" if finding.line else ""
    lines += [f"  Origin: {finding.origin or 'not known'}{where}"] if finding.origin or where else []
    return "\n".join([*lines, wrap(finding.advice, "  Do: ", "      ")])


def _stages(result: Diagnosis) -> str:
    if not result.stages:
        return ""
    width = max(len(one.name) for one in result.stages)
    starts = [f"  {one.name:<{width}}  {one.verdict.replace('wrong', 'WRONG'):<11}  " for one in result.stages]
    rows = [
        wrap(x.detail, start, " " * len(start)) or start.rstrip()
        for x, start in zip(result.stages, starts, strict=True)
    ]
    if result.actual is None:  # Otherwise the reply is shown below.
        rows.append(wrap(f"Against the reference, you get: {result.outcome}.", "  ", "  "))
    return "\n".join(rows)


def _texts(result: Diagnosis) -> str:
    if result.actual is None:
        return ""
    step, ending = result.first_divergent_step, f"The model ended at {result.actual.ended}." * bool(result.actual.ended)
    if result.expected is None:
        why = f"With {result.actual.chosen_by}, it is not the reference's greedy reply. " * bool(
            result.actual.chosen_by
        )
        return f"  your reply {_marked(result.actual, step)}\n{wrap(why + ending, '  ', '  ')}".rstrip("\n")
    if step is None:
        same = f"The {min(len(result.actual.tokens), len(result.expected.tokens))} tokens are the same. {ending}"
        return f"  both       {_marked(result.actual, None)}\n{wrap(same, '  ', '  ')}"
    sides = ((result.actual.run or "model", result.actual), (result.expected.run or "reference", result.expected))
    lines = [f"  {label:<10} {_marked(reply, step)}" for label, reply in sides]
    return "\n".join([*lines, wrap(f"They differ from token {step} on, marked >>>. {ending}", "  ", "  ")])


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
    rows: list[tuple[object, ...]] = [("prompt", "tokens", "mean KL", "top-1", "result")]
    for trial in trials:
        figures = ("", "") if trial.mean_kl is None else (f"{trial.mean_kl:.2g}", f"{trial.top1_agreement:.0%}")
        rows.append((_clip(trial.prompt, 40), trial.prompt_tokens or "", *figures, trial.verdict))
    if all(trial.call is None for trial in trials):
        return table(rows, "<>>>")
    calls = ["call", *(trial.call for trial in trials)]
    return table([(call, *row) for call, row in zip(calls, rows, strict=True)], "><>>>")


def _settings(result: Diagnosis) -> dict[str, str]:
    hidden = ("EXECUTION_MODE_HINT", "ATTENTION_BACKEND", "scheduler_config")
    return {key: value for key, value in result.properties.items() if key not in hidden}


def wrap(text: str, first: str, rest: str) -> str:
    return textwrap.fill(
        visible(text),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )
