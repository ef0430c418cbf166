import numpy as np
import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.models import hub
from tests import architectures, models, plants
from tests.models import F32, PROMPT


def pipeline_tokens(export, device, ids, count, **properties):
    pipeline = genai.LLMPipeline(export, device, ATTENTION_BACKEND="SDPA", **properties)
    return pipeline, pipeline.generate(od.to_tensor([ids]), max_new_tokens=count).tokens[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "weights", "prompt"),
    [
        (models.SMOLLM, "fp32", "What is the capital of France?"),
        (models.SMOLLM, "int4", PROMPT),
        (models.DISTILGPT2, "fp32", PROMPT),
    ],
)
def test_tokens_and_text_equal_llmpipelines(model, weights, prompt, device):
    stepper = od.Stepper(model, device, weights=weights).start(prompt)
    steps = list(stepper.generate(24))

    pipeline, tokens = pipeline_tokens(hub.export(model, weights), device, stepper.prompt_ids, 24)
    result = pipeline.generate([prompt], max_new_tokens=24)

    assert [step.token_id for step in steps] == tokens
    assert stepper.text == result.texts[0]
    assert len(stepper.prompt_ids) == result.perf_metrics.get_num_input_tokens()
    assert stepper.finished == (len(tokens) < 24) == ("France" in prompt)


@pytest.fixture(scope="module")
def stepper(tiny, device):
    return od.Stepper(tiny, device, **F32)


def test_top_tokens_and_margin_follow_from_the_logits(stepper):
    step = stepper.start(PROMPT).step()
    probabilities = np.exp(step.logits) / np.exp(step.logits).sum()
    order = np.argsort(-step.logits)
    assert [one.token_id for one in step.top(3)] == order[:3].tolist()
    assert [one.probability for one in step.top(3)] == pytest.approx(probabilities[order[:3]], rel=1e-5)
    assert step.margin == pytest.approx(step.logits[order[0]] - step.logits[order[1]])


def test_a_forced_token_is_what_the_model_goes_on_from(stepper, tiny, device):
    stepper.start([5, 6, 7])
    assert stepper.step(force=" sky").text == " sky"
    forced = stepper.tokens
    assert [step.token_id for step in stepper.generate(4)] == pipeline_tokens(
        tiny, device, [5, 6, 7, *forced], 4, **F32
    )[1]


def test_a_split_character_appears_with_its_last_piece(stepper):
    ids = stepper.start([5]).tokenizer.encode("é!").input_ids.data[0]
    assert [stepper.step(force=token).text for token in ids] == ["", "é", "!"]


@pytest.mark.parametrize("cache", ["f16", "u8"])
@pytest.mark.parametrize("back", [1, 3, 5])
def test_rewinding_gives_the_same_logits_again(tiny, cache, back):
    stepper = od.Stepper(tiny, KV_CACHE_PRECISION=cache, **F32).start(PROMPT)
    first = [stepper.step() for _ in range(5)]
    stepper.rewind(back)
    stepper.step(force=9)
    stepper.rewind(1)
    for step in first[-back:]:
        np.testing.assert_array_equal(stepper.step().logits, step.logits)


def test_the_cache_by_layer_equals_transformers(stepper, tiny_reference):
    stepper.start(PROMPT).step()
    for layer in range(4):
        for part, values in zip(("key", "value"), stepper.kv(layer), strict=True):
            od.assert_close(values, tiny_reference[0, f"kv.{layer}.{part}"], rtol=0, atol=0.05)
    with pytest.raises(od.OvdebugError, match="no layer 4"):
        stepper.kv(4)


@pytest.mark.parametrize("cache", ["f32", "f16", "u8"])
def test_an_assigned_cache_is_read_until_its_step_is_undone(tiny, cache):
    stepper = od.Stepper(tiny, KV_CACHE_PRECISION=cache, **F32).start([9, 8, 7])
    stepper.step(force=6)
    stepper.step(force=5)
    others = [stepper.kv(layer) for layer in range(4)]
    after_others = stepper.step().logits
    stepper.start([20, 21, 22]).step(force=23)
    stepper.step(force=5)
    own = stepper.step().logits
    stepper.rewind(1)
    # A quantised cache is rounded again when it is assigned or cut short.
    close = {"atol": 0.05 if cache == "u8" else 1e-6, "rtol": 0}

    for layer, (key, value) in enumerate(others):
        stepper.assign_kv(layer, key, value)

    assert np.abs(after_others - own).max() > 1
    np.testing.assert_allclose(stepper.step().logits, after_others, **close)
    stepper.assign_kv(0, value=np.zeros_like(stepper.kv(0).value))
    stepper.step()
    stepper.rewind(2)
    np.testing.assert_allclose(stepper.step().logits, after_others, **close)
    stepper.rewind(2)
    stepper.step(force=5)
    np.testing.assert_allclose(stepper.step().logits, own, atol=1e-6)


