"""Captured scripts: each feature healthy, and the faults that need a user's whole setup."""

import json

import openvino_genai as genai
import pytest
from safetensors.numpy import load_file

import ovdebug as od
from tests import models, plants, scripts
from tests.commands import assert_refused, ovdebug, strict_json
from tests.models import F32, F32_FLAG, PROMPT
from tests.scripts import LONG, PROMPTS, llm, scheduler

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def said(result):
    return [(one.cause, one.layer or one.setting, one.origin, one.call, one.confirmed) for one in result.findings]


def blame(result):
    """Leave out what 16-bit arithmetic may rightly cause: a tie, and the advice to use f32 against it."""
    return [one for one in result.findings if one.cause != "near-tie" and one.setting != "INFERENCE_PRECISION_HINT"]


@pytest.mark.parametrize("script", scripts.HEALTHY, ids=lambda script: script.__name__)
def test_a_healthy_script_gets_no_blame_at_the_default_precision(script, tiny, tmp_path):
    with od.capture(tmp_path / "case"):
        script(tiny, tmp_path)
    entries = [json.loads(path.read_text()) for path in (tmp_path / "case" / "entries").glob("*.json")]
    result = od.diagnose(tmp_path / "case", max_new_tokens=4)
    assert blame(result) == []
    assert result.calls_checked == sum(entry["method"] in ("generate", "add_request") for entry in entries) > 0
    assert result.steps
    assert not [note for note in result.unchecked if note.startswith("Not replayed") or "another reply" in note]


def test_what_is_lossy_by_design_is_said_and_not_blamed(tiny, tmp_path):
    with od.capture(tmp_path / "case"):
        scripts.eviction(tiny, tmp_path)
    result = od.diagnose(tmp_path / "case", max_new_tokens=2, **F32)
    assert (result.verdict, result.findings) == ("incomplete", ())
    [gap] = result.gaps
    assert gap.startswith("Call 0: Cache eviction drops tokens by design")


def change_adapter(model, work, size, before=(), **properties):
    adapter = genai.Adapter(models.lora(work / "lora.safetensors", model, size))
    pipe = llm(model, adapters=genai.AdapterConfig(adapter), **properties)
    for prompt in (*before, LONG + LONG[:60]):
        pipe.generate(prompt, max_new_tokens=8)
    return pipe.generate(prompt, max_new_tokens=8, adapters=genai.AdapterConfig())


def test_the_fix_gives_what_sdpa_gives_and_the_earlier_call_is_named(tiny, tmp_path):
    with od.capture(tmp_path / "case"):
        wrong = change_adapter(tiny, tmp_path, 0.3, ["Hello"], **F32)
    [finding] = od.diagnose(tmp_path / "case", max_new_tokens=2).findings
    fix = scheduler(**finding.fix["properties"]["scheduler_config"])

    assert (finding.call, "call 1 alone is enough" in " ".join(finding.evidence)) == (2, True)
    fixed = change_adapter(tiny, tmp_path, 0.3, scheduler_config=fix, **F32)
    assert wrong != fixed == change_adapter(tiny, tmp_path, 0.3, ATTENTION_BACKEND="SDPA", **F32)


@pytest.mark.slow
def test_a_fault_that_a_coarse_cache_would_excuse_is_found_at_full_precision(tiny, tmp_path):
    with od.capture(tmp_path / "case"):
        change_adapter(tiny, tmp_path, 0.07, KV_CACHE_PRECISION="u4", **F32)
    [finding] = [one for one in od.diagnose(tmp_path / "case", max_new_tokens=2).findings if one.cause == "pipeline"]
    assert (finding.setting, finding.call, finding.confirmed) == ("enable_prefix_caching", 1, True)
    assert "at full precision" in finding.evidence[-1]


@pytest.mark.parametrize("has_original", [False, True])
@pytest.mark.slow
def test_a_template_that_loses_earlier_answers_is_found_in_the_second_turn(has_original, tiny, tmp_path):
    forgetful = "{% if message['role'] != 'assistant' %}{{ message['content'] }}{% endif %}"
    broken = plants.with_template(
        tiny, tmp_path / "m", lambda text: text.replace("{{ message['content'] }}", forgetful)
    )
    with od.capture(tmp_path / "case"):
        scripts.start_chat(broken, tmp_path, **F32)
    result = od.diagnose(tmp_path / "case", reference=models.tiny(variant="original") if has_original else None)
    assert said(result) == [("input", None, "export", 1, True)]
    assert result.findings[0].summary == "the chat template loses earlier answers"
    assert has_original or od.diagnose(tmp_path / "case", call=0).healthy


