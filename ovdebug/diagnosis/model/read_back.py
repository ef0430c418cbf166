"""The outputs of an IR with state are right. Is the state too, as `query_state` gives it?"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ovdebug.checks.coverage import MODEL, Coverage, Missed, NoOracle
from ovdebug.checks.precision import PRECISION, noise, output_limit
from ovdebug.diagnosis.findings import Finding, Rank
from ovdebug.diagnosis.model.check import ModelCheck
from ovdebug.diagnosis.proof import AGAIN, test
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import IR, Setup
from ovdebug.experiments.reviving import Reviver
from ovdebug.graph.ir import Graph
from ovdebug.kinds.gap import Gap
from ovdebug.runners.devices import FULL_PRECISION, is_npu, plugin_properties
from ovdebug.runners.request import TappedRequest
from ovdebug.tensors.convert import to_numpy


@dataclass(frozen=True)
class WrongReadBack:
    """The gaps of the states after so many `inferences`, and the same in the `other` precision."""

    name: str
    inferences: int
    gap: Gap
    other: str
    in_other: Gap


def ask(check: ModelCheck) -> Iterator[Finding]:
    """Every state is compared, or gets an entry in the coverage that says why it was not."""
    feeds = [one.inputs for one in check.example.passes]
    if check.subject.emulate or is_npu(check.subject.device):
        check.coverage.append(Coverage.of(MODEL, NoOracle.HIDDEN_STATE))
        return
    subject = check.subject.changed(CACHE_DIR=None, **check.exact_settings())

    def read(setup: Setup, attempt: int = 0) -> dict[str, np.ndarray]:
        return check.lab.compute("Reading the state back", _states, setup, feeds, attempt)

    expected = read(Setup(IR, subject.model, "CPU", FULL_PRECISION))

    def gaps(setup: Setup, attempt: int = 0) -> dict[str, Gap]:
        states = read(setup, attempt)
        return {name: Gap.of_outputs([states[name]], [expected[name]]) for name in sorted(states.keys() & expected)}

    last = gaps(subject)
    unread = sorted(_names(Graph.read(Path(subject.model))) - last.keys())
    unsound = [name for name, gap in last.items() if not (gap.finite or np.isfinite(expected[name]).all())]
    for reason, names in ((Missed.UNREAD_STATE, unread), (Missed.STATE_NOT_FINITE, unsound)):
        check.coverage += [Coverage.of(MODEL, reason, names=names)] * bool(names)
    if wrong := [name for name, gap in last.items() if gap.worst > check.allowance and name not in unsound]:
        name, other = wrong[0], "f16" if check.precision == "f32" else "f32"
        changed, again = gaps(subject.changed(**{PRECISION: other})).get(name, last[name]), gaps(subject, 1)[name]
        change, limit = (f"passing {PRECISION}={other}", changed), max(check.allowance, output_limit(noise([other])))
        proof = test(lambda gap: gap.worst, last[name], change, (AGAIN, again), limit)
        facts = WrongReadBack(name, len(feeds), last[name], other, changed)
        fix = {"properties": {PRECISION: other}} if proof.holds else None
        yield Finding("state", facts, proof=proof, origin="plugin", fix=fix, rank=Rank.STATE)


def _names(graph: Graph) -> set[str]:
    """Return the states that the model writes. One that it only reads stays as it began."""
    return {node.op.get_variable_id() for node in graph.nodes if node.type == "Assign"}


def _states(bench: Bench, setup: Setup, feeds: list[dict[str, np.ndarray]], attempt: int) -> dict[str, np.ndarray]:
    bench.release()
    request = TappedRequest(Graph.read(Path(setup.model)), [], setup.device)
    request.compile(plugin_properties(setup.device, Reviver(bench.kept)(setup.properties)))
    for feed in feeds:
        request.infer(feed, {})
    states = {}
    for one in request.native.query_state():
        with suppress(RuntimeError):  # A plugin cannot give every type of state back.
            states[one.name] = to_numpy(one.state).astype(np.float32)
    # The other axes of an empty state mean nothing.
    return {name: values if values.size else values.ravel() for name, values in states.items()}
