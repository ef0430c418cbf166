"""The steps and calls of a text pipeline."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from ovdebug.checks.coverage import MODEL, SAMPLER
from ovdebug.errors import OvdebugError, OvdebugWarning
from ovdebug.experiments.data import Call, Setup
from ovdebug.experiments.lab import Lab
from ovdebug.kinds.kind import FlagInputs, PipelineStep
from ovdebug.kinds.text.baseline import open_baseline
from ovdebug.kinds.text.judge import TextJudge
from ovdebug.releases.release import FIRST_WITH_CHAT_HISTORY, Release
from ovdebug.runners import npu
from ovdebug.text import listing
from ovdebug.tokens.chat import Chat

PROMPT, STOPPING, DETOKENIZER = "prompt", "stopping", "detokenizer"
# GenAI's prompt lookup refuses to run without these. The values are those of its samples.
LOOKUP = {"num_assistant_tokens": 5, "max_ngram_size": 3}


class TextKind:
    steps: ClassVar[tuple[PipelineStep, ...]] = tuple(
        map(PipelineStep, (PROMPT, MODEL, SAMPLER, STOPPING, DETOKENIZER))
    )

    def ask(self, given: FlagInputs, setup: Setup) -> list[Call]:
        """Ask each prompt, or batch, twice. The second call meets whatever the first has left behind."""
        prompts = [*given.prompts]
        if given.images or given.documents or given.audio is not None:
            raise OvdebugError("This is a model for text alone. Leave --image, --audio and --document out.")
        if not prompts:
            raise OvdebugError("There is no prompt. Give one with -p, a file of them with --prompts, or --input.")
        if given.batch and (len(prompts) < 2 or not all(isinstance(one, str) for one in prompts)):
            raise OvdebugError("A batch needs two prompts or more, and LLMPipeline takes none of conversations.")
        settings = (LOOKUP if setup.properties.get("prompt_lookup") else {}) | {
            "apply_chat_template": given.chat_template
        }
        steps = given.steps or max(given.default_steps, given.settings.get("min_new_tokens", 0))
        settings |= given.settings | {"max_new_tokens": steps}
        calls = []
        for one in [prompts] if given.batch else prompts:
            if setup.release and setup.release.number < FIRST_WITH_CHAT_HISTORY and isinstance(one, Chat):
                calls += _by_start_chat(one, settings, setup.release)
                continue
            calls += [Call("generate", {"inputs": one, **settings})] * 2
            if isinstance(one, Chat):
                # With SDPA, a conversation leaves the pipeline in a chat.
                calls.append(Call("finish_chat"))
        return calls

    def named(self, call: Call) -> Call:
        return call

    def prepared(self, setup: Setup, calls: Sequence[Call]) -> Setup:
        if unread := npu.unread_by_text(setup.properties):
            note = f"{setup.kind} ignores {listing(unread)} inside DEVICE_PROPERTIES. Give that as a keyword."
            warnings.warn(note, OvdebugWarning, stacklevel=2)
        return replace(setup, properties=npu.as_text_reads(setup.properties))

    def open(self, lab: Lab, setup: Setup, name: str, portable: bool) -> TextJudge:
        return TextJudge(open_baseline(lab, setup, name, portable), setup)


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
