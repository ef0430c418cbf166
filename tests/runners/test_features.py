"""`open_pipeline` with each feature of GenAI's text pipelines. The untapped pipeline is the oracle."""

import openvino as ov
import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.checks.precision import noise, output_limit
from tests import models
from tests.models import F32, PROMPT
from tests.scripts import LONG, PROMPTS, scheduler

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def speculation(name):
    if name == "draft_model":
        return {name: genai.draft_model(models.tiny(variant="int4"), "CPU")}, {"num_assistant_tokens": 3}
    return {name: True}, {"num_assistant_tokens": 3, "max_ngram_size": 2}


@pytest.mark.parametrize("name", ["draft_model", "prompt_lookup"])
def test_speculative_decoding_records_the_tokens_that_were_kept(name, tiny, tiny_reference, tmp_path):
    properties, settings = speculation(name)
    with (
        od.record(tmp_path) as hook,
        od.open_pipeline(genai.LLMPipeline, tiny, taps="**", hooks=hook, verify=True, **F32, **properties) as pipe,
    ):
        assert pipe.generate(PROMPT, max_new_tokens=6, **settings) == tiny_reference.run.text
    assert od.Trace(tmp_path).tokens == tiny_reference.tokens
    assert od.diff(tmp_path, tiny_reference).steps == [0, 1, 2, 3, 4, 5]
    assert od.diff(tmp_path, tiny_reference)
    assert "speculative" in pipe.notes[0]


def chat(pipe):
    pipe.start_chat("Be brief.")
    replies = [pipe.generate(prompt, max_new_tokens=3) for prompt in PROMPTS]
    pipe.finish_chat()
    return replies


def history(pipe):
    return pipe.generate(genai.ChatHistory([{"role": "user", "content": PROMPT}]), max_new_tokens=3).texts


def batch(pipe):
    return pipe.generate(PROMPTS, max_new_tokens=3).texts


def grammar(pipe):
    return pipe.generate(
        PROMPT, max_new_tokens=3, structured_output_config=genai.StructuredOutputConfig(regex="[0-9]+")
    )


@pytest.mark.parametrize("use", [chat, history, batch, grammar])
def test_taps_and_a_replay_see_the_same_run(use, tiny, tmp_path):
    expected = use(genai.LLMPipeline(tiny, "CPU", **F32))
    for name, portable in (("tapped", False), ("replayed", True)):
        options = {"taps": "model.layers.*", "portable": portable, **F32}
        with (
            od.record(tmp_path / name) as hook,
            od.open_pipeline(genai.LLMPipeline, tiny, hooks=hook, **options) as pipe,
        ):
            assert use(pipe) == expected
    last = od.Trace(tmp_path / "tapped").runs - 1
    result = od.diff(*(od.Trace(tmp_path / name, last) for name in ("tapped", "replayed")))
    assert (bool(result), result.steps, result.only_actual) == (True, [0, 1, 2], ())
    assert ("logits#1" in result.names) == (use is batch)


@pytest.mark.parametrize("device", ["AUTO:CPU", "HETERO:CPU"])
def test_a_device_that_stands_for_the_cpu_takes_taps_and_tells_its_cache(device, tiny):
    events = []
    with od.open_pipeline(
        genai.LLMPipeline, tiny, device, hooks=events.append, ATTENTION_BACKEND="SDPA", **F32
    ) as pipe:
        pipe.generate(PROMPT, max_new_tokens=2)
    stated = pipe.last_run.properties["KV_CACHE_PRECISION"]
    *_, step = od.Stepper(tiny, "CPU", KV_CACHE_PRECISION=stated, **F32).start(PROMPT).generate(2)
    assert not [note for note in pipe.notes if "replay" in note]
    od.assert_close(events[-1].array[0, 0], step.logits, atol=1e-4)


def test_adapters_act_inside_a_tapped_pipeline_and_are_refused_in_a_replay(tiny, tmp_path):
    adapters = genai.AdapterConfig(genai.Adapter(models.lora(tmp_path / "lora.safetensors", tiny)))
    events = []
    with od.open_pipeline(
        genai.LLMPipeline,
        tiny,
        taps="**.0.self_attn.*_proj",
        hooks=events.append,
        adapters=adapters,
        verify=True,
        **F32,
    ) as pipe:
        for config in (adapters, genai.AdapterConfig()):
            pipe.generate(PROMPT, max_new_tokens=1, adapters=config)
    on, off = ({e.name[-6:]: e.array for e in events if e.kind == "layer" and e.run.number == run} for run in (0, 1))
    assert pipe.tap_check
    assert [name for name in ("q_proj", "k_proj", "v_proj") if not od.compare(on[name], off[name])] == [
        "k_proj",
        "v_proj",
    ]
    with pytest.raises(od.OvdebugError, match="replay has no adapters"):
        od.open_pipeline(genai.LLMPipeline, tiny, portable=True, adapters=adapters).__enter__()


def test_sequences_are_followed_through_eviction(tiny):
    policy = genai.CacheEvictionConfig(32, 32, 96, genai.AggregationMode.NORM_SUM)
    config, events = scheduler(use_cache_eviction=True, cache_eviction_config=policy), []
    with od.open_pipeline(genai.LLMPipeline, tiny, hooks=events.append, scheduler_config=config, **F32) as pipe:
        pipe.generate([LONG * 2, "Sky? " + LONG * 2], max_new_tokens=40, ignore_eos=True)
    for sequence in (0, 1):
        assert [e.step for e in events if e.name == "logits" and e.sequence == sequence] == list(range(40))


def test_a_gguf_file_and_a_cache_are_left_as_they_are(tmp_path):
    path, events = models.gguf(tmp_path / "tiny.gguf"), []
    options = {
        "taps": "**",
        "hooks": events.append,
        "CACHE_DIR": str(tmp_path / "cache"),
        "ATTENTION_BACKEND": "SDPA",
        **F32,
    }
    with od.open_pipeline(genai.LLMPipeline, path, **options) as pipe:
        text = pipe.generate(PROMPT, max_new_tokens=4)
    assert list(tmp_path.iterdir()) == [path]
    assert text == genai.LLMPipeline(path, "CPU", ATTENTION_BACKEND="SDPA", **F32).generate(PROMPT, max_new_tokens=4)
    assert {"model.layers.3.mlp.up_proj", "model.norm"} <= {event.name for event in events}


@pytest.mark.parametrize(("device", "backend"), [("CPU", "PA"), ("CPU", "SDPA"), ("AUTO:CPU", "SDPA")])
def test_the_default_precision_is_stated_and_the_logits_are_as_near_as_it_allows(device, backend, tiny, tiny_reference):
    events, precision = [], ov.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").to_string()
    with od.open_pipeline(genai.LLMPipeline, tiny, device, hooks=events.append, ATTENTION_BACKEND=backend) as pipe:
        pipe.generate(PROMPT, max_new_tokens=1)
    assert pipe.last_run.properties["INFERENCE_PRECISION_HINT"] == precision
    assert od.compare(events[-1].array, tiny_reference[0, "logits"]).rel_l2 < output_limit(noise([precision]))
