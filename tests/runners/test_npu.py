"""The NPU plugin's own code, with the CPU standing in for the hardware."""

import shutil

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.experiments.data import Setup, Workload
from ovdebug.experiments.lab import open_lab
from ovdebug.files import native_path
from ovdebug.runners import npu
from ovdebug.runners.devices import compile_model, npu_limits, plugin_properties
from tests import models, plants
from tests.models import F32, PROMPT

# NPUW hands the precision on to the CPU that runs its parts.
NPU = {"NPUW_DEVICES": "CPU", "MAX_PROMPT_LEN": 64, "MIN_RESPONSE_LEN": 64} | F32
# NPUW cannot split a model as small as the tiny ones into parts.
UNSPLIT = NPU | {"NPUW_ONLINE_PIPELINE": "NONE"}
OPTIONS = "NPU_COMPILATION_MODE_PARAMS"
# What decides the arithmetic. The LLM mode reports these of its model for the prompt.
ARITHMETIC = (OPTIONS, "NPUW_DCOFF_TYPE", "NPUW_DCOFF_SCALE", "NPUW_DQ", "NPUW_DQ_FULL", "NPUW_PMM", "NPUW_FOLD")
ARITHMETIC += ("NPUW_FUNCALL_FOR_ALL", "NPUW_HOST_GATHER", "NPUW_F16IC", "NPUW_DEVICES")
IDS = [5, 9, 17, 40]


def compiled(stepper):
    stepper.start(IDS).step()
    return stepper._decoder._request.compiled


def in_force(model, keys):
    result = {}
    for key in keys:
        try:
            result[key] = model.get_property(key)
        except RuntimeError:
            result[key] = None
    return result


def tokens(model, device="NPU", **options):
    return [step.token_id for step in od.Stepper(model, device, **options).start(IDS).generate(4)]


@pytest.fixture(scope="module")
def blob(tmp_path_factory):
    """The blob of a model other than `tiny`, so that tokens tell which of the two ran. It holds its weights."""
    path = native_path(tmp_path_factory.mktemp("blob")) / "other.blob"
    exporting = {"BLOB_PATH": str(path), "EXPORT_BLOB": True, "CACHE_MODE": "OPTIMIZE_SPEED"}
    genai.LLMPipeline(models.tiny("qwen3"), "NPU", **UNSPLIT, **exporting)
    return str(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "blocks"),
    [(models.DISTILGPT2, "transformer.h.*"), pytest.param(models.SMOLLM, "model.layers.*", marks=pytest.mark.slow)],
)
def test_tokens_and_layers_through_the_npu_plugin_agree_with_the_cpu(model, blocks, tmp_path):
    with od.record(tmp_path / "cpu") as hook, od.Stepper(model, taps=blocks, hooks=hook, **F32) as cpu:
        list(cpu.start(PROMPT).generate(3))
    with od.record(tmp_path / "npu") as hook, od.Stepper(model, "NPU", taps=blocks, hooks=hook, **NPU) as tapped:
        list(tapped.start(PROMPT).generate(3))
    del tapped
    result = od.diff(tmp_path / "npu", tmp_path / "cpu")
    assert result, str(result)
    assert (result.steps, result.only_expected) == ([0, 1, 2], ())
    assert [step.token_id for step in od.Stepper(model, "NPU", **NPU).start(PROMPT).generate(3)] == cpu.tokens


def test_on_the_npu_rewinding_and_the_cache_work_by_replay(tiny, tiny_reference):
    stepper = od.Stepper(tiny, "NPU", **UNSPLIT).start(PROMPT)
    stepper.step(), stepper.step(force=9)
    stepper.rewind(1)
    list(stepper.generate(3))
    keys = np.concatenate([tiny_reference[step, "kv.2.key"] for step in range(4)], axis=2)
    assert stepper.tokens == tiny_reference.tokens[:4]
    od.assert_close(stepper.kv(2).key, keys, atol=1e-3)


