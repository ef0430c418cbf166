"""The reply that the user got: its sampler, its stopping and its adapter. The faults are GenAI's own unless planted."""

import json

import numpy as np
import openvino_genai as genai
import pytest
from safetensors.numpy import load_file, save_file

import ovdebug as od
from ovdebug.report.diagnosis import diagnosis_text
from tests import models, plants, staged_models
from tests.commands import ovdebug, strict_json
from tests.models import F32, PROMPT
from tests.scripts import llm

EXACT = F32 | {"KV_CACHE_PRECISION": "f32"}


def captured(work, model, properties=EXACT, prompt=PROMPT, **settings):
    with od.capture(work / "case"):
        reply = llm(model, **properties).generate(prompt, **{"max_new_tokens": 8} | settings)
    return work / "case", reply


def top(result):
    first = result.findings[0]
    return first.cause, first.setting, first.origin, first.confirmed


def test_a_sampled_reply_is_the_one_that_is_shown_and_judged(tiny, tmp_path):
    settings = {"do_sample": True, "temperature": 0.8, "top_k": 30, "top_p": 0.9, "repetition_penalty": 1.2}
    case, reply = captured(tmp_path, tiny, {}, **settings, streamer=lambda text: None)
    result = od.diagnose(case)

    assert (result.verdict, result.findings, result.actual.text, result.expected) == ("healthy", (), reply, None)
    assert {"sampler", "streamer"} <= {one.step for one in result.coverage if one.checked}
    assert "your reply" in diagnosis_text(result)


def test_a_scripts_reply_that_its_settings_rule_out_is_not_passed(tiny, tmp_path):
    case, _ = captured(tmp_path, tiny, do_sample=True, top_k=1)
    path = max((case / "entries").glob("*.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"result": "!!!!!!!!"}))
    result = od.diagnose(case)
    assert (result.verdict, result.findings[0].call, result.actual.text) == ("faulty", 0, "!!!!!!!!")


def test_a_draft_under_sampling_gives_tokens_that_the_model_rules_out(tiny, tmp_path):
    other = plants.scaled(tiny, tmp_path / "draft", "lm_head", -1)
    with od.capture(tmp_path / "case"):
        pipe = llm(tiny, draft_model=genai.draft_model(other, "CPU", **EXACT), **EXACT)
        pipe.generate(PROMPT, max_new_tokens=12, do_sample=True, top_k=1, num_assistant_tokens=4)
    assert top(od.diagnose(tmp_path / "case")) == ("pipeline", "draft_model", "genai", True)


@pytest.mark.slow
def test_sequences_of_one_call_pay_for_each_others_tokens(tiny, tmp_path):
    case, _ = captured(
        tmp_path, tiny, max_new_tokens=16, do_sample=True, top_k=3, num_return_sequences=3, repetition_penalty=2.0
    )
    assert top(od.diagnose(case)) == ("pipeline", "num_return_sequences", "genai", True)


def test_a_presence_penalty_rewards_a_token_whose_logit_is_negative(tiny, tmp_path):
    """A constant is no part of a distribution. GPT-2's logits lie about this far below zero."""
    lowered = plants.edit_graph(tiny, tmp_path / "m", plants.biased_logit(slice(None), -100))
    [finding] = od.diagnose(captured(tmp_path, lowered, presence_penalty=1.5)[0]).findings
    assert finding.summary == "presence_penalty=1.5 makes a repeated token likelier where its logit is negative"


def test_banned_ngrams_are_ignored_without_beams_and_beams_are_the_fix(tiny, tmp_path):
    result = od.diagnose(captured(tmp_path, tiny, max_new_tokens=24, no_repeat_ngram_size=1)[0])
    assert top(result) == ("pipeline", "no_repeat_ngram_size", "genai", True)
    assert result.findings[0].fix["generation"]["num_beams"] == 2


@pytest.mark.parametrize("start", [0, 2], ids=["a whole token", "inside a token"])
def test_a_stop_string_must_leave_the_reply(start, tiny, tmp_path):
    pipe = llm(tiny, **EXACT)
    ids = pipe.get_tokenizer().encode(PROMPT).input_ids
    pieces = [pipe.get_tokenizer().decode([one]) for one in pipe.generate(ids, max_new_tokens=40).tokens[0]]
    words = ((piece[start:], "".join(pieces[:at])) for at, piece in enumerate(pieces) if at > 1 and len(piece) > 2)
    stop = next(end for end, before in words if end.isascii() and end.strip().isalpha() and end not in before)
    case, reply = captured(tmp_path, tiny, apply_chat_template=False, max_new_tokens=40, stop_strings={stop})

    summaries = [one.summary for one in od.diagnose(case, max_new_tokens=2).findings]
    assert (stop in reply) == bool(start)
    assert summaries == [f"the stop string {stop!r} stays in the reply"] * bool(start)


def test_beams_do_not_keep_to_a_grammar(tiny, tmp_path):
    grammar = genai.StructuredOutputConfig(grammar='root ::= "yes" | "no"')
    result = od.diagnose(captured(tmp_path, tiny, num_beams=2, structured_output_config=grammar)[0], max_new_tokens=1)
    assert top(result) == ("pipeline", "num_beams", "genai", True)


@pytest.mark.slow
def test_a_vlm_is_held_to_its_settings_and_its_picture_to_the_file(tmp_path):
    from PIL import Image

    Image.fromarray(staged_models.picture()).save(tmp_path / "photo.png")
    with od.capture(tmp_path / "case"):
        bgr = od.to_tensor(np.array(Image.open(tmp_path / "photo.png"))[None, ..., ::-1].copy())
        pipe = genai.VLMPipeline(staged_models.tiny("llava"), "CPU", **EXACT)
        reply = pipe.generate(PROMPT, image=bgr, max_new_tokens=40, no_repeat_ngram_size=1).texts[0]
    result = od.diagnose(tmp_path / "case", max_new_tokens=2)
    assert [(one.setting, one.origin) for one in result.findings] == [
        ("images", "application"),
        ("no_repeat_ngram_size", "genai"),
    ]
    assert result.actual.text == reply


def test_a_parser_is_held_to_the_reply(tiny, tmp_path):
    with od.capture(tmp_path / "case"):
        config = genai.GenerationConfig(max_new_tokens=8)
        config.parsers = [genai.ReasoningParser(False, False, close_tag="ou")]
        parsed = llm(tiny, **EXACT).generate([PROMPT], config).parsed[0]
    assert parsed["reasoning_content"] and parsed["content"]
    assert od.diagnose(tmp_path / "case", max_new_tokens=1).healthy

    path = max((tmp_path / "case" / "entries").glob("*.json"))
    entry = json.loads(path.read_text())
    entry["result"]["fields"]["parsed"][0]["reasoning_content"] = ""  # As GenAI 2026.2 gives it.
    path.write_text(json.dumps(entry))
    assert top(od.diagnose(tmp_path / "case", max_new_tokens=1))[:3] == ("pipeline", "parsers", "genai")


def peft_adapter(work, tiny, **config):
    """Return an adapter whose lora_alpha / r is 4."""
    (work / "adapter").mkdir()
    (work / "adapter" / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 16, **config}))
    return models.lora(work / "adapter" / "adapter_model.safetensors", tiny, 0.1)


