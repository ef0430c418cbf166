"""A replay does what the script did. What GenAI gave the script is the oracle."""

import json
import shutil
import sys
import time
from datetime import datetime
from xml.etree import ElementTree

import numpy as np
import openvino as ov
import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.cases.folder import read_case
from ovdebug.cases.screening import NotReplayed, screen
from ovdebug.experiments.data import Call, Setup
from ovdebug.experiments.lab import open_lab
from ovdebug.kinds.registry import KINDS
from ovdebug.kinds.text.baseline import open_baseline
from ovdebug.kinds.text.requests import answers, requests
from ovdebug.models.gguf import convert_gguf
from ovdebug.runners.prompts import render_prompt
from ovdebug.tokens.chat import Chat
from ovdebug.tokens.clock import now
from tests import models, scripts, staged_models
from tests.commands import ovdebug
from tests.models import CHAT_TEMPLATE, F32, PROMPT

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

EXACT = F32 | {"KV_CACHE_PRECISION": "f32"}
DATED = "{{ strftime_now('%A %d %b %Y') }}" + CHAT_TEMPLATE
BACKENDS = ["PA", "SDPA"]
STOP, CANCEL = genai.StreamingStatus.STOP, genai.StreamingStatus.CANCEL


@pytest.fixture
def case(tmp_path):
    return tmp_path / "case"


def llm(model, **properties):
    return scripts.llm(model, **EXACT, **properties)


def in_memory(model, *more, **properties):
    xml, weights = (model / "openvino_model.xml").read_text(), np.fromfile(model / "openvino_model.bin", np.uint8)
    return genai.LLMPipeline(xml, ov.Tensor(weights), genai.Tokenizer(model), "CPU", *more, **EXACT, **properties)


def screened(case, model=None):
    [pipeline], _ = screen(read_case(case), model)
    return pipeline


def replayed(case, model=None):
    """Return the replay's requests, each with its answer, and the ids that the baseline makes of each prompt."""
    pipeline = screened(case, model)
    assert (pipeline.omitted, pipeline.lost) == ([], [])
    with open_lab() as lab:
        baseline = open_baseline(lab, pipeline.setup, "tiny", False)
        got = answers(lab.run("Replaying", pipeline.setup, pipeline.workload))
        found = requests(pipeline.setup, pipeline.workload, baseline.own, got)
        return found, [baseline.ids(one) for one in found]


def assert_replays(case, replies, model=None):
    """The replay gives the script's replies, and so does each request's prompt alone."""
    found, prompts = replayed(case, model)
    assert [one.answer.text for one in found] == [str(reply) for reply in replies]
    alone = llm(models.tiny())
    for request, ids in zip(found, prompts, strict=True):
        tokens = alone.generate(ov.Tensor(np.array([ids])), max_new_tokens=len(request.answer.tokens)).tokens[0]
        assert tokens == request.answer.tokens
    return found


def written(case):
    return b"".join(path.read_bytes() for path in case.rglob("*") if path.is_file())


def picture():
    return od.to_tensor(staged_models.picture(0, 32, 32)[None])


def slowly(status):
    return lambda _: time.sleep(0.3) or status


def test_settings_in_a_dictionary_count_and_a_keyword_wins(tiny, case):
    with od.capture(case):
        pipe = llm(tiny)
        replies = [pipe.generate(PROMPT, config={"max_new_tokens": 4})]
        replies.append(pipe(PROMPT, max_new_tokens=2, config={"max_new_tokens": 6, "do_sample": False}))
        replies.append(pipe(PROMPT, genai.GenerationConfig(max_new_tokens=9), config={"max_new_tokens": 3}))
    assert [len(one.answer.tokens) for one in assert_replays(case, replies)] == [4, 2, 3]


