"""Modules whose edge the reference draws elsewhere, as another version of transformers may.

Such a value is off, and so is the next, which gets the reference's value in its place. The test is to leave it
unpaired, so that the next one is judged on both.
"""

from collections.abc import Sequence

from ovdebug.diagnosis.model.layers.suspects import Verdict
from ovdebug.graph.ir import role


def find_edges(verdicts: Sequence[Verdict]) -> dict[str, set[str]]:
    """Return the keys of the values that are worth the test, each with those of all that read it."""
    off = {verdict.reading.key for verdict in verdicts if verdict.excess > 1}
    readers: dict[str, set[str]] = {}
    for verdict in verdicts:
        for source in verdict.reading.traits.sources:
            readers.setdefault(source, set()).add(verdict.reading.key)
    edges = {key: ends for key, ends in readers.items() if key in off and ends & off}
    return {key: ends for key, ends in edges.items() if not any(key in others for others in edges.values())}


def moved(edges: dict[str, set[str]], verdicts: Sequence[Verdict]) -> set[str]:
    """Return those whose readers are right without them, and the same places of other blocks, where a fault may be."""
    right = {one.reading.key for one in verdicts} - {one.reading.key for one in verdicts if one.excess > 1}
    roles = {role(key) for key, ends in edges.items() if ends <= right}
    return {key for key in edges if role(key) in roles}
