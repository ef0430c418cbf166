"""What ovdebug uses of OpenVINO's Python API on a plain IR, for the releases that lack it."""

import sys
from importlib import import_module
from typing import Any

from ovdebug.releases.release import OLDEST_WITH_GENAI, loaded


def backport(ov: Any) -> None:
    """Add to the `openvino` module and its nodes. What the release has is left as it is."""
    if loaded() >= OLDEST_WITH_GENAI:
        return
    # Before 2025.0 these are in `openvino.runtime` alone, which later releases have dropped.
    for name in ("op", "opset13"):
        if not hasattr(ov, name):
            sys.modules[f"openvino.{name}"] = module = import_module(f"openvino.runtime.{name}")
            setattr(ov, name, module)

    def tensor_view(constant: Any) -> Any:
        element, shape = constant.get_element_type(), constant.get_output_shape(0)
        return ov.Tensor(element, shape) if 0 in shape else ov.Tensor(constant.data.reshape(-1), shape, element)

    methods = {
        # Unlike its friendly name, a node's name is its type and its instance's number.
        "get_instance_id": lambda node: int(node.get_name().rpartition("_")[2]),
        "get_variable_id": lambda node: node.get_attributes()["variable_id"],
        "get_tensor_view": tensor_view,
    }
    for name, method in methods.items():
        if not hasattr(ov._pyopenvino.Node, name):
            setattr(ov._pyopenvino.Node, name, method)
