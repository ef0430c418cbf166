"""What ten times the work costs."""

from functools import partial

import ovdebug as od
from benchmarks.running import TOKENS, recording
from benchmarks.tensors import close_pair
from benchmarks.timing import extra_memory, in_turns, process, report
from ovdebug.models import hub
from ovdebug.traces.patterns import EVERY_LAYER
from tests import models


def tapped_stepper():
    int4 = hub.export(models.SMOLLM, "int4")
    return od.Stepper(int4, taps=EVERY_LAYER, KV_CACHE_PRECISION="f32", DYNAMIC_QUANTIZATION_GROUP_SIZE="0")


def diffing(scratch):
    """The time of `diff` alone."""
    tapped = tapped_stepper()
    for factor in (1, 10):
        recording(tapped, scratch / str(factor), factor * TOKENS)
    report_diff_time(scratch / "1", scratch / "10")


def report_diff_time(short, long):
    def ten_short():
        for _ in range(10):
            od.diff(short, short)

    # Both works take about as long, so that a slow spell of the machine is as likely to hit either.
    times = in_turns(3, short=ten_short, long=lambda: od.diff(long, long))
    report("`diff` at 10 times, s", times["long"], "usual size", times["short"] / 10, "10", 10)


def growth(scratch):
    def grown(work, cost):
        for unit, small, large in zip(("s", "MiB"), cost(1), cost(10), strict=True):
            report(f"{work} at 10 times, {unit}", large, "usual size", small, "10", 10)

    def measured(work):
        return in_turns(1, work=work)["work"], extra_memory(work)

    def compare(factor):
        a, e = close_pair(factor * 64 << 20)
        return measured(lambda: od.compare(a, e))

    def diagnose(factor):
        cost = process("-m", "ovdebug", "diagnose", int4, "--reference", scratch / str(factor), "-n", factor * TOKENS)
        return cost.seconds, cost.peak

    int4, tapped = hub.export(models.SMOLLM, "int4"), tapped_stepper()
    grown("`compare`", compare)
    grown("recording", lambda factor: measured(lambda: recording(tapped, scratch / str(factor), factor * TOKENS)))
    report_diff_time(scratch / "1", scratch / "10")
    small, large = (extra_memory(partial(od.diff, scratch / name, scratch / name)) for name in ("1", "10"))
    report("`diff` at 10 times, MiB", large, "usual size", small, "10", 10)
    grown("`diagnose`", diagnose)