def test_on_the_npu_an_assignment_lasts_while_the_static_copy_grows(tiny):
    def logits(device, **properties):
        halve = lambda event: event.kind == "layer" and event.step < 2 and event.assign(event.array / 2)  # noqa: E731
        stepper = od.Stepper(tiny, device, taps="model.layers.1", hooks=halve, **properties).start(list(range(5, 67)))
        return np.stack([stepper.step(force=7).logits for _ in range(5)])

    od.assert_close(logits("NPU", **UNSPLIT), logits("CPU", KV_CACHE_PRECISION="f32", **F32), atol=1e-3)


def test_a_prompt_over_the_npus_limit_is_refused_with_both_lengths(tiny):
    with pytest.raises(od.OvdebugError, match=r"65 tokens.*is 64"):
        od.Stepper(tiny, "NPU", **UNSPLIT).start([5] * 65)
    assert od.diagnose(tiny, "sky " * 70, device="NPU", **UNSPLIT).findings[0].setting == "MAX_PROMPT_LEN"


@pytest.mark.parametrize(("device", "options"), [("NPU", UNSPLIT), ("CPU", {"portable": True} | F32)])
def test_an_untappable_pipeline_gives_its_tokens_and_a_replay_gives_the_layers(
    tiny, tiny_reference, tmp_path, device, options
):
    chunks = []
    with (
        od.record(tmp_path) as hook,
        od.open_pipeline(genai.LLMPipeline, tiny, device, taps="**", hooks=hook, **options) as pipe,
    ):
        text = pipe.generate(PROMPT, max_new_tokens=6, streamer=chunks.append)
    assert text == "".join(chunks) == tiny_reference.run.text
    assert od.Trace(tmp_path).tokens == tiny_reference.tokens
    assert od.diff(tmp_path, tiny_reference)
    assert "replay" in od.Trace(tmp_path).run.notes[0]


@pytest.mark.slow
def test_a_planted_fault_is_found_through_the_npu_plugin(tiny, tmp_path):
    assert od.diagnose(tiny, PROMPT, device="NPU", max_new_tokens=4, **UNSPLIT).findings == ()
    export, name = od.export(models.DISTILGPT2), "transformer.h.3.mlp.c_fc"
    broken = plants.scaled(export, tmp_path / "m", name, 1.2)
    [finding] = od.diagnose(broken, PROMPT, export, device="NPU", max_new_tokens=3, **NPU).findings
    assert (finding.layer, finding.confirmed) == (name, True)


@pytest.mark.parametrize(
    ("variant", "given"),
    [
        ("fp32", {}),
        ("int8", {}),
        ("fp32", {OPTIONS: "compute-layers-with-higher-precision=Power"}),
        ("fp32", {"PREFILL_CONFIG": {"NPUW_DQ": "YES"}}),
        ("fp32", {"NPUW_LLM_PREFILL_CONFIG": {"NPUW_DQ": "YES", "NPUW_FOLD": "NO"}, "NPUW_FOLD": "YES"}),
        ("fp32", {"++PREFILL_CONFIG": {"NPUW_DQ": True}, "NPUW_DQ": "NO", "KV_CACHE_PRECISION": "f16"}),
        ("fp32", {"++PREFILL_CONFIG": "{NPUW_DQ:YES,NPUW_HOST_GATHER:NO}"}),
        ("fp32", {"++GENERATE_CONFIG": {"NPUW_DQ_FULL": "NO"}, "++SHARED_HEAD_CONFIG": {"NPUW_FOLD": "NO"}}),
    ],
    ids=["defaults", "int8", "property", "replaced", "replaced-and-property", "added", "text", "other-models"],
)
def test_a_tapped_copy_is_compiled_as_the_llm_mode_compiles_for_the_prompt(variant, given):
    model = models.tiny(variant=variant)
    expected = in_force(compiled(od.Stepper(model, "NPU", **UNSPLIT, **given)), ARITHMETIC)
    copy = compiled(od.Stepper(model, "NPU", taps="model.layers.1", **UNSPLIT, **given))
    assert in_force(copy, ARITHMETIC) == expected
    assert given or "Add_RMSNorm" in expected[OPTIONS]


