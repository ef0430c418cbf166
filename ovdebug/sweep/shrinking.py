"""The fewest calls, features and tokens that still fail."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ovdebug.diagnosis.quick import Failure, QuickCheck
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import Call
from ovdebug.kinds.limits import exact_properties
from ovdebug.models.pipelines import TEXT
from ovdebug.runners.devices import is_cpu
from ovdebug.sweep.workloads import Program

_PROMPTS = ("inputs", "prompt")
# A prompt of one token is a condition of its own, which may bring another fault.
_SHORTEST = 2
# Where a fault has changed only logits, a reply gets so many tokens to show it.
_TO_SHOW = 48
# Among so few earlier calls, each is left out in turn.
_FEW = 4


@dataclass(eq=False)
class Shrinker:
    """The last call of `program` fails. It is kept up to date, so that time may run out at any point."""

    program: Program
    failure: Failure
    check: Callable[[Program], QuickCheck]
    # The run of the program, once it has been made alone.
    run: QuickCheck | None = None

    def calls_and_options(self, own: int) -> None:
        """The last `own` calls are the condition that failed, and the likeliest to be enough."""
        last = self.program.calls[-1:]
        if not (self._with_calls(last) or self._with_calls(self.program.calls[-own:])):
            self._fails(self.program)
        while len(before := self.program.calls[:-1]) > 1:
            halves = before[len(before) // 2 :], before[: len(before) // 2]
            singles = [before[:at] + before[at + 1 :] for at in range(len(before))] if len(before) <= _FEW else []
            if not any(self._with_calls((*kept, *last)) for kept in (before[-1:], *halves, *singles)):
                break
        for option in self.program.options[::-1]:
            if option in self.program.options:
                self._fails(self.program.without(option))

    def prompts(self) -> None:
        base = self.program.base
        if base.kind == TEXT and is_cpu(base.device) and not (self.failure.broken or self.failure.symptom is None):
            # In f32 it shows alike on every CPU, and nothing is put down to rounding.
            self._fails(replace(self.program, base=base.changed(**exact_properties(base) or {})))
        if not self.failure.in_the_result:
            self._fails(self._with_last(max_new_tokens=_TO_SHOW))
        key = next((key for key in (*_PROMPTS, "texts") if key in self.program.calls[-1].arguments), None)
        if key and isinstance(self.program.calls[-1].arguments[key], list):
            self._rows(key)
        if self.failure.symptom and "stop_strings" not in self.program.calls[-1].arguments:
            self._lengths()

    def _rows(self, key: str) -> None:
        for row in range(len(self.program.calls[-1].arguments[key]))[::-1]:
            if len(rows := self.program.calls[-1].arguments[key]) > 1 and row < len(rows):
                self._fails(self._with_last(**{key: rows[:row] + rows[row + 1 :]}))

    def _lengths(self) -> None:
        """Cut all prompts alike, since they may have to share their start. One token less tells of a boundary."""
        whole = self.program
        longest = max(_length(call.arguments.get(key)) for call in whole.calls for key in _PROMPTS)

        def fails_within(length: int) -> bool:
            calls = (x.changed(**{k: _cut(x.arguments.get(k), length) for k in _PROMPTS}) for x in whole.calls)
            return self._fails(replace(whole, calls=tuple(calls)))

        if longest > _SHORTEST and not fails_within(_SHORTEST):
            if not (fails_within(longest - 1) or (longest > _SHORTEST + 2 and fails_within(longest - 2))):
                return
            right, wrong = _SHORTEST, longest - 1
            while wrong - right > 1:
                middle = (right + wrong) // 2
                right, wrong = (right, middle) if fails_within(middle) else (middle, wrong)

    def replies(self) -> None:
        *before, last = self.program.calls
        symptom = self.failure.symptom
        if symptom and symptom.step is not None and symptom.step + 1 < last.arguments.get("max_new_tokens", 0):
            self._fails(self._with_last(max_new_tokens=symptom.step + 1))
        if any(one.arguments.get("max_new_tokens", 0) > 1 for one in before):
            short = (one.changed(max_new_tokens=1) if "max_new_tokens" in one.arguments else one for one in before)
            self._with_calls((*short, self.program.calls[-1]))

    def _with_last(self, **arguments: Any) -> Program:
        *before, last = self.program.calls
        return replace(self.program, calls=(*before, last.changed(**arguments)))

    def _with_calls(self, calls: Sequence[Call]) -> bool:
        return self._fails(self.program.with_calls(calls))

    def _fails(self, program: Program) -> bool:
        """Take a program whose last call fails in the same way, and no less visibly."""
        try:
            run = self.check(program)
        except OvdebugError:
            return False
        known, last = self.failure, len(program.workload.asking) - 1
        for failure in run.failures if {*run.raising} <= {last} else ():
            if failure.kind == known.kind and failure.call == last and failure.in_the_result >= known.in_the_result:
                self.program, self.failure, self.run = program, failure, run
                return True
        return False


def _length(prompt: Any) -> int:
    if isinstance(prompt, list):
        return max(map(_length, prompt))
    return prompt.size if isinstance(prompt, np.ndarray) else len(prompt) if isinstance(prompt, str) else 0


def _cut(prompt: Any, length: int) -> Any:
    if isinstance(prompt, list):
        return [_cut(one, length) for one in prompt]
    return prompt[:, :length] if isinstance(prompt, np.ndarray) else prompt[:length] if _length(prompt) else prompt
