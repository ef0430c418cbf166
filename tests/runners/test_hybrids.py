"""States that are no KV cache, and routers, in the stepper, the pipeline and transformers."""

import numpy as np
import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.runners.pytorch import stepper as original_stepper
from tests.architectures import PROMPT, model
from tests.models import F32

EXACT = F32 | {"KV_CACHE_PRECISION": "f32"}
GRANITE_STATES = {f"kv.{block}.{part}" for block in (0, 1, 3) for part in ("conv", "recurrent")}


def stepped(folder, steps, **options):
    with od.Stepper(folder, **EXACT, **options) as stepper:
        return [step.logits for step in stepper.start(PROMPT).generate(steps)]


@pytest.fixture(scope="module")
def granite():
    return model("granitemoehybrid")


@pytest.fixture(scope="module")
def granite_trace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite") / "trace"
    with od.record(folder) as hook:
        od.run_transformers(model("granitemoehybrid", "original"), PROMPT, 3, taps=["kv.**", "**.routing"], hooks=hook)
    return od.Trace(folder)


@pytest.mark.parametrize("producer", ["stepper", "pipeline"])
def test_states_and_routing_are_those_of_transformers(producer, granite, granite_trace, tmp_path):
    with od.record(tmp_path / "trace") as hook:
        options = {"taps": ["kv.**", "**.routing"], "hooks": hook}
        if producer == "stepper":
            stepped(granite, 3, **options)
        else:
            with od.open_pipeline(genai.LLMPipeline, granite, ATTENTION_BACKEND="SDPA", **EXACT, **options) as pipe:
                pipe.generate(PROMPT, max_new_tokens=3)
    ours = od.Trace(tmp_path / "trace")
    states = {name for name, entry in ours.entries(2).items() if entry.kind == "state"}
    assert states == GRANITE_STATES | {"kv.2.key", "kv.2.value"}
    for name in (*states, "model.layers.3.routing"):
        expected = granite_trace[2, name]
        np.testing.assert_allclose(ours[2, name].reshape(expected.shape), expected, atol=1e-4)
    assert not [
        pair.name for pair in od.diff(ours, granite_trace).pairs if pair.kind == "state" and not pair.comparison
    ]


@pytest.mark.parametrize("portable", [False, True])
def test_going_back_keeps_what_was_assigned_to_a_state_and_to_a_layer(portable, granite):
    def edit(event):
        if (event.step, event.name) in ((0, "kv.1.recurrent"), (1, "model.layers.0.mamba")):
            event.assign(event.array * 3)

    taps = ["kv.1.recurrent", "model.layers.0.mamba"]
    stepper = od.Stepper(granite, taps=taps, hooks=edit, portable=portable, **EXACT).start(PROMPT)
    first = [stepper.step(5).logits for _ in range(4)]
    stepper.rewind(2)
    np.testing.assert_allclose([stepper.step(5).logits for _ in range(2)], first[2:], atol=1e-5)
    stepper.hooks.clear()
    stepper.start(PROMPT)
    plain = [stepper.step(5).logits for _ in range(4)]
    assert np.abs(plain[3] - first[3]).max() > 1e-2
    with pytest.raises(od.OvdebugError, match=r"Block 1 has no KV cache. These have: 2\."):
        stepper.kv(1)


def test_taps_leave_a_hybrids_reply_as_it_is(granite):
    seen = []
    with od.open_pipeline(
        genai.LLMPipeline, granite, taps=["model.layers.*", "kv.**"], hooks=seen.append, **EXACT
    ) as p:
        replies = [p.generate(PROMPT, max_new_tokens=32, ignore_eos=True) for _ in range(2)]
    assert (
        replies == [genai.LLMPipeline(granite, "CPU", **EXACT).generate(PROMPT, max_new_tokens=32, ignore_eos=True)] * 2
    )
    assert len({event.array.shape for event in seen if (event.step, event.name) == (0, "model.layers.0")}) == 1
    assert {event.name for event in seen if event.kind == "state"} == {"kv.2.key", "kv.2.value"}
    assert any("keeps conv and recurrent states to itself" in note for note in p.notes)


def test_a_wrapped_model_has_its_originals_names_and_answers_to_the_irs_too():
    names = []
    for pattern in ("model.layers.1", "model.model.layers.1"):
        stepped(model("qwen3_5_text"), 1, taps=pattern, hooks=lambda e: e.kind == "layer" and names.append(e.name))
    assert names == ["model.layers.1", "model.model.layers.1"]


def test_where_transformers_cache_fails_each_step_reads_all_tokens_again(granite_trace, monkeypatch, tmp_path):
    from transformers.models.granitemoehybrid.modeling_granitemoehybrid import GraniteMoeHybridMambaLayer as Layer

    whole = Layer.forward
    monkeypatch.setattr(Layer, "forward", lambda self, **k: whole(self, **k) * (k["hidden_states"].shape[1] > 1))
    with od.record(tmp_path / "trace") as hook, pytest.warns(od.OvdebugWarning, match="own cache changes the logits"):
        od.run_transformers(model("granitemoehybrid", "original"), PROMPT, 3, taps="**.routing", hooks=hook)
    for name in ("logits", "model.layers.3.routing"):
        np.testing.assert_allclose(od.Trace(tmp_path / "trace")[2, name], granite_trace[2, name], atol=1e-4)


def test_an_error_of_transformers_is_ours_and_a_hooks_stays_its_own(monkeypatch):
    def refuse(event):
        if event.kind == "layer":
            raise KeyError("mine")

    original = original_stepper.Transformers(model("gpt_neox", "original"))
    assert original.model.config._attn_implementation == "eager"
    with pytest.raises(KeyError, match="mine"):
        original_stepper.OriginalStepper(original, "**", refuse).start("Hi").step()
    monkeypatch.setattr(original.model.gpt_neox.layers[1], "forward", lambda *_, **__: 1 / 0)
    with pytest.raises(od.OvdebugError, match=r"transformers fails to run .*ZeroDivisionError"):
        original_stepper.OriginalStepper(original).start("Hi").step()
