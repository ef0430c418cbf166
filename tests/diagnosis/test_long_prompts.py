"""A long prompt is recorded in outline, but for its two ends and for the blocks where something is off."""

import re

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.graph.ir import Graph
from ovdebug.kinds.text import needs
from tests import architectures, models, plants
from tests.commands import python
from tests.models import F32

LONG = " ".join(models.CORPUS * 3)
MLP, KEYS = "model.layers.1.mlp", "model.layers.2.self_attn.k_proj"


@pytest.fixture(autouse=True)
def no_trace_is_small(monkeypatch):
    monkeypatch.setattr(needs, "SMALL_TRACE", 0)


def diagnose(export, reference=None, **options):
    """An fp32 export is a quicker reference than its original. Only a thorough diagnosis keeps to the whole prompt."""
    result = od.diagnose(export, LONG, reference or models.tiny(), max_new_tokens=4, thorough=True, **F32 | options)
    assert len(result.actual.prompt_ids) > needs.MIDDLE_PIECE + needs.FIRST + needs.LAST
    return result


def said(result):
    return [(one.cause, one.layer, one.confirmed) for one in result.findings if one.cause != "near-tie"]


def by_position(model, first, last, factor):
    positions = ops.unsqueeze(model.input("position_ids"), np.int64(-1))
    chosen = ops.logical_and(ops.greater(positions, np.int64(first - 1)), ops.less(positions, np.int64(last + 1)))
    return ops.select(chosen, np.float32(factor), np.float32(1))


def at_positions(first, last, factor):
    """Add an op to the MLP that scales its activations for the tokens at these positions."""

    def edit(model):
        factors = by_position(model, first, last, factor)
        plants.behind_output(f"{MLP}.act_fn", lambda output: ops.multiply(output, factors))(model)

    return edit


def inside(module, first, last, factor):
    """The same for any module's output, with an op that belongs to the module."""

    def edit(model):
        factors, name = by_position(model, first, last, factor), f"__module.{module}/aten::mul/Multiply_9"
        plants.behind_output(module, lambda output: ops.multiply(output, factors, name=name))(model)

    return edit


def in_long_passes(most=needs.MIDDLE_PIECE, long=1.2, short=1):
    """Add an op to the MLP that scales its activations by whether a pass has over `most` tokens."""

    def build(output):
        rows = ops.reduce_prod(ops.gather(ops.shape_of(output), np.int64([0, 1]), np.int64(0)), np.int64(0))
        factor = ops.select(ops.greater(rows, np.int64(most)), np.float32(long), np.float32(short))
        return ops.multiply(output, factor)

    return plants.behind_output(f"{MLP}.act_fn", build)


def test_a_healthy_model_passes_and_is_told_what_was_compared_in_outline():
    result = diagnose(models.tiny(), models.tiny(variant="original"))
    last = len(result.actual.prompt_ids) - needs.LAST - 1
    assert (result.healthy, said(result), result.paired) == (True, [], 1)
    assert any(f"tokens {needs.FIRST} to {last}" in line and "whole blocks" in line for line in result.unchecked)


@pytest.mark.slow
def test_rounded_weights_are_confirmed_as_the_cause():
    assert said(diagnose(models.tiny(variant="int4"))) == [("weight-compression", None, True)]


@pytest.mark.parametrize(
    ("weights", "first", "last", "factor"),
    [("fp32", 40, 90, 1.05), ("int8", 40, 90, 1.5), ("int8", 16, 202, -5), ("int8", 100, 100, 30), ("int4", 0, 0, 3)],
    ids=["small", "some tokens", "all of the middle", "one token", "the first token"],
)
@pytest.mark.slow
def test_a_fault_that_spares_the_last_tokens_is_named(weights, first, last, factor, tmp_path):
    broken = plants.edit_graph(models.tiny(variant=weights), tmp_path / "m", at_positions(first, last, factor))
    assert said(diagnose(broken))[0] == ("layer", MLP, True)


