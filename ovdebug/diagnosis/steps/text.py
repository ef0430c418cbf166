"""A text pipeline against the reference: every layer at the start of a reply, and then each of its tokens."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

from ovdebug.checks.coverage import MODEL, Compared, Coverage, Missed
from ovdebug.diagnosis.calls import omissions, padding
from ovdebug.diagnosis.calls.check import CallCheck
from ovdebug.diagnosis.calls.problem import Problem
from ovdebug.diagnosis.code import capacity, gguf, stop_tokens, template
from ovdebug.diagnosis.code.adapters import AdapterCheck
from ovdebug.diagnosis.code.merged import Merged
from ovdebug.diagnosis.elsewhere.pasted import PastedCheck
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model import details, length, soundness
from ovdebug.diagnosis.model.cache import depends_on_split
from ovdebug.diagnosis.model.examining import examine_model
from ovdebug.diagnosis.model.near_ties import PartedReplies
from ovdebug.diagnosis.model.soundness import Oracle, Reading, find_oracle
from ovdebug.diagnosis.model.text_check import TextCheck
from ovdebug.diagnosis.result import Diagnosis, Reply
from ovdebug.diagnosis.steps import shortening
from ovdebug.diagnosis.steps.questions import open_check, question_key, question_of, text_examples
from ovdebug.diagnosis.steps.reply import WholeReply, read_together
from ovdebug.diagnosis.steps.shown import with_own_reply
from ovdebug.diagnosis.steps.steps import Examined, Question, Sample, Steps
from ovdebug.diagnosis.steps.sweep import stretch
from ovdebug.errors import OvdebugError
from ovdebug.experiments.channel import WorkerDied
from ovdebug.experiments.data import Workload
from ovdebug.experiments.documents import digest
from ovdebug.kinds.symptoms import Broken, Sign
from ovdebug.kinds.text.baseline import Baseline
from ovdebug.kinds.text.example import TextExample
from ovdebug.kinds.text.judge import TextJudge
from ovdebug.kinds.text.kind import PROMPT
from ovdebug.kinds.text.requests import Answer, Request, requests
from ovdebug.references.models import ExportReference
from ovdebug.runners.devices import FULL_PRECISION, is_npu
from ovdebug.runners.prompts import settings_text
from ovdebug.subjects.replies import Pasted
from ovdebug.text import first_difference
from ovdebug.tokens.chat import prompt_text

# Every layer is compared for so many tokens of a reply. Of the later ones, the logits say where to look.
LAYER_STEPS = 32
# The references of this many bytes are recorded together, and removed before the next are.
_GROUP_BYTES = 2e9


@dataclass(eq=False)
class TextSteps(Steps[TextJudge]):
    # The reference's answers to the group of questions that is under way, by their first index.
    _examples: dict[int, TextExample] = field(default_factory=dict)
    _has_answered: bool = False
    # The longest prompt for which there is known to be room.
    _fitting: int = 0
    _merged: Merged | None = None
    # The choices of adapters that have been checked, and the shortest prompt that has been found right.
    _adapters: dict[str, AdapterCheck] = field(default_factory=dict)
    _shortest_right: int | None = None

    def start(self) -> list[Diagnosis]:
        self.blank = replace(self.blank, backend=self._baseline.asked_backend)
        if not self.thorough and (answer := self._of_the_template()):
            self.answer = answer
            return []
        if (merged := Merged.find(self._baseline, self.reference)) is not None:
            self._merged, self.reference = merged, ExportReference(self._baseline.export)
        results = [] if self.subject.observed else self._start_with_prompts()
        lengths = []
        with suppress(OvdebugError):  # What is wrong with a call is found by making it.
            lengths = [len(self._baseline.ids(one)) for one in self._unanswered() if self.subject.wants(one.call)]
        self._require_room(
            max((n for n in {*lengths} if not capacity.ask_before_running(self._baseline, n)), default=1)
        )
        return results

    def key(self, index: int) -> str:
        return question_key(self._question(index))

    def prepare(self, questions: Sequence[Question]) -> Sequence[Question]:
        return [one for one in questions if not self._refusal(self._request(one[0]))]

    def examine(self, questions: Sequence[Question], problems: Mapping[int, Problem]) -> Iterator[Examined]:
        """Each kind of build serves all questions of a group in turn, so that it is made once."""
        checks: dict[int, TextCheck | Diagnosis] = {}
        for place, question in enumerate(questions):
            first = question[0]
            if refusal := self._unaskable(question):
                yield Examined(question, refusal)
                continue
            if first not in self._examples:
                self._record([one for one in questions[place:] if not self._unaskable(one)])
            if first not in checks:
                checks = {x[0]: self._open(x[0], x[0] in problems) for x in questions if x[0] in self._examples}
            if isinstance(check := checks[first], Diagnosis):
                yield Examined(question, check)
                continue
            result = (self._of_its_files if self._is_its_own_oracle else self._examine)(question, check)
            sample = Sample(self.subject, self._baseline.pipeline.model, check.request)
            is_explained = first in problems and not self._is_elsewhere and _explains(check, result, problems[first])
            yield Examined(question, result, sample, is_explained)

    def shown_with(self, result: Diagnosis, finding: Finding, problem: Problem) -> tuple[Diagnosis, Finding]:
        request, judge = problem.request, problem.judge
        assert isinstance(request, Request) and isinstance(judge, TextJudge) and request.answer
        if self._is_elsewhere:
            if any(one.rank < finding.rank for one in result.findings):
                return result, finding
            actual = replace(self._reply(request, request.answer), chosen_by="") if request.answer.tokens else None
            return replace(
                result, actual=actual, expected=None, first_divergent_step=problem.symptom.step, steps=()
            ), finding
        if problem.symptom.sign == Sign.WRONG and finding.setting == "batch":
            finding = padding.refine(judge.baseline, problem.attempt, request, finding)
        if problem.symptom.sign == Sign.WRONG and finding.cause == "pipeline" and finding.setting != "batch":
            finding = omissions.refine(judge, request, finding)
        if finding.confirmed and is_npu(self.subject.setup.device):
            # The baseline has the NPU's settings too, so its reply parts from the reference's for the same reason.
            result = replace(
                result, findings=tuple(x for x in result.findings if not isinstance(x.facts, PartedReplies))
            )
        if any(one.rank < finding.rank for one in result.findings):
            return result, finding
        baseline, seen = judge.baseline, problem.symptom.seen
        run = "sampling off" if problem.is_unsampled else "in f32" if problem.is_in_f32 else ""
        actual = replace(self._reply(request, request.answer), run=run)
        if (actual.chosen_by and request.is_sampled) or isinstance(seen, Broken):
            return replace(
                result, actual=actual, expected=None, first_divergent_step=problem.symptom.step, steps=()
            ), finding
        limit = min(request.settings["max_new_tokens"], max(len(request.answer.tokens or ()), self._steps))
        limited = replace(request, settings=request.settings | {"max_new_tokens": limit})
        expected = replace(self._reply(limited, baseline.answer(limited)), run="baseline")
        if (step := first_difference(actual.tokens, expected.tokens)) is None:
            return replace(result, actual=None, expected=None, first_divergent_step=None, steps=()), finding
        return replace(result, actual=actual, expected=expected, first_divergent_step=step, steps=()), finding

    def _reply(self, request: Request, answer: Answer) -> Reply:
        reply = details.reply(self._baseline.vocabulary, request, self._baseline.ids(request), answer)
        chosen = [
            settings_text(request.choosing),
            "an adapter" * bool(request.adapters),
            "a grammar" * bool(request.grammar),
            request.chosen_by,
        ]
        if self._is_elsewhere and not request.has_stopped(reply.tokens):
            reply = replace(reply, ended="")
        fits = self.calls.fits.get(request.call, ()) if isinstance(self.calls, PastedCheck) else ()
        return replace(reply, chosen_by=", ".join(filter(None, chosen)), fits=fits)

    def _answers(self, index: int) -> list[Answer]:
        asked, observed = self._asked(index), self.subject.observed
        is_own = observed is not None and observed.is_exact and not self._is_elsewhere
        return self.judge.replies(asked, observed.entries[asked.call] if observed and is_own else None)

    @property
    def _is_elsewhere(self) -> bool:
        return bool(self.subject.observed and self.subject.observed.replies)

    @property
    def _is_its_own_oracle(self) -> bool:
        """A pasted reply was held against the IR in f32. To compare that with itself as well could not fail."""
        setup, observed = self.subject.setup, self.subject.observed
        is_pasted = bool(observed and observed.replies and isinstance(observed.replies[0], Pasted))
        is_exact = setup.device == "CPU" and setup.properties.items() >= FULL_PRECISION.items()
        return is_pasted and is_exact and not (setup.emulate or setup.release) and self.reference.is_model(setup.model)

    @property
    def _baseline(self) -> Baseline:
        return self.judge.baseline

    @property
    def _steps(self) -> int:
        """A trace has the layers of all its steps already."""
        if trace := self.reference.trace:
            return self.limit or trace.steps[-1] + 1
        return min(self.limit or LAYER_STEPS, LAYER_STEPS)

    def _unanswered(self) -> list[Request]:
        return requests(self.subject.setup, self.subject.workload, self._baseline.own, [])

    def _of_the_template(self) -> Diagnosis | None:
        """A chat's later turns hold replies, and a call that did not end well has more to explain than its ids."""
        subject, observed = self.subject, self.subject.observed
        if observed and (self._is_elsewhere or PROMPT in observed.unused or not observed.has_ended_well):
            return None
        with suppress(OvdebugError):  # What is wrong with a call is found by making it.
            for request in (x for x in self._unanswered() if subject.wants(x.call) and not (x.in_chat and x.call)):
                if finding := template.ask(self._baseline, self.reference, request):
                    entry = Coverage.of(PROMPT, Compared.WHOLE, against=self.reference.description)
                    return replace(
                        self.blank,
                        prompt=prompt_text(request.prompt),
                        findings=(CallCheck(subject, self.judge).placed(finding, request),),
                        coverage=(entry.at(subject.numbers[request.call]),),
                        remarks=("Only the tokenizers were compared. Add --thorough to see the effect on the reply.",),
                        call=subject.call_in_case(request.call),
                    )
        return None

    @cached_property
    def _oracle(self) -> Oracle:
        is_wanted = not (self.thorough or self._is_its_own_oracle)
        return find_oracle(self._baseline, self.reference) if is_wanted else Oracle(None, [])

    def _start_with_prompts(self) -> list[Diagnosis]:
        """Stretch the prompt of a sweep, and leave out the calls whose prompt is too long to run."""
        subject, results = self.subject, list[Diagnosis]()
        if subject.sweep:
            text, trials = stretch(self._baseline, self.reference, self._unanswered()[0], subject.sweep)
            calls = tuple(call.changed(inputs=text) for call in subject.workload.calls)
            self.subject = subject = replace(subject, workload=Workload(calls))
            self.blank = replace(self.blank, trials=tuple(trials))
        asked = self._unanswered()
        refusals = {one.place: refusal for one in asked if (refusal := self._refusal(one))}
        results += {one.prompt: one for one in refusals.values()}.values()
        if not refusals and asked[0].rows == 1 and (finding := padding.ask_of_batching(self._baseline, asked)):
            results.append(replace(self.blank, findings=(finding,)))
        numbers = [
            n for n, place in zip(subject.numbers, subject.workload.asking, strict=True) if place not in refusals
        ]
        fitted = list(subject.workload.calls)
        if (context := self._baseline.export.context_length) and not self.limit:
            # The length is ovdebug's own choice here, so it must not lead past the model's positions.
            for one in asked:
                room, call = context - len(self._baseline.ids(one)) + 1, fitted[one.place]
                fitted[one.place] = call.changed(max_new_tokens=min(call.arguments["max_new_tokens"], room))
        calls = tuple(call for place, call in enumerate(fitted) if place not in refusals)
        self.subject = replace(subject, workload=Workload(calls), numbers=tuple(numbers))
        return results

    def _request(self, index: int) -> Request:
        request = self.calls.judged[index]
        assert isinstance(request, Request)
        return request

    def _asked(self, index: int) -> Request:
        request = self.calls.asked[index]
        assert isinstance(request, Request)
        return request

    def _question(self, index: int) -> Request:
        request = replace(self._request(index), settings=self._asked(index).settings)
        return question_of(self._baseline, self.subject, request, self._steps)

    def _refusal(self, request: Request) -> Diagnosis | None:
        if finding := capacity.ask_before_running(self._baseline, len(self._baseline.ids(request))):
            return replace(self.blank, prompt=prompt_text(request.prompt), findings=(finding,))
        return None

    def _unaskable(self, question: Question) -> Diagnosis | None:
        """Return the result of a question that the reference cannot answer."""
        if self._baseline.ids(request := self._request(question[0])):
            return self._refusal(request)
        return replace(self.blank, coverage=(Coverage.of(MODEL, Missed.FAILED, error="The prompt has no tokens."),))

    def _require_room(self, tokens: int) -> None:
        if tokens > self._fitting:
            self._fitting = tokens
            self._baseline.needs.require(tokens, self._steps, self.reference, self.lab)

    def _replies(self, question: Question, example: TextExample) -> list[WholeReply]:
        """Return each distinct sequence that the user got."""
        found: dict[str, WholeReply] = {}
        for index in question:
            for answer in (one for one in self._answers(index) if one.tokens):
                request = replace(self._asked(index), answer=answer)
                reply = WholeReply(self._baseline, self.reference, request, example, self.limit)
                found.setdefault(digest((reply.ids, answer.tokens, self._merged and request.adapters)), reply)
        return [*found.values()]

    def _record(self, questions: Sequence[Question]) -> None:
        """Have the reference answer as many of these as the disk should hold, while it is loaded once."""
        for example in self._examples.values():
            self.lab.forget(example.reference) if example.origin else None
        asked, size = list[Request](), 0
        for question in questions:
            if size > _GROUP_BYTES:
                break
            asked.append(request := self._question(question[0]))
            self._require_room(length := len(self._baseline.ids(request)))
            size += self._baseline.needs.trace(length, self._steps)
        is_bare = self._is_its_own_oracle or self._oracle.reference or self._oracle.has_wrong_weights
        examples = text_examples(self._baseline, self.reference, asked, self._has_answered, not is_bare)
        self._examples, self._has_answered = {}, True
        for question, example in zip(questions, examples, strict=False):
            self._examples[question[0]] = example
            for reply in () if self._is_its_own_oracle else self._replies(question, example):
                reply.prepare()
        for question, example in zip(questions, examples, strict=False):
            soundness.read_ahead(self._baseline, self._oracle, example, self._readings(question, example))
        self.lab.stop_original()

    def _readings(self, question: Question, example: TextExample) -> list[Reading]:
        return [(one.ids, one.tokens) for one in self._replies(question, example)]

    def _of_the_model(self, question: Question, check: TextCheck) -> Diagnosis:
        """Look at layers only where the logits or the weights are wrong, and then first on a short prompt."""
        if not check.example.is_bare:
            return examine_model(check, self.blank, self.reproduce)
        if sound := soundness.ask(check, self._oracle, self._readings(question, check.example)):
            soundness.accept(check, sound)
            return examine_model(check, self.blank, self.reproduce)
        found = shortening.ask(check, self._oracle, self.blank, self.reproduce)
        return found or examine_model(check.with_layers(), self.blank, self.reproduce)

    def _open(self, index: int, is_wrong: bool) -> TextCheck | Diagnosis:
        """What makes the user's call fail may keep its logits from being read too."""
        request, symptom = self._question(index), self.calls.symptoms.get(index)
        is_sound = symptom is None or (symptom.sign == Sign.TIE and not self._baseline.tapped)
        own = self._request(index) if is_sound and index in self.calls.symptoms and not is_wrong else None
        try:
            example, settings = self._examples[index], self._asked(index).settings
            return open_check(self._baseline, self.subject, request, example, self.reference, own, settings)
        except OvdebugError as error:
            if not (is_wrong or (symptom and symptom.sign == Sign.ERROR)) or isinstance(error, WorkerDied):
                raise
            failed = Coverage.of(MODEL, Missed.FAILED, error=str(error))
            return replace(self.blank, prompt=prompt_text(request.prompt), coverage=(failed,))

    def _of_its_files(self, question: Question, check: TextCheck) -> Diagnosis:
        asked = self._asked(question[0])
        actual = self._reply(asked, asked.answer) if asked.answer and asked.answer.tokens else None
        result = replace(
            self.blank,
            prompt=prompt_text(asked.prompt),
            findings=tuple(sorted(check.findings, key=lambda one: one.rank)),
            coverage=(Coverage.of(MODEL, Compared.AS_TEXT), *check.coverage),
            self_reference=True,
            actual=actual,
            tokens_checked=len(actual.tokens) if actual else None,
        )
        return self._with_its_files(result)

    def _examine(self, question: Question, check: TextCheck) -> Diagnosis:
        lost = (stop_tokens.ask(self.judge, self.subject.workload, self._asked(index)) for index in question)
        check.findings += islice(filter(None, lost), 1)
        for request in (self._asked(index) for index in question if self._asked(index).adapters):
            if (key := digest(request.adapters)) not in self._adapters:
                tokens = (request.answer and request.answer.tokens) or []
                self._adapters[key] = AdapterCheck(self._baseline, self.reference, self._merged, request, tokens)
                check.findings += self._adapters[key].ask()
            check.coverage += self._adapters[key].coverage
            check.notes += self._adapters[key].notes
        # The questions may take ties out of what they measure. What is shown is the run as it was.
        examined, vocabulary = check.to_measure(), self._baseline.vocabulary
        result = replace(
            self._of_the_model(question, examined),
            backend=check.run.backend if self._baseline.tapped or check.run.backend == "PA" else self.blank.backend,
            prompt=prompt_text(check.request.prompt),
            first_divergent_step=check.divergence,
            tokens_checked=len(examined.example.tokens),
            actual=details.reply(vocabulary, check.request, check.fed_ids, check.answer),
            expected=details.reference_reply(check),
            steps=details.step_details(check.gap, check.outputs, check.example.logits, vocabulary),
        )
        replies = self._replies(question, check.example)
        if len(replies) > 1 and not any(one.is_decisive for one in result.findings):
            read_together(replies, examined)
        for reply in replies:
            result = reply.examine(examined, result, self.reproduce)
        result = self._with_its_files(self._with_length(examined, result))
        if self._merged:
            result = self._merged.added_to(result, [(one.request, one.tokens) for one in replies])
        own = next(iter(self._answers(question[0])), None)
        if not (own and own.tokens):
            return result
        result = with_own_reply(result, shown := self._reply(self._asked(question[0]), own))
        return replace(result, actual=shown) if self._is_elsewhere and result.actual else result

    def _with_length(self, check: TextCheck, result: Diagnosis) -> Diagnosis:
        count, right = len(check.fed_ids), self._shortest_right
        if all(one.expected or one.rank >= Rank.COMPRESSION for one in result.findings):
            self._shortest_right = min(right or count, count)
        if any(isinstance(facts, shortening.InTheStart) for one in result.findings for facts in one.also):
            return result
        return replace(result, findings=length.ask(check, result.findings, right if right and right < count else None))

    def _with_its_files(self, result: Diagnosis) -> Diagnosis:
        """What GenAI has misread of a GGUF file explains the layers that differ from the reference's."""
        findings, coverage = gguf.ask(self._baseline)
        kept = [one for one in result.findings if not (findings and one.cause in ("layer", "unknown"))]
        result = replace(result, findings=tuple(sorted([*findings, *kept], key=lambda one: one.rank)))
        return replace(result, coverage=(*result.coverage, *coverage))


def _explains(check: TextCheck, result: Diagnosis, problem: Problem) -> bool:
    """The calls are held against the baseline, which is no yardstick where it is the wrong one of the two."""
    assert isinstance(problem.request, Request)
    tokens, step = (problem.request.answer and problem.request.answer.tokens) or [], result.first_divergent_step
    is_broken = any(one.cause == "state" and one.confirmed for one in result.findings)
    if (
        is_broken
        and step is not None
        and result.expected
        and (*tokens[: step + 1],) == result.expected.tokens[: step + 1]
    ):
        return True
    if problem.symptom.sign == Sign.CRASH:
        return False
    # A fault that depends on the shape of a pass makes two calls differ that only split their tokens otherwise.
    blamed = {one.origin for one in result.findings if one.cause == "layer"}
    probes = (one for one in check.probes if one.errs_at_once or one.origin in blamed)
    return any(one.op and one.confirmed for one in result.findings) or any(map(depends_on_split, probes))
