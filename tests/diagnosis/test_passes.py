"""What was not compared never passes, and a script's own mistakes are findings."""

import json
import zipfile

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai
import pytest

import ovdebug as od
from tests import plants, staged_models
from tests.commands import ovdebug, strict_json
from tests.models import F32, PROMPT
from tests.scripts import llm

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
UP = "model.layers.1.mlp.up_proj"


def missed(result):
    return {(one.call, one.step) for one in result.coverage if one.is_gap}


def test_a_pipeline_that_cannot_be_replayed_leaves_the_case_incomplete(tiny, tmp_path):
    weights = ov.Tensor(np.fromfile(tiny / "openvino_model.bin", np.uint8))
    with od.capture(tmp_path / "case"):
        llm(tiny, **F32).generate(PROMPT, max_new_tokens=3)
        xml = (tiny / "openvino_model.xml").read_text()
        genai.LLMPipeline(xml, weights, genai.Tokenizer(tiny), "CPU", **F32).generate(PROMPT, max_new_tokens=3)
    done = ovdebug("diagnose", tmp_path / "case", "--json")
    document = strict_json(done)
    [gap] = [one for one in document["coverage"] if one["call"] == 1]
    assert (done.returncode, document["verdict"], document["healthy"], document["findings"]) == (
        1,
        "incomplete",
        False,
        [],
    )
    assert (gap["checked"], "given in memory" in gap["why"], document["calls_checked"]) == (False, True, 1)
    assert od.diagnose(tmp_path / "case", call=0).healthy


def test_a_capture_that_lost_calls_is_incomplete(tiny, tmp_path):
    with od.capture(tmp_path / "case"):
        llm(tiny, **F32).generate(PROMPT, max_new_tokens=3)
    manifest = tmp_path / "case" / "case.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"failure": "The disk is full."}))
    result = od.diagnose(tmp_path / "case", bundle=tmp_path / "run.zip")
    assert (result.verdict, "The disk is full." in result.gaps[0]) == ("incomplete", True)
    assert od.diagnose(tmp_path / "run.zip").verdict == "incomplete"


def test_an_empty_reply_is_no_pass(tiny, tmp_path):
    silent = plants.edit_graph(tiny, tmp_path / "m", plants.biased_logit(2, 100))
    assert llm(silent, **F32).generate(PROMPT, max_new_tokens=4) == ""
    result = od.diagnose(silent, PROMPT, **F32)
    assert (result.verdict, missed(result)) == ("incomplete", {(0, "call")})


def test_keywords_that_genai_ignores_are_findings_with_the_right_name_and_line(tiny, tmp_path):
    script = tmp_path / "app.py"
    script.write_text(
        f"import openvino_genai\npipe = openvino_genai.LLMPipeline({str(tiny)!r}, 'CPU', **{F32})\n"
        "pipe.generate('Hi', max_new_tokens=3, max_tokens=1, stop=['e'], system_prompt='Be brief.')\n",
        "utf-8",
    )
    ovdebug("capture", tmp_path / "case", script)
    found = {one.setting: one for one in od.diagnose(tmp_path / "case").findings}
    assert {(one.origin, one.line, one.call) for one in found.values()} == {("application", "app.py:3", 0)}
    for given, right in {"max_tokens": "max_new_tokens", "stop": "stop_strings", "system_prompt": "start_chat"}.items():
        assert right in found[given].advice


def test_a_keyword_is_held_only_against_the_calls_that_have_it(tiny, tmp_path):
    grammar = {"regex": "a+", "backend": "xgrammar"}
    with od.capture(tmp_path / "case"):
        pipe = llm(tiny, **F32)
        for extra in ({"max_tokens": 1}, {}, {"max_tokens": 1}):
            pipe.generate(
                "Hi", max_new_tokens=2, structured_output_config=genai.StructuredOutputConfig(**grammar), **extra
            )
    found = [[one.call for one in od.diagnose(tmp_path / "case", call=call).findings] for call in (None, 1, 2)]
    assert found == [[0], [], [2]]


@pytest.mark.parametrize("backend", ["PA", "SDPA"])
def test_a_stop_token_that_paged_attention_loses_is_a_finding_whose_fix_works(backend, tiny, tmp_path):
    ids = llm(tiny).get_tokenizer().encode(PROMPT).input_ids
    stop = llm(tiny, **F32).generate(ids, max_new_tokens=4).tokens[0][-1]
    with od.capture(tmp_path / "case"):
        pipe = llm(tiny, ATTENTION_BACKEND=backend, **F32)
        config = pipe.get_generation_config()
        config.stop_token_ids = {2, stop}
        pipe.set_generation_config(config)
        tokens = pipe.generate(ids, genai.GenerationConfig(max_new_tokens=8)).tokens[0]
    findings = od.diagnose(tmp_path / "case").findings
    assert [(one.setting, one.confirmed) for one in findings] == [("stop_token_ids", True)] * (tokens[-1] != stop)
    for finding in findings:
        stops = {*finding.fix["generation"]["stop_token_ids"]}
        assert pipe.generate(ids, genai.GenerationConfig(max_new_tokens=8, stop_token_ids=stops)).tokens[0][-1] == stop


