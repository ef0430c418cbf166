"""From one of the user's requests to the question that the reference can answer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from ovdebug.checks.coverage import MODEL, Compared, Coverage, Missed, NoOracle
from ovdebug.diagnosis.code import capacity, detokenizer, generation, inputs
from ovdebug.diagnosis.model import repetition
from ovdebug.diagnosis.model.text_check import TextCheck
from ovdebug.errors import OvdebugError
from ovdebug.experiments.documents import digest
from ovdebug.graph.language import vocabulary_size
from ovdebug.kinds.text.baseline import FOLLOWING, Baseline
from ovdebug.kinds.text.example import TextExample, record_reply, rendered_by_genai_alone
from ovdebug.kinds.text.kind import DETOKENIZER, PROMPT, STOPPING
from ovdebug.kinds.text.requests import GREEDY, SPECULATION, Answer, Request
from ovdebug.references.reference import Reference
from ovdebug.runners.devices import is_npu, npu_limits
from ovdebug.runners.prompts import NEUTRAL, is_templated, non_greedy
from ovdebug.subjects.subject import Subject
from ovdebug.tokens.chat import Chat, prompt_text
from ovdebug.traces.event import Run
from ovdebug.traces.patterns import EVERY_LAYER
from ovdebug.traces.trace import Trace

_CHOOSING = (*GREEDY, "temperature", "top_k", "top_p", "min_p", "rng_seed", "structured_output_config")
_STOPPING = ("ignore_eos", "stop_strings", "stop_token_ids", "eos_token_id", "max_length")


def question_of(baseline: Baseline, subject: Subject, request: Request, steps: int) -> Request:
    """Return a request as it was asked, without what a reference has no part in."""
    own, settings = baseline.own, dict(request.settings)
    if subject.observed:
        # What a script has chosen is meant. What it took from the model's files may be a fault.
        given = subject.workload.calls[request.place].arguments
        chose = any(key in given or settings[key] != own[key] for key in _CHOOSING)
        settings |= (GREEDY if chose else {}) | {key: own[key] for key in _STOPPING}
    settings |= {"adapters": None, "structured_output_config": None}
    settings["max_new_tokens"] = max(min(settings["max_new_tokens"], steps), 1)
    settings["min_new_tokens"] = min(settings["min_new_tokens"], settings["max_new_tokens"])
    return replace(request, settings=settings)


def question_key(request: Request) -> str:
    """Requests with one key are one question."""
    ignored = (*SPECULATION, "rng_seed", "no_repeat_ngram_size")
    return digest((request.prompt, {key: value for key, value in request.settings.items() if key not in ignored}))


def text_examples(
    baseline: Baseline, reference: Reference, asked: Sequence[Request], is_later: bool, with_layers: bool
) -> list[TextExample]:
    """Return the reference's reply to each request. `is_later` says that it has answered others before."""
    if not asked:
        return []
    if recorded := reference.trace:
        if len(asked) > 1 or is_later:
            raise OvdebugError(
                f"{recorded.folder} is the answer to one prompt. Give that prompt and no other, or its --call."
            )
        traces = [_for_prompt(recorded, baseline, asked[0])]
    else:
        taps = EVERY_LAYER if with_layers else ()
        traces = [record_reply(baseline, reference, x, taps, None if taps else _forced(baseline, x)) for x in asked]
    setup, needs, examples = baseline.pipeline, baseline.needs, []
    for request, trace in zip(asked, traces, strict=True):
        steps = request.settings["max_new_tokens"]
        if is_npu(setup.device):
            steps = min(steps, max(npu_limits(setup.properties)[1] - len(trace.prompt_ids), 1))
        is_forced = not (recorded or with_layers) and _forced(baseline, request)
        example = TextExample.read(trace, len(trace.tokens) if is_forced else steps, needs)
        if not recorded:
            window = baseline.window(request) if with_layers else None
            example = replace(example, origin=reference, window=window, is_bare=not with_layers)
        if baseline.files and reference.is_model(setup.model) and example.text is not None:
            example = replace(example, text=baseline.files.text(example.tokens) or example.text)
        examples.append(example.while_likeliest(steps) if is_forced else example)
        if (ours := vocabulary_size(baseline.graph)) not in (None, theirs := example.logits[0].shape[-1]):
            raise OvdebugError(
                f"The reference has a vocabulary of {theirs:,} tokens, and {baseline.export.name} one of {ours:,}. "
                "Give its original model as the reference."
            )
    return examples


def _forced(baseline: Baseline, request: Request) -> list[int] | None:
    """Where a reading takes long, the reference reads only the user's reply. Its own is known until the two part."""
    tokens = request.answer and request.answer.tokens
    return tokens if tokens and baseline.needs.is_costly(len(baseline.ids(request))) else None


