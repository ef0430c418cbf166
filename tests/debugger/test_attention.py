"""Attention weights. The oracle is transformers' eager attention."""

import re
from functools import cache

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ovdebug as od
from ovdebug.debugger import timeline
from ovdebug.debugger.attention import attention_of, attention_text
from ovdebug.graph.attention import AttentionOp
from ovdebug.models.exports import find_export
from ovdebug.runners.attention import weights_by_head
from ovdebug.runners.devices import FULL_PRECISION
from tests import architectures, staged_models
from tests.debugger.oracle import PROMPT
from tests.models import F32, tiny


@cache
def eager_model(original):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(original, attn_implementation="eager").eval()


def eager(original, ids):
    """Return [heads, queries, tokens] for each block that has attention."""
    import torch

    with torch.no_grad():
        result = eager_model(original)(torch.tensor([ids]), output_attentions=True, use_cache=False)
    return [one[0].numpy() for one in result.attentions if one is not None]


def start(export, prompt=architectures.PROMPT, settings=FULL_PRECISION, **opening):
    return timeline.Timeline(find_export(export), "CPU", settings, {"prompt": prompt, "chat_template": False} | opening)


def fed(line):
    return [token for ids in line.fed for token in ids]


@pytest.mark.parametrize(
    ("find", "name", "blocks"),
    [
        pytest.param(tiny, "llama", range(4), id="grouped heads"),
        pytest.param(tiny, "gemma3_text", range(4), id="a sliding window in every other block"),
        pytest.param(architectures.model, "gpt_neox", range(4), id="one projection, and partly rotary"),
        pytest.param(architectures.model, "granitemoehybrid", [2], id="a scale of its own, in a hybrid"),
        pytest.param(architectures.model, "qwen3_5_text", [3], id="normed and gated"),
        pytest.param(architectures.model, "gpt_oss", range(4), id="written out, with sinks", marks=pytest.mark.slow),
        pytest.param(architectures.model, "bloom", range(4), id="ALiBi", marks=pytest.mark.slow),
    ],
)
def test_the_weights_are_those_of_transformers(find, name, blocks):
    line = start(find(name, "fp32"))
    for _ in range(2):
        line.advance()
        for block, expected in zip(blocks, eager(find(name, "original"), fed(line)), strict=True):
            weights, expected = attention_of(line, block).weights, expected[:, line.positions.start :]
            np.testing.assert_allclose(weights, expected, atol=1e-4)
            np.testing.assert_array_equal(weights == 0, expected == 0)


@pytest.mark.parametrize("form", ["plain", "causal", "boolean mask", "mask and scale", "sink"])
def test_each_form_of_the_fused_op_is_read_as_openvino_reads_it(form):
    """With the identity as its values, the op puts out its weights."""
    from openvino.utils.node_factory import NodeFactory

    random = np.random.default_rng(0)
    inputs = {name: random.normal(size=(1, 3, 5, 5)).astype(np.float32) for name in ("query", "key")}
    inputs["value"] = np.tile(np.eye(5, dtype=np.float32), (1, 3, 1, 1))
    if form == "boolean mask":
        inputs["mask"] = (random.random((1, 1, 5, 5)) < 0.5) | np.eye(5, dtype=bool)
    if form in ("mask and scale", "sink"):
        inputs |= {"mask": random.normal(size=(1, 3, 5, 5)).astype(np.float32), "scale": np.array(0.7, np.float32)}
    if form == "sink":
        inputs["sink"] = random.normal(size=(1, 3, 1, 1)).astype(np.float32)
    parameters = [ops.parameter(values.shape, values.dtype) for values in inputs.values()]
    outputs = [one.output(0) for one in parameters]
    node = NodeFactory("opset13").create("ScaledDotProductAttention", outputs, {"causal": form == "causal"})
    expected = ov.compile_model(ov.Model([node], parameters), "CPU", F32)(list(inputs.values()))[0][0]

    weights = [*weights_by_head(AttentionOp({}, None, "fused", form == "causal"), inputs)]

    np.testing.assert_allclose(weights, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "gap"),
    [({"portable": True, **FULL_PRECISION}, 1e-4), ({"KV_CACHE_PRECISION": "u8", **F32}, 0.03), ({}, 0.1)],
    ids=["cuts", "u8 cache", "the default precision"],
)
def test_the_weights_are_known_in_other_builds_and_when_no_layer_is_kept(monkeypatch, settings, gap):
    monkeypatch.setattr(timeline, "KEPT_BYTES", 0)
    line = start(tiny(), settings=settings)
    line.advance()
    line.advance()

    expected = eager(tiny(variant="original"), fed(line))[2][:, -1:]
    np.testing.assert_allclose(attention_of(line, 2).weights, expected, atol=gap)


