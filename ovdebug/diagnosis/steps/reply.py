"""Every token of a reply against the reference, which reads prompt and reply in one pass.

That costs one prefill. Layers are looked at only from where the logits go wrong.

The reference reads the prompt and your whole reply in one pass, and each token's logits are held against its own. Where
they first go wrong, the layers are compared from 4 tokens before to 8 tokens on.

When each kind of model's logits pass:
- Any: Every token is within the limit of f32.
- Beyond that, on a CPU or a GPU: Every token is within that limit once it runs in f32, with nothing quantised. Your own
  run must also have a mean KL below 0.02, and no token at four times its limit; a hybrid or a mixture of experts needs
  only the KL.
- Beyond that, on an NPU: At most one token in 64 is over the limit of its types, and none four times. A GPU's run in
  f32 gets that leeway too.
- With compressed weights: They pass against the original model with the same weights. Where it cannot have those:
  against the same IR on the CPU in f32, whose layers are then compared at the reply's last two tokens too.

Where a long sequence is wrong and a shorter call is right, or the sequence is longer than a window, a rotary switch or
a chunk of the model's config, `diagnose` searches the length at which the logits go wrong, and names the setting that
it matches.

A trace cannot read another reply. Where yours leaves the trace's tokens, the same IR on the CPU in f32 takes its place.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ovdebug.checks.causes import Origin
from ovdebug.checks.coverage import MODEL, Compared, Coverage, Missed
from ovdebug.checks.logits import tie_limit
from ovdebug.checks.precision import PRECISION
from ovdebug.diagnosis.code import detokenizer
from ovdebug.diagnosis.findings import Finding, InF32, Rank
from ovdebug.diagnosis.model import details, faulty_modules, llm_mode
from ovdebug.diagnosis.model.check import ModelCheck
from ovdebug.diagnosis.model.examining import Reproduce, examine_model
from ovdebug.diagnosis.model.text_check import TextCheck
from ovdebug.diagnosis.proof import AGAIN, test
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.errors import OvdebugError
from ovdebug.experiments.channel import WorkerDied
from ovdebug.experiments.data import Setup
from ovdebug.graph.routers import find_routers
from ovdebug.graph.states import is_hybrid
from ovdebug.kinds.gap import TOLERABLE_LOSS, Gap
from ovdebug.kinds.limits import exact_properties
from ovdebug.kinds.symptoms import OtherToken, Sign, Symptom
from ovdebug.kinds.text.baseline import FOLLOWING, Baseline, follow_ids, logits_of
from ovdebug.kinds.text.example import TextExample
from ovdebug.kinds.text.requests import Answer, Request
from ovdebug.references.models import ExportReference
from ovdebug.references.reference import Reference
from ovdebug.runners.devices import is_cpu, is_npu
from ovdebug.text import first_difference
from ovdebug.tokens.logits import best_token
from ovdebug.traces.trace import Trace

# Layers are looked at for so many tokens before the first wrong one, and from it on.
_BEFORE, _AFTER = 4, 8
# Rounding tips a rare token over its limit, but not far. checks/precision.py has the measurement.
_RARE, FAR = 1 / 64, 4


@dataclass(frozen=True)
class LateError:
    """Of a reply's `count` tokens, the logits go wrong at `step`. `in_f32` is set if they are right in f32."""

    step: int
    count: int
    gap: Gap
    in_f32: Gap | None = None


