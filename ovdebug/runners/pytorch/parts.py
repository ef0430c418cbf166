"""The part of an original that one IR was made of: its layers and its weights, under the IR's names."""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ovdebug.graph.ir import Graph, ancestry
from ovdebug.graph.layers import find_layers
from ovdebug.graph.weights import find_weights
from ovdebug.runners.pipelines.ends import Pass
from ovdebug.runners.pytorch.modules import ModuleTaps
from ovdebug.tensors.convert import to_numpy
from ovdebug.traces.event import Event, Hook, Rows, Run
from ovdebug.traces.patterns import EVERY_LAYER

# Versions of transformers differ in how many of these stand around a model.
_WRAPPERS = ("model", "language_model", "vision_model", "text_model")


@dataclass(frozen=True)
class OriginalPart:
    """The IR's module paths start at `root`. `replay` runs some passes again, one each time that it is asked."""

    root: Any
    replay: Callable[[Sequence[Pass]], Iterator[object]]

    def record(self, graph: Graph, passes: Sequence[Pass], hook: Hook, run: Run) -> None:
        """Give the hook the layers that the IR has too, and its outputs. A step is a pass."""
        names, layers = self._names(graph), find_layers(graph)
        wanted = {layer.name for layer in layers}

        def rename(event: Event) -> None:
            module, colon, rest = event.name.partition(":")
            if (name := f"{names.get(module)}{colon}{rest}") in wanted:
                hook(replace(event, name=name))

        taps, running = ModuleTaps(self.root, EVERY_LAYER if names else (), [rename], run), self.replay(passes)
        for step, one in enumerate(passes):
            taps.next_step(step, Rows())
            with taps.attached():
                next(running)
            for name, values in one.outputs.items():
                # An IR without module paths has only its last op in common with the original.
                last = [x.name for x in layers if x.port == graph.outputs[name].inputs[0] and not graph.has_modules]
                for layer in last:
                    hook(Event("layer", layer, step, values.copy(), run))
                hook(Event("output", name, step, values.copy(), run, ends_step=name == [*one.outputs][-1]))

    def weights(self, graph: Graph) -> dict[str, np.ndarray]:
        """Return the parameters of the modules that the IR has."""
        state = {key: to_numpy(tensor) for key, tensor in self.root.state_dict().items()}
        if not graph.has_modules:
            matrices = [*find_weights(graph).values()]
            return {f"{matrices[0].name}.weight": state["weight"]} if len(matrices) == 1 and "weight" in state else {}
        names, split = self._names(graph), (key.rpartition(".") for key in state)
        return {f"{names[owner]}.{part}": state[f"{owner}.{part}"] for owner, _, part in split if owner in names}

    def _names(self, graph: Graph) -> dict[str, str]:
        """Return the IR's path for each module that it has: the same, or the only one that is but for wrappers."""
        known = {path for node in graph.nodes for path in ancestry(node.module or "")}
        known |= {weight.name for weight in find_weights(graph).values()}
        own = [name for name, _ in self.root.named_modules() if name]
        others = known - {*own}
        counts, by_core = Counter(map(_core, [*others, *own])), {_core(path): path for path in others}
        paired = {name: by_core[core] for name in own if (core := _core(name)) in by_core and counts[core] == 2}
        return (paired | {name: name for name in own if name in known}) if graph.has_modules else {}


def _core(path: str) -> str:
    return re.sub(rf"(?<![^.])({'|'.join(_WRAPPERS)})(\.|$)", "", path).rstrip(".")


def tensors(inputs: dict[str, np.ndarray]) -> dict[str, Any]:
    import torch

    return {name: torch.tensor(values) for name, values in inputs.items()}


def array(tensor: Any) -> np.ndarray:
    return np.array(to_numpy(tensor))


@contextmanager
def calls_of(module: Any, seen: Callable[[dict[str, Any], Any], object]) -> Iterator[None]:
    """Tell `seen` the arguments of each call of a module by their names, and its result."""

    def hook(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        seen(dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs, result)

    with module.register_forward_hook(hook, with_kwargs=True):
        yield