def open_check(
    baseline: Baseline,
    subject: Subject,
    request: Request,
    example: TextExample,
    reference: Reference,
    own: Request | None,
    settings: Mapping[str, Any],
) -> TextCheck:
    """Measure the baseline, and ask the questions that need no layers.

    `own` is the user's request, if it is sound, and `settings` are those that it was made with.
    """
    given = {*subject.workload.calls[request.place].arguments}
    meant = _meant(request, example, given)
    request = replace(request, settings=request.settings | meant)
    limits = {key for key in ("max_new_tokens", "max_length") if settings[key] != baseline.own[key]}
    outputs, run = example.measure(baseline.lab, baseline.follower, FOLLOWING)
    check = TextCheck(
        lab=baseline.lab,
        subject=baseline.follower,
        example=example,
        reference=reference,
        outputs=outputs,
        run=run,
        baseline=baseline,
        request=request,
        answer=(own and _own_answer(baseline, own, request)) or baseline.answer(request),
        fed_ids=baseline.fed_ids(request),
        # A lone prompt's limit is ovdebug's, not the user's.
        given=frozenset(given | limits if subject.observed else given - {"max_new_tokens"}),
        unused=subject.observed.unused if subject.observed else frozenset(),
        captured=replace(request, settings=dict(settings)) if subject.observed else None,
    )
    whole = Coverage.of(PROMPT, Compared.WHOLE, against=reference.description)
    entry = Coverage.of(PROMPT, NoOracle.SELF_REFERENCE) if check.is_self else whole
    check.coverage += [
        Coverage.of(step, Compared.UNUSED) if step in check.unused else replace(entry, step=step)
        for step in (PROMPT, STOPPING, DETOKENIZER)
    ]
    if check.is_self and baseline.files and (names := baseline.files.names) and not isinstance(request.prompt, list):
        check.coverage = [one for one in check.coverage if one.step != PROMPT]
        check.coverage.append(Coverage.of(PROMPT, Compared.WHOLE, against=" and ".join(names)))
        check.coverage += [] if baseline.files.splits_text else [Coverage.of(PROMPT, NoOracle.SPLIT_BY_GENAI)]
    if trace := reference.trace:
        check.coverage += _what_it_lacks(check, trace)
    if isinstance(request.prompt, Chat) and (why := rendered_by_genai_alone(baseline, request.prompt)):
        check.coverage.append(Coverage.of(PROMPT, NoOracle.GIVEN_IDS, why=why))
    if not baseline.tapped:
        check.notes += _untapped(run)
    if example.in_pieces:
        check.notes.append("To bound memory, the layers were measured with the prompt read in pieces.")
    for ask in (capacity.ask, detokenizer.ask, generation.ask, inputs.ask, repetition.ask):
        check.findings += ask(check)
    return check


def _untapped(run: Run) -> list[str]:
    form = "the model's paged form" if run.backend == "PA" else "a stepper"
    return [f"Tokens come from your pipeline, and logits from {form}, with built-in ops.", *run.notes]


def _meant(request: Request, example: TextExample, given: set[str]) -> dict[str, Any]:
    """Return greedy values for the settings that someone has chosen: the model's authors, or the user who samples."""
    ours, theirs = request.choosing, non_greedy(SimpleNamespace(**example.generation))
    sampling = {key: value for key, value in ours.items() if key == "do_sample" or key not in NEUTRAL}
    # GenAI and transformers fill in top_k and the like with other defaults, so only what both have can differ.
    shared = "do_sample" in theirs and all(theirs.get(key, value) == value for key, value in sampling.items())
    meant = [key for key in ours if key in NEUTRAL and key != "do_sample" and ours[key] == theirs.get(key)]
    meant += ["do_sample"] if sampling and (shared or given & {*sampling}) else []
    return GREEDY if meant and {*meant} == {*ours} & {*NEUTRAL} else {key: NEUTRAL[key] for key in meant}


def _what_it_lacks(check: TextCheck, trace: Trace) -> list[Coverage]:
    if (count := len(check.example.tokens)) < check.steps and not check.example.stopped:
        return [Coverage.of(MODEL, Missed.SHORTER_TRACE, has=count, wanted=check.steps)]
    return [Coverage.of(MODEL, Compared.LONGER_TRACE, step=count)] if count <= trace.steps[-1] else []


def _own_answer(baseline: Baseline, own: Request, request: Request) -> Answer | None:
    """Return the user's own reply, where it is the baseline's answer to this very request."""
    if own.ended_early or own.answer is None or own.answer.tokens is None:
        return None
    limit, settings = request.settings["max_new_tokens"], request.settings
    idle: dict[str, Any] = {"max_new_tokens": limit}
    if not {settings["eos_token_id"], *settings["stop_token_ids"]} & {*own.answer.tokens[:limit]}:
        idle["ignore_eos"] = settings["ignore_eos"]
    if question_key(replace(own, settings=own.settings | idle)) != question_key(request):
        return None
    if len(own.answer.tokens) <= limit:
        return own.answer if own.settings["max_new_tokens"] >= limit else None
    return Answer(own.answer.tokens[:limit], baseline.tokenizer.decode(own.answer.tokens[:limit]))


def _for_prompt(trace: Trace, baseline: Baseline, request: Request) -> Trace:
    if isinstance(known := trace.run.prompt, str) and not isinstance(request.prompt, list):
        shorter, longer = sorted((prompt_text(request.prompt).strip(), known.strip()), key=len)
        if shorter != longer and not (shorter in longer and is_templated(baseline.tokenizer, longer)):
            raise OvdebugError(f"{trace.folder} was recorded for {known!r:.80}. Give that prompt, or none.")
    return trace