@pytest.mark.parametrize(
    ("family", "weights", "reference", "module", "first", "last", "factor"),
    [
        ("llama", "int4", "fp32", f"{MLP}.down_proj", 100, 103, 0.5),
        ("llama", "int4", "fp32", KEYS, 100, 100, 0.99),
        ("llama", "int4", "fp32", "model.layers.3.self_attn.o_proj", 150, 999, 1.01),
        ("llama", "int8", "fp32", "model.norm", 100, 100, 1.01),
        ("gemma3_text", "int8", "original", "model.layers.0.post_feedforward_layernorm", 100, 100, 1.01),
    ],
    ids=["four tokens", "one token", "up to the end", "the last norm", "a norm that adds one"],
)
@pytest.mark.slow
def test_rounding_does_not_hide_a_fault_in_the_middle(
    family, weights, reference, module, first, last, factor, tmp_path
):
    broken = plants.edit_graph(models.tiny(family, weights), tmp_path / "m", inside(module, first, last, factor))
    assert [one[:2] for one in said(diagnose(broken, models.tiny(family, reference)))] == [("layer", module)]


@pytest.mark.slow
def test_a_module_s_rounding_does_not_confirm_a_fault_that_is_smaller(tmp_path):
    broken = plants.edit_graph(models.tiny(variant="int4"), tmp_path / "m", inside(KEYS, 100, 103, 0.95))
    result = diagnose(broken)
    assert said(result) == [("layer", KEYS, False)]
    assert "is still off by 0.05 (relative L2), first at position 100" in str(result)


@pytest.mark.parametrize(("norm", "factor"), [("model.layers.0.input_layernorm", 1.001), ("model.norm", 2)])
def test_f16_constants_neither_excuse_a_fault_nor_get_attention_blamed(norm, factor, tmp_path):
    half = plants.linked_copy(models.tiny(), tmp_path / "f16", models.tiny() / "openvino_model.bin")
    ov.save_model(ov.Core().read_model(models.tiny() / "openvino_model.xml"), half / "openvino_model.xml")
    broken = plants.edit_graph(half, tmp_path / "m", inside(norm, 100, 100, factor))
    assert [one[:2] for one in said(diagnose(broken))] == [("layer", norm)]


@pytest.mark.slow
def test_the_scales_of_awq_hide_no_fault_in_the_middle_and_get_no_blame(tmp_path):
    import nncf

    rows = np.random.default_rng(0).integers(4, 300, (8, 1, 24))
    fixed = {"attention_mask": np.ones((1, 24), int), "position_ids": np.arange(24)[None], "beam_idx": np.int32([0])}
    data = nncf.Dataset([{"input_ids": ids} | fixed for ids in rows])
    options = {"mode": nncf.CompressWeightsMode.INT4_ASYM, "group_size": 32, "awq": True, "dataset": data}
    models.compress(models.tiny(), tmp_path / "awq", **options)
    broken = plants.edit_graph(tmp_path / "awq", tmp_path / "m", inside(f"{MLP}.up_proj", 100, 100, 0.95))
    assert [one[:2] for one in said(diagnose(broken))] == [("layer", f"{MLP}.up_proj")]


@pytest.mark.parametrize(("weights", "backend"), [("fp32", "PA"), ("int8", "SDPA")])
def test_a_fault_that_needs_more_rows_than_a_piece_has_is_blamed_on_nobody_else(weights, backend, tmp_path):
    broken = plants.edit_graph(models.tiny(variant=weights), tmp_path / "m", in_long_passes())
    result = diagnose(broken, ATTENTION_BACKEND=backend)
    assert (said(result), result.findings[0].origin) == ([("unknown", None, False)], "export")
    assert "at once" in result.findings[0].summary


def test_the_prefix_cache_is_not_blamed_for_making_a_pass_shorter(tmp_path, monkeypatch):
    monkeypatch.setattr(needs, "SMALL_TRACE", 1e12)
    result = diagnose(plants.edit_graph(models.tiny(), tmp_path / "m", in_long_passes()))
    assert said(result) == [("layer", f"{MLP}.act_fn", True)]
    assert any("the fault above may explain" in line for line in result.unchecked)


