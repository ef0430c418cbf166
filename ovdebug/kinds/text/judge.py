"""Is a reply what the baseline would give? That one follows its tokens, so the user's pipeline needs no tap."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ovdebug.cases.folder import Entry
from ovdebug.checks.coverage import CALL, Compared, Coverage, Missed, NoOracle
from ovdebug.checks.logits import tie_limit
from ovdebug.checks.precision import CACHE, bits, noise, output_limit
from ovdebug.experiments.data import Setup, Workload
from ovdebug.experiments.describing import defaults
from ovdebug.experiments.documents import digest
from ovdebug.graph.routers import find_routers
from ovdebug.kinds import timing
from ovdebug.kinds.judge import Attempt, Feature
from ovdebug.kinds.limits import exact_properties
from ovdebug.kinds.symptoms import CutShort, OtherResult, OtherScore, OtherToken, Raised, Sign, Symptom
from ovdebug.kinds.text import captured, features
from ovdebug.kinds.text.baseline import FEATURES, Baseline, logits_of, scheduler_of
from ovdebug.kinds.text.requests import GREEDY, SHAPING, Request, answers, are_valid, requests, with_settings
from ovdebug.models.exports import Export
from ovdebug.runners.devices import has_taps, is_cpu, is_npu
from ovdebug.runners.pipelines.building import asked_backend
from ovdebug.runners.prompts import encode_prompt, settings_text
from ovdebug.text import first_difference
from ovdebug.tokens.logits import best_token, log_softmax
from ovdebug.traces.event import Run
from ovdebug.traces.runs import roundings

SAMPLER = "sampler"
_LOSSY = {"use_cache_eviction": "Cache eviction", "use_sparse_attention": "Sparse attention"}
# The logits that are kept on disk for the comparison with the reference. Beyond that, they are computed again.
_KEPT_BYTES = 1e9


@dataclass(frozen=True)
class Followed:
    """By step: the baseline's best token, how far the taken one is behind it, and what is a tie."""

    best: list[int]
    behind: np.ndarray
    limits: np.ndarray
    log_probability: float


