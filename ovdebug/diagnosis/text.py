"""The whole ladder for one text pipeline: its calls against the baseline, and that against the reference."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ovdebug.diagnosis import details
from ovdebug.diagnosis.calls import captured
from ovdebug.diagnosis.calls.rung import CallsRung
from ovdebug.diagnosis.code import capacity
from ovdebug.diagnosis.findings import Diagnosis, Finding, Rank
from ovdebug.diagnosis.lowering import lower_request, open_check, question_key, text_examples
from ovdebug.diagnosis.model.cache import depends_on_split
from ovdebug.diagnosis.model.check import TextCheck
from ovdebug.diagnosis.model.examining import Ladder
from ovdebug.diagnosis.model.layers.probed import ProbedLayers
from ovdebug.diagnosis.subjects import TextSubject
from ovdebug.errors import OvdebugError
from ovdebug.experiments.channel import WorkerDied
from ovdebug.kinds.text.baseline import Baseline
from ovdebug.kinds.text.example import TextExample
from ovdebug.kinds.text.requests import Request, requests
from ovdebug.models.references import Reference, describe_reference
from ovdebug.tokens.chat import prompt_text
from ovdebug.traces.recorder import versions
from ovdebug.traces.trace import Trace

# The references of this many bytes are recorded together, and removed before the next are.
_GROUP_BYTES = 2e9
# From so many bytes of memory or of disk on, a user is told before.
_LARGE = 2e9


@dataclass(eq=False)
class _Question:
    """What the lower rungs are asked, for all the requests that come to the same. `first` is the earliest's index."""

    request: Request
    first: int
    refusal: Diagnosis | None
    # What the top rung found, with the two replies.
    wrong: Diagnosis | None = None


@dataclass(eq=False)
class TextDiagnoser:
    """`results` gets a diagnosis for each distinct prompt as soon as that is done, and `checked` the calls' numbers."""

    baseline: Baseline
    reference: Reference
    steps: int
    ladder: Ladder
    results: list[Diagnosis]
    unchecked: list[str]
    checked: set[int] = field(default_factory=set)
    # The request behind each result, by the result's call and prompt.
    shown: dict[tuple[int | None, str], Request] = field(default_factory=dict)
    # The longest prompt for which there is known to be room.
    _fitting: int = 0
    _recorded: list[Trace] = field(default_factory=list)

    def diagnose(self, subject: TextSubject) -> None:
        """Of a case, stop at the first call that is wrong."""
        self._require_room(_longest_prompt(self.baseline, subject))
        rung = CallsRung(subject, self.baseline, self.unchecked)
        if crash := rung.run():
            self.results.append(self._with(crash))
            self.unchecked.append("Nothing else was checked, since the calls do not run.")
            return
        self.results += map(self._with, captured.ask_of_the_end(subject))
        wanted = [i for i, one in enumerate(rung.judged) if subject.only in (None, subject.number(one.call))]
        for group in self._groups(rung, wanted):
            if self._examine(rung, group):
                break
        if later := sorted({subject.number(rung.judged[i].call) for i in wanted} - self.checked):
            self.unchecked.append(f"The calls from {later[0]} on were not checked. --call N checks one.")

    def refusal(self, request: Request) -> Diagnosis | None:
        """Return a diagnosis if the prompt is too long to run."""
        if finding := capacity.ask_before_running(self.baseline, len(self.baseline.ids(request))):
            notes = ("Nothing else was checked, since the prompt does not fit.",)
            return replace(self.blank(request), findings=(finding,), notes=notes)
        return None

    def blank(self, request: Request | None = None) -> Diagnosis:
        setup, prompt = self.baseline.pipeline, prompt_text(request.prompt) if request else ""
        sides = self.baseline.export.name, describe_reference(self.reference), setup.device
        return Diagnosis(*sides, self.baseline.asked_backend, prompt, (), versions=versions())

    def _require_room(self, tokens: int) -> None:
        """Refuse what does not fit this machine, and say what a large job takes."""
        if tokens <= self._fitting:
            return
        needs, lab, self._fitting = self.baseline.needs, self.baseline.lab, tokens
        said = needs.require(tokens, self.steps, self.reference, lab.scratch)
        if max(needs.memory(tokens, self.reference), needs.scratch(tokens, self.steps)) > _LARGE:
            lab.progress(said)

    def _with(self, finding: Finding) -> Diagnosis:
        return replace(self.blank(), findings=(finding,), call=finding.call)

    def _groups(self, rung: CallsRung, wanted: list[int]) -> Iterator[dict[int, _Question]]:
        """Yield the question of each request's index, for as many requests at a time as the disk should hold."""
        known: dict[str, _Question] = {}
        group: dict[int, _Question] = {}
        size = 0
        for index in wanted:
            request = lower_request(rung, index, self.steps)
            if (key := question_key(request)) not in known:
                if size > _GROUP_BYTES:
                    yield group
                    known, group, size = {}, {}, 0
                known[key] = _Question(request, index, self.refusal(request))
                size += self.baseline.needs.trace(len(self.baseline.ids(request)), self.steps)
            group[index] = known[key]
        yield group

    def _examine(self, rung: CallsRung, group: dict[int, _Question]) -> bool:
        """Each kind of build serves every request in turn, so that it is made once. Return whether to stop."""
        subject, questions = rung.subject, list(dict.fromkeys(group.values()))
        for trace in self._recorded:
            self.baseline.lab.forget(trace)
        fitting = [one for one in questions if not one.refusal]
        self._require_room(max((len(self.baseline.ids(one.request)) for one in fitting), default=0))
        found = text_examples(self.baseline, self.reference, [one.request for one in fitting], bool(self.checked))
        examples, last = dict(zip(fitting, found, strict=True)), None
        for index, question in group.items():
            if not (question.refusal or question.wrong) and (finding := rung.check(index)):
                question.wrong = details.wrong_reply(self.baseline, rung.judged[index], self.steps, self._with(finding))
                if subject.is_case and _is_decisive(question.wrong):
                    last = index
                    break
        questions = [one for one in questions if last is None or one.first <= last]
        inquiries = {one: self._open(rung, one, examples[one]) for one in questions if not one.refusal}
        for question in questions:
            check, blank = inquiries.get(question), self.blank(question.request)
            result = self.ladder.climb_text(check, blank) if check else question.refusal or blank
            call = subject.number(question.request.call) if subject.is_case else None
            result = replace(result, findings=tuple(replace(one, call=call) for one in result.findings), call=call)
            is_decisive = _is_decisive(result)
            self.results.append(result := _joined(result, question.wrong, check.probes if check else ()))
            self.shown.setdefault((result.call, result.prompt), question.request)
            if subject.is_case and last is None and is_decisive:
                last = question.first
                break
        self.checked |= {subject.number(rung.judged[index].call) for index in group if last is None or index <= last}
        self._recorded = [example.reference for example in found if example.origin]
        return last is not None

    def _open(self, rung: CallsRung, question: _Question, example: TextExample) -> TextCheck | None:
        """Return None where what makes the user's call fail keeps its logits from being read too."""
        try:
            return open_check(rung, question.first, question.request, example, self.reference)
        except OvdebugError as error:
            if question.wrong is None or isinstance(error, WorkerDied):
                raise
            self.unchecked.append(f"The model was not compared with the reference. {error}")
            return None