@pytest.mark.slow
def test_positions_that_count_a_batchs_padding_are_found(tmp_path):
    broken = plants.edit_graph(od.export(models.DISTILGPT2), tmp_path / "m", plants.positions_from_the_masks_length)
    arguments = ["-p", "The sky is", "-p", LONG, "-n", 6, "--backend", "SDPA", F32_FLAG, "--json"]
    [finding] = strict_json(ovdebug("diagnose", broken, *arguments, "--batch"))["findings"]
    assert finding["summary"] == "positions count a batch's padding, first in transformer"
    assert (finding["origin"], finding["confirmed"], finding["fix"]) == ("export", True, {"batch": False})


def test_padding_that_a_script_feeds_without_its_mask_is_the_scripts_fault(tiny, tmp_path):
    with od.capture(tmp_path / "case"):
        pipe = llm(tiny, ATTENTION_BACKEND="SDPA", **F32)
        pipe.generate(pipe.get_tokenizer().encode(PROMPTS).input_ids, max_new_tokens=3)
    assert said(od.diagnose(tmp_path / "case")) == [("input", None, "application", 0, False)]


@pytest.mark.parametrize("in_chat", [False, True])
def test_beams_that_read_the_wrong_cache_are_found_by_their_score(in_chat, tiny, tmp_path):
    broken = plants.edit_graph(tiny, tmp_path / "m", plants.beams_keep_their_own_cache)
    with od.capture(tmp_path / "case"):
        pipe = llm(broken, ATTENTION_BACKEND="SDPA", **F32)
        if in_chat:
            pipe.start_chat()
        pipe.generate(PROMPT, max_new_tokens=12, num_beams=4)
    [finding] = od.diagnose(tmp_path / "case").findings
    assert (finding.cause, finding.setting, finding.confirmed) == ("pipeline", "num_beams", True)


def test_a_beam_that_ends_at_a_stop_token_has_its_score(tiny, tmp_path):
    pipe = llm(tiny, **F32)
    ids = pipe.get_tokenizer().encode(PROMPT).input_ids
    stop = pipe.generate(ids, max_new_tokens=6, num_beams=3).tokens[0][2]
    with od.capture(tmp_path / "case"):
        tokens = (
            llm(tiny, **F32)
            .generate(ids, max_new_tokens=6, num_beams=3, stop_token_ids={2, stop}, length_penalty=0.5)
            .tokens
        )
    assert len(tokens[0]) < 6
    assert od.diagnose(tmp_path / "case").healthy


@pytest.mark.slow
def test_a_damaged_model_cache_is_found_and_left_as_it_is(tiny, tmp_path):
    properties = {"CACHE_DIR": str(tmp_path / "cache"), "ATTENTION_BACKEND": "SDPA", **F32}
    llm(tiny, **properties)
    weight = load_file(models.tiny(variant="original") / "model.safetensors")["model.layers.1.mlp.down_proj.weight"]
    plants.damage_cache(tmp_path / "cache", weight)
    with od.capture(tmp_path / "case"):
        llm(tiny, **properties).generate(PROMPT, max_new_tokens=6)
    before = {path: path.read_bytes() for path in (tmp_path / "cache").iterdir()}

    of_case, of_model = od.diagnose(tmp_path / "case"), od.diagnose(tiny, PROMPT, **properties)

    assert said(of_case) == [("runtime-setting", "CACHE_DIR", "plugin", 0, True)]
    assert of_model.findings[0].fix == {"properties": {"CACHE_DIR": None}}
    assert {path: path.read_bytes() for path in (tmp_path / "cache").iterdir()} == before


