import numpy as np
import openvino_genai as genai
import pytest

import ovdebug as od
from tests import models, plants
from tests.commands import assert_refused, ovdebug, python, strict_json
from tests.models import F32, F32_FLAG, PROMPT

UP, DOWN = "model.layers.2.mlp.up_proj", "model.layers.2.mlp.down_proj"


def diagnose(export, reference, prompt=None, **options):
    return od.diagnose(export, prompt, reference, max_new_tokens=6, **F32 | options)


def said(result):
    return [(finding.cause, finding.layer or finding.setting, finding.confirmed) for finding in result.findings]


@pytest.mark.parametrize("family", models.FAMILIES)
def test_a_healthy_export_has_no_finding(family, record_original, device):
    result = diagnose(models.tiny(family), record_original(models.tiny(family, "original")), device=device)
    assert (said(result), result.first_divergent_step) == ([], None)
    assert len(result.layers) > 40


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_compression_is_measured_and_no_layer_is_blamed(weights, tiny_reference):
    export = models.tiny(variant=weights)
    result = diagnose(export, tiny_reference, KV_CACHE_PRECISION="f32", DYNAMIC_QUANTIZATION_GROUP_SIZE="0")
    stepper = od.Stepper(export, **result.properties).start(PROMPT)
    kls = []
    for step, token in enumerate(tiny_reference.tokens):
        p, q = (
            np.exp(row) / np.exp(row).sum()
            for row in (tiny_reference[step, "logits"][0, 0], stepper.step(token).logits)
        )
        kls.append((p * np.log(p / q)).sum())
    assert said(result)[0] == ("weight-compression", None, True)
    assert {cause for cause, *_ in said(result)} <= {"weight-compression", "near-tie"}
    assert result.mean_kl == pytest.approx(np.mean(kls), rel=0.02)


@pytest.mark.parametrize(("weights", "factor"), [("fp32", 1.005), ("int8", 1.05), ("int4", 1.3)])
@pytest.mark.parametrize("portable", [False, True])
def test_a_scaled_weight_is_named(weights, factor, portable, tiny_reference, tmp_path):
    broken = plants.scaled(models.tiny(variant=weights), tmp_path / "m", DOWN, factor)
    result = diagnose(broken, tiny_reference, portable=portable)
    assert said(result)[0] == ("layer", DOWN, True)
    assert [finding.cause for finding in result.findings].count("layer") == 1


def skip_branch(model):
    add = plants.own_ops(model, "model.layers.1", "Add")[0]
    plants.after(add, lambda _: add.input_value(0).get_node())


def skip_residual(model):
    add = plants.own_ops(model, "model.layers.1", "Add")[0]
    plants.after(add, lambda _: add.input_value(1).get_node())


def every_norm(model):
    for block in range(4):
        plants.behind_output(f"model.layers.{block}.input_layernorm", plants.times(1.01))(model)


@pytest.mark.parametrize(
    ("edit", "module", "evidence"),
    [
        (skip_branch, "model.layers.1.self_attn", "none of its ops"),
        (skip_residual, "model.layers.1", "post_attention_layernorm:input"),
        (every_norm, "model.layers.0.input_layernorm", "4 blocks"),
        (plants.behind_output(UP, plants.only_in_decode(2)), UP, "every decode step is wrong"),
        (
            lambda model: plants.after(plants.own_ops(model, "model.rotary_emb", "Sin")[0], plants.times(-1)),
            "model.rotary_emb",
            "times -1",
        ),
    ],
)
def test_faults_outside_the_weights_are_named(edit, module, evidence, tiny, tiny_reference, tmp_path):
    result = diagnose(plants.edit_graph(tiny, tmp_path / "m", edit), tiny_reference)
    assert said(result) == [("layer", module, True)]
    assert evidence in " ".join(result.findings[0].evidence)


def test_two_faults_are_both_named_and_neither_confirmed_alone(tiny, tiny_reference, tmp_path):
    once = plants.scaled(tiny, tmp_path / "a", UP, 2)
    twice = plants.scaled(once, tmp_path / "b", "model.layers.0.self_attn.v_proj", 1.5)
    assert said(diagnose(twice, tiny_reference)) == [
        ("layer", UP, False),
        ("layer", "model.layers.0.self_attn.v_proj", False),
    ]


