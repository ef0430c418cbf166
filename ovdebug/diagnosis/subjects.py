"""What is diagnosed, as a setup and a workload: from a case, or from a model and prompts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ovdebug.cases.folder import Case, Entry
from ovdebug.cases.screening import screen
from ovdebug.diagnosis.stages.subjects import StagedSubject, named
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import Call, Native, Setup, Workload
from ovdebug.experiments.describing import Describer, adapter_file
from ovdebug.kinds.staged.registry import KINDS
from ovdebug.models.exports import find_export
from ovdebug.models.references import location
from ovdebug.releases.release import FIRST_WITH_CHAT_HISTORY, Release, loaded, name_of
from ovdebug.runners.devices import check_device
from ovdebug.runners.prompts import check_prompt
from ovdebug.runners.request import check_emulation
from ovdebug.text import counted, listing
from ovdebug.tokens.chat import Chat

# GenAI's prompt lookup refuses to run without these. The values are those of its samples.
_LOOKUP = {"num_assistant_tokens": 5, "max_ngram_size": 3}


@dataclass(frozen=True)
class TextSubject:
    """One pipeline with its calls. Of a case, those that give a reply have `numbers` and `captured` entries."""

    setup: Setup
    workload: Workload
    numbers: tuple[int, ...] | None = None
    captured: tuple[Entry, ...] = ()
    built: Entry | None = None
    # Whether the replay is the script's run with nothing changed, and the precisions that that run had.
    is_exact: bool = False
    captured_types: tuple[str, ...] = ()
    # The one call to judge.
    only: int | None = None
    # What the script used and the replay lacks.
    omitted: tuple[str, ...] = ()

    @property
    def is_case(self) -> bool:
        return self.numbers is not None

    def number(self, call: int) -> int:
        return self.numbers[call] if self.numbers else call

    def entry(self, call: int) -> Entry | None:
        return self.captured[call] if self.captured else None


def case_subjects(
    case: Case,
    model: Path | None,
    device: str | None,
    properties: Mapping[str, Any],
    emulate: str | None,
    only: int | None,
    release: Release | None,
) -> tuple[list[TextSubject | StagedSubject], list[str]]:
    """Return a subject for each pipeline that can be replayed, and a sentence on whatever cannot."""
    try:
        found, refused = screen(case, model)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise OvdebugError(
            f"{case.folder} is damaged: an entry does not hold what it should ({error!r}). Capture the script again."
        ) from error
    unchecked = [f"The case is incomplete: {case.failure}"] if case.failure else []
    unchecked += [
        f"Pipeline {one.pipeline}, a {one.kind} with {counted(len(one.calls), 'call')}, was not replayed: {one.why}."
        for one in refused
    ]
    unchecked += [f"Not replayed: call {number} ({why})." for one in found for number, why in one.lost]
    types = tuple(str(facts.get("INFERENCE_PRECISION_HINT")) for facts in case.devices)
    if release and release.number == case.release and any(not (one.finished or one.error) for one in case.entries):
        release = replace(release, converts=False)  # The script died under this release, and its tokenizer may be why.
    if release is None and case.release not in (None, loaded()):
        theirs = name_of(case.release or loaded())
        unchecked.append(
            f"The script ran under {theirs}, and its replay under {name_of(loaded())}. Try --release {theirs}."
        )
    subjects: list[TextSubject | StagedSubject] = []
    found = [named(one) if one.setup.kind in KINDS else one for one in found]
    for one in found:
        if (only is not None and only not in one.numbers) or (not one.numbers and one.built and one.built.finished):
            continue
        setup = replace(one.setup, device=device or one.setup.device).changed(**properties)
        setup, calls = replace(setup, device=check_device(setup.device, setup.properties)), one.workload.calls
        setup = replace(setup, emulate=check_emulation(emulate, setup.device, release), release=release)
        is_staged = setup.kind in KINDS
        if (
            only is not None
            and not is_staged
            and calls[place := one.workload.asking[one.numbers.index(only)]].method == "generate"
        ):
            calls = calls[: place + 1]
        unchecked += [f"Not replayed: {listing(list(dict.fromkeys(one.omitted)), 20)}."] if one.omitted else []
        is_exact = not (device or properties or emulate or (release and release.number != case.release))
        if is_staged:
            staged = StagedSubject(
                KINDS[setup.kind].prepared(setup, ()),
                calls,
                numbers=tuple(one.numbers),
                captured=tuple(one.captured),
                built=one.built,
                is_exact=is_exact and not one.omitted,
                only=only,
                omitted=tuple(one.omitted),
            )
            subjects.append(staged)
            continue
        subjects.append(
            TextSubject(
                setup,
                Workload(calls),
                numbers=tuple(one.numbers),
                captured=tuple(one.captured),
                built=one.built,
                is_exact=is_exact,
                captured_types=() if "INFERENCE_PRECISION_HINT" in setup.properties else types,
                only=only,
                omitted=tuple(dict.fromkeys(one.omitted)),
            )
        )
    if not subjects:
        numbers = [number for one in found for number in one.numbers]
        if only is not None and numbers:
            raise OvdebugError(f"{case.folder} has no call {only} that can be replayed. It has {listing(numbers, 10)}.")
        omitted = [f"Not replayed: {listing(one.omitted)}." for one in found if one.omitted]
        why = (
            " ".join([*unchecked, *omitted])
            or "The script generated nothing while it was captured. Check that it does, in its own process."
        )
        raise OvdebugError(f"{case.folder} has no call to diagnose. {why}")
    return subjects, unchecked


def describe_properties(describe: Describer, properties: Mapping[str, Any], device: str) -> dict[str, Any]:
    """An adapter or a draft model may be given by its path, which a worker can load again."""
    plain = describe(dict(properties))
    for key in ("adapters", "draft_model"):
        if isinstance(path := plain.get(key), str) and key == "adapters":
            plain[key] = adapter_file(path)
        elif isinstance(path, str):
            plain[key] = Native(
                key, {"model": str(Path(location(find_export(path))).parent), "device": device, "properties": {}}
            )
    return plain | ({"CACHE_DIR": str(Path(plain["CACHE_DIR"]).absolute())} if plain.get("CACHE_DIR") else {})


def as_prompts(prompt: Any, system: str | None, messages: Any) -> list[str | Chat]:
    """Return the prompts that the arguments stand for. A text is the user's next turn after `messages`."""
    if isinstance(prompt, str | Chat) or hasattr(prompt, "get_messages"):
        given = [prompt]
    else:
        given = list(prompt if isinstance(prompt, Iterable) else [] if prompt is None else [prompt])
        given = [given] if given and all(isinstance(one, Mapping) for one in given) else given
    prompts = [one if isinstance(one, str | Chat) else Chat.of(one) for one in given]
    for one in prompts:
        check_prompt(one if isinstance(one, str) else f"{one.messages}")
    if system is None and messages is None:
        return prompts
    start = Chat([]) if messages is None else Chat.of(messages)
    if system is not None and any(message["role"] == "system" for message in start.messages):
        raise OvdebugError("The messages have a system message already. Leave it or --system out.")
    start = replace(
        start, messages=[*([] if system is None else [{"role": "system", "content": system}]), *start.messages]
    )
    turns = [one.messages if isinstance(one, Chat) else [{"role": "user", "content": one}] for one in prompts]
    return [
        replace(start, messages=[*start.messages, *turn]) for turn in turns or ([[]] if messages is not None else [])
    ]