@dataclass(eq=False)
class WholeReply:
    """`example` is the reference's own start of the reply, whose layers are compared anyway."""

    baseline: Baseline
    reference: Reference
    request: Request
    example: TextExample
    limit: int | None

    @cached_property
    def ids(self) -> list[int]:
        return self.baseline.ids(self.request)

    @cached_property
    def tokens(self) -> list[int]:
        """What is past the model's positions is a finding of its own."""
        room = self.baseline.export.context_length
        return self._answer_tokens[: self.limit][: room and max(room - len(self.ids) + 1, 1)]

    def prepare(self) -> None:
        """Let the reference read the reply while it is loaded."""
        if not self.is_covered and not self.reference.trace:
            self.read_by(self.reference)

    def examine(self, check: TextCheck, result: Diagnosis, reproduce: Reproduce | None) -> Diagnosis:
        """Add to the result of the reply's start, unless that has a fault already."""
        coverage, count, known = [*result.coverage], len(self.tokens), len(self.example.tokens)
        if any(one.is_decisive or one.cause == "unknown" for one in result.findings):
            return result
        if self.limit and self.limit < len(self._answer_tokens):
            coverage.append(Coverage.of(MODEL, Compared.USER_LIMIT, limit=self.limit))
        if self.reference.trace and count > known and not self.example.stopped:
            coverage.append(Coverage.of(MODEL, Missed.SHORTER_TRACE, has=known, wanted=count))
        elif self.reference.trace and not self.is_covered:
            step = first_difference(self.tokens, self.example.tokens) or 0
            coverage.append(Coverage.of(MODEL, Compared.TRACE_OF_OTHER_TOKENS, step=step))
        result = replace(result, coverage=tuple(coverage))
        if self.is_covered:
            return result
        own = ExportReference.at(self.baseline.pipeline.model)
        theirs = self.read_by(own if self.reference.trace else self.reference)
        gap = self._gap(check.subject, theirs)
        result = _with(self._shown(check, result, theirs, gap), [*self._of_the_text(check, theirs)])
        if gap.worst <= check.f32_limit:
            return self._with_tie(check, result, theirs)
        if check.is_compressed and not self.reference.trace:
            result = costing(result, gap) if count > known else result
            # The weights' rounding would hide a fault of the logits, but not one of a layer.
            result = self._with_layers(check, result) if count > known and not check.sound else result
            theirs = self.read_by(check.sound.oracle if check.sound else own)
        if (error := self.first_error(check, theirs)) is None:
            return result if check.is_compressed else self._with_tie(check, result, theirs)
        return self._located(check, result, *error, theirs, reproduce)

    @property
    def _answer_tokens(self) -> list[int]:
        return (self.request.answer and self.request.answer.tokens) or []

    @property
    def is_covered(self) -> bool:
        """Whether the example has had every input that these tokens follow from."""
        fed, count = self.tokens[:-1], len(self.tokens)
        return (
            count <= len(self.example.tokens)
            and fed == self.example.tokens[: count - 1]
            and self.ids == self.example.prompt_ids
        )

    def read_by(self, reference: Reference) -> Trace:
        return self.example.read_by(self.baseline.lab, reference, self.ids, self.tokens)

    def follow(self, setup: Setup, attempt: int = 0) -> Trace:
        return follow_ids(self.baseline.lab, FOLLOWING, setup, self.ids, self.tokens, attempt)

    def _gap(self, setup: Setup, theirs: Trace, attempt: int = 0) -> Gap:
        return Gap.of_logits(logits_of(self.follow(setup, attempt), self.tokens), logits_of(theirs, self.tokens))

    def _of_the_text(self, check: TextCheck, theirs: Trace) -> list[Finding]:
        if not isinstance(text := theirs.run.text, str) or check.is_self or self.reference.trace:
            return []
        whole = copy(check)
        whole.example = replace(check.example, tokens=self.tokens, text=text, forced=None)
        whole.answer = Answer(self.tokens, self.baseline.tokenizer.decode(self.tokens))
        return [*detokenizer.ask(whole)]

    def _shown(self, check: TextCheck, result: Diagnosis, theirs: Trace, gap: Gap) -> Diagnosis:
        """Show the whole reply in the place of the baseline's start, and the reference's as far as it is known."""
        vocabulary, start = self.baseline.vocabulary, check.tokens
        if result.actual is None or len(self.tokens) <= len(result.actual.tokens):
            return result
        result = replace(result, tokens_checked=len(self.tokens))
        if self.tokens[: len(start)] != start:
            if self.reference.trace or self._is_chosen or not all(one.expected for one in result.findings):
                return result
            # A tie in the baseline's own reply is not one that the user has met.
            result = replace(result, findings=(), first_divergent_step=None)
        answer = Answer(self.tokens, self.baseline.tokenizer.decode(self.tokens))
        request = replace(
            self.request, settings=self.request.settings | ({"max_new_tokens": self.limit} if self.limit else {})
        )
        actual = details.reply(vocabulary, request, self.ids, answer)
        result = replace(result, actual=actual)
        if result.first_divergent_step is not None or self.reference.trace or self._is_chosen:
            return result
        best = [*map(best_token, logits_of(theirs, self.tokens))]
        expected, step = actual, first_difference(self.tokens, best)
        if step is not None:
            answer = Answer(best[: step + 1], self.baseline.tokenizer.decode(best[: step + 1]))
            expected = replace(details.reply(vocabulary, request, self.ids, answer), ended=details.PARTED)
        return replace(result, expected=expected, first_divergent_step=step, mean_kl=gap.kl, top1_agreement=gap.top1)

    @property
    def _is_chosen(self) -> bool:
        """Whether its tokens need not be the likeliest of the bare model."""
        return bool(self.request.choosing or self.request.grammar or self.request.adapters or self.request.chosen_by)

    def _with_tie(self, check: TextCheck, result: Diagnosis, theirs: Trace) -> Diagnosis:
        """The logits are right, and yet the reply leaves the reference's late."""
        step, is_shown = result.first_divergent_step, result.actual and [*result.actual.tokens] == self.tokens
        if (
            step is None
            or step < len(self.example.tokens)
            or not (is_shown and result.expected and result.expected.ended == details.PARTED)
        ):
            return result
        row, label = theirs[step, "logits"][0, -1], self.baseline.vocabulary.label
        took, best = self.tokens[step], result.expected.tokens[step]
        seen = OtherToken(label(took), label(best), float(row[best] - row[took]), tie_limit(row, check.allowance))
        proof = None
        if check.exact:
            again, in_f32 = (
                best_token(self.follow(one)[step, "logits"][0, -1]) for one in (check.subject, check.exact)
            )
            proof = test(best.__ne__, took, ("running it in f32", in_f32), (AGAIN, again))
        origin: Origin | None = "plugin" if proof and proof.holds else None
        tie = Finding("near-tie", Symptom(Sign.TIE, seen, step), proof=proof, origin=origin, rank=Rank.TIE)
        # A token that is further behind is the calls' to explain.
        return _with(result, [tie]) if seen.lead <= seen.limit else result

    def first_error(self, check: ModelCheck, theirs: Trace) -> tuple[Setup, int] | None:
        """Return the run that is wrong, and where. One that passes only under a wide limit must be right in f32 too."""
        gap = self._gap(check.subject, theirs)
        if not gap.finite:
            return check.subject, int(np.isfinite(gap.distances).argmin())
        if gap.worst <= check.f32_limit:
            return None
        if check.exact is None:
            step = _first_over(gap, check.allowance, _RARE)
            return None if step is None else (check.subject, step)
        # Off the CPU, the cache has 16 bits even then.
        rare = 0 if is_cpu(check.subject.device) else _RARE
        if (step := _first_over(self._gap(check.exact, theirs), check.f32_limit, rare)) is not None:
            return check.exact, step
        # After a router's tie or through a recurrence, one token can pass any limit. Then only the whole cost counts.
        amplifies = is_hybrid(self.baseline.graph) or find_routers(self.baseline.graph)
        is_costly = gap.loss >= TOLERABLE_LOSS or (gap.worst > FAR * check.allowance and not amplifies)
        return (
            (check.subject, int(gap.distances.argmax())) if is_costly and not check.found("runtime-setting") else None
        )

    def _window(self, check: TextCheck, start: int, stop: int) -> TextExample:
        """Return these tokens of the reply as an example of their own, with the earlier ones in its prompt."""
        example = replace(self.example, prompt_ids=[*self.ids, *self.tokens[:start]], tokens=self.tokens[start:stop])
        origin = ExportReference.at(self.baseline.pipeline.model) if self.reference.trace else self.reference
        return replace(example, text=None, first_step=start).followed_by(check.lab, origin)

    def _with_layers(self, check: TextCheck, result: Diagnosis) -> Diagnosis:
        assert check.export_probe is not None
        example = self._window(check, len(self.tokens) - 2, len(self.tokens))
        probed = replace(check.export_probe, example=example, notes=[], coverage=[], traded=[], unpaired=set())
        findings = [*faulty_modules.ask(probed)]
        result = replace(result, coverage=(*result.coverage, *(one for one in probed.coverage if one.is_gap)))
        if not findings:
            return result
        kept = tuple(one for one in result.findings if one.cause != "weight-compression")
        result = replace(result, layers=details.layer_details(probed), steps=(), first_step=example.first_step)
        return _with(replace(result, findings=kept), findings)

    def _located(
        self, check: TextCheck, result: Diagnosis, setup: Setup, step: int, theirs: Trace, reproduce: Reproduce | None
    ) -> Diagnosis:
        """Ask all questions again, at the tokens around the first error."""
        facts = LateError(step, len(self.tokens), self._gap(setup, theirs))
        window = None
        of_the_mode = self._of_the_llm_mode(check, theirs) if is_npu(setup.device) else None
        if isinstance(of_the_mode, Coverage):
            return replace(result, coverage=(*result.coverage, of_the_mode))
        if of_the_mode and of_the_mode.confirmed:
            return _with(result, [of_the_mode.adding(facts)])
        try:
            window = check.of_example(self._window(check, max(step - _BEFORE, 0), step + _AFTER), setup)
            late = examine_model(window, result, reproduce)
        except WorkerDied:
            raise
        except OvdebugError as error:
            late = replace(result, findings=(), coverage=(Coverage.of(MODEL, Missed.FAILED, error=str(error)),))
        extra = [facts, *([InF32()] if setup != check.subject else [])]
        found = [one.adding(*extra) for one in late.findings if one.rank <= Rank.UNEXPLAINED]
        result = replace(result, coverage=(*result.coverage, *(one for one in late.coverage if one.is_gap)))
        if found and window:
            kept = tuple(one for one in result.findings if one.rank < Rank.COMPRESSION)
            steps = details.step_details(window.gap, window.outputs, window.example.logits, self.baseline.vocabulary)
            result = replace(result, layers=late.layers, steps=steps, first_step=window.example.first_step)
            return _with(replace(result, findings=kept), found)
        if (
            setup == check.subject
            and check.exact
            and (in_f32 := self._gap(check.exact, theirs)).worst <= check.f32_limit
        ):
            if window and window.router_tie and window.router_tie.confirmed and self._is_right_beside(window, theirs):
                return replace(result, coverage=(*result.coverage, Coverage.of(MODEL, Compared.ROUTER_TIE)))
            exact = exact_properties(setup) or {}
            change, control = ("running it in f32", in_f32), (AGAIN, self._gap(setup, theirs, 1))
            proof = test(lambda gap: gap.worst, facts.gap, change, control, check.f32_limit)
            finding = Finding("runtime-setting", replace(facts, in_f32=in_f32), proof=proof, fix={"properties": exact})
            return _with(result, [replace(finding, setting=PRECISION, origin="plugin", rank=Rank.PRECISION)])
        if of_the_mode:
            return _with(result, [of_the_mode.adding(facts)])
        return _with(result, [Finding("unknown", facts, rank=Rank.UNEXPLAINED)])

    def _of_the_llm_mode(self, check: TextCheck, theirs: Trace) -> Finding | Coverage:
        """A look at the layers reads the reply's start as a part of the prompt, which this mode computes otherwise."""
        tokens = self.tokens
        example = replace(self.example, prompt_ids=self.ids, tokens=tokens, logits=[*logits_of(theirs, tokens)])
        return llm_mode.explain(check, example, lambda gap: _first_over(gap, check.allowance, _RARE) is not None)

    def _is_right_beside(self, window: TextCheck, theirs: Trace) -> bool:
        """Whether the rest of the reply costs little."""
        inside = range(start := window.example.first_step, start + len(window.example.tokens))
        if len(inside) == len(self.tokens):
            return True
        ours, expected = (
            (row for step, row in enumerate(logits_of(one, self.tokens)) if step not in inside)
            for one in (self.follow(window.subject), theirs)
        )
        return Gap.of_logits(ours, expected).loss < TOLERABLE_LOSS


