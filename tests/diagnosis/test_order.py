"""What is cheap comes first, and layers are looked at only where the weights or the logits are wrong."""

import numpy as np
import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.kinds.text import needs
from tests import architectures, models, plants
from tests.commands import ovdebug, strict_json
from tests.models import F32, PROMPT

ORIGINAL = {"variant": "original"}
LONG = " ".join(models.CORPUS * 3)
ACTIVATION = "model.layers.1.mlp.act_fn"
# No model compiles with it.
UNBUILDABLE = {"INFERENCE_PRECISION_HINT": "nonsense"}


def diagnose(export, reference, prompt=PROMPT, **options):
    said = []
    return od.diagnose(export, prompt, reference, max_new_tokens=8, progress=said.append, **options), said


def causes(result):
    return [(one.cause, one.layer, one.confirmed) for one in result.findings if one.cause != "near-tie"]


def count(start, said):
    return sum(line.startswith(start) and "%" not in line for line in said)


@pytest.fixture
def templated(tiny):
    return genai.Tokenizer(tiny).apply_chat_template([{"role": "user", "content": PROMPT}], True)


@pytest.fixture
def costly(monkeypatch):
    """A tiny model then counts as a large one."""
    monkeypatch.setattr(needs, "SMALL_TRACE", 0)
    monkeypatch.setattr(needs, "STREAMED_ABOVE", 0)


@pytest.mark.parametrize("reference", ["original", "fp32"])
def test_a_template_that_is_applied_twice_is_confirmed_without_a_model(reference, tiny, templated):
    result, _ = diagnose(tiny, models.tiny(variant=reference), templated, **UNBUILDABLE)
    assert causes(result) == [("input", None, True)] and "applied twice" in result.findings[0].summary
    assert {one.step for one in result.coverage if one.checked} == {"prompt"}
    with pytest.raises(od.OvdebugError, match="nonsense"):
        diagnose(tiny, models.tiny(variant=reference), **UNBUILDABLE)


def test_so_is_another_template_than_the_original_s(tiny, tmp_path):
    other = plants.with_template(tiny, tmp_path / "m", lambda template: "Be brief. " + template)
    result, _ = diagnose(other, models.tiny(**ORIGINAL), **UNBUILDABLE)
    assert causes(result) == [("input", None, True)] and result.findings[0].origin == "export"


def test_a_thorough_diagnosis_goes_on_after_the_template(tiny, templated, tmp_path):
    broken = plants.edit_graph(tiny, tmp_path / "m", plants.behind_output(ACTIVATION, plants.times(2)))
    result = strict_json(
        ovdebug("diagnose", broken, "-p", templated, "--reference", tiny, "-n4", "--thorough", "--json")
    )
    assert [one["cause"] for one in result["findings"]][:2] == ["input", "layer"]


def test_each_step_says_what_it_found_and_a_healthy_model_has_no_layer_measured(tiny, precision):
    result, said = diagnose(tiny, models.tiny(**ORIGINAL), **precision)
    assert [line.partition(":")[0] for line in said if line.endswith(".")] == ["Calls", "Weights", "Logits"]
    assert (result.healthy, result.layers, count("Measuring each layer", said)) == (True, (), 0)
    assert result.weights_checked > 30
    assert len(diagnose(tiny, models.tiny(**ORIGINAL), thorough=True, **precision)[0].layers) > 40


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_rounding_is_confirmed_by_giving_the_original_the_same_weights(name):
    export, original = (
        models.tiny(name, one) if name == "llama" else architectures.model(name, one)
        for one in ("int4" if name == "llama" else "int8", "original")
    )
    (result, _), (thorough, _) = (diagnose(export, original, thorough=one, max_kl=9, **F32) for one in (False, True))
    assert (causes(result), result.layers, result.healthy) == ([("weight-compression", None, True)], (), True)
    assert result.findings[0].proof.after < 1e-4
    assert result.mean_kl == pytest.approx(thorough.mean_kl, rel=1e-2)


def test_a_fault_that_is_smaller_than_the_rounding_does_not_pass_as_rounding(tmp_path):
    edit = plants.behind_output(ACTIVATION, plants.times(1.01))
    result, _ = diagnose(plants.edit_graph(models.tiny(variant="int4"), tmp_path / "m", edit), models.tiny(**ORIGINAL))
    assert result.verdict == "faulty" and causes(result)[0][:2] == ("layer", ACTIVATION)


def test_a_shift_of_all_logits_does_not_pass(tiny, tmp_path):
    """It changes no probability, but it does change what a repetition penalty does."""
    edit = plants.behind_output("lm_head", lambda logits: plants.ops.add(logits, np.float32(-20)))
    shifted = plants.edit_graph(tiny, tmp_path / "m", edit)
    replies = (genai.LLMPipeline(one, "CPU", **F32) for one in (tiny, shifted))
    assert len({one.generate(PROMPT, max_new_tokens=24, repetition_penalty=1.1) for one in replies}) == 2
    result, _ = diagnose(shifted, models.tiny(**ORIGINAL), **F32)
    assert result.verdict == "faulty" and result.findings[0].layer == "lm_head"


