"""What `diagnose` costs, beside loading and running each side once."""

import subprocess
import sys
from functools import partial

from benchmarks.running import PROMPT
from benchmarks.timing import MIB, in_turns, process, report
from ovdebug.graph.ir import Graph
from ovdebug.kinds.text.needs import Needs
from ovdebug.models import hub
from ovdebug.models.exports import find_export
from ovdebug.references.opening import reference_of
from ovdebug.runners.prompts import encode_prompt, render_prompt
from tests import models
from tests.commands import ROOT

GIB, ROUNDS = 1024, 3
RUN_MODEL = (
    "import sys, openvino_genai as g; g.LLMPipeline(sys.argv[1], 'CPU').generate(sys.argv[2], max_new_tokens=32)"
)
RUN_STREAMED = "import sys, ovdebug; ovdebug.run_transformers(sys.argv[1], sys.argv[2], 32, taps=())"
RUN_REFERENCE = """
import sys, torch, transformers as t
model = t.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
tokenizer, text = t.AutoTokenizer.from_pretrained(sys.argv[1]), sys.argv[2]
if tokenizer.chat_template:
    turn = [{"role": "user", "content": text}]
    text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=32, do_sample=False)
"""


def prose(export, tokens):
    """Return a text that is about this many tokens long with the model's template."""
    tokenizer, text = find_export(export).tokenizer, " ".join((ROOT / "LICENSE").read_text().split())
    template = len(encode_prompt(tokenizer, "a", True)) - 1
    return tokenizer.decode(encode_prompt(tokenizer, text * 2, False)[: tokens - template])


def diagnose(label, export, original, prompt, *flags, **variables):
    cost = process(
        "-m", "ovdebug", "diagnose", export, "--reference", original, "-p", prompt, "-n", 32, *flags, **variables
    )
    return profiled(label, cost)


def profiled(label, cost):
    steps = "; ".join(f"{step} {seconds:.1f}" for step, seconds in cost.steps.items())
    print(f"<!-- {label}, {cost.seconds:.0f} s: {cost.output.splitlines()[0]}\n     {steps} -->", flush=True)
    return cost


def each_side(export, original, prompt):
    return process("-c", RUN_MODEL, export, prompt), process("-c", RUN_REFERENCE, original, prompt)


def diagnosing(scratch):
    for weights, target in (("fp32", 1.3), ("int4", None)):
        export, label = hub.export(models.SMOLLM, weights), f"SmolLM2-135M {weights}"
        keeping = {"OVDEBUG_KEEP": "10", "OVDEBUG_CACHE": str(scratch / weights)}
        times = in_turns(
            ROUNDS,
            once=partial(each_side, export, models.SMOLLM, PROMPT),
            first=partial(diagnose, label, export, models.SMOLLM, PROMPT),
            again=partial(diagnose, label, export, models.SMOLLM, PROMPT, **keeping),
        )
        report(f"`diagnose`, {label}, s", times["first"], "each side once", times["once"], target or "", target)
        report("the same, with the reference kept", times["again"], "each side once", times["once"], "1.0", 1.0)
    export = hub.export(models.DISTILGPT2)
    prompt = prose(export, 1000)
    sides, ours = (
        each_side(export, models.DISTILGPT2, prompt),
        diagnose("distilgpt2", export, models.DISTILGPT2, prompt, "-n", 24),
    )
    report("`diagnose`, distilgpt2, 1,000 tokens, own MiB", ours.private, "the target", 1.2 * GIB, "1", 1)
    report("the same", ours.private, "the larger side", max(side.private for side in sides), "")
    report("the same, MB of scratch", ours.scratch, "the target", 100, "1", 1)


def replaying(scratch):
    """A script that asks one question, and its case without a reference."""
    (script := scratch / "app.py").write_text(RUN_MODEL)
    arguments = script, hub.export(models.SMOLLM), PROMPT
    process("-m", "ovdebug", "capture", scratch / "case", *arguments)
    ours = partial(process, "-m", "ovdebug", "diagnose", scratch / "case")
    times = in_turns(ROUNDS, script=partial(process, *arguments), ours=lambda: profiled("A captured script", ours()))
    report("`diagnose` of a captured script, s", times["ours"], "the script", times["script"], "3", 3)


def random_model(shape, blocks, weights):
    folder = hub.cache_folder() / f"random-{shape}-{blocks}"
    if not (folder / weights).is_dir():
        command = [sys.executable, "-m", "benchmarks.large_model", shape, str(blocks), weights, folder]
        subprocess.run(command, check=True, capture_output=True)
    return folder / weights, folder / "original"


def large(scratch):
    export, original = random_model("1b", 22, "int8")
    sides, ours = each_side(export, original, PROMPT), diagnose("1.1 B", export, original, PROMPT)
    report("`diagnose`, 1.1 B int8, peak MiB", ours.peak, "the target", 3 * GIB, "1", 1)
    report("the same", ours.peak, "the larger side", max(side.peak for side in sides), "")
    report("the same, s", ours.seconds, "each side once", sum(side.seconds for side in sides), "")


def mixture(scratch):
    """Blocks of Qwen3-30B-A3B's size, int4. Its memory beyond the pipeline's is that of one block at a time."""
    export, original = random_model("moe", 4, "int4")
    own, ours = process("-c", RUN_MODEL, export, PROMPT), diagnose("mixture", export, original, PROMPT)
    report("`diagnose`, a mixture of experts, peak MiB", ours.peak, "its pipeline + 3 GiB", own.peak + 3 * GIB, "1", 1)
    report("the same, own MiB", ours.private, "its pipeline + 3 GiB", own.private + 3 * GIB, "1", 1)


def largest(scratch):
    """The shape of Llama 3 8B, int4, with 2,048 tokens. Building it takes 16 GB of memory and 20 GB of disk."""
    tokens, (export, original) = 2048, random_model("8b", 32, "int4")
    twice = diagnose("8 B, a template", export, original, render_prompt(find_export(export).tokenizer, PROMPT, True))
    short = process("-c", RUN_MODEL, export, PROMPT)
    report("`diagnose`, 8 B, a template applied twice, s", twice.seconds, "its pipeline", short.seconds, "")
    report("the same, peak MiB", twice.peak, "its pipeline", short.peak, "")
    prompt = prose(export, tokens)
    sides = process("-c", RUN_MODEL, export, prompt), process("-c", RUN_STREAMED, original, prompt)
    print(f"<!-- the model {sides[0].seconds:.0f} s and {sides[0].peak:.0f} MiB, original {sides[1].seconds:.0f} s -->")
    cost, once = diagnose("8 B", export, original, prompt), sum(side.seconds for side in sides)
    needs = Needs(Graph.read(find_export(export).xml))
    report("`diagnose`, 8 B int4, 2,048 tokens, s", cost.seconds, "each side once", once, "2", 2)
    report("the same, peak MiB", cost.peak, "the target", 10 * GIB, "1", 1)
    report("the same, own MiB", cost.private, "its estimate", needs.memory(tokens, reference_of(original)) / MIB, "")
    report("the same, MB of scratch", cost.scratch, "the target", 2000, "1", 1)
