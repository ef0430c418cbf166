"""The job that feeds a request as a script did, and how far its logits are from another run's."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from ovdebug.cases.passes import Feed, Pass, Top, describe_inputs, describe_logits
from ovdebug.checks.logits import tie_limit
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import Setup
from ovdebug.experiments.pipelines import with_copied_caches
from ovdebug.graph.ir import Graph
from ovdebug.runners.devices import plugin_properties
from ovdebug.runners.request import TappedRequest
from ovdebug.tensors.convert import to_numpy, to_tensor


def feed_in_turn(bench: Bench, setup: Setup, feeds: Sequence[Feed]) -> list[list[Top]]:
    """Return each row's likeliest tokens in each pass. They end at a pass that OpenVINO refuses."""

    def build() -> TappedRequest:
        built = TappedRequest(Graph.read(bench.export(setup.model).xml), [], setup.device)
        with ExitStack() as stack:
            built.compile(plugin_properties(setup.device, with_copied_caches(setup.properties, bench, stack)))
        return built

    compiled, found = bench.hold(("feeding", setup), build).compiled, []
    request = compiled.create_infer_request()
    for feed in feeds:
        inputs: dict[str, Any] = feed.inputs | {"token_type_ids": np.zeros_like(feed.ids)}
        try:
            if feed.kept == 0:
                request.reset_state()
            for state in request.query_state() if feed.kept else ():
                state.state = to_tensor(to_numpy(state.state)[:, :, : feed.kept])
            for port in compiled.inputs:
                for name in port.get_names() & inputs.keys():
                    request.set_tensor(port, to_tensor(inputs[name], port.get_element_type()))
            request.infer(share_outputs=True)
        except RuntimeError:
            break
        fed = describe_inputs(feed.inputs) | {"kept": None, "request": 0}
        found.append(Pass.read(fed | describe_logits(to_numpy(request.get_tensor("logits")), fed)).tops)
        bench.advance(len(found) / len(feeds))
    return found


def distance(top: Top | None, logits: np.ndarray) -> float:
    """Return the largest error among the likeliest tokens, as the limit on which it would just tip a tie."""
    if top is None or not (np.isfinite(top.logits).all() and np.isfinite(logits[top.ids]).all()):
        return math.inf
    errors = top.logits - logits[top.ids]
    worst = max(np.abs(errors - np.median(errors)).max(), logits.max() - logits[top.ids[0]])
    return float(worst) / (tie_limit(logits, 1) or 1)


def apart(ours: Top | None, theirs: Top | None, logits: np.ndarray) -> float:
    """The same between two runs of which only the likeliest tokens are known. `logits` give the scale."""
    if ours is None or theirs is None:
        return 0.0 if ours is theirs else math.inf
    known = dict(zip(theirs.ids, theirs.logits, strict=True))
    errors = np.array(
        [value - known.get(token, theirs.logits[-1]) for token, value in zip(ours.ids, ours.logits, strict=True)]
    )
    if not np.isfinite(errors).all():
        return 0.0 if np.isnan(ours.logits).any() and np.isnan(theirs.logits).any() else math.inf
    return float(np.abs(errors - np.median(errors)).max()) / (tie_limit(logits, 1) or 1)
