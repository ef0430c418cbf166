"""A reference as a trace: stored tensors as they are, and a model after a worker has recorded it, now or earlier."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ovdebug import kept
from ovdebug.experiments.data import REFERENCE, Setup, Workload
from ovdebug.experiments.identity import day_in_prompt, has_dated_template, key_of
from ovdebug.experiments.keeping import fetch
from ovdebug.experiments.lab import Lab
from ovdebug.models.exports import Export
from ovdebug.models.references import Reference, Source, describe_reference, location
from ovdebug.text import counted
from ovdebug.tokens.chat import prompt_text
from ovdebug.traces.trace import Trace

_SHOWN = 60
_SMALL_MODEL = 1e9


def record_reference(
    lab: Lab, reference: Reference, workload: Workload, taps: Sequence[str], follow: list[int] | None = None
) -> Trace:
    if isinstance(reference, Trace):
        return reference
    return record_references(lab, reference, [workload], taps, follow)[0]


def expect_reference(lab: Lab, reference: Reference | None, model: Path) -> None:
    """Let a source's worker load its libraries early, beside a small model, unless its answer may have been kept."""
    if not isinstance(reference, Source) or lab.kept or _weight_bytes(model) > _SMALL_MODEL:
        return
    if not kept.size_limit() or all(one.label.reference != location(reference) for one in kept.list_kept()):
        lab.start_source()


def record_references(
    lab: Lab,
    reference: Export | Source,
    workloads: Sequence[Workload],
    taps: Sequence[str],
    follow: list[int] | None = None,
) -> list[Trace]:
    """Return a trace of each workload. The reference is loaded at most once, and not at all if they were kept."""
    try:
        is_dated = has_dated_template(location(reference))
        return [_record(lab, reference, workload, taps, follow, is_dated) for workload in workloads]
    finally:
        lab.stop_source()


def _record(
    lab: Lab,
    reference: Export | Source,
    workload: Workload,
    taps: Sequence[str],
    follow: list[int] | None,
    is_dated: bool,
) -> Trace:
    asked = replace(workload, calls=tuple(call.changed(hints=None) for call in workload.calls))
    setup, earlier = Setup(REFERENCE, location(reference)), len(lab.warnings)
    key = key_of([setup.model], lab.trusted, asked, list(taps), follow, day_in_prompt(is_dated, asked))
    if known := next((path for path, label in lab.labels.items() if label.key == key and path.is_dir()), None):
        return Trace(known)
    doing = f"Running the reference: {describe_reference(reference)}"
    folder = fetch(lab, key, doing)
    trace = Trace(folder) if folder else lab.run(doing, setup, workload, taps=taps, follow=follow)
    lab.labels[trace.folder] = label = kept.Label(key, setup.model, _described(workload, trace))
    if folder is None:
        kept.keep(label, trace.folder, lab.warnings[earlier:])
    return trace


def _weight_bytes(model: Path) -> int:
    files = model.glob("*.bin") if model.is_dir() else [model, model.with_suffix(".bin")]
    return sum(path.stat().st_size for path in files if path.is_file())


def _described(workload: Workload, trace: Trace) -> str:
    if not trace.prompt_ids:
        return "one inference"
    prompt = workload.calls[0].arguments["inputs"]
    start = "" if isinstance(prompt, list) else f": {prompt_text(prompt)[:_SHOWN]}"
    return f"a prompt of {counted(len(trace.prompt_ids), 'token')}{start}"