def test_other_pipelines_unpack_a_dictionary_and_ignore_keywords_too(case):
    with od.capture(case):
        seer = genai.VLMPipeline(staged_models.tiny("llava"), "CPU")
        seer.generate(PROMPT, config={"max_new_tokens": 2, "image": picture()}, max_tokens=1)
        generator = genai.Text2ImagePipeline(staged_models.tiny("diffusion"))
        generator.compile("CPU", config=F32)
        generator.generate(
            "sky", config={"num_inference_steps": 1, "seed": 3}, generation_config=generator.get_generation_config()
        )
    (seen, generated), _ = screen(read_case(case), None)
    assert {*seen.calls[0].arguments} == {"args", "max_new_tokens", "image"}
    assert [call.arguments for call in generated.calls] == [
        {"args": ["CPU"], **F32},
        {"args": ["sky"], "num_inference_steps": 1},
    ]
    assert [(one.call, one.given, one.instead) for one in seen.ignored + generated.ignored] == [
        (0, "max_tokens", "max_new_tokens"),
        (1, "seed", "rng_seed"),
        (1, "generation_config", "set_generation_config"),
    ]
    assert seen.omitted == generated.omitted == []


@pytest.mark.parametrize("backend", BACKENDS)
def test_stop_tokens_are_those_that_the_backend_honours(backend, tiny, case):
    ids = genai.Tokenizer(tiny).encode(PROMPT).input_ids
    stop = llm(tiny).generate(ids, max_new_tokens=3).tokens[0][-1]
    with od.capture(case):
        pipe = llm(tiny, ATTENTION_BACKEND=backend)
        pipe.set_generation_config(genai.GenerationConfig(stop_token_ids={stop}))
        configs = [None, genai.GenerationConfig(), genai.GenerationConfig(eos_token_id=2)]
        replies = [pipe.generate(ids, config, max_new_tokens=8).tokens[0] for config in configs]
    found, _ = replayed(case)
    assert [one.answer.tokens for one in found] == replies
    assert [stop in one.settings["stop_token_ids"] for one in found] == [len(reply) < 8 for reply in replies]
    assert [one.lost_stops for one in found] == [set(), {stop} if backend == "PA" else set(), set()]


@pytest.mark.parametrize("template", ["Be brief. " + CHAT_TEMPLATE, ""], ids=["another", "none"])
@pytest.mark.parametrize("is_early", [True, False], ids=["before the build", "after it"])
def test_a_template_that_is_assigned_is_replayed(template, is_early, tiny, case):
    with od.capture(case):
        tokenizer = genai.Tokenizer(tiny)
        if is_early:
            tokenizer.chat_template = template
        pipe = genai.LLMPipeline(tiny, tokenizer, "CPU", **EXACT)
        if not is_early:
            pipe.get_tokenizer().chat_template = template
        reply = pipe.generate(PROMPT, max_new_tokens=6)
    assert reply != llm(tiny).generate(PROMPT, max_new_tokens=6)
    assert_replays(case, [reply])


@pytest.mark.parametrize("start", ["", "\n", "  "])
def test_a_stopped_clock_prints_what_genai_prints(start, tiny):
    tokenizer = genai.Tokenizer(tiny)
    template = start + "{% set f = '%a %e %B %y %j %z %Z %%d %-d' %}{{ strftime_now(f) + '.' }}" + DATED
    if sys.platform == "win32":  # GenAI dies there of a directive that the C runtime lacks.
        template = template.replace(" %-d", "")
    messages, clock = [{"role": "user", "content": PROMPT}], now()
    expected = tokenizer.apply_chat_template(messages, True, template)
    rendered = [render_prompt(tokenizer, Chat(messages, template=template, clock=x), True) for x in (clock, now())]
    assert expected in rendered


