"""From what a script has fed one request, pass by pass, to the sequences that it meant and where it slipped."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ovdebug.cases.passes import UNKNOWN, Feed, Pass, Top
from ovdebug.subjects import beams
from ovdebug.subjects.replies import Misfed, Misread, Seen, Slip

# Of one call. Each costs an experiment, and the first that matters ends the search.
_MOST_MISTAKES = 6
# A sampler may well take one of the likeliest few.
_LIKELY = 3

Wrong = dict[str, tuple[list[int], list[int]]]


@dataclass
class Row:
    """`shown` says of each column of the cache whether it is one of the `tokens`, or padding.

    `seen` and `choices` count tokens. `start` is where the prompt ends, and `prompt` tells it from the other rows'.
    """

    prompt: int
    tokens: list[int] = field(default_factory=list)
    shown: list[bool] = field(default_factory=list)
    seen: dict[int, Seen] = field(default_factory=dict)
    choices: list[int] = field(default_factory=list)
    start: int | None = None
    # By how much its positions are ahead of the count of its tokens.
    offset: int = 0
    is_padded_right: bool = False

    @property
    def top(self) -> Top | None:
        return seen.top if (seen := self.seen.get(len(self.tokens))) else None

    def copy(self) -> "Row":
        return replace(self, tokens=[*self.tokens], shown=[*self.shown], seen={**self.seen}, choices=[*self.choices])

    def keep(self, shown: list[bool]) -> None:
        """Forget the last tokens."""
        self.shown, count = shown, sum(shown)
        del self.tokens[count:]
        self.seen = {at: one for at, one in self.seen.items() if at <= count}
        self.choices = [at for at in self.choices if at < count]


@dataclass
class Reading:
    """One call's passes. `feeds` begin where the state was last empty. If it `is_lost`, what that held is not known."""

    rows: list[Row] = field(default_factory=list)
    feeds: list[Feed] = field(default_factory=list)
    mistakes: list[Misfed | Misread] = field(default_factory=list)
    error: str | None = None
    is_lost: bool = False
    is_state_assumed: bool = False


