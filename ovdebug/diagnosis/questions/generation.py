"""Do the generation settings choose or stop otherwise than the reference's?"""

from collections.abc import Iterator
from types import SimpleNamespace

from ovdebug.diagnosis.case import Case, first_difference
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.subject import Answer
from ovdebug.runners.prompts import NEUTRAL, non_greedy, settings_text

_WHERE = "in generation_config.json or in the call to generate"


def ask(case: Case) -> Iterator[Finding]:
    if case.answer.error and not non_greedy(SimpleNamespace(**case.answer.settings)):
        return
    yield from _ask_of_choosing(case)
    yield from _ask_of_stopping(case)


def why_ended(case: Case, answer: Answer) -> str:
    """Say why the pipeline's generation ended."""
    if answer.error:
        return f"an error: {answer.error}"
    if answer.tokens and answer.tokens[-1] in answer.settings["stop_token_ids"] and not answer.settings["ignore_eos"]:
        return f"the stop token {case.vocabulary.label(answer.tokens[-1])}"
    if len(answer.tokens) >= case.steps:
        return "the token limit"
    return "a stop string" if answer.settings["stop_strings"] else "an unknown reason"


def _ask_of_choosing(case: Case) -> Iterator[Finding]:
    answer = case.answer
    ours, theirs = (non_greedy(SimpleNamespace(**side)) for side in (answer.settings, case.baseline.generation))
    if not ours:
        return
    neutral = {key: NEUTRAL[key] for key in ours if key in NEUTRAL}
    greedy = case.answer_with(**neutral)
    step = first_difference(answer.tokens, greedy.tokens)
    if step is None and ours == theirs:
        return
    evidence = [f"The model has {settings_text(ours)}; the reference has {settings_text(theirs) or 'none of these'}."]
    if step is None:
        evidence.append("It changed no token of this reply, but will change others.")
    elif step < min(len(answer.tokens), len(greedy.tokens)):
        took, best = (case.vocabulary.label(one.tokens[step]) for one in (answer, greedy))
        evidence.append(f"At step {step} it took {took}, although the highest logit is {best}'s.")
    if step is not None:
        same = greedy.tokens == case.baseline.tokens
        evidence.append(
            "Without it, the reply is the reference's." if same else "Without it, every token is the likeliest."
        )
    # Settings that both sides share are no fault, but explain the text: the reference is always run greedily.
    why = ", to compare texts." if ours == theirs else ", or give both sides the same."
    rank = Rank.RISK if step is None else Rank.SETTING if ours == theirs else Rank.GENERATION
    yield Finding(
        "generation-config",
        f"{' and '.join(neutral)} can pass over the likeliest token",
        tuple(evidence),
        f"Set {settings_text(neutral)} {_WHERE}{why}",
        confirmed=step is not None,
        setting=next((key for key in ours if ours[key] != theirs.get(key)), next(iter(ours))),
        rank=rank,
    )


def _ask_of_stopping(case: Case) -> Iterator[Finding]:
    answer, label, export = case.answer, case.vocabulary.label, case.subject.export
    ours = set() if answer.settings["ignore_eos"] else set(answer.settings["stop_token_ids"])
    theirs = set(case.baseline.generation.get("stop_token_ids", ours))
    # The reference may share the model's settings, so the tokenizer's own end token counts too once it is generated.
    ends = theirs | ({export.tokenizer.get_eos_token_id()} & set(answer.tokens[:-1]))
    overrun = next((step for step, token in enumerate(answer.tokens[:-1]) if token in ends - ours), None)
    early = bool(answer.tokens) and answer.tokens[-1] in ours - ends
    if ends != ours:
        evidence = [f"The model stops at {_labels(case, ours)}; it should stop at {_labels(case, ends)}."]
        if overrun is not None:
            evidence.append(f"At step {overrun} it generated {label(answer.tokens[overrun])} and went on.")
        elif early:
            evidence.append(f"It stopped at step {len(answer.tokens) - 1}, on {label(answer.tokens[-1])}.")
        confirmed = False
        if overrun is not None:
            confirmed = len(case.answer_with(stop_token_ids=ends, ignore_eos=False).tokens) == overrun + 1
        elif early:
            confirmed = len(case.answer_with(ignore_eos=True).tokens) > len(answer.tokens)
        setting = "ignore_eos" if answer.settings["ignore_eos"] else "eos_token_id"
        advice = "Unset ignore_eos" if answer.settings["ignore_eos"] else f"Set eos_token_id to {sorted(ends)}"
        rank = Rank.GENERATION if overrun is not None or early else Rank.RISK
        yield Finding(
            "generation-config",
            "the stop tokens differ",
            tuple(evidence),
            f"{advice} {_WHERE}.",
            confirmed=confirmed,
            setting=setting,
            rank=rank,
        )
    elif (strings := answer.settings["stop_strings"]) and why_ended(case, answer) == "a stop string":
        evidence = [f"The reply ended after {len(answer.tokens)} tokens, at one of the stop strings {strings}."]
        confirmed = len(case.answer_with(stop_strings=set()).tokens) > len(answer.tokens)
        advice = f"Remove stop_strings {_WHERE}."
        yield Finding(
            "generation-config",
            "a stop string cuts the reply",
            tuple(evidence),
            advice,
            confirmed=confirmed,
            setting="stop_strings",
            rank=Rank.GENERATION,
        )
    config, needed = export.generation_config(), len(case.baseline.tokens)
    limits = {"max_new_tokens": config.max_new_tokens, "max_length": config.max_length - len(case.fed_ids)}
    for setting, room in limits.items():
        if room < needed and getattr(config, setting) != case.baseline.generation.get(setting):
            evidence = [f"It leaves room for {max(room, 0)} tokens, and the reference's reply has {needed} or more."]
            advice = f"Pass max_new_tokens to generate, as this run did, or raise {setting} in generation_config.json."
            summary = f"{setting}={getattr(config, setting)} cuts the reply short"
            yield Finding("generation-config", summary, tuple(evidence), advice, setting=setting, rank=Rank.SETTING)
            break


def _labels(case: Case, ids: set[int]) -> str:
    return " ".join(map(case.vocabulary.label, sorted(ids))) or "no token"