def running_sum(path, kept, from_inference=1):
    """Write an IR that adds its inputs up, and from one inference on keeps only a share of the sum."""
    x = ops.parameter([1, 8], np.float32, name="x")
    info = ov.op.util.VariableInfo()
    info.data_shape, info.data_type, info.variable_id = ov.PartialShape([1, 8]), ov.Type.f32, "sum"
    variable = ov.op.util.Variable(info)
    total = ops.add(ops.read_value(ops.constant(np.zeros((1, 8), np.float32)), variable), x, name="total")
    share = ops.select(ops.greater(total, np.float32(from_inference - 0.5)), np.float32(kept), np.float32(1))
    y = ops.relu(total, name="y")
    y.output(0).set_names({"y"})
    ov.save_model(ov.Model([ops.result(y)], [ops.assign(ops.multiply(total, share), variable)], [x]), path, False)
    return path


@pytest.mark.parametrize(("kept", "start", "verdict"), [(1, 1, "healthy"), (0.5, 1, "faulty"), (0.5, 6, "faulty")])
def test_later_inferences_of_an_ir_with_state_are_compared(kept, start, verdict, tmp_path):
    model, reference = running_sum(tmp_path / "a.xml", kept, start), running_sum(tmp_path / "b.xml", 1)
    assert od.diagnose(model, reference=reference, inputs={"x": np.ones((1, 8), np.float32)}, **F32).verdict == verdict


def test_a_bundles_later_inferences_meet_the_reference_where_it_arrives(tmp_path):
    model, reference = running_sum(tmp_path / "a.xml", 0.5, 3), running_sum(tmp_path / "b.xml", 1)
    assert od.diagnose(model, inputs={"x": np.ones((1, 8), np.float32)}, bundle=tmp_path / "run.zip", **F32).healthy
    assert od.diagnose(tmp_path / "run.zip", reference=reference).verdict == "faulty"


@pytest.mark.slow
def test_a_bundle_is_judged_with_the_scripts_settings_and_only_for_its_own_model(tiny, tmp_path):
    model = plants.edit_json(tiny, tmp_path / "m", "generation_config.json", repetition_penalty=1.3)
    with od.capture(tmp_path / "case"):
        llm(model, **F32).generate(PROMPT, max_new_tokens=12, repetition_penalty=1.0)
        genai.TextEmbeddingPipeline(staged_models.tiny("embed"), "CPU", **F32).embed_query("sky")
    assert od.diagnose(tmp_path / "case", bundle=tmp_path / "run.zip").healthy
    assert od.diagnose(tmp_path / "run.zip", reference=tiny).healthy


def test_settings_that_raised_in_the_script_are_a_finding(tiny, tmp_path):
    refused = {"do_sample": True, "num_beams": 2}
    with od.capture(tmp_path / "text"):
        pipe = llm(tiny, **F32)
        pipe.generate(PROMPT, max_new_tokens=2)
        config = pipe.get_generation_config()
        config.update_generation_config(**refused)
        with pytest.raises(RuntimeError):
            pipe.set_generation_config(config)
    with od.capture(tmp_path / "vlm"), pytest.raises(RuntimeError):
        genai.VLMPipeline(staged_models.tiny("llava"), "CPU", **F32).generate("Hi", max_new_tokens=2, **refused)
    for case in ("text", "vlm"):
        [finding] = od.diagnose(tmp_path / case).findings
        assert (finding.cause, "test_passes.py" in finding.line) == ("generation-config", True)
        assert "Beam search with sampling" in finding.evidence[0]


def test_a_script_that_falls_back_to_another_device_is_healthy_and_an_empty_prompt_a_finding(tiny, tmp_path):
    with od.capture(tmp_path / "case"):
        with pytest.raises(RuntimeError):
            genai.LLMPipeline(tiny, "NOWHERE")
        pipe = llm(tiny, **F32)
        pipe.generate(PROMPT, max_new_tokens=2)
    assert od.diagnose(tmp_path / "case").healthy
    with od.capture(tmp_path / "empty"), pytest.raises(RuntimeError):
        llm(tiny, **F32).generate("", max_new_tokens=2, apply_chat_template=False)
    assert [one.call for one in od.diagnose(tmp_path / "empty").findings] == [0]


