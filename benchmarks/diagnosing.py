"""What `diagnose` costs."""

import subprocess
import sys

from benchmarks.running import PROMPT
from benchmarks.timing import process, report
from ovdebug.models import hub
from tests import models

RUN_MODEL = (
    "import sys, openvino_genai as g; g.LLMPipeline(sys.argv[1], 'CPU').generate(sys.argv[2], max_new_tokens=32)"
)
RUN_REFERENCE = """
import sys, torch, transformers as t
model = t.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
tokenizer, turn = t.AutoTokenizer.from_pretrained(sys.argv[1]), [{"role": "user", "content": sys.argv[2]}]
turn = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
model.generate(**turn, max_new_tokens=32, do_sample=False)
"""


def diagnose_beside_its_parts(label, source, export):
    model, reference = process("-c", RUN_MODEL, export, PROMPT), process("-c", RUN_REFERENCE, source, PROMPT)
    ours = process("-m", "ovdebug", "diagnose", export, "--reference", source, "-p", PROMPT)
    print(f"<!-- {label}: {ours.output.splitlines()[0]} -->")
    report(f"`diagnose`, {label}, s", ours.seconds, "each side once", model.seconds + reference.seconds, "4", 4)
    report("the same, peak MiB", ours.peak, "the larger side", max(model.peak, reference.peak), "1.5", 1.5)


def diagnosing(scratch):
    diagnose_beside_its_parts("SmolLM2-135M int4", models.SMOLLM, hub.export(models.SMOLLM, "int4"))


def large(scratch):
    medium = "HuggingFaceTB/SmolLM2-360M-Instruct"
    diagnose_beside_its_parts("SmolLM2-360M int8", medium, hub.export(medium, "int8"))
    folder = hub.cache_folder() / "random-1b"
    if not (folder / "int8").is_dir():
        subprocess.run([sys.executable, "-m", "benchmarks.large_model", folder], check=True, capture_output=True)
    diagnose_beside_its_parts("random 1.1 B int8", folder / "source", folder / "int8")
