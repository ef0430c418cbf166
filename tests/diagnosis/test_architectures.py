"""One dense model, one mixture of experts and two hybrids, with the real faults of GenAI's paged attention."""

import numpy as np
import openvino_genai as genai
import pytest

import ovdebug as od
from tests import plants
from tests.architectures import PLANTED_EXPERT, PROMPT, model
from tests.commands import assert_refused, ovdebug
from tests.models import F32, precision

EXPERTS = "model.layers.1.mlp.experts"


def diagnose(name, variant="fp32", reference="original", **options):
    reference = model(name, reference) if isinstance(reference, str) else reference
    return od.diagnose(model(name, variant), PROMPT, reference, max_new_tokens=6, **options)


def verdicts(result):
    return [(one.cause, one.layer, one.confirmed) for one in result.findings if one.cause != "near-tie"]


@pytest.mark.slow
def test_a_fault_is_given_to_the_right_one_of_two_norms_that_share_an_op():
    result = diagnose("gpt_neox", reference="planted", **F32)
    assert verdicts(result) == [("layer", "gpt_neox.layers.1.post_attention_layernorm", True)]
    assert result.paired == 1


def test_compressed_experts_in_16_bits_get_no_blame():
    result = diagnose("qwen3_moe", "int8", thorough=True, **precision(16))
    assert {cause for cause, _, _ in verdicts(result)} <= {"weight-compression"}
    assert (result.paired, result.weights_checked, result.unchecked) == (1, 51, ())


def test_the_faulty_expert_is_named_by_its_weight():
    [finding] = diagnose("qwen3_moe", "int8", "planted", **F32).findings
    assert (finding.cause, finding.layer, finding.expert, finding.confirmed) == ("layer", EXPERTS, PLANTED_EXPERT, True)
    assert f"in expert {PLANTED_EXPERT}, it is the reference's times 1.5" in str(finding)


@pytest.mark.slow
def test_against_a_trace_it_is_named_by_the_tokens_that_went_to_it(tmp_path):
    def weaken(weights):
        weights[f"{EXPERTS}.3.up_proj.weight"] = weights[f"{EXPERTS}.3.up_proj.weight"] / 2

    original = plants.edit_checkpoint(model("qwen3_moe", "original"), tmp_path / "original", weaken)
    with od.record(tmp_path / "trace") as hook:
        od.run_transformers(original, PROMPT, 6, hooks=hook)
    [finding] = diagnose("qwen3_moe", reference=tmp_path / "trace", **F32).findings
    assert (finding.layer, finding.expert, finding.confirmed) == (EXPERTS, 3, True)


@pytest.mark.slow
def test_a_tie_in_a_router_is_shown_with_its_margin_and_blames_nobody(tmp_path):
    """Three experts score alike, but for a last digit that puts them in one order here and in the other there."""
    gate = "model.layers.1.mlp.gate"

    def tied(order):
        return lambda rows: np.float32(np.stack([rows[0] * (1 + 2e-6 * step) for step in order] + [rows[3]]))

    def edit_original(weights):
        weights[f"{gate}.weight"] = tied([0, 1, 2])(weights[f"{gate}.weight"])

    original = plants.edit_checkpoint(model("qwen3_moe", "original"), tmp_path / "original", edit_original)
    edit = lambda graph: plants.rewrite(plants.weight_constant(graph, gate), tied([2, 1, 0]))  # noqa: E731
    with od.record(tmp_path / "trace") as hook:
        od.run_transformers(original, PROMPT, 6, hooks=hook)
    export = plants.edit_graph(model("qwen3_moe"), tmp_path / "export", edit)
    result = od.diagnose(export, PROMPT, tmp_path / "trace", max_new_tokens=6, **F32)
    assert verdicts(result) == []
    assert result.mean_kl > 1e-4
    [note] = [note for note in result.notes if "model.layers.1.routing takes expert" in note]
    assert 0 < float(note.split("leads it by ")[1].split()[0]) < 1e-5


@pytest.mark.slow
def test_granites_default_pipeline_is_healthy():
    result = diagnose("granitemoehybrid", **precision(16))
    assert (verdicts(result), result.backend) == ([], "PA")


