"""Compress a language model with NNCF. Written by `ovdebug recipe`; needs openvino, nncf and optimum-intel.

    python THIS_FILE FOLDER [--from FP32_EXPORT]

FOLDER becomes a complete export for openvino_genai.LLMPipeline.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

# <settings>
SOURCE = ""
OPTIONS: dict[str, Any] = {}
KEEP_INT8: list[str] = []
RUNTIME_OPTIONS: dict[str, str] = {}
CALIBRATION: list[str] = []
# </settings>

# OpenVINO and NNCF report usage if they find this package.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def export(folder: Path) -> Path:
    """Export the source without compression, in a process that gives its memory back."""
    code = "import sys; sys.modules['openvino_telemetry'] = None; import optimum.commands.optimum_cli as c; c.main()"
    command = [sys.executable, "-c", code, "export", "openvino", "--model", SOURCE]
    options = ["--weight-format", "fp32", "--library", "transformers", "--task", "text-generation-with-past"]
    if subprocess.run([*command, *options, str(folder)], check=False).returncode:
        sys.exit(f"optimum-intel could not export {SOURCE}.")
    return folder


def compress(source: Path, target: Path) -> None:
    import nncf
    import numpy as np
    import openvino as ov

    model = ov.Core().read_model(source / "openvino_model.xml")
    input_names = {name for port in model.inputs for name in port.get_names()}

    def inputs(line: str) -> dict[str, Any]:
        ids = np.array([line.split()], np.int64)
        known = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(ids.size, dtype=np.int64)[None],
            "token_type_ids": np.zeros_like(ids),
            "beam_idx": np.zeros(1, np.int32),
        }
        return {name: values for name, values in known.items() if name in input_names}

    options = OPTIONS | {"mode": nncf.CompressWeightsMode(OPTIONS["mode"])}
    if CALIBRATION:
        options |= {"dataset": nncf.Dataset(CALIBRATION, inputs), "subset_size": len(CALIBRATION)}
    model = nncf.compress_weights(model, ignored_scope=nncf.IgnoredScope(names=KEEP_INT8), **options)
    if KEEP_INT8:
        # The second pass finds only what the first one left alone.
        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
    if model.has_rt_info("runtime_options"):
        del model.get_rt_info()["runtime_options"]
    for name, value in RUNTIME_OPTIONS.items():
        model.set_rt_info(value, ["runtime_options", name])
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("openvino_model.*"))
    ov.save_model(model, target / "openvino_model.xml", compress_to_fp16=False)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compress a language model with NNCF.")
    parser.add_argument("folder", type=Path, help="where to put the model; must not exist yet")
    parser.add_argument("--from", dest="exported", type=Path, help="an fp32 export of the source, to save making one")
    given = parser.parse_args()
    if given.folder.exists():
        parser.error(f"{given.folder} exists. Remove it or choose another folder.")
    if given.exported and not (given.exported / "openvino_model.xml").is_file():
        parser.error(f"{given.exported} has no openvino_model.xml. Give an fp32 export, or leave --from out.")
    given.folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=given.folder.parent, ignore_cleanup_errors=True) as work:
        compress(given.exported or export(Path(work, "fp32")), Path(work, "compressed"))
        Path(work, "compressed").rename(given.folder)


if __name__ == "__main__":
    main()
