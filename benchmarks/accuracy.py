"""How often `diagnose` is right: on planted faults, beside "first layer over a tolerance"; on no fault; on real ones.

Faults go to random blocks with random strengths: in SmolLM2-135M as fp32, int8 and int4, in distilgpt2, and in random
Qwen3, Gemma 3 and Phi-3 models of four blocks. No projection is scaled by less than a factor of 1.1. Each run has six
tokens. By chance, half are in bf16, a quarter use built-in ops only, and half have a trace of transformers as their
reference, the others the fp32 export. A plant that changes neither the text nor the logits is left out. A healthy run
may have a near tie, and the cost of its own weights or precision. The usual method gets the best of 25 tolerances from
1e-6 to 1. The manual's figures are for seeds 201 to 203.

python -m benchmarks.accuracy [--seed N ...]
"""

import argparse
import itertools
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import openvino as ov
import openvino_genai as genai

import ovdebug as od
from benchmarks import real_faults
from benchmarks.faults import KINDS, Site
from ovdebug.graph.language import language_inputs
from ovdebug.models import hub
from tests import models, warm_workers

STEPS = 6
# Work on the limits with other seeds, so that these stay a test of them.
SEEDS = [201, 202, 203]
TWO = ("two_weights", "weight_and_norm")
PROMPTS = [
    *("Why is the sky blue?", "Tell me a story about the sea and the ship.", "Count from one to ten, in French."),
    *("Name three colours.", "What is the capital of France, and which river runs through it?"),
]
TOLERANCES = [10 ** (exponent / 4) for exponent in range(-24, 1)]


@dataclass
class Model:
    name: str
    original: object
    export: Path
    fp32: Path
    faults: int
    healthy_runs: int


def all_models():
    formats = ("fp32", "int8", "int4")
    smollm, gpt2 = hub.export(models.SMOLLM), hub.export(models.DISTILGPT2)
    real = [Model(f"SmolLM2 {w}", models.SMOLLM, hub.export(models.SMOLLM, w), smollm, 3, 2) for w in formats]
    real.append(Model("distilgpt2 fp32", models.DISTILGPT2, gpt2, gpt2, 4, 2))
    return real + [
        Model(f"tiny {family} {weights}", *(models.tiny(family, one) for one in ("original", weights, "fp32")), 5, 2)
        for family in ("qwen3", "gemma3_text", "phi3")
        for weights in formats
    ]


def record_references(original, prompts, folder):
    for index, prompt in enumerate(prompts):
        with od.record(folder / str(index)) as hook:
            od.run_transformers(original, prompt, STEPS, hooks=hook)
    return [od.Trace(folder / str(index)) for index in range(len(prompts))]


def behaviour(export, trace, options):
    """Return the text of GenAI's own pipeline, and two steps' logits from OpenVINO's own request."""
    properties = {key: value for key, value in options.items() if key != "emulate"} | models.F32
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


def is_planted(finding, fault):
    where = (fault.layer is None or finding.layer in {fault.layer, fault.second} - {None}) and fault.setting in (
        None,
        finding.setting,
    )
    return finding.cause == fault.cause and where


def is_right(result, fault):
    named = {finding.layer for finding in result.findings}
    both = fault.second is None or {fault.layer, fault.second} <= named
    return bool(result.findings) and is_planted(result.findings[0], fault) and both


def is_inherent(finding, model, bits):
    """Whether a model without any plant has this by its weights or its precision."""
    settings = {"INFERENCE_PRECISION_HINT"} if bits == 16 else set()
    if "fp32" not in model.name:
        settings |= {"KV_CACHE_PRECISION", "DYNAMIC_QUANTIZATION_GROUP_SIZE"}
    causes = {"near-tie"} if "fp32" in model.name else {"near-tie", "weight-compression"}
    return finding.cause in causes or (finding.cause == "runtime-setting" and finding.setting in settings)


def diagnose(model, folder, trace, bits, random, **options):
    """Half of the references are transformers' trace, which has no weights, and half are the fp32 export.

    The usual method needs the layers' errors, also where `diagnose` has done without them.
    """
    reference = trace if random.random() < 0.5 else model.fp32
    keywords = models.precision(bits) | {"portable": bool(random.random() < 0.25), "max_new_tokens": STEPS} | options
    ask = partial(od.diagnose, folder, trace.run.prompt, reference, **keywords)
    return result if (result := ask()).layers else replace(result, layers=ask(thorough=True).layers)


def described(result):
    return [[one.cause, one.layer or one.setting, one.confirmed] for one in result.findings]


