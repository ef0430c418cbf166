"""The whole ladder for one text pipeline: its calls against the plainest pipeline, and that against the reference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from ovdebug.diagnosis import details, sweep
from ovdebug.diagnosis.calls.rung import GREEDY, CallsRung
from ovdebug.diagnosis.findings import Diagnosis, Finding, Rank, Trial
from ovdebug.diagnosis.inquiry import TextInquiry
from ovdebug.diagnosis.ladder import Ladder
from ovdebug.diagnosis.questions import capacity, detokenizer, generation, inputs, repetition
from ovdebug.diagnosis.subjects import TextSubject
from ovdebug.errors import OvdebugError
from ovdebug.experiments.documents import digest
from ovdebug.kinds.text.example import TextExample, piece_length, record_replies
from ovdebug.kinds.text.plainest import FOLLOWING, Plainest
from ovdebug.kinds.text.requests import SPECULATION, Request
from ovdebug.models.exports import Export
from ovdebug.models.references import Reference, describe_reference
from ovdebug.runners.devices import is_npu, npu_limits
from ovdebug.runners.pipelines.building import asked_backend
from ovdebug.runners.prompts import is_templated, non_greedy
from ovdebug.runners.sizes import estimate_trace
from ovdebug.text import first_difference
from ovdebug.tokens.chat import prompt_text
from ovdebug.traces.patterns import EVERY_LAYER
from ovdebug.traces.recorder import versions
from ovdebug.traces.trace import Trace

# The references of this many bytes are recorded together, and removed before the next are.
_GROUP_BYTES = 2e9
_LARGE_TRACE = 1e9
_STOPPING = ("ignore_eos", "stop_strings", "stop_token_ids", "eos_token_id", "max_length")
# A finding of a lower rank leaves later calls moot.
_DECISIVE = Rank.SYMPTOM


@dataclass(eq=False)
class TextDiagnoser:
    """`results` has a diagnosis for each distinct prompt, as soon as that is done."""

    plainest: Plainest
    reference: Reference
    steps: int
    ladder: Ladder
    results: list[Diagnosis]
    unchecked: list[str]
    checked: set[int] = field(default_factory=set)

    def diagnose(self, subject: TextSubject) -> None:
        self._subject = subject
        rung = CallsRung(subject, self.plainest, self.unchecked)
        if crash := rung.run():
            self.results.append(replace(self.blank(""), findings=(crash,), call=crash.call))
            self.unchecked.append("Nothing else was checked, since the calls do not run.")
            return
        self._ask_of_the_scripts_end()
        wanted = [i for i, one in enumerate(rung.judged) if subject.only in (None, subject.number(one.call))]
        for group in self._groups(rung, wanted):
            self._examine(rung, group)
            if subject.is_case and any(f.rank < _DECISIVE for one in self.results for f in one.findings):
                break
        if later := sorted({subject.number(rung.judged[i].call) for i in wanted} - self.checked):
            self.unchecked.append(f"The calls from {later[0]} on were not checked. --call N checks one.")

    def refusal(self, request: Request) -> Diagnosis | None:
        """Return a diagnosis if the prompt is too long to run."""
        if finding := capacity.ask_before_running(self.plainest, len(self.plainest.ids(request))):
            notes = ("Nothing else was checked, since the prompt does not fit.",)
            return replace(self.blank(prompt_text(request.prompt)), findings=(finding,), notes=notes)
        return None

    def stretch(self, request: Request, lengths: Sequence[int]) -> tuple[str, list[Trial]]:
        """Return the prompt to diagnose: at the first length that is off, else at the last."""
        if isinstance(self.reference, Trace) or not isinstance(request.prompt, str):
            raise OvdebugError("A sweep stretches one plain prompt, and needs a reference that can run: not a trace.")
        plainest, settings = self.plainest, request.settings | {"max_new_tokens": sweep.STEPS}
        templated = settings["apply_chat_template"]
        texts = list(
            dict.fromkeys(sweep.prompt_of_length(plainest.tokenizer, request.prompt, n, templated) for n in lengths)
        )
        asked = [replace(request, prompt=text, settings=settings) for text in texts]
        fitting = [one for one in asked if self.refusal(one) is None]
        traces = record_replies(plainest, self.reference, fitting, ()) if fitting else []
        trials, onset = sweep.measure(
            plainest, texts[: len(fitting)], [TextExample.read(one, sweep.STEPS, 1) for one in traces]
        )
        trials += [
            Trial(str(one.prompt), len(plainest.ids(one)), None, None, None, "capacity")
            for one in asked[len(fitting) :]
        ]
        return texts[min(len(fitting), len(texts) - 1) if onset is None else onset], trials

    def blank(self, prompt: str) -> Diagnosis:
        setup = self.plainest.pipeline
        sides = self.plainest.export.name, describe_reference(self.reference), setup.device
        return Diagnosis(
            *sides, asked_backend(setup.kind, setup.device, setup.properties), prompt, (), versions=versions()
        )

    def _ask_of_the_scripts_end(self) -> None:
        subject = self._subject
        entries = [(None, subject.built), *zip(subject.numbers or (), subject.captured, strict=True)]
        for number, entry in entries:
            if entry and not entry.finished and not entry.error and subject.only in (None, number):
                where = "while the pipeline was built" if number is None else f"in call {number}"
                evidence = (
                    f"The script's process ended {where}, without a Python error.",
                    "The replay ran to its end.",
                )
                advice = "If it was not killed from outside, capture it again, and check the free memory."
                finding = Finding(
                    "crash",
                    "the script died, but its replay does not",
                    evidence,
                    advice,
                    call=number,
                    rank=Rank.SYMPTOM,
                )
                self.results.append(replace(self.blank(""), findings=(finding,), call=number))

    def _groups(self, rung: CallsRung, wanted: list[int]) -> Iterator[list[int]]:
        group: list[int] = []
        sizes: dict[str, int] = {}
        per_token = estimate_trace(self.plainest.graph, EVERY_LAYER, 1, 1).most
        for index in wanted:
            bare = self._bare(rung.asked[index], rung.judged[index])
            if (key := _key(bare)) not in sizes and sum(sizes.values()) > _GROUP_BYTES:
                yield group
                group, sizes = [], {}
            group.append(index)
            sizes[key] = per_token * (len(self.plainest.ids(bare)) + self.steps)
        yield group

    def _bare(self, asked: Request, judged: Request) -> Request:
        """Return the request as the lower rungs see it: without what a reference has no part in."""
        own, settings = self.plainest.own, dict(asked.settings)
        if self._subject.is_case:
            # What a script has chosen is meant. What it took from the model's files may be a fault.
            chosen = [key for key in (*GREEDY, "structured_output_config") if settings[key] != own[key]]
            settings |= (GREEDY if chosen else {}) | {key: own[key] for key in _STOPPING}
        settings |= dict.fromkeys(("adapters", "structured_output_config"))
        settings["max_new_tokens"] = min(settings["max_new_tokens"], self.steps)
        return replace(judged, settings=settings)

    def _examine(self, rung: CallsRung, group: list[int]) -> None:
        """Each kind of build serves every request in turn, so that it is made once."""
        subject = self._subject
        keys = {index: _key(self._bare(rung.asked[index], rung.judged[index])) for index in group}
        firsts = {key: index for index, key in reversed(keys.items())}
        bare = {
            key: self._bare(rung.asked[i], rung.judged[i])
            for key, i in sorted(firsts.items(), key=lambda item: item[1])
        }
        refused = {key: found for key, one in bare.items() if (found := self.refusal(one))}
        examples = self._examples({key: one for key, one in bare.items() if key not in refused})
        wrong: dict[str, tuple[int, Finding]] = {}
        for index in group:
            self.checked.add(subject.number(rung.judged[index].call))
            if keys[index] not in (*refused, *wrong) and (finding := rung.check(index)):
                wrong[keys[index]] = index, finding
                if subject.is_case and finding.rank < _DECISIVE:
                    bare = {key: one for key, one in bare.items() if firsts[key] <= index}
                    break
        inquiries = {
            key: self._inquiry(one, rung, firsts[key], examples[key], key in wrong)
            for key, one in bare.items()
            if key in examples
        }
        for key, request in bare.items():
            result = refused.get(key) or self._climb(inquiries[key])
            number = subject.number(request.call) if subject.is_case else None
            result = replace(result, findings=tuple(replace(one, call=number) for one in result.findings), call=number)
            self.results.append(self._with_wrong_reply(result, rung, *wrong[key]) if key in wrong else result)
            if subject.is_case and not wrong and any(finding.rank < _DECISIVE for finding in result.findings):
                self.checked -= {
                    subject.number(rung.judged[i].call) for i in group if rung.judged[i].call > request.call
                }
                break
        if examples and not isinstance(self.reference, Trace):
            self.plainest.lab.forget(next(iter(examples.values())).reference)

    def _examples(self, asked: dict[str, Request]) -> dict[str, TextExample]:
        plainest, reference = self.plainest, self.reference
        if not asked:
            return {}
        if isinstance(reference, Trace):
            traces = [self._recorded(reference, list(asked.values()))]
        else:
            size = estimate_trace(
                plainest.graph, EVERY_LAYER, max(len(plainest.ids(one)) for one in asked.values()), self.steps
            )
            if (message := size.checked(plainest.lab.scratch / "reference")) and size.most > _LARGE_TRACE:
                plainest.lab.progress(message.rstrip("."))
            traces = record_replies(plainest, reference, list(asked.values()), EVERY_LAYER)
        setup, piece = plainest.pipeline, piece_length(plainest)
        room = npu_limits(setup.properties)[1] if is_npu(setup.device) else None
        return {
            key: TextExample.read(
                trace,
                one.settings["max_new_tokens"]
                if room is None
                else min(one.settings["max_new_tokens"], max(room - len(trace.prompt_ids), 1)),
                piece,
            )
            for (key, one), trace in zip(asked.items(), traces, strict=True)
        }

    def _recorded(self, trace: Trace, asked: list[Request]) -> Trace:
        if len(asked) > 1 or self.results:
            which = "Choose its call with --call" if self._subject.is_case else "Give that prompt, and no other"
            raise OvdebugError(f"{trace.folder} is the answer to one prompt. {which}.")
        prompt, known = prompt_text(asked[0].prompt).strip(), trace.run.prompt
        if isinstance(known, str) and not isinstance(asked[0].prompt, list):
            shorter, longer = sorted((prompt, known.strip()), key=len)
            if shorter != longer and not (shorter in longer and is_templated(self.plainest.tokenizer, longer)):
                raise OvdebugError(f"{trace.folder} was recorded for {known!r:.80}. Give that prompt, or none.")
        return trace

    def _inquiry(
        self, request: Request, rung: CallsRung, index: int, example: TextExample, is_wrong: bool
    ) -> TextInquiry:
        plainest, subject, asked = self.plainest, self._subject, rung.asked[index]
        if subject.is_case and request.choosing == non_greedy(SimpleNamespace(**example.generation)):
            request = replace(request, settings=request.settings | GREEDY)  # The model's authors have chosen these.
        outputs, run = example.measure(plainest.lab, plainest.follower, FOLLOWING)
        # The user's own reply serves where it answers this very request, alone.
        own, same = (
            asked.answer,
            {**asked.settings, "max_new_tokens": request.settings["max_new_tokens"]} == request.settings,
        )
        if (
            is_wrong
            or not same
            or subject.is_case
            or asked.rows > 1
            or own is None
            or own.tokens is None
            or rung.judged[index].answer != own
        ):
            own = (
                plainest.answer(request)
                if own is None or is_wrong or not same or plainest.tapped
                else replace(own, tokens=(own.tokens or [])[: request.settings["max_new_tokens"]])
            )
        fed = plainest.ids(request)
        if plainest.tapped and isinstance(request.prompt, str):
            fed = plainest.generate(request, **GREEDY, max_new_tokens=1).prompt_ids or fed
        call = subject.workload.calls[request.place].arguments
        inquiry = TextInquiry(
            lab=plainest.lab,
            subject=plainest.follower,
            example=example,
            is_self=isinstance(self.reference, Export) and self.reference.folder.samefile(plainest.export.folder),
            outputs=outputs,
            run=run,
            plainest=plainest,
            request=request,
            answer=own,
            fed_ids=fed,
            given=frozenset({*call, "max_length"} if subject.is_case else {*call} - {"max_new_tokens"}),
        )
        if asked.adapters:
            self.unchecked.append("The reference has no adapters, so the model was compared with it without them.")
        if not plainest.tapped:
            inquiry.notes.append("The pipeline ran untapped for its tokens; logits and layers come from built-in ops.")
        if len(example.prompt_ids) > example.piece:
            inquiry.notes.append("To bound memory, the layers were measured with the prompt read in pieces.")
        for ask in (capacity.ask, detokenizer.ask, generation.ask, inputs.ask, repetition.ask):
            inquiry.findings += ask(inquiry)
        return inquiry

    def _climb(self, inquiry: TextInquiry) -> Diagnosis:
        blank = self.blank(prompt_text(inquiry.request.prompt))
        return replace(
            self.ladder.climb(inquiry, blank),
            backend=inquiry.run.backend if self.plainest.tapped else blank.backend,
            first_divergent_step=inquiry.divergence,
            actual=details.reply(self.plainest.vocabulary, inquiry.request, inquiry.fed_ids, inquiry.answer),
            expected=details.reference_reply(inquiry),
            steps=details.step_details(inquiry),
        )

    def _with_wrong_reply(self, result: Diagnosis, rung: CallsRung, index: int, finding: Finding) -> Diagnosis:
        """Show the user's reply beside the plainest pipeline's, where that is the first finding."""
        findings = tuple(sorted((finding, *result.findings), key=lambda one: one.rank))
        request, plainest = rung.judged[index], self.plainest
        if findings[0] is not finding or request.answer is None:
            return replace(result, findings=findings)
        limit = min(request.settings["max_new_tokens"], max(len(request.answer.tokens or ()), self.steps))
        limited = replace(request, settings=request.settings | {"max_new_tokens": limit})
        sides = (request, request.answer), (limited, plainest.answer(limited))
        actual, expected = (details.reply(plainest.vocabulary, one, plainest.ids(one), answer) for one, answer in sides)
        notes = (*result.notes, "The reference's reply that is shown is that of GenAI's plainest pipeline.")
        step = first_difference(actual.tokens, expected.tokens)
        changes = {"actual": actual, "expected": expected, "first_divergent_step": step, "steps": (), "notes": notes}
        return replace(result, findings=findings, call=finding.call, **changes)  # type: ignore[arg-type]


def _key(request: Request) -> str:
    """Requests with one key are one question to the lower rungs."""
    settings = {key: value for key, value in request.settings.items() if key not in (*SPECULATION, "rng_seed")}
    return digest((request.prompt, settings))
