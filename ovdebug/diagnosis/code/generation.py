"""Do the generation settings choose or stop otherwise than the reference's?"""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from ovdebug.diagnosis.findings import Finding, Origin, Rank
from ovdebug.diagnosis.model.check import TextCheck
from ovdebug.diagnosis.proof import Proof
from ovdebug.runners.prompts import NEUTRAL, non_greedy, settings_text
from ovdebug.text import first_difference
from ovdebug.tokens.logits import best_token

_WHERE = "in generation_config.json or in the call to generate"


def ask(check: TextCheck) -> Iterator[Finding]:
    if check.answer.error and not check.request.choosing:
        return
    yield from _ask_of_choosing(check)
    yield from _ask_of_stopping(check)
    yield from _ask_of_length(check)


def _ask_of_choosing(check: TextCheck) -> Iterator[Finding]:
    tokens, ours = check.tokens, check.request.choosing
    theirs = non_greedy(SimpleNamespace(**check.example.generation))
    if not ours:
        return
    neutral = {key: NEUTRAL[key] for key in ours if key in NEUTRAL}
    greedy = check.tokens_with(**neutral)
    step = first_difference(tokens, greedy)
    evidence = [f"The model has {settings_text(ours)}; the reference has {settings_text(theirs) or 'none of these'}."]
    if step is None:
        evidence.append("It changed no token of this reply, but will change others.")
    elif step < min(len(tokens), len(greedy)):
        took, best = (check.baseline.vocabulary.label(one[step]) for one in (tokens, greedy))
        evidence.append(f"At step {step} it took {took}, although the highest logit is {best}'s.")
    if step is not None:
        same = greedy == check.example.tokens
        evidence.append(
            "Without it, the reply is the reference's." if same else "Without it, every token is the likeliest."
        )
    rank = Rank.RISK if step is None else Rank.GENERATION
    setting = next((key for key in ours if ours[key] != theirs.get(key)), next(iter(ours)))
    yield Finding(
        "generation-config",
        f"{' and '.join(neutral)} can pass over the likeliest token",
        tuple(evidence),
        f"Set {settings_text(neutral)} {_WHERE}, or give both sides the same.",
        proof=None if step is None else _proof(check, neutral, lambda reply: _passes_over(check, reply, greedy)),
        setting=setting,
        origin=_origin(check, setting),
        fix=None if step is None else {"generation": neutral},
        rank=rank,
    )


def _ask_of_stopping(check: TextCheck) -> Iterator[Finding]:
    tokens, settings, label = check.tokens, check.request.settings, check.baseline.vocabulary.label
    ours = set() if settings["ignore_eos"] else set(settings["stop_token_ids"])
    theirs = set(check.example.generation.get("stop_token_ids", ours))
    # The reference may share the model's settings, so the tokenizer's own end token counts too once it is generated.
    ends = theirs | ({check.baseline.tokenizer.get_eos_token_id()} & set(tokens[:-1]))
    overrun = next((step for step, token in enumerate(tokens[:-1]) if token in ends - ours), None)
    early = bool(tokens) and tokens[-1] in ours - ends
    if ends != ours:
        evidence = [f"The model stops at {_labels(check, ours)}; it should stop at {_labels(check, ends)}."]
        if overrun is not None:
            evidence.append(f"At step {overrun} it generated {label(tokens[overrun])} and went on.")
        elif early:
            evidence.append(f"It stopped at step {len(tokens) - 1}, on {label(tokens[-1])}.")
        proof = None
        if overrun is not None:
            stops = {"stop_token_ids": ends | {settings["eos_token_id"]} - {-1}, "ignore_eos": False}
            proof = _proof(check, stops, lambda reply: len(reply) != overrun + 1)
        elif early:
            proof = _proof(check, {"ignore_eos": True, **_longer(check)}, lambda reply: len(reply) <= len(tokens))
        setting = "ignore_eos" if settings["ignore_eos"] else "eos_token_id"
        advice = "Unset ignore_eos" if settings["ignore_eos"] else f"Set eos_token_id to {sorted(ends)}"
        rank = Rank.GENERATION if overrun is not None or early else Rank.RISK
        yield Finding(
            "generation-config",
            "the stop tokens differ",
            tuple(evidence),
            f"{advice} {_WHERE}.",
            proof=proof,
            setting=setting,
            origin=_origin(check, setting, "stop_token_ids"),
            rank=rank,
        )
    elif (strings := sorted(settings["stop_strings"])) and check.request.is_cut_short(tokens):
        evidence = [f"The reply ended after {len(tokens)} tokens, at one of the stop strings {strings}."]
        proof = _proof(check, {"stop_strings": set()}, lambda reply: len(reply) <= len(tokens))
        advice = f"Remove stop_strings {_WHERE}."
        yield Finding(
            "generation-config",
            "a stop string cuts the reply",
            tuple(evidence),
            advice,
            proof=proof,
            setting="stop_strings",
            origin=_origin(check, "stop_strings"),
            fix={"generation": {"stop_strings": []}} if proof.holds else None,
            rank=Rank.GENERATION,
        )


def _ask_of_length(check: TextCheck) -> Iterator[Finding]:
    own, needed = check.baseline.own, len(check.example.tokens)
    limits = {"max_new_tokens": own["max_new_tokens"], "max_length": own["max_length"] - len(check.fed_ids)}
    for setting, room in limits.items():
        if room < needed and not check.given & {*limits} and own[setting] != check.example.generation.get(setting):
            evidence = [f"It leaves room for {max(room, 0)} tokens, and the reference's reply has {needed} or more."]
            advice = f"Pass max_new_tokens to generate, as this run did, or raise {setting} in generation_config.json."
            summary = f"{setting}={own[setting]} cuts the reply short"
            yield Finding(
                "generation-config",
                summary,
                tuple(evidence),
                advice,
                setting=setting,
                origin="export",
                rank=Rank.SETTING,
            )
            break


def _proof(check: TextCheck, change: dict[str, Any], shows: Callable[[list[int]], bool]) -> Proof:
    replies = check.tokens, check.tokens_with(**change), check.tokens_with(**_longer(check))
    before, after, control = map(shows, replies)
    return Proof.of_signs(f"setting {settings_text(change)}", "allowing one more token", before, after, control)


def _longer(check: TextCheck) -> dict[str, Any]:
    return {"max_new_tokens": check.steps + 1}


def _passes_over(check: TextCheck, reply: list[int], greedy: list[int]) -> bool:
    """The logits are known as far as a reply has the reference's tokens. Past that, the greedy one stands in."""
    shared = first_difference(reply, check.example.tokens)
    known = check.outputs if shared is None else check.outputs[: shared + 1]
    likeliest = [*map(best_token, known), *greedy[len(known) :]]
    return any(ours != best for ours, best in zip(reply, likeliest, strict=False))


def _origin(check: TextCheck, *settings: str) -> Origin:
    return "application" if check.given & {*settings} else "export"


def _labels(check: TextCheck, ids: set[int]) -> str:
    return " ".join(map(check.baseline.vocabulary.label, sorted(ids))) or "no token"
