"""A finding is data. Its sentences are made in `report.findings`."""

from dataclasses import KW_ONLY, dataclass, field, replace
from enum import IntEnum, auto
from typing import Any

from ovdebug.checks.causes import NO_BUGS, PROJECTS, Cause, Origin
from ovdebug.diagnosis.proof import Proof
from ovdebug.display import rendered
from ovdebug.experiments.data import Setup


class Rank(IntEnum):
    """The order of findings: what would make the others moot comes first."""

    BLOCKING = auto()
    INPUT = auto()
    GENERATION = auto()
    DETOKENIZER = auto()
    # A gap between the user's calls and the baseline, which have the same weights and precision.
    CALLS = auto()
    PRECISION = auto()
    STATE = auto()
    LAYER = auto()
    # A symptom that an earlier finding, if there is one, may have caused.
    SYMPTOM = auto()
    SETTING = auto()
    # From here on, a finding does not by itself explain why the texts part.
    RISK = auto()
    UNEXPLAINED = auto()
    COMPRESSION = auto()
    TIE = auto()
    MINOR = auto()


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    type: str


@dataclass(frozen=True, slots=True)
class Quoted:
    """The words of a finding that another machine made."""

    summary: str
    evidence: tuple[str, ...]
    advice: str


@dataclass(frozen=True, slots=True)
class InF32:
    """The fault is within what 16 bits allow, and was measured in f32."""


@dataclass(frozen=True, slots=True)
class Finding:
    """One cause. It is `confirmed` if its `proof` holds.

    `facts` is a frozen dataclass with what was seen, and `also` has those that later checks have added.
    `kernel` runs the ops in `op`, and `fused` names all that the plugin has fused into it. `expert` is the one of a
    mixture that is at fault, `call` the number of a case's call, `line` its place in the script, and `fix` the change
    that was tested. In a pipeline of several stages, `model` is the IR that has the `layer`, and `file` the one that
    has the `setting`. What does not apply is None.
    """

    cause: Cause
    facts: Any = field(repr=False, hash=False)
    _: KW_ONLY
    also: tuple[Any, ...] = field(default=(), repr=False, hash=False)
    proof: Proof | None = None
    layer: str | None = None
    setting: str | None = None
    origin: Origin | None = None
    op: tuple[Op, ...] | None = None
    kernel: str | None = None
    fused: tuple[str, ...] | None = None
    expert: int | None = None
    stage: str | None = None
    model: str | None = None
    file: str | None = None
    call: int | None = None
    line: str | None = None
    fix: dict[str, Any] | None = field(default=None, hash=False)
    rank: Rank = field(default=Rank.BLOCKING, repr=False)
    # Whether it is rounding that costs no more than the user allows.
    is_tolerated: bool = field(default=False, repr=False)
    # What the user's Python builds, which a workaround has to change. None where the reply was made elsewhere.
    setup: Setup | None = field(default=None, repr=False, compare=False)

    @property
    def confirmed(self) -> bool:
        return self.proof is not None and self.proof.holds

    @property
    def expected(self) -> bool:
        """Whether a healthy model does this too."""
        return self.cause == "near-tie" or self.is_tolerated

    @property
    def is_decisive(self) -> bool:
        """Whether it makes a call wrong. What 16-bit arithmetic costs, it costs every call."""
        return self.rank < Rank.SYMPTOM and self.rank != Rank.PRECISION

    @property
    def identity(self) -> tuple[str | None, ...]:
        """What two findings of the same fault have in common."""
        return self.cause, self.layer, self.setting, self.model

    @property
    def tracker(self) -> str | None:
        """Where to report it, if it is some project's bug."""
        is_bug = self.origin in PROJECTS and self.cause not in NO_BUGS and self.rank != Rank.RISK
        return f"https://github.com/{PROJECTS[self.origin]}/issues" if is_bug else None

    @property
    def summary(self) -> str:
        return str(rendered("words", self).summary)

    @property
    def evidence(self) -> tuple[str, ...]:
        return tuple(rendered("words", self).evidence)

    @property
    def grounds(self) -> tuple[str, ...]:
        """The evidence, and why its experiment did not confirm it."""
        return (*self.evidence, doubt) if self.proof and (doubt := self.proof.doubt) else self.evidence

    @property
    def advice(self) -> str:
        return str(rendered("words", self).advice)

    @property
    def python(self) -> str | None:
        """The workaround as lines to paste into the script."""
        return "\n".join(rendered("python", self)) or None

    def adding(self, *facts: Any) -> "Finding":
        return replace(self, also=(*self.also, *facts))

    def __str__(self) -> str:
        return str(rendered("text", self))
