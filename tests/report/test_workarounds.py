"""The Python that a finding gives is run as it stands, and cures what plain GenAI gets wrong."""

import xml.etree.ElementTree as ET

import numpy as np
import openvino as ov
import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.diagnosis.findings import Finding, Quoted
from ovdebug.diagnosis.proof import Proof
from ovdebug.experiments.data import IR, OPTIMUM, Native, Setup
from ovdebug.report.diagnosis import diagnosis_text
from tests import models, plants, staged_models
from tests.models import F32, PROMPT


def pasted(finding, **names):
    exec(finding.python, names)
    return names


def reply(pipe, prompt=PROMPT, **settings):
    return str(pipe.generate(prompt, max_new_tokens=8, **settings))


def short(model):
    pipe = genai.LLMPipeline(model, "CPU", **F32)
    config = pipe.get_generation_config()
    config.max_new_tokens = 8
    pipe.set_generation_config(config)
    return pipe


def with_fix(setup, **fix):
    return Finding("state", Quoted("", (), ""), proof=Proof("", "", 1, 0, 1, 0), fix=fix, setup=setup)


def test_a_template_that_is_applied_twice_is_left_out(tiny):
    text = genai.Tokenizer(tiny).apply_chat_template([{"role": "user", "content": PROMPT}], True)
    result = od.diagnose(tiny, text, models.tiny(variant="original"), **F32)

    assert pasted(result.findings[0], pipe=short(tiny), prompt=text)["result"] == reply(short(tiny))
    assert reply(short(tiny), text) != reply(short(tiny))
    printed = diagnosis_text(result)
    parts = [
        "Cause: input",
        "Whose fault: your program",
        "What to do:",
        f"\n{result.findings[0].python}\n",
        "Evidence:",
    ]
    assert sorted(parts, key=printed.index) == parts


@pytest.mark.parametrize("thorough", [False, True])
def test_a_wrong_template_inside_the_tokenizer_is_replaced_where_genai_reads_it(tiny, tmp_path, thorough):
    original = models.tiny(variant="original")
    model = plants.with_template(tiny, tmp_path / "m", lambda template: "Be brief. " + template)
    (model / "chat_template.jinja").write_bytes((original / "chat_template.jinja").read_bytes())
    pipe = short(model)
    assert reply(pipe) != reply(short(tiny)), "the file beside it does not count"

    finding = od.diagnose(model, PROMPT, original, max_new_tokens=2, thorough=thorough, **F32).findings[0]

    assert "Editing the export's chat_template.jinja changes nothing" in finding.advice
    pasted(finding, pipe=pipe)
    assert reply(pipe) == reply(short(tiny))


def test_the_file_is_advised_where_the_tokenizer_has_no_template(tiny, tmp_path):
    original = models.tiny(variant="original")
    model = plants.with_template(tiny, tmp_path / "m", lambda template: "Be brief. " + template)
    tree = ET.parse(model / "openvino_tokenizer.xml")
    for entry in [one for one in tree.find("rt_info") if "chat_template" in one.tag]:
        tree.find("rt_info").remove(entry)
    tree.write(model / "openvino_tokenizer.xml")
    finding = od.diagnose(model, PROMPT, original, max_new_tokens=2, **F32).findings[0]
    assert "save it as chat_template.jinja" in finding.advice

    (model / "chat_template.jinja").write_bytes((original / "chat_template.jinja").read_bytes())
    assert reply(short(model)) == reply(short(tiny))


@pytest.mark.slow
def test_the_template_of_a_vlm_is_the_exports_fault_too(tmp_path):
    def ask(pipe):
        return pipe.generate("What is this?", images=[od.to_tensor(picture[None])], max_new_tokens=6).texts

    good, picture = staged_models.tiny("llava"), staged_models.picture()
    model = plants.with_template(good, tmp_path / "m", lambda template: "Be brief. " * 50 + template)
    finding = od.diagnose(model, "What is this?", good, images=picture, max_new_tokens=3, **F32).findings[0]
    pipe, wanted = genai.VLMPipeline(model, "CPU", **F32), ask(genai.VLMPipeline(good, "CPU", **F32))

    assert (finding.origin, "set_chat_template" in finding.advice, ask(pipe) == wanted) == ("export", True, False)
    assert "read_text" in finding.python and ask(pasted(finding, pipe=pipe)["pipe"]) == wanted


@pytest.mark.slow
def test_a_start_token_is_not_doubled_by_leaving_the_template_out(tiny, tmp_path):
    import openvino_tokenizers
    from tokenizers.processors import TemplateProcessing
    from transformers import AutoTokenizer

    model, tokenizer = models.copy_of(tiny, tmp_path / "m"), AutoTokenizer.from_pretrained(tiny)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<image> $A", special_tokens=[("<image>", 3)])
    tokenizer.bos_token, tokenizer.chat_template = "<image>", "{{ bos_token }}" + models.CHAT_TEMPLATE
    tokenizer.save_pretrained(model)
    ov.save_model(openvino_tokenizers.convert_tokenizer(tokenizer), model / "openvino_tokenizer.xml")
    text = genai.Tokenizer(model).apply_chat_template([{"role": "user", "content": PROMPT}], True)

    finding = od.diagnose(model, text, **F32).findings[0]

    wanted = reply(short(model))
    assert pasted(finding, pipe=short(model), prompt=text)["result"] == wanted
    assert reply(short(model), text, apply_chat_template=False) != wanted


