"""Runs a few ops on recorded inputs, and compares their outputs with those of the CPU in f32, one op at a time.

Usage: python reproduce.py [DEVICE]. Needs only `pip install openvino`. Exit status 1 means that the fault shows.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

FULL_PRECISION = {
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
}


def run(folder: Path, model: Any, device: str, properties: dict[str, str]) -> Iterator[list[np.ndarray]]:
    """Yield the outputs of each inference. All are made on one request."""
    import openvino as ov

    steps = json.loads((folder / "case.json").read_bytes())["steps"]
    request = ov.Core().compile_model(model, device, properties).create_infer_request()
    with np.load(folder / "tensors.npz") as tensors:
        for step in range(steps):
            request.infer([tensors[f"step{step}_input{index}"] for index in range(len(model.inputs))])
            yield [tensor.data.copy() for tensor in request.output_tensors]


def error_of(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the relative L2 error. A few huge values do not hide that of the others, which counts about a third."""
    if actual.shape != expected.shape:
        return 1.0
    if expected.dtype.kind != "f":
        return float(np.sqrt(np.mean(actual != expected)))
    kept = ~(np.isinf(expected) & (actual == expected))
    actual, expected = actual[kept].astype(np.float64), expected[kept].astype(np.float64)
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return np.inf
    if not expected.any():
        return float(actual.any())
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    usual = np.abs(expected) <= 10 * np.quantile(np.abs(expected), 0.9, method="lower")
    if not expected[usual].any():
        return float(error)
    return float(max(error, 0.3125 * np.linalg.norm((actual - expected)[usual]) / np.linalg.norm(expected[usual])))


def measure(folder: Path, device: str | None = None) -> float:
    """Return the worst error on the case's device with its properties, or on another. The CPU then runs in f32."""
    import openvino as ov

    case = json.loads((folder / "case.json").read_bytes())
    device = device or case["device"]
    properties = case["properties"] if device == case["device"] else FULL_PRECISION if device == "CPU" else {}
    steps = run(folder, ov.Core().read_model(folder / "module.xml"), device, properties)
    with np.load(folder / "expected.npz") as expected:
        return max(
            error_of(output, expected[f"step{step}_output{index}"])
            for step, outputs in enumerate(steps)
            for index, output in enumerate(outputs)
        )


def main() -> int:
    # Importing openvino reports usage if it finds this package.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino as ov

    here = Path(__file__).parent
    case = json.loads((here / "case.json").read_bytes())
    device = sys.argv[1] if len(sys.argv) > 1 else case["device"]
    error = measure(here, device)
    print(f"{', '.join(case['ops'])} on {device}, OpenVINO {ov.get_version()}")
    print(f"relative L2 error: {error:.3g}; rounding explains up to {case['limit']:.2g}")
    print("OK" if error <= case["limit"] else "FAULT REPRODUCED")
    return 0 if error <= case["limit"] else 1


if __name__ == "__main__":
    sys.exit(main())
