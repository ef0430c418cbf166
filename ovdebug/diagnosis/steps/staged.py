"""A pipeline of several stages against the reference, stage by stage.

Each stage gets the reference's input, so a fault of one is not held against the next.

1. Your calls run untapped on your device, and are compared with each call alone, on the CPU in f32. Where they differ,
   one thing is changed at a time: padding, properties, the batch, earlier calls, the backend, the precision. A change
   must bring the result within the original run's limit. What is only within a 16-bit limit runs again in f32.
2. GenAI's own code runs on the CPU, with each model's outputs replaced by the reference's. What it feeds the next model
   must then be the reference's: ids exactly, and floats within 0.4%. A scheduler gets its `beta_end` more, since
   GenAI's timesteps are whole numbers. Pixels may differ by twice as much as the reference's resizer does from taking
   the nearest pixel, on that picture. Where fine detail makes that a wide limit, a smooth picture of the same size is
   tried too.
3. Each model runs on your device with the reference's inputs, and gets the same checks as a language model. All of its
   runs are compared, such as each step of the denoiser, and the worst is looked into.

The reference is the original model in transformers or diffusers, with the model's sentence-transformers files and
GenAI's own noise; or another export. Without one, the folder is its own reference on the CPU in f32, which checks the
device and your calls, and leaves GenAI's own stages `not checked`.

Of a case, every distinct input is followed stage by stage, up to the first call that is off; `--call N` chooses one. To
embed or rank, only the largest is, and any other whose ids or result are not the reference's.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

import numpy as np

from ovdebug.checks.coverage import ADAPTER, MODEL, Compared, Coverage, Missed, NoOracle
from ovdebug.checks.precision import AGREEMENT
from ovdebug.diagnosis.calls.problem import Problem
from ovdebug.diagnosis.code import ending, processing, stop_tokens
from ovdebug.diagnosis.code.examination import Examination, reference_setup
from ovdebug.diagnosis.findings import Rank
from ovdebug.diagnosis.model.details import step_details
from ovdebug.diagnosis.result import Diagnosis, Exhibit, Reply, StageResult, StepDetail
from ovdebug.diagnosis.steps.parts import MeasuredPart, examine_parts
from ovdebug.diagnosis.steps.shown import with_own_reply
from ovdebug.diagnosis.steps.steps import Examined, Question, Sample, Steps
from ovdebug.errors import OvdebugError
from ovdebug.experiments.channel import WorkerDied
from ovdebug.experiments.data import Call
from ovdebug.experiments.documents import digest
from ovdebug.kinds import room
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.staged import jobs, ties
from ovdebug.kinds.staged.data import Flow, Outcome
from ovdebug.kinds.staged.judge import StagedJudge, StagedRequest
from ovdebug.kinds.staged.kind import in_force
from ovdebug.models.pipelines import SEEING, pipeline_of
from ovdebug.references.models import ExportReference
from ovdebug.runners.prompts import settings_text
from ovdebug.text import first_difference, visible
from ovdebug.tokens.vocabulary import Vocabulary

# With rounded weights, a result is followed stage by stage if it is so many times as far off as one that was.
_FAR_WORSE = 2


@dataclass(eq=False)
class StagedSteps(Steps[StagedJudge]):
    _skipped: list[Coverage] = field(default_factory=list)

    def start(self) -> list[Diagnosis]:
        given, kind, export = self.reference, self.judge.kind, self.judge.export
        if given.trace:
            raise OvdebugError(
                f"A {kind.pipeline} needs its original model or an export as the reference, not a trace."
            )
        if given.export and pipeline_of(given.export, True) != pipeline_of(export, True):
            raise OvdebugError(f"{given.name} is no model for {kind.pipeline}. Give a whole export, or the original.")
        if not given.export and not kind.has_original(export, self.subject.workload):
            self._skipped = [Coverage.of(MODEL, Missed.ORIGINAL_NOT_RUN, name=given.name)]
            self.reference = ExportReference(export)
        room.require_for_models(self.lab, export.irs, not self.reference.export)
        self.blank = replace(self.blank, reference=self.reference.description)
        return []

    def key(self, index: int) -> str:
        return digest(self._request(index).alone)

    def examine(self, questions: Sequence[Question], problems: Mapping[int, Problem]) -> Iterator[Examined]:
        """Follow what is wrong, or else the largest request of each method, and then each other that may differ."""
        failed = {one[0]: error for one in questions if (error := self.judge.plain(self._request(one[0])).error)}
        yield from (self._follow_failed(one, failed[one[0]]) for one in questions if one[0] in failed)
        left = [one for one in questions if one[0] not in failed]
        first = [one for one in left if one[0] in problems] or self._largest(left) if self.subject.observed else left
        yield from (self._follow(one) for one in first)
        rest = [one for one in left if one not in first]
        for question, is_alike in zip(rest, self._are_alike(rest, first), strict=True):
            yield (
                Examined(question, replace(self.blank, coverage=self._alike())) if is_alike else self._follow(question)
            )

    def _request(self, index: int) -> StagedRequest:
        request = self.calls.judged[index]
        assert isinstance(request, StagedRequest)
        return request

    def _largest(self, questions: Sequence[Question]) -> list[Question]:
        """Pictures and sound have most to show, and then the longest text."""

        def size(question: Question) -> tuple[int, int]:
            values = self._request(question[0]).alone.arguments.values()
            items = [item for value in values for item in (value if isinstance(value, list) else [value])]
            return sum(x.size for x in items if isinstance(x, np.ndarray)), max(len(str(item)) for item in items)

        return [*{self._request(one[0]).alone.method: one for one in sorted(questions, key=size)}.values()]

    def _are_alike(self, questions: Sequence[Question], followed: Sequence[Question]) -> list[bool]:
        """Say of each whether its ids and its result are the reference's. One pipeline on each side serves them all."""
        kind, plain = self.judge.kind, self.judge.kind.baseline(self.subject.setup).changed(adapters=None)
        if self.reference.is_model(plain.model) and not (kind.decoder or kind.accumulates):
            return [True] * len(questions)  # The calls have been held against the baseline, which is this reference.
        if kind.decoder or kind.accumulates or not questions:
            return [False] * len(questions)
        requests = [self._request(one[0]).alone for one in (*followed, *questions)]
        ours = self.lab.compute("Following the other calls", jobs.follow_briefly, plain, requests)
        doing = f"Running the reference for the other calls: {self.reference.name}"
        if export := self.reference.export:
            theirs = self.lab.compute(
                doing, jobs.follow_briefly, reference_setup(kind, export, plain, requests[0])[0], requests
            )
        else:
            theirs = self.lab.compute(doing, jobs.run_original_briefly, str(self.reference.location), plain, requests)
            self.lab.stop()  # torch keeps its memory for as long as its process lives.
        distances = [
            kind.distance(a.outcome, e.outcome) if _fed_alike(a, e) else np.inf
            for a, e in zip(ours, theirs, strict=True)
        ]
        limit = max([AGREEMENT, *(_FAR_WORSE * one for one in distances[: len(followed)] if AGREEMENT < one < np.inf)])
        return [one <= limit for one in distances[len(followed) :]]

    def _alike(self) -> tuple[Coverage, ...]:
        is_self = self.reference.is_model(self.subject.setup.model)
        against = "the same model on the CPU in f32" if is_self else f"the ids and the result of {self.blank.reference}"
        return *self._skipped, *(
            Coverage.of(
                step.name, NoOracle.SELF_REFERENCE if is_self and not step.models else Compared.WHOLE, against=against
            )
            for step in self.judge.kind.steps
        )

    def _own(self, index: int) -> StagedRequest:
        request = self.calls.asked[index]
        assert isinstance(request, StagedRequest)
        return request

    def _own_reply(self, index: int) -> Reply | None:
        """Return the script's, or else the replay's. Of the script's, there is only the text."""
        user, observed, kind = self._own(index), self.subject.observed, self.judge.kind
        if not kind.decoder or user.outcome.error:
            return None
        entry = observed.entries[user.call] if observed and observed.is_exact else None
        got = kind.captured(user.given, entry.result) if entry and entry.result is not None else user.outcome
        outcome = user.outcome if got.text == user.outcome.text else got
        reply = _reply(Vocabulary.of(self.judge.export.tokenizer), outcome, user.settings.get("max_new_tokens"))
        if user.settings.get("stop_strings") and reply.ended != "the token limit":
            reply = replace(reply, ended="a stop token or a stop string")
        return replace(reply, pieces=reply.pieces or (visible(reply.text),), chosen_by=settings_text(user.choosing))

    def _taken_on_trust(self, question: Question) -> Iterator[Coverage]:
        """Only a script's own reading of a file is in doubt."""
        if not (observed := self.subject.observed):
            return
        for request in map(self._own, question):
            if assumed := self.judge.kind.assumed(request.given):
                is_seen = len(observed.entries[request.call].files) >= assumed[1]
                yield Coverage.of("input", Compared.WHOLE if is_seen else assumed[0], against="the file that was read")

    def _follow_failed(self, question: Question, error: str) -> Examined:
        """Where the reference does not raise too, it shows which stage has led to the error."""
        try:
            return self._follow(question)
        except WorkerDied:
            raise
        except OvdebugError as other:
            why = f"GenAI raises on the CPU too: {error}." + f" {other}" * (error not in str(other))
            coverage = Coverage.of(MODEL, Missed.FAILED, error=why)
            return Examined(question, replace(self.blank, coverage=(coverage,)))

    def _follow(self, question: Question) -> Examined:
        kind, setup, asked = self.judge.kind, self.subject.setup, self._request(question[0])
        alone, length = asked.alone, len(asked.outcome.tokens or ())
        # The greedy reply must reach as many positions as the user's own.
        if (
            sampled := max(len(self._own(x).outcome.tokens or ()) for x in question)
        ) > length and kind.pipeline in SEEING:
            alone, length = alone.changed(ignore_eos=True, max_new_tokens=sampled), sampled
        request = kind.plainly(alone, self.limit or length + 1)
        exam = Examination(self.judge, setup.changed(adapters=None), request, self.reference)
        exam.coverage += [*self._skipped, *self._taken_on_trust(question)]
        if self.limit and kind.decoder and length > self.limit == request.arguments.get("max_new_tokens"):
            exam.coverage.append(Coverage.of(kind.steps[-1].name, Compared.USER_LIMIT, limit=self.limit))
        if "adapters" in setup.properties:
            exam.coverage.append(
                Coverage.of(ADAPTER, Missed.ADAPTER, why="Only the adapters of a text pipeline can be.")
            )
        if dropped := [
            x for x in in_force(asked.alone) if x != "adapters" and _has(asked.alone, x) and not _has(request, x)
        ]:
            exam.coverage.append(Coverage.of(kind.steps[-1].name, NoOracle.WITHOUT_ARGUMENTS, names=dropped))
        flow, corrected = processing.check(exam)
        for word, stage in kind.set_by.items():
            if self.subject.observed and any(word in one for one in self.subject.observed.omitted):
                exam.verdicts[stage] = StageResult(stage, "not checked", f"the script's {word} was not replayed")
                exam.coverage.append(
                    Coverage.of(stage, Missed.NOT_REPLAYED, what=f"The script's {word}", why="a case cannot hold it")
                )
        results = examine_parts(exam, corrected, self.blank, self.reproduce)
        ending.check(exam)
        exam.findings += stop_tokens.ask_of_a_pipeline(exam)
        exam.coverage += [*self._of_verdicts(exam, results), *_of_an_older_release(exam)]
        is_as_asked = exam.setup == setup and _has_no_more(asked.alone, request, length)
        own = asked.outcome if is_as_asked else exam.outcome("Running your pipeline", exam.setup)
        result, shown = self._diagnosis(exam, asked, own, flow, results)
        result = with_own_reply(result, reply) if (reply := self._own_reply(question[0])) else result
        inputs = shown.episodes[shown.shown].passes[0].inputs if shown else None
        sample = Sample(self.subject, shown.subject.model, inputs=inputs) if shown else None
        faults = (one for one in exam.findings if one.rank < Rank.RISK)
        return Examined(
            question, result, sample, any(one.origin == "plugin" or one.cause == "overflow" for one in faults)
        )

    def _of_verdicts(self, exam: Examination, results: Mapping[MeasuredPart, Diagnosis]) -> Iterator[Coverage]:
        """The models have spoken for themselves. A stage that this request does not use has nothing to check."""
        is_run = {one.model for one in exam.expected.flow.passes} | {part.name for part in results}
        for step in exam.kind.steps:
            verdict = exam.verdicts.get(step.name)
            if step.models and not is_run & {*step.models}:
                yield Coverage.of(step.name, Compared.UNUSED)
            elif step.models:
                continue
            elif exam.is_self:
                yield Coverage.of(step.name, NoOracle.SELF_REFERENCE)
            elif step.name in exam.expected.borrowed:
                yield Coverage.of(step.name, NoOracle.GIVEN_IDS, why="it has no template for this prompt")
            elif verdict is not None:
                yield Coverage.of(step.name, Compared.WHOLE, against=self.blank.reference)
            elif exam.kind.steps[-1].name in exam.verdicts:
                yield Coverage.of(step.name, Compared.UNUSED)

    def _diagnosis(
        self,
        exam: Examination,
        asked: StagedRequest,
        own: Outcome,
        flow: Flow,
        results: Mapping[MeasuredPart, Diagnosis],
    ) -> tuple[Diagnosis, MeasuredPart | None]:
        kind, wanted, setup = exam.kind, exam.expected.flow, self.subject.setup
        order = [step.name for step in kind.steps]
        findings = sorted(exam.findings, key=lambda one: (one.rank, order.index(one.stage) if one.stage else 0))
        # The layers that are shown are those of the model that is blamed, or else of the one that strays most.
        blamed = next((one.model for one in findings if one.layer and one.model), None)
        shown = max(results, key=lambda x: (x.name == blamed, bool(results[x].layers), x.gap.distance), default=None)
        ours, theirs = (kind.pictures(exam.request, x, exam.expected.files) for x in (Flow(flow.passes, own), wanted))
        # The pipeline's own settings have names in lower case.
        properties = {key: str(value) for key, value in setup.properties.items() if key.islower() and key != "adapters"}
        result = replace(
            self.blank,
            backend=asked.run.backend,
            prompt=kind.prompt(exam.request),
            findings=tuple(findings),
            coverage=tuple(exam.coverage),
            properties=asked.run.properties | ({"emulate": setup.emulate} if setup.emulate else {}) | properties,
            remarks=tuple(exam.notes),
            self_reference=exam.is_self,
            weights_checked=sum(one.weights_checked for one in results.values()),
            stages=tuple(exam.verdicts.get(name, StageResult(name, "not checked")) for name in order),
            outcome=kind.against(own, wanted.outcome),
            exhibits=tuple(Exhibit(title, values, theirs[title]) for title, values in ours.items() if title in theirs),
        )
        if shown is not None:
            result = replace(result, layers=results[shown].layers, paired=results[shown].paired, layers_of=shown.name)
        if own.tokens is None or wanted.outcome.tokens is None:
            return replace(result, distance=kind.distance(own, wanted.outcome)), shown
        vocabulary, limit = Vocabulary.of(exam.export.tokenizer), exam.request.arguments.get("max_new_tokens")
        actual, expected = (_reply(vocabulary, side, limit) for side in (own, wanted.outcome))
        steps = _token_choices(exam, own, vocabulary) if self.thorough else ()
        result = replace(result, actual=actual, expected=expected, tokens_checked=len(expected.tokens), steps=steps)
        return replace(result, first_divergent_step=first_difference(actual.tokens, expected.tokens)), shown