def test_a_tapped_copy_stays_whole_and_says_what_it_leaves_out(tiny):
    given = {"++PREFILL_CONFIG": {"NPUW_ONLINE_PIPELINE": "REP", "NPUW_SLICE_OUT": "YES"}, "GENERATE_CONFIG": {}}
    with pytest.warns(od.OvdebugWarning, match="without GENERATE_CONFIG, NPUW_ONLINE_AVOID"):
        stepper = od.Stepper(tiny, "NPU", taps="model.layers.1", NPUW_ONLINE_AVOID="Op:Power/NPU", **NPU, **given)
    whole = {"NPUW_ONLINE_PIPELINE": "NONE", "NPUW_SLICE_OUT": False, "NPUW_ONLINE_AVOID": ""}
    assert in_force(compiled(stepper), whole) == whole


def test_a_config_that_is_no_map_is_refused(tiny):
    with pytest.raises(od.OvdebugError, match=r"PREFILL_CONFIG is 'fast'\. Give a dict"):
        od.Stepper(tiny, "NPU", taps="model.layers.1", PREFILL_CONFIG="fast", **UNSPLIT)


def test_a_copy_gets_the_defaults_of_the_hardware(tiny):
    hardware = npu.Hardware(architecture="4000", tiles=6, compiler_quantises=True, needs_gating_off=True)
    given = npu.copy_properties(ov.Core().read_model(tiny / "openvino_model.xml"), {}, hardware)
    assert given[OPTIONS].endswith("Add_RMSNorm optimization-level=3")
    assert (given["NPU_TILES"], given["NPUW_DQ"], given["NPUW_MM_GATED"]) == (6, "YES", "NO")
    assert "NPUW_DCOFF_TYPE" not in given


def test_a_plain_ir_gets_none_of_the_llm_modes_defaults():
    source = ops.parameter([2], ov.Type.f32)
    given = plugin_properties("NPU", NPU | {"++PREFILL_CONFIG": {"NPUW_FOLD": "YES"}, "BLOB_PATH": "absent.blob"})
    found = in_force(compile_model(ov.Model([ops.relu(source)], [source]), "NPU", given, "relu"), ARITHMETIC)
    assert not (found[OPTIONS] or found["NPUW_FOLD"] or found["NPUW_DCOFF_TYPE"])
    assert plugin_properties("NPU", {"NPU_TURBO": "YES"}) == {"NPU_TURBO": "YES"}


def test_the_llm_mode_takes_genais_names_and_the_plugins(tiny):
    given = {"PREFILL_HINT": "STATIC", "GENERATE_HINT": "BEST_PERF", "NPUW_LLM_MIN_RESPONSE_LEN": 192}
    expected = {"NPUW_LLM_PREFILL_HINT": "STATIC", "NPUW_LLM_GENERATE_HINT": "BEST_PERF"}
    expected |= {"NPUW_LLM_MAX_PROMPT_LEN": 64, "NPUW_LLM_MIN_RESPONSE_LEN": 192}
    assert in_force(compiled(od.Stepper(tiny, "NPU", **UNSPLIT, **given)), expected) == expected
    assert npu_limits(UNSPLIT | given) == (64, 256)


@pytest.mark.parametrize("config", ["PREFILL", "++PREFILL", "GENERATE", "++GENERATE", "++SHARED_HEAD"])
def test_each_config_reaches_its_model_as_in_genai(tiny, config):
    given = UNSPLIT | {f"{config}_CONFIG": {"NPUW_NO_SUCH_OPTION": "YES"}}
    with pytest.raises(RuntimeError, match="NPUW_NO_SUCH_OPTION"):
        genai.LLMPipeline(tiny, "NPU", **given)
    with pytest.raises(od.OvdebugError, match="NPUW_NO_SUCH_OPTION"):
        od.Stepper(tiny, "NPU", **given)


def test_the_heads_whole_config_is_renamed_too():
    """The plugin takes an unknown option in this one without a word, under GenAI too, so it shows nothing."""
    given = plugin_properties("NPU", {"SHARED_HEAD_CONFIG": {"NPUW_DQ": "NO"}}, npu_llm=True)
    assert given["NPUW_LLM_SHARED_HEAD_CONFIG"] == {"NPUW_DQ": "NO"}
    assert "SHARED_HEAD_CONFIG" not in given


