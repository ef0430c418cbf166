"""Does the pipeline give the same answer twice, and the one that its logits say?"""

from collections.abc import Iterator

from ovdebug.diagnosis.case import Case, first_difference
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.gap import AGREEMENT, Gap
from ovdebug.runners.pipelines.calls import is_greedy
from ovdebug.tokens.logits import best_token

# A token this many times the measured noise behind the best one was not a tie.
_CLEAR = 4


def ask(case: Case) -> Iterator[Finding]:
    baseline, answer = case.baseline, case.answer
    if not case.gap.finite:
        return
    again = Gap.between(case.subject.forced(baseline.prompt_ids, baseline.tokens), case.logits)
    if again.distance > AGREEMENT:
        yield Finding(
            "state",
            "the same request gives other logits when it is repeated",
            (f"Between two runs on one pipeline, with the same tokens: {again}.",),
            "State leaks from one request to the next, or a kernel is not deterministic. Report it with `ovdebug env`.",
            confirmed=True,
            rank=Rank.STATE,
        )
    elif answer.tokens and is_greedy(answer.settings):
        yield from _ask_of_tokens(case)


def _ask_of_tokens(case: Case) -> Iterator[Finding]:
    first, second, subject, label = case.answer.tokens, case.second_answer.tokens, case.subject, case.vocabulary.label
    # Reading a prefix from a quantised cache moves logits by a few tenths, even where nothing else does.
    quantised = subject.effective.get("KV_CACHE_PRECISION", "u8")[0] in "ui"
    clear = max(_CLEAR * case.gap.noise, 1.0 if quantised else 0.05)

    def lead(step: int, token: int) -> float:
        return float(case.answer_logits[step].max() - case.answer_logits[step][token])

    step = first_difference(first, second)
    if step is not None and (step >= min(len(first), len(second)) or lead(step, second[step]) > clear):
        paged = subject.backend != "SDPA"
        control = ("With GenAI's default scheduler and no prefix cache, two runs agree.",) if paged else ()
        yield Finding(
            "state",
            "the same request gives another reply the second time",
            (f"The replies part at step {step}, which is no tie.", *(control if subject.tappable else ())),
            "Turn enable_prefix_caching off in the SchedulerConfig, and report it." if paged else "Report it.",
            confirmed=paged and subject.tappable and "scheduler_config" not in subject.properties,
            setting="enable_prefix_caching" if paged else None,
            rank=Rank.STATE,
        )
    elif step is not None:
        case.notes.append(f"A second run of the prompt took another token at step {step}, in a near tie.")
    if (step := next((s for s, token in enumerate(first) if lead(s, token) > clear), None)) is not None:
        other = "tapped" if subject.tappable else "replayed with SDPA"
        best = best_token(case.answer_logits[step])
        yield Finding(
            "state",
            f"the pipeline takes another token than it does when {other}",
            (f"At step {step} it took {label(first[step])}, {lead(step, first[step]):.2g} behind {label(best)}.",),
            'Try ATTENTION_BACKEND="SDPA" and the default scheduler. If either helps, report it with `ovdebug env`.',
            rank=Rank.SYMPTOM,
        )
