"""`run` for these pipelines: the calls that a user means, in a tapped pipeline."""

from collections.abc import Mapping, Sequence
from typing import Any

from ovdebug.errors import OvdebugError, native_reason
from ovdebug.experiments.data import Call, Setup
from ovdebug.experiments.reviving import Reviver
from ovdebug.kinds.staged.data import CallState, Outcome
from ovdebug.kinds.staged.kind import StagedKind
from ovdebug.models.exports import Export
from ovdebug.releases import genai
from ovdebug.runners.pipelines.opening import TapCheck, open_pipeline
from ovdebug.traces.event import Hook, Run

_OPTIONS = ("portable", "emulate", "prefix_caching", "verify")


def run_calls(
    kind: StagedKind,
    export: Export,
    calls: Sequence[Call],
    device: str,
    taps: Sequence[str],
    hooks: Sequence[Hook],
    settings: Mapping[str, Any],
) -> tuple[list[Outcome], Run, TapCheck | None]:
    """Return each call's result, and the last one's run. `settings` are the keywords of `open_pipeline`."""
    options = {key: value for key, value in settings.items() if key in _OPTIONS}
    setup = Setup(kind.pipeline, export.name, device, {k: v for k, v in settings.items() if k not in _OPTIONS})
    options |= kind.for_genai(kind.prepared(setup, calls).properties)
    with open_pipeline(getattr(genai, kind.pipeline), export, device, taps=taps, hooks=hooks, **options) as pipe:
        try:
            outcomes = [kind.invoke(pipe, call.method, Reviver()(call.arguments), CallState()) for call in calls]
        except RuntimeError as error:
            raise OvdebugError(f"GenAI refuses this input: {native_reason(error)}. Check it.") from error
    return outcomes, pipe.last_run, pipe.tap_check
