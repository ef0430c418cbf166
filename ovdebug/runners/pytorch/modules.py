"""Events from the modules of any `torch.nn.Module`, named as an exported IR names them."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from ovdebug.errors import OvdebugError, require_hf
from ovdebug.graph.ir import block
from ovdebug.runners.pytorch.routers import watching_routers
from ovdebug.tensors.convert import assign, to_numpy
from ovdebug.traces.event import Event, Hook, Kind, Rows, Run, as_hooks, emit, finish
from ovdebug.traces.patterns import (
    EVERY_LAYER,
    INPUT_SUFFIX,
    KV_PREFIX,
    Patterns,
    as_patterns,
    matches,
    routing_name,
    select,
)

_HUGE = float(np.finfo(np.float32).max)


class ModuleTaps:
    """Forward hooks on a module's descendants. The owner keeps `run`, `step` and `rows` current."""

    def __init__(self, root: Any, taps: Patterns, hooks: Iterable[Hook], run: Run, is_language: bool = False) -> None:
        self.run, self.step, self.rows = run, 0, Rows()
        self._hooks = tuple(hooks)
        self._modules = {name: module for name, module in root.named_modules() if name}
        run.taps = list(as_patterns(taps))
        self._patterns = [pattern for pattern in run.taps if not pattern.startswith(KV_PREFIX)]
        names = [name + suffix for name in self._modules for suffix in ("", ":1", INPUT_SUFFIX)]
        self._blocks = [name for name in self._modules if block(name) == name]
        select(self._patterns, [*names, *map(routing_name, self._blocks)], optional=EVERY_LAYER)
        # Whether to look for routers, which slows every op. It ends with a step that has none.
        self._routes = is_language and any(matches(routing_name(name), self._patterns) for name in self._blocks)
        self._block = ""
        # In a pass that reads earlier tokens again: how many it reads, of which the hooks get the last.
        self.total: int | None = None
        # What a hook has raised, to tell it from the model's own errors.
        self.raised: BaseException | None = None
        # The shape in which each name was last sent.
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._held: list[tuple[str, np.ndarray]] | None = None
        self._specific = [pattern for pattern in self._patterns if pattern not in EVERY_LAYER]
        self._counts: Counter[str] = Counter()
        self._tables: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in self._modules.items() if self._patterns else ():
                leaf = next(module.children(), None) is None
                if "Dropout" in type(module).__name__ or type(module).__name__ == "Identity":
                    continue  # Export leaves nothing of these.
                stack.enter_context(module.register_forward_hook(self._after(name, leaf)))
                if leaf:
                    stack.enter_context(module.register_forward_pre_hook(self._before(name)))
            for name in self._blocks if self._routes else ():
                stack.enter_context(self._modules[name].register_forward_pre_hook(self._entering(name)))
            if self._routes:
                stack.enter_context(watching_routers(self._route))
            yield
        self._routes &= any(self._counts[routing_name(name)] for name in self._blocks)

    @contextmanager
    def holding(self) -> Iterator[list[tuple[str, np.ndarray]]]:
        """Yield a list that gets each name and its values, in place of the hooks."""
        self._held = []
        try:
            yield self._held
        finally:
            self._held = None

    def next_step(self, step: int, rows: Rows) -> None:
        self.step, self.rows = step, rows
        self._counts.clear()
        self._tables.clear()

    def send(self, kind: Kind, name: str, tensor: Any, *, ends_step: bool = False, rows: Rows | None = None) -> Any:
        """Emit a tensor. Return it, or a copy with the values that a hook assigned."""
        new = self._new_rows(tensor.shape) if kind == "layer" else ()
        values = np.array(to_numpy(tensor[new]))
        if self._held is not None:
            self._held.append((name, values))
            return tensor
        self.shapes[name] = values.shape
        event = Event(kind, name, self.step, values, self.run, rows or self.rows, None, ends_step)
        try:
            assigned = emit(self._hooks, event)
        except BaseException as error:
            self.raised = error
            raise
        if assigned:
            tensor = tensor.clone()
            assign(tensor[new], event.array)
        return tensor

    def _new_rows(self, shape: tuple[int, ...]) -> tuple[slice, ...]:
        if self.total is None or self.total not in shape:
            return ()
        return (slice(None),) * shape.index(self.total) + (slice(-len(self.rows.positions or ()), None),)

    def _entering(self, name: str) -> Any:
        def hook(*_: Any) -> None:
            self._block = name

        return hook

    def _route(self, scores: Any) -> Any:
        label = routing_name(self._block, self._counts[first := routing_name(self._block)])
        self._counts[first] += 1
        return self.send("layer", label, scores) if self._block and matches(label, self._patterns) else scores

    def _before(self, name: str) -> Any:
        def hook(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            label = name + INPUT_SUFFIX
            if len(args) != 1 or not _is_float(args[0]) or self._counts[name]:
                return None
            patterns = self._specific if id(args[0]) in self._seen else self._patterns
            value = self.send("layer", label, args[0]) if matches(label, patterns) else args[0]
            self._seen[id(value)] = value
            return (value,)

        return hook

    def _after(self, name: str, leaf: bool) -> Any:
        def hook(module: Any, args: tuple[Any, ...], output: Any) -> Any:
            # A leaf's further results and calls are NAME:1, NAME:2. A parent is known by its first result.
            found = [(key, value) for key, value in named_tensors(output) if _is_float(value)]
            # Export merges calls that repeat one another, as a rotary table's do for blocks of one kind.
            call = (name, *(id(arg) if hasattr(arg, "shape") else repr(arg) for arg in args))
            if call in self._tables:
                return self._tables[call][1]
            kinds = [*dict.fromkeys(getattr(getattr(module, "config", None), "layer_types", None) or ())]
            # A table for each kind of block may be made in the order of a set. They are numbered as they are used.
            if leaf and (kind := next((arg for arg in args if isinstance(arg, str) and arg in kinds), None)):
                self._counts[name] = kinds.index(kind) * len(found)
            for key, value in found if leaf else found[:1]:
                label = f"{name}:{self._counts[name]}" if self._counts[name] else name
                self._counts[name] += 1
                sent = self.send("layer", label, value) if matches(label, self._patterns) else value
                self._seen[id(sent)] = sent
                output = output if sent is value else _replaced(output, key, sent)
            if leaf and len(found) > 1:
                self._tables[call] = args, output
            return output

        return hook


@contextmanager
def noting_peak(root: Any, note: Callable[[str, float], object]) -> Iterator[None]:
    """Tell `note` of each module whose output has a larger magnitude than any before. NaN counts as the largest."""
    largest = 0.0

    def hook(name: str, _: Any, args: Any, output: Any) -> None:
        nonlocal largest
        values = next((one for _, one in named_tensors(output) if _is_float(one) and one.numel()), None)
        if values is not None and (peak := max(abs(x.nan_to_num(_HUGE).item()) for x in values.aminmax())) > largest:
            note(name, largest := peak)

    with ExitStack() as stack:
        for name, module in root.named_modules():
            if name:
                stack.enter_context(module.register_forward_hook(partial(hook, name)))
        yield


@contextmanager
def watch_module(module: Any, *hooks: Hook, taps: Patterns = EVERY_LAYER) -> Iterator[None]:
    """Give the hooks the inputs, tapped layers and outputs of each call of a `torch.nn.Module`, one step a call."""
    require_hf("Watching a PyTorch module", "torch")
    if not hasattr(module, "named_modules"):
        raise OvdebugError(f"Expected a torch.nn.Module, not {type(module).__name__}.")
    all_hooks = as_hooks(hooks)
    layers = ModuleTaps(module, taps, all_hooks, Run("torch", model=type(module).__name__))
    calls = 0

    def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        nonlocal calls
        layers.next_step(calls, Rows())
        calls += 1
        code = module.forward.__code__
        names = code.co_varnames[1 : code.co_argcount]
        for index, value in named_tensors(args):
            args = _replaced(
                args, index, layers.send("input", names[index] if index < len(names) else f"input{index}", value)
            )
        return args, kwargs | {key: layers.send("input", key, value) for key, value in named_tensors(kwargs)}

    def after(_: Any, args: tuple[Any, ...], output: Any) -> Any:
        found = named_tensors(output)
        for number, (key, value) in enumerate(found):
            name = key if isinstance(key, str) else f"output{number}"
            sent = layers.send("output", name, value, ends_step=number == len(found) - 1)
            output = output if sent is value else _replaced(output, key, sent)
        return output

    with (
        layers.attached(),
        module.register_forward_pre_hook(before, with_kwargs=True),
        module.register_forward_hook(after),
    ):
        yield
    finish(all_hooks)


def named_tensors(value: Any) -> list[tuple[Any, Any]]:
    """Return the tensors in a result with their keys or indices. A lone tensor has the key None."""
    import torch

    items = (
        value.items()
        if isinstance(value, Mapping)
        else enumerate(value)
        if isinstance(value, tuple | list)
        else [(None, value)]
    )
    return [(key, item) for key, item in items if isinstance(item, torch.Tensor)]


def _is_float(value: Any) -> bool:
    return hasattr(value, "is_floating_point") and value.is_floating_point()


def _replaced(container: Any, key: Any, value: Any) -> Any:
    if key is None:
        return value
    if isinstance(container, tuple):
        items = [*container[:key], value, *container[key + 1 :]]
        return container._make(items) if hasattr(container, "_make") else tuple(items)
    container[key] = value
    return container
