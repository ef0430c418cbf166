"""A request that went wrong."""

from dataclasses import dataclass

from ovdebug.diagnosis.search import SearchTask
from ovdebug.kinds.judge import Answered, Attempt, CallJudge
from ovdebug.kinds.symptoms import Sign, Symptom


@dataclass(frozen=True, eq=False)
class Problem:
    """A request with a symptom, in the attempt that shows it."""

    judge: CallJudge
    attempt: Attempt
    request: Answered
    symptom: Symptom
    is_in_f32: bool = False
    # Whether it is not the user's own request, but the same with sampling off.
    is_unsampled: bool = False

    def search_task(self) -> SearchTask:
        request = self.request
        features = [*self.judge.features(self.attempt, request, self.symptom.sign == Sign.CRASH)]
        row = request.row if request.rows > 1 else None
        return SearchTask(self.attempt, self.symptom, features, self._symptom_in, request.in_chat, row)

    def _symptom_in(self, attempt: Attempt, doing: str, repeat: int) -> Symptom | None:
        judge = self.judge.on_its_device(attempt.setup)
        found = judge.make(doing, attempt.setup, attempt.workload, repeat)
        return judge.symptom(next(x for x in found if (x.place, x.row) == (len(attempt.before), attempt.row)))
