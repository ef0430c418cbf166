"""Guard a model's accuracy with pytest.

In a project, keep the test below, run `pytest --ovdebug-update` once, and commit the references that it writes.
Run as a script, this file plays that through in a temporary folder, and then lets the guard catch a regression.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import ovdebug as od

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_reply_and_every_block_stay_the_same(ovdebug_reference):
    weights = os.environ.get("WEIGHTS", "fp32")
    with (
        ovdebug_reference.run() as hook,
        od.Stepper(MODEL, weights=weights, taps="model.layers.*", hooks=hook) as stepper,
    ):
        steps = list(stepper.start("Why is the sky blue?").generate(4))
    ovdebug_reference.check(steps[0].logits, "first_logits", atol=0.05)


def main():
    with tempfile.TemporaryDirectory() as project:
        shutil.copy(__file__, Path(project, "test_model.py"))
        for title, weights, flags, status in (
            ("Without a reference the test fails, and names the flag", "fp32", [], 1),
            ("The flag writes the references", "fp32", ["--ovdebug-update"], 0),
            ("The same model passes", "fp32", [], 0),
            ("With int4 weights it fails, and shows where", "int4", [], 1),
        ):
            print(f"\n## {title}", flush=True)
            command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rN", "-p", "ovdebug.pytest_plugin", *flags]
            result = subprocess.run(command, cwd=project, env=os.environ | {"WEIGHTS": weights}, check=False)
            if result.returncode != status:
                sys.exit(f"Expected pytest to exit with {status}, not {result.returncode}.")


if __name__ == "__main__":
    main()
