"""Faults of earlier releases of GenAI themselves, with nothing planted. Each needs a release or a model of its own."""

import numpy as np
import pytest

import ovdebug as od
from ovdebug.runners.media import as_sound
from tests import models, staged_models
from tests.commands import ovdebug
from tests.models import F32, PROMPT

EXACT = F32 | {"KV_CACHE_PRECISION": "f32"}


@pytest.mark.slow
def test_paged_attention_of_2025_2_loses_mistrals_window(tmp_path, monkeypatch):
    monkeypatch.setitem(models.FAMILIES, "mistral", {"sliding_window": 32, "head_dim": 16})
    models.build_language_model(tmp_path, "mistral", models.make_tokenizer())
    first = od.diagnose(tmp_path / "fp32", PROMPT * 8, release="2025.2", max_new_tokens=4, **EXACT).findings[0]
    assert (first.confirmed, first.fix["properties"]["ATTENTION_BACKEND"]) == (True, "SDPA")
    assert first.summary.endswith("beyond the model's window of 32 tokens")


@pytest.mark.slow
def test_2025_2_shrinks_a_picture_without_smoothing_it():
    y, x = np.mgrid[:168, :168]
    stripes = np.stack([255 * (x % 2), 255 * y // 168, 255 * (y % 3 == 0)], -1).astype(np.uint8)
    model, original = staged_models.tiny("llava"), staged_models.tiny("llava", "original")
    result = od.diagnose(model, PROMPT, original, images=stripes, release="2025.2", max_new_tokens=8, **EXACT)
    assert (result.findings[0].cause, result.findings[0].origin) == ("preprocessing", "genai")
    assert {one.name: one.verdict for one in result.stages}["picture"] == "not checked"


@pytest.mark.slow
def test_2026_2_makes_one_word_of_a_chinese_sentence(tmp_path):
    spoken = staged_models.speech(tmp_path / "a.wav", "chinese")
    settings = {"language": "<|zh|>", "word_timestamps": True}
    arguments = {"audio": as_sound(spoken), "generation": settings, "word_timestamps": True, "max_new_tokens": 16}
    first = od.diagnose(od.export(models.WHISPER), release="2026.2", **arguments, **F32).findings[0]
    assert (first.summary, first.confirmed) == ("word_timestamps makes one word of several, with GenAI 2026.2", True)


@pytest.mark.slow
def test_the_reasoning_parser_of_2026_2_needs_an_opening_tag_although_told_otherwise(tiny, tmp_path):
    (tmp_path / "app.py").write_text(
        "import openvino_genai as g\n"
        "config = g.GenerationConfig(max_new_tokens=8)\n"
        "config.parsers = [g.ReasoningParser(False, False, close_tag='ou')]\n"
        f"g.LLMPipeline({str(tiny)!r}, 'CPU', **{EXACT}).generate([{PROMPT!r}], config)\n",
        "utf-8",
    )
    assert ovdebug("capture", "--release", "2026.2", tmp_path / "case", tmp_path / "app.py").returncode == 0
    assert [one.setting for one in od.diagnose(tmp_path / "case", release="2026.2").findings] == ["parsers"]
