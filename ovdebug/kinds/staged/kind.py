"""What a diagnosis needs to know of one kind of pipeline."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ovdebug.checks.coverage import Coverage, NoOracle
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import Call, Native, Setup, Workload
from ovdebug.experiments.describing import Describer
from ovdebug.experiments.lab import Lab
from ovdebug.kinds.judge import BACKEND, CallJudge
from ovdebug.kinds.kind import FlagInputs, PipelineStep
from ovdebug.kinds.staged.data import CallState, Expected, Flow, Outcome, Suspect
from ovdebug.kinds.symptoms import Broken
from ovdebug.models.exports import Export, find_export, read_json
from ovdebug.models.pipelines import SEEING
from ovdebug.releases import genai
from ovdebug.runners.devices import FULL_PRECISION, PIPELINE_PROPERTIES, has_taps
from ovdebug.runners.pipelines import building
from ovdebug.runners.prompts import check_generation
from ovdebug.runners.pytorch.parts import OriginalPart
from ovdebug.text import first_difference

# An original's parts, by the IRs that were made of them.
Parts = dict[str, OriginalPart]
# About the length of a spoken syllable.
_WORD_SECONDS = 0.2


@dataclass(frozen=True)
class SettingsFile:
    """The `keys` that GenAI reads from a file, or from a `section` of it. Without any, it may read them all."""

    name: str
    keys: tuple[str, ...] = ()
    section: str | None = None
    # What the original calls the file.
    their_file: str | None = None

    def read(self, folder: Path) -> dict[str, Any] | None:
        if not (path := folder / self.name).is_file():
            return None if self.section else {}
        return read_json(path).get(self.section) if self.section else read_json(path)


class StagedKind(ABC):
    """A request is a call with all that earlier calls have left for it, so that it can be made alone."""

    pipeline: ClassVar[str]
    # In order. The last one makes the result.
    steps: ClassVar[tuple[PipelineStep, ...]]
    files: ClassVar[tuple[SettingsFile, ...]] = ()
    # What it takes of `FlagInputs`, and how to say so.
    takes: ClassVar[tuple[str, ...]]
    usage: ClassVar[str]
    # GenAI's class for the settings of a call.
    config: ClassVar[str | None] = None
    # The IR that gives tokens, if any does.
    decoder: ClassVar[str | None] = None
    # The vocabulary's last tokens, one of which is taken once their sum outweighs the best other.
    summed_tokens: ClassVar[int] = 0
    # Whether rounding grows from pass to pass without bound, so that results are held to no limit.
    accumulates: ClassVar[bool] = False
    # Whether the script's own result came from random numbers that no replay can draw again.
    is_random: ClassVar[bool] = False
    # The models that give a choice and not its logits. Rounding could change that, so they run on the CPU in f32.
    choosing: ClassVar[tuple[str, ...]] = ()
    # The properties that only shape a batch or place a model.
    batching: ClassVar[tuple[str, ...]] = ()
    # What a case cannot hold, and the stage that is then not the script's.
    set_by: ClassVar[Mapping[str, str]] = {}

    def ask(self, given: FlagInputs, setup: Setup) -> list[Call]:
        flags = {"prompts": "-p", "images": "--image", "audio": "--audio", "documents": "--document"}
        has = {name: given.audio is not None if name == "audio" else len(getattr(given, name)) for name in flags}
        if extra := [flag for name, flag in flags.items() if has[name] and name not in self.takes]:
            raise OvdebugError(f"This model is for {self.pipeline}, which takes no {extra[0]}. {self.usage}")
        if given.batch:
            raise OvdebugError(f"--batch is for text. This model is for {self.pipeline}.")
        if given.settings and self.config is None:
            raise OvdebugError(f"A call of {self.pipeline} takes no {next(iter(given.settings))}. Use --property.")
        if self.decoder is None and (given.steps or not given.chat_template):
            raise OvdebugError(f"{self.pipeline} generates no tokens. Leave -n and --no-chat-template out.")
        if self.pipeline not in SEEING and not all(isinstance(one, str) for one in given.prompts):
            raise OvdebugError(f"{self.pipeline} takes no conversation. {self.usage}")
        given = replace(given, settings=Describer()(check_generation(given.settings, self.config or "")))
        if not (calls := self._ask(given)):
            raise OvdebugError(f"This model is for {self.pipeline}. {self.usage}")
        return calls

    @abstractmethod
    def _ask(self, given: FlagInputs) -> list[Call]: ...

    @abstractmethod
    def named(self, call: Call) -> Call:
        """Return a captured call with a name for each argument. Raise ValueError where it cannot be replayed."""

    def prepared(self, setup: Setup, calls: Sequence[Call]) -> Setup:
        """Return the setup with each of its settings as one property, and with those that `calls` make."""
        return setup

    def open(self, lab: Lab, setup: Setup, name: str, portable: bool) -> CallJudge:
        from ovdebug.kinds.staged.judge import StagedJudge  # Its jobs look their kind up in the registry.

        if not has_taps("CPU"):
            raise OvdebugError(
                f"Following a {setup.kind} needs OpenVINO 2026.2 or later here. Upgrade, and give yours with --release."
            )
        export = replace(find_export(Path(setup.model)), name=name)
        export.require_tokenizer()
        return StagedJudge(lab, self, export)

    def baseline(self, setup: Setup) -> Setup:
        """Return the same pipeline on the CPU at full precision, under the installed release, with no feature."""
        dropped = (*PIPELINE_PROPERTIES, *self.batching)
        kept = {k: v for k, v in setup.properties.items() if k == "adapters" or (k.islower() and k not in dropped)}
        backend = {BACKEND: "SDPA"} if setup.kind in building.TWO_BACKENDS else {}
        return Setup(setup.kind, setup.model, "CPU", kept | FULL_PRECISION | backend)

    def device_of(self, setup: Setup, model: str) -> str:
        """Return the device on which one of the pipeline's models runs."""
        return setup.device

    def is_empty(self, outcome: Outcome) -> bool:
        return not (outcome.text if outcome.values is None else outcome.values.size)

    def paddings(self, setup: Setup) -> list[dict[str, Any]]:
        """Return changes of properties that pad a batch in another way."""
        return []

    def requests(self, calls: Sequence[Call], outcomes: Sequence[Outcome]) -> list[Call]:
        """Return a request for each call that gives a result. `outcomes` has one for each of those."""
        found, config = [], None
        for call in calls:
            if call.method == "set_generation_config":
                config = call.arguments["config"]
            elif call.gives_result:
                found.append(call if "generation_config" in call.arguments else call.changed(generation_config=config))
        return found

    def alone(self, request: Call) -> list[Call]:
        """Return the simplest calls that make a request."""
        return [request]

    def gathered(self, flows: Sequence[Flow]) -> Flow:
        """Join what the calls of `alone` gave."""
        return flows[-1]

    def plainly(self, request: Call, steps: int) -> Call:
        """Return a request without the arguments that the original cannot follow."""
        return request.changed(adapters=None)

    def for_genai(self, properties: dict[str, Any]) -> dict[str, Any]:
        """Return a setup's properties as the pipeline's constructor takes them."""
        return properties

    def construct(self, folder: Path, device: str, properties: dict[str, Any]) -> Any:
        native = getattr(genai, self.pipeline)
        return building.construct(native, self.pipeline, device, folder, self.for_genai(properties))

    def construct_tapped(self, folder: Path, export: Export, properties: dict[str, Any]) -> Any:
        """Build it on the CPU from a `folder` that has the export with taps."""
        return self.construct(folder, "CPU", properties)

    @abstractmethod
    def invoke(self, pipeline: Any, method: str, arguments: dict[str, Any], state: CallState) -> Outcome:
        """Make a call that gives a result."""

    @abstractmethod
    def captured(self, call: Call, result: Any) -> Outcome:
        """Read a result as a case holds it."""

    @abstractmethod
    def original(self, name: str, export: Export, setup: Setup, request: Call) -> tuple[Expected, Parts]:
        """Run the original in f32, and note what each IR should be fed and should give."""

    def has_original(self, export: Export, workload: Workload) -> bool:
        """Whether `original` knows how such a model is run on these calls."""
        return True

    def for_the_original(self, request: Call, own: Callable[[], Flow]) -> Call:
        """Add what the original may have to take over from GenAI's `own` flow."""
        return request

    @abstractmethod
    def stage_of(self, model: str, name: str, number: int) -> str | None:
        """Return the stage that makes an input of a model's pass. None is for an input that says nothing."""

    def suspects(self, export: Export, setup: Setup, request: Call, files: Mapping[str, Any]) -> list[Suspect]:
        """Return the settings that differ from those of the reference's `files`."""
        found = []
        for file in self.files:
            ours, theirs = file.read(export.folder), files.get(file.name) or {}
            known = file.keys or [key for key in theirs if not key.startswith("_") or key == "_class_name"]
            for key in known:
                if ours is not None and theirs.get(key) is not None and ours.get(key) != theirs[key]:
                    their_file = file.their_file or file.name
                    found.append(
                        Suspect(key, ours.get(key), theirs[key], their_file, file=file.name, section=file.section)
                    )
        return found

    def files_of(self, folder: Path) -> dict[str, dict[str, Any]]:
        """Return an export's own settings."""
        return {file.name: settings for file in self.files if (settings := file.read(folder))}

    def distance(self, ours: Outcome, theirs: Outcome) -> float:
        """Return how far two results are apart, on the scale of the limits. Texts are the same or not."""
        if ours.error or theirs.error:
            return 0.0 if ours.error == theirs.error else math.inf
        if ours.values is None or theirs.values is None:
            return 0.0 if _is_same_reply(ours, theirs) else math.inf
        if ours.values.shape != theirs.values.shape or not np.isfinite(ours.values).all():
            return math.inf
        return self._distance(ours.values.astype(np.float64), theirs.values.astype(np.float64))

    def _distance(self, ours: np.ndarray, theirs: np.ndarray) -> float:
        sizes = np.linalg.norm(theirs, axis=-1).clip(np.finfo(np.float32).tiny)
        return float((np.linalg.norm(ours - theirs, axis=-1) / sizes).max())

    def against(self, ours: Outcome, theirs: Outcome) -> str:
        """Say how a result differs from another, as the end of a sentence."""
        if ours.error or theirs.error:
            return f"GenAI raises: {ours.error}" if ours.error else f"a result, against the error {theirs.error}"
        if not (distance := self.distance(ours, theirs)):
            return "the same result"
        if ours.values is None or theirs.values is None:
            if _plain(ours.text) == _plain(theirs.text) and ours.times != theirs.times:
                return f"the same text at the times {ours.times!r:.70}, against {theirs.times!r:.70}"
            if _plain(ours.text) == _plain(theirs.text) and (times := _other_times(ours, theirs)):
                return f"the same text, with {times}"
            start = max((first_difference(ours.text or "", theirs.text or "") or 0) - 20, 0)
            return "{!r} against {!r}".format(*((side.text or "")[start : start + 60] for side in (ours, theirs)))
        if ours.values.shape != theirs.values.shape:
            return f"{list(ours.values.shape) or 'no'} values against {list(theirs.values.shape) or 'none'}"
        return self._against(ours.values, theirs.values, distance) if distance < math.inf else "NaN or Inf"

    def _against(self, ours: np.ndarray, theirs: np.ndarray, distance: float) -> str:
        return f"off by {distance:.2g}"

    def broken(
        self, request: Call, outcome: Outcome, export: Export, unstopped: Callable[[int], str]
    ) -> Iterator[Broken]:
        """Yield what a result does against its settings. `unstopped` gives so many tokens without stop strings."""
        yield from ()

    def unjudged(self, request: Call, outcome: Outcome, export: Export) -> Iterator[Coverage]:
        """Yield what `broken` cannot tell."""
        yield from ()

    def can_follow(self, request: Call) -> bool:
        """Whether the tokens of its reply are those of its decoder's passes, one for one."""
        return self.decoder is not None

    def suppressed(self, export: Export, request: Call, step: int) -> list[int]:
        """Return the tokens that the model's own settings rule out at a step."""
        return []

    def prompt_ids(self, flow: Flow) -> list[int]:
        """Return the ids that a repetition penalty counts as the prompt."""
        return []

    def assumed(self, request: Call) -> tuple[NoOracle, int] | None:
        """Return what has to be taken on trust of a call's pictures or sound, and how many it has."""
        return None

    def scaled(self, export: Export, request: Call) -> list[np.ndarray]:
        """Return a request's pictures in a size that GenAI need not change, if there is one and they lack it."""
        return []

    def prompt(self, request: Call) -> str:
        return str(request.arguments.get("prompt", ""))

    def pictures(self, request: Call, flow: Flow, files: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return what there is to look at, by its title. `files` are the reference's."""
        return {}


def in_force(request: Call) -> dict[str, Any]:
    """Return the settings that a call brings, in a config or as keywords."""
    config = request.arguments.get("generation_config")
    return (config.fields if isinstance(config, Native) else {}) | request.arguments


def has_one_sequence(arguments: Mapping[str, Any], own: Any) -> bool:
    """Whether GenAI lets a streamer listen to a call with these live arguments. `own` is the pipeline's config."""
    config = arguments.get("generation_config") or own
    return all(arguments.get(key, getattr(config, key)) == 1 for key in ("num_beams", "num_return_sequences"))


def by_position(call: Call, *names: str) -> Call:
    """Name the arguments that a case lists in order."""
    listed = call.arguments.get("args", [])
    if not isinstance(listed, list) or len(listed) > len(names):
        raise ValueError("its arguments are not known")
    return call.changed(args=None, **dict(zip(names, listed, strict=False)))


def _plain(text: str | None) -> str:
    """Decoders differ in the space before a text, and in how they show bytes that are not UTF-8."""
    return (text or "").replace("\ufffd", "").strip()


def _is_same_reply(ours: Outcome, theirs: Outcome) -> bool:
    known = [(a, b) for a, b in ((ours.tokens, theirs.tokens), (ours.times, theirs.times)) if None not in (a, b)]
    return _plain(ours.text) == _plain(theirs.text) and all(a == b for a, b in known) and not _other_times(ours, theirs)


def _other_times(ours: Outcome, theirs: Outcome) -> str | None:
    """A segment's end is a token, unless it is left open. A word's time is an estimate, which rounding moves."""
    for a, b in zip(ours.segments or (), theirs.segments or (), strict=False):
        if min(a.end, b.end) >= 0 and abs(a.end - b.end) > 0.01:
            return f"a segment that ends at {a.end:.2f} s, against {b.end:.2f} s"
    shifts = [abs(a.start - b.start) for a, b in zip(ours.words or (), theirs.words or (), strict=False)]
    return (
        f"words that are typically {shift:.2f} s off"
        if shifts and (shift := np.median(shifts)) > _WORD_SECONDS
        else None
    )
