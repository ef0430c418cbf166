"""What ten times the work costs."""

import ovdebug as od
from benchmarks.running import TOKENS, recording
from benchmarks.tensors import close_pair
from benchmarks.timing import extra_memory, in_turns, process, report
from ovdebug.models import hub
from ovdebug.traces.patterns import EVERY_LAYER
from tests import models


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

    int4 = hub.export(models.SMOLLM, "int4")
    tapped = od.Stepper(int4, taps=EVERY_LAYER, KV_CACHE_PRECISION="f32", DYNAMIC_QUANTIZATION_GROUP_SIZE="0")
    grown("`compare`", compare)
    grown("recording", lambda factor: measured(lambda: recording(tapped, scratch / str(factor), factor * TOKENS)))
    grown("`diff`", lambda factor: measured(lambda: od.diff(scratch / str(factor), scratch / str(factor))))
    grown("`diagnose`", diagnose)
