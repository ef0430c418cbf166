"""What a comparison of two runs left out. Any of it keeps the comparison from passing.

A comparison is incomplete when:

- a recording was killed, or a run or a step is on one side only;
- a file was skipped or refused;
- an output, a file of a plain folder or a layer that the actual side tapped has no partner. The reference may hold more
  layers, and the default of a recording, every layer, asks for none in particular;
- a result goes on beyond the steps that were recorded, or a pattern that was asked for selects nothing;
- both sides have NaN or Inf for logits, or for a whole token. Any NaN on both sides is counted aloud.

`--partial`, or `partial=True`, accepts that, and still lists it. Comparing nothing at all is an error.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ovdebug.checks.comparison import Comparison
from ovdebug.checks.judge import is_logits, plain_name
from ovdebug.tensors.view import View
from ovdebug.text import counted, listing
from ovdebug.traces.event import Run
from ovdebug.traces.patterns import EVERY_LAYER, matches
from ovdebug.traces.runs import returned_more
from ovdebug.traces.trace import Trace

PARTIAL = "--partial, or partial=True, accepts what was not compared."


def only_fed(names: Iterable[str]) -> bool:
    """Whether these are no more than the ids and their bookkeeping, which two runs share whatever they compute."""
    return all(plain_name(name) in ("input_ids", "attention_mask", "position_ids", "beam_idx") for name in names)


def was_requested(name: str, run: Run) -> bool:
    """Whether a tap asked for this layer. The default, every layer there is, asks for none in particular."""
    patterns = {*run.taps} - ({*EVERY_LAYER} if {*EVERY_LAYER} <= {*run.taps} else set())
    return matches(plain_name(name), patterns) or matches(name.partition("#")[0], patterns)


def needs_partner(name: str, kind: str, trace: Trace) -> bool:
    """Outputs do, and so does every file that someone has put in a folder."""
    return kind == "output" or not (trace.whole_run or only_fed([name]))


@dataclass(eq=False)
class Pairing:
    """Of one run. Names are kept in dictionaries for their order."""

    actual: Run
    expected: Trace
    wanted: Callable[[str], bool]
    # Of the actual side: what needs a partner and has none.
    lone: dict[str, None] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    # For each step of the actual side, the reference's tensors that have not been paired, with their kinds.
    _waiting: dict[int, dict[str, str]] = field(default_factory=dict)
    _void: dict[str, None] = field(default_factory=dict)

    def reach(self, step: int) -> None:
        if step not in self._waiting:
            entries = self.expected.entries(step)
            self._waiting[step] = {name: entry.kind for name, entry in entries.items() if self.wanted(name)}

    def pair(self, step: int, partner: str) -> None:
        self._waiting[step].pop(partner, None)

    def note(self, name: str, result: Comparison, width: int, is_infinite: bool) -> None:
        """Take note of a comparison whose rows have `width` values, and of which a whole row may be infinite."""
        lacks_values = result.shared_nans and (is_logits(name) or result.shared_nans >= width)
        if lacks_values or (result and (is_infinite or result.kl == math.inf)):
            self._void[name] = None

    @property
    def only_expected(self) -> list[str]:
        return list(dict.fromkeys(name for names in self._waiting.values() for name in names))

    def gaps(self, parted: bool) -> Iterator[str]:
        """Once the runs have `parted`, which is a difference already, their steps cannot be expected to pair."""
        if not self.expected.complete:
            yield "The recording of expected did not finish."
        ours, theirs = {*self._waiting}, {*self.expected.steps}
        for side, extra in (("actual", ours - theirs), ("expected", theirs - ours)):
            if extra and not parted:
                yield f"Steps only in {side}: {listing(sorted(extra))}"
        if ours == theirs and not parted and returned_more(self.actual, self.expected.run):
            yield "The results go on beyond the steps that were compared."
        missed = {
            name: None
            for names in self._waiting.values()
            for name, kind in names.items()
            if needs_partner(name, kind, self.expected)
        }
        for side, names in (("actual", self.lone), ("expected", missed)):
            if names and not parted:
                yield f"No partner, only in {side}: {listing(list(names))}"
        if self.refused:
            yield f"Not compared: {listing(list(self.refused), 3)}. {next(iter(self.refused.values()))}"
        if self._void:
            first = listing(list(self._void), 1)
            yield f"Both sides have NaN or Inf in place of values, which compares nothing: {first}."


def has_infinite_row(view: View) -> bool:
    if view.element.kind != "float" or not any(np.isinf(values).any() for values in view.chunks()):
        return False
    return bool(np.isinf(np.atleast_1d(view.array())).all(axis=-1).any())


def unmatched(patterns: Iterable[str] | None, names: Iterable[str]) -> Iterator[str]:
    """Say which of the patterns that were asked for have selected nothing that was compared."""
    known = {spelling for name in names for spelling in (name, plain_name(name))}
    if idle := [one for one in patterns or () if not any(matches(name, [one]) for name in known)]:
        yield f"Nothing was compared for {listing(idle)}."


def shared_nans(results: Iterable[Comparison]) -> str | None:
    """Count aloud the NaN that both sides have, which no comparison holds against them."""
    counts = [result.shared_nans for result in results if result.shared_nans]
    return f"!! {sum(counts):,} NaN on both sides, in {counted(len(counts), 'tensor')}" if counts else None
