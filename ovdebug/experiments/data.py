"""What is built and what is asked of it. An experiment is a changed copy of either."""

from dataclasses import dataclass, field, replace
from typing import Any

from ovdebug.releases.release import Release

# The kinds of setup that are not one of GenAI's pipelines.
STEPPER, IR, REFERENCE = "stepper", "IR", "reference"
# A script may have this one too. It is replayed as another.
OPTIMUM = "OVModelForCausalLM"
# The calls of a text pipeline that give a reply. They are numbered from 0, as the runs of a trace are.
ASKING = ("generate", "add_request")
# The type of a `Native` that cannot be written down. Its field `what` says what that was.
UNKNOWN = "unknown"


@dataclass(frozen=True)
class Native:
    """One of GenAI's objects, by the name of its class. Of a config, only the fields that are not the default."""

    type: str
    fields: dict[str, Any] = field(default_factory=dict)

    def changed(self, **fields: Any) -> "Native":
        return replace(self, fields=self.fields | fields)


@dataclass(frozen=True)
class Setup:
    """`kind` is the name of a GenAI class, or one of the three above. Adapters and a draft model are properties."""

    kind: str
    model: str
    device: str = "CPU"
    properties: dict[str, Any] = field(default_factory=dict)
    emulate: str | None = None
    # None is the OpenVINO that is installed.
    release: Release | None = None
    # Of a probe: the keys of the points that are cut. None is for all of them.
    cuts: tuple[str, ...] | None = None

    def changed(self, **properties: Any) -> "Setup":
        """Return a copy with these properties. None takes one away."""
        merged = self.properties | properties
        return replace(self, properties={key: value for key, value in merged.items() if value is not None})


@dataclass(frozen=True)
class Hints:
    """An argument of a reference's call that changes no result: its likely reply, and its blocks, to show progress."""

    reply: list[int] | None = None
    blocks: int | None = None
    # Whether the worker has room to keep the model's build too.
    is_roomy: bool = False


@dataclass(frozen=True)
class Call:
    """A method with its arguments by name. A tensor is a NumPy array."""

    method: str
    arguments: dict[str, Any] = field(default_factory=dict)

    def changed(self, **arguments: Any) -> "Call":
        """Return a copy with these arguments. None takes one away."""
        merged = self.arguments | arguments
        return replace(self, arguments={key: value for key, value in merged.items() if value is not None})

    @property
    def gives_result(self) -> bool:
        return self.method.startswith((*ASKING, "embed", "rerank", "infer"))


@dataclass(frozen=True)
class Workload:
    """The calls that one build gets, in order."""

    calls: tuple[Call, ...]

    @classmethod
    def of(cls, method: str, **arguments: Any) -> "Workload":
        return cls((Call(method).changed(**arguments),))

    @property
    def asking(self) -> list[int]:
        """The place of each call that gives a result."""
        return [place for place, call in enumerate(self.calls) if call.gives_result]