def prompt_workload(setup: Setup, inputs: Sequence[Any], settings: Mapping[str, Any]) -> Workload:
    """Ask each prompt, or batch, twice. The second call meets whatever the first has left behind."""
    settings = (_LOOKUP if setup.properties.get("prompt_lookup") else {}) | dict(settings)
    calls = []
    for one in inputs:
        if setup.release and setup.release.number < FIRST_WITH_CHAT_HISTORY and isinstance(one, Chat):
            calls += _by_start_chat(one, settings, setup.release)
            continue
        calls += [Call("generate", {"inputs": one, **settings})] * 2
        if isinstance(one, Chat):
            # With SDPA, a conversation leaves the pipeline in a chat.
            calls.append(Call("finish_chat"))
    return Workload(tuple(calls))


def _by_start_chat(chat: Chat, settings: Mapping[str, Any], release: Release) -> list[Call]:
    """Return the only way to give a system message to a release without ChatHistory."""
    *system, turn = chat.messages
    if chat.tools or [one["role"] for one in chat.messages] not in (["user"], ["system", "user"]):
        raise OvdebugError(
            f"GenAI {release.name} has no ChatHistory, so it takes no tools and no earlier turns. "
            "Capture a script that uses start_chat."
        )
    start = Call("start_chat", {"system_message": system[0].get("content", "")} if system else {})
    return [start, Call("generate", {"inputs": turn.get("content", ""), **settings}), Call("finish_chat")]
