"""The lines that a recording appends as it goes, so that a step costs the same however many came before it.

A recording has format 2 while it lasts, and keeps it if it is killed. Every later ovdebug opens it. It differs from
version 1 in one thing: the manifest has no `runs` and `steps`, which are in `journal.jsonl`. A step then costs the same
however many came before it. Closing moves both into the manifest, and removes the journal.

Each line of the journal is a JSON object. Apply the lines in order, and their keys in the order below. Ignore a last
line that has no newline.

The keys:
- `run`: The number of the run that the line is about. The other keys are optional.
- `set`: New values for keys of that run. Its first line has them all, but for `sequences`, which starts empty.
- `prompts`: The `prompt_ids` of each sequence that is added.
- `tokens`: By a sequence's index, the tokens that it has taken since: `{"0": [7]}`.
- `step`, `files`: Files that are whole, to be added to that step.

A step's token is chosen after the step is written, so it comes with the next step's first events. A run that is killed
before those lacks that one token.
"""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ovdebug.files import writing
from ovdebug.traces.event import Run, Tokens

Line = dict[str, Any]


@dataclass(slots=True)
class _Written:
    """A run as the lines so far describe it. `facts` is JSON, which a later change to the run cannot reach."""

    facts: str = "{}"
    sequences: list[Tokens] = field(default_factory=list)


class Journal:
    """Starts an empty file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._length = 0
        self._written: dict[int, _Written] = {}
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"")

    def note(self, number: int, run: Run, step: int | None = None, files: Sequence[str] = ()) -> None:
        """Append what is new in a run, if anything is, and the files of a step that has finished."""
        before = self._written.get(number, _Written())
        now = _Written(
            json.dumps(facts_of(run), default=str), [Tokens([*one.prompt_ids], [*one.tokens]) for one in run.sequences]
        )
        line = _changes(before, now) | ({"step": step, "files": files} if files else {})
        if line:
            self._append(json.dumps({"run": number} | line, default=str).encode() + b"\n")
            self._written[number] = now

    def _append(self, line: bytes) -> None:
        with writing(self._path), self._path.open("r+b") as file:
            file.seek(self._length)  # Over the piece of a line that a full disk may have left.
            file.write(line)
        self._length += len(line)


def facts_of(run: Run) -> dict[str, Any]:
    """Return all that a trace says of a run, but for its number and its sequences."""
    facts = {key: getattr(run, key) for key in Run.__slots__ if key not in ("number", "sequences")}
    for key in ("properties", "generation"):
        # Strict JSON has no Infinity.
        facts[key] = {k: str(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in facts[key].items()}
    return facts


def replay(content: bytes) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the `runs` and the `steps` of a manifest. A last line without its end was never finished."""
    runs: dict[int, dict[str, Any]] = {}
    steps: dict[tuple[int, int], list[str]] = {}
    for line in map(json.loads, content.split(b"\n")[:-1]):
        run = runs.setdefault(line["run"], {"number": line["run"], "sequences": []})
        run.update(line.get("set", {}))
        run["sequences"] += [{"prompt_ids": ids, "tokens": []} for ids in line.get("prompts", [])]
        for index, tokens in line.get("tokens", {}).items():
            run["sequences"][int(index)]["tokens"] += tokens
        if "files" in line:
            steps.setdefault((line["run"], line["step"]), []).extend(line["files"])
    listed = [{"run": number, "step": step, "files": files} for (number, step), files in steps.items()]
    return [runs[number] for number in range(len(runs))], listed


def _changes(before: _Written, now: _Written) -> Line:
    changed, known = {}, before.sequences
    if now.facts != before.facts:
        old = json.loads(before.facts)
        changed = {key: value for key, value in json.loads(now.facts).items() if key not in old or old[key] != value}
    if len(known) > len(now.sequences) or not all(map(_is_start_of, known, now.sequences)):
        changed["sequences"], known = [], []
    prompts = [one.prompt_ids for one in now.sequences[len(known) :]]
    counts = [len(one.tokens) for one in known] + [0] * len(prompts)
    tokens = _new_tokens(now.sequences, counts)
    return {key: value for key, value in (("set", changed), ("prompts", prompts), ("tokens", tokens)) if value}


def _new_tokens(sequences: Iterable[Tokens], counts: Iterable[int]) -> dict[int, list[int]]:
    pairs = enumerate(zip(sequences, counts, strict=True))
    return {index: one.tokens[count:] for index, (one, count) in pairs if len(one.tokens) > count}


def _is_start_of(earlier: Tokens, later: Tokens) -> bool:
    return earlier.prompt_ids == later.prompt_ids and earlier.tokens == later.tokens[: len(earlier.tokens)]
