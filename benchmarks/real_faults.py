"""Faults of OpenVINO, GenAI or the exporter themselves. Nothing is planted: each input only meets one."""

import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai

import ovdebug as od
from tests import models, scripts
from tests.models import F32, PROMPT


def prefix_cache_ignores_the_adapter(work):
    model = od.export(models.SMOLLM)
    with od.capture(work / "case"):
        adapter = genai.Adapter(models.lora(work / "lora.safetensors", model, 0.2))
        pipe = scripts.llm(model, adapters=genai.AdapterConfig(adapter))
        for config in (genai.AdapterConfig(adapter), genai.AdapterConfig()):
            pipe.generate(scripts.LONG + PROMPT, max_new_tokens=8, adapters=config)
    return od.diagnose(work / "case", max_new_tokens=2), ("pipeline", "enable_prefix_caching")


def sdpa_stays_in_a_chat(work):
    with od.capture(work / "case"):
        pipe = scripts.llm(models.tiny(), ATTENTION_BACKEND="SDPA")
        pipe.generate(genai.ChatHistory([{"role": "user", "content": "Hi"}]), max_new_tokens=2)
        with suppress(RuntimeError):
            pipe.generate(PROMPT, max_new_tokens=2)
    return od.diagnose(work / "case", max_new_tokens=2), ("state", "earlier calls")


def fp16_export_rounds_the_rotary_table(work):
    original, export = models.with_sharp_attention(work)
    prompt = " ".join(np.random.default_rng(1).choice(scripts.PROMPTS[1].split(), 300))
    return od.diagnose(export, prompt, original, max_new_tokens=6, **F32), ("layer", "model.rotary_emb")


def attention_gives_nan_for_a_masked_row(work):
    query = ops.parameter([1, 2, 4, 8], ov.Type.f32, name="query")
    mask = ops.parameter([1, 1, 4, 4], ov.Type.boolean, name="mask")
    attention = ops.scaled_dot_product_attention(query, query, query, mask, name="attention")
    ov.save_model(ov.Model([attention], [query, mask]), work / "model.xml")
    inputs = {"query": np.ones((1, 2, 4, 8), np.float32), "mask": np.tri(4, k=-1, dtype=bool)[None, None]}
    return od.diagnose(work / "model.xml", inputs=inputs, **F32), ("overflow", "attention")


FAULTS = [
    prefix_cache_ignores_the_adapter,
    sdpa_stays_in_a_chat,
    fp16_export_rounds_the_rotary_table,
    attention_gives_nan_for_a_masked_row,
]


def run(fault):
    with tempfile.TemporaryDirectory() as work:
        result, answer = fault(Path(work))
    said = [(one.cause, one.layer or one.setting, one.confirmed) for one in result.findings]
    return {"fault": fault.__name__, "right": bool(said) and said[0][:2] == answer, "said": said}
