"""How often `diagnose` is right: on planted faults, beside "first layer over a tolerance", and on healthy models.

python -m benchmarks.accuracy [--seed N] [--portable] [--models tiny|real|all]
"""

import argparse
import itertools
import json
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openvino as ov
import openvino_genai as genai

import ovdebug as od
from benchmarks.faults import KINDS, Site
from ovdebug.graph import hub
from ovdebug.graph.language import language_inputs
from ovdebug.reference.language import Transformers
from ovdebug.traces.patterns import EVERY_LAYER
from tests import models

STEPS = 6
PROMPTS = ["Why is the sky blue?", "Tell me a story about the sea and the ship.", "Count from one to ten, in French."]
TOLERANCES = [10 ** (exponent / 4) for exponent in range(-24, 1)]


@dataclass
class Model:
    name: str
    source: object
    export: Path
    faults: int
    healthy_runs: int


def chosen_models(which):
    tiny = [
        Model(f"tiny {family} {weights}", models.tiny(family, "source"), models.tiny(family, weights), 6, 2)
        for family in ("qwen3", "gemma3_text", "phi3", "llama")
        for weights in ("fp32", "int8", "int4")
    ]
    if which == "tiny":
        return tiny
    real = [Model(f"SmolLM2 {w}", models.SMOLLM, hub.export(models.SMOLLM, w), 6, 2) for w in ("fp32", "int8", "int4")]
    real.append(Model("distilgpt2 fp32", models.DISTILGPT2, hub.export(models.DISTILGPT2), 6, 2))
    return real if which == "real" else tiny + real


def record_references(source, folder):
    reference = Transformers(source)
    for index, prompt in enumerate(PROMPTS):
        with od.record(folder / str(index)) as hook:
            reference.generate(prompt, STEPS, taps=EVERY_LAYER, hooks=[hook])
    return [od.Trace(folder / str(index)) for index in range(len(PROMPTS))]


def behaviour(export, trace, options):
    """Return the text of GenAI's own pipeline, and two steps' logits from OpenVINO's own request."""
    properties = {key: value for key, value in options.items() if key != "emulate"}
    text = genai.LLMPipeline(export, "CPU", **properties).generate(trace.run.prompt, max_new_tokens=STEPS)
    compiled = ov.Core().compile_model(export / "openvino_model.xml", "CPU", properties)
    request, names = compiled.create_infer_request(), {port.any_name for port in compiled.inputs}
    feeds = language_inputs(trace.prompt_ids, 0), language_inputs(trace.tokens[:1], len(trace.prompt_ids))
    return text, [request.infer({name: feed[name] for name in names})["logits"][0, -1] for feed in feeds]


def takes_effect(fault, trace, healthy):
    if "emulate" in fault.options:
        stepper = od.Stepper(fault.folder, emulate=fault.options["emulate"]).start(trace.prompt_ids)
        return not np.isfinite(stepper.step().logits).all()
    text, logits = behaviour(fault.folder, trace, fault.options)
    return text != healthy[0] or not np.allclose(logits, healthy[1], rtol=0, atol=1e-3)


def first_over(result):
    """Return the module that the usual method blames at each tolerance: the first whose output is beyond it."""
    errors = [(layer.module, np.nan_to_num(layer.accumulated, nan=np.inf).max()) for layer in result.layers]
    return [next((module for module, error in errors if error > tolerance), None) for tolerance in TOLERANCES]


def planted_runs(model, traces, kinds, random, portable):
    healthy = behaviour(model.export, traces[0], {})
    done = 0
    while done < model.faults:
        kind = next(kinds)
        with tempfile.TemporaryDirectory(dir=hub.cache_folder()) as scratch:
            site = Site(model.export, Path(scratch, "broken"), random)
            site.reply = traces[0].tokens
            try:
                fault = kind(site)
            except (LookupError, ValueError):  # This model has no place for this kind.
                continue
            row = {"model": model.name, "kind": kind.__name__, "planted": fault.layer, "detail": fault.detail}
            if not takes_effect(fault, traces[0], healthy):
                yield row | {"effect": False}
                continue
            result = od.diagnose(
                fault.folder, None, traces[0], max_new_tokens=STEPS, portable=portable, **fault.options
            )
        first = result.findings[0] if result.findings else None
        right = bool(first) and first.cause == fault.cause and fault.layer in (None, first.layer)
        right = right and fault.setting in (None, first.setting)
        usual = [module == fault.layer for module in first_over(result)] if fault.layer else None
        said = first and [first.cause, first.layer or first.setting]
        done += 1
        yield row | {
            "effect": True,
            "right": right,
            "said": said,
            "confirmed": first and first.confirmed,
            "usual": usual,
        }


def healthy_runs(model, traces, portable):
    for trace in traces[1 : 1 + model.healthy_runs]:
        result = od.diagnose(model.export, None, trace, max_new_tokens=STEPS, portable=portable)
        causes = [finding.cause for finding in result.findings]
        yield {"model": model.name, "healthy": causes, "usual": [module is not None for module in first_over(result)]}


def summarise(rows):
    planted = [row for row in rows if row.get("effect")]
    in_layers = [row for row in planted if row["usual"]]
    healthy = [row for row in rows if "healthy" in row]
    right = sum(row["right"] for row in planted)
    print(f"\n{len(planted)} faults of {len({row['kind'] for row in planted})} kinds took effect", end="; ")
    print(f"{sum(row.get('effect') is False for row in rows)} more did not, and were left out")
    print(f"diagnose: right cause and module first in {right} ({right / len(planted):.0%})", end=", ")
    print(f"confirmed in {sum(row['right'] and row['confirmed'] for row in planted)}")
    for label, part in (("real", [r for r in planted if "tiny" not in r["model"]]), ("in a module", in_layers)):
        print(f"  {label}: {sum(row['right'] for row in part)} of {len(part)}")
    scores = np.sum([row["usual"] for row in in_layers], axis=0)
    best = int(scores.argmax())
    print(
        f"first layer over {TOLERANCES[best]:.2g}, its best tolerance: {scores[best]} of {len(in_layers)} in a module"
    )
    blamed = sum("layer" in row["healthy"] for row in healthy)
    noisy = sum(bool(set(row["healthy"]) - {"near-tie"}) for row in healthy if "fp32" in row["model"])
    print(f"{len(healthy)} healthy runs: {blamed} blamed on a layer, {noisy} fp32 with more than a near-tie", end="; ")
    print(f"the usual method blames a layer in {sum(row['usual'][best] for row in healthy)}")
    print("  first findings:", dict(Counter((row["healthy"] or ["none"])[0] for row in healthy)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--portable", action="store_true")
    parser.add_argument("--models", choices=["tiny", "real", "all"], default="all")
    arguments = parser.parse_args()
    random = np.random.default_rng(arguments.seed)
    kinds = itertools.chain.from_iterable(random.permutation(KINDS) for _ in itertools.count())
    rows = []
    for source, family in itertools.groupby(chosen_models(arguments.models), lambda model: model.source):
        with tempfile.TemporaryDirectory() as scratch:
            traces = record_references(source, Path(scratch))
            for model in family:
                runs = planted_runs(model, traces, kinds, random, arguments.portable)
                for row in itertools.chain(runs, healthy_runs(model, traces, arguments.portable)):
                    print(json.dumps({key: value for key, value in row.items() if key != "usual"}), flush=True)
                    rows.append(row)
    summarise(rows)


if __name__ == "__main__":
    main()