def test_a_missing_stop_token_is_given_to_the_call(tiny, tiny_reference, tmp_path):
    stop = tiny_reference.tokens[2]
    reference = plants.edit_json(tiny, tmp_path / "m", "generation_config.json", eos_token_id=stop)
    [finding] = od.diagnose(tiny, PROMPT, reference, max_new_tokens=6, **F32).findings
    wanted = reply(genai.LLMPipeline(reference, "CPU", **F32))
    assert pasted(finding, pipe=short(tiny), prompt=PROMPT)["result"] == wanted != reply(short(tiny))


@pytest.mark.slow
def test_a_pooling_is_given_as_genai_takes_it():
    model, texts = od.export(models.MINILM), ["The sky is blue."]
    [finding] = od.diagnose(model, documents=texts, reference=models.MINILM, **F32).findings
    mean = genai.TextEmbeddingPipeline.PoolingType.MEAN
    wanted = genai.TextEmbeddingPipeline(model, "CPU", pooling_type=mean, **F32).embed_documents(texts)
    np.testing.assert_allclose(pasted(finding, model_path=model)["pipe"].embed_documents(texts), wanted, atol=1e-6)


def test_each_kind_of_program_gets_its_own_constructor_and_keeps_its_properties(tiny):
    own = {"INFERENCE_NUM_THREADS": 1, "CACHE_DIR": "cache'); exit()#"}
    fix = {"properties": {"INFERENCE_PRECISION_HINT": "f32", "CACHE_DIR": None}}
    compiled = pasted(with_fix(Setup(IR, "", "CPU", own), **fix), model_path=tiny / "openvino_model.xml")["compiled"]
    assert (compiled.get_property("INFERENCE_NUM_THREADS"), compiled.get_property("INFERENCE_PRECISION_HINT")) == (
        1,
        ov.Type.f32,
    )

    optimum = pasted(with_fix(Setup(OPTIMUM, "", "CPU", own), **fix), model_path=tiny)["model"]
    assert optimum.ov_config.items() >= {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}.items()

    mine = genai.SchedulerConfig()
    setup = Setup("ContinuousBatchingPipeline", "", "CPU", {"scheduler_config": Native("SchedulerConfig")})
    finding = with_fix(setup, properties={"scheduler_config": {"max_num_seqs": 3}})
    assert isinstance(pasted(finding, model_path=tiny, scheduler_config=mine)["pipe"], genai.ContinuousBatchingPipeline)
    assert mine.max_num_seqs == 3

    vlm = with_fix(Setup("VLMPipeline", ""), properties={"ATTENTION_BACKEND": "SDPA"})
    assert isinstance(pasted(vlm, model_path=staged_models.tiny("llava"))["pipe"], genai.VLMPipeline)


def test_a_chat_as_ids_and_a_batch_one_by_one_give_the_plain_reply(tiny):
    names = {"pipe": short(tiny), "messages": [{"role": "user", "content": PROMPT}], "prompts": [PROMPT]}
    names["generation_config"], setup = names["pipe"].get_generation_config(), Setup("LLMPipeline", "")
    assert pasted(with_fix(setup, inputs="ids"), **names)["reply"] == reply(short(tiny))
    assert pasted(with_fix(setup, batch=False), **names)["replies"] == [reply(short(tiny))]
    unstopped = with_fix(setup, generation={"stop_strings": []})
    assert pasted(unstopped, prompt=PROMPT, **names)["result"] == reply(short(tiny))


def test_a_finding_of_a_second_pipeline_has_that_pipeline_s_properties(tiny, tmp_path):
    text = genai.Tokenizer(tiny).apply_chat_template([{"role": "user", "content": PROMPT}], True)
    with od.capture(tmp_path / "case"):
        reply(genai.LLMPipeline(tiny, "CPU", **F32))
        reply(genai.LLMPipeline(tiny, "CPU", INFERENCE_NUM_THREADS=1, **F32), text)
    finding = od.diagnose(tmp_path / "case").findings[0]
    assert (finding.cause, finding.setup.properties["INFERENCE_NUM_THREADS"]) == ("input", 1)


def test_what_was_not_seen_to_work_has_no_python():
    failed = Finding("state", Quoted("", (), ""), fix={"properties": {"A": 1}}, setup=Setup("LLMPipeline", ""))
    assert failed.python is None and with_fix(failed.setup, **failed.fix).python
