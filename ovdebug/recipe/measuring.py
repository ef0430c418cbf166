"""How far a model on OpenVINO is from the reference's replies."""

import math
import statistics
import warnings
from collections.abc import Sequence

import numpy as np

from ovdebug.errors import OvdebugError, OvdebugWarning
from ovdebug.models.exports import Export
from ovdebug.recipe.results import Measurement
from ovdebug.runners.following import follow
from ovdebug.runners.pytorch.costs import CostedReply
from ovdebug.runners.stepper import Stepper
from ovdebug.tokens.logits import kl_divergence

# Student's t for 95%, two-sided, from this many degrees of freedom on.
_T_LIMITS = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 10: 2.23, 15: 2.13, 30: 2.04}


def file_bytes(export: Export) -> int:
    return export.xml.with_suffix(".bin").stat().st_size


def measure(name: str, export: Export, replies: Sequence[CostedReply]) -> Measurement:
    """Decode on CPU, with its default settings and the reference's tokens forced."""
    with warnings.catch_warnings():
        # With forced tokens it does not matter that the model's settings ask for sampling.
        warnings.simplefilter("ignore", OvdebugWarning)
        stepper = Stepper(export)
    kls, agreed = [], 0
    for reply in replies:
        actual = np.stack(list(follow(stepper.start(reply.prompt_ids), reply.prompt_ids, reply.tokens)))
        expected = reply.logits()
        if actual.shape != expected.shape:
            raise OvdebugError(
                f"{export.name} has {actual.shape[1]} logits and the reference {expected.shape[1]}. "
                "Give its original model as the reference."
            )
        kls.append(kl_divergence(actual, expected))
        agreed += int((actual.argmax(-1) == expected.argmax(-1)).sum())
    every = np.concatenate(kls)
    if not np.isfinite(every).all():
        raise OvdebugError(f"The {name} model or its reference gives NaN or Inf. `ovdebug diagnose` finds where.")
    by_prompt = tuple(float(kl.mean()) for kl in kls)
    return Measurement(name, file_bytes(export), float(every.mean()), agreed / every.size, by_prompt)


def leads_clearly(best: Measurement, second: Measurement) -> bool:
    """A paired t-test over prompts. The tokens of one reply are not independent, so they count as one."""
    gains = [theirs - ours for ours, theirs in zip(best.kl_by_prompt, second.kl_by_prompt, strict=True)]
    limit = min(t for freedom, t in _T_LIMITS.items() if freedom < len(gains))
    return statistics.mean(gains) > limit * statistics.stdev(gains) / math.sqrt(len(gains))