@pytest.mark.slow
def test_without_prefix_caching_granite_loses_its_mamba_state():
    """A fault of OpenVINO 2026.4.1, with nothing planted. The pipelines themselves say whether it is still there."""
    path, exact = model("granitemoehybrid"), F32 | {"KV_CACHE_PRECISION": "f32"}
    plain, default = (
        genai.LLMPipeline(path, "CPU", **exact, **more).generate(PROMPT, max_new_tokens=32, ignore_eos=True)
        for more in ({"scheduler_config": genai.SchedulerConfig()}, {})
    )
    result = od.diagnose(path, PROMPT, max_new_tokens=6, scheduler_config=genai.SchedulerConfig(), **precision(16))
    assert verdicts(result) == [("state", "model.layers.0.mamba", True)] * (plain != default)
    for finding in result.findings[: plain != default]:
        assert "does not carry the recurrent state" in finding.summary
        assert finding.fix == {"properties": {"scheduler_config": {"enable_prefix_caching": True}}}


@pytest.mark.slow
def test_the_export_of_qwen3_5_ignores_position_ids():
    """A fault of optimum-intel 2.4, with nothing planted. Its IR also has a `model.` too many in every name."""
    result = diagnose("qwen3_5_text", **precision(16))
    assert verdicts(result) == [("state", "model.layers.3.self_attn", True)]
    assert (result.findings[0].origin, result.findings[0].setting) == ("export", "ATTENTION_BACKEND")
    assert "ignores position_ids" in result.findings[0].summary
    assert result.paired > 0.8
    assert result.weights_checked > 40


def test_a_model_that_genai_cannot_run_is_refused_with_the_reason(tiny, tmp_path):
    def as_mamba(graph):
        graph.input("position_ids").get_tensor().set_names({"cache_position"})

    result = ovdebug("diagnose", plants.edit_graph(tiny, tmp_path / "m", as_mamba), "-p", "Hi")
    assert_refused(result, "GenAI cannot run", "cache_position")


def test_a_fault_in_a_routers_choice_is_not_given_to_the_experts(tmp_path):
    def least_likely(graph):
        [choice] = plants.own_ops(graph, "model.layers.1.mlp.gate", "TopK")
        choice.set_attribute("mode", "min")

    broken = plants.edit_graph(model("qwen3_moe"), tmp_path / "m", least_likely)
    result = od.diagnose(broken, PROMPT, model("qwen3_moe"), max_new_tokens=2, **F32)
    assert verdicts(result) == [("layer", "model.layers.1.mlp", True)]


@pytest.mark.slow
def test_paged_attention_is_not_blamed_for_a_fault_that_only_sdpa_meets(tmp_path):
    def forget(graph):
        write = next(op for op in graph.get_sinks() if "ssm.1" in op.get_variable_id())
        write.input(0).replace_source_output(plants.times(0)(write.input_value(0)).output(0))

    broken = plants.edit_graph(model("granitemoehybrid"), tmp_path / "m", forget)
    result = od.diagnose(broken, PROMPT, model("granitemoehybrid"), max_new_tokens=3, **F32)
    assert [(one.cause, one.setting) for one in result.findings] == [("state", None)]


def test_experts_in_a_grouped_product_are_compared_with_the_originals():
    compared = ovdebug(
        "layers", model("granitemoehybrid", "int8"), "--weight=**", "--reference", model("granitemoehybrid", "original")
    )
    assert "35 within half a step" in compared.stdout


def test_a_compressed_head_without_a_name_is_no_fault(tiny, tmp_path):
    """Cohere's loses it to the factor that follows."""

    def rename(graph):
        plants.own_ops(graph, "lm_head", "MatMul")[0].set_friendly_name("aten::mul/Multiply")

    nameless = plants.edit_graph(tiny.with_name("int8"), tmp_path / "m", rename)
    result = od.diagnose(nameless, PROMPT, tiny, max_new_tokens=4, **F32)
    assert [cause for cause, _, _ in verdicts(result)] == ["weight-compression"]