@dataclass(eq=False)
class TextJudge:
    """`setup` is the user's. `also` are further types that the judged reply has passed through."""

    baseline: Baseline
    setup: Setup
    also: Sequence[str] = ()
    _followed: dict[str, Followed] = field(default_factory=dict)
    _kept_bytes: int = 0

    @property
    def export(self) -> Export:
        return self.baseline.export

    def make(self, doing: str, setup: Setup, workload: Workload, attempt: int = 0) -> list[Request]:
        trace = self.baseline.lab.run(doing, setup, workload, attempt=attempt)
        return requests(setup, workload, self.baseline.own, answers(trace))

    def unanswered(self, setup: Setup, workload: Workload, call: int) -> tuple[Attempt, Request]:
        workload = workload if workload.asking else Workload.of("generate", inputs="Hi", max_new_tokens=1)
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
        """A sampled or penalised reply follows from no single logit, and eviction drops tokens by design."""
        setup, coverage = self._without_losses(setup, workload, asked)
        calls, lengths = list(workload.calls), defaultdict[int, int](lambda: 1)
        for one in asked:
            lengths[one.call] = max(lengths[one.call], len(one.answer.tokens or one.answer.text) if one.answer else 0)
        for one in asked:
            other, answer = _not_greedy(one), one.answer
            if other and answer and not answer.error and not (_has_plain_beams(one) and answer.tokens is not None):
                # A greedy reply may never end, so it gets the length of the real one.
                length = max(min(lengths[one.call], one.settings["max_new_tokens"]), 1)
                calls[one.place] = with_settings(calls[one.place], **GREEDY, max_new_tokens=length)
                coverage.append(Coverage.of(SAMPLER, NoOracle.SAMPLER, settings=settings_text(other)).at(one.call))
            elif answer and not answer.error:
                coverage.append(Coverage.of(SAMPLER, Compared.WHOLE, against="the baseline's logits").at(one.call))
        return setup, Workload(tuple(calls)), coverage

    def symptom(self, request: Request) -> Symptom | None:
        answer = request.answer
        assert answer is not None
        if answer.error:
            return Symptom(Sign.ERROR, Raised(answer.error, not are_valid(request.settings)))
        if answer.tokens is None:
            return Symptom(Sign.UNJUDGED, "GenAI gave only text")
        if request.adapters and not (self.baseline.tapped or has_taps("CPU")):
            return Symptom(Sign.UNJUDGED, "following a reply with adapters needs OpenVINO 2026.2 installed")
        found = self._of_tokens(request, answer.tokens) if answer.tokens else None
        if found is None and request.is_cut_short(answer.tokens) and not request.ended_early:
            whole = self.baseline.answer(request, max_new_tokens=len(answer.tokens) + 1).tokens or []
            if len(whole) > len(answer.tokens) and whole[: len(answer.tokens)] == answer.tokens:
                found = Symptom(Sign.SHORT, CutShort(len(answer.tokens)), len(answer.tokens))
        if found and request.in_chat and isinstance(request.prompt, list) and self._has_fallen_back(request):
            return Symptom(Sign.UNJUDGED, "it gives ids in a chat, and only SDPA adds those to a history")
        if found and found.sign == Sign.WRONG and not (is_npu(self.setup.device) or self.setup.emulate):
            return replace(found, may_be_routing=bool(find_routers(self.baseline.graph)))
        return found

    def outside_the_chat(self, asked: Request) -> tuple[Attempt, Request] | None:
        """In a chat, GenAI gives no tokens for beams. The chat is judged without them, and they without the chat."""
        if not (_has_plain_beams(asked) and asked.answer and asked.answer.tokens is None):
            return None
        baseline, ids = self.baseline, self.baseline.ids(asked)
        alone = replace(asked, prompt=ids, in_chat=False, place=0, answer=baseline.answer(asked))
        setup = baseline.pipeline.changed(adapters=asked.adapters and baseline.adapters)
        return Attempt.of(setup, alone.alone(np.array([ids], np.int64)), 0, 0), alone

    def features(self, attempt: Attempt, request: Request, crashed: bool) -> Iterator[Feature]:
        yield from features.of_calls(attempt, request, self.baseline)
        yield from features.of_setup(attempt.setup, request, self.baseline, self._is_paged(request, crashed))

    def in_f32(self, attempt: Attempt) -> tuple["TextJudge", Attempt] | None:
        if attempt.setup.emulate or (exact := exact_properties(attempt.setup)) is None:
            return None
        return TextJudge(self.baseline.changed(**exact), self.setup), attempt.with_properties(**exact)

    def against_script(self, entry: Entry, asked: Request, judged: Request, types: Sequence[str]) -> Symptom | None:
        if not captured.differs(entry, asked):
            return None
        assert asked.answer is not None
        if (theirs := captured.reply_of(entry, asked)) is None:
            return Symptom(Sign.ERROR, Raised(str(entry.error)))
        text = theirs if isinstance(theirs, str) else self.baseline.tokenizer.decode(theirs)
        difference = f"{text[:120]!r}, against {asked.answer.text[:120]!r}"
        if asked.answer != judged.answer or asked.choosing or asked.grammar:
            return Symptom(Sign.UNJUDGED, difference)
        tokens = asked.answer.tokens or []
        judge = TextJudge(self.baseline, self.setup, types)
        step, is_tie = captured.parting(
            self.baseline, asked, theirs, judge.follow(asked, tokens).limits if tokens else np.empty(0)
        )
        if not is_tie:
            return Symptom(Sign.WRONG, OtherResult(difference), step)
        # The rest of the script's own reply must be right too. Its text may split into other tokens than it had.
        own = encode_prompt(self.baseline.tokenizer, text, False) if isinstance(theirs, str) else theirs
        own = own[1:] if isinstance(theirs, str) and own[:1] == [self.baseline.tokenizer.get_bos_token_id()] else own
        rest = judge._of_tokens(asked, own) if own else None
        is_right = rest is None or rest.sign == Sign.TIE
        return Symptom(Sign.TIE, OtherResult(difference), step) if is_right else Symptom(Sign.UNJUDGED, difference)

    def time(self, setup: Setup, workload: Workload, attempt: int) -> list[float]:
        """Time the baseline on a fixed number of tokens, so that any two models do the same work."""
        first = requests(setup, workload, self.baseline.own, [])[0]
        setup, tokens = setup.changed(**dict.fromkeys(FEATURES)), min(first.settings["max_new_tokens"], timing.TOKENS)
        return self.baseline.lab.compute("Timing it", timing.of_reply, setup, self.baseline.ids(first), tokens, attempt)

    def follow(self, request: Request, tokens: list[int]) -> Followed:
        if (key := digest((self.baseline.ids(request), request.adapters, tokens))) not in self._followed:
            trace = self.baseline.follow(request, tokens)
            limit, steps = output_limit(self._noise(trace.run)), []
            with np.errstate(all="ignore"):
                for row, token in zip(logits_of(trace, tokens), tokens, strict=True):
                    steps.append(
                        (best_token(row), row.max() - row[token], tie_limit(row, limit), log_softmax(row)[token])
                    )
                    self._kept_bytes += row.nbytes
            best, behind, limits, logs = (np.array(column) for column in zip(*steps, strict=True))
            self._followed[key] = Followed(best.tolist(), behind, limits, float(logs.sum()))
            if self._kept_bytes > _KEPT_BYTES:
                self.baseline.lab.forget(trace)
        return self._followed[key]

    def _of_tokens(self, request: Request, tokens: list[int]) -> Symptom | None:
        followed, label = self.follow(request, tokens), self.baseline.vocabulary.label
        if not np.isfinite(followed.limits).all() or np.isnan(followed.behind).any():
            return Symptom(Sign.UNJUDGED, "the baseline's logits are not finite")
        if request.settings["num_beams"] > 1:
            return _of_beams(request, tokens, followed)
        rivals, behind = followed.best, followed.behind
        if request.grammar:
            # The grammar is known to allow only what one of the two took, and only up to where they part.
            rivals = self.baseline.answer(request, max_new_tokens=len(tokens)).tokens or []
            if (step := first_difference(tokens, rivals)) is None or step >= min(len(tokens), len(rivals)):
                return None
            lead = behind[step] - self.follow(request, rivals).behind[step]
            behind = np.where(np.arange(len(tokens)) == step, max(lead, np.finfo(np.float32).tiny), 0)
        if not behind.any():
            return None
        clear = behind > followed.limits
        step = int((clear if clear.any() else behind > 0).argmax())
        seen = OtherToken(label(tokens[step]), label(rivals[step]), float(behind[step]), float(followed.limits[step]))
        return Symptom(Sign.WRONG if clear.any() else Sign.TIE, seen, step)

    def _noise(self, run: Run) -> float:
        """Return that of the types that round between the subject's logits and the baseline's."""
        types, caches = roundings(run)
        is_sdpa_alone = not self.baseline.tapped and run.backend != "PA" and self.baseline.asked_backend != "SDPA"
        if is_sdpa_alone and CACHE not in self.baseline.pipeline.properties:
            # The follower has no paged form. On a GPU, the pipeline's has a cache as narrow as the weights.
            caches.append("u4" if bits(run.weights) < 8 and not is_cpu(self.baseline.pipeline.device) else "i8")
        return noise([*types, *self.also], caches)

    def _without_losses(
        self, setup: Setup, workload: Workload, asked: Sequence[Request]
    ) -> tuple[Setup, list[Coverage]]:
        scheduler = scheduler_of(setup)
        fields = defaults("SchedulerConfig") | scheduler.fields
        if fields["use_cache_eviction"]:
            lengths = (len(self.baseline.ids(one)) + len(one.answer.tokens or ()) for one in asked if one.answer)
            # Only what is long enough is evicted.
            fields["use_cache_eviction"] = (
                max(lengths, default=0) > fields["cache_eviction_config"].fields["max_cache_size"]
            )
        if not (lossy := [key for key in _LOSSY if fields[key]]):
            return setup, []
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


def _of_beams(request: Request, tokens: list[int], followed: Followed) -> Symptom | None:
    """A tie can prune any beam, so the tokens say nothing. The score that GenAI gives them does."""
    if request.answer is None or request.answer.score is None:
        return Symptom(Sign.UNJUDGED, "GenAI gave no score for its beams")
    claimed = request.answer.score * len(tokens) ** request.settings["length_penalty"]
    error, limit = abs(claimed - followed.log_probability), float(np.linalg.norm(followed.limits))
    seen = OtherScore(claimed, followed.log_probability)
    # Sums in f32 alone leave this much.
    return None if error <= 1e-4 * abs(claimed) else Symptom(Sign.WRONG if error > limit else Sign.TIE, seen)


def _not_greedy(request: Request) -> dict[str, Any]:
    settings, empty = request.settings, defaults("GenerationConfig")
    return request.choosing | {key: settings[key] for key in SHAPING if settings[key] != empty[key]}


def _has_plain_beams(request: Request) -> bool:
    """Whether a beam's score is no more than its tokens' log-probability."""
    return {*_not_greedy(request)} == {"num_beams"} and not (request.settings["stop_strings"] or request.grammar)