@pytest.mark.slow
def test_an_overflow_that_is_harmless_in_f32_is_predicted_and_then_reproduced(tiny, tiny_reference, tmp_path):
    risky = plants.edit_graph(tiny, tmp_path / "m", plants.trade_scale(UP, DOWN, 2.0**17))
    predicted, emulated = diagnose(risky, tiny_reference), diagnose(risky, tiny_reference, emulate="f16")
    assert (said(predicted), predicted.first_divergent_step) == ([("overflow", UP, True)], None)
    assert "will overflow" in predicted.findings[0].summary
    assert (said(emulated)[0], emulated.first_divergent_step) == (("overflow", UP, True), 0)


@pytest.mark.parametrize(("weights", "factor"), [("fp32", 0.5), ("int4", 0.9)])
@pytest.mark.slow
def test_a_corrupt_cache_is_a_fault_of_state(weights, factor, tiny_reference, tmp_path):
    broken = plants.edit_graph(models.tiny(variant=weights), tmp_path / "m", plants.corrupt_cache(1, factor))
    found = said(diagnose(broken, tiny_reference, ATTENTION_BACKEND="SDPA"))
    assert found[0] == ("state", "model.layers.1.self_attn", True)
    assert "layer" not in [cause for cause, *_ in found]


def test_coarse_weights_do_not_hide_a_coarse_cache(precision):
    result = od.diagnose(
        models.tiny("phi3", "int4"), PROMPT, models.tiny("phi3"), max_new_tokens=6, KV_CACHE_PRECISION="u4", **precision
    )
    assert said(result)[0] == ("runtime-setting", "KV_CACHE_PRECISION", True)


@pytest.mark.parametrize(
    ("weights", "setting", "value"), [("fp32", "KV_CACHE_PRECISION", "u8"), ("int8", "KV_CACHE_PRECISION", "u4")]
)
def test_the_setting_that_restores_agreement_is_named_without_another_reference(weights, setting, value):
    assert said(diagnose(models.tiny(variant=weights), None, PROMPT, **{setting: value}))[0] == (
        "runtime-setting",
        setting,
        True,
    )


@pytest.mark.parametrize(
    ("change", "summary"),
    [
        (lambda template: "<|start|>system\nBe brief.<|end|>\n" + template, "an added system turn"),
        (lambda template: "<|start|>" + template, "BOS) is doubled"),
        (lambda template: template.replace("<|start|>{{", "{{"), "BOS) is missing"),
        (lambda template: template.replace("assistant", "model"), "another chat template"),
    ],
)
def test_other_ids_are_told_apart_and_clear_the_model(change, summary, tiny, tiny_reference, tmp_path):
    result = diagnose(plants.with_template(tiny, tmp_path / "m", change), tiny_reference)
    assert said(result) == [("input", None, True)]
    assert summary in result.findings[0].summary


def test_a_template_applied_twice_is_found_without_another_reference(tiny):
    result = diagnose(tiny, None, f"<|start|>user\n{PROMPT}<|end|>\n<|start|>assistant\n")
    assert result.findings[0].summary == "the chat template is applied twice"


def test_a_truncating_tokenizer_is_found(tiny, tiny_reference, tmp_path):
    import openvino_tokenizers  # noqa: F401 - registers the tokenizer's ops

    def keep_six(model):
        for result in model.get_results():
            names, original = result.output(0).get_names(), result.input_value(0)
            original.get_tensor().set_names(set())
            result.input(0).replace_source_output(plants.ops.slice(original, [0], [6], [1], [1]).output(0))
            result.input_value(0).get_tensor().set_names(names)

    folder = plants.edit_graph(tiny, tmp_path / "m", keep_six, "openvino_tokenizer")
    for reference in (tiny_reference, None):
        assert diagnose(folder, reference, PROMPT).findings[0].summary == "the prompt is truncated"