def _longest_prompt(baseline: Baseline, subject: TextSubject) -> int:
    """Return the tokens of the longest prompt that can run, as far as it is known before a chat's replies are."""
    lengths = []
    with suppress(OvdebugError):  # What is wrong with a call is found by making it.
        for one in requests(subject.setup, subject.workload, baseline.own, []):
            if subject.only in (None, subject.number(one.call)):
                lengths.append(len(baseline.ids(one)))
    return max((length for length in lengths if not capacity.ask_before_running(baseline, length)), default=1)


def _is_decisive(result: Diagnosis) -> bool:
    """Whether a call is wrong. What 16-bit arithmetic costs, it costs every call."""
    return any(one.rank < Rank.SYMPTOM and one.rank != Rank.PRECISION for one in result.findings)


def _is_the_baseline_that_errs(lower: Diagnosis, top: Diagnosis) -> bool:
    """The top rung trusts the baseline, which the lower rungs may show to be the wrong one of the two."""
    step = top.first_divergent_step
    if step is None or step != lower.first_divergent_step or not (top.actual and lower.expected):
        return False
    is_broken = any(one.cause == "state" and one.confirmed for one in lower.findings)
    return is_broken and top.actual.tokens[: step + 1] == lower.expected.tokens[: step + 1]


def _depends_on_shapes(lower: Diagnosis, probes: Sequence[ProbedLayers]) -> bool:
    """Such a fault makes two calls differ that only split their tokens otherwise, as a prefix cache does."""
    if any(one.op and one.confirmed for one in lower.findings):
        return True
    blamed = {one.origin for one in lower.findings if one.cause == "layer"}
    return any(depends_on_split(probed) for probed in probes if probed.errs_at_once or probed.origin in blamed)


def _joined(lower: Diagnosis, top: Diagnosis | None, probes: Sequence[ProbedLayers]) -> Diagnosis:
    """Add the top rung's finding. Where it comes first, its two replies are the ones to show."""
    if top is None:
        return lower
    if _is_the_baseline_that_errs(lower, top):
        note = "Your calls gave the reference's token. The findings are of the baseline, with no prefix cache."
        return replace(lower, notes=(*lower.notes, note))
    if top.findings[0].cause != "crash" and _depends_on_shapes(lower, probes):
        note = f"Your calls differ from the baseline too, which the fault may explain: {top.findings[0].summary}."
        return replace(lower, notes=(*lower.notes, note), unchecked=(*lower.unchecked, note))
    findings = tuple(sorted((*top.findings, *lower.findings), key=lambda one: one.rank))
    if findings[0] is not top.findings[0]:
        return replace(lower, findings=findings)
    return replace(
        lower,
        findings=findings,
        call=top.call,
        actual=top.actual,
        expected=top.expected,
        first_divergent_step=top.first_divergent_step,
        steps=(),
        notes=(*lower.notes, *top.notes),
    )
