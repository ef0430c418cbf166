"""A LoRA adapter's file, and the scale that PEFT gives each of its products."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.formats.registry import reading
from ovdebug.formats.safetensors import Archive
from ovdebug.models.exports import read_json

CONFIG = "adapter_config.json"
_PART = re.compile(r"(?:base_model\.model\.)?(.+?)[._](?:lora[._](A|B|down|up)(?:\.default)?\.weight|(alpha))")
# These take the place of the model's own, and are no product.
_REPLACING = (".lm_head.weight", ".embed_tokens.weight")


@dataclass(frozen=True, eq=False)
class LowRank:
    """`up @ down` is added to a module's [outputs, inputs]. `scale` is None where no file gives one."""

    down: np.ndarray
    up: np.ndarray
    scale: float | None


@dataclass(frozen=True, eq=False)
class Adapter:
    """`others` are the tensors that are no half of a product."""

    products: dict[str, LowRank]
    others: list[str]
    base_model: str | None

    @property
    def replaces_weights(self) -> bool:
        return any(name.endswith(_REPLACING) for name in self.others)


def read_adapter(path: Path) -> Adapter:
    config, parts, others = read_json(path.with_name(CONFIG)), dict[str, dict[str, np.ndarray]](), []
    with reading(path):
        archive = Archive(path)
        for name in archive.names:
            if found := _PART.fullmatch(name):
                half = {"A": "down", "B": "up"}.get(found[2], found[2]) or found[3]
                parts.setdefault(found[1], {})[half] = archive.view(name).array().astype(np.float32)
            else:
                others.append(name)
    whole = {module: own for module, own in parts.items() if {"down", "up"} <= own.keys()}
    products = {module: LowRank(own["down"], own["up"], _scale(module, own, config)) for module, own in whole.items()}
    base = config.get("base_model_name_or_path")
    return Adapter(products, [*others, *sorted(parts.keys() - whole.keys())], base if isinstance(base, str) else None)


def _scale(module: str, parts: dict[str, np.ndarray], config: dict[str, Any]) -> float | None:
    rank = len(parts["down"])
    if "alpha" in parts:
        return float(parts["alpha"].reshape(-1)[0]) / rank
    patterns = config.get("alpha_pattern") or {}
    own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    if not isinstance(alpha := next(own, config.get("lora_alpha")), int | float):
        return None
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
