"""What closed pipelines and steppers leave behind."""

import gc
import os
import tempfile
import textwrap
import time

import numpy as np
import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.graph.ir import Graph
from ovdebug.graph.language import language_inputs
from ovdebug.graph.layers import choose, find_layers, group
from ovdebug.runners.request import TappedRequest
from tests import staged_models
from tests.commands import python
from tests.models import F32, PROMPT
from tests.resources import held_around, linux_only, mapped_files, removals

pytestmark = linux_only
# OpenVINO itself never frees this cache of a model with SDPA.
NO_KERNEL_CACHE = {"CPU_RUNTIME_CACHE_CAPACITY": 0}


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def open_tapped(model, **options):
    return od.open_pipeline(genai.LLMPipeline, model, taps="model.layers.*", **options)


def use_pipeline(model):
    events = []
    with open_tapped(model, hooks=events.append) as pipe:
        pipe.generate(PROMPT, max_new_tokens=2)
    assert any(event.kind == "layer" for event in events)


def use_stepper(model):
    events = []
    with od.Stepper(model, taps="**", hooks=events.append, **NO_KERNEL_CACHE) as stepper:
        list(stepper.start(PROMPT).generate(2))
    assert any(event.kind == "layer" for event in events)


@pytest.mark.parametrize("use", [use_pipeline, use_stepper])
def test_opening_and_closing_leaves_descriptors_mappings_and_memory_flat(use, tiny):
    before, after = held_around(lambda: use(tiny), 4)
    assert after.descriptors <= before.descriptors
    assert after.weight_mappings <= before.weight_mappings
    assert after.heap_mib < before.heap_mib + 2


def test_a_closed_stepper_starts_again_with_its_taps(tiny, tiny_reference):
    events = []
    with od.Stepper(tiny, taps="model.norm", hooks=events.append, **F32) as stepper:
        stepper.start("Hi").step()
    gc.collect()
    stepper.start(PROMPT).step()
    od.assert_close(events[-2].array, tiny_reference[0, "model.norm"], atol=0.02)


def test_a_model_that_outlives_its_taps_fails_and_does_not_crash(tiny):
    graph = Graph.read(tiny / "openvino_model.xml")
    request = TappedRequest(graph, group(choose(find_layers(graph), "model.norm")), "CPU")
    request.compile({})
    given = language_inputs([1, 2], 0) | {"beam_idx": np.zeros(1, np.int32)}
    native, feed = request.native, {name: given[name] for name in graph.inputs}
    native.infer(feed)
    native.reset_state()
    del request, graph
    gc.collect()
    with pytest.raises(RuntimeError):
        native.infer(feed)


def test_a_closed_pipeline_still_runs_what_needs_no_hooks():
    latent = od.to_tensor(np.random.default_rng(0).normal(size=(1, 4, 8, 8)), "f32")
    with od.open_pipeline(genai.Text2ImagePipeline, staged_models.tiny("diffusion")) as pipe:
        expected = od.to_numpy(pipe.decode(latent)).copy()
    gc.collect()
    od.assert_close(pipe.decode(latent), expected)


@pytest.mark.parametrize("backend", ["PA", "SDPA"])
def test_a_pipelines_scratch_folder_goes_with_it_and_not_while_mapped(tiny, temporary, backend):
    with removals() as removed:
        with open_tapped(tiny, ATTENTION_BACKEND=backend) as pipe:
            pipe.generate(PROMPT, max_new_tokens=2)
        assert any(path.startswith(str(temporary)) for path in mapped_files())
        del pipe
        assert not any(temporary.iterdir())
    assert "openvino_model.bin" in {path.name for path in removed}
    assert not any(removed.values())


def test_a_scratch_folder_waits_for_a_pipeline_in_a_cycle_and_for_its_tokenizer(tiny, temporary):
    with removals() as removed:
        with open_tapped(tiny) as pipe:
            pipe.itself, tokenizer = pipe, pipe.get_tokenizer()
        del pipe
        gc.collect()
        assert tokenizer.decode(tokenizer.encode("sky").input_ids.data[0].tolist()).endswith("sky")
        del tokenizer
        gc.collect()
    assert not any(temporary.iterdir())
    assert not any(removed.values())


def test_the_scratch_folders_of_a_replay_and_of_a_failed_build_go_too(tiny, temporary):
    with removals() as removed:
        with od.open_pipeline(genai.VLMPipeline, staged_models.tiny("llava"), portable=True) as pipe:
            pipe.generate(PROMPT, max_new_tokens=1)
        del pipe
        with pytest.raises(od.OvdebugError, match="cannot build"), open_tapped(tiny, NO_SUCH_PROPERTY=1):
            pass
        gc.collect()
    assert not any(temporary.iterdir())
    assert removed
    assert not any(removed.values())


@pytest.mark.parametrize(("ending", "is_left"), [("", False), ("os._exit(0)", True)], ids=["exit", "killed"])
def test_a_process_that_ends_with_a_pipeline_leaves_nothing_for_long(tiny, temporary, ending, is_left):
    script = f"""
        import os, openvino_genai, ovdebug as od
        with od.open_pipeline(openvino_genai.LLMPipeline, {str(tiny)!r}, taps="model.norm") as pipe:
            pipe.generate({PROMPT!r}, max_new_tokens=2)
        {ending}
    """
    result = python("-c", textwrap.dedent(script), env=os.environ | {"TMPDIR": str(temporary)})
    assert result.returncode == 0, result.stderr
    assert any(temporary.iterdir()) == is_left
    for path in temporary.glob("*/*"):
        if path.stat().st_nlink == 1:  # The others are the model's own files.
            os.utime(path, (0, time.time() - 2 * 3600))
    use_pipeline(tiny)
    assert not any(temporary.iterdir())
