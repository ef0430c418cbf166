"""Real faults of the NPU plugin, with the CPU executing its models. GenAI on the CPU says what is right."""

import sys

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.runners.media import as_sound
from tests import architectures, models, plants, staged_models
from tests.commands import assert_refused, ovdebug, strict_json
from tests.models import F32, PROMPT

NPU = {"NPU_USE_NPUW": "YES", "NPUW_DEVICES": "CPU", "NPUW_ONLINE_PIPELINE": "NONE"} | F32
SMALL = NPU | {"MAX_PROMPT_LEN": 128, "MIN_RESPONSE_LEN": 64}
CHUNKED = SMALL | {"NPUW_LLM_PREFILL_CHUNK_SIZE": 64}
CPU = F32 | {"KV_CACHE_PRECISION": "f32", "ATTENTION_BACKEND": "SDPA"}
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 256}
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="only the wheel for Windows has the NPU's compiler")


def last_reply(model, device, properties, *lengths, steps=6):
    pipe = genai.LLMPipeline(model, device, **properties)
    prompts = (ov.Tensor(np.random.default_rng(0).integers(4, 300, (1, length))) for length in lengths)
    return [pipe.generate(one, max_new_tokens=steps, ignore_eos=True).tokens for one in prompts][-1]


def last_transcript(device, properties, *names, **settings):
    pipe = genai.WhisperPipeline(od.export(models.WHISPER), device, **properties)
    sounds = (as_sound(staged_models.spoken(name)).tolist() for name in names)
    return [str(pipe.generate(one, max_new_tokens=8, **settings)) for one in sounds][-1]


@pytest.fixture
def diagnosed(tmp_path):
    """Return a function that captures another, and gives its result and its diagnosis."""

    def run(script, *arguments, **options):
        with od.capture(tmp_path / "case"):
            got = script(*arguments, **options)
        return got, od.diagnose(tmp_path / "case")

    return run


def plugins_fault(result, *words):
    finding = result.findings[0]
    assert (result.verdict, finding.origin, finding.confirmed) == ("faulty", "plugin", True), str(result)
    assert all(word in finding.summary for word in words), finding.summary
    return finding


def test_a_prompt_just_past_a_chunk_is_named_with_its_module_and_its_cure(diagnosed):
    model = architectures.model("lfm2")
    got, result = diagnosed(last_reply, model, "NPU", CHUNKED, 65)
    finding = plugins_fault(result, "65 tokens", "chunks of 64")
    assert (finding.layer, finding.fix) == ("model.layers.0.conv", {"properties": {"PREFILL_HINT": "STATIC"}})
    assert got != last_reply(model, "CPU", CPU, 65) == last_reply(model, "NPU", CHUNKED | finding.fix["properties"], 65)


@pytest.mark.slow
def test_a_prompt_of_one_token_after_another_call_needs_a_new_pipeline(tiny, diagnosed):
    got, result = diagnosed(last_reply, tiny, "NPU", SMALL, 5, 1)
    finding = plugins_fault(result, "an earlier call", "one token")
    assert (len(result.findings), finding.call, finding.fix) == (1, 1, {"fresh_pipeline": True})
    assert got != last_reply(tiny, "CPU", CPU, 5, 1) == last_reply(tiny, "NPU", SMALL, 1)


def test_the_stepper_does_not_meet_that_fault(tiny):
    used, fresh = (od.Stepper(tiny, "NPU", **SMALL) for _ in range(2))
    list(used.start([5, 9, 17]).generate(3))
    assert np.array_equal(used.start([40]).step().logits, fresh.start([40]).step().logits)


@pytest.mark.slow
def test_whispers_second_language_is_cured_by_giving_it(diagnosed):
    got, result = diagnosed(last_transcript, "NPU", NPU, "english", "german")
    finding = plugins_fault(result, "language", "an earlier call")
    assert (finding.call, finding.fix) == (1, {"generation": {"language": "<|de|>"}})
    right = last_transcript("CPU", F32, "german")
    assert got != right == last_transcript("NPU", NPU, "english", "german", **finding.fix["generation"])