@pytest.mark.parametrize(
    ("changes", "setting"),
    [
        ({"do_sample": True, "temperature": 2.0}, "do_sample"),
        ({"num_beams": 3}, "num_beams"),
        ({"max_new_tokens": 2}, "max_new_tokens"),
    ],
)
def test_generation_settings_are_named(changes, setting, tiny, tiny_reference, tmp_path):
    result = diagnose(plants.edit_json(tiny, tmp_path / "m", "generation_config.json", **changes), tiny_reference)
    assert [(cause, name) for cause, name, _ in said(result)] == [("generation-config", setting)]


def test_running_past_the_stop_token_is_named(tiny, tiny_reference, tmp_path):
    stop = tiny_reference.tokens[2]
    reference = plants.edit_json(tiny, tmp_path / "m", "generation_config.json", eos_token_id=stop)
    result = diagnose(tiny, reference, PROMPT)
    assert said(result) == [("generation-config", "eos_token_id", True)]
    assert result.first_divergent_step == tiny_reference.tokens.index(stop) + 1


def test_the_same_ids_with_other_text_blame_the_detokenizer(tiny, tiny_reference, tmp_path):
    result = diagnose(plants.with_damaged_detokenizer(tiny, tmp_path / "m"), tiny_reference)
    assert (said(result), result.first_divergent_step) == ([("detokenizer", None, True)], None)


def test_limits_of_the_model_and_of_the_scheduler(tiny, tiny_reference):
    assert said(diagnose(tiny, None, "sky " * 600)) == [("capacity", None, False)]
    config = genai.SchedulerConfig()
    config.num_kv_blocks = 1
    prompt = "the sky is blue " * 12
    assert said(diagnose(tiny, None, prompt, scheduler_config=config))[0] == ("capacity", "scheduler_config", True)


def test_a_flip_within_the_noise_is_a_near_tie(tiny, tiny_reference, tmp_path):
    best, second = np.argsort(-tiny_reference[0, "logits"][0, 0])[:2]
    lead = float(np.diff(tiny_reference[0, "logits"][0, 0, [second, best]])[0])

    def tied(nudge):
        bias = np.where(
            np.arange(tiny_reference[0, "logits"].shape[-1]) == second, np.float32(lead + nudge), np.float32(0)
        )
        return plants.edit_graph(
            tiny, tmp_path / str(nudge), plants.behind_output("lm_head", lambda x: plants.ops.add(x, bias))
        )

    result = diagnose(tied(3e-5), tied(-3e-5), PROMPT, KV_CACHE_PRECISION="f32")
    assert (said(result), result.first_divergent_step) == ([("near-tie", None, True)], 0)


def test_without_layers_in_the_reference_the_answer_is_unknown(tiny, tmp_path):
    with od.record(tmp_path / "t") as hook, od.Stepper(tiny, hooks=hook, **F32) as stepper:
        list(stepper.start(PROMPT).generate(6))
    result = diagnose(plants.scaled(tiny, tmp_path / "m", UP, 2), tmp_path / "t")
    assert said(result) == [("unknown", None, False)]
    assert any("not judged" in note for note in result.notes)


def test_a_sweep_finds_the_length_at_which_a_window_is_missing(tmp_path):
    original = plants.edit_json(
        models.tiny("gemma3_text", "original"), tmp_path / "m", "config.json", sliding_window=64
    )
    result = diagnose(models.tiny("gemma3_text"), original, "the sky is blue", sweep=[8, 40, 60], chat_template=False)
    assert [trial.verdict for trial in result.trials] == ["agrees", "the error jumps here", "off"]
    assert said(result)[0] == ("layer", "model.layers.0.self_attn", True)
    assert "right up to position 15" in " ".join(result.findings[0].evidence)


def attention_fault(model):
    query = plants.own_ops(model, "model.layers.1.self_attn", "ScaledDotProductAttention")[0].input(0)
    query.replace_source_output(plants.times(2)(query.get_source_output()).output(0))


