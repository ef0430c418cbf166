"""Modules that trade a scale, as AWQ makes them: each is off alone, and together they are right.

The test is to leave the first one's values in place, so that the second is judged on both.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ovdebug.diagnosis.model.layers.suspects import Verdict
from ovdebug.graph.weight_check import WeightVerdict


@dataclass(frozen=True)
class Trade:
    """The keys of the points that keep their own values, and of those that must then be right."""

    passed: frozenset[str]
    ends: frozenset[str]


def find_trades(verdicts: Sequence[Verdict], weights: Sequence[WeightVerdict]) -> list[Trade]:
    """Return the trades that are worth a test. The weights themselves may show that one has a scale too many."""
    first = {verdict.reading.key: verdict for verdict in reversed(verdicts)}
    traits = {key: verdict.reading.traits for key, verdict in first.items()}
    rescaled = {one.module for one in weights if one.status == "rescaled"}
    off = {key for key, verdict in first.items() if verdict.excess > 1 or verdict.reading.module in rescaled}
    readers: dict[str, list[str]] = {}
    for key, own in traits.items():
        for source in own.scaled_by:
            readers.setdefault(source, []).append(key)
    trades = []
    for start in off:
        passed, ends, pending = set(), set(), [start]
        while pending:
            passed.add(key := pending.pop())
            ends |= {reader for reader in readers.get(key, ()) if traits[reader].has_weights}
            pending += [reader for reader in readers.get(key, ()) if not traits[reader].has_weights]
        if ends and (ends & off or traits[start].storage):
            trades.append(Trade(frozenset(passed), frozenset(ends)))
    for key, own in traits.items():
        # Two factors of a product, such as queries and keys. Rounded ones would leave too much to tell.
        factors = {source for source in own.sources if source in off and not traits[source].storage}
        if len(factors) > 1 and not own.has_weights:
            trades.append(Trade(frozenset(factors), frozenset([key])))
    unsound = {one.module for one in weights if one.status == "wrong" and one.partners}
    return [one for one in trades if not any(first[key].reading.module in unsound for key in one.passed | one.ends)]


def holding(trades: Sequence[Trade], verdicts: Sequence[Verdict]) -> list[Trade]:
    """Return the trades whose ends are right, with all of them in place. An end may itself begin another."""
    failed = {verdict.reading.key for verdict in verdicts if verdict.excess > 1}
    while broken := [trade for trade in trades if trade.ends & failed]:
        failed |= {key for trade in broken for key in trade.passed}
        trades = [trade for trade in trades if trade not in broken]
    return list(trades)