def test_a_hybrid_keeps_an_assigned_cache_when_it_replays():
    stepper = od.Stepper(architectures.model("granitemoehybrid"), **F32).start(PROMPT)
    stepper.step()
    own = stepper.step().logits
    stepper.rewind(1)

    stepper.assign_kv(2, value=-9 * stepper.kv(2).value)

    changed = stepper.step().logits
    stepper.rewind(1)
    assert np.abs(changed - own).max() > 0.1
    np.testing.assert_array_equal(stepper.step().logits, changed)
    stepper.rewind(2)
    np.testing.assert_array_equal([*stepper.generate(2)][1].logits, own)


def test_a_cache_that_does_not_fit_changes_nothing(stepper):
    stepper.start(PROMPT).step()
    key, value = stepper.kv(1)
    with pytest.raises(od.OvdebugError, match="same shape"):
        stepper.assign_kv(1, key * 0, value[:, :, 1:])
    np.testing.assert_array_equal(stepper.kv(1).key, key)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_step_that_a_hook_breaks_has_not_happened(tiny, stepper, threads):
    failures = [KeyboardInterrupt()]

    def fail_once(event):
        if event.step == 2 and event.kind == "layer" and failures:
            raise failures.pop()

    tapped = od.Stepper(tiny, taps="model.layers.2", hooks=fail_once, INFERENCE_NUM_THREADS=threads, **F32).start(
        PROMPT
    )
    with pytest.raises(KeyboardInterrupt):
        list(tapped.generate(5))
    list(tapped.generate(3))
    list(stepper.start(PROMPT).generate(5))
    assert tapped.tokens == stepper.tokens


def test_it_says_when_the_config_is_not_greedy(tiny, tmp_path):
    folder = plants.edit_json(tiny, tmp_path / "m", "generation_config.json", repetition_penalty=1.3, do_sample=True)
    with pytest.warns(od.OvdebugWarning, match=r"do_sample=True, repetition_penalty=1\.3"):
        od.Stepper(folder)


def test_stop_tokens_come_from_the_config_and_may_be_zero(tiny, tmp_path):
    stepper = od.Stepper(plants.edit_json(tiny, tmp_path / "m", "generation_config.json", eos_token_id=[0, 7]))
    assert [stepper.start([5]).step(force=token).is_stop for token in (0, 7, 2)] == [True, True, False]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda stepper: stepper.start(" "), "empty"),
        (lambda stepper: stepper.start([]), "empty"),
        (lambda stepper: stepper.start([10**6]), "outside"),
        (lambda stepper: stepper.start([5]).step(force=-1), "outside"),
        (lambda stepper: stepper.start([5]).step(force="two words"), "not one token"),
        (lambda stepper: stepper.start([5]).rewind(1), "0 have been taken"),
        (lambda stepper: stepper.start([5]).assign_kv(0, np.zeros(3)), "cache is empty"),
        (lambda stepper: stepper.start([5]).assign_kv(0), "Nothing was assigned"),
    ],
)
def test_misuse_is_refused(stepper, misuse, message):
    with pytest.raises(od.OvdebugError, match=message):
        misuse(stepper)


@pytest.mark.parametrize("cache", ["f16", "u8"])
def test_the_paged_form_gives_the_default_pipelines_tokens_over_several_blocks(tiny, cache):
    properties = {"ATTENTION_BACKEND": "PA", "KV_CACHE_PRECISION": cache, **F32}
    stepper = od.Stepper(tiny, **properties).start(PROMPT)
    steps = [stepper.step() for _ in range(80)]
    pipeline = genai.LLMPipeline(tiny, "CPU", **properties)
    ids = od.to_tensor([stepper.prompt_ids])
    assert stepper.tokens == pipeline.generate(ids, max_new_tokens=80, ignore_eos=True).tokens[0]
    stepper.rewind(40)
    np.testing.assert_array_equal(stepper.step().logits, steps[40].logits)
