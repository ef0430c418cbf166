"""Seeing the scores by which a model chooses its experts, whatever its modules are called."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ovdebug.checks.routing import favouring


def watching_routers(visit: Callable[[Any], Any]) -> Any:
    """Return a context in which the scores of each `topk` go to `visit`, which returns those to choose by.

    Where scores are equal, those that lost are shown one step lower, so that they tell torch's choice.
    """
    import torch

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **(kwargs or {}))
            if function not in (torch.topk, torch.Tensor.topk) or not args or not args[0].is_floating_point():
                return result
            scores, indices = args[0], result[1].numpy()
            if scores.shape[:-1] != indices.shape[:-1]:
                return result
            chosen = np.zeros(scores.shape, bool)
            np.put_along_axis(chosen, indices, True, -1)
            shown = torch.from_numpy(favouring(scores.detach().numpy(), chosen, clearly=False))
            sent = visit(shown)
            return result if sent is shown else function(sent, *args[1:], **(kwargs or {}))

    return Watcher()
