"""What a sweep tries: conditions, the optional features that they use, and the builds that serve them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ovdebug.diagnosis.quick import Aspect
from ovdebug.experiments.data import Call, Setup, Workload
from ovdebug.kinds.text.baseline import scheduler_of
from ovdebug.runners import npu

# A short call has so many steps, which take about as long as reading so many ids.
_STEPS_A_CALL, _IDS_A_CALL = 8, 128


@dataclass(frozen=True, eq=False)
class Option:
    """A feature that GenAI leaves off. `settings` go into every call; one that is None is given by some calls only.

    `prepare` writes the files that it needs.
    """

    name: str
    properties: Mapping[str, Any] = field(default_factory=dict)
    scheduler: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    prepare: Callable[[], None] = lambda: None

    @property
    def is_built_in(self) -> bool:
        """Whether a pipeline is built with it."""
        return bool(self.properties or self.scheduler)

    def applied_to(self, setup: Setup) -> Setup:
        if self.scheduler:
            setup = setup.changed(scheduler_config=scheduler_of(setup).changed(**self.scheduler))
        return setup.changed(**npu.changing(setup.properties, self.properties, True)) if self.properties else setup


@dataclass(frozen=True, eq=False)
class Condition:
    """Calls under which a fault may show. Those of one `group` are likely to meet the same faults."""

    name: str
    group: str
    calls: Sequence[Call]
    options: tuple[Option, ...] = ()
    # What the model's template raises for the first call.
    refusal: str = ""

    @property
    def longest(self) -> int:
        """The most ids that a call is given."""
        return max(int(np.size(call.arguments.get("inputs", ()))) for call in self.calls)

    @property
    def work(self) -> float:
        """Its cost, in short calls."""
        replies = [call.arguments.get("max_new_tokens", 0) for call in self.calls if call.gives_result]
        return sum(max(reply / _STEPS_A_CALL, 1) + self.longest / _IDS_A_CALL for reply in replies)


@dataclass(frozen=True, eq=False)
class Program:
    """One pipeline and its calls. `base` is the user's setup, and each call has the `common` settings unless told."""

    base: Setup
    options: tuple[Option, ...]
    calls: tuple[Call, ...]
    common: Mapping[str, Any]

    @property
    def setup(self) -> Setup:
        setup = self.base
        for option in self.options:
            setup = option.applied_to(setup)
        return setup

    @property
    def workload(self) -> Workload:
        built_in = {key: x for one in self.options if one.is_built_in for key, x in one.settings.items()}
        return Workload(
            tuple(
                Call(one.method).changed(**{**self.common, **built_in, **one.arguments}) if one.gives_result else one
                for one in self.calls
            )
        )

    def with_calls(self, calls: Sequence[Call]) -> "Program":
        """Return it with these calls, and without the options that none of them uses."""
        given = {key for call in calls for key in call.arguments}
        used = (one for one in self.options if one.is_built_in or given & {*one.settings})
        return replace(self, options=tuple(used), calls=tuple(calls))

    def without(self, option: Option) -> "Program":
        others = tuple(one for one in self.options if one is not option)
        gone = {*option.settings} - {key for one in others for key in one.settings}
        calls = tuple(call.changed(**dict.fromkeys(gone)) for call in self.calls)
        return replace(self, options=others, calls=calls)


@dataclass(frozen=True, eq=False)
class Scenario:
    """Conditions that share one build, which has these `options`. Without `aspects`, each gets a whole diagnosis."""

    options: tuple[Option, ...]
    conditions: Sequence[Condition]
    aspects: Aspect | None = Aspect.CALLS | Aspect.LOGITS
    common: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_default(self) -> bool:
        return not (self.options or any(one.options for one in self.conditions))

    def features_of(self, condition: Condition) -> tuple[str, ...]:
        return tuple(one.name for one in (*self.options, *condition.options))

    def program(self, base: Setup, conditions: Sequence[Condition] | None = None) -> Program:
        conditions = self.conditions if conditions is None else conditions
        options = dict.fromkeys([*self.options, *(option for one in conditions for option in one.options)])
        return Program(base, tuple(options), tuple(call for one in conditions for call in one.calls), self.common)
