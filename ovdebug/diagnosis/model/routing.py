"""Do the logits differ only because a router's choice of experts was a tie? Then go on with the ties taken out.

`model.layers.3.routing` holds a block's router scores. The values between a router and the sum of its experts are in an
order that is the exporter's own, so `**` leaves them out.

Two experts that score alike are a tie, like two tokens. A note gives its position and margin, and everything else is
judged with the reference's routing. It is a `near-tie` only where it changes the reply.

A finding has an `expert` where one expert's weight is wrong. Against a trace, it is the one expert that all wrong
tokens went to, if chance explains that less than once in a thousand times. Any other fault after the router's scores is
given to the whole mixture.
"""

from dataclasses import dataclass, replace

import numpy as np

from ovdebug.checks.precision import token_limit
from ovdebug.checks.routing import Flip
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model.check import ModelCheck
from ovdebug.diagnosis.model.text_check import TextCheck
from ovdebug.diagnosis.proof import Proof, test
from ovdebug.experiments.data import REFERENCE, Setup, Workload
from ovdebug.graph.routers import find_routers
from ovdebug.kinds.gap import Gap
from ovdebug.kinds.limits import allowed_noise
from ovdebug.kinds.text.example import TextExample
from ovdebug.kinds.text.routing import Routing, follow_routed
from ovdebug.runners.devices import is_npu
from ovdebug.text import counted, joined
from ovdebug.traces.trace import Trace

_STEERING = "Running it with the routers' ties broken as in f32"


@dataclass(frozen=True)
class RouterTie:
    """The widest of `count` ties, and the gaps to the reference, or else to the IR in f32, with and without them."""

    widest: Flip
    count: int
    against_reference: bool
    before: Gap
    after: Gap


def settle(check: ModelCheck) -> None:
    """Where ties explain a gap, the check's `outputs` and `gap` become those without them."""
    if isinstance(check, TextCheck) and (routers := find_routers(check.baseline.graph)):
        _of_the_export(check)
        if not is_npu(check.subject.device):
            _of_the_subject(check, {router.name: router.chosen for router in routers})


def is_tie_at(check: ModelCheck, example: TextExample, module: str, step: int, rows: np.ndarray, limit: float) -> bool:
    """Whether a module has a router, and scores that are off by the limit can choose otherwise for all these tokens."""
    routers = find_routers(check.baseline.graph) if isinstance(check, TextCheck) else ()
    if (router := next((one for one in routers if f"{one.mixture}.".startswith(f"{module}.")), None)) is None:
        return False
    scores = _scores_in_f32(check, example, [router.name])[step, router.name]
    scores = np.sort(scores.reshape(-1, scores.shape[-1])[rows].astype(np.float32))
    margins = scores[:, -router.chosen] - scores[:, -router.chosen - 1]
    return bool((margins <= limit * np.linalg.norm(scores, axis=1)).all())


def _scores_in_f32(check: ModelCheck, example: TextExample, routers: list[str]) -> Trace:
    asking, doing = Workload.of("generate", inputs=example.prompt_ids), "Reading the routers' scores in f32"
    return check.lab.run(doing, Setup(REFERENCE, check.subject.model), asking, taps=routers, follow=example.tokens)


def _of_the_export(check: TextCheck) -> None:
    probed = check.export_probe
    if (
        not probed
        or not probed.survey.flips
        or probed.suspects
        or probed.compressed
        or probed.gap.worst <= probed.agreement
    ):
        return
    routed, first = probed.gap_assigning(probed.survey.routers.values()), probed.survey.flips[0]
    if first.error > token_limit(probed.noise) or routed.worst > probed.agreement:
        return
    flipped = {flip.name for flip in probed.survey.flips}
    control = probed.gap_assigning([key for name, key in probed.survey.routers.items() if name not in flipped])
    change, others = ("routing as the reference does", routed), ("doing so only where they agree", control)
    proof = test(lambda gap: gap.worst, probed.gap, change, others, probed.agreement)
    _note(check, RouterTie(first, 1, True, probed.gap, routed), proof)
    check.example = check.example.expecting(check.outputs_in_f32)
    check.gap = check.example.gap(check.outputs)


def _of_the_subject(check: TextCheck, chosen: dict[str, int]) -> None:
    lab, subject = check.lab, check.subject
    example, in_f32 = check.example, check.outputs_in_f32
    if not (before := example.gap(check.outputs, in_f32)).finite or before.worst <= check.agreement:
        return
    trusted = _scores_in_f32(check, example, [*chosen])
    routing = Routing(str(trusted.folder), chosen, token_limit(allowed_noise(check.run)))
    if not (ties := follow_routed(lab, _STEERING, subject, example.prompt_ids, example.tokens, routing)[1]):
        return
    steered = replace(example, routing=routing)
    outputs = steered.measure(lab, subject, _STEERING)[0]
    # A tap can undo a faulty fusion. Then it cures with no tie broken too.
    idle = replace(example, routing=replace(routing, limit=-1.0)).measure(lab, subject, "Trying those taps alone")[0]
    after, control = example.gap(outputs, in_f32), example.gap(idle, in_f32)
    if after.worst >= before.worst or control.worst <= after.worst:
        return
    if control.worst <= check.allowance < before.worst / 2:
        return
    change, only_taps = ("breaking the ties as in f32", after), ("only reading the routers' scores", control)
    proof = test(lambda gap: gap.worst, before, change, only_taps, check.allowance)
    _note(check, RouterTie(max(ties, key=lambda one: one.margin), len(ties), False, before, after), proof)
    check.example = steered
    check.outputs = outputs
    check.gap = example.gap(outputs)


def _note(check: TextCheck, facts: RouterTie, proof: Proof) -> None:
    tie, trusted = facts.widest, "the reference" if facts.against_reference else "the same IR in f32"
    lost, won = (joined([*map(str, experts)]) for experts in (tie.lost, tie.won))
    check.notes.append(
        f"At position {tie.position}, {tie.name} takes expert {won} instead of {lost}, which leads it by "
        f"{tie.margin:.2g} in {trusted}. The scores agree within {tie.error:.1g} (relative L2). The other checks ran "
        f"with {counted(facts.count, 'such near tie')} decided as there, which turns {facts.before} into {facts.after}."
    )
    check.router_tie = Finding("near-tie", facts, proof=proof, rank=Rank.TIE)
