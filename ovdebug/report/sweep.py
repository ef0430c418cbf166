"""The result of `check`, as text and as JUnit's XML."""

import xml.etree.ElementTree as ET
from collections import Counter

from ovdebug.report.diagnosis import body_of, headline_of, with_terms
from ovdebug.report.tables import wrap
from ovdebug.shell import command_line
from ovdebug.sweep.result import CheckResult, ConditionResult, FoundFault
from ovdebug.text import counted, joined, visible

_NAMED = 5


def headline(result: CheckResult) -> str:
    optional = sum(not result.counts(one.needs) for one in result.findings)
    defaults = "" if result.strict else " with GenAI's defaults" + " and your properties" * bool(result.properties)
    if result.verdict == "faulty":
        start = f"Faulty: {counted(len(result.findings) - optional, 'fault')}{defaults}."
    elif result.verdict == "incomplete":
        left = counted(len(result.open_conditions), "condition")
        start = f"Incomplete: {left}{defaults} got no verdict. --partial accepts that."
    else:
        start = f"Healthy{defaults}, as far as checked."
        if skipped := sum(one.status == "skipped" and result.counts(one.features) for one in result.conditions):
            start += f" You skipped {counted(skipped, 'condition')}."
    others = f" Features that are off by default have {counted(optional, 'fault')}, on which --strict fails."
    return start + others * bool(optional)


def extent(result: CheckResult) -> list[str]:
    """Say what was tried, and what was not."""
    counts = Counter(one.status for one in result.conditions)
    lines = [f"conditions: {', '.join(f'{count} {status}' for status, count in counts.most_common())}"]
    if result.mean_kl is not None:
        cost = f"mean KL {result.mean_kl:.2g}, top-1 agreement {result.top1_agreement:.0%}"
        is_broken = any(one.finding.origin == "export" for one in result.findings)
        what = "the export's faults and rounding cost" if is_broken else "the weights' rounding costs"
        lines.append(f"{what}: {cost}, over {result.tokens_measured} tokens of the model's replies")
    for status in ("not judged", "not reached", "refused"):
        by_reason: dict[str, list[ConditionResult]] = {}
        for one in (one for one in result.conditions if one.status == status):
            by_reason.setdefault(one.why, []).append(one)
        lines += [f"{status}: {_some(result, own)} ({why.rstrip('.'):.200})" for why, own in by_reason.items()]
    flags = Counter(one.why for one in result.conditions if one.status == "skipped")
    return lines + [f"skipped: {', '.join(f'{count} by {flag}' for flag, count in flags.items())}"] * bool(flags)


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
        f"Script that shows it: {fault.script}{unseen}",
        f"To diagnose it again: {command_line(['ovdebug', 'diagnose', fault.case, *fault.flags])}",
    ]


def check_text(result: CheckResult) -> str:
    sections = [wrap(headline(result), "", "")]
    for number, fault in enumerate(result.findings, 1):
        lines = [f"{number}. {headline_of(fault.finding)}", body_of(fault.finding, "  ")]
        sections.append("\n".join([*lines, *(f"  {visible(line)}" for line in about(result, fault))]))
    given = (f"{key}={value}" for key, value in result.properties.items())
    setup = ", ".join([result.model, result.device, *given]) + (f", under {result.release}" if result.release else "")
    lines = [*extent(result), f"model: {setup}; seed {result.seed}, {result.seconds:.0f} s of {result.budget:g}"]
    lines += [f"reference: {result.reference}", *(f"note: {note}" for note in result.notes)]
    text = "\n\n".join([*sections, "\n".join(wrap(line, "", "  ") for line in lines)])
    return with_terms(text, [one.finding for one in result.findings])


def junit(result: CheckResult, partial: bool) -> str:
    """Return a test for each condition. Those that fail are those that make the command's exit status 1."""
    suite = ET.Element("testsuite", name=visible(f"ovdebug check {result.model}"), time=str(result.seconds))
    named = {one.finding for one in result.conditions}
    further = [
        ConditionResult(f"finding {place + 1}", one.needs, "failed", finding=place)
        for place, one in enumerate(result.findings)
        if place not in named
    ]
    for one in (*result.conditions, *further):
        test = ET.SubElement(suite, "testcase", classname=joined(one.features) or "defaults", name=visible(one.name))
        if one.finding is not None:
            fault = result.findings[one.finding]
            tag = "failure" if result.counts(fault.needs) else "skipped"
            text = "\n".join([body_of(fault.finding, "  "), *map(visible, about(result, fault))])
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
