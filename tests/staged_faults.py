"""A model and an input for each kind of pipeline that has several stages, and faults for them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import ovdebug as od
from tests import models, plants, staged_models
from tests.models import PROMPT

KINDS = ("llava", "qwen2_vl", "whisper", "embedding", "rerank", "diffusion")
DOCUMENTS = ["The air scatters blue light more than red light.", "Cats sleep."]


@dataclass
class Subject:
    export: Path
    original: object
    asked: dict

    def diagnose(self, model=None, **keywords):
        return od.diagnose(model or self.export, **{"reference": self.original, **self.asked, **keywords})


def subject(kind, work):
    if kind == "whisper":
        return Subject(od.export(models.WHISPER), models.WHISPER, {"audio": staged_models.speech(work / "speech.wav")})
    texts = {"prompt": PROMPT, "documents": DOCUMENTS}
    if kind == "embedding":
        return Subject(od.export(models.MINILM), models.MINILM, {"documents": DOCUMENTS, "pooling_type": "MEAN"})
    if kind == "rerank":
        return Subject(od.export(staged_models.RERANKER), staged_models.RERANKER, texts)
    asked = {"prompt": "What is this?", "images": staged_models.picture(), "max_new_tokens": 5}
    asked = {"prompt": "sky", "generation": {"num_inference_steps": 3}} if kind == "diffusion" else asked
    return Subject(staged_models.tiny(kind), staged_models.tiny(kind, "original"), asked)


def blame(result, weights="fp32"):
    """A healthy run may have a tie, and the cost of its own compressed weights."""
    allowed = ("near-tie", *(["weight-compression"] if weights == "int8" else []))
    return [one for one in result.findings if one.cause not in allowed]


@dataclass
class Fault:
    """`place` is the layer or the setting to be named, in this `stage`."""

    kind: str
    name: str
    cause: str
    stage: str
    place: str
    plant: Callable | None = None
    keywords: dict = field(default_factory=dict)

    def diagnose(self, subject, folder, **keywords):
        return subject.diagnose(self.plant and self.plant(subject.export, folder), **self.keywords, **keywords)

    def is_named_by(self, finding):
        said = finding.cause, finding.stage, finding.layer or finding.setting
        return said == (self.cause, self.stage, self.place)


def damaged(kind, stage, ir, module):
    def plant(export, folder):
        return plants.edit_graph(export, folder, plants.scale_weight(module, 1.5), ir)

    return Fault(kind, f"{module} too large", "layer", stage, module, plant)


def changed_mean(kind):
    def plant(export, folder):
        return staged_models.with_picture_settings(export, folder, image_mean=[0.3, 0.3, 0.3])

    return Fault(kind, "image_mean", "preprocessing", "picture", "image_mean", plant)


def nan_in_decode(export, folder):
    edit = plants.behind_output("model.decoder.layers.2.fc2", plants.only_in_decode(np.nan))
    return plants.edit_graph(export, folder, edit, "openvino_decoder_model")


def other_betas(export, folder):
    return plants.edit_json(export, folder, "scheduler/scheduler_config.json", beta_end=0.02)


# 70 pixels are 2.5 patches of 28. Python rounds that to 2, and GenAI to 3.
HALF_A_PATCH = {"images": staged_models.picture(height=70)}
FAULTS = [
    changed_mean("llava"),
    damaged(
        "llava", "vision encoder", "openvino_vision_embeddings_model", "model.vision_tower.encoder.layers.0.mlp.fc1"
    ),
    changed_mean("qwen2_vl"),
    Fault("qwen2_vl", "GenAI's own rounding of a size", "preprocessing", "picture", "picture size", None, HALF_A_PATCH),
    damaged("qwen2_vl", "vision encoder", "openvino_vision_embeddings_merger_model", "blocks.1.mlp.fc1"),
    damaged("whisper", "encoder", "openvino_encoder_model", "layers.2.fc1"),
    Fault("whisper", "NaN in a decode step", "overflow", "decoder", "model.decoder.layers.2.fc2", nan_in_decode),
    Fault(
        "embedding", "GenAI's own pooling", "postprocessing", "pooling", "pooling_type", None, {"pooling_type": None}
    ),
    damaged("embedding", "model", "openvino_model", "encoder.layer.3.intermediate.dense"),
    Fault("rerank", "a short max_length", "preprocessing", "tokens", "max_length", None, {"max_length": 12}),
    damaged("rerank", "model", "openvino_model", "bert.encoder.layer.1.output.dense"),
    Fault("diffusion", "beta_end", "preprocessing", "scheduler", "beta_end", other_betas),
    damaged("diffusion", "denoiser", "unet/openvino_model", "mid_block.attentions.0.transformer_blocks.0.attn2.to_v"),
]