def read_together(replies: Sequence[WholeReply], check: TextCheck) -> None:
    """Have each build read all replies in turn, so that it is made once. The lab remembers what it gave."""
    left = [one for one in replies if not one.is_covered]
    own = ExportReference.at(check.subject.model)
    for reply in left if check.is_compressed and not check.sound else ():
        reply.read_by(own)
    for setup in filter(None, (check.subject, check.exact if check.allowance > check.f32_limit else None)):
        for reply in left:
            reply.follow(setup)


def costing(result: Diagnosis, gap: Gap) -> Diagnosis:
    """Measure what the weights' rounding costs on a longer reply than it was found on."""
    findings = (
        replace(one, facts=replace(one.facts, gap=gap))
        if one.cause == "weight-compression" and len(gap.distances) > len(one.facts.gap.distances)
        else one
        for one in result.findings
    )
    return replace(result, findings=tuple(findings))


def _first_over(gap: Gap, limit: float, rare: float) -> int | None:
    """Return the first step beyond a limit, unless only this share of them is, and none far."""
    over = ~(gap.distances <= limit)
    return int(over.argmax()) if over.mean() > rare or not gap.worst <= FAR * limit else None


def _with(result: Diagnosis, findings: list[Finding]) -> Diagnosis:
    known = {one.identity for one in result.findings}
    every = [*result.findings, *(one for one in findings if one.identity not in known)]
    return replace(result, findings=tuple(sorted(every, key=lambda one: one.rank)))
