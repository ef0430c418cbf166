"""What a stepper has fed to its decoder, so that the cache can be taken back to any step."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ovdebug.checks.judge import is_whole_state
from ovdebug.graph.language import fed_length
from ovdebug.graph.layers import Point
from ovdebug.runners.decoder import Decoder

# A quantised cache is rounded again when it is cut short. Up to this many steps are replayed instead, which is exact.
_REPLAY_LIMIT = 128


class FedPass(NamedTuple):
    """A step's inputs and, where going back must replay it, what hooks assigned to layers and to states."""

    feed: dict[str, np.ndarray]
    layers: dict[Point, np.ndarray]
    states: dict[str, np.ndarray]


class History:
    """The passes of one sequence. `assigned_at` is the first step in or after which anything was assigned."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.passes: list[FedPass] = []
        self.assigned_at: int | None = None
        # What `assign_cache` replaced after each step, for when that step is undone.
        self._overwritten: dict[int, dict[str, np.ndarray]] = {}

    def note_assignment(self, step: int) -> None:
        if self.assigned_at is None:
            self.assigned_at = step

    def assign_cache(self, name: str, old: np.ndarray, new: np.ndarray) -> None:
        """Replace a part of the cache, for all tokens, after the last pass."""
        self.note_assignment(last := len(self.passes) - 1)
        if self._decoder.can_truncate:
            self._overwritten.setdefault(last, {}).setdefault(name, old.copy())
        else:
            self.passes[last].states[name] = new
        self._decoder.set_cache(name, new)

    def set_state(self, name: str, cached: np.ndarray, new: np.ndarray) -> None:
        """Replace a whole state, or the last tokens of a cache."""
        earlier = [] if is_whole_state(name) else [cached[:, :, : cached.shape[2] - new.shape[2]]]
        self._decoder.set_cache(name, np.concatenate([*earlier, new], axis=2))

    def go_back_to(self, steps: int) -> None:
        """Leave the cache as it was after so many steps."""
        decoder = self._decoder
        del self.passes[steps:]
        if self.assigned_at is not None and self.assigned_at >= steps:
            self.assigned_at = None
        undone = [self._overwritten.pop(step) for step in sorted(self._overwritten, reverse=True) if step >= steps]
        is_worth_replaying = self.assigned_at is None and steps <= _REPLAY_LIMIT
        if not (decoder.truncates_exactly or (decoder.can_truncate and not is_worth_replaying)):
            self._replay()
            return
        decoder.truncate(sum(fed_length(one.feed) for one in self.passes))
        for overwritten in undone if steps else ():
            for name, values in overwritten.items():
                decoder.set_cache(name, values[:, :, : decoder.length])

    def _replay(self) -> None:
        self._decoder.truncate(0)
        for one in self.passes:
            self._decoder.forward(one.feed, partial(_assigned, one) if one.layers else None)
            for name, cached in self._decoder.cache([*one.states]).items() if one.states else ():
                self.set_state(name, cached, one.states[name])


def _assigned(one: FedPass, point: Point, _: np.ndarray) -> np.ndarray | None:
    return one.layers.get(point)