@pytest.mark.parametrize(
    ("fault", "piece", "steps"), [((32, 1, 1.5), 21, 4), ((30, 1.5, 1), 999, 1)], ids=["in pieces", "one step"]
)
def test_the_prefix_cache_is_not_blamed_where_no_step_is_right(fault, piece, steps, tmp_path, monkeypatch):
    monkeypatch.setattr(needs.Needs, "piece", piece)
    broken = plants.edit_graph(models.tiny(), tmp_path / "m", in_long_passes(*fault))
    result = od.diagnose(broken, architectures.PROMPT, models.tiny(), max_new_tokens=steps, **F32)
    assert said(result) == [("layer", f"{MLP}.act_fn", True)]
    assert any("the fault above may explain" in line for line in result.unchecked)


@pytest.mark.slow
def test_a_fault_of_some_positions_does_not_hide_broken_beams(tmp_path):
    def edit(model):
        plants.beams_keep_their_own_cache(model)
        at_positions(2, 5, 1.3)(model)

    broken = plants.edit_graph(models.tiny(), tmp_path / "m", edit)
    with od.capture(tmp_path / "case"):
        pipe = genai.LLMPipeline(str(broken), "CPU", ATTENTION_BACKEND="SDPA", **F32)
        pipe.generate(models.PROMPT, max_new_tokens=12, num_beams=4)
    assert {*said(od.diagnose(tmp_path / "case", reference=models.tiny()))} == {
        ("pipeline", None, True),
        ("layer", MLP, True),
    }


def test_a_fault_that_only_the_pieces_bring_out_is_said_to_come_with_them(tmp_path):
    def edit(model):
        positions = model.input("position_ids")
        first, last = (reduce(positions, [0, 1]) for reduce in (ops.reduce_min, ops.reduce_max))
        is_piece = ops.logical_and(ops.greater(first, np.int64(0)), ops.greater(last, first))
        factor = ops.select(is_piece, np.float32(1.5), np.float32(1))
        plants.behind_output(f"{MLP}.act_fn", lambda output: ops.multiply(output, factor))(model)

    result = diagnose(plants.edit_graph(models.tiny(), tmp_path / "m", edit))
    assert said(result) == [("layer", MLP, True)]
    assert ("further off with the prompt in those pieces" in str(result), "paged attention" in str(result)) == (
        True,
        False,
    )


@pytest.mark.slow
def test_wrong_keys_are_not_charged_to_attention_and_are_reproduced(tmp_path):
    broken = plants.scaled(models.tiny(), tmp_path / "m", KEYS, 1.1)
    result = diagnose(broken, reproducer=tmp_path / "report")
    assert said(result) == [("layer", KEYS, True)]
    assert "Several of its parts" not in str(result.findings[0])
    assert "FAULT REPRODUCED" in python(tmp_path / "report" / "reproduce.py").stdout


@pytest.mark.slow
def test_a_fault_in_more_blocks_than_are_opened_is_one_confirmed_finding(tmp_path):
    broken = plants.edit_graph(models.tiny(variant="int8"), tmp_path / "m", plants.in_every_block("mlp.up_proj", 1.2))
    assert said(diagnose(broken)) == [("layer", "model.layers.0.mlp.up_proj", True)]


@pytest.mark.slow
def test_a_first_block_is_not_opened_for_rounding_more_than_those_that_pass_its_output_on(tmp_path):
    loud = plants.scaled(models.tiny(), tmp_path / "m", "model.layers.0.mlp.down_proj", 3000)
    result = od.diagnose(loud, LONG, loud, max_new_tokens=4, thorough=True, **models.precision(16))
    assert said(result) == []
    [outlined] = [line for line in result.unchecked if "whole blocks" in line]
    assert re.match(r"On CPU in bf16, for the prompt's .* in model\.layers\.0, ", outlined)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_an_export_as_the_reference_runs_its_head_for_the_last_tokens_only(family, tmp_path, monkeypatch):
    export, original = models.tiny(family), models.tiny(family, "original")
    broken = plants.edit_graph(
        export, tmp_path / "m", plants.behind_output("lm_head", lambda x: ops.multiply(x, np.float32(1.1)))
    )
    monkeypatch.setenv("OVDEBUG_KEEP", "1")
    monkeypatch.setenv("OVDEBUG_CACHE", str(tmp_path))
    result = diagnose(broken, export)
    assert said(result) == [("layer", "lm_head", True)]
    with od.record(tmp_path / "whole") as hook:
        od.run_transformers(original, result.actual.prompt_ids, 1, taps="lm_head", hooks=hook)
    [kept] = tmp_path.glob("references/*/content/manifest.json")
    expected = od.Trace(tmp_path / "whole")[0, "lm_head"][:, -needs.LAST :]
    np.testing.assert_allclose(od.Trace(kept.parent)[0, "lm_head"], expected, atol=1e-4)