def with_adapter(work, model, file, *alpha):
    with od.capture(work / "case"):
        llm(model, adapters=genai.AdapterConfig(genai.Adapter(file), *alpha), **EXACT).generate(
            PROMPT, max_new_tokens=6
        )
    return work / "case"


def test_genai_ignores_lora_alpha(tiny, tmp_path):
    result = od.diagnose(with_adapter(tmp_path, tiny, file := peft_adapter(tmp_path, tiny)))
    assert top(result) == ("pipeline", "adapters", "genai", True)
    assert result.findings[0].fix == {"adapters": {str(file): 4.0}}


def test_a_merged_checkpoint_is_a_reference_for_the_right_alpha(tiny, tmp_path):
    halves = load_file(file := peft_adapter(tmp_path, tiny))

    def merge(weights):
        for name in (one for one in halves if ".lora_A." in one):
            own = name.removeprefix("base_model.model.").replace(".lora_A", "")
            weights[own] = weights[own] + 4 * halves[name.replace("lora_A", "lora_B")] @ halves[name]

    merged = plants.edit_checkpoint(models.tiny(variant="original"), tmp_path / "merged", merge)
    result = od.diagnose(with_adapter(tmp_path, tiny, file, 4.0), reference=merged)
    assert (result.verdict, result.findings, result.self_reference) == ("healthy", (), False)


def test_an_adapter_for_another_architecture_fits_no_layer(tiny, tmp_path):
    shapes = {"A": (4, 64), "B": (192, 4)}
    halves = {f"base_model.model.h.0.attn.c_attn.lora_{x}.weight": np.ones(shapes[x], np.float32) for x in shapes}
    save_file(halves, tmp_path / "other.safetensors")
    [finding] = od.diagnose(with_adapter(tmp_path, tiny, tmp_path / "other.safetensors")).findings
    assert (finding.summary, finding.origin) == (
        "the adapter other.safetensors fits no layer of the model",
        "application",
    )


def test_an_adapter_for_other_weights_is_told_by_its_base_model(tiny, tmp_path):
    doubled = lambda weights: weights.update({name: 2 * values for name, values in weights.items()})  # noqa: E731
    base = plants.edit_checkpoint(models.tiny(variant="original"), tmp_path / "base", doubled)
    case = with_adapter(tmp_path, tiny, peft_adapter(tmp_path, tiny, base_model_name_or_path=str(base)), 4.0)
    assert [one.summary for one in od.diagnose(case).findings] == [
        "the adapter adapter_model.safetensors was made for another model"
    ]


def test_rounding_is_expected_until_it_costs_more_than_allowed(tiny):
    asked = ["diagnose", models.tiny(variant="int8"), "-p", PROMPT, "-n", 4, "--reference", tiny, "--json"]
    usual, strict = ovdebug(*asked), ovdebug(*asked, "--max-kl", 1e-6)
    for run, status in ((usual, 0), (strict, 1)):
        first = strict_json(run)["findings"][0]
        assert (run.returncode, first["cause"], first["expected"]) == (status, "weight-compression", not status)
