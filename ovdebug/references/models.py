"""References that run: the original model in PyTorch, or an export on the CPU in f32. Their answers are kept."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ovdebug import kept
from ovdebug.checks.coverage import Coverage
from ovdebug.experiments.data import REFERENCE, Hints, Setup, Workload
from ovdebug.experiments.identity import day_in_prompt, has_dated_template, key_of
from ovdebug.experiments.keeping import fetch
from ovdebug.experiments.lab import Lab
from ovdebug.graph.weight_check import WeightVerdict
from ovdebug.models.exports import Export, find_export
from ovdebug.models.pipelines import STAGED
from ovdebug.models.references import OriginalModel, describe_reference, location
from ovdebug.references.weights import weight_verdicts
from ovdebug.text import counted
from ovdebug.tokens.chat import prompt_text
from ovdebug.traces.trace import Trace

_SHOWN = 60
_SMALL_MODEL = 1e9
RUNNING = "Running the reference"
DIED = "The reference died of {}, which says nothing of the model. Free some memory, or give another."


@dataclass(frozen=True)
class _Runnable:
    model: Export | OriginalModel
    # The `model` whose weights of these `names` it has in the place of its own.
    rounding: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def description(self) -> str:
        return describe_reference(self.model) + ", with the export's rounded weights" * bool(self.rounding)

    @property
    def location(self) -> str:
        return location(self.model)

    @property
    def trace(self) -> None:
        return None

    def record(self, lab: Lab, workload: Workload, taps: Sequence[str], follow: list[int] | None = None) -> Trace:
        asked = replace(workload, calls=tuple(call.changed(hints=None) for call in workload.calls))
        setup, earlier = Setup(REFERENCE, self.location, properties=self.rounding), len(lab.warnings)
        models, day = [setup.model, *filter(None, [self.rounding.get("model")])], day_in_prompt(self._is_dated, asked)
        key = key_of(models, lab.trusted, asked, list(taps), follow, day)
        if known := next((path for path, label in lab.labels.items() if label.key == key and path.is_dir()), None):
            return Trace(known)
        doing = f"{RUNNING}: {self.description}"
        folder = fetch(lab, key, doing)
        if lab.is_roomy:
            hints = (replace(call.arguments.get("hints", Hints()), is_roomy=True) for call in workload.calls)
            workload = Workload(tuple(call.changed(hints=x) for call, x in zip(workload.calls, hints, strict=True)))
        trace = Trace(folder) if folder else lab.run(doing, setup, workload, taps=taps, follow=follow)
        lab.labels[trace.folder] = label = kept.Label(key, setup.model, _described(workload, trace))
        if folder is None and lab.keeps_answers:
            kept.keep(label, trace.folder, lab.warnings[earlier:])
        return trace

    def compare_weights(self, lab: Lab, model: str) -> list[WeightVerdict]:
        return weight_verdicts(lab, model, self.location)

    def lacks(self) -> list[Coverage]:
        return []

    @cached_property
    def _is_dated(self) -> bool:
        return has_dated_template(self.location)


@dataclass(frozen=True)
class OriginalReference(_Runnable):
    model: OriginalModel

    @property
    def export(self) -> None:
        return None

    def is_model(self, path: str) -> bool:
        return False

    def with_weights(self, model: str, names: Sequence[str]) -> "OriginalReference":
        return replace(self, rounding={"model": model, "names": [*names]})

    def expect(self, lab: Lab, setup: Setup) -> None:
        """Let its worker load torch early, beside a small model, unless its answer may have been kept."""
        if lab.kept or setup.kind in STAGED or _weight_bytes(Path(setup.model)) > _SMALL_MODEL:
            return
        if not kept.size_limit() or all(one.label.reference != self.location for one in kept.list_kept()):
            lab.start_original()


@dataclass(frozen=True)
class ExportReference(_Runnable):
    model: Export

    @classmethod
    def at(cls, path: str | Path) -> "ExportReference":
        return cls(find_export(Path(path)))

    @property
    def export(self) -> Export:
        return self.model

    def is_model(self, path: str) -> bool:
        return any(own.samefile(path) for own in (self.model.folder, *self.model.irs))

    def with_weights(self, model: str, names: Sequence[str]) -> None:
        return None

    def expect(self, lab: Lab, setup: Setup) -> None:
        pass


def _weight_bytes(model: Path) -> int:
    files = model.glob("*.bin") if model.is_dir() else [model, model.with_suffix(".bin")]
    return sum(path.stat().st_size for path in files if path.is_file())


def _described(workload: Workload, trace: Trace) -> str:
    if not trace.prompt_ids:
        return "one inference"
    prompt = workload.calls[0].arguments["inputs"]
    start = "" if isinstance(prompt, list) else f": {prompt_text(prompt)[:_SHOWN]}"
    return f"a prompt of {counted(len(trace.prompt_ids), 'token')}{start}"
