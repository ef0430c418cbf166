"""What a page shows, whichever result it was made from."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ovdebug.diagnosis.result import Exhibit, StageResult, StepDetail, TokenFit, Trial
from ovdebug.report.html.picture import Picture
from ovdebug.report.html.profile import Profile
from ovdebug.sweep.result import ConditionResult

SIDES = "model", "reference"


@dataclass(frozen=True, slots=True)
class Statement:
    """A finding or a verdict, with what it rests on."""

    title: str
    badges: Sequence[str] = ()
    evidence: Sequence[str] = ()
    advice: str | None = None
    whose: str | None = None
    python: str | None = None
    # What stands before any statement but the first.
    label: str = "Also found"


@dataclass(frozen=True, slots=True)
class CoverageRow:
    steps: str
    calls: str
    status: str
    why: str


@dataclass(frozen=True, slots=True)
class Text:
    """One side's reply. The KL of the page's steps holds for its first `measured` tokens."""

    label: str
    pieces: Sequence[str]
    measured: int
    decoded: str | None
    ended: str | None = None
    fits: Sequence[TokenFit] = ()


@dataclass(frozen=True, slots=True, eq=False)
class LayerRow:
    """One value along the depth. Errors are by step: NaN where not measured, infinite where not finite."""

    name: str
    accumulated: np.ndarray
    own: np.ndarray | None
    limit: float | None
    peak: float | None
    flagged: bool
    # Which values `profile` describes.
    where: str
    profile: Profile | None


@dataclass(frozen=True, slots=True)
class Page:
    """`sides` names the actual side and the expected one. `steps` are those of the layers' errors."""

    subject: str
    fine: bool
    statements: Sequence[Statement]
    sides: tuple[str, str]
    setup: dict[str, dict[str, str]]
    notes: Sequence[str] = ()
    prompt: str | None = None
    texts: Sequence[Text] = ()
    divergence: int | None = None
    choices: dict[int, StepDetail] = field(default_factory=dict)
    trials: Sequence[Trial] = ()
    layers: Sequence[LayerRow] = ()
    steps: Sequence[int] = ()
    # The layer to show first.
    focus: str | None = None
    picture: Picture | None = None
    stages: Sequence[StageResult] = ()
    outcome: str | None = None
    exhibits: Sequence[Exhibit] = ()
    # The model that has the layers, of several.
    layers_of: str | None = None
    conditions: Sequence[ConditionResult] = ()
    coverage: Sequence[CoverageRow] = ()
    terms: dict[str, str] = field(default_factory=dict)