def _token_choices(exam: Examination, own: Outcome, vocabulary: Vocabulary) -> tuple[StepDetail, ...]:
    """Return both sides' likeliest tokens, as far as GenAI on the CPU in f32 gives the user's reply."""
    flow, wanted = exam.follow("Reading the logits of the reply", exam.plain), exam.expected.flow
    tokens = flow.outcome.tokens or []
    left, parted = (first_difference(tokens, side.tokens or []) for side in (own, wanted.outcome))
    count = min(len(tokens) if left is None else left, len(tokens) if parted is None else parted + 1)
    pairs = zip(*(ties.reply_logits(exam.kind, side)[:count] for side in (flow, wanted)), strict=False)
    if not (rows := [*takewhile(lambda pair: pair[0].shape == pair[1].shape, pairs)]):
        return ()
    ours, theirs = zip(*rows, strict=True)
    return step_details(Gap.of_logits(ours, theirs), ours, theirs, vocabulary)


def _of_an_older_release(exam: Examination) -> Iterator[Coverage]:
    """Where the release has no taps, it is the installed one's code that was seen to be right."""
    if (release := exam.setup.release) is None or exam.plain.release:
        return
    for step in (one for one in exam.kind.steps if not one.models and one.name in exam.verdicts):
        if exam.verdicts[step.name].verdict == "right":
            detail = f"right in the installed release; GenAI {release.name} cannot be looked into"
            exam.verdicts[step.name] = StageResult(step.name, "not checked", detail)
            yield Coverage.of(step.name, Compared.BY_ITS_RESULT, release=release.name)


def _fed_alike(ours: Flow, theirs: Flow) -> bool:
    pairs = zip(ours.passes, theirs.passes, strict=False)
    return all(np.array_equal(a.inputs[x], e.inputs[x]) for a, e in pairs for x in a.inputs.keys() & e.inputs.keys())


def _has(request: Call, key: str) -> bool:
    return isinstance(value := in_force(request).get(key), np.ndarray) or bool(value)


def _has_no_more(asked: Call, request: Call, length: int) -> bool:
    """Whether the reference was asked all that the user's call asks, whose reply has this length."""
    before, after = in_force(asked), in_force(request)
    apart = ("generation_config", "stop_strings", "max_new_tokens")
    same = all(before.get(x) is after.get(x) or before.get(x) == after.get(x) for x in before | after if x not in apart)
    return same and after.get("max_new_tokens", length) >= length and not before.get("stop_strings")


def _reply(vocabulary: Vocabulary, outcome: Outcome, limit: int | None) -> Reply:
    tokens = outcome.tokens or []
    ended = "the token limit" if limit and len(tokens) >= limit else "a stop token"
    return Reply((), tuple(tokens), tuple(map(vocabulary.show, tokens)), outcome.text or "", ended)