@pytest.mark.parametrize(
    ("weights", "edit"),
    [("int4", plants.scale_weight(UP, 1.4)), ("fp32", attention_fault), ("fp32", plants.corrupt_cache(1, 0.5))],
)
def test_a_reproducer_shows_the_fault_alone(weights, edit, tiny_reference, tmp_path):
    broken = plants.edit_graph(models.tiny(variant=weights), tmp_path / "m", edit)
    diagnose(broken, tiny_reference, reproducer=tmp_path / "report")
    result = python("-I", tmp_path / "report" / "reproduce.py")
    assert (result.returncode, result.stdout.splitlines()[-1:]) == (1, ["FAULT REPRODUCED"]), result.stderr
    assert "ovdebug" not in (tmp_path / "report" / "reproduce.py").read_text()
    assert (tmp_path / "report" / "module.bin").stat().st_size < (broken / "openvino_model.bin").stat().st_size / 10


def test_a_reproducer_passes_once_the_fault_is_gone(tiny, tiny_reference, tmp_path):
    import openvino as ov

    diagnose(plants.scaled(tiny, tmp_path / "m", UP, 2), tiny_reference, reproducer=tmp_path / "r")
    model = ov.Core().read_model(
        (tmp_path / "r" / "module.xml").read_bytes(), (tmp_path / "r" / "module.bin").read_bytes()
    )
    plants.scale_weight(UP, 0.5)(model)
    ov.save_model(model, tmp_path / "r" / "module.xml", compress_to_fp16=False)
    assert python(tmp_path / "r" / "reproduce.py").returncode == 0


def test_the_command_takes_a_file_of_prompts_and_gives_the_contracts_json(tiny, tmp_path):
    (tmp_path / "prompts.txt").write_bytes("\ufeffWhy?\r\n\r\nThe sea\r\n".encode())
    broken = plants.scaled(tiny, tmp_path / "m", UP, 3)
    result = ovdebug(
        "diagnose", broken, "--prompts", tmp_path / "prompts.txt", "--reference", tiny, "-n", 4, "--json", F32_FLAG
    )
    document = strict_json(result)
    assert result.returncode == 1
    assert [trial["prompt"] for trial in document["trials"]] == ["Why?", "The sea"]
    assert "first_divergent_step" in document
    [finding] = document["findings"]
    assert {
        "cause",
        "layer",
        "setting",
        "evidence",
        "confirmed",
        "advice",
        "origin",
        "op",
        "kernel",
        "call",
        "fix",
    } <= {*finding}
    assert (finding["cause"], finding["layer"], finding["setting"]) == ("layer", UP, None)


def test_the_report_leads_with_the_answer_and_fits_a_screen(tiny, tiny_reference, tmp_path):
    result = ovdebug(
        "diagnose", plants.scaled(tiny, tmp_path / "m", UP, -4), "--reference", tiny_reference.folder, F32_FLAG
    )
    assert result.stdout.startswith(f"Cause: layer, confirmed: {UP}")
    assert result.stdout.count(">>>") == 3
    assert result.stdout.partition("\nTerms:")[0].count("\n") <= 24
    assert_refused(ovdebug("diagnose", tiny, "-p", "Other", "--reference", tiny_reference.folder), "was recorded for")


def scale_all(*changes):
    return lambda model: [plants.scale_weight(module, factor)(model) for module, factor in changes]


ATTENTION = "model.layers.2.self_attn"


@pytest.mark.parametrize(
    ("edit", "first"),
    [
        (scale_all((UP, 2), (DOWN, 0.6)), "model.layers.2.mlp"),
        (scale_all((f"{ATTENTION}.q_proj", 2), (f"{ATTENTION}.k_proj", 0.5), (DOWN, 1.1)), DOWN),
        (scale_all(("model.layers.0.mlp.up_proj", 1.01), (UP, 3)), UP),
    ],
    ids=["unfair trade", "fair trade beside a fault", "unlike siblings"],
)
def test_several_wrong_weights_are_told_apart(edit, first, tiny, tiny_reference, tmp_path):
    assert said(diagnose(plants.edit_graph(tiny, tmp_path / "m", edit), tiny_reference))[0][:2] == ("layer", first)


