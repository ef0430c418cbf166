"""Traces and their differences as text."""

import numpy as np

from ovdebug.report.tables import table
from ovdebug.tensors.preview import text_preview
from ovdebug.tensors.view import describe
from ovdebug.text import counted, listing, visible
from ovdebug.traces.coverage import PARTIAL
from ovdebug.traces.results import Diff, Pair
from ovdebug.traces.trace import Trace, TraceEntry

_MAX_ROWS = 24
_MAX_STEPS = 6


def trace_text(trace: Trace) -> str:
    """Say what a trace is of, and what it holds."""
    run = trace.run
    facts = {
        "producer": run.producer if trace.recorded else None,
        "model": run.model,
        "device": " ".join(filter(None, map(str, [run.device or "", run.backend or ""]))),
        "weights": run.weights,
        "emulated": run.emulate,
        "prompt": run.prompt and repr(run.prompt)[:200],
        "text": run.text and repr(run.text)[:200],
        "tokens": listing(trace.tokens, 16),
        "properties": " ".join(f"{key}={value}" for key, value in run.properties.items()),
        "versions": ", ".join(f"{name} {version}" for name, version in trace.versions.items()),
    }
    flags = [f"run {run.number} of {trace.runs}"] if trace.runs > 1 else []
    flags += ["statistics only"] if trace.statistics_only else []
    flags += [] if trace.complete else ["!! the recording did not finish"]
    head = ", ".join([f"{counted(len(trace.steps), 'step')} ({trace.steps[0]} to {trace.steps[-1]})", *flags])
    rows = [(key, value) for key, value in facts.items() if value] + [("note", note) for note in run.notes]
    return "\n".join(filter(None, [f"{visible(str(trace.folder))}: {head}", table(rows)]))


def entry_text(step: int, entry: TraceEntry, values: bool) -> str:
    """Return a stored tensor's preview or its summary line."""
    name = f"step {step} {entry.name}"
    if entry.statistics:
        return f"{visible(name)}: {describe(entry.type, entry.shape or ())} {entry.statistics}"
    shown = text_preview(entry.open(None).view, name)
    return str(shown) if values else shown.summary


def diff_text(result: Diff, everything: bool = False) -> str:
    """Return the verdict, then the error by layer and step, then the logits and the KV cache."""
    sections = [str(result) + f"\n  {PARTIAL}" * (result.verdict == "INCOMPLETE")]
    if pairs := [pair for pair in result.pairs if pair.head_errors is None]:
        sections.append(_error_table(pairs, everything))
    if errors := result.kv_errors():
        sections.append(_kv_table(errors, everything))
    if first := next(iter(result.mismatches), None):
        sections.append(f"First mismatch, step {first.step} {visible(first.name)}:\n{first.comparison}")
    return "\n\n".join(sections)


def _error_table(pairs: list[Pair], everything: bool) -> str:
    by_name: dict[str, dict[int, Pair]] = {}
    for pair in pairs:
        by_name.setdefault(pair.name, {})[pair.step] = pair
    steps = sorted({pair.step for pair in pairs})
    columns = steps if everything else steps[:_MAX_STEPS]
    names = list(by_name) if everything else _telling_names(by_name)

    def cell(pair: Pair | None) -> str:
        return "" if pair is None else f"{pair.error:.1e}{' ' if pair.comparison else '*'}"

    rows: list[list[object]] = [["relative L2 error at step", *(f"{step} " for step in columns), "worst ", "at"]]
    for name in names:
        row = by_name[name]
        worst = max(row.values(), key=lambda pair: pair.error)
        rows.append([name, *(cell(row.get(step)) for step in columns), cell(worst), worst.step])
        if worst.kl is not None:
            worst = max(row.values(), key=lambda pair: np.nan_to_num(pair.kl or 0.0, nan=np.inf))
            kls = [f"{row[step].kl:.1e} " if step in row and row[step].kl is not None else "" for step in columns]
            rows.append(["  KL", *kls, f"{worst.kl:.1e} ", worst.step])
    legend = ["* beyond the tolerance"] if any(not pair.comparison for pair in pairs) else []
    if len(names) < len(by_name) or len(columns) < len(steps):
        legend.append(
            f"{len(names)} of {len(by_name)} names, {len(columns)} of {len(steps)} steps; --all shows the rest"
        )
    return "\n".join(filter(None, [table(rows, "<" + ">" * (len(columns) + 2)), "; ".join(legend)]))


def _telling_names(by_name: dict[str, dict[int, Pair]]) -> list[str]:
    """Keep the names around the first mismatch, and an even spread of the others."""
    names = list(by_name)
    if len(names) <= _MAX_ROWS:
        return names
    failing = [(step, i) for i, row in enumerate(by_name.values()) for step, pair in row.items() if not pair.comparison]
    kept = {*range(max(min(failing)[1] - 2, 0), min(min(failing)[1] + 6, len(names)))} if failing else set()
    kept |= {*np.linspace(0, len(names) - 1, _MAX_ROWS - len(kept)).astype(int).tolist()}
    return [names[index] for index in sorted(kept)]


def _kv_table(errors: dict[str, tuple[list[int], np.ndarray]], everything: bool) -> str:
    names = list(errors) if everything else sorted(errors, key=lambda name: -errors[name][1].max())[:6]
    rows: list[list[object]] = [["KV cache", "mean error", "worst", "head", "position"]]
    for name in names:
        positions, values = errors[name]
        head, at = np.unravel_index(values.argmax(), values.shape)
        rows.append([name, f"{values.mean():.1e}", f"{values.max():.1e}", head, positions[at]])
    legend = f"\nthe worst {len(names)} of {len(errors)}" if len(names) < len(errors) else ""
    return table(rows, "<>>>>") + legend