class LoopReader:
    """Follows one request through its calls."""

    def __init__(self) -> None:
        self._rows: list[Row] = []
        self._right: list[Feed] = []
        self._last: Pass | None = None
        self._reading = Reading()

    def read(self, passes: Sequence[Pass], reads_last_column: bool) -> Reading:
        """`reads_last_column` is for a caller that is known to take its logits from there, as transformers does."""
        if is_cut_off := self.is_cut_off(passes):
            passes = [replace(passes[0], feed=replace(passes[0].feed, kept=None)), *passes[1:]]
        before, kept = self._reading, passes[0].feed.kept
        reading = (
            Reading() if kept == 0 else Reading([], [*before.feeds], [], None, before.is_lost, before.is_state_assumed)
        )
        self._reading, self._rows = reading, [] if kept == 0 else [one.copy() for one in self._rows]
        searched, doubtful, is_greedy = beams.of_a_beam_search(passes), list[Misread](), True
        for number, one in enumerate(passes):
            self._cut(one.feed)
            if reading.is_lost:
                continue
            last, chosen = self._last, self._take(one, searched.get(number), not number, is_cut_off and not number)
            for parent, row, token in chosen if last else ():
                assert last is not None
                if row.top and token != row.top.ids[0]:
                    misread = self._misread(last, parent, row, token)
                    doubtful += [misread] if misread else []
                    is_greedy &= misread is not None
            if reads_last_column and not number:
                reading.mistakes += self._of_right_padding(one)
            reading.error = reading.error or one.error
            reading.is_lost, self._last = not one.tops, one
        is_unread = reading.is_lost and not reading.error and bool(passes[-1].tops or not self._rows)
        reading.mistakes += doubtful[:1] if is_greedy and not reads_last_column else []
        reading.mistakes.sort(key=lambda one: (len(one.tokens), isinstance(one, Misfed)))
        reading.rows = [] if is_unread else [*reading.rows, *self._rows]
        return reading

    def is_cut_off(self, passes: Sequence[Pass]) -> bool:
        """Whether a call is only the next token of the last one, fed to an empty state."""
        feed = passes[0].feed
        if feed.kept != 0 or feed.ids.shape != (len(self._rows), 1):
            return False
        is_later = (feed.mask is not None and feed.mask.shape[-1] > 1) or (
            feed.positions is not None and feed.positions.any()
        )
        return all(map(_is_likely, feed.ids[:, 0], self._rows)) if len(passes) == 1 and not is_later else bool(is_later)

    def _cut(self, feed: Feed) -> None:
        reading, count, width = self._reading, feed.ids.shape[1], len(self._rows[0].shown) if self._rows else 0
        if feed.kept == 0 or (feed.kept == UNKNOWN and feed.mask is not None and feed.mask.shape[-1] == count):
            reading.is_lost, reading.is_state_assumed = False, feed.kept == UNKNOWN
        elif feed.kept is not None:
            reading.is_lost |= not 0 < feed.kept <= width
            reading.is_state_assumed = True
            for row in self._rows:
                row.keep(row.shown[: feed.kept])

    def _take(
        self, one: Pass, searched: list[int] | None, is_first: bool, is_cut_off: bool
    ) -> list[tuple[int, Row, int]]:
        """Add a pass to the rows. Return each token that was chosen, after its parent's index and that row."""
        feed, reading, earlier = one.feed, self._reading, self._rows
        count, cached = feed.ids.shape[1], len(earlier[0].shown) if earlier else 0
        shown = _new_columns(feed)
        new = [ids[own].tolist() for ids, own in zip(feed.ids, shown, strict=True)]
        is_emptied = feed.kept in (0, UNKNOWN)
        repeats = len(new) == len(earlier) and count > 1 and all(map(_goes_on_from, new, earlier))
        slip = None if is_emptied or not earlier else Slip.FED_AGAIN if repeats else _without_reset(feed, earlier)
        wrong: Wrong = {}
        if is_emptied or slip or not earlier:
            parents = [*range(len(new))]
            if repeats and not is_first and all(len(x) == len(y.tokens) + 1 for x, y in zip(new, earlier, strict=True)):
                rows = [replace(row.copy(), shown=[], offset=0) for row in earlier]
                new = [tokens[-1:] for tokens in new]
            else:
                reading.rows += [] if is_first else earlier
                rows = [Row(new.index(tokens)) for tokens in new]
            self._right = []
        else:
            parents = self._parents(feed, searched, wrong)
            left = {earlier[parent].prompt for parent in parents}
            reading.rows += [row for row in earlier if row.prompt not in left]
            rows = earlier if parents == [*range(len(earlier))] else [earlier[parent].copy() for parent in parents]
            _take_back(feed, rows)
        chosen = [
            (parent, replace(row, tokens=[*row.tokens]), tokens[0])
            for parent, row, tokens in zip(parents, rows, new, strict=True)
            if len(tokens) == 1 and row.tokens
        ]
        right, row = self._extend(feed, rows, new, shown, wrong)
        self._rows = rows
        self._right.append(replace(right, beams=None if feed.beams is None else np.array(parents)))
        reading.feeds.append(replace(feed, kept=0) if is_emptied or is_cut_off else feed)
        slip = Slip.RESET_IN_REPLY if is_cut_off else slip
        for index, own in enumerate(rows):
            seen = Seen(one.tops[index] if one.tops else None, len(reading.feeds), index)
            own.seen |= {len(own.tokens): seen} if new[index] else {}
        if "beam_idx" in wrong:
            row = next((at for at, pair in enumerate(zip(*wrong["beam_idx"], strict=False)) if pair[0] != pair[1]), 0)
        if (slip or wrong) and rows[row].tokens and len(reading.mistakes) < _MOST_MISTAKES:
            is_padding = rows[row].is_padded_right and "position_ids" in wrong
            slip = slip or (Slip.RIGHT_PADDING if is_padding else Slip.INPUTS)
            seen = Seen(one.tops[row] if one.tops else None, len(reading.feeds), row)
            facts = [*rows[row].tokens], seen, (*self._right,), wrong, cached, one.error
            reading.mistakes.append(Misfed(slip, one.line, *facts))
        return chosen

    def _parents(self, feed: Feed, searched: list[int] | None, wrong: Wrong) -> list[int]:
        rows, (count, width) = self._rows, feed.ids.shape
        in_order = [min(index, len(rows) - 1) for index in range(count)]
        given = in_order if feed.beams is None else feed.beams.reshape(-1).tolist()
        parents = given if len(given) == count and all(0 <= one < len(rows) for one in given) else in_order
        if searched:
            parents = searched
        elif width == 1 and count > 1 and feed.beams is not None:
            tops, prompts = [row.top for row in rows], [row.prompt for row in rows]
            parents = beams.of_a_batch(feed.ids[:, 0].tolist(), parents, tops, prompts)
        if parents != given:
            wrong["beam_idx"] = given, parents
        return parents

    def _extend(
        self, feed: Feed, rows: list[Row], new: list[list[int]], shown: np.ndarray, wrong: Wrong
    ) -> tuple[Feed, int]:
        """Append the tokens. Return the pass as it should be, and a row in which it is wrong."""
        positions, blamed = np.zeros(feed.ids.shape, np.int64), 0
        given = _fitted(feed.positions, feed.ids.shape)
        for index, (row, tokens, own) in enumerate(zip(rows, new, shown, strict=True)):
            positions[index] = np.maximum(sum(row.shown) + own.cumsum() - 1, 0)
            if len(tokens) == 1 and row.tokens:
                row.start = row.start or len(row.tokens)
                row.choices.append(len(row.tokens))
            row.tokens += tokens
            row.shown += own.tolist()
            row.is_padded_right |= bool(own.any() and not own[-1])
            if feed.positions is None or not tokens:
                continue
            offsets = None if given is None else (given[index] - positions[index])[own]
            if "position_ids" not in wrong and (offsets is None or (offsets != row.offset).any()):
                got = feed.positions.reshape(-1) if given is None else given[index][own]
                wrong["position_ids"], blamed = (got.tolist(), positions[index][own].tolist()), index
            row.offset = row.offset if offsets is None else int(offsets[-1])
        mask = None if feed.mask is None else np.array([row.shown for row in rows], np.int8)
        if feed.mask is not None and mask is not None:
            if (fitted := _fitted(feed.mask, mask.shape)) is None:
                wrong["attention_mask"] = [*feed.mask.shape], [*mask.shape]
            elif (differing := np.flatnonzero((fitted != mask).any(axis=1))).size:
                blamed = int(differing[0])
                wrong["attention_mask values"] = fitted[blamed].tolist(), mask[blamed].tolist()
        kept = 0 if not self._right else feed.kept
        return Feed(feed.ids, mask, None if feed.positions is None else positions, feed.beams, kept), blamed

    def _misread(self, last: Pass, parent: int, row: Row, token: int) -> Misread | None:
        """Whether a token that is not its row's best is the best of a place that a script may read by mistake."""
        assert row.top is not None
        places = {(0, -1): last.tops[0].ids[0]} if parent and last.tops else {}
        if last.best is not None:
            columns = [-1] if row.is_padded_right else [0, -2]
            places = {(parent, column): int(last.best[parent, column]) for column in columns} | places
        if (place := next((at for at, best in places.items() if best == token), None)) is None:
            return None
        is_padding = row.is_padded_right and place == (parent, -1)
        if token in row.top.ids[:_LIKELY] and not is_padding and row.top.logits[0] - row.top.logits[_LIKELY - 1] < 1:
            return None
        slip = Slip.RIGHT_PADDING if is_padding else Slip.WRONG_ROW
        return Misread(slip, last.line, row.tokens, token, row.top.ids[0], place)

    def _of_right_padding(self, one: Pass) -> list[Misread]:
        padded = [(at, row) for at, row in enumerate(self._rows) if row.is_padded_right and row.top]
        found = [
            Misread(Slip.RIGHT_PADDING, one.line, [*row.tokens], int(one.best[at, -1]), row.top.ids[0], (at, -1))
            for at, row in padded
            if one.best is not None and row.top
        ]
        return sorted(found, key=lambda one: one.took == one.best)[:1]