@pytest.mark.parametrize(
    ("subject", "reference", "options", "causes"),
    [
        ("int4", "int4", {}, set()),
        ("int4", "fp32", {"taps": "lm_head"}, {"unknown"}),
        ("int4", "fp32", {"taps": "model.layers.*"}, {"weight-compression"}),
        ("int8", "int4", {}, {"unknown"}),
        ("fp32", "fp32", {"emulate": "f16"}, set()),
    ],
)
@pytest.mark.slow
def test_a_sparse_or_coarse_reference_gets_no_healthy_layer_blamed(subject, reference, options, causes, tmp_path):
    options = {"taps": ["**", "**:input"]} | F32 | options
    with od.record(tmp_path) as hook, od.Stepper(models.tiny(variant=reference), hooks=hook, **options) as stepper:
        list(stepper.start(PROMPT).generate(6))
    assert {cause for cause, *_ in said(diagnose(models.tiny(variant=subject), tmp_path))} - {"near-tie"} == causes


def test_a_model_that_is_its_own_reference_is_not_declared_sound(tiny, tmp_path):
    result = ovdebug("diagnose", plants.scaled(tiny, tmp_path / "m", UP, 3), "-p", PROMPT, "-n", 2, F32_FLAG)
    assert result.stdout.startswith("Healthy as far as checked")
    assert "compared with itself" in result.stdout


def test_sampling_that_both_sides_share_is_said_and_not_blamed(tiny, tmp_path):
    reference = plants.edit_json(tiny, tmp_path / "a", "generation_config.json", do_sample=True, temperature=2.0)
    result = diagnose(plants.scaled(reference, tmp_path / "b", UP, 2), reference, PROMPT)
    assert [finding.cause for finding in result.findings] == ["layer"]
    assert result.actual.chosen_by.startswith("do_sample=True")


def test_awq_is_not_taken_for_a_fault(tiny, tiny_reference, tmp_path):
    import nncf

    rows = np.random.default_rng(0).integers(4, 300, (8, 1, 24))
    fixed = {"attention_mask": np.ones((1, 24), int), "position_ids": np.arange(24)[None], "beam_idx": np.int32([0])}
    data = nncf.Dataset([{"input_ids": ids} | fixed for ids in rows])
    models.compress(
        tiny, tmp_path / "m", mode=nncf.CompressWeightsMode.INT4_ASYM, group_size=32, awq=True, dataset=data
    )
    result = diagnose(tmp_path / "m", tiny_reference)
    assert result.findings[0].cause == "weight-compression"
    assert any("AWQ" in note for note in result.notes)


@pytest.mark.parametrize("emulate", [None, "bf16"], ids=["default precision", "bf16 emulated"])
def test_weights_are_judged_in_f32_whatever_the_device_computes_in(emulate, tiny, tiny_reference, tmp_path):
    healthy, broken = (
        od.diagnose(model, None, tiny_reference, max_new_tokens=6, emulate=emulate)
        for model in (tiny, plants.scaled(tiny, tmp_path / "m", DOWN, 1.02))
    )
    assert {(cause, name) for cause, name, _ in said(healthy)} <= {
        ("near-tie", None),
        ("near-tie", "INFERENCE_PRECISION_HINT"),
        ("runtime-setting", "INFERENCE_PRECISION_HINT"),
    }
    assert [(one.layer, one.origin, one.confirmed) for one in broken.findings if one.layer] == [(DOWN, "export", True)]


def test_a_reference_with_another_vocabulary_is_refused(tiny):
    with pytest.raises(od.OvdebugError, match="vocabulary of 50,257 tokens"):
        od.diagnose(tiny, PROMPT, od.export(models.DISTILGPT2), max_new_tokens=1)


def test_ctrl_c_gives_the_report_so_far_which_is_no_pass(tiny):
    def progress(line):
        if line.startswith("Running the reference"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as raised:
        od.diagnose(tiny, "Hi", max_new_tokens=4, progress=progress)
    result = raised.value.result
    assert result.verdict == "incomplete" and "Ctrl-C" in " ".join(result.gaps)
    assert [one.checked for one in result.coverage if one.step == "call"] == [True]