@pytest.mark.parametrize(("threshold", "verdict"), [(5, "healthy"), (0, "faulty")])
def test_an_output_that_is_empty_in_the_reference_must_be_empty(threshold, verdict, tmp_path):
    for name, least in (("reference", 5), ("model", threshold)):
        x = ops.parameter([1, 8], np.float32, name="x")
        found = ops.non_zero(ops.greater(x, np.float32(least), name="over"), name="found")
        found.output(0).set_names({"found"})
        ov.save_model(ov.Model([ops.relu(x, name="kept"), found], [x]), tmp_path / f"{name}.xml")
    asked = {"reference": tmp_path / "reference.xml", "inputs": {"x": np.ones((1, 8), np.float32)}}
    assert od.diagnose(tmp_path / "model.xml", **asked, **F32).verdict == verdict


def test_a_trace_of_one_inference_cannot_pass_an_ir_with_state(tmp_path):
    model, inputs = running_sum(tmp_path / "a.xml", 1), {"x": np.ones((1, 8), np.float32)}
    with od.record(tmp_path / "trace") as hook:
        od.infer(model, inputs, taps="**", hooks=hook, **F32)
    asked = {"reference": tmp_path / "trace", "inputs": inputs, **F32}
    assert od.diagnose(model, **asked).verdict == "incomplete"
    assert od.diagnose(model, max_new_tokens=1, **asked).verdict == "healthy"


def test_fix_writes_a_text_models_setting(tiny, tmp_path):
    broken = plants.edit_json(tiny, tmp_path / "m", "generation_config.json", repetition_penalty=0.3)
    result = od.diagnose(broken, PROMPT, tiny, max_new_tokens=12, fix=tmp_path / "fixed", **F32)
    assert result.mended, result.notes
    replies = [llm(one, **F32).generate(PROMPT, max_new_tokens=12) for one in (broken, tmp_path / "fixed", tiny)]
    assert replies[0] != replies[1] == replies[2]


@pytest.mark.slow
def test_the_work_on_calls_grows_in_line_with_their_number(tiny, tmp_path):
    def lines(count):
        with od.capture(tmp_path / str(count)):
            pipe = llm(tiny)
            for _ in range(count):
                pipe.generate("Story", max_new_tokens=2)
        said = []
        assert od.diagnose(tmp_path / str(count), progress=said.append).calls_checked == count
        return said

    assert len(lines(40)) == len(lines(4))


def unpacked(path):
    with zipfile.ZipFile(path) as archive:
        return b"".join(archive.read(name) for name in archive.namelist())


@pytest.mark.slow
def test_a_bundle_holds_neither_an_old_cases_arguments_nor_calls_that_were_not_asked_for(tiny, tmp_path):
    with od.capture(tmp_path / "case"):
        pipe = llm(tiny, **F32)
        for prompt in ("the merger is early", PROMPT, "the merger is late"):
            pipe.generate(prompt, max_new_tokens=2)
    manifest = tmp_path / "case" / "case.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"script": ["app.py", "--token", "hf_secret"]}))
    od.diagnose(tmp_path / "case", bundle=tmp_path / "all.zip")
    result = od.diagnose(tmp_path / "case", call=1, bundle=tmp_path / "one.zip")
    every, one = unpacked(tmp_path / "all.zip"), unpacked(tmp_path / "one.zip")
    assert (b"hf_secret" in every, b"merger" in every, b"merger" in one, b"sky blue" in one) == (
        False,
        True,
        False,
        True,
    )
    assert any("call 1 with its prompts" in line for line in result.bundled)


def test_private_keeps_the_prompt_paths_and_other_files_names_out_of_all_that_is_written(tiny, tmp_path):
    broken, out = plants.scaled(tiny, tmp_path / "m", UP, 3), tmp_path / "out"
    (broken / "merger-clients.json").write_text("{}")
    asked = ["diagnose", broken, "-p", "the merger is on Friday", "-n", 2, "--reference", tiny, "--private"]
    ovdebug(*asked, "--bundle", out / "run.zip", "--reproducer", out / "report")
    assert ovdebug(*asked, "--html", out / "page.html").returncode == 1
    written = {x.name: unpacked(x) if x.suffix == ".zip" else x.read_bytes() for x in out.rglob("*") if x.is_file()}
    assert {*written} == {"run.zip", "report.md", "page.html"}
    assert UP.encode() in written["page.html"]
    assert [name for name, data in written.items() if b"merger" in data or tmp_path.name.encode() in data] == []
