"""A debugger for OpenVINO GenAI.

Names are imported when first used, so `import ovdebug` loads neither openvino nor torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_MODULES = {
    "errors": ("OvdebugError", "OvdebugWarning"),
    "tensors.convert": ("to_numpy", "to_tensor"),
    "tensors.preview": ("flat_preview", "preview", "print_array", "print_expr", "print_tensor"),
    "tensors.description": ("tensor_type",),
    "tensors.fitting": ("fit", "per_token"),
    "tensors.making": (
        *("zeros", "ones", "lowest", "highest", "ramp", "from_bitmap", "from_bytes"),
        *("bf16_to_f32", "f32_to_bf16", "first_scalar"),
    ),
    "graph.hub": ("export",),
    "graph.weights": ("weights",),
    "formats.registry": ("from_npy", "load", "save"),
    "checks.comparison": ("Comparison", "assert_close", "compare", "max_diff"),
    "checks.files": ("read_tensor",),
    "tokens.vocabulary": ("print_token_id",),
    "traces.event": ("Event",),
    "traces.hooks": ("NonFiniteError", "PrintHook", "SaveHook", "StopOnNan"),
    "traces.checking": ("CheckHook",),
    "traces.recorder": ("record",),
    "traces.trace": ("Trace",),
    "traces.diff": ("diff",),
    "runtime.watch": ("watch",),
    "runtime.stepper": ("Stepper",),
    "runtime.plain": ("infer",),
    "runtime.pipelines.opening": ("open_pipeline",),
    "diagnosis.diagnose": ("diagnose",),
    "reference.modules": ("watch_module",),
    "reference.language": ("run_transformers",),
    "diagnosis.recipe.search": ("find_recipe",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ovdebug' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"ovdebug.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
