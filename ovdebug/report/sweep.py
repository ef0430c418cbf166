"""The result of `check`, as text and as JUnit's XML."""

import xml.etree.ElementTree as ET
from collections import Counter

from ovdebug.report.diagnosis import body_of, headline_of, wrap
from ovdebug.shell import command_line
from ovdebug.sweep.result import CheckResult, ConditionResult, FoundFault
from ovdebug.text import counted, joined, visible

_NAMED = 5


def headline(result: CheckResult) -> str:
    optional = sum(not result.counts(one.needs) for one in result.findings)
    defaults = "" if result.strict else " with GenAI's defaults"
    if result.verdict == "faulty":
        start = f"Faulty: {counted(len(result.findings) - optional, 'fault')}{defaults}."
    elif result.verdict == "incomplete":
        left = counted(len(result.open_conditions), "condition")
        start = f"Incomplete: {left}{defaults} got no verdict. --partial accepts that."
    else:
        start = f"Healthy{defaults}, as far as checked."
    others = f" Features that are off by default have {counted(optional, 'fault')}, on which --strict fails."
    return start + others * bool(optional)


def extent(result: CheckResult) -> list[str]:
    """Say what was tried, and what was not."""
    counts = Counter(one.status for one in result.conditions)
    lines = [f"conditions: {', '.join(f'{count} {status}' for status, count in counts.most_common())}"]
    if result.mean_kl is not None:
        cost = f"mean KL {result.mean_kl:.2g}, top-1 agreement {result.top1_agreement:.0%}"
        lines.append(
            f"the weights' rounding costs: {cost}, over {result.tokens_measured} tokens of the reference's replies"
        )
    for status in ("not judged", "not reached", "refused"):
        by_reason: dict[str, list[ConditionResult]] = {}
        for one in (one for one in result.conditions if one.status == status):
            by_reason.setdefault(one.why, []).append(one)
        lines += [f"{status}: {_some(result, own)} ({why.rstrip('.'):.200})" for why, own in by_reason.items()]
    return lines


def about(result: CheckResult, fault: FoundFault) -> list[str]:
    """Say what to avoid, and where to see it."""
    place = result.findings.index(fault)
    names = [*dict.fromkeys(one.name for one in result.conditions if one.finding == place and not one.why)]
    alike = sum(one.finding == place and bool(one.why) for one in result.conditions)
    lines = [f"Seen with: {'; '.join(names)}" + f" ({alike} more fail alike)" * bool(alike)] * bool(names)
    lines += [f"Avoid: {' together with '.join(fault.needs)}"] * bool(fault.needs)
    unseen = " (its result does not show the fault)" * (fault.shown is False)
    return [
        *lines,
        f"Script: {fault.script}{unseen}",
        f"Again: {command_line(['ovdebug', 'diagnose', fault.case, *fault.flags])}",
    ]


def check_text(result: CheckResult) -> str:
    sections = [wrap(headline(result), "", "")]
    for number, fault in enumerate(result.findings, 1):
        lines = [f"{number}. {headline_of(fault.finding)}", body_of(fault.finding)]
        sections.append("\n".join([*lines, *(f"  {visible(line)}" for line in about(result, fault))]))
    setup = f"{result.model}, {result.device}" + (f", under {result.release}" if result.release else "")
    lines = [*extent(result), f"model: {setup}; seed {result.seed}, {result.seconds:.0f} s of {result.budget:g}"]
    lines += [f"reference: {result.reference}", *(f"note: {note}" for note in result.notes)]
    return "\n\n".join([*sections, "\n".join(wrap(line, "", "  ") for line in lines)])


def junit(result: CheckResult, partial: bool) -> str:
    """Return a test for each condition. Those that fail are those that make the command's exit status 1."""
    suite = ET.Element("testsuite", name=visible(f"ovdebug check {result.model}"), time=str(result.seconds))
    for one in result.conditions:
        test = ET.SubElement(suite, "testcase", classname=joined(one.features) or "defaults", name=visible(one.name))
        if one.finding is not None:
            fault = result.findings[one.finding]
            tag = "failure" if result.counts(fault.needs) else "skipped"
            text = "\n".join([body_of(fault.finding), *map(visible, about(result, fault))])
            ET.SubElement(test, tag, message=headline_of(fault.finding)).text = text
        elif one.status != "passed":
            tag = "error" if one in result.open_conditions and not partial else "skipped"
            ET.SubElement(test, tag, message=visible(f"{one.status}: {one.why}"))
    counts = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    suite.attrib |= {key: str(len(suite.findall(path))) for key, path in counts.items()}
    ET.indent(suite)
    return ET.tostring(suite, encoding="unicode") + "\n"


def _some(result: CheckResult, conditions: list[ConditionResult]) -> str:
    """Name the features where every condition that has them is meant, and else the conditions."""
    others = [{*one.features} for one in result.conditions if one not in conditions]
    names: dict[str, set[str] | None] = {}
    for one in sorted(conditions, key=lambda one: len(one.features)):
        if not any(named and named <= {*one.features} for named in names.values()):
            is_whole = one.features and not any({*one.features} <= other for other in others)
            name = ("everything" if is_whole else one.name) + f" with {joined(one.features)}" * bool(one.features)
            names[name] = {*one.features} if is_whole else None
    return "; ".join([*names][:_NAMED]) + f"; and {len(names) - _NAMED} more" * (len(names) > _NAMED)
