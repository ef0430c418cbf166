"""One inference of a language model, as a case holds it: what it was fed, and the top of its logits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

# For `kept`: the state holds something that the case does not have.
UNKNOWN = -1
_TOP = 16


@dataclass(frozen=True, eq=False)
class Top:
    """The likeliest tokens after one sequence, best first. In a batch, `total` is the log of the softmax's sum."""

    ids: list[int]
    logits: np.ndarray
    total: float = 0.0


@dataclass(frozen=True, eq=False)
class Feed:
    """An input that the model lacks is None. Before the pass, the state is cut to `kept` tokens, if that is set."""

    ids: np.ndarray
    mask: np.ndarray | None
    positions: np.ndarray | None
    beams: np.ndarray | None
    kept: int | None

    @property
    def inputs(self) -> dict[str, np.ndarray]:
        named = {"attention_mask": self.mask, "position_ids": self.positions, "beam_idx": self.beams}
        return {"input_ids": self.ids} | {name: values for name, values in named.items() if values is not None}


@dataclass(frozen=True, eq=False)
class Pass:
    """`tops` are each row's, at its last token that the mask shows. `best` has the likeliest token of every column.

    Without `tops` or an `error`, the process ended in it.
    """

    feed: Feed
    request: int
    line: str | None
    tops: list[Top]
    best: np.ndarray | None
    error: str | None

    @classmethod
    def read(cls, item: Mapping[str, Any]) -> "Pass":
        """Raise ValueError, TypeError or KeyError for one that is damaged."""
        ids, positions, beams, best = (
            None if item.get(key) is None else np.array(item[key], np.int64)
            for key in ("ids", "positions", "beams", "best")
        )
        if ids is None or ids.ndim != 2 or (best is not None and best.shape != ids.shape):
            raise ValueError("a pass has no rows of ids")
        mask = None if item["mask"] is None else np.ones(item["mask"], np.int8)
        for row, start, stop in item["hidden"]:
            assert mask is not None
            mask[row, start:stop] = 0
        # None stands for a value that is not finite, and becomes NaN.
        rows = zip(item.get("top", ()), item.get("logits", ()), item.get("totals", ()), strict=True)
        tops = [Top([*map(int, top)], np.array(logits, float), float(total or 0)) for top, logits, total in rows]
        feed = Feed(ids, mask, positions, beams, None if item["kept"] is None else int(item["kept"]))
        line, error = (item.get(key) and str(item[key]) for key in ("line", "error"))
        return cls(feed, int(item["request"]), line, tops if len(tops) == len(ids) else [], best, error)


def describe_inputs(feed: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """A mask is its shape, and the runs of zeros that it has in each row."""
    mask, hidden = feed.get("attention_mask"), list[list[int]]()
    if mask is not None and not mask.all():
        rows, edges = np.nonzero(np.diff(mask == 0, prepend=False, append=False))
        hidden = np.stack([rows[::2], edges[::2], edges[1::2]], axis=1).tolist()
    names = {"ids": "input_ids", "positions": "position_ids", "beams": "beam_idx"}
    listed = {key: feed[name].tolist() if name in feed else None for key, name in names.items()}
    return listed | {"mask": None if mask is None else [*mask.shape], "hidden": hidden}


def starts_anew(fed: Mapping[str, Any]) -> bool:
    """Whether several tokens come with a mask that has no room for any before them."""
    count = len(fed["ids"][0]) if fed["ids"] else 0
    return count > 1 and fed["mask"] is not None and fed["mask"][1] == count


def describe_logits(logits: Any, fed: Mapping[str, Any]) -> dict[str, Any]:
    count, columns = len(fed["ids"][0]), [-1] * len(logits)
    is_whole = logits.shape[1] == count > 1
    for row, start, stop in fed["hidden"] if is_whole else ():
        if stop == fed["mask"][1] and stop - start < count and row < len(columns):
            columns[row] = start - stop - 1
    last = logits[range(len(logits)), columns].astype(np.float32, copy=False)
    top = np.sort(np.argpartition(last, -min(_TOP, last.shape[1]))[:, -_TOP:])
    top = np.take_along_axis(top, np.argsort(-np.take_along_axis(last, top, 1), kind="stable"), 1)
    values, totals = np.take_along_axis(last, top, 1), np.zeros(len(last))
    if len(last) > 1:
        with np.errstate(all="ignore"):
            totals = values[:, 0] + np.log(np.exp(last - values[:, :1]).sum(axis=1))
    return {
        "top": top.tolist(),
        "logits": _finite(values),
        "totals": _finite(totals),
        "best": logits.argmax(axis=-1).tolist() if is_whole else None,
    }


def _finite(values: np.ndarray) -> list[Any]:
    return (values if np.isfinite(values).all() else np.where(np.isfinite(values), values, np.array(None))).tolist()
