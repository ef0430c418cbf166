"""The own errors that a compressed model still has with the reference's weights. Rounding explains none of them.

Rounding would hide a fault in a block's output. So each block of an fp16, int8 or int4 model also runs alone, in f32,
with the reference's weights in place of its own and the outline as its input. A healthy block then has only the error
of f32. This takes one pass over the prompt, no disk, and three times the memory of one block in f32. For SmolLM2 int4
and 897 tokens, that pass is 10 of the diagnosis's 77 seconds, on two shared cores.

  With the reference's weights           Limit for each token  Healthy SmolLM2 int4, 1,309 tokens
  A block is opened                      3.5e-5                2.2e-6 at worst
  A module of an opened block is blamed  5e-4

So one token that is 1% off is named in an int4 matrix whose rounding is 10%. Such a finding is not confirmed: an
experiment takes out a module's fault and its rounding together, and cannot tell which of them mattered.

A constant that has no partner in the reference stays as it is, so each limit is at least 43 times the median error at
the prompt's ends. A second test runs with the model's own weights. It opens a block if five of nine tokens in a row
have three times its usual error, or if one token has 6.5 times the usual errors of its modules together.

In the middle, a fault of a few tokens can still count as rounding - why:
- In a block with a codebook, with quantised activations, or with a weight that has no partner: That rounding stays, so
  only the second test applies.
- In a kernel for compressed weights, or in a device's 16-bit arithmetic: The blocks run on the CPU with f32 weights.
- In the embedding, or in a rotary table of f16: They keep their own rounding, and are judged as at the ends.

The head is not compared in the middle. In an experiment, a block in outline loses its error in the middle only if all
its faulty and rounded modules do. It then loses all of it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ovdebug.checks.precision import F32_AGREEMENT, F32_TYPICAL, SIGMAS
from ovdebug.diagnosis.model.layers.readings import OwnError, Reading
from ovdebug.diagnosis.model.layers.segments import find_segments
from ovdebug.diagnosis.model.layers.survey import Recording
from ovdebug.diagnosis.model.layers.suspects import Verdict
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import Setup
from ovdebug.graph.ir import Graph, block
from ovdebug.graph.layers import Point
from ovdebug.graph.originals import Originals
from ovdebug.models.references import OriginalModel, is_original
from ovdebug.runners.blocks import UnroundedBlocks
from ovdebug.runners.probe import ForwardPass, key

# What is left of rounding, such as that of an f16 epsilon, differs between tokens by far more than a normal error does.
_SPREAD = SIGMAS**2


@dataclass(frozen=True, slots=True, eq=False)
class Unrounded:
    """A point's own error in each token of the prompt, and what is `usual` for it at the prompt's ends."""

    key: str
    own: np.ndarray
    usual: float

    def limit(self, floor: float) -> float:
        return max(floor, _SPREAD * self.usual)

    def excess(self, floor: float) -> float:
        return float(self.own.max()) / self.limit(floor)


def measure_unrounded(
    bench: Bench, setup: Setup, passes: list[ForwardPass], recording: Recording, original: str, blocks: list[str]
) -> list[Unrounded]:
    """The job. `original` is the model that has the weights. Without any `blocks`, it measures all."""
    bench.release()
    graph = Graph.read(bench.export(setup.model).xml)
    originals = Originals(OriginalModel(original) if is_original(original) else bench.export(original))
    runner = UnroundedBlocks(graph, originals, recording.open(), passes)
    segments = find_segments(graph, runner.points)
    meter = OwnError({point: replace(one, quantised=()) for point, one in segments.items()}, ())
    ends: dict[str, list[Point]] = defaultdict(list)
    for point in runner.points:
        name, segment = block(key(point)), segments[point]
        # Outside the blocks, that leaves the last norm.
        is_wanted = (name in blocks or not blocks) if name else segment.sources and not segment.has_weights
        if is_wanted and not segment.spans_blocks:
            ends[name].append(point)
    with np.errstate(all="ignore"):
        for done, points in enumerate(ends.values(), 1):
            runner.run(points, meter)
            bench.advance(done / len(ends))
    readings = [one for one in meter.readings.values() if one.own and one.name == one.key]
    return [Unrounded(one.key, np.array(one.own), _usual(one, *passes[0].middle)) for one in readings]


def off_blocks(measured: Sequence[Unrounded], opened: Sequence[str]) -> list[str]:
    """Return the blocks in outline that have a token beyond f32's usual error, the worst first."""
    worst = sorted(measured, key=lambda one: -one.excess(F32_TYPICAL))
    off = dict.fromkeys(block(one.key) for one in worst if one.excess(F32_TYPICAL) > 1)
    return [name for name in off if name and name not in opened]


def sharpened(verdict: Verdict, measured: Mapping[str, Unrounded]) -> Verdict:
    """Blame a module whose fault is hidden by its rounding, and clear one that only passes on another's rounding."""
    reading = verdict.reading
    if (one := measured.get(reading.name)) is None:
        return verdict
    if not one.excess(F32_AGREEMENT) > 1:
        is_inherited = not reading.traits.weights and not np.array(reading.steps)[verdict.over].any()
        is_cleared = verdict.excess > 1 and is_inherited and one.own.max() <= F32_TYPICAL
        return replace(verdict, excess=0.0) if is_cleared else verdict
    if not reading.traits.has_weights:
        # Its rounded constants are not the cause, and must not excuse it.
        verdict = replace(verdict, reading=replace(reading, traits=replace(reading.traits, constants="f32")))
    if verdict.excess > 1:
        return verdict
    over = np.isin(reading.positions, np.flatnonzero(one.own > one.limit(F32_AGREEMENT)))
    return replace(verdict, excess=one.excess(F32_AGREEMENT), test="token", over=over, unrounded=float(one.own.max()))


def _usual(reading: Reading, begin: int, end: int) -> float:
    """A fault may reach one of the ends, so the better one counts. But a rounded angle grows with the position."""
    medians = np.median(reading.own[:begin]), np.median(reading.own[end:])
    return float(max(medians) if reading.traits.is_rotary else min(medians))
