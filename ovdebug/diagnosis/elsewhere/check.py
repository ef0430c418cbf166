"""What the checks of a loop and of a pasted reply have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from ovdebug.checks.coverage import SAMPLER, Coverage, Reason
from ovdebug.diagnosis.calls.check import CallCheck
from ovdebug.diagnosis.calls.problem import Problem
from ovdebug.diagnosis.findings import Finding
from ovdebug.kinds.judge import Attempt
from ovdebug.kinds.symptoms import Sign, Symptom
from ovdebug.kinds.text.baseline import Baseline
from ovdebug.kinds.text.judge import TextJudge
from ovdebug.kinds.text.requests import Request, requests
from ovdebug.subjects.replies import Looped, Pasted

Reply = TypeVar("Reply", Looped, Pasted)


@dataclass(frozen=True)
class Verdict:
    """The request with the reply as its answer; and what is wrong with that, from which of its tokens."""

    request: Request
    finding: Finding | None = None
    step: int | None = None


@dataclass(eq=False)
class ElsewhereCheck(CallCheck, ABC, Generic[Reply]):
    """The replies are judged at once, and those after the first that is wrong are left."""

    judge: TextJudge
    _verdicts: list[Verdict] = field(default_factory=list)

    def run(self) -> None:
        subject = self.subject
        assert subject.observed is not None
        blanks = requests(subject.setup, subject.workload, self._baseline.own, [])
        for blank, reply in zip(blanks, subject.observed.replies, strict=True):
            self._verdicts.append(self._judge(replace(blank, prompt=reply.prompt, ended_early=True), reply))  # type: ignore[arg-type]
            if self._verdicts[-1].finding:
                break
        self.asked = self.judged = [one.request for one in self._verdicts]
        self.ask_of_the_script()

    def check(self, index: int) -> Problem | None:
        if (verdict := self._verdicts[index]).finding is None:
            return None
        attempt = Attempt.of(self.subject.setup, self.subject.workload, verdict.request.place, 0)
        return Problem(self.judge, attempt, verdict.request, Symptom(Sign.WRONG, "", verdict.step))

    def explain(self, problem: Problem) -> Finding:
        finding = self._verdicts[problem.request.call].finding
        assert finding is not None
        placed = self.placed(finding, problem.request)
        return replace(placed, line=finding.line or placed.line)

    def _chosen(self, request: Request, reason: Reason, **values: object) -> None:
        self.coverage.append(Coverage.of(SAMPLER, reason, **values).at(self.subject.numbers[request.call]))

    @property
    def _baseline(self) -> Baseline:
        return self.judge.baseline

    @abstractmethod
    def _judge(self, request: Request, reply: Reply) -> Verdict: ...
