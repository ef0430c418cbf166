import gc
import re

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ovdebug as od
from ovdebug.models import hub
from ovdebug.traces.patterns import EVERY_LAYER, matches
from tests import models, plants
from tests.models import F32, PROMPT

both_paths = pytest.mark.parametrize("portable", [False, True], ids=["inline", "portable"])


@pytest.mark.parametrize(
    ("pattern", "chosen"),
    [
        ("model.layers.*", ["model.layers.3"]),
        ("**.mlp", ["model.layers.3.mlp"]),
        ("model.**", ["model.layers.3", "model.layers.3.mlp", "model.layers.3.mlp.up[0]"]),
        ("**.up[0]", ["model.layers.3.mlp.up[0]"]),
        ("**:input", ["model.norm:input"]),
        ("kv.*.key", ["kv.3.key"]),
    ],
)
def test_patterns(pattern, chosen):
    names = ["model.layers.3", "model.layers.3.mlp", "model.layers.3.mlp.up[0]", "model.norm:input", "kv.3.key"]
    assert [name for name in names if matches(name, [pattern])] == chosen


def test_a_pattern_that_matches_nothing_names_the_nearest(tiny):
    with pytest.raises(od.OvdebugError, match=r"Closest: model\.layers\.1\.mlp\.down_proj"):
        od.Stepper(tiny, taps=["model.layers.*", "model.layers.1.mlp.downproj"])


def record_stepper(export, folder, reference, device="CPU", taps=EVERY_LAYER, **options):
    with od.record(folder) as hook, od.Stepper(export, device, taps=taps, hooks=hook, **F32, **options) as stepper:
        stepper.start(reference.prompt_ids)
        for token in reference.tokens:
            stepper.step(force=token)
    return folder


@both_paths
@pytest.mark.parametrize("family", models.FAMILIES)
def test_every_layer_and_the_cache_match_transformers(family, portable, record_original, tmp_path, device):
    reference = record_original(models.tiny(family, "original"))
    taps = [*EVERY_LAYER, "kv.**"]
    result = od.diff(
        record_stepper(models.tiny(family), tmp_path, reference, device, taps, portable=portable), reference
    )
    assert result, str(result)
    assert {"model.rotary_emb:1", "model.layers.3.self_attn.o_proj:input", "kv.1.value", "lm_head"} <= {*result.names}
    assert [name for name in result.only_expected if not name.endswith(":input")] == []


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["fp32", "int8", "int4"])
def test_all_of_smollm2s_modules_pair_with_transformers(weights, record_original, tmp_path):
    reference = record_original(models.SMOLLM, steps=2)
    result = od.diff(record_stepper(hub.export(models.SMOLLM, weights), tmp_path, reference), reference)
    wanted = [name for name in reference.names() if re.search(r"(_proj|norm|act_fn|layers\.\d+)$", name)]
    assert len(wanted) == 30 * 11 + 1
    # A wrong pairing would give unrelated values, whose cosine is near 0.
    cosines = {pair.name: pair.comparison.cosine for pair in result.pairs if pair.step == 0}
    assert min(cosines[name] for name in wanted) > (0.5 if weights == "int4" else 0.99)
    assert bool(result) == (weights == "fp32")


@both_paths
def test_a_broken_layer_is_fixed_by_assigning_it_from_a_trace(tiny, tiny_reference, tmp_path, portable):
    name = "model.layers.1.mlp.up_proj"
    broken = plants.scaled(tiny, tmp_path / "broken", name, -3)

    def tokens(assign):
        check = od.CheckHook(tiny_reference, assign=assign, report=None)
        stepper = od.Stepper(broken, taps="**", hooks=check, portable=portable, **F32).start(PROMPT)
        return [step.token_id for step in stepper.generate(6)], check

    assert tokens(False)[0] != tiny_reference.tokens
    assert tokens("model.layers.1.mlp.gate_proj")[0] != tiny_reference.tokens
    fixed, check = tokens(name)
    assert fixed == tiny_reference.tokens
    assert {result.name for result in check.mismatches} == {name}


def test_assigning_the_cache_changes_the_next_step(tiny):
    def logits(hook):
        stepper = od.Stepper(tiny, taps="kv.0.value", hooks=hook).start(PROMPT)
        return [stepper.step(force=5).logits for _ in range(2)]

    plain, edited = logits(lambda _: None), logits(lambda e: e.kind == "state" and e.assign(e.array * 0))
    assert [bool(od.compare(a, b)) for a, b in zip(plain, edited, strict=True)] == [True, False]


@pytest.fixture
def plain_ir(tmp_path):
    x = ops.parameter([-1], ov.Type.f32, name="x")
    positive = ops.relu(x, name="a/b:c")
    positive.output(0).set_names({"positive"})
    nothing = ops.slice(positive, [0], [0], [1], name="nothing")
    total = ops.concat([ops.negative(positive, name="negated"), nothing], 0, name="joined")
    total.output(0).set_names({"y"})
    ov.save_model(ov.Model([total], [x]), tmp_path / "plain.xml")
    return tmp_path / "plain.xml"


@both_paths
@pytest.mark.parametrize("name", ["a/b:c", "positive"])
def test_a_plain_ir_is_tapped_by_node_or_tensor_name(plain_ir, portable, name, device):
    seen = {}

    def hook(event):
        seen[event.name] = event.array.tolist()
        if event.name == name:
            event.assign([5, 6])

    outputs = od.infer(
        plain_ir, {"x": [-1, 2]}, device, taps=[name, "negated", "joined"], hooks=hook, portable=portable
    )
    assert seen == {"x": [-1, 2], name: [0, 2], "negated": [-5, -6], "joined": [-5, -6], "y": [-5, -6]}
    np.testing.assert_array_equal(outputs["y"], [-5, -6])


@both_paths
def test_a_tap_that_shows_nothing_is_reported(plain_ir, portable):
    with pytest.warns(od.OvdebugWarning, match="(empty tensors|never fired).*nothing"):
        od.infer(plain_ir, {"x": [1]}, taps="nothing", hooks=print, portable=portable)


def test_any_torch_module_is_recorded_and_assigned(tmp_path):
    import torch

    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU())
    x = torch.ones(1, 2)
    with od.record(tmp_path) as hook, od.watch_module(module, hook):
        results = [module(x), module(-x)]
    trace = od.Trace(tmp_path)
    assert trace.steps == [0, 1]
    od.assert_close(trace[1, "0"], module[0](-x))
    od.assert_close(trace[0, "output0"], results[0])
    with od.watch_module(module, lambda event: event.name == "0" and event.assign([[-1, 2, 3]])):
        assert module(x).tolist() == [[0, 2, 3]]
    assert torch.equal(module(x), results[0])


def test_transformers_follows_forced_tokens(tiny):
    events = []
    run = od.run_transformers(models.tiny(variant="original"), [5, 6], force=[7, 8], taps=(), hooks=events.append)
    stepper = od.Stepper(tiny, **F32).start([5, 6, 7])
    assert run.sequences[0].tokens == [7, 8]
    od.assert_close(events[-1].array[0, 0], stepper.step().logits, atol=1e-4)


def test_stepping_leaves_no_tap_objects_behind(tiny):
    def taps():
        gc.collect()
        return sum(type(thing).__name__ == "OvdebugTap" for thing in gc.get_objects())

    stepper = od.Stepper(tiny, taps="**").start(PROMPT)
    stepper.step()
    before = taps()
    list(stepper.generate(5))
    assert taps() == before > 0