def test_the_axes_of_the_cache_are_read_from_the_model():
    source = ops.parameter([0, -1, 2, 8], ov.Type.f32)
    cache = ops.read_value(source, "cache")
    model = ov.Model([ops.result(cache)], [ops.assign(cache, "cache")], [source])
    assert npu.cache_axes(model) == {"NPUW_LLM_BATCH_DIM": 1, "NPUW_LLM_SEQ_LEN_DIM": 0}


def test_the_stepper_runs_the_blob_that_genai_imports_and_has_its_limits(tiny, blob):
    given = {"BLOB_PATH": blob, "EXPORT_BLOB": "NO", "MAX_PROMPT_LEN": 512}
    theirs = genai.LLMPipeline(tiny, "NPU", **given).generate(ov.Tensor(np.array([IDS])), max_new_tokens=4).tokens[0]
    with pytest.warns(od.OvdebugWarning, match="runs .*other.blob"):
        assert tokens(tiny, NPUW_DEVICES="CPU", **given) == theirs != tokens(tiny, **UNSPLIT)
    with pytest.raises(od.OvdebugError, match=r"65 tokens.*is 64\. Export the blob"):
        od.Stepper(tiny, "NPU", NPUW_DEVICES="CPU", **given).start([5] * 65)


def test_a_blob_that_cannot_be_imported_is_refused_with_the_fix(tiny, tmp_path):
    given = UNSPLIT | {"BLOB_PATH": str(native_path(tmp_path) / "model.blob")}
    with pytest.raises(od.OvdebugError, match=r"Cannot read the blob.*EXPORT_BLOB"):
        od.Stepper(tiny, "NPU", **given)
    genai.LLMPipeline(tiny, "NPU", EXPORT_BLOB=True, **given)
    with pytest.raises(od.OvdebugError, match="file as WEIGHTS_PATH"):
        od.Stepper(tiny, "NPU", **given)
    assert tokens(tiny, WEIGHTS_PATH=str(tiny / "openvino_model.bin"), **given) == tokens(tiny, **UNSPLIT)


def test_a_tapped_copy_comes_from_the_ir_and_says_so(tiny, blob):
    for path in (blob, "absent.blob"):
        with pytest.warns(od.OvdebugWarning, match=r"from the IR.*not from .*\.blob"):
            assert tokens(tiny, taps="model.layers.1", BLOB_PATH=path, **UNSPLIT) == tokens(tiny, **UNSPLIT)


@pytest.mark.slow
def test_no_blob_is_written(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (kept := tmp_path / "kept.blob").write_bytes(b"the user's")
    for given in ({"EXPORT_BLOB": "YES"}, {"EXPORT_BLOB": True, "BLOB_PATH": str(kept)}):
        assert tokens(tiny, **UNSPLIT, **given) == tokens(tiny, taps="model.layers.1", **UNSPLIT, **given)
        assert od.diagnose(tiny, PROMPT, device="NPU", max_new_tokens=2, **UNSPLIT, **given).findings == ()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == {kept: b"the user's"}


@pytest.mark.slow
def test_an_experiment_that_changes_the_setup_does_not_get_the_blob(tiny, blob, tmp_path):
    own = Setup("LLMPipeline", str(tiny), "NPU", UNSPLIT | {"BLOB_PATH": blob})
    other_model = Setup("LLMPipeline", str(shutil.copytree(tiny, tmp_path / "copy")), "NPU", own.properties)
    workload = Workload.of("generate", inputs=np.array([IDS]), max_new_tokens=4)
    of_ir, of_blob = tokens(tiny, **UNSPLIT), tokens(tiny, **own.properties)
    with open_lab() as lab:
        assert lab.run("", own, workload).tokens == of_blob
        lab.stop()
        assert lab.run("", own.changed(PREFILL_HINT="STATIC"), workload).tokens == of_ir
        assert lab.run("", other_model, workload).tokens == of_ir
        assert lab.run("", own, workload, attempt=1).tokens == of_blob
    assert sum("would hide the change" in note for note in lab.warnings) == 2
