"""What `ovdebug run` does otherwise for a pipeline of several stages."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdebug.errors import OvdebugError, caveats
from ovdebug.experiments.data import Call, Setup
from ovdebug.graph.ir import read_graphs
from ovdebug.kinds.kind import FlagInputs
from ovdebug.kinds.staged.kind import StagedKind
from ovdebug.kinds.staged.registry import STAGED_KINDS
from ovdebug.kinds.staged.running import run_calls
from ovdebug.models.exports import Export
from ovdebug.models.pipelines import pipeline_of, refuse_settings
from ovdebug.models.references import OriginalModel, resolve_reference
from ovdebug.report.console import progress
from ovdebug.report.printers import StepPrinter
from ovdebug.runners.devices import FULL_PRECISION, PIPELINE_PROPERTIES
from ovdebug.runners.generation import StepMaker
from ovdebug.shell import command_line
from ovdebug.tensors.preview import text_preview
from ovdebug.tokens.vocabulary import Vocabulary
from ovdebug.traces.event import Hook
from ovdebug.traces.patterns import EVERY_LAYER
from ovdebug.traces.recorder import record
from ovdebug.traces.trace import Trace


@dataclass(frozen=True)
class StagedRun:
    kind: StagedKind
    export: Export
    calls: list[Call]

    @property
    def outputs(self) -> list[str]:
        """The patterns of what its models give."""
        graphs = read_graphs(self.export)
        return [f"{label}/{name}" if label else name for label, graph in graphs.items() for name in graph.outputs]

    def reference(
        self, stack: ExitStack, name: str, taps: list[str], settings: Mapping[str, Any]
    ) -> tuple[Trace, list[str]]:
        """Return the reference as a trace, and the taps that it was recorded with unless some are given."""
        if isinstance(reference := resolve_reference(name), Trace):
            return reference, taps or reference.run.taps
        if isinstance(reference, OriginalModel):
            raise OvdebugError(
                f"--check takes a trace or an export for a {self.kind.pipeline}. "
                f"`{command_line(['ovdebug', 'diagnose', '--reference', name])}` compares with the original model."
            )
        folder, taps = Path(stack.enter_context(tempfile.TemporaryDirectory()), "trace"), taps or [*EVERY_LAYER]
        own = {key: value for key, value in settings.items() if key.islower() and key not in PIPELINE_PROPERTIES}
        own |= {"portable": False, "emulate": None, "verify": False} | FULL_PRECISION
        with progress() as doing, caveats(), record(folder) as hook:
            doing(f"Running the reference: {name} on the CPU at full precision")
            run_calls(self.kind, reference, self.calls, "CPU", taps, [hook], own)
        return Trace(folder), taps

    def show(
        self,
        device: str,
        taps: Sequence[str],
        hooks: Sequence[Hook],
        settings: Mapping[str, Any],
        document: dict[str, Any],
        top: int,
        quiet: bool,
    ) -> bool:
        """Print each step or each result, and fill the JSON document. Return whether all was well."""
        printer = StepPrinter(document, top, quiet)
        steps = StepMaker(Vocabulary.of(self.export.tokenizer), printer) if self.kind.decoder else None
        hooks = [steps.before, *hooks, steps.after] if steps else hooks
        outcomes, run, tap_check = run_calls(self.kind, self.export, self.calls, device, taps, hooks, settings)
        if steps:
            steps.finish(run)
            document.update(text=outcomes[0].text, tokens=outcomes[0].tokens, times=outcomes[0].times)
            printer.show(f"\n{outcomes[0].text}\n")
        results = [text_preview(one.values, "result") for one in outcomes if one.values is not None]
        document.update(results=results, run=run, **({} if tap_check is None else {"tap_check": tap_check}))
        for line in (*results, f"({run.producer} {run.device})", *([] if tap_check is None else [tap_check])):
            printer.show(line)
        has_nan = printer.saw_nan or any(one.statistics and one.statistics.nan for one in results)
        return not has_nan and (tap_check is None or not tap_check.is_unexplained)


def call_of(export: Export, given: FlagInputs, has_more: bool, settings: Mapping[str, Any]) -> StagedRun | None:
    """Return None for a text model. `has_more` says that more than a prompt is given."""
    if (kind := STAGED_KINDS.get(pipeline_of(export, bool(given.documents), len(given.images)))) is not None:
        return StagedRun(kind, export, kind.ask(given, Setup(kind.pipeline, export.name)))
    if has_more:
        raise OvdebugError(
            f"{export.name} is a model for text alone. Leave --image, --audio, --document, --generation and --seed out."
        )
    refuse_settings(export.name, settings)
    return None
