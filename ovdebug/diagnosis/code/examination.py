"""One request on its way through the stages, with what has been found so far."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ovdebug.checks.precision import AGREEMENT
from ovdebug.diagnosis.findings import Finding, StageResult
from ovdebug.diagnosis.stages.subjects import baseline
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import Call, Setup
from ovdebug.experiments.lab import Lab
from ovdebug.kinds.staged import jobs
from ovdebug.kinds.staged.data import Expected, Flow, Outcome
from ovdebug.kinds.staged.kind import Kind
from ovdebug.models.exports import Export
from ovdebug.models.references import Source, location
from ovdebug.runners.pipelines.ends import Pass

_FOLLOWING = "Following the input through GenAI's pipeline"


@dataclass(eq=False)
class Examination:
    """`setup` is the user's. It has no adapters, and the `request` nothing else that the reference lacks."""

    lab: Lab
    kind: Kind
    export: Export
    setup: Setup
    request: Call
    reference: Export | Source
    expected: Expected = field(init=False)
    # Of a source: the episode of each model whose layers were recorded.
    recorded: dict[str, jobs.Recorded] = field(default_factory=dict)
    # How far a stage may differ beyond rounding: at first what the reference allows, which an experiment can narrow.
    leeway: dict[str, float] = field(init=False)
    verdicts: dict[str, StageResult] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    # Copies of the export with other settings. The lab remembers a run by its folder.
    twins: dict[str, Path] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.reference, Source):
            self.run_source({})
        else:
            folder = self.reference.folder.absolute()
            files, plain = self.kind.files_of(folder), replace(self.plain, model=str(folder))
            wanted = self.kind.suspects(self.reference, plain, self.request, files)
            plain = plain.changed(**{one.setting: one.theirs for one in wanted if one.where == "property"})
            self.expected = Expected(self.follow("Running the reference on the CPU at full precision", plain), files)
        if error := self.expected.flow.outcome.error:
            raise OvdebugError(f"GenAI refuses this input on the CPU too: {error}. Check the input and its settings.")
        self.leeway = dict(self.expected.limits)
        self.notes += self.expected.notes
        self.unchecked += self.expected.unchecked

    @property
    def plain(self) -> Setup:
        return baseline(self.setup)

    @property
    def is_self(self) -> bool:
        return isinstance(self.reference, Export) and self.reference.folder.samefile(self.export.folder)

    def limit(self, stage: str) -> float:
        """Return how far a stage that is right may be from the reference."""
        return AGREEMENT + self.leeway.get(stage, 0)

    def run_source(self, chosen: Mapping[str, int]) -> None:
        """Run the source, and record the layers of these episodes in the place of the largest."""
        assert isinstance(self.reference, Source)
        request = self.kind.for_the_source(self.request, lambda: self.follow(_FOLLOWING, self.plain))
        arguments = location(self.reference), self.setup.kind, self.setup.model, self.plain.properties, request
        folder = Path(self.lab.folder_for((*arguments, dict(chosen))))
        doing = f"Running the reference: {self.reference.name}"
        self.expected, self.recorded = self.lab.compute(doing, jobs.run_source, *arguments, dict(chosen), str(folder))
        self.lab.stop()  # torch keeps its memory for as long as its process lives.

    def follow(
        self, doing: str, setup: Setup, request: Call | None = None, given: Sequence[Pass] = (), attempt: int = 0
    ) -> Flow:
        return self.lab.compute(doing, jobs.follow, setup, request or self.request, list(given), attempt)

    def outcome(self, doing: str, setup: Setup, request: Call | None = None) -> Outcome:
        """Make the request alone, with no taps."""
        return alone(self.lab, self.kind, doing, setup, [request or self.request])[0]


def alone(lab: Lab, kind: Kind, doing: str, setup: Setup, requests: Sequence[Call]) -> list[Outcome]:
    """Return the result of each request, made in its baseline way in one pipeline."""
    groups = [kind.alone(request) for request in requests]
    outcomes = iter(lab.compute(doing, jobs.make_calls, setup, [call for group in groups for call in group], 0)[0])
    return [kind.gathered([Flow([], next(outcomes)) for _ in group]).outcome for group in groups]