def _fitted(values: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray | None:
    """One row may stand for all."""
    fits = values is not None and values.shape in (shape, (1, shape[1]))
    return np.broadcast_to(values, shape) if fits and values is not None else None


def _new_columns(feed: Feed) -> np.ndarray:
    """Return which of a pass's ids are tokens. A mask that hides them all, or is too short to tell, is wrong."""
    count = feed.ids.shape[1]
    given = _fitted(feed.mask[:, -count:], feed.ids.shape) if feed.mask is not None and feed.mask.ndim == 2 else None
    return given != 0 if given is not None and given.any() else np.ones(feed.ids.shape, bool)


def _goes_on_from(tokens: list[int], row: Row) -> bool:
    return len(tokens) > len(row.tokens) > 0 and tokens[: len(row.tokens)] == row.tokens


def _is_likely(token: int, row: Row) -> bool:
    return row.top is not None and token in row.top.ids[:_LIKELY]


def _without_reset(feed: Feed, earlier: list[Row]) -> Slip | None:
    """Tokens are a new prompt if they are numbered from the start, no mask says otherwise, and none was just chosen."""
    count = feed.ids.shape[1]
    from_start = feed.positions is None or (feed.positions.size and feed.positions.min() <= 1)
    is_alone = feed.positions is not None if feed.mask is None else feed.mask.shape[-1] == count
    # After a whole prompt, a lone token is a sample.
    is_prompt = count > 1 or all(row.start == 1 and not _is_likely(feed.ids[0, 0], row) for row in earlier)
    return Slip.NOT_RESET if is_prompt and from_start and is_alone else None


def _take_back(feed: Feed, rows: list[Row]) -> None:
    """A mask may hide the last tokens of the cache, to undo them."""
    cached = len(rows[0].shown)
    mask = _fitted(feed.mask, (len(rows), cached + feed.ids.shape[1]))
    for row, own in zip(rows, () if mask is None else mask[:, :cached] != 0, strict=False):
        if 0 < (count := int(own.sum())) < len(row.tokens):
            kept = np.array(row.shown) & (np.cumsum(row.shown) <= count)
            if (own == kept).all():
                row.keep(kept.tolist())
