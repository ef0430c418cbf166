"""A reference as a trace: stored tensors as they are, and a model after a worker has recorded it."""

from collections.abc import Sequence

from ovdebug.experiments.data import REFERENCE, Setup, Workload
from ovdebug.experiments.lab import Lab
from ovdebug.models.references import Reference, Source, describe_reference, location
from ovdebug.traces.trace import Trace


def record_reference(lab: Lab, reference: Reference, workload: Workload, taps: Sequence[str]) -> Trace:
    if isinstance(reference, Trace):
        return reference
    doing = f"Running the reference: {describe_reference(reference)}"
    trace = lab.run(doing, Setup(REFERENCE, location(reference)), workload, taps=taps)
    if isinstance(reference, Source):
        lab.stop()  # torch keeps its memory for as long as its process lives.
    return trace
