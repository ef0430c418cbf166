import os
import sys
import textwrap

import numpy as np
import openvino as ov
import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.models import hub
from ovdebug.runners.pipelines.tapped import TappedModel
from tests import models
from tests.commands import press_ctrl_c, python, start
from tests.models import F32, PROMPT

both_backends = pytest.mark.parametrize("backend", ["PA", "SDPA"])
LONG = "The air scatters blue light more than red light, and the sea reflects the sky. " * 17
PROMPTS = ["Why is the sky blue?", "Tell me a story about the sea, the ship and the storm.", "Why is the air blue?"]


def open_llm(export, backend, **options):
    return od.open_pipeline(genai.LLMPipeline, export, ATTENTION_BACKEND=backend, **F32, **options)


@both_backends
@pytest.mark.parametrize(
    ("model", "blocks"),
    [pytest.param(models.SMOLLM, "model.layers.*", marks=pytest.mark.slow), (models.DISTILGPT2, "transformer.h.*")],
)
def test_a_long_prompt_given_twice_matches_transformers(model, blocks, backend, record_original, tmp_path):
    reference = record_original(model, LONG, 3)
    assert len(reference.prompt_ids) > 256
    with (
        od.record(tmp_path) as hook,
        open_llm(model, backend, taps=[blocks, f"{blocks}.mlp"], hooks=hook, verify=True) as pipe,
    ):
        assert isinstance(pipe, genai.LLMPipeline)
        replies = [pipe.generate(LONG, max_new_tokens=3) for _ in range(2)]
    assert pipe.tap_check
    assert replies == [reference.run.text] * 2
    for run in range(2):
        trace = od.Trace(tmp_path, run)
        result = od.diff(trace, reference)
        assert result, str(result)
        assert (trace.run.backend, trace.tokens, result.steps, result.only_actual) == (
            backend,
            reference.tokens,
            [0, 1, 2],
            (),
        )


@both_backends
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
@pytest.mark.slow
def test_every_layer_of_other_families_matches_transformers(family, backend, record_original, tmp_path):
    with od.record(tmp_path) as hook, open_llm(models.tiny(family), backend, taps=["**", "kv.**"], hooks=hook) as pipe:
        pipe.generate(PROMPT, max_new_tokens=6)
    result = od.diff(tmp_path, record_original(models.tiny(family, "original")))
    assert result, str(result)
    assert not result.only_actual
    # Gemma's block 0 has a sliding window that is shorter than the prompt.
    assert {"kv.0.key", "kv.1.key"} <= {*result.names}


def alone(tiny, prompt, steps):
    events = []
    list(od.Stepper(tiny, taps="model.layers.1", hooks=events.append, **F32).start(prompt).generate(steps))
    return [event for event in events if event.kind != "input"]


def assert_same_events(ours, theirs):
    ours = [event for event in ours if event.kind != "input"]
    assert [(e.step, e.name, e.positions, e.token_ids) for e in ours] == [
        (e.step, e.name, e.positions, e.token_ids) for e in theirs
    ]
    for a, b in zip(ours, theirs, strict=True):
        od.assert_close(a.array, b.array, rtol=0, atol=0.03)


@both_backends
def test_each_row_of_a_batch_is_traced_to_its_sequence(tiny, backend):
    events = []
    with open_llm(tiny, backend, taps="model.layers.1", hooks=events.append) as pipe:
        pipe.generate(PROMPTS, max_new_tokens=4)
    for sequence, prompt in enumerate(PROMPTS):
        assert_same_events([event for event in events if event.sequence == sequence], alone(tiny, prompt, 4))


def test_continuous_batching_follows_sequences_of_equal_length_when_one_ends(tiny):
    events, lengths = [], [2, 3, 5]
    with od.open_pipeline(
        genai.ContinuousBatchingPipeline, tiny, taps="model.layers.1", hooks=events.append, **F32
    ) as pipe:
        pipe.generate(PROMPTS, [genai.GenerationConfig(max_new_tokens=length) for length in lengths])
    assert any("max_num_batched_tokens" in note for note in pipe.notes)
    prompts = [sequence.prompt_ids for sequence in pipe.last_run.sequences]
    assert len(prompts[0]) == len(prompts[2])
    for sequence, (prompt, length) in enumerate(zip(PROMPTS, lengths, strict=True)):
        assert_same_events([event for event in events if event.sequence == sequence], alone(tiny, prompt, length))


@both_backends
def test_beams_are_traced_under_sdpa_and_declared_unknown_under_paged_attention(tiny, backend):
    events = []
    with open_llm(tiny, backend, hooks=events.append, verify=True) as pipe:
        pipe.generate(PROMPT, max_new_tokens=3, num_beams=2)
    later = [event for event in events if event.name == "logits" and event.step]
    assert pipe.tap_check
    assert [event.rows.beam for event in later] == [0, 1, 0, 1]
    assert {event.sequence for event in later} == ({None} if backend == "PA" else {0})
    assert any("which beam" in note for note in pipe.notes) == (backend == "PA")


