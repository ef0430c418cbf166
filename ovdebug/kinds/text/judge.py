"""Is a reply what its settings ask for, and what the baseline would give?"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np

from ovdebug.cases.folder import Entry
from ovdebug.checks.coverage import CALL, SAMPLER, Compared, Coverage, Missed
from ovdebug.experiments.data import Setup, Workload
from ovdebug.experiments.describing import defaults
from ovdebug.graph.routers import find_routers
from ovdebug.graph.states import is_hybrid
from ovdebug.kinds import delivery, draws, timing
from ovdebug.kinds.draws import Drawn, SampledRun
from ovdebug.kinds.judge import BACKEND, Attempt, Feature
from ovdebug.kinds.limits import exact_properties
from ovdebug.kinds.symptoms import Broken, OtherResult, Promise, Raised, Sign, Symptom
from ovdebug.kinds.text import captured, features, promises, stopping
from ovdebug.kinds.text.baseline import FEATURES, Baseline, open_baseline, scheduler_of
from ovdebug.kinds.text.choices import ChoiceCheck
from ovdebug.kinds.text.requests import UNSAMPLED, Answer, Request, answers, are_valid, requests, with_settings
from ovdebug.models.exports import Export
from ovdebug.runners.devices import has_taps, is_cpu, is_npu
from ovdebug.runners.pipelines.building import asked_backend
from ovdebug.text import first_difference

# For a script that did not get past its build.
_ANY_CALL = Workload.of("generate", inputs="Hi", max_new_tokens=1)
_LOSSY = {"use_cache_eviction": "Cache eviction", "use_sparse_attention": "Sparse attention"}


@dataclass(eq=False)
class TextJudge:
    """`setup` is the user's. In a run that `is_exact`, nothing is rounded that could change a reply."""

    baseline: Baseline
    setup: Setup
    is_exact: bool = False
    choices: ChoiceCheck = field(init=False)

    def __post_init__(self) -> None:
        self.choices = ChoiceCheck(self.baseline, self.is_exact)

    @property
    def export(self) -> Export:
        return self.baseline.export

    def make(self, doing: str, setup: Setup, workload: Workload, attempt: int = 0) -> list[Request]:
        trace = self.baseline.lab.run(doing, setup, workload if workload.asking else _ANY_CALL, attempt=attempt)
        found = requests(setup, workload, self.baseline.own, answers(trace))
        sampled = SampledRun(sum(one.is_sampled for one in found))
        return [
            replace(
                x,
                answer=x.answer and self.baseline.without_echo(x, x.answer),
                made=(setup, workload),
                sampled=sampled,
            )
            for x in found
        ]

    def unanswered(self, setup: Setup, workload: Workload, call: int) -> tuple[Attempt, Request]:
        workload = workload if workload.asking else _ANY_CALL
        place, got = workload.asking[call], []
        # A chat's history is made of the earlier replies.
        if call and workload.calls[place].method == "generate":
            got = answers(
                self.baseline.lab.run("Running the calls before that", setup, Workload(workload.calls[:place]))
            )
        request = next(one for one in requests(setup, workload, self.baseline.own, got) if one.place == place)
        return Attempt.of(setup, workload, place, 0), request

    def comparable(
        self, setup: Setup, workload: Workload, asked: Sequence[Request]
    ) -> tuple[Setup, Workload, list[Coverage]]:
        """A fault that bends the logits can hide in a sampled reply, and beams in a chat have no tokens."""
        setup, coverage = self._without_losses(setup, workload, asked)
        calls, lengths = list(workload.calls), defaultdict[int, int](lambda: 1)
        answered = [(one, one.answer) for one in asked if one.answer and not one.answer.error]
        for one, answer in answered:
            lengths[one.call] = max(lengths[one.call], len(answer.tokens or answer.text))
        for one, answer in answered:
            if one.is_sampled or answer.tokens is None:
                # A greedy reply may never end, so it gets the length of the real one.
                length = max(min(lengths[one.call], one.settings["max_new_tokens"]), 1)
                least = min(one.settings["min_new_tokens"], length)
                calls[one.place] = with_settings(
                    calls[one.place], **UNSAMPLED, max_new_tokens=length, min_new_tokens=least
                )
            coverage += [entry.at(one.call) for entry in _of_the_sampler(one)]
        return setup, Workload(tuple(calls)), coverage

    def symptom(self, request: Request) -> Symptom | None:
        answer, baseline = request.answer, self.baseline
        assert answer is not None
        if answer.error:
            return Symptom(Sign.ERROR, Raised(answer.error, not are_valid(request.settings)))
        if broken := next(self._broken(request, answer), None):
            return Symptom(Sign.WRONG, broken, broken.values.get("step"))
        if answer.tokens is None:
            return self._of_text_alone(request, answer)
        if request.adapters and not (baseline.tapped or has_taps("CPU")):
            return Symptom(Sign.UNJUDGED, "following a reply with adapters needs OpenVINO 2026.2 installed")
        found = _worst([self.choices.symptom(request, one) for one in answer.sequences])
        if found is None or found.sign == Sign.TIE:
            found = _worst([found, stopping.symptom(self.choices, request, answer)])
        if found and request.in_chat and isinstance(request.prompt, list) and self._has_fallen_back(request):
            return Symptom(Sign.UNJUDGED, "it gives ids in a chat, and only SDPA adds those to a history")
        if request.is_sampled and not request.has_beams and (found is None or found.sign == Sign.TIE):
            found = self._of_the_draws(request, answer.tokens) or found
        if found and found.sign == Sign.WRONG and not (is_npu(self.setup.device) or self.setup.emulate):
            return replace(found, may_be_routing=bool(find_routers(baseline.graph)))
        return found

    def outside_the_chat(self, asked: Request) -> tuple[Attempt, Request] | None:
        """In a chat, GenAI gives no tokens for beams or for several sequences. The same ids alone give them."""
        if asked.answer is None or asked.answer.tokens is not None:
            return None
        baseline, ids = self.baseline, self.baseline.ids(asked)
        alone = replace(asked, prompt=ids, in_chat=False, place=0, made=None, answer=baseline.answer(asked))
        setup = baseline.pipeline.changed(adapters=asked.adapters and baseline.adapters)
        return Attempt.of(setup, alone.alone(np.array([ids], np.int64)), 0, 0), alone

    def features(self, attempt: Attempt, request: Request, crashed: bool) -> Iterator[Feature]:
        yield from features.of_calls(attempt, request, self.baseline)
        yield from features.of_setup(attempt.setup, request, self.baseline, self._is_paged(request, crashed))
        if is_npu(attempt.setup.device):
            yield from features.of_the_npu(
                attempt, self.baseline, len((request.answer and request.answer.tokens) or [0])
            )

    def in_f32(self, attempt: Attempt) -> tuple["TextJudge", Attempt] | None:
        if attempt.setup.emulate or (exact := exact_properties(attempt.setup)) is None:
            return None
        setup, judge = attempt.setup, TextJudge(self.baseline.changed(**exact), self.setup, True)
        # Only these calls show a hybrid's paged form off the CPU. In f32, GenAI may take SDPA without a word.
        is_open = asked_backend(setup.kind, setup.device, setup.properties) is None
        paged = {BACKEND: "PA"} if is_open and not is_cpu(setup.device) and is_hybrid(self.baseline.graph) else {}
        return judge, attempt.with_properties(**exact, **paged)

    def on_its_device(self, setup: Setup) -> "TextJudge":
        if setup.device == self.setup.device:
            return self
        return TextJudge(open_baseline(self.baseline.lab, setup, self.export.name, False), setup)

    def against_script(self, entry: Entry, asked: Request, types: Sequence[str]) -> Symptom | None:
        if entry.finished and entry.error and asked.answer and not asked.answer.error:
            return Symptom(Sign.ERROR, Raised(entry.error))
        if (pair := captured.differing(entry, asked)) is None:
            return None
        if self._losses(self.setup, [asked]):
            return Symptom(Sign.UNJUDGED, "it was made with cache eviction or sparse attention")
        if asked.is_sampled and asked.made and is_cpu(self.setup.device):
            again = self.make("Running your calls again", *asked.made, 1)
            own = next(one.answer for one in again if (one.place, one.row) == (asked.place, asked.row))
            if own and asked.answer and own.text != asked.answer.text and not asked.ended_early:
                return Symptom(Sign.WRONG, Broken.of(Promise.SEED_REPEATS, "rng_seed", seed=asked.settings["rng_seed"]))
        return captured.judged(self.choices.allowing(types), asked, *pair)

    def delivered(self, entry: Entry, asked: Request) -> Iterator[Broken | Coverage]:
        decode, found = self.baseline.tokenizer.decode, captured.replies_of(entry, asked)
        for number, one in enumerate([] if asked.settings["echo"] else found):
            text = one if isinstance(one, str) else decode(one) if one else ""
            yield from delivery.check(entry, text, asked.row * len(found) + number, decode)

    def replies(self, asked: Request, entry: Entry | None) -> list[Answer]:
        """Return each sequence that the user got, with its tokens. The script's own win over the replay's."""
        if asked.answer is None or asked.answer.error:
            return []
        ours = [*asked.answer.sequences]
        is_replayed = entry is None or captured.differing(entry, asked) is None
        if is_replayed and asked.answer.tokens is not None:
            return ours
        theirs = [one.text for one in ours] if is_replayed or entry is None else captured.replies_of(entry, asked)
        ours = ours if asked.answer.tokens is not None else [*self.baseline.answer(asked).sequences]
        return [
            one if own in (one.text, one.tokens) else captured.as_answer(self.baseline, own, one)
            for own, one in zip(theirs, ours, strict=False)
        ]

    def time(self, setup: Setup, workload: Workload, attempt: int) -> list[float]:
        """Time the baseline on a fixed number of tokens, so that any two models do the same work."""
        first = requests(setup, workload, self.baseline.own, [])[0]
        setup, tokens = setup.changed(**dict.fromkeys(FEATURES)), min(first.settings["max_new_tokens"], timing.TOKENS)
        return self.baseline.lab.compute("Timing it", timing.of_reply, setup, self.baseline.ids(first), tokens, attempt)

    def _broken(self, request: Request, answer: Answer) -> Iterator[Broken]:
        ids, decode = self.baseline.ids(request), self.baseline.tokenizer.decode
        if not request.ended_early and not request.is_empty:
            yield from filter(None, [promises.of_count(request, len(answer.sequences))])
        yield from chain.from_iterable(promises.broken(request, one, ids, decode) for one in answer.sequences)
        scores = [one.score for one in answer.sequences if one.score is not None]
        if request.has_beams and any(later > earlier for earlier, later in pairwise(scores)):
            yield Broken.of(Promise.BEAM_ORDER, "num_beams", scores=[round(one, 3) for one in scores])
        if request.has_beams and len({(one.text, one.score) for one in answer.sequences}) < len(scores):
            setting = "diversity_penalty" if request.settings["num_beam_groups"] > 1 else "num_beams"
            yield Broken.of(Promise.SAME_BEAMS, setting)

    def _of_text_alone(self, request: Request, answer: Answer) -> Symptom | None:
        """Beams are the same in a chat as for its ids alone, but for rounding. Draws need not be."""
        alone = self.baseline.answer(request)
        if request.is_sampled or request.ended_early or alone.text == answer.text:
            return None
        seen = OtherResult(f"{answer.text[:60]!r} against {alone.text[:60]!r}")
        return Symptom(Sign.WRONG if self.is_exact else Sign.TIE, seen)

    def _of_the_draws(self, request: Request, tokens: list[int]) -> Symptom | None:
        """Under a grammar, the chances of the reply's own tokens are not known, so others are drawn without it."""
        if request.made is None:
            return None
        sampler, place = self.choices.sampler(request), (request.place, request.row)
        is_first = request.sampled.is_first(sampler, place)
        own = self.choices.read(request, tokens) if tokens and not request.grammar else None
        label = self.baseline.vocabulary.label
        return draws.of_distribution(
            own, sampler, request.sampled.replies, is_first, partial(self._draw, request), label
        )

    def _draw(self, request: Request, seeds: Sequence[int]) -> Iterator[Drawn]:
        """Ask the request's ids again with each seed, in the user's pipeline."""
        assert request.made is not None
        setup, ids = request.made[0], self.baseline.ids(request)
        # A prompt of one token after other calls is a condition that the user's call may not have had.
        ids = ids * 2 if len(ids) == 1 else ids
        length = min(draws.LENGTH, (self.export.context_length or math.inf) - len(ids) + 1)
        changes: dict[str, Any] = {
            "structured_output_config": None,
            "stop_strings": set[str](),
            "num_return_sequences": 1,
        }
        changes |= {"max_new_tokens": length, "min_new_tokens": min(request.settings["min_new_tokens"], length)}
        calls = [
            request.as_call(np.array([ids], np.int64), setup.kind, **changes, rng_seed=seed, echo=False)
            for seed in seeds
        ]
        for one in self.make("Drawing more replies, to test the sampler", setup, Workload(tuple(calls))):
            if one.answer and one.answer.tokens:
                yield self.choices.read(one, one.answer.tokens, keep=False)

    def _losses(self, setup: Setup, asked: Sequence[Request]) -> list[str]:
        fields = defaults("SchedulerConfig") | scheduler_of(setup).fields
        if fields["use_cache_eviction"]:
            lengths = (len(self.baseline.ids(one)) + len(one.answer.tokens or ()) for one in asked if one.answer)
            # Only what is long enough is evicted.
            room = fields["cache_eviction_config"].fields["max_cache_size"]
            fields["use_cache_eviction"] = max(lengths, default=0) > room
        return [key for key in _LOSSY if fields[key]]

    def _without_losses(
        self, setup: Setup, workload: Workload, asked: Sequence[Request]
    ) -> tuple[Setup, list[Coverage]]:
        if not (lossy := self._losses(setup, asked)):
            return setup, []
        scheduler = scheduler_of(setup)
        setup, coverage = setup.changed(scheduler_config=scheduler.changed(**dict.fromkeys(lossy, False))), []
        for one, whole in zip(asked, self.make("Running your calls without losses", setup, workload), strict=True):
            step = one.answer and whole.answer and first_difference(one.answer.tokens or (), whole.answer.tokens or ())
            reason = Compared.NOTHING_EVICTED if step is None else Missed.TOKENS_DROPPED
            coverage.append(Coverage.of(CALL, reason, features=[_LOSSY[key] for key in lossy], step=step).at(one.call))
        return setup, coverage

    def _is_paged(self, request: Request, crashed: bool) -> bool:
        """Read back what GenAI builds, since it falls back to SDPA without a word."""
        setup = self.setup
        if (asked := asked_backend(setup.kind, setup.device, setup.properties)) or crashed or not self.baseline.tapped:
            return asked != "SDPA"
        return self.baseline.follow(replace(request, prompt=[0]), [0]).run.backend == "PA"

    def _has_fallen_back(self, request: Request) -> bool:
        asked = asked_backend(self.setup.kind, self.setup.device, self.setup.properties)
        return asked is None and not self._is_paged(request, False)


def _worst(symptoms: Sequence[Symptom | None]) -> Symptom | None:
    return min(filter(None, symptoms), key=lambda one: one.sign == Sign.TIE, default=None)


def _of_the_sampler(request: Request) -> Iterator[Coverage]:
    yield Coverage.of(SAMPLER, Compared.WHOLE, against="the baseline's logits, put through the settings in NumPy")
    for one in request.answer.sequences if request.answer else ():
        yield from promises.unjudged(request, one)
    if request.grammar and request.is_sampled:
        yield Coverage.of(SAMPLER, Compared.DRAWN_WITHOUT_GRAMMAR)