def test_the_command_shows_each_weight_against_its_token(debugger):
    run, stepper = debugger()
    run("step")
    ids = stepper.prompt_ids
    expected = eager(tiny(variant="original"), ids)[1]

    def listed(line):
        rows = re.findall(r"(?m)^ *(\d+) +(\d+)\[.*\] +([\d.]+)%", run(line))
        return [(int(at), int(token), pytest.approx(float(percent) / 100, abs=6e-4)) for at, token, percent in rows]

    assert listed("attention 1 3") == [(at, ids[at], weight) for at, weight in enumerate(expected[3, -1])]
    assert listed("attention 1 2 1") == [(at, ids[at], expected[2, 1, at]) for at in range(2)]
    assert f"{len(ids) - 2} tokens with no weight" in run("attention 1 2 1")
    heaviest = re.findall(r"(?m)^ +\d +[\d.]+% +(\d+) ", run("attention 1"))
    assert [*map(int, heaviest)] == expected[:, -1].argmax(axis=-1).tolist()
    assert float(run("p attention(1)[2, 1, 0]")) == pytest.approx(expected[2, 1, 0], abs=1e-5)
    for line, message in {
        "attention": "Usage",
        "attention 1 2 3 4": "Usage",
        "attention 4": "These have: 0 to 3",
        "attention 1 4": "no head 4",
        "attention 1 0 99": "not 99",
    }.items():
        with pytest.raises(od.OvdebugError, match=message):
            run(line)


def test_the_weights_follow_what_was_assigned_before_them_and_not_after(debugger):
    run, stepper = debugger()
    run("step 2", "own = attention(1)", "assign kv.1.key = 0", "assign layers.1.self_attn.o_proj:input = 1")
    assert float(run("p abs(attention(1) - own).max()")) == 0

    run("assign layers.1.self_attn.q_proj = 0")
    assert float(run(f"p abs(attention(1) - 1 / {len(stepper.prompt_ids) + 1}).max()")) < 1e-6


@pytest.mark.parametrize(("factor", "message"), [(1.05, r"4\.8% off the device's"), (np.nan, "has NaN")])
def test_weights_that_do_not_explain_the_output_are_refused(factor, message):
    def faulty_kernel(event):
        if event.name == "model.layers.1.self_attn.o_proj:input":
            event.assign(event.array * factor)

    line = start(tiny(), PROMPT)
    line.stepper.hooks.insert(0, faulty_kernel)
    line.advance()

    assert attention_of(line, 0).error < 1e-5
    with pytest.raises(od.OvdebugError, match=message):
        attention_of(line, 1)


def test_a_block_without_attention_and_a_paged_cache_are_refused():
    hybrid, paged = (
        start(architectures.model("qwen3_5_text")),
        start(tiny(), settings={"ATTENTION_BACKEND": "PA", **F32}),
    )
    for line in (hybrid, paged, paged):
        line.advance()

    with pytest.raises(od.OvdebugError, match=r"Block 0 has no attention.*These have: 3"):
        attention_of(hybrid, 0)
    with pytest.raises(od.OvdebugError, match="paged cache"):
        attention_of(paged, 0)


def test_a_pictures_positions_are_not_given_the_prompts_tokens():
    picture = np.random.default_rng(0).integers(0, 255, (56, 56, 3), dtype=np.uint8)
    line = start(staged_models.tiny("qwen2_vl"), PROMPT, images=[picture], chat_template=True)
    first = line.advance()
    line.advance()

    shown = attention_text(line, 0, 0, None)

    assert f"what {first.label} at position {line.stepper.kv(0).key.shape[2] - 1} attends" in shown
    assert ("(prompt)" in shown) == (len(line.stepper.prompt_ids) != line.positions.start)
