"""One request on its way through the stages, with what has been found so far."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ovdebug import kept
from ovdebug.checks.coverage import Coverage, Missed, NoOracle
from ovdebug.checks.precision import AGREEMENT
from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.result import StageResult
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import Call, Setup
from ovdebug.experiments.identity import day_in_prompt, has_dated_template, key_of
from ovdebug.experiments.keeping import record_once
from ovdebug.experiments.lab import Lab
from ovdebug.kinds.staged import jobs
from ovdebug.kinds.staged.data import Expected, Flow, Outcome
from ovdebug.kinds.staged.judge import StagedJudge
from ovdebug.kinds.staged.kind import StagedKind
from ovdebug.models.exports import Export
from ovdebug.references.reference import Reference
from ovdebug.runners.devices import has_taps
from ovdebug.runners.pipelines.ends import Pass

_FOLLOWING = "Following the input through GenAI's pipeline"


@dataclass(eq=False)
class Examination:
    """`setup` is the user's. It has no adapters, and the `request` nothing else that the reference lacks."""

    judge: StagedJudge
    setup: Setup
    request: Call
    reference: Reference
    expected: Expected = field(init=False)
    # Of an original: the episode of each model whose layers were recorded.
    recorded: dict[str, jobs.Recorded] = field(default_factory=dict)
    recordings: Path = field(init=False)
    # How far a stage may differ beyond rounding: at first what the reference allows, which an experiment can narrow.
    leeway: dict[str, float] = field(init=False)
    verdicts: dict[str, StageResult] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)
    # Copies of the export with other settings. The lab remembers a run by its folder.
    copies: dict[str, Path] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if export := self.reference.export:
            setup, files = reference_setup(self.kind, export, self.plain, self.request)
            self.expected = Expected(self.follow("Running the reference on the CPU at full precision", setup), files)
        else:
            self.run_original({})
        if error := self.expected.flow.outcome.error:
            raise OvdebugError(f"GenAI refuses this input on the CPU too: {error}. Check the input and its settings.")
        self.leeway = dict(self.expected.limits)
        self.notes += self.expected.notes
        for reason, lines in ((NoOracle.QUOTED, self.expected.unchecked), (Missed.QUOTED, self.expected.missed)):
            self.coverage += [Coverage.of("settings", reason, text=line) for line in lines]

    @property
    def lab(self) -> Lab:
        return self.judge.lab

    @property
    def kind(self) -> StagedKind:
        return self.judge.kind

    @property
    def export(self) -> Export:
        return self.judge.export

    @property
    def plain(self) -> Setup:
        """The baseline, in the subject's own release where that takes taps."""
        release = self.setup.release
        return replace(self.kind.baseline(self.setup), release=release if has_taps("CPU", release) else None)

    @property
    def is_self(self) -> bool:
        return self.reference.is_model(self.setup.model)

    def limit(self, stage: str) -> float:
        """Return how far a stage that is right may be from the reference."""
        return AGREEMENT + self.leeway.get(stage, 0)

    def run_original(self, chosen: Mapping[str, int]) -> None:
        """Run the original, and record the layers of these episodes in the place of the largest."""
        request = self.kind.for_the_original(self.request, lambda: self.follow(_FOLLOWING, self.plain))
        arguments = str(self.reference.location), self.setup.kind, self.setup.model, self.plain.properties, request
        name, doing = arguments[0], f"Running the reference: {self.reference.name}"
        today = day_in_prompt(bool(self.kind.decoder) and has_dated_template(name), request)
        key = key_of([name, self.setup.model], arguments, dict(chosen), today)
        label = kept.Label(key, name, f"a call of {self.setup.kind}: {self.kind.prompt(request)[:60]}")
        (self.expected, self.recorded), self.recordings = record_once(
            self.lab, label, doing, jobs.run_original, *arguments, dict(chosen)
        )
        self.lab.stop()  # torch keeps its memory for as long as its process lives.

    def follow(
        self, doing: str, setup: Setup, request: Call | None = None, given: Sequence[Pass] = (), attempt: int = 0
    ) -> Flow:
        return self.lab.compute(doing, jobs.follow, setup, request or self.request, list(given), attempt)

    def outcome(self, doing: str, setup: Setup, request: Call | None = None) -> Outcome:
        """Make the request alone, with no taps."""
        return self.judge.each_alone(doing, setup, [request or self.request])[0]


def reference_setup(kind: StagedKind, export: Export, plain: Setup, request: Call) -> tuple[Setup, dict[str, Any]]:
    """Return the baseline of an export with the properties that its own files call for, and those files' settings."""
    folder = export.folder.absolute()
    files, setup = kind.files_of(folder), replace(plain, model=str(folder), release=None)
    wanted = kind.suspects(export, setup, request, files)
    return setup.changed(**{one.setting: one.theirs for one in wanted if one.where == "property"}), files
