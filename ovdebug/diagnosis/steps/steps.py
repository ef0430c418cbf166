"""What the diagnosis asks of each kind's comparison with the reference. None of them decides what a pass is."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from ovdebug.diagnosis.calls.check import CallCheck
from ovdebug.diagnosis.calls.problem import Problem
from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.model.examining import Reproduce
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.experiments.documents import digest
from ovdebug.experiments.lab import Lab
from ovdebug.kinds.judge import CallJudge
from ovdebug.references.reference import Reference
from ovdebug.subjects.subject import Subject

Judge = TypeVar("Judge", bound=CallJudge)
# The indices of the requests that come to the same, the earliest first.
Question = Sequence[int]


@dataclass(frozen=True, eq=False)
class Sample:
    """One IR of a subject with an input, for another machine to look at: a text `request`, or else `inputs`."""

    subject: Subject
    model: str
    request: Any = None
    inputs: dict[str, np.ndarray] | None = None


@dataclass(frozen=True, eq=False)
class Examined:
    """The result's coverage holds for each request of the question."""

    question: Question
    result: Diagnosis
    sample: Sample | None = None
    # Whether the result accounts for what the calls showed, so that no feature is to blame for that.
    explains: bool = False


@dataclass(eq=False)
class Steps(ABC, Generic[Judge]):
    """`limit` is the user's own, on the tokens of a reply. `blank` is a diagnosis that says only what ran."""

    lab: Lab
    subject: Subject
    judge: Judge
    reference: Reference
    limit: int | None
    blank: Diagnosis
    reproduce: Reproduce | None
    # Whether to go on after a confirmed cause, and to look at the layers where the outputs are right.
    thorough: bool
    # What was found and confirmed before any model ran. Then none does.
    answer: Diagnosis | None = None
    calls: CallCheck = field(init=False)

    def start(self) -> list[Diagnosis]:
        """Refuse what this machine has no room for, and return what is known before any call is made."""
        return []

    def key(self, index: int) -> str:
        """Requests with one key are one question."""
        return digest(index)

    def prepare(self, questions: Sequence[Question]) -> Sequence[Question]:
        """Return the questions whose calls can be judged."""
        return questions

    @abstractmethod
    def examine(self, questions: Sequence[Question], problems: Mapping[int, Problem]) -> Iterator[Examined]:
        """Answer each question in turn. `problems` are by the first index of their question."""

    def shown_with(self, result: Diagnosis, finding: Finding, problem: Problem) -> tuple[Diagnosis, Finding]:
        """Add what this kind knows to the finding on a call, and show that call where its finding comes first."""
        return result, finding
