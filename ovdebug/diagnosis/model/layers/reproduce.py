"""Runs one module of a model on recorded inputs, and compares its output with a reference's.

Usage: python reproduce.py [DEVICE]. Needs only `pip install openvino`. Exit status 1 means that the fault shows.
"""

import json
import sys
from pathlib import Path


def main() -> int:
    # Importing openvino reports usage if it finds this package.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import numpy as np
    import openvino as ov

    here = Path(__file__).parent
    case, tensors = json.loads((here / "case.json").read_bytes()), np.load(here / "tensors.npz")
    device = sys.argv[1] if len(sys.argv) > 1 else case["device"]
    model = ov.Core().read_model(here / "module.xml")
    ranks = [len(port.get_partial_shape()) for port in model.inputs]
    steps = [
        [(x := tensors[f"step{step}_input{i}"]).reshape(x.shape[x.ndim - rank :]) for i, rank in enumerate(ranks)]
        for step in range(case["steps"])
    ]
    if "NPU" in device.replace("-NPU", ""):
        model.reshape({index: ov.PartialShape(list(values.shape)) for index, values in enumerate(steps[0])})
    properties = case["properties"] if device == case["device"] else {}
    request = ov.Core().compile_model(model, device, properties).create_infer_request()
    for inputs in steps:
        output = request.infer(inputs)[0]
    expected = tensors[f"step{case['steps'] - 1}_expected"].astype(np.float64)
    expected = expected.reshape(-1, expected.size if tensors["limits"].size == 1 else output.shape[-1])
    difference = output.reshape(expected.shape) - expected
    size = np.linalg.norm(expected, axis=1)
    errors = np.linalg.norm(difference, axis=1) / size
    limits = np.resize(tensors["limits"], errors.shape)
    if case["test"] == "gain":
        label, error, limit = (
            "error of gain",
            abs(np.median((difference * expected).sum(1) / size**2)),
            case["gain_limit"],
        )
    elif case["test"] == "channel":
        channel, limit = case["channel"]
        label, error = f"error of channel {channel}", np.sqrt(np.mean(difference[:, channel] ** 2))
    else:
        worst = np.argmax(errors / limits)
        label, error, limit = "relative L2 error of the worst token", errors[worst], limits[worst]
    print(f"{case['output']!r} on {device}, OpenVINO {ov.get_version()}")
    print(f"{label}: {error:.3g}; its precision explains up to {limit:.3g}")
    print("OK" if error <= limit else "FAULT REPRODUCED")
    return 0 if error <= limit else 1


if __name__ == "__main__":
    sys.exit(main())
