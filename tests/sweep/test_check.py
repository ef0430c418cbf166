"""`check` is given a model and a device, and nothing of the fault. Plain GenAI, in each script, says what is right."""

import xml.etree.ElementTree as ET
from dataclasses import replace
from pathlib import Path

import numpy as np
import openvino.opset13 as ops
import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.experiments.channel import OutOfTime
from ovdebug.graph.ir import Graph
from ovdebug.report.sweep import junit
from ovdebug.sweep import made
from ovdebug.sweep.findings import Findings
from ovdebug.sweep.text_plan import TextPlan
from tests import architectures, models, plants, staged_models
from tests.commands import assert_refused, ovdebug, python, strict_json
from tests.diagnosis.test_npu import CHUNKED, NPU
from tests.models import F32

# No test may depend on how fast this machine is.
ENOUGH = 3600
# Without these, a plain question is left.
MOST = ["prompt", "call", "batch", "chat", "spaces", "Chinese", "emoji", "digits", "text", "system"]


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Return `check_model` with only these builds of optional features, by a word of each."""
    every = TextPlan.of_options

    def run(model, *arguments, builds=(), **keywords):
        def some(plan, answered):
            names = {x: "".join(y.name for y in x.options) or "default" for x in every(plan, answered)}
            return [x for x, name in names.items() if len(x.options) < 2 and any(word in name for word in builds)]

        monkeypatch.setattr(TextPlan, "of_options", some)
        return od.check_model(model, *arguments, out=tmp_path / "out", budget=ENOUGH, **keywords)

    return run


def at_position(last):
    return lambda inputs: ops.equal(
        ops.reduce_max(ops.reshape(inputs["position_ids"], [-1], False), [0]), np.int64(last)
    )


def found(result, *words):
    [fault] = [one for one in result.findings if all(word in one.finding.summary for word in words)]
    assert fault.shown and "ovdebug" not in "".join(imports_of(fault.script)), str(result)
    return fault


def imports_of(script):
    return [
        line for line in Path(script).read_text(encoding="utf-8").splitlines() if line.startswith(("import", "from"))
    ]


def calls_of(fault):
    return Path(fault.script).read_text(encoding="utf-8").count("pipe.generate(")


@pytest.mark.slow
def test_genais_own_faults_are_listed_with_what_to_avoid_and_fail_only_a_strict_check(tiny, check):
    result = check(tiny, builds=["default", "adapter", "draft"], **F32)
    assert found(result, "no_repeat_ngram_size").needs == ("no_repeat_ngram_size",)
    assert found(result, "stop string", "stays").needs == ("stop_strings",)
    assert found(result, "lora_alpha").needs == ("an adapter",)
    assert found(result, "draft_model").needs == ("a draft_model", "sampling")
    cached = found(result, "prefix cache", "change of adapters")
    assert (cached.needs, calls_of(cached)) == (("an adapter",), 2)
    assert all(one.shown and one.needs for one in result.findings) and result.healthy, str(result)
    assert [one.status for one in result.conditions if "beam search" in one.features] == ["passed", "passed", "refused"]
    assert od.diagnose(cached.case).findings[0].identity == cached.finding.identity
    assert not ET.fromstring(junit(result, False)).findall("*/failure")

    strict = replace(result, strict=True)
    failed = sum(one.status == "failed" for one in result.conditions)
    assert (strict.verdict, len(ET.fromstring(junit(strict, False)).findall("*/failure"))) == ("faulty", failed)


@pytest.mark.slow
def test_the_state_that_granite_loses_without_the_prefix_cache_is_one_finding(check):
    result = check(architectures.model("granitemoehybrid"), builds=["without the prefix cache"], **F32)
    [fault] = (one for one in result.findings if one.finding.cause == "state")
    assert fault.finding.confirmed and fault.shown and "prefix cache" in fault.needs[0] and calls_of(fault) == 1


@pytest.mark.slow
def test_two_faults_of_the_npu_are_told_apart(check):
    result = check(architectures.model("lfm2"), "NPU", **CHUNKED)
    assert found(result, "chunks of 64").finding.fix == {"properties": {"PREFILL_HINT": "STATIC"}}
    assert calls_of(found(result, "an earlier call", "one token")) == 2
    assert (result.verdict, len(result.findings)) == ("faulty", 2)


@pytest.mark.slow
def test_whisper_keeps_an_earlier_language_on_the_npu(check):
    assert (
        found(check(od.export(models.WHISPER), "NPU", **NPU), "language", "an earlier call").finding.origin == "plugin"
    )


@pytest.mark.parametrize(
    ("plant", "verb"), [(plants.crash_when, "crashes"), pytest.param(plants.hang_when, "hangs", marks=pytest.mark.slow)]
)
def test_a_call_that_never_returns_is_a_finding_and_the_others_are_still_judged(tiny, check, plant, verb, tmp_path):
    result = check(plants.edit_graph(tiny, tmp_path / "m", plant(at_position(257))), **F32)
    assert python(found(result, verb).script, tiny).returncode == 0 and result.verdict == "faulty"
    assert {one.status for one in result.conditions if "bf16" not in one.name} == {"passed"}


@pytest.mark.slow
def test_a_tokenizer_that_loses_the_start_token_is_found_by_a_text(check, tmp_path):
    fault = found(check(models.gguf(tmp_path / "m.gguf", adds_start=True), **F32), "start token")
    assert (fault.finding.origin, fault.needs) == ("genai", ())


def test_a_fault_of_the_export_needs_the_reference(tiny, check, tmp_path):
    result = check(plants.scaled(tiny, tmp_path / "m", "model.layers.2.mlp.up_proj", -3), reference=tiny, **F32)
    [fault] = result.findings
    assert (fault.finding.layer, fault.finding.origin) == ("model.layers.2.mlp.up_proj", "export")
    again = strict_json(ovdebug("diagnose", fault.case, *fault.flags, "--json"))
    assert again["findings"][0]["layer"] == fault.finding.layer


@pytest.mark.slow
def test_a_rounded_export_meets_its_reference_at_late_positions_too(tiny, check, tmp_path):
    def edit(model):
        positions = next(port for port in model.inputs if port.any_name == "position_ids")
        factors = ops.select(ops.greater_equal(positions, np.int64(128)), np.float32(-3), np.float32(1))
        plants.behind_output(module, lambda x: ops.multiply(x, ops.unsqueeze(factors, np.int64(-1))))(model)

    module = "model.layers.1.mlp.down_proj"
    result = check(
        plants.edit_graph(models.tiny(variant="int8"), tmp_path / "m", edit), reference=tiny, skip=MOST, **F32
    )
    assert [one.finding.layer for one in result.findings] in ([module], ["model.layers.1"])


@pytest.mark.slow
def test_two_faults_of_an_export_are_both_reported(tiny, check, tmp_path):
    model = plants.scaled(tiny, tmp_path / "a", "model.layers.2.mlp.up_proj", -3)
    model = plants.edit_json(model, tmp_path / "b", "generation_config.json", eos_token_id=5)
    result = check(model, reference=tiny, skip=MOST, **F32)
    assert sorted(one.finding.cause for one in result.findings) == ["generation-config", "layer"]
    assert all(one.finding.summary in junit(result, False) for one in result.findings)
    assert "INFERENCE_PRECISION_HINT=f32" in str(result)


@pytest.mark.slow
def test_a_template_may_refuse_only_what_the_references_does(tiny, check, tmp_path):
    refusal = "{% if 'brief' in messages[0]['content'] %}{{ raise_exception('no') }}{% endif %}"
    model = plants.with_template(tiny, tmp_path / "m", lambda template: refusal + template)
    for reference, status, verdict in ((None, "refused", "healthy"), (tiny, "not judged", "incomplete")):
        result = check(model, reference=reference, skip=MOST[:-1], **F32)
        assert [x.status for x in result.conditions if "system" in x.name] == [status, "passed"]
        assert result.verdict == verdict


def test_a_reference_that_dies_is_no_fault_of_the_model(tiny, check, tmp_path):
    def past_ten(inputs):
        return ops.greater(ops.reduce_max(ops.reshape(inputs["position_ids"], [-1], False), [0]), np.int64(10))

    reference = plants.edit_graph(tiny, tmp_path / "m", plants.crash_when(past_ten))
    with pytest.raises(od.OvdebugError, match="says nothing of the model"):
        check(tiny, reference=reference, skip=MOST, **F32)
    assert od.diagnose(tiny, "Hi", reference=reference, max_new_tokens=32, **F32).verdict == "incomplete"


@pytest.mark.slow
def test_a_crash_while_rounding_is_measured_is_a_finding(tiny, check, tmp_path):
    model = plants.edit_graph(models.tiny(variant="int8"), tmp_path / "m", plants.crash_when(at_position(45)))
    result = check(model, reference=tiny, skip=MOST, **F32)
    assert [one.finding.cause for one in result.findings] == ["crash"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "causes"), [pytest.param(None, [], marks=pytest.mark.slow), (0.001, ["weight-compression"])]
)
def test_what_rounding_costs_is_measured_and_gated(tiny, check, limit, causes, tmp_path):
    result = check(models.tiny(variant="int4"), reference=tiny, max_kl=limit, skip=MOST, **F32)
    assert [one.finding.cause for one in result.findings] == causes and result.healthy == (not causes), str(result)
    assert 0.001 < result.mean_kl < 0.3 and result.top1_agreement < 1 and result.tokens_measured > 100
    assert (tmp_path / "out").exists() == bool(causes)


@pytest.mark.slow
def test_an_encoder_that_reads_its_padding_is_shrunk_to_two_texts(check, tmp_path):
    def without_mask(model):
        mask = next(port for port in model.inputs if port.any_name == "attention_mask")
        readers, ones = mask.get_target_inputs(), ops.maximum(mask, np.int64(1))
        for reader in readers:
            reader.replace_source_output(ones.output(0))

    assert check(staged_models.tiny("embed"), **F32).healthy
    [fault] = check(plants.edit_graph(staged_models.tiny("embed"), tmp_path / "m", without_mask), **F32).findings
    [call] = (line for line in Path(fault.script).read_text().splitlines() if "pipe.embed_documents" in line)
    assert fault.finding.setting == "batch" and fault.shown and call.count("', '") == 1


@pytest.mark.slow
def test_logits_that_differ_are_no_fault_until_they_are_diagnosed(tiny, check, tmp_path, monkeypatch):
    def out_of_time(*_):
        raise OutOfTime

    monkeypatch.setattr(Findings, "diagnose", out_of_time)
    model = plants.scaled(tiny, tmp_path / "m", "model.layers.2.mlp.up_proj", -3)
    result = check(model, reference=tiny, **F32)
    assert (result.verdict, result.findings) == ("incomplete", ())
    assert any("was not diagnosed" in one.why for one in result.open_conditions)


@pytest.mark.portable
def test_what_was_not_reached_is_named_and_is_no_pass(tiny, tmp_path):
    reports = ["--junit", tmp_path / "junit.xml", "--html", tmp_path / "page.html"]
    done = ovdebug("check", tiny, "--budget", 0.001, "--json", *reports, cwd=tmp_path)
    result = strict_json(done)
    assert (done.returncode, result["verdict"], result["findings"]) == (1, "incomplete", [])
    assert {one["status"] for one in result["conditions"]} == {"not reached"}
    suite, defaults = ET.parse(tmp_path / "junit.xml").getroot(), sum(not x["features"] for x in result["conditions"])
    assert (int(suite.get("tests")), int(suite.get("errors"))) == (len(result["conditions"]), defaults)
    assert "a prompt of 33 tokens" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["junit.xml", "page.html"]
    done = ovdebug("check", tiny, "--budget", 0.001, "--partial", cwd=tmp_path)
    assert done.returncode == 0 and "not reached: a plain question" in done.stdout


@pytest.mark.slow
def test_what_is_skipped_is_named_and_is_not_run(tiny, tmp_path):
    model = plants.edit_graph(tiny, tmp_path / "m", plants.crash_when(at_position(257)))
    result = od.check_model(model, features=0, skip=["BF16", "tpyo"], budget=ENOUGH, out=tmp_path / "out", **F32)
    skipped = {one.name for one in result.conditions if one.status == "skipped" and not one.features}
    assert result.healthy and len(skipped) == 3 and "You skipped 3 conditions" in str(result)
    assert {one.status for one in result.conditions if one.features} == {"skipped"}
    assert result.notes == ("No condition has 'tpyo' in its name.",)


def test_ctrl_c_gives_what_has_been_tried(tiny, tmp_path):
    def progress(line):
        tried.extend([line] * ("Trying" in line))
        if len(tried) == 2:
            raise KeyboardInterrupt

    tried = []
    with pytest.raises(KeyboardInterrupt) as raised:
        od.check_model(tiny, budget=ENOUGH, out=tmp_path / "out", progress=progress)
    result = raised.value.result
    assert [one.status for one in result.conditions[:3]] == ["passed", "passed", "not reached"]
    assert result.verdict == "incomplete" and any(one.features for one in result.conditions)


@pytest.mark.slow
def test_a_fault_of_the_model_is_not_put_down_to_an_adapter(tmp_path):
    model, adapter = architectures.model("gpt_neo"), tmp_path / "adapter"
    made.write_adapter(adapter, Graph.read(model / "openvino_model.xml"), 0)
    with od.capture(tmp_path / "case"):
        config = genai.AdapterConfig(genai.Adapter(adapter / made.ADAPTER_FILE), made.ADAPTER_SCALE)
        genai.LLMPipeline(model, "CPU", adapters=config, **F32).generate(architectures.PROMPT, max_new_tokens=2)
    assert [one.setting for one in od.diagnose(tmp_path / "case").findings] == ["ATTENTION_BACKEND"]


def test_bad_arguments_are_refused_before_any_work(tiny, tmp_path):
    (tmp_path / "notes.xml").write_text("mine")
    assert_refused(ovdebug("check", tiny, "--out", tmp_path), "not empty")
    assert_refused(ovdebug("check", tiny, "--junit", tmp_path / "notes.xml"), "no JUnit report")
    assert_refused(ovdebug("check", tiny, "--budget", 0, cwd=tmp_path), "--budget")
    assert_refused(ovdebug("check", tiny, "--skip", " ", cwd=tmp_path), "--skip")
    assert_refused(ovdebug("check", tiny, "--skip", "layer", "--reference", tiny, cwd=tmp_path), "Skip fewer")
    assert_refused(ovdebug("check", tiny, "--max-kl", 0.1, cwd=tmp_path), "--reference")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
