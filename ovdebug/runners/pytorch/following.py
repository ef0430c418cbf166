"""A transformers model that is fed another model's tokens, one step at a time."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from ovdebug.files import StrPath
from ovdebug.runners.pytorch.language import Transformers
from ovdebug.runners.pytorch.modules import ModuleTaps
from ovdebug.traces.event import Hook, Rows, Run
from ovdebug.traces.patterns import EVERY_LAYER


class Follower(Transformers):
    """Keeps its KV cache between calls, so that following a whole generation costs one pass a step."""

    def __init__(self, name: StrPath) -> None:
        super().__init__(name)
        self._cached: tuple[list[int], Any] = [], None

    def follow(self, fed: Sequence[Sequence[int]], hook: Hook) -> None:
        """Given the ids fed at each step so far, emit the inputs, every layer and the logits of the last."""
        import torch

        earlier, ids = list(chain.from_iterable(fed[:-1])), list(fed[-1])
        self._check_ids(earlier + ids, len(earlier) + len(ids))
        # A pass extends the cache in place, so one that is interrupted must not leave it behind.
        (known, cache), self._cached = self._cached, ([], None)
        layers = ModuleTaps(self.model, EVERY_LAYER, [hook], Run("transformers", model=self.name))
        positions = range(len(earlier), len(earlier) + len(ids))
        layers.next_step(len(fed) - 1, Rows(0, tuple(positions), tuple(ids)))
        with torch.no_grad():
            if not earlier:
                cache = None
            elif known != earlier:
                cache = self.model(torch.tensor([earlier]), use_cache=True, logits_to_keep=1).past_key_values
            inputs = {"input_ids": torch.tensor([ids]), "position_ids": torch.tensor([positions])}
            with layers.attached():
                inputs = {name: layers.send("input", name, value) for name, value in inputs.items()}
                result = self.model(**inputs, past_key_values=cache, use_cache=True)
            layers.send("output", "logits", result.logits[:, -1:], ends_step=True)
        self._cached = earlier + ids, result.past_key_values
