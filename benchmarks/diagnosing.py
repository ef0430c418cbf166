"""What `diagnose` costs, beside loading and running each side once."""

import subprocess
import sys

from benchmarks.running import PROMPT
from benchmarks.timing import MIB, process, report
from ovdebug.graph.ir import Graph
from ovdebug.kinds.text.needs import Needs
from ovdebug.models import hub
from ovdebug.models.exports import find_export
from ovdebug.references.opening import reference_of
from ovdebug.runners.prompts import encode_prompt
from tests import models
from tests.commands import ROOT

GIB = 1024
RUN_MODEL = (
    "import sys, openvino_genai as g; g.LLMPipeline(sys.argv[1], 'CPU').generate(sys.argv[2], max_new_tokens=32)"
)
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


def diagnose(label, export, source, prompt, *flags, **variables):
    cost = process(
        "-m", "ovdebug", "diagnose", export, "--reference", source, "-p", prompt, "-n", 32, *flags, **variables
    )
    print(f"<!-- {label}, {cost.seconds:.0f} s: {cost.output.splitlines()[0]} -->")
    return cost


def each_side(export, source, prompt):
    return process("-c", RUN_MODEL, export, prompt), process("-c", RUN_REFERENCE, source, prompt)


def diagnosing(scratch):
    for weights in ("fp32", "int4"):
        export, label = hub.export(models.SMOLLM, weights), f"SmolLM2-135M {weights}"
        each_side(export, models.SMOLLM, PROMPT)  # Or the baseline alone would read the libraries from disk.
        once = sum(side.seconds for side in each_side(export, models.SMOLLM, PROMPT))
        keeping = {"OVDEBUG_KEEP": "10", "OVDEBUG_CACHE": str(scratch / weights)}
        first, again = (diagnose(label, export, models.SMOLLM, PROMPT, **keeping) for _ in range(2))
        report(f"`diagnose`, {label}, s", first.seconds, "each side once", once, "1.5", 1.5)
        report("the same, with the reference kept", again.seconds, "each side once", once, "1.0", 1.0)
    export = hub.export(models.DISTILGPT2)
    prompt = prose(export, 1000)
    sides, ours = (
        each_side(export, models.DISTILGPT2, prompt),
        diagnose("distilgpt2", export, models.DISTILGPT2, prompt, "-n", 24),
    )
    report("`diagnose`, distilgpt2, 1,000 tokens, own MiB", ours.private, "the target", 1.2 * GIB, "1", 1)
    report("the same", ours.private, "the larger side", max(side.private for side in sides), "")
    report("the same, MB of scratch", ours.scratch, "the target", 100, "1", 1)


def random_llama(shape, blocks, weights):
    folder = hub.cache_folder() / f"random-{shape}-{blocks}"
    if not (folder / weights).is_dir():
        command = [sys.executable, "-m", "benchmarks.large_model", shape, str(blocks), weights, folder]
        subprocess.run(command, check=True, capture_output=True)
    return folder / weights, folder / "source"


def large(scratch):
    export, source = random_llama("1b", 22, "int8")
    sides, ours = each_side(export, source, PROMPT), diagnose("1.1 B", export, source, PROMPT)
    report("`diagnose`, 1.1 B int8, peak MiB", ours.peak, "the target", 3 * GIB, "1", 1)
    report("the same", ours.peak, "the larger side", max(side.peak for side in sides), "")
    report("the same, s", ours.seconds, "each side once", sum(side.seconds for side in sides), "")


def largest(scratch):
    """The shape of Llama 3 8B, int4, with 2,048 tokens. Building it takes 16 GB of memory and 20 GB of disk."""
    tokens, (export, source) = 2048, random_llama("8b", 32, "int4")
    cost = diagnose("8 B", export, source, prose(export, tokens))
    needs = Needs(Graph.read(find_export(export).xml))
    report("`diagnose`, 8 B int4, 2,048 tokens, peak MiB", cost.peak, "the target", 12 * GIB, "1", 1)
    report("the same, own MiB", cost.private, "its estimate", needs.memory(tokens, reference_of(source)) / MIB, "")
    report("the same, MB of scratch", cost.scratch, "the target", 8000, "1", 1)
    report("the same", cost.scratch, "its estimate", needs.scratch(tokens, 32) / 1e6, "")