@pytest.mark.slow
def test_a_cache_longer_than_the_window_in_2026_3(tmp_path):
    wide = plants.edit_json(models.tiny(variant="original"), tmp_path / "original", "config.json", **MISTRAL)
    model = models.export_original(wide, tmp_path / "fp32")
    flags = ["-p", PROMPT, "-n", 6, "--device", "NPU", "--release", "2026.3", "--json"]
    finding = strict_json(ovdebug("diagnose", model, *flags, *models.as_flags(NPU)))["findings"][0]
    assert (finding["origin"], finding["confirmed"], "window (256)" in finding["summary"]) == ("plugin", True, True)
    cured = strict_json(ovdebug("run", model, *flags, *models.as_flags(NPU | finding["fix"]["properties"])))
    assert cured["tokens"] == [step.token_id for step in od.Stepper(model, **CPU).start(PROMPT).generate(6)]


def test_what_is_wrong_on_the_cpu_too_is_not_the_npus(tiny, tmp_path):
    broken = plants.edit_graph(
        tiny, tmp_path / "model", plants.behind_output("model.layers.1.mlp", plants.only_in_decode(-3))
    )
    result = od.diagnose(broken, PROMPT, tiny, device="NPU", max_new_tokens=4, **SMALL)
    assert result.findings[0].origin == "export", str(result)


def chat(model):
    pipe = genai.LLMPipeline(model, "NPU", **SMALL)
    pipe.start_chat()
    return [pipe.generate(turn, max_new_tokens=6) for turn in (PROMPT, "Tell me a story.", PROMPT)]


def with_a_draft(model, device, draft):
    drafting = genai.draft_model(model, draft, **(SMALL if draft == "NPU" else F32))
    pipe = genai.LLMPipeline(model, device, draft_model=drafting, **(SMALL if device == "NPU" else F32))
    return pipe.generate(PROMPT, max_new_tokens=6, num_assistant_tokens=3)


def about_a_picture(properties=SMALL):
    pipe = genai.VLMPipeline(models.tiny("llava"), "NPU", DEVICE_PROPERTIES={"NPU": properties})
    return pipe.generate("Hi", images=[ov.Tensor(staged_models.picture()[None])], max_new_tokens=4)


def embedded(**config):
    return genai.TextEmbeddingPipeline(od.export(models.MINILM), "NPU", **config, **NPU).embed_query(PROMPT)