def test_a_layers_fault_is_found_from_a_case_whose_model_has_moved(tiny, tmp_path):
    name = "model.layers.2.mlp.up_proj"
    with od.capture(tmp_path / "case"):
        scripts.start_chat(plants.scaled(tiny, tmp_path / "old", name, 3), tmp_path, **F32)
    (tmp_path / "old").rename(tmp_path / "new")
    assert_refused(ovdebug("diagnose", tmp_path / "case"), "old", "--model")
    result = od.diagnose(tmp_path / "case", reference=tiny, moved_model=tmp_path / "new", max_new_tokens=3)
    assert said(result) == [("layer", name, "export", 0, True)]
    assert result.gaps[-1].startswith("Calls 1, 2: The diagnosis stopped")


def test_a_reply_that_the_replay_does_not_give_is_not_called_healthy(tiny, tmp_path):
    model = plants.scaled(tiny, tmp_path / "m", "model.layers.2.mlp.up_proj", -3)
    with od.capture(tmp_path / "case"):
        llm(model, **F32).generate(PROMPT, max_new_tokens=6)
    [finding] = od.diagnose(tmp_path / "case", moved_model=tiny).findings
    assert (finding.cause, finding.summary) == ("unknown", "the script got another reply than its replay gives")


def test_an_adapter_that_the_case_lacks_does_not_leave_it_healthy(tiny, tmp_path):
    adapter = genai.Adapter(models.lora(tmp_path / "lora.safetensors", tiny))
    with od.capture(tmp_path / "case"):
        llm(tiny, adapters=genai.AdapterConfig(adapter), **F32).generate(PROMPT, max_new_tokens=6)
    [finding] = od.diagnose(tmp_path / "case", max_new_tokens=1).findings
    assert (finding.cause, "The replay lacks adapters" in finding.evidence[-1]) == ("unknown", True)


def test_a_call_that_fails_only_after_another_names_that(tiny, tmp_path):
    """With SDPA, GenAI stays in a chat after a ChatHistory, and then refuses a text."""
    with od.capture(tmp_path / "case"), pytest.raises(RuntimeError):
        pipe = llm(tiny, ATTENTION_BACKEND="SDPA", **F32)
        pipe.generate(genai.ChatHistory([{"role": "user", "content": "Hi"}]), max_new_tokens=2)
        pipe.generate(PROMPT, max_new_tokens=2)
    [finding] = od.diagnose(tmp_path / "case").findings
    assert (finding.call, finding.origin, finding.fix) == (1, "genai", {"fresh_pipeline": True})


@pytest.mark.slow
def test_system_and_messages_say_a_conversation_without_a_script(tiny, tmp_path):
    from transformers import AutoTokenizer

    earlier = [{"role": "user", "content": "Hi é"}, {"role": "assistant", "content": "Hello"}]
    (tmp_path / "m.json").write_text(json.dumps({"messages": earlier}), encoding="utf-8-sig")
    original, asked = models.tiny(variant="original"), ["diagnose", tiny, "--messages", tmp_path / "m.json"]
    document = strict_json(
        ovdebug(*asked, "--system", "Be brief.", "-p", PROMPT, "--reference", original, "-n", 3, F32_FLAG, "--json")
    )
    whole = [{"role": "system", "content": "Be brief."}, *earlier, {"role": "user", "content": PROMPT}]
    ids = AutoTokenizer.from_pretrained(original).apply_chat_template(
        whole, add_generation_prompt=True, return_dict=False
    )
    assert (document["findings"], document["actual"]["prompt_ids"]) == ([], ids)
    with_tools = od.diagnose(
        tiny, messages={"messages": earlier[:1], "tools": scripts.TOOLS}, reference=original, **F32
    )
    assert with_tools.healthy
    assert any("no place for tools" in line for line in with_tools.unchecked)
    (tmp_path / "m.json").write_text('[{"content": "Hi"}]')
    assert_refused(ovdebug(*asked), "m.json", "role")
    assert_refused(ovdebug("diagnose", tiny, "-p", "Hi", "--batch"), "two prompts")
    assert_refused(ovdebug("diagnose", tiny, "-p", "Hi", "--call", 0), "apply to a case")


