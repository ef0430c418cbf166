"""Stop tokens that cannot do their job: those that a script has set on its pipeline, and a VLM's own."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ovdebug.diagnosis.code.examination import Examination
from ovdebug.diagnosis.code.generation import OtherStopTokens, usable_stops
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.proof import AGAIN, test
from ovdebug.experiments.data import Workload
from ovdebug.kinds.judge import Attempt
from ovdebug.kinds.text.judge import TextJudge
from ovdebug.kinds.text.own_files import OwnFiles
from ovdebug.kinds.text.requests import Request, with_settings
from ovdebug.models.pipelines import SEEING
from ovdebug.runners.pipelines.ends import of_model
from ovdebug.tokens.vocabulary import Vocabulary


@dataclass(frozen=True)
class LostStop:
    token: str
    step: int


def ask_of_a_pipeline(exam: Examination) -> Iterator[Finding]:
    passes, export = of_model(exam.expected.flow.passes, exam.kind.decoder or ""), exam.export
    if exam.kind.pipeline not in SEEING or not passes or any(x.setting == "eos_token_id" for x in exam.findings):
        return
    ours, size = {*export.generation_config().stop_token_ids}, passes[0].outputs["logits"].shape[-1]
    if (wanted := usable_stops(ours, size, export.tokenizer, OwnFiles(export, export.tokenizer))) != ours:
        labels = [{one: Vocabulary.of(export.tokenizer).label(one) for one in sorted(ids)} for ids in (ours, wanted)]
        facts = OtherStopTokens(labels[0], labels[1], None, False)
        yield Finding("generation-config", facts, setting="eos_token_id", origin="export", rank=Rank.RISK)


def ask(judge: TextJudge, workload: Workload, request: Request) -> Finding | None:
    def overrun(one: Request) -> int | None:
        tokens = (one.answer and one.answer.tokens) or []
        return next((step for step, token in enumerate(tokens[:-1]) if token in request.lost_stops), None)

    def run(attempt: Attempt, doing: str, repeat: int) -> Request:
        found = judge.make(doing, attempt.setup, attempt.workload, repeat)
        return next(one for one in found if (one.place, one.row) == (request.place, request.row))

    if (step := overrun(request)) is None or request.answer is None or request.answer.tokens is None:
        return None
    whole = Attempt.of(judge.setup, workload, request.place, request.row)
    stops = request.settings["stop_token_ids"] | request.lost_stops
    told = run(replace(whole, call=with_settings(whole.call, stop_token_ids=stops)), "Trying them in the call", 0)
    change, control = ("giving the stop tokens to the call", told), (AGAIN, run(whole, "Running your calls again", 1))
    return Finding(
        "generation-config",
        LostStop(judge.baseline.vocabulary.label(request.answer.tokens[step]), step),
        proof=test(lambda one: overrun(one) is not None, request, change, control),
        setting="stop_token_ids",
        origin="genai",
        fix={"generation": {"stop_token_ids": sorted(stops)}},
        rank=Rank.GENERATION,
    )