HEALTHY = {
    "chat": lambda: chat(models.tiny()),
    "chunks": lambda: last_reply(models.tiny(), "NPU", CHUNKED, 65),
    "whisper": lambda: last_transcript("NPU", NPU, "german"),
    "picture": about_a_picture,
    "embedding": embedded,
    "embedding of one shape": lambda: embedded(batch_size=1, max_length=32, pad_to_max_length=True),
    "draft on the CPU": lambda: with_a_draft(models.tiny(), "NPU", "CPU"),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_script_passes(name, diagnosed):
    result = diagnosed(HEALTHY[name])[1]
    assert (result.verdict, result.findings) == ("healthy", ()), str(result)


def test_a_draft_on_the_npu_leaves_the_model_on_the_cpu_with_sdpa(tiny, diagnosed):
    result = diagnosed(with_a_draft, tiny, "CPU", "NPU")[1]
    assert (result.verdict, result.device, result.backend) == ("healthy", "CPU", "SDPA"), str(result)


def test_auto_without_the_npu_has_none_of_its_limits(tiny):
    result = od.diagnose(tiny, "sky " * 70, device="AUTO:-NPU", max_new_tokens=2, **F32)
    assert (result.verdict, result.backend) == ("healthy", "PA"), str(result)
    with pytest.raises(od.OvdebugError, match=r"takes AUTO:-NPU for the NPU.*AUTO:CPU"):
        od.diagnose(tiny, PROMPT, device="AUTO:-NPU", ATTENTION_BACKEND="SDPA")


@pytest.mark.parametrize("kind", ["speech", "picture"])
def test_a_decoders_layers_are_tapped_on_the_npu_as_on_the_cpu(kind):
    def first_rows(device, properties):
        events = []
        if kind == "speech":
            how, name = (genai.WhisperPipeline, od.export(models.WHISPER)), "**.decoder.layers.1"
            asked = [as_sound(staged_models.spoken("english")).tolist()], {}
        else:
            how, name = (genai.VLMPipeline, models.tiny("llava")), "**.language_model.layers.1"
            asked = ["Hi"], {"images": [ov.Tensor(staged_models.picture()[None])]}

        def keep(event):
            events.extend(event.array.reshape(-1, event.array.shape[-1]).copy() if event.kind == "layer" else ())

        with od.open_pipeline(*how, device, taps=name, hooks=keep, **properties) as pipe:
            pipe.generate(*asked[0], **asked[1], max_new_tokens=3)
        return np.array(events)

    ours = first_rows("NPU", NPU)
    np.testing.assert_allclose(ours, first_rows("CPU", F32 | {"KV_CACHE_PRECISION": "f32"}), atol=0.02)


def test_a_default_that_keeps_a_scripts_model_from_compiling_is_named(tiny, diagnosed):
    def script():
        with pytest.raises(RuntimeError):
            genai.LLMPipeline(tiny, "NPU", NPUW_DEVICES="CPU")

    finding = plugins_fault(diagnosed(script)[1], "does not compile")
    assert (finding.cause, finding.fix) == ("compile", {"properties": {"NPUW_ONLINE_PIPELINE": "NONE"}})


@pytest.mark.slow
def test_a_setting_that_breaks_the_reply_is_the_one_finding(tiny, diagnosed):
    key = "NPUW_LLM_MAX_GENERATION_TOKEN_LEN"
    got, result = diagnosed(last_reply, tiny, "NPU", SMALL | {key: 8}, 5)
    assert (plugins_fault(result, key).fix, len(result.findings)) == ({"properties": {key: None}}, 1)
    assert got != last_reply(tiny, "CPU", CPU, 5) == last_reply(tiny, "NPU", SMALL, 5)


@pytest.mark.slow
def test_a_fault_of_a_vlms_language_model_gets_a_fix_where_its_properties_are(diagnosed):
    key = "NPUW_LLM_ENABLE_BLOCK_BASED_KV_CACHE"
    finding = plugins_fault(diagnosed(about_a_picture, CHUNKED | {key: "YES"})[1], key)
    assert finding.fix == {"properties": {"DEVICE_PROPERTIES": {"NPU": CHUNKED}}}


def compiled(folder, middle, shape=(1, 8), *flags):
    x = ops.parameter(list(shape), np.float32, name="x")
    (odd := middle(ops.relu(x))).set_friendly_name("the/middle")
    ov.save_model(ov.Model([ops.tanh(ops.convert(odd.output(0), "f32"))], [x]), folder / "m.xml")
    np.save(folder / "x.npy", np.ones((1, 8), np.float32))
    given = ["--input", f"x={folder / 'x.npy'}", "--device", "NPU", "--property", "NPU_PLATFORM=4000", *flags]
    return ovdebug("diagnose", folder / "m.xml", *given, "--json")


@pytest.mark.skipif(sys.platform == "win32", reason="the wheel for Windows has the NPU's compiler")
def test_without_the_compiler_a_platform_is_refused(tmp_path):
    assert_refused(compiled(tmp_path, ops.sigmoid), "compiler", "Windows", "NPUW_DEVICES=CPU")


@on_windows
@pytest.mark.portable
def test_an_op_that_the_compiler_lacks_is_named(tmp_path):
    [finding] = strict_json(compiled(tmp_path, ops.unique))["findings"]
    assert (finding["cause"], finding["confirmed"], finding["origin"]) == ("compile", True, "plugin")
    assert finding["op"] == [{"name": "the/middle", "type": "Unique"}] and "4000" in finding["summary"]


@on_windows
def test_a_setting_that_the_compiler_refuses_is_named(tmp_path):
    flags = "--property", "NPU_COMPILATION_MODE_PARAMS=nonsense=1", "--property", "NPU_TILES=2"
    [finding] = strict_json(compiled(tmp_path, ops.sigmoid, (1, 8), *flags))["findings"]
    assert (finding["origin"], finding["fix"]) == ("application", {"properties": {"NPU_COMPILATION_MODE_PARAMS": None}})


@on_windows
def test_open_shapes_are_named(tmp_path):
    [finding] = strict_json(compiled(tmp_path, ops.sigmoid, (1, -1)))["findings"]
    assert finding["confirmed"] and "model.reshape({'x': [1, 8]})" in finding["advice"]


@on_windows
def test_what_compiles_and_cannot_run_is_no_pass(tmp_path):
    result = strict_json(compiled(tmp_path, ops.sigmoid))
    assert (result["verdict"], result["findings"]) == ("incomplete", [])
    assert any("compiles for the NPU 4000" in one["why"] for one in result["coverage"])


@on_windows
def test_an_op_in_a_language_model_is_named_with_its_module(tiny, tmp_path):
    def noisy(value):
        drawn = ops.multinomial(ops.reshape(ops.abs(value), [1, -1], False), ops.constant(1), "i32", True, False)
        return ops.add(value, ops.convert(drawn, "f32"))

    broken = plants.edit_graph(tiny, tmp_path / "m", plants.behind_output("model.layers.1.mlp.up_proj", noisy))
    given = {"NPU_PLATFORM": "4000", "NPUW_ONLINE_PIPELINE": "NONE", "MAX_PROMPT_LEN": 64, "MIN_RESPONSE_LEN": 64}
    finding = plugins_fault(od.diagnose(broken, PROMPT, device="NPU", **given), "Multinomial")
    assert finding.layer.startswith("model.layers.1.mlp")


@pytest.mark.slow
def test_a_sampled_prompt_of_one_token_is_not_blamed_for_the_draws_that_test_it(tiny, diagnosed):
    def reply(device, properties):
        pipe = genai.LLMPipeline(tiny, device, **properties)
        return pipe.generate(ov.Tensor(np.array([[40]])), max_new_tokens=6, ignore_eos=True, do_sample=True).tokens

    got, result = diagnosed(reply, "NPU", SMALL)
    assert got == reply("CPU", CPU) and result.healthy, str(result)


@pytest.mark.slow
def test_what_a_text_pipeline_ignores_in_device_properties_is_neither_a_limit_nor_a_fix(diagnosed):
    model, nested = architectures.model("lfm2"), {"DEVICE_PROPERTIES": {"NPU": CHUNKED}}
    got, result = diagnosed(last_reply, model, "NPU", nested, 129)
    finding = plugins_fault(result, "129 tokens", "chunks of 64")
    assert finding.fix == {"properties": {"PREFILL_HINT": "STATIC"}}
    assert (
        got != last_reply(model, "CPU", CPU, 129) == last_reply(model, "NPU", nested | finding.fix["properties"], 129)
    )
    assert any("ignores MAX_PROMPT_LEN" in note for note in result.notes)


@pytest.mark.parametrize("given", [{"NPUW_LLM_PREFILL_CHUNK_SIZE": 50}, {"MAX_PROMPT_LEN": -5}])
def test_a_size_that_is_refused_is_the_users_to_correct(tiny, given, tmp_path):
    with pytest.raises(RuntimeError), od.capture(tmp_path / "case"):
        last_reply(tiny, "NPU", SMALL | given, 5)
    finding = od.diagnose(tmp_path / "case").findings[0]
    assert (finding.cause, finding.origin, finding.setting) == ("compile", "application", *given)


@pytest.mark.slow
def test_a_long_reply_that_the_static_cache_has_ended_is_named(tiny, diagnosed):
    got, result = diagnosed(last_reply, tiny, "NPU", SMALL, 120, steps=100)
    assert 32 < len(got[0]) < 100
    assert [(one.cause, one.setting) for one in result.findings] == [("capacity", "MIN_RESPONSE_LEN")]


@pytest.mark.slow
def test_the_cpu_is_not_called_wrong_for_differing_from_a_wrong_npu(diagnosed):
    two_faults = CHUNKED | {"NPUW_LLM_MAX_GENERATION_TOKEN_LEN": 8, "GENERATE_HINT": "BEST_PERF"}
    _, result = diagnosed(last_reply, architectures.model("lfm2"), "NPU", two_faults, 65)
    assert {one.origin for one in result.findings} == {"plugin"} and "go wrong too" not in str(result)


@pytest.mark.slow
def test_a_tie_between_experts_is_no_fault_of_the_llm_mode(tmp_path):
    model, text = architectures.model("granitemoe"), "573. Give a JSON object that describes a book. How do"
    limits = {"MAX_PROMPT_LEN": 128, "MIN_RESPONSE_LEN": 64, "NPUW_LLM_PREFILL_CHUNK_SIZE": 64}
    result = od.diagnose(model, text, device="NPU", chat_template=False, max_new_tokens=1, **NPU, **limits)
    assert result.verdict == "incomplete" and "near tie" in " ".join(result.gaps), str(result)