@pytest.mark.parametrize("thorough", [False, True])
def test_a_template_that_is_applied_twice_is_found_in_a_chat_too(tiny, templated, tmp_path, thorough):
    with od.capture(tmp_path / "case"):
        pipe = genai.LLMPipeline(tiny, "CPU", **F32)
        if thorough:
            pipe.start_chat("Be brief.")
        pipe.generate(
            templated if thorough else genai.ChatHistory([{"role": "user", "content": templated}]), max_new_tokens=3
        )
    finding = od.diagnose(tmp_path / "case", thorough=thorough).findings[0]
    assert (finding.summary, finding.origin, finding.python) == (
        "the chat template is applied twice",
        "application",
        None,
    )
    assert "give it the plain text" in finding.advice


def test_a_wrong_weight_is_named_although_this_prompt_does_not_use_it(tiny, tmp_path):
    unused = genai.Tokenizer(tiny).get_vocab()[b"<image>"]

    def edit(model):
        constant = plants.constants(plants.own_ops(model, "model.embed_tokens", "Gather")[0], 0)[0]
        plants.rewrite(constant, lambda values: values * (1 + (np.arange(len(values)) == unused))[:, None])

    result, _ = diagnose(plants.edit_graph(tiny, tmp_path / "m", edit), models.tiny(**ORIGINAL), **F32)
    assert result.verdict == "faulty" and causes(result)[0][:2] == ("layer", "model.embed_tokens")


@pytest.mark.slow
def test_an_overflow_is_predicted_without_a_reference(tiny, tmp_path):
    up, down = "model.layers.2.mlp.up_proj", "model.layers.2.mlp.down_proj"
    risky = plants.edit_graph(tiny, tmp_path / "m", plants.trade_scale(up, down, 2.0**17))
    assert causes(diagnose(risky, risky, **F32)[0]) == [("overflow", up, True)]


def test_a_corrupt_cache_is_found_without_a_reference(tiny, tmp_path):
    broken = plants.edit_graph(tiny, tmp_path / "m", plants.corrupt_cache(1, 0.5))
    assert causes(diagnose(broken, broken, ATTENTION_BACKEND="SDPA", **F32)[0])[0][0] == "state"


@pytest.mark.slow
def test_a_long_prompt_s_layers_are_measured_on_its_shortest_start_that_fails(tiny, costly, tmp_path):
    broken = plants.edit_graph(tiny, tmp_path / "m", plants.behind_output(ACTIVATION, plants.times(1.5)))
    result, _ = diagnose(broken, models.tiny(**ORIGINAL), LONG, **F32)
    assert causes(result) == [("layer", ACTIVATION, True)]
    assert f"The first 64 of the prompt's {len(result.actual.prompt_ids)} tokens" in str(result)
    assert max(one.position for one in result.layers) < 70


@pytest.mark.parametrize("reference", ["original", "int4"])
def test_a_large_model_s_reference_reads_a_long_prompt_once(reference, costly):
    export = models.tiny(variant="int4")
    result, said = diagnose(export, models.tiny(variant=reference), LONG, max_kl=9)
    assert (result.healthy, result.tokens_checked, result.layers) == (True, 8, ())
    assert count("Running the reference", said) == (2 if reference == "original" else 1)
    assert not [one for one in result.coverage if one.step == "detokenizer" and "no text" in one.why.lower()]


@pytest.mark.parametrize("reference", ["original", "fp32"])
def test_there_a_fault_of_decoding_is_still_named(reference, tiny, costly, tmp_path):
    broken = plants.edit_graph(tiny, tmp_path / "m", plants.behind_output(ACTIVATION, plants.only_in_decode(2)))
    result, _ = diagnose(broken, models.tiny(variant=reference), LONG, **F32)
    assert causes(result)[0] == ("layer", ACTIVATION, True)


def test_the_baseline_reads_a_prompt_once_for_both_its_ids_and_its_logits(tiny):
    result, said = diagnose(tiny, models.tiny(**ORIGINAL), LONG, **F32)
    assert result.healthy
    assert (count("Reading the model's logits", said), count("Running the baseline", said)) == (1, 0)
    turn = genai.Tokenizer(tiny).apply_chat_template([{"role": "user", "content": LONG}], True)
    assert [*result.actual.prompt_ids] == genai.Tokenizer(tiny).encode(turn, False).input_ids.data[0].tolist()


def test_a_text_with_a_masked_token_is_not_taken_for_a_repeat_of_its_ids(tiny, tmp_path):
    tokenizer, sdpa = genai.Tokenizer(tiny), F32 | {"ATTENTION_BACKEND": "SDPA"}
    masking = plants.with_masked_token(tiny, tmp_path / "m", tokenizer.get_vocab()[b"<|end|>"])
    assert genai.Tokenizer(masking).encode("a<|end|>", False).attention_mask.data[0].tolist()[-2:] == [1, 0]
    result = od.diagnose(masking, PROMPT, tiny, max_new_tokens=1, **sdpa)
    assert not result.healthy and not any(one.confirmed for one in result.findings)
