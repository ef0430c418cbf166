"""`make demo`: find a real fault of GenAI 2026.4.1 in change_adapter.py, and fix it. Nothing is planted.

It exits with 1 unless the script is wrong, `diagnose` confirms why, and the script is right with the workaround.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import ovdebug as od

SCRIPT = Path(__file__).resolve().with_name("change_adapter.py")
PROGRAMS = {"python": [sys.executable], "ovdebug": [sys.executable, "-m", "ovdebug"]}


def run(folder, program, *arguments, status=0):
    """Show a command and its output, and return that."""
    print("$", program, *("samples/change_adapter.py" if one == SCRIPT else one for one in arguments), flush=True)
    command = [*PROGRAMS[program], *arguments]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, errors="replace", check=False)
    print(done.stdout, flush=True)
    require(done.returncode == status, f"that command exited with {done.returncode}, not {status}")
    return done.stdout


def require(holds, failure):
    if not holds:
        sys.exit(f"The demo failed under GenAI {genai.__version__}: {failure}.")


model = od.export("HuggingFaceTB/SmolLM2-135M-Instruct", progress=print)

import openvino_genai as genai  # noqa: E402  By now ovdebug has opted out of the telemetry that this import sends.

right = ascii(genai.LLMPipeline(model, "CPU").generate("What is the capital of France?", max_new_tokens=7))

with tempfile.TemporaryDirectory() as folder:
    print(f"1. A script asks twice, and turns its adapter off in between. It should then get {right}\n")
    replies = run(folder, "ovdebug", "capture", "case", SCRIPT)
    require(right not in replies, "the script is right, so this release may not have the fault")

    print("2. Find the cause.\n")
    diagnosis = run(folder, "ovdebug", "diagnose", "case", status=1)
    require(diagnosis.startswith("Cause: pipeline, confirmed"), "the cause was not confirmed")
    workaround = re.search(r"^import .*?^pipe = .*?$", diagnosis, re.DOTALL | re.MULTILINE)
    require(workaround, "there is no workaround")

    print("3. Paste that workaround over the line that builds the pipeline, and run the script again.\n")
    script = re.sub(r"(?m)^pipe = .*$", lambda _: workaround[0], SCRIPT.read_text("utf-8"))
    Path(folder, "fixed.py").write_text(script, "utf-8")
    replies = run(folder, "python", "fixed.py")
    require(replies.splitlines()[-1].endswith(right), "the workaround did not fix the reply")

print("Fixed: that is the reply of a pipeline that never had an adapter.")