def planted_runs(model, trace, kinds, random):
    healthy, done = behaviour(model.export, trace, {}), 0
    while done < model.faults:
        kind, bits = next(kinds), int(random.choice([16, 32]))
        with tempfile.TemporaryDirectory(dir=hub.cache_folder()) as scratch:
            try:
                fault = kind(Site(model.export, Path(scratch, "broken"), random, trace.tokens))
            except (LookupError, ValueError):  # This model has no place for this kind.
                continue
            row = {"model": model.name, "kind": kind.__name__, "planted": fault.layer, "detail": fault.detail}
            if not takes_effect(fault, trace, healthy):
                yield row | {"effect": False}
                continue
            result = diagnose(model, fault.folder, trace, bits, random, **fault.options)
        done += 1
        # What is inherent is false too where it stands in for the plant.
        is_named = any(is_planted(one, fault) for one in result.findings)
        others = [one for one in result.findings if one.confirmed and not is_planted(one, fault)]
        yield row | {
            "effect": True,
            "bits": bits,
            "right": is_right(result, fault),
            "said": described(result),
            "confirmed": any(one.confirmed for one in result.findings[:1]),
            "false_confirmation": any(not (is_named and is_inherent(one, model, bits)) for one in others),
            "false_healthy": result.verdict != "faulty",
            "usual": [module == fault.layer for module in first_over(result)] if fault.layer else None,
        }


def healthy_runs(model, traces, random):
    for trace, bits in zip(traces[: model.healthy_runs], itertools.cycle([32, 16]), strict=False):
        result = diagnose(model, model.export, trace, bits, random)
        blame = [one for one in result.findings if not is_inherent(one, model, bits)]
        yield {
            "model": model.name,
            "bits": bits,
            "blamed": bool(blame),
            "incomplete": result.verdict == "incomplete",
            "said": described(result),
            "false_confirmation": any(one.confirmed for one in blame),
            "usual": [module is not None for module in first_over(result)],
        }


def run_model(seed, index):
    """Plant one model's share of a shuffled round of all kinds."""
    chosen, rows, random = all_models(), [], np.random.default_rng([seed, index])
    model, order = chosen[index], np.random.default_rng(seed).permutation(KINDS)
    kinds = itertools.islice(itertools.cycle(order), sum(one.faults for one in chosen[:index]), None)
    with tempfile.TemporaryDirectory() as scratch:
        traces = record_references(model.original, random.permutation(PROMPTS)[:2].tolist(), Path(scratch))
        for row in itertools.chain(planted_runs(model, traces[0], kinds, random), healthy_runs(model, traces, random)):
            print(json.dumps({"seed": seed} | {key: row[key] for key in row if key != "usual"}), flush=True)
            rows.append(row)
    return rows


def summarise(rows):
    planted = [row for row in rows if row.get("effect")]
    in_layers = [row for row in planted if row["usual"] and row["kind"] not in TWO]
    healthy = [row for row in rows if "blamed" in row]
    scores = np.sum([row["usual"] for row in in_layers], axis=0)
    best = int(scores.argmax())
    print(f"\n{len({row['kind'] for row in planted})} kinds of fault", end="; ")
    print(f"{sum(row.get('effect') is False for row in rows)} plants took no effect and were left out")
    for label, key, among in (
        ("right cause and module first", "right", planted),
        ("  in 16 bits", "right", [row for row in planted if row["bits"] == 16]),
        ("  on the real models", "right", [row for row in planted if "tiny" not in row["model"]]),
        ("  in every block", "right", [row for row in planted if row["kind"].startswith("every")]),
        ("  two at once, both named", "right", [row for row in planted if row["kind"] in TWO]),
        ("confirmed, of those that are right", "confirmed", [row for row in planted if row["right"]]),
        ("false confirmations", "false_confirmation", planted + healthy),
        ('false "Healthy"', "false_healthy", planted),
        ("healthy runs blamed", "blamed", healthy),
        ("healthy runs called incomplete", "incomplete", healthy),
        ("one fault in a module: diagnose", "right", in_layers),
    ):
        print(f"{label}: {sum(row[key] for row in among)} of {len(among)}")
    print(f"first layer over {TOLERANCES[best]:.2g}, its best tolerance: {scores[best]} of {len(in_layers)}", end="; ")
    print(f"it blames {sum(row['usual'][best] for row in healthy)} of {len(healthy)} healthy runs")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, nargs="*", default=SEEDS, help="none leaves only the real faults")
    jobs = list(itertools.product(parser.parse_args().seed, range(len(all_models()))))
    with ProcessPoolExecutor(2, get_context("spawn"), warm_workers.install) as pool:
        runs = [pool.submit(run_model, *job) for job in jobs]
        real = list(pool.map(real_faults.run, real_faults.FAULTS))
        if rows := [row for run in runs for row in run.result()]:
            summarise(rows)
    print(f"\nreal faults, nothing planted: {sum(row['right'] for row in real)} of {len(real)} named")
    for row in real:
        print(json.dumps(row))


if __name__ == "__main__":
    main()
