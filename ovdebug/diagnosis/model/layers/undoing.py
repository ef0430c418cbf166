"""The probe's job for experiments: a plain replay with some modules' own errors taken out.

Unlike the reference's values, that hides nothing: an error from further up still passes through such a module.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from ovdebug.diagnosis.model.layers.survey import Recording
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import Setup
from ovdebug.experiments.documents import digest
from ovdebug.experiments.probes import advancing, open_probe
from ovdebug.formats.safetensors import Archive, write_arrays
from ovdebug.graph.layers import Point
from ovdebug.runners.probe import Expected, ForwardPass, Probe, key, outermost


def replay_undoing(
    bench: Bench,
    setup: Setup,
    passes: list[ForwardPass],
    recording: Recording,
    cut: set[str],
    kept: dict[str, float],
    kept_in_outline: dict[str, float],
) -> list[np.ndarray]:
    """`cut` are the points at which own errors are measured. `kept` has the share that stays of those to take out.

    What stays gets random signs, which makes it an error of that size that points nowhere, as rounding's does.
    `kept_in_outline` is the same for a long prompt's middle.
    """
    probe, folder = open_probe(bench, setup), bench.scratch / f"errors-{digest((setup, passes, recording, cut))[:16]}"
    replays = 1 if folder.is_dir() else 2
    if not folder.is_dir():
        for earlier in bench.scratch.glob("errors-*/*"):
            earlier.unlink()
        for earlier in bench.scratch.glob("errors-*"):
            earlier.rmdir()
        _write_errors(probe, passes, recording, cut, folder, advancing(bench, passes, 0, 2))

    def shifts(number: int) -> dict[str, np.ndarray]:
        archive = Archive(folder / f"{number}.safetensors")
        shares = kept_in_outline if passes[number].in_outline else kept
        errors = {name: archive.view(name).array() for name in archive.names if name in shares}
        return {name: error * (shares[name] * _signs(error.shape[-1:]) - 1) for name, error in errors.items()}

    return probe.run(passes, recording.open(), shifts=shifts, after=advancing(bench, passes, replays - 1, replays))


def _write_errors(
    probe: Probe,
    passes: list[ForwardPass],
    recording: Recording,
    cut: set[str],
    folder: Path,
    advance: Callable[[int], None],
) -> None:
    errors: dict[str, np.ndarray] = {}
    (partial := folder.with_name(f"{folder.name}-partial")).mkdir()

    def note(_: ForwardPass, known: Expected, point: Point, values: np.ndarray) -> None:
        if key(point) in cut and point in known and (expected := outermost(known[point])).shape == values.shape:
            with np.errstate(all="ignore"):
                error = values.astype(np.float32) - expected
            errors[key(point)] = np.where(np.isfinite(error), error, np.float32(0))

    def write(number: int) -> None:
        write_arrays(partial / f"{number}.safetensors", errors)
        errors.clear()
        advance(number)

    probe.run(passes, recording.open(), cut, note, after=write)
    partial.rename(folder)


def _signs(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), shape)