@both_backends
@pytest.mark.parametrize("name", ["input_ids", "model.layers.0", "logits"])
def test_an_edit_changes_this_run_and_no_later_one(tiny, backend, name):
    editing = []

    def edit(event):
        if editing and event.name == name:
            event.assign(event.array[..., ::-1])

    listing = {path.name: (path.stat().st_size, path.stat().st_mtime_ns) for path in tiny.iterdir()}
    plain = genai.LLMPipeline(tiny, "CPU", ATTENTION_BACKEND=backend, **F32).generate(LONG[:200], max_new_tokens=5)
    with open_llm(tiny, backend, taps="model.layers.0", hooks=edit, verify=True) as pipe:
        editing.append(True)
        assert pipe.generate(LONG[:200], max_new_tokens=5) != plain
        editing.clear()
        assert pipe.generate(LONG[:200], max_new_tokens=5) == plain
    assert "edits" in str(pipe.tap_check)
    assert {path.name: (path.stat().st_size, path.stat().st_mtime_ns) for path in tiny.iterdir()} == listing


@pytest.fixture
def computed(monkeypatch):
    """How many tokens' logits each inference made."""
    counts, on_output = [], TappedModel._on_output

    def counting(model, index, array):
        counts.append(array.size // array.shape[-1])
        return on_output(model, index, array)

    monkeypatch.setattr(TappedModel, "_on_output", counting)
    return counts


@both_backends
@pytest.mark.parametrize("taps", [(), "model.norm"])
def test_only_the_last_tokens_logits_are_computed(tiny, backend, taps, computed):
    events = []
    with open_llm(tiny, backend, taps=taps, hooks=events.append) as pipe:
        pipe.generate(PROMPTS, max_new_tokens=2)
    assert computed == [len(PROMPTS)] * 2
    for event in events:
        if event.name == "model.norm":
            assert event.array.shape[1] == len(event.positions)


def test_an_echoed_prompt_keeps_the_logits_of_every_token(tiny, computed):
    events, ids = [], ov.Tensor(np.arange(5, 14)[None])
    plain = genai.LLMPipeline(tiny, "CPU", **F32).generate(ids, max_new_tokens=1, echo=True)
    with open_llm(tiny, "PA", hooks=events.append) as pipe:
        tapped = pipe.generate(ids, max_new_tokens=1, echo=True)
    [logits] = [event for event in events if event.name == "logits"]
    assert (computed, tapped.tokens, tapped.scores) == ([9], plain.tokens, pytest.approx(plain.scores))
    assert logits.array.argmax() == plain.tokens[0][-1]


def test_a_small_cache_that_takes_prompts_in_parts_can_be_tapped(tiny):
    scheduler, events = genai.SchedulerConfig(), []
    scheduler.num_kv_blocks = 8
    prompts = [LONG[:400], LONG[5:405]]
    plain = genai.LLMPipeline(tiny, "CPU", scheduler_config=scheduler, **F32).generate(prompts, max_new_tokens=2)
    with open_llm(tiny, "PA", hooks=events.append, scheduler_config=scheduler) as pipe:
        assert pipe.generate(prompts, max_new_tokens=2).texts == plain.texts
    assert len([event for event in events if event.name == "logits"]) > 2 * len(prompts)


def test_prefix_caching_can_stay_on_and_then_refuses_edits(tiny):
    events = []
    with open_llm(tiny, "PA", taps="model.norm", hooks=events.append, prefix_caching=True) as pipe:
        for _ in range(2):
            pipe.generate(LONG[:200], max_new_tokens=1)
    first, second = (event.positions for event in events if event.name == "model.norm")
    assert (first[0], first[-1]) == (0, second[-1])
    assert second[0] > 0
    edit = open_llm(tiny, "PA", hooks=lambda event: event.assign(event.array), prefix_caching=True)
    with pytest.raises(od.OvdebugError, match="prefix caching"), edit as pipe:
        pipe.generate(PROMPT, max_new_tokens=1)


def test_the_weights_are_not_copied_and_no_symlink_is_needed(tiny, monkeypatch, tmp_path):
    from ovdebug.runners.pipelines import shadow

    monkeypatch.delattr(os, "symlink")
    tiny = models.copy_of(tiny, tmp_path / "on the same drive")
    folder = shadow.shadow_of(tiny)
    assert (folder / "openvino_model.bin").samefile(tiny / "openvino_model.bin")
    assert not (folder / "openvino_model.xml").samefile(tiny / "openvino_model.xml")
    shadow.remove(folder)


def test_whisper_events_name_their_model_and_match_transformers():
    import torch
    from transformers import WhisperForConditionalGeneration

    events = []
    sound = (np.sin(np.arange(16000) * 0.2) * 0.3).tolist()
    taps = ["encoder_model/layers.3", "model.decoder.layers.0"]
    with od.open_pipeline(
        genai.WhisperPipeline, models.WHISPER, taps=taps, hooks=events.append, verify=True, **F32
    ) as pipe:
        pipe.generate(sound, max_new_tokens=3)
    found = {(event.key, event.step): event for event in events}
    features, ids = (
        torch.tensor(found[key, 0].array) for key in ("encoder_model/input_features", "decoder_model/input_ids")
    )
    with torch.no_grad():
        oracle = WhisperForConditionalGeneration.from_pretrained(models.WHISPER)(
            features, decoder_input_ids=ids, output_hidden_states=True
        )
    assert pipe.tap_check
    assert ids.shape[1] > 1
    od.assert_close(found["decoder_model/model.decoder.layers.0", 0].array, oracle.decoder_hidden_states[1], atol=0.02)
    assert found["decoder_model/logits", 1].positions == (ids.shape[1],)
    assert found["encoder_model/layers.3", 0].array.shape == (1, 1500, 384)


def test_text_embedding_rows_are_unpadded_and_match_transformers():
    import torch
    from transformers import AutoModel

    events = []
    export = hub.export(models.MINILM)
    with od.open_pipeline(
        genai.TextEmbeddingPipeline, export, taps="encoder.layer.2", hooks=events.append, verify=True, **F32
    ) as pipe:
        pipe.embed_documents(PROMPTS[:2])
    original, layers = AutoModel.from_pretrained(models.MINILM), [event for event in events if event.kind == "layer"]
    assert pipe.tap_check
    assert [event.sequence for event in layers] == [0, 1]
    for event in layers:
        oracle = original(torch.tensor([event.token_ids]), output_hidden_states=True).hidden_states[3]
        od.assert_close(event.array, oracle, atol=1e-3)


@both_backends
def test_a_vlm_is_tapped_in_each_of_its_models(backend):
    events, image = [], ov.Tensor(np.random.default_rng(0).integers(0, 255, (1, 28, 28, 3), np.uint8))
    options = {"taps": ["**.layers.0"], "hooks": events.append, "verify": True, "ATTENTION_BACKEND": backend} | F32
    with od.open_pipeline(genai.VLMPipeline, models.tiny("llava"), **options) as pipe:
        pipe.generate(PROMPT, images=[image], max_new_tokens=3, ignore_eos=True)
    assert pipe.tap_check
    assert {event.model for event in events if event.kind == "layer"} == {"language_model", "vision_embeddings_model"}
    assert any(event.key == "text_embeddings_model/input" for event in events)
    lengths = [event.array.shape[:2] for event in events if event.kind == "layer" and event.model == "language_model"]
    assert lengths[1:] == [(1, 1), (1, 1)]
    assert lengths[0][1] > 4


def script(tiny, backend, body):
    head = f"""
        import os, signal, time, openvino_genai as genai, ovdebug as od
        kept = []
        def opened(hook):
            options = dict(taps="model.layers.*", hooks=[kept.append, hook], ATTENTION_BACKEND={backend!r})
            return od.open_pipeline(genai.LLMPipeline, {str(tiny)!r}, **options)
    """
    return textwrap.dedent(head) + textwrap.dedent(body)


@both_backends
def test_errors_keep_their_type_kept_arrays_stay_valid_and_exit_is_clean(tiny, backend):
    body = """
        errors = [ZeroDivisionError(), KeyboardInterrupt(), SystemExit(3)]
        def fail(event):
            if event.step == 2 and event.kind == "layer" and errors:
                raise errors[0]
        with opened(fail) as pipe:
            while errors:
                try:
                    pipe.generate("Hi", max_new_tokens=5, streamer=lambda text: None)
                except BaseException as error:
                    assert error is errors.pop(0), error
            first = kept[2].array.copy()
            pipe.generate("A much longer prompt than before", max_new_tokens=5)
        del pipe
        assert (kept[2].array == first).all()
        unclosed = opened(lambda event: unclosed_pipe.get_generation_config())
        unclosed_pipe = unclosed.__enter__()
        unclosed_pipe.generate("Hi", max_new_tokens=2)
        print("done")
    """
    result = python("-c", script(tiny, backend, body), timeout=120)
    assert (result.returncode, result.stdout) == (0, "done\n"), result.stderr


@both_backends
def test_ctrl_c_stops_generate_at_once(tiny, backend):
    body = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def slowly(event):
            if event.name == "logits" and event.step >= 2:
                print("running", flush=True)
                time.sleep(0.05)
        with opened(slowly) as pipe:
            try:
                pipe.generate("Hi", max_new_tokens=400, ignore_eos=True)
            except KeyboardInterrupt:
                print("interrupted early" if kept[-1].step < 399 else "interrupted late")
    """
    with start("-c", script(tiny, backend, body)) as child:
        assert child.stdout.readline() == "running\n"
        press_ctrl_c(child)
        assert child.communicate(timeout=120)[0].endswith("interrupted early\n")
    if child.returncode and (sys.platform, backend) == ("win32", "PA"):
        pytest.xfail("under Wine, Python crashes as it exits and frees a paged pipeline that was interrupted")
    assert child.returncode == 0


def test_a_hook_that_calls_its_own_pipeline_is_refused_and_does_not_deadlock(tiny):
    with (
        open_llm(tiny, "PA", hooks=lambda _: pipe.generate("Hi")) as pipe,
        pytest.raises(od.OvdebugError, match="running"),
    ):
        pipe.generate("Hi", max_new_tokens=1)
    with pytest.raises(od.OvdebugError, match="closed"):
        pipe.generate("Hi")
