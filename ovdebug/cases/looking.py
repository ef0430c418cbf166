"""Tapping the pipelines that a script builds, in place.

`--tap PATTERN`, `--preview` and `--record DIR`, given before CASE, work as in `run`, and print to stderr. A trace has
one run for each call. The prefix cache stays on, so a step 0 lacks the tokens that were cached. A tapped model is
compiled anew, without `CACHE_DIR`, and reads each prompt whole. A pipeline that cannot be tapped runs as it is, with a
message.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ovdebug.cases.arguments import Construction
from ovdebug.errors import OvdebugError
from ovdebug.models.exports import find_export
from ovdebug.runners.devices import check_device
from ovdebug.runners.pipelines import building
from ovdebug.runners.pipelines.calls import LiveCall
from ovdebug.runners.pipelines.opening import RUNNING_CALLS, Session, new_session, note_chat
from ovdebug.text import visible
from ovdebug.traces.event import Hook


@dataclass(frozen=True)
class Looking:
    taps: Sequence[str]
    hooks: Sequence[Hook]

    def build(self, initialise: Callable[..., None], kind: str, given: Construction) -> Session | None:
        """Build the pipeline with taps. Where that cannot be, say why and leave it unbuilt."""
        try:
            if kind not in building.KINDS or not given.model:
                raise OvdebugError(f"Only {', '.join(building.KINDS)} can be, and only from files.")
            device = check_device(given.device, given.properties)
            # The script's results are to stay as they are, so the cache stays on where GenAI has it on.
            caching = kind in building.TWO_BACKENDS and "scheduler_config" not in given.properties
            export = find_export(Path(given.model))
            session = new_session(kind, export, device, given.properties, self.taps, self.hooks, caching)
            session.build(partial(building.construct, initialise, kind, device), kind, given.properties)
        except OvdebugError as error:
            print(visible(f"ovdebug: this {kind} is not tapped. {error}"), file=sys.stderr)
            return None
        for note in session.run.notes:
            print(f"ovdebug: {note}", file=sys.stderr)
        return session


def call_through(session: Session | None, pipeline: Any, call: LiveCall, method: Callable[..., Any]) -> Any:
    """Make a call, with the taps listening if the pipeline has any."""
    if session is not None and call.method in RUNNING_CALLS:
        return session.call(pipeline, call, method)
    if call.method in ("start_chat", "finish_chat"):
        note_chat(session, call)
    return method(*call.args, **call.kwargs)
