"""The verdicts on a model's weights. They hold for every input, so they are kept."""

from ovdebug import kept
from ovdebug.experiments.bench import Bench
from ovdebug.experiments.identity import key_of
from ovdebug.experiments.keeping import compute_once
from ovdebug.experiments.lab import Lab
from ovdebug.graph.ir import Graph
from ovdebug.graph.originals import Originals
from ovdebug.graph.weight_check import WeightVerdict, coarse_weights, compare_weights
from ovdebug.models.references import OriginalModel, is_original


def weight_verdicts(lab: Lab, model: str, reference: str) -> list[WeightVerdict]:
    label = kept.Label(key_of([model, reference], "weights"), reference, f"the weights of {model}")
    doing = "Comparing the weights with the reference's"
    return compute_once(lab, label, doing, check_weights, model, reference, lab.is_roomy)


def check_weights(bench: Bench, model: str, reference: str, is_roomy: bool) -> list[WeightVerdict]:
    if not is_roomy:
        bench.release()
    originals = Originals(OriginalModel(reference) if is_original(reference) else bench.export(reference))
    return compare_weights(Graph.read(bench.export(model).xml), originals, lambda _: True, bench.advance)


def check_scales(bench: Bench, model: str) -> list[WeightVerdict]:
    bench.release()
    return coarse_weights(Graph.read(bench.export(model).xml))
