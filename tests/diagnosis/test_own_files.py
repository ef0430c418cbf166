"""With no reference: a GGUF file against what GenAI makes of it, and an export's files against each other."""

import json

import pytest

import ovdebug as od
from ovdebug.models.gguf_file import GgufFile
from tests import models, plants
from tests.commands import ovdebug, strict_json
from tests.models import F32, F32_FLAG, PROMPT


def said(result):
    return [(one.cause, one.origin, one.summary) for one in result.findings if not one.expected]


@pytest.mark.slow
def test_a_quantised_gguf_file_pairs_with_its_original_and_is_only_rounded(tmp_path):
    result = od.diagnose(models.gguf(tmp_path / "m.gguf", kind="Q4_1"), PROMPT, models.tiny(), max_new_tokens=4, **F32)
    assert (result.verdict, result.findings[0].cause, result.findings[0].confirmed) == (
        "healthy",
        "weight-compression",
        True,
    )
    assert result.weights_checked == 39
    assert {"model.layers.3.self_attn.k_proj", "model.layers.0.mlp.act_fn"} <= {one.name for one in result.layers}


def test_a_wrong_weight_of_a_gguf_file_is_named(tiny, tmp_path):
    reference = plants.scaled(tiny, tmp_path / "other", name := "model.layers.2.self_attn.k_proj", 1.5)
    result = od.diagnose(models.gguf(tmp_path / "m.gguf"), PROMPT, reference, max_new_tokens=2, **F32)
    assert [(one.cause, one.layer, one.confirmed) for one in result.findings] == [("layer", name, True)]


def test_genai_ignores_a_gguf_files_start_token_and_rotary_factors(tmp_path):
    """Faults of GenAI 2026.4.1 itself."""
    file = models.gguf(tmp_path / "m.gguf", adds_start=True, more={"rope_freqs.weight": [1, 1, 1, 2, 4, 8, 8, 8]})
    result = od.diagnose(file, PROMPT, chat_template=False, max_new_tokens=2, **F32)
    assert said(result) == [
        ("input", "genai", "the start token (BOS) is missing"),
        ("layer", "genai", "GenAI ignores rope_freqs.weight of the GGUF file"),
    ]
    assert f"'<|start|>{PROMPT}'" in result.findings[0].advice


def test_the_text_of_a_llama_3_file_is_cut_by_llama_3s_rule(tmp_path):
    cut = GgufFile(models.gguf(tmp_path / "m.gguf", family="llama-bpe")).tokenizer().pre_tokenizer.pre_tokenize_str
    assert [piece for piece, _ in cut("It's 1234.\n")] == ["It", "'s", "Ġ", "123", "4", ".Ċ"]


@pytest.mark.slow
def test_a_release_that_cannot_save_a_gguf_file_is_judged_on_it_too(tmp_path):
    """GenAI 2025.2 itself unpacks Q4_1 from the wrong offset."""
    file, exact = models.gguf(tmp_path / "m.gguf", kind="Q4_1"), "--property=DYNAMIC_QUANTIZATION_GROUP_SIZE=0"
    run = ovdebug("diagnose", file, "-p", PROMPT, "-n", 3, "--release", "2025.2", F32_FLAG, exact, "--json")
    first = strict_json(run)["findings"][0]
    assert (first["setting"], first["origin"], first["confirmed"]) == ("gguf", "genai", True)


def test_a_converted_tokenizer_is_held_to_the_tokenizer_json_beside_it(tiny, tmp_path):
    words = json.loads((tiny / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    folder = plants.edit_json(tiny, tmp_path / "m", "tokenizer.json", model=words | {"merges": words["merges"][:5]})
    assert said(od.diagnose(folder, PROMPT, max_new_tokens=2, **F32)) == [
        ("input", "export", "the same text is split into other tokens")
    ]


@pytest.mark.parametrize("stop", [9999, 3], ids=["outside the vocabulary", "not the end of a turn"])
def test_a_stop_token_that_cannot_end_a_turn_is_found(stop, tiny, tmp_path):
    folder = plants.edit_json(tiny, tmp_path / "m", "generation_config.json", eos_token_id=stop)
    [finding] = od.diagnose(folder, PROMPT, max_new_tokens=2, **F32).findings
    assert (finding.cause, finding.origin) == ("generation-config", "export")
    assert "'<|end|>' (id 2)" in finding.evidence[0]


def test_a_fault_of_genais_template_engine_is_genais(tiny, tmp_path):
    """Jinja prints a list as Python does. GenAI 2026.4.1 itself prints it otherwise."""
    folder = plants.with_template(tiny, tmp_path / "m", lambda text: "{{ [none, true] }}" + text)
    [finding] = od.diagnose(folder, PROMPT, max_new_tokens=2, **F32).findings
    assert (finding.cause, finding.origin, finding.confirmed) == ("input", "genai", True)
    assert "[None, True]" in finding.advice


def test_a_fault_that_needs_a_long_prompt_names_the_window(tmp_path):
    """The export has Gemma's window of 16 tokens, and the original one that is never reached."""
    original = plants.edit_json(
        models.tiny("gemma3_text", "original"), tmp_path / "s", "config.json", sliding_window=400
    )
    result = od.diagnose(models.tiny("gemma3_text"), PROMPT * 3, original, max_new_tokens=2, **F32)
    assert result.findings[0].summary.endswith("beyond the model's window of 16 tokens")
    assert "The first 16 tokens" in " ".join(result.findings[0].evidence)
