"""Every weight against its original, without a forward pass."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import ovdebug as od
from ovdebug.graph.ir import Graph
from ovdebug.graph.originals import Originals
from ovdebug.graph.weight_check import compare_weights
from ovdebug.models.references import resolve_reference
from tests import models, plants
from tests.commands import assert_refused, ovdebug, strict_json

UP, DOWN = "model.layers.2.mlp.up_proj", "model.layers.2.mlp.down_proj"


def statuses(export, reference=None):
    originals = Originals(resolve_reference(reference or models.tiny(variant="original")))
    verdicts = compare_weights(Graph.read(export / "openvino_model.xml"), originals, lambda _: True)
    return {one.name: one.status for one in verdicts}


def wrong(export, reference=None):
    return [name for name, status in statuses(export, reference).items() if status in ("wrong", "unknown")]


@pytest.mark.parametrize("family", models.FAMILIES)
@pytest.mark.parametrize("weights", ["fp32", "int8", "int4"])
def test_a_healthy_export_is_its_original_rounded(family, weights):
    found = statuses(models.tiny(family, weights), models.tiny(family, "original"))
    assert {*found.values()} == {"same"} | (set() if weights == "fp32" else {"rounded"})
    assert len(found) > 20


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "int4_sym", "group_size": 32},
        {"mode": "nf4", "group_size": 32},
        {"mode": "int8_sym"},
        {"mode": "int4_asym", "group_size": 32, "awq": True},
        {"mode": "int4_sym", "group_size": 32, "awq": True},
    ],
    ids=["int4 symmetric", "nf4", "int8 symmetric", "awq", "awq that clips"],
)
def test_other_schemes_are_rounding_too_and_hide_no_gain(options, tiny, tmp_path):
    healthy = models.compress(tiny, tmp_path / "a", **options)
    assert wrong(healthy) == wrong(healthy, tiny) == []
    assert ("rescaled" in statuses(healthy).values()) == ("awq" in options)
    assert DOWN in wrong(plants.scaled(healthy, tmp_path / "b", DOWN, 1.05))


@pytest.mark.parametrize(("model", "weights"), [(models.SMOLLM, "int4"), (models.DISTILGPT2, "fp32")])
def test_a_real_export_is_its_original_rounded(model, weights):
    assert wrong(od.export(model, weights), model) == []


def test_one_value_that_no_prompt_may_reach_is_found(tiny, tiny_reference, tmp_path):
    def spoil(values):
        values[300, 5] += 0.5
        return values

    def edit(model):
        plants.rewrite(plants.constants(plants.own_ops(model, "model.embed_tokens", "Gather")[0], 0)[0], spoil)

    broken, original = plants.edit_graph(tiny, tmp_path / "m", edit), models.tiny(variant="original")
    assert 300 not in (*tiny_reference.prompt_ids, *tiny_reference.tokens)
    result = ovdebug("layers", broken, "--weight", "**", "--reference", original)
    assert (result.returncode, result.stdout.split(":")[0]) == (1, "MISMATCH")
    assert "1 of 22,528 values are more than half a step off" in result.stdout
    [finding] = od.diagnose(broken, models.PROMPT, tiny, max_new_tokens=2, **models.F32).findings
    assert (finding.cause, finding.layer, finding.confirmed) == ("layer", "model.embed_tokens", False)


def test_scales_must_cancel_exactly(tiny, tmp_path):
    fair = plants.edit_graph(tiny, tmp_path / "a", plants.trade_scale(UP, DOWN, 4))
    assert wrong(fair) == []
    assert wrong(plants.scaled(fair, tmp_path / "b", DOWN, 1.01)) == [UP, DOWN]


@pytest.mark.slow
def test_a_fine_tuned_reference_is_called_another_checkpoint(tiny, tmp_path):
    def tune(weights):
        for name, values in weights.items():
            weights[name] = values + np.random.default_rng(0).normal(0, 0.01, values.shape).astype(np.float32)

    other = plants.edit_checkpoint(models.tiny(variant="original"), tmp_path / "original", tune)
    document = strict_json(ovdebug("layers", tiny, "--weight", "**", "--reference", other, "--json"))
    assert (document["close"], document["other_checkpoint"]) == (False, True)
    [finding] = od.diagnose(tiny, models.PROMPT, other, max_new_tokens=2, **models.F32).findings
    assert (finding.cause, "another checkpoint" in finding.advice) == ("unknown", True)
    assert_refused(ovdebug("layers", tiny, "--weight", "**"), "--reference")


def test_a_reference_that_is_rounded_itself_is_no_other_checkpoint(tiny):
    int8, int4 = (models.tiny(variant=weights) for weights in ("int8", "int4"))
    assert wrong(int4, int8) == wrong(int8, int4) == wrong(tiny, int4) == []


@pytest.mark.parametrize("factor", [0.05, 8, 1000], ids=["clipped", "coarse", "all zeros"])
def test_rounding_to_scales_that_do_not_fit_is_a_fault(factor, tiny_reference, tmp_path):
    original = load_file(models.tiny(variant="original") / "model.safetensors")[f"{DOWN}.weight"]

    def edit(model):
        codes, *others = plants.constants(plants.own_ops(model, DOWN, "MatMul")[-1], 1)
        zero_point, scale = sorted(others, key=lambda node: node.get_element_type().is_real())
        steps = (scale.data * factor).astype(np.float16)
        plants.rewrite(scale, lambda _: steps)
        plants.rewrite(codes, lambda _: np.clip(np.rint(original / steps + zero_point.data), 0, 255))

    assert wrong(plants.edit_graph(models.tiny(variant="int8"), tmp_path / "m", edit)) == [DOWN]
    against_a_trace = od.diagnose(tmp_path / "m", reference=tiny_reference, **models.F32)
    assert (against_a_trace.verdict, against_a_trace.findings[0].layer) == ("faulty", DOWN)


def test_a_weight_that_only_one_side_has_is_not_passed_over(tiny, tmp_path):
    norm, bias, shifted = "model.layers.1.input_layernorm.weight", f"{UP}.bias", "model.norm.weight"

    def edit(weights):
        del weights[norm]
        weights[bias] = np.ones(128, np.float32)
        weights[shifted] -= 1

    found = statuses(tiny, plants.edit_checkpoint(models.tiny(variant="original"), tmp_path / "original", edit))
    assert {name for name, status in found.items() if status != "same"} == {norm, bias, shifted}