def as_objects(tiny, work):
    adapter = genai.Adapter(models.lora(work / "lora.safetensors", tiny))
    return {
        "history": {"prompt": genai.ChatHistory([{"role": "user", "content": PROMPT}])},
        "messages": {"prompt": [{"role": "user", "content": PROMPT}], "ATTENTION_BACKEND": "SDPA"},
        "draft": {"draft_model": genai.draft_model(models.tiny(variant="int8"), "CPU")},
        "draft's path": {"draft_model": models.tiny(variant="int8")},
        "lookup": {"prompt_lookup": True},
        "adapter": {"adapters": genai.AdapterConfig(adapter)},
        "tokenizer": {"tokenizer": genai.Tokenizer(tiny)},
        "grammar": {"generation": {"structured_output_config": genai.StructuredOutputConfig(regex="[a-z ]+")}},
    }


@pytest.mark.parametrize(
    "name", ["history", "messages", "draft", "draft's path", "lookup", "adapter", "tokenizer", "grammar"]
)
@pytest.mark.slow
def test_genais_objects_work_as_arguments_too(name, tiny, tiny_reference, tmp_path):
    arguments = as_objects(tiny, tmp_path)[name]
    result = od.diagnose(tiny, reference=tiny_reference, max_new_tokens=6, **F32, **arguments)
    assert (said(result), result.healthy) == ([], name != "adapter")
    assert (result.actual.tokens == tuple(tiny_reference.tokens)) == (name not in ("adapter", "grammar"))
    assert any("in this process" in note for note in result.notes) == (name in ("draft", "adapter", "tokenizer"))


@pytest.mark.parametrize("half", ["KEY", "VALUE"])
def test_the_precision_of_half_the_cache_is_a_setting_and_no_layers_fault(half, tiny, tiny_reference):
    setting = f"{half}_CACHE_PRECISION"
    result = od.diagnose(tiny, reference=tiny_reference, **F32, **{setting: "u4"})
    assert said(result)[0] == ("runtime-setting", setting, "application", None, True)
    assert {one.cause for one in result.findings} <= {"runtime-setting", "near-tie"}


def only_a_temperature(model, work):
    folder = plants.edit_json(model, work / "m", "generation_config.json", do_sample=True, repetition_penalty=1.1)
    llm(folder, **F32).generate(PROMPT, temperature=0.3, max_new_tokens=4)


def a_dropped_handle(model, work):
    pipe, config = (
        genai.ContinuousBatchingPipeline(model, scheduler(), "CPU", F32),
        genai.GenerationConfig(max_new_tokens=6),
    )
    pipe.add_request(0, PROMPT, config)
    pipe.step()
    pipe.generate([PROMPT], [config])


def ids_in_a_chat(model, work):
    pipe = llm(model, ATTENTION_BACKEND="SDPA", **F32)
    pipe.start_chat()
    for prompt in PROMPTS:
        pipe.generate(pipe.get_tokenizer().encode(prompt), max_new_tokens=4)


def odd_limits(model, work):
    llm(model, **F32).generate(PROMPT, max_new_tokens=0, echo=True)
    llm(model, ATTENTION_BACKEND="SDPA", **F32).generate(PROMPTS, max_length=36)


@pytest.mark.parametrize("script", [only_a_temperature, a_dropped_handle, ids_in_a_chat, odd_limits])
@pytest.mark.slow
def test_less_usual_scripts_are_healthy_too(script, tiny, tmp_path):
    with od.capture(tmp_path / "case"):
        script(tiny, tmp_path)
    result = od.diagnose(tmp_path / "case", max_new_tokens=3)
    assert said(result) == []
    assert not [note for note in result.unchecked if "not judged" in note]


def test_settings_that_genai_refuses_are_the_scripts_and_later_calls_are_checked(tiny, tmp_path):
    with od.capture(tmp_path / "case"):
        pipe = llm(tiny, **F32)
        with pytest.raises(RuntimeError):
            pipe.generate(PROMPT, max_new_tokens=3, num_beams=2, num_return_sequences=5)
        pipe.generate("Hi", max_new_tokens=3)
    result = od.diagnose(tmp_path / "case")
    assert (said(result), result.calls_checked) == ([("generation-config", None, "application", 0, False)], 2)


def test_emulation_keeps_the_scripts_prefix_cache(tiny, tmp_path):
    with od.capture(tmp_path / "case"):
        change_adapter(tiny, tmp_path, 0.3, **F32)
    assert (
        od.diagnose(tmp_path / "case", emulate="f16", max_new_tokens=2).findings[0].setting == "enable_prefix_caching"
    )