def test_a_corrupt_cache_is_still_told_from_a_layer(tmp_path):
    broken = plants.edit_graph(models.tiny(), tmp_path / "m", plants.corrupt_cache(1, 1.5))
    assert said(diagnose(broken, ATTENTION_BACKEND="SDPA")) == [("state", "model.layers.1.self_attn", True)]


@pytest.mark.slow
def test_a_nan_in_the_middle_is_named(tmp_path):
    broken = plants.edit_graph(models.tiny(), tmp_path / "m", at_positions(70, 70, np.nan))
    assert said(diagnose(broken))[0] == ("overflow", MLP, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["qwen3_moe", "qwen3_5_text", "granitemoehybrid"],
)
def test_experts_and_hybrids_get_no_blame(name):
    result = diagnose(architectures.model(name, "int8"), architectures.model(name), ATTENTION_BACKEND="SDPA")
    assert said(result) == [("weight-compression", None, True)]


@pytest.mark.slow
def test_a_rotary_table_that_depends_on_the_length_survives_the_pieces():
    name = "phi3"
    assert said(diagnose(architectures.model(name), architectures.model(name, "original"))) == []


@pytest.mark.slow
def test_the_estimate_bounds_what_is_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("OVDEBUG_KEEP", "1")
    export, reference = models.tiny(variant="int8"), models.tiny()
    monkeypatch.setenv("OVDEBUG_CACHE", str(tmp_path))
    tokens = len(diagnose(export, reference).actual.prompt_ids)
    traces = [od.Trace(one.parent) for one in tmp_path.glob("references/*/content/manifest.json")]
    trace = max(traces, key=lambda one: len(one.entries(0)))
    values = sum(one.open(None).view.array().nbytes for step in range(4) for one in trace.entries(step).values())
    estimate = needs.Needs(Graph.read(export / "openvino_model.xml"))
    assert 0.9 * estimate.trace(tokens, 4) < values < 1.02 * estimate.trace(tokens, 4)
    assert values < 0.5 * estimate.trace(100, 0) * tokens / 100


def test_too_little_memory_is_refused_before_anything_runs_with_a_length_that_fits(monkeypatch):
    export, original = models.tiny(), models.tiny(variant="original")
    estimate = needs.Needs(Graph.read(export / "openvino_model.xml"))
    monkeypatch.setenv("OVDEBUG_MEMORY", f"{(estimate.memory(50, None) + 1) / 1e9:.9f}")
    lines = []
    with pytest.raises(od.OvdebugError, match=r"of memory.* Shorten the prompt to 50 tokens.*OVDEBUG_MEMORY=2"):
        od.diagnose(export, LONG, original, progress=lines.append)
    assert lines == ["Loading the tokenizer"]


def test_too_little_disk_is_refused_with_fewer_steps_as_a_way_out(monkeypatch):
    room = needs.Needs(Graph.read(models.tiny() / "openvino_model.xml")).scratch(2, 8)
    monkeypatch.setattr(needs, "free_space", lambda folder: room)
    monkeypatch.setattr("ovdebug.kinds.room.free_space", lambda folder: room)
    with pytest.raises(od.OvdebugError, match=r"of scratch space.*TMPDIR") as refusal:
        od.diagnose(models.tiny(), "Hi", chat_template=False)
    assert "fewer steps with -n" in str(refusal.value)