@pytest.mark.slow
def test_a_models_template_prints_the_scripts_day_in_the_replay_and_in_the_original(tiny, case, tmp_path):
    model, original = (
        shutil.copytree(tiny, tmp_path / "model"),
        shutil.copytree(models.tiny(variant="original"), tmp_path / "hf"),
    )
    tree = ElementTree.parse(model / "openvino_tokenizer.xml")
    for stored in tree.findall("rt_info/*"):
        if stored.tag.endswith("chat_template"):
            stored.set("value", DATED)
    tree.write(model / "openvino_tokenizer.xml")
    (original / "chat_template.jinja").write_text(DATED)
    with od.capture(case):
        today = llm(model).generate(PROMPT, max_new_tokens=6)
    then = datetime(2024, 2, 29).strftime("%A %d %b %Y")
    pipe = llm(tiny)
    pipe.get_tokenizer().chat_template = then + CHAT_TEMPLATE
    reply, path = pipe.generate(PROMPT, max_new_tokens=6), case / "entries" / "00001.json"
    entry = json.loads(path.read_text())
    assert entry["clock"] and reply != today
    path.write_text(json.dumps(entry | {"clock": "2024-02-29T23:59:59+01:00 CET", "result": reply}))

    assert_replays(case, [reply])
    result = od.diagnose(case, reference=original)
    assert result.healthy, result.findings


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("status", "limit"), [(STOP, 20), (STOP, 3000), (CANCEL, 20)], ids=["stop", "early", "cancel"])
def test_a_chat_has_the_scripts_history_after_a_slow_streamer(backend, status, limit, tiny, case):
    with od.capture(case):
        pipe = llm(tiny, ATTENTION_BACKEND=backend)
        pipe.start_chat()
        first = pipe.generate(PROMPT, max_new_tokens=limit, ignore_eos=True, streamer=slowly(status))
        replies = [first, pipe.generate("And the sea?", max_new_tokens=6)]
    found, _ = replayed(case)
    assert [one.answer.text for one in found] == replies
    is_kept = status == STOP or (backend == "PA" and len(found[0].answer.tokens) == limit)
    assert [one["content"] for one in found[1].prompt.messages[:-1]] == ([PROMPT, first] if is_kept else [])


def test_a_batching_pipeline_and_a_vision_model_end_where_their_streamers_ended_them(tiny, case, tmp_path):
    with od.capture(case):
        pipe = genai.ContinuousBatchingPipeline(tiny, genai.SchedulerConfig(), "CPU", EXACT)
        [result] = pipe.generate([PROMPT], [genai.GenerationConfig(max_new_tokens=20)], slowly(STOP))
    assert_replays(case, result.m_generation_ids)
    for backend in BACKENDS:
        with od.capture(tmp_path / backend):
            seer = genai.VLMPipeline(staged_models.tiny("llava"), "CPU", ATTENTION_BACKEND=backend, **EXACT)
            config = genai.GenerationConfig(max_new_tokens=300, ignore_eos=True)
            reply = seer.generate(PROMPT, [picture()], config, lambda _: STOP)
        limit = screened(tmp_path / backend).calls[0].arguments["max_new_tokens"]
        assert seer.generate(PROMPT, [picture()], config, max_new_tokens=limit).texts == reply.texts


@pytest.mark.parametrize("has_config", [True, False])
def test_a_model_in_memory_has_its_constructors_config_and_not_the_folders(has_config, tiny, case, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "moved")
    (folder / "generation_config.json").write_text('{"repetition_penalty": 9.0, "eos_token_id": [2, 5]}')
    with od.capture(case):
        pipe = in_memory(tiny, *[genai.GenerationConfig(max_new_tokens=9, stop_token_ids={7})] * has_config)
        reply = pipe.generate(PROMPT) if has_config else pipe.generate(PROMPT, max_new_tokens=30)
    [request] = assert_replays(case, [reply], folder)
    assert request.settings["stop_token_ids"] == pipe.get_generation_config().stop_token_ids
    assert has_config or od.diagnose(case, moved_model=tiny, max_new_tokens=2).healthy


def test_of_several_models_in_memory_the_folder_goes_to_its_own(tiny, case):
    other = models.tiny(variant="int4")
    with od.capture(case):
        for pipe in (llm(tiny), in_memory(tiny), in_memory(other)):
            pipe.generate(PROMPT, max_new_tokens=1)
    found, [refused] = screen(read_case(case), other)
    assert [(one.numbers, one.setup.model) for one in found] == [([0], str(tiny)), ([2], str(other))]
    assert refused == NotReplayed(1, "LLMPipeline", (1,), refused.why)
    with pytest.raises(od.OvdebugError, match="none of the models"):
        screen(read_case(case), staged_models.tiny("llava"))


