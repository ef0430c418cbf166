"""Telling which rows of a batch belong to which sequence, under either attention backend."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from ovdebug.traces.event import Rows

# The scheduler's own inputs. GenAI fills them in a model that declares them.
PAGED_INPUTS = ("past_lens", "subsequence_begins", "block_indices", "block_indices_begins")
Inputs = Mapping[str, np.ndarray]


@dataclass(slots=True)
class Slot:
    """One sequence's share of a call: the tokens `start:stop` of a batch row, or of all rows under paged attention."""

    rows: Rows
    step: int
    row: int | None
    start: int
    stop: int

    def cut(self, array: np.ndarray, token_axis: int | None, width: int) -> np.ndarray:
        """Return a view of this sequence's part of a value, as [1, tokens, ...]. A batch row has `width` tokens."""
        if token_axis is None:
            return array
        if token_axis == 0:
            offset = (self.row or 0) * width
            return array[offset + self.start : offset + self.stop][None]
        if self.row is None:
            return array[self.start : self.stop].swapaxes(0, token_axis)
        row = array[self.row : self.row + 1] if len(array) > 1 else array
        return row[(slice(None),) * token_axis + (slice(self.start, self.stop),)]


class Tracker(Protocol):
    def slots(self, inputs: Inputs) -> list[Slot]: ...


class PaddedTracker:
    """SDPA: one row a sequence, padded to one length. `beam_idx` says which earlier row each continues."""

    def __init__(self, start_token: int | None = None, detects_language: bool = False) -> None:
        self._previous: list[Slot] = []
        self._sequences = 0
        # Whisper's decoder has no mask, and starts afresh for each 30 seconds of sound.
        self._start_token, self._detects_language = start_token, detects_language

    def slots(self, inputs: Inputs) -> list[Slot]:
        ids = inputs.get("input_ids")
        batch, width = (inputs["inputs_embeds"] if ids is None else ids).shape[:2]
        mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
        lone_start = ids is not None and width == 1 and ids[0, 0] == self._start_token
        fresh = not self._previous or "beam_idx" not in inputs or (mask is None and (width > 1 or lone_start))
        parents = [] if fresh else [self._previous[row] for row in inputs["beam_idx"].tolist()]
        sequences = [parent.rows.sequence for parent in parents]
        slots = []
        for row in range(batch):
            real = np.flatnonzero(mask[row, -width:]) if mask is not None else np.arange(width)
            start, stop = (int(real[0]), int(real[-1]) + 1) if real.size else (0, 0)
            if positions is not None and positions.ndim == 2:
                where = positions[row, start:stop].tolist()
            elif mask is not None:
                where = range(int(mask[row].sum()) - (stop - start), int(mask[row].sum()))
            else:
                first = 0 if fresh else (parents[row].rows.positions or (0,))[-1] + 1
                where = range(first, first + width)
            rows = Rows(
                self._sequences + row, tuple(where), None if ids is None else tuple(ids[row, start:stop].tolist())
            )
            if lone_start and self._detects_language:
                rows = replace(rows, sequence=None, beam=row)
            elif not fresh:
                forked = parents[row].rows.beam is not None or sequences.count(sequences[row]) > 1
                beam, parent = (row, int(inputs["beam_idx"][row])) if forked else (None, None)
                rows = replace(rows, sequence=sequences[row], beam=beam, parent_beam=parent)
            slots.append(Slot(rows, 0 if fresh else parents[row].step + 1, row, start, stop))
        if fresh:
            self._sequences += sum(slot.rows.sequence is not None for slot in slots)
        self._previous = slots
        return slots


@dataclass(slots=True, eq=False)
class _Live:
    sequence: int | None
    length: int = 0
    step: int = -1
    blocks: tuple[int, ...] = ()


class PagedTracker:
    """Paged attention: all sequences in one row, in slots that shift when one ends.

    A slot is recognised by how many tokens it has cached and, among equals, by the cache blocks that it owns.
    """

    def __init__(self) -> None:
        self._live: list[_Live] = []
        self._sequences = 0

    def slots(self, inputs: Inputs) -> list[Slot]:
        pasts, begins, blocks, block_begins = (inputs[name].reshape(-1).tolist() for name in PAGED_INPUTS)
        owned = [tuple(blocks[block_begins[i] : block_begins[i + 1]]) for i in range(len(pasts))]
        found = [self._continued(past, own) for past, own in zip(pasts, owned, strict=True)]
        ids, positions = inputs.get("input_ids"), inputs.get("position_ids")
        slots, live = [], []
        for index, (past, candidates) in enumerate(zip(pasts, found, strict=True)):
            start, stop = begins[index], begins[index + 1]
            if not candidates:
                one = _Live(self._sequences)
                self._sequences += 1
            else:
                # Slots that share a forerunner are beams, whose ancestry the scheduler keeps to itself.
                known = len(candidates) == 1 and sum(candidates[0] in other for other in found) == 1
                one = _Live(candidates[0].sequence if known else None, step=candidates[0].step)
            one.length, one.step, one.blocks = past + stop - start, one.step + 1, owned[index]
            plain = positions is not None and positions.size == begins[-1]
            where = (
                positions.reshape(-1)[start:stop].tolist()
                if plain and positions is not None
                else range(past, one.length)
            )
            tokens = None if ids is None else tuple(ids.reshape(-1)[start:stop].tolist())
            rows = Rows(one.sequence, tuple(where), tokens, beam=index if one.sequence is None else None)
            slots.append(Slot(rows, one.step, None, start, stop))
            live.append(one)
        # A sequence that the scheduler left out of this call may come back, unless its blocks have gone to another.
        taken = {block for own in owned for block in own}
        continued = [one for candidates in found for one in candidates]
        self._live = live + [one for one in self._live if one not in continued and one.blocks[-1] not in taken]
        return slots

    def _continued(self, past: int, blocks: tuple[int, ...]) -> list[_Live]:
        if not past:
            return []
        same_length = [one for one in self._live if one.length == past]
        same_blocks = [one for one in same_length if one.blocks == blocks[: len(one.blocks)]]
        # Eviction shortens a sequence in the cache, but never takes its first block or its last.
        shortened = [one for one in self._live if past < one.length and {one.blocks[0], one.blocks[-1]} <= {*blocks}]
        return same_blocks or shortened or same_length
