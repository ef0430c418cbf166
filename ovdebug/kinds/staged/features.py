"""How a user's call differs from the same request in the baseline, and how each difference is undone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ovdebug.checks.precision import GROUP, PRECISION, bits
from ovdebug.experiments.data import Call, Setup
from ovdebug.kinds import npu
from ovdebug.kinds.judge import BACKEND, Attempt, Feature, earlier_calls, of_cache_dir, paged_attention
from ovdebug.kinds.limits import exact_properties
from ovdebug.kinds.staged.kind import StagedKind
from ovdebug.models.exports import Export
from ovdebug.models.pipelines import EMBEDDING, RERANK
from ovdebug.runners.devices import FULL_PRECISION, is_cpu, is_npu, unquantised
from ovdebug.runners.npu_parts import is_in_llm_mode
from ovdebug.runners.pipelines.building import TWO_BACKENDS
from ovdebug.traces.event import Run

# The argument of a call that is to be made as the calls of `StagedKind.alone`.
APART = "apart"
_trade = partial(Feature.of_properties, is_trade=True)


def of_calls(kind: StagedKind, attempt: Attempt, alone: Call) -> Iterator[Feature]:
    def apart(one: Attempt) -> Attempt:
        return replace(one, call=one.call.changed(**{APART: True}))

    def first(one: Attempt) -> Attempt:
        return replace(one, before=(), call=alone.changed(**{APART: one.call.arguments.get(APART)}))

    if len(kind.alone(alone)) > 1:
        # The export's mask or GenAI's padding may be at fault.
        is_padded = bool(kind.paddings(attempt.setup))
        yield Feature("batch", "a batch", apart, {"batch": False}, cost=3, origin=None if is_padded else "genai")
    if attempt.earlier:
        yield earlier_calls(first)


def of_resizing(setup: Setup, alone: Call, scaled: Sequence[np.ndarray]) -> Iterator[Feature]:
    """`scaled` are the call's pictures in the size that its model takes. Only another release resizes otherwise."""

    def undo(one: Attempt) -> Attempt:
        return replace(one, before=(), call=alone.changed(images=[*scaled]))

    if setup.release and scaled:
        phrase = f"the resizing of pictures in GenAI {setup.release.name}"
        yield Feature("picture size", phrase, undo, {"images": "scaled"}, cost=3, cause="preprocessing", is_trade=True)


def of_length(kind: StagedKind, positions: int) -> Iterator[Feature]:
    if kind.pipeline in (EMBEDDING, RERANK):
        phrase = f"a text beyond the model's {positions} positions"
        yield _trade(phrase, {"max_length": positions}, cost=0, cause="capacity", origin="application")


def of_setup(kind: StagedKind, setup: Setup, run: Run, has_failed: bool) -> Iterator[Feature]:
    """The most particular cost least, since a wider change would cure their faults too."""
    given, plain = setup.properties, kind.baseline(setup).properties
    yield from of_cache_dir(setup)
    if setup.kind in TWO_BACKENDS and run.backend != "SDPA":
        yield paged_attention()
    for changes in () if has_failed else kind.paddings(setup):
        origin = "application" if {*changes} & {*given} else "export"
        yield _trade("the padding of a batch", changes, cost=1, cause="preprocessing", origin=origin)
    for key in sorted(given.keys() - {"CACHE_DIR", BACKEND} - (plain.keys() - FULL_PRECISION.keys())):
        if key.isupper() and is_npu(setup.device):
            continue
        is_chosen = key.isupper() or key in kind.batching
        phrase, cause = (
            f"{key}={given[key]!s:.60}" if is_chosen else key,
            "runtime-setting" if key.isupper() else "pipeline",
        )
        yield _trade(phrase, {key: None}, cost=2, cause=cause, origin="application" if is_chosen else "genai")
    rounding: dict[str, Any] = {"cost": 6, "cause": "runtime-setting", "origin": "plugin"}
    for key, value in unquantised(setup.device, given).items():
        if run.properties.get(key, value) != value and (key != GROUP or bits(run.weights) <= 8):
            yield _trade(f"{key}={run.properties[key]}", {key: value}, **rounding)
    if exact := exact_properties(setup):
        phrase = f"{PRECISION}={setup.emulate or run.properties.get(PRECISION, 'the default')}"
        yield replace(_trade(phrase, exact, **rounding), undo=partial(exactly, exact=exact))
    if not is_cpu(setup.device):
        undo = partial(_with_setup, replace(kind.baseline(setup), release=setup.release))
        yield Feature(None, setup.device, undo, None, cost=7, cause="unknown", origin="plugin", is_trade=True)
    if setup.release:
        undo = partial(_with_setup, replace(setup, release=None))
        yield Feature(None, f"GenAI {setup.release.name}", undo, {"release": None}, cost=8, is_trade=True)


def of_the_npu(setup: Setup, export: Export) -> Iterator[Feature]:
    yield from npu.given_features(setup)
    if is_in_llm_mode(setup.kind, setup.properties):
        yield from npu.llm_features(setup, export.text_config, None)


def of_detecting(language: str) -> Feature:
    """Whisper tells the language in a pass of its own, unless it is given."""
    given = {"language": f"<|{language.strip('<|>')}|>"}

    def undo(one: Attempt) -> Attempt:
        return replace(one, call=one.call.changed(**given))

    return Feature("language", "language detection", undo, {"generation": given}, cost=3, cause="state", is_trade=True)


def exactly(attempt: Attempt, exact: dict[str, str]) -> Attempt:
    return _with_setup(replace(attempt.setup, emulate=None).changed(**exact), attempt)


def _with_setup(setup: Setup, attempt: Attempt) -> Attempt:
    return replace(attempt, setup=setup)