def test_a_vision_model_in_memory_leaves_no_weights_and_is_replayed(case):
    folder = staged_models.tiny("llava")
    files = {
        name: folder / f"openvino_{name}_model.xml" for name in ("language", "text_embeddings", "vision_embeddings")
    }
    parts = {
        name: (x.read_text(), ov.Tensor(np.fromfile(x.with_suffix(".bin"), np.uint8))) for name, x in files.items()
    }
    with od.capture(case):
        config = genai.GenerationConfig(max_new_tokens=3)
        arguments = {"tokenizer": genai.Tokenizer(folder), "config_dir_path": folder, "generation_config": config}
        genai.VLMPipeline(models=parts, device="CPU", **arguments, **EXACT).generate(PROMPT)
    pipeline = screened(case, folder)
    assert len(written(case)) < 10_000
    assert (pipeline.setup.properties, pipeline.omitted) == (EXACT, [])
    assert pipeline.calls[0].arguments["config"].fields["max_new_tokens"] == 3


def test_a_gguf_file_in_parts_is_read_whole(tmp_path):
    (tmp_path / "ir").mkdir()
    models.gguf(tmp_path / "tiny.gguf", tensors_a_part=20)
    first, *others = sorted(tmp_path.glob("*.gguf"))
    convert_gguf(first, tmp_path / "ir")
    assert llm(tmp_path / "ir").generate(PROMPT, max_new_tokens=4) == llm(first).generate(PROMPT, max_new_tokens=4)
    with pytest.raises(od.OvdebugError, match=f"Give the first part, {first.name}"):
        convert_gguf(others[0], tmp_path / "ir")
    others[-1].unlink()
    with pytest.raises(od.OvdebugError, match=f"{others[-1].name} is missing"):
        convert_gguf(first, tmp_path / "ir")


@pytest.mark.parametrize("by_name", [True, False])
def test_a_picture_is_replayed_on_three_devices(by_name, case):
    folder, kind = staged_models.tiny("diffusion"), KINDS["Text2ImagePipeline"]
    devices = {"text_encode_device": "CPU", "denoise_device": "HETERO:CPU", "vae_device": "AUTO:CPU"}
    with od.capture(case):
        generator = genai.Text2ImagePipeline(folder)
        generator.compile(**devices) if by_name else generator.compile(*devices.values())
        expected = generator.generate("sky", num_inference_steps=1).data.copy()
    pipeline = screened(case)
    setup = kind.prepared(pipeline.setup, [kind.named(call) for call in pipeline.calls])
    assert [kind.device_of(setup, model) for model in ("text_encoder", "unet", "vae_decoder")] == [*devices.values()]
    again = kind.construct(folder, setup.device, setup.properties)
    np.testing.assert_array_equal(again.generate("sky", num_inference_steps=1).data, expected)


def test_a_pipeline_on_three_devices_runs_whole_on_the_one_that_it_is_moved_to():
    kind = KINDS["Text2ImagePipeline"]
    setup = kind.prepared(Setup(kind.pipeline, ""), [kind.named(Call("compile", {"args": ["CPU", "CPU", "GPU"]}))])
    assert (setup.device, kind.device_of(setup, "unet")) == ("GPU", "CPU")
    assert kind.device_of(Setup(kind.pipeline, "", "CPU", setup.properties), "vae_decoder") == "CPU"


def test_keywords_that_genai_ignores_are_listed_with_the_right_name_and_their_line(tiny, case):
    ignored = {"max_tokens": 1, "stop": ["a"], "system_prompt": "Be brief.", "temprature": 2.0, "history": "Hello"}
    with od.capture(case):
        pipe, line = llm(tiny), sys._getframe().f_lineno
        config = genai.GenerationConfig(max_new_tokens=4, seed=1)
        config.update_generation_config(config={"repeat_penalty": 9.0})
        genai.GenerationConfig(never_used=1)
        replies = [pipe.generate(PROMPT, max_new_tokens=4, top_k=3, **ignored) for _ in range(2)]
        replies.append(pipe.generate(PROMPT, config, config=genai.GenerationConfig(max_new_tokens=1)))
    assert {*replies} == {pipe.generate(PROMPT, max_new_tokens=4)}
    assert_replays(case, replies)
    assert [(one.call, one.given, one.instead, one.line) for one in screened(case).ignored if one.call != 1] == [
        (call, given, instead, f"test_replay.py:{line + offset}")
        for call, given, instead, offset in [
            (0, "max_tokens", "max_new_tokens", 4),
            (0, "stop", "stop_strings", 4),
            (0, "system_prompt", "start_chat", 4),
            (0, "temprature", "temperature", 4),
            (0, "history", None, 4),
            (2, "config", "generation_config", 5),
            (2, "seed", "rng_seed", 1),
            (2, "repeat_penalty", "repetition_penalty", 2),
        ]
    ]


