"""How often `diagnose` is right: on planted faults, beside "first layer over a tolerance", and on healthy models.

python -m benchmarks.accuracy [--seed N]
"""

import argparse
import itertools
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import openvino as ov
import openvino_genai as genai

import ovdebug as od
from benchmarks.faults import KINDS, Site
from ovdebug.graph.language import language_inputs
from ovdebug.models import hub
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


def all_models():
    formats = ("fp32", "int8", "int4")
    real = [Model(f"SmolLM2 {w}", models.SMOLLM, hub.export(models.SMOLLM, w), 5, 3) for w in formats]
    real.append(Model("distilgpt2 fp32", models.DISTILGPT2, hub.export(models.DISTILGPT2), 8, 3))
    return real + [
        Model(f"tiny {family} {weights}", models.tiny(family, "source"), models.tiny(family, weights), 5, 2)
        for family in ("qwen3", "gemma3_text", "phi3")
        for weights in formats
    ]


def record_references(source, folder):
    for index, prompt in enumerate(PROMPTS):
        with od.record(folder / str(index)) as hook:
            od.run_transformers(source, prompt, STEPS, hooks=hook)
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


def is_right(result, fault):
    first = next(iter(result.findings), None)
    where = first and fault.layer in (None, first.layer) and fault.setting in (None, first.setting)
    return bool(where) and first.cause == fault.cause


def planted_runs(model, trace, kinds, random):
    healthy, done = behaviour(model.export, trace, {}), 0
    while done < model.faults:
        kind = next(kinds)
        with tempfile.TemporaryDirectory(dir=hub.cache_folder()) as scratch:
            try:
                fault = kind(Site(model.export, Path(scratch, "broken"), random, trace.tokens))
            except (LookupError, ValueError):  # This model has no place for this kind.
                continue
            row = {"model": model.name, "kind": kind.__name__, "planted": fault.layer, "detail": fault.detail}
            if not takes_effect(fault, trace, healthy):
                yield row | {"effect": False}
                continue
            result, portable = (
                od.diagnose(fault.folder, None, trace, max_new_tokens=STEPS, portable=choice, **fault.options)
                for choice in (False, True)
            )
        done += 1
        yield row | {
            "effect": True,
            "right": is_right(result, fault),
            "portable": is_right(portable, fault),
            "said": [[one.cause, one.layer or one.setting] for one in result.findings],
            "confirmed": any(one.confirmed for one in result.findings[:1]),
            "usual": [module == fault.layer for module in first_over(result)] if fault.layer else None,
        }


def healthy_runs(model, traces):
    for trace in traces[: model.healthy_runs]:
        result = od.diagnose(model.export, None, trace, max_new_tokens=STEPS)
        causes = [finding.cause for finding in result.findings]
        yield {"model": model.name, "healthy": causes, "usual": [module is not None for module in first_over(result)]}


def run_model(seed, index):
    """Plant one model's share of a shuffled round of all kinds."""
    chosen, rows = all_models(), []
    order = np.random.default_rng(seed).permutation(KINDS)
    kinds = itertools.islice(itertools.cycle(order), sum(model.faults for model in chosen[:index]), None)
    with tempfile.TemporaryDirectory() as scratch:
        traces = record_references(chosen[index].source, Path(scratch))
        planted = planted_runs(chosen[index], traces[0], kinds, np.random.default_rng([seed, index]))
        for row in itertools.chain(planted, healthy_runs(chosen[index], traces)):
            print(json.dumps({key: value for key, value in row.items() if key != "usual"}), flush=True)
            rows.append(row)
    return rows


def summarise(rows):
    planted = [row for row in rows if row.get("effect")]
    in_layers = [row for row in planted if row["usual"]]
    healthy = [row for row in rows if "healthy" in row]
    scores = np.sum([row["usual"] for row in in_layers], axis=0)
    best, real = int(scores.argmax()), [row for row in planted if "tiny" not in row["model"]]
    noisy = [row for row in healthy if "fp32" in row["model"] and set(row["healthy"]) - {"near-tie"}]
    print(f"\n{len({row['kind'] for row in planted})} kinds of fault", end="; ")
    print(f"{sum(row.get('effect') is False for row in rows)} plants took no effect and were left out")
    for label, count, among in (
        ("right cause and module first", sum(row["right"] for row in planted), planted),
        ("  and confirmed", sum(row["right"] and row["confirmed"] for row in planted), planted),
        ("  on the real models", sum(row["right"] for row in real), real),
        ("  with built-in ops only", sum(row["portable"] for row in planted), planted),
        ("faults in a module: diagnose", sum(row["right"] for row in in_layers), in_layers),
        (f"  first layer over {TOLERANCES[best]:.2g}, its best tolerance", scores[best], in_layers),
        ("healthy runs blamed on a layer", sum("layer" in row["healthy"] for row in healthy), healthy),
        ("  by the usual method", sum(row["usual"][best] for row in healthy), healthy),
        ("healthy fp32 runs with more than a near-tie", len(noisy), [r for r in healthy if "fp32" in r["model"]]),
    ):
        print(f"{label}: {count} of {len(among)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    work = partial(run_model, parser.parse_args().seed)
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        summarise([row for rows in pool.map(work, range(len(all_models()))) for row in rows])


if __name__ == "__main__":
    main()
