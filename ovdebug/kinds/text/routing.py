"""Following tokens in a mixture of experts, with each tie in a router broken as a trusted run broke it."""

from dataclasses import dataclass

from ovdebug.checks.routing import Flip, choice, favouring, find_flips
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import Setup, Workload
from ovdebug.experiments.lab import Lab
from ovdebug.experiments.running import run
from ovdebug.traces.event import Event
from ovdebug.traces.trace import Trace


@dataclass(frozen=True)
class Routing:
    """`folder` has the trusted scores, and `chosen` how many experts each router takes.

    A token's choice is a tie if its scores are within `limit` of the trusted ones, and still choose otherwise.
    """

    folder: str
    chosen: dict[str, int]
    limit: float


def follow_routed(
    lab: Lab, doing: str, setup: Setup, ids: list[int], tokens: list[int], routing: Routing, attempt: int = 0
) -> tuple[Trace, list[Flip]]:
    """Return the trace, and the ties that were broken."""
    arguments = setup, Workload.of("generate", inputs=ids), tokens, routing, attempt
    folder = lab.folder_for(arguments)
    ties = lab.compute(doing, run_routed, *arguments, str(folder))
    return Trace(folder), ties


def run_routed(
    bench: Bench, setup: Setup, workload: Workload, tokens: list[int], routing: Routing, attempt: int, folder: str
) -> list[Flip]:
    trusted, ties = Trace(routing.folder), list[Flip]()

    def steer(event: Event) -> None:
        if not (count := routing.chosen.get(event.name)):
            return
        ours = event.array.reshape(-1, event.array.shape[-1])
        theirs = trusted[event.step, event.name].reshape(-1, ours.shape[-1])[-len(ours) :]
        start = (event.positions or (0,))[0]
        flips = find_flips(event.name, event.step, start, ours, theirs, count)
        if found := [flip for flip in flips if flip.error <= routing.limit]:
            rows, steered = [flip.position - start for flip in found], ours.astype("float32")
            steered[rows] = favouring(ours[rows], choice(theirs[rows], count))
            event.assign(steered.reshape(event.array.shape))
            ties.extend(found)

    run(bench, setup, workload, [*routing.chosen], tokens, folder, steer)
    return ties