def test_a_case_holds_no_secret(tiny, case):
    secret = "hf_MadeUp"
    with od.capture(case):
        pipe = llm(tiny)
        pipe.generate(PROMPT, max_new_tokens=1, user=secret, config={"api_key": secret})
        with pytest.raises(TypeError):
            pipe.start_chat(token=secret)
        with pytest.raises(RuntimeError):
            scripts.llm(tiny, HF_TOKEN=secret, DEVICE_PROPERTIES={"CPU": {"password": secret}})
    assert secret.encode() not in written(case)
    assert [one.given for one in screened(case).ignored if one.call != 1] == ["api_key", "user"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on the size of a process's files")
@pytest.mark.parametrize("moment", ["full('')", "pipe.generate('Lost', max_new_tokens=3, streamer=full)"])
def test_a_capture_that_lost_calls_says_so_although_nothing_more_can_be_written(moment, tiny, case, tmp_path):
    lines = [
        "import resource, openvino_genai",
        "def full(_): resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))",
        f"pipe = openvino_genai.LLMPipeline({str(tiny)!r}, 'CPU')",
        "pipe.generate('Kept', max_new_tokens=1)",
        moment,
        "pipe.generate('Lost', max_new_tokens=1)",
    ]
    (tmp_path / "app.py").write_text("\n".join(lines), "utf-8")
    done = ovdebug("capture", case, tmp_path / "app.py")
    assert (done.returncode, "wrote" in done.stderr, "(1 pipeline, 1 call)" in done.stderr) == (0, False, True)
    assert "could not write" in read_case(case).failure
    assert [entry.line for entry in read_case(case).entries] == ["app.py:3", "app.py:4"]


def test_a_script_that_leaves_between_calls_has_lost_nothing(tiny, case, tmp_path):
    script = f"import os, openvino_genai\nopenvino_genai.LLMPipeline({str(tiny)!r}, 'CPU')\nos._exit(0)"
    (tmp_path / "app.py").write_text(script, "utf-8")
    ovdebug("capture", case, tmp_path / "app.py")
    assert (read_case(case).failure, len(read_case(case).entries)) == (None, 1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_a_vision_model_is_replayed_with_its_tokenizers_template_and_the_scripts_day(backend, case, tmp_path):
    folder, original = staged_models.tiny("llava"), tmp_path / "hf"
    template = "{{ strftime_now('%A %d') }}" + genai.Tokenizer(folder).chat_template
    (shutil.copytree(staged_models.tiny("llava", "original"), original) / "chat_template.jinja").write_text(template)
    with od.capture(case):
        seer = genai.VLMPipeline(folder, "CPU", ATTENTION_BACKEND=backend, **EXACT)
        seer.get_tokenizer().chat_template = template
        today = seer.generate(PROMPT, image=picture(), max_new_tokens=6).texts
    seer.get_tokenizer().chat_template = template.replace("{{ strftime_now('%A %d') }}", "Monday 26")
    entry = json.loads((path := case / "entries" / "00002.json").read_text())
    entry["result"]["fields"]["texts"] = then = seer.generate(PROMPT, image=picture(), max_new_tokens=6).texts
    path.write_text(json.dumps(entry | {"clock": "2024-02-26T12:00:00+01:00 CET"}))
    assert then != today
    result = od.diagnose(case, reference=original)
    assert result.healthy, result.findings
