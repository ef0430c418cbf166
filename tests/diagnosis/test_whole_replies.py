"""Every token of a reply meets the reference, however late a fault starts."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai
import pytest

import ovdebug as od
from ovdebug.text import first_difference
from tests import models, plants, staged_models
from tests.commands import ovdebug, strict_json
from tests.models import F32, PROMPT

DOWN = "model.layers.2.mlp.down_proj"
LENGTH, ONSET = 90, 60
EXACT = F32 | {"KV_CACHE_PRECISION": "f32"}


@pytest.fixture(scope="module")
def ids(tiny):
    return od.Stepper(tiny).start(PROMPT).prompt_ids


def reply(model, ids, **properties):
    pipe = genai.LLMPipeline(model, "CPU", **properties)
    return pipe.generate(ov.Tensor(np.array([ids])), max_new_tokens=LENGTH, ignore_eos=True).tokens[0]


def captured(model, ids, folder, **properties):
    with od.capture(folder / "case"):
        tokens = reply(model, ids, **properties)
    return folder / "case", tokens


def late(ids, factor, module=DOWN, onset=ONSET, last=10_000):
    """Multiply a module's output for the positions that give the reply's tokens from `onset` to `last`."""

    def edit(model):
        step = ops.subtract(ops.unsqueeze(model.input("position_ids"), np.array([-1])), np.int64(len(ids) - 1))
        inside = ops.logical_and(ops.greater_equal(step, np.int64(onset)), ops.less_equal(step, np.int64(last)))
        gain = ops.select(inside, np.float32(factor), np.float32(1))
        plants.behind_output(module, lambda x: ops.multiply(x, gain, name=f"__module.{module}/aten::mul/Multiply"))(
            model
        )

    return edit


def said(result):
    return [(one.cause, one.layer, one.origin) for one in result.findings if not one.expected]


@pytest.mark.parametrize("reference", [None, "fp32", "original"])
def test_a_healthy_reply_is_checked_to_its_last_token(reference, precision, tiny, ids, tmp_path):
    properties = {key: value for key, value in precision.items() if key != "emulate"}
    case, tokens = captured(tiny, ids, tmp_path, **properties)
    result = od.diagnose(case, reference=reference and models.tiny(variant=reference))
    assert (result.verdict, result.tokens_checked, list(result.actual.tokens)) == ("healthy", LENGTH, tokens)


@pytest.mark.slow
def test_positions_that_stop_late_are_named_where_the_replies_part(tiny, ids, tmp_path):
    def edit(model):
        stop = np.int64(len(ids) + ONSET)
        plants.after(model.input("position_ids").get_node(), lambda x: ops.minimum(x, stop))

    case, tokens = captured(plants.edit_graph(tiny, tmp_path / "m", edit), ids, tmp_path, **EXACT)
    parted = next(
        step for step, pair in enumerate(zip(tokens, reply(tiny, ids, **EXACT), strict=True)) if len({*pair}) > 1
    )
    result = od.diagnose(case, reference=models.tiny(variant="original"))
    assert (said(result), result.findings[0].confirmed) == ([("layer", "model.rotary_emb", "export")], True)
    assert result.first_divergent_step == parted > ONSET


def test_the_users_limit_is_kept_and_said(tiny, ids, tmp_path):
    case, _ = captured(plants.edit_graph(tiny, tmp_path / "m", late(ids, 3)), ids, tmp_path, **F32)
    result = od.diagnose(case, reference=tiny, max_new_tokens=ONSET)
    assert (result.verdict, result.tokens_checked) == ("healthy", ONSET)
    assert f"Only the first {ONSET} tokens" in result.unchecked[0]


@pytest.mark.parametrize("weights", ["fp32", "int8", "int4"])
@pytest.mark.slow
def test_a_fault_of_three_late_tokens_is_named_also_beside_rounded_weights(weights, ids, tmp_path):
    broken = plants.edit_graph(models.tiny(variant=weights), tmp_path / "m", late(ids, 0.3, last=ONSET + 2))
    case, _ = captured(broken, ids, tmp_path, **F32)
    assert said(od.diagnose(case, reference=models.tiny()))[0] == ("layer", DOWN, "export")


def test_a_late_fault_within_the_limit_of_16_bits_is_found_in_f32(tiny, ids, tmp_path):
    case, _ = captured(plants.edit_graph(tiny, tmp_path / "m", late(ids, 1.05)), ids, tmp_path)
    assert said(od.diagnose(case, reference=tiny, **models.precision(16))) == [("layer", DOWN, "export")]


@pytest.mark.slow
def test_logits_that_turn_nan_late_need_no_reference(tiny, ids, tmp_path):
    case, _ = captured(plants.edit_graph(tiny, tmp_path / "m", late(ids, np.inf)), ids, tmp_path, **EXACT)
    [finding] = od.diagnose(case).findings
    assert (finding.cause, finding.layer) == ("overflow", DOWN)
    assert f"token {ONSET} " in finding.evidence[0]


def test_a_cache_that_goes_wrong_late_needs_no_reference(tiny, ids, tmp_path):
    def edit(model):
        read = next(
            op
            for op in model.get_ordered_ops()
            if op.get_type_name() == "ReadValue" and "1.value" in op.get_variable_id()
        )
        is_late = ops.greater(ops.reduce_max(model.input("position_ids"), np.array([0, 1])), np.int64(len(ids) + ONSET))
        plants.after(read, lambda x: ops.multiply(x, ops.select(is_late, np.float32(0.5), np.float32(1))))

    case, _ = captured(plants.edit_graph(tiny, tmp_path / "m", edit), ids, tmp_path, ATTENTION_BACKEND="SDPA", **F32)
    assert od.diagnose(case).findings[0].cause == "state"


@pytest.mark.slow
def test_without_a_limit_a_reply_that_never_ends_is_stopped(tiny, tmp_path):
    endless = plants.edit_graph(tiny, tmp_path / "m", plants.biased_logit(2, -100))
    at_least = od.diagnose(endless, PROMPT, generation={"min_new_tokens": 300}, **F32)
    assert (len(at_least.actual.tokens), at_least.first_divergent_step) == (300, None)
    done = ovdebug("diagnose", endless, "-p", PROMPT, models.F32_FLAG, "--json")
    document = strict_json(done)
    assert (done.returncode, document["verdict"], len(document["actual"]["tokens"])) == (0, "healthy", 256)
    assert {one["step"] for one in document["coverage"] if one["checked"]} >= {"call", "model"}


@pytest.mark.slow
def test_a_trace_that_is_shorter_than_a_scripts_reply_is_no_pass(tiny, tiny_reference, tmp_path):
    with od.capture(tmp_path / "case"):
        genai.LLMPipeline(tiny, "CPU", **F32).generate(PROMPT, max_new_tokens=20, ignore_eos=True)
    asked = ["diagnose", tmp_path / "case", "--reference", tiny_reference.folder]
    refused, accepted = ovdebug(*asked), ovdebug(*asked, "--partial")
    assert (refused.returncode, accepted.returncode) == (1, 0)
    assert accepted.stdout.startswith("Incomplete")
    assert "has 6 of the 20 steps" in accepted.stdout


def test_a_penalty_of_the_export_that_acts_only_late_is_confirmed(tiny, ids, tmp_path):
    greedy = reply(tiny, ids, **EXACT)
    for penalty in (1.005, 1.01, 1.02, 1.04):
        model = plants.edit_json(tiny, tmp_path / str(penalty), "generation_config.json", repetition_penalty=penalty)
        if (step := first_difference(reply(model, ids, **EXACT), greedy)) is not None:
            break
    assert step > 32
    [finding] = od.diagnose(model, PROMPT, tiny, max_new_tokens=LENGTH, **EXACT).findings
    assert (finding.setting, finding.confirmed) == ("repetition_penalty", True)
    assert f"Token {step} is" in finding.evidence[1]


@pytest.mark.slow
def test_a_limit_of_the_export_that_cuts_a_reply_late_is_found_unless_someone_chose_it(tiny, tmp_path):
    model = plants.edit_json(tiny, tmp_path / "m", "generation_config.json", max_new_tokens=40)
    with od.capture(tmp_path / "case"):
        pipe = genai.LLMPipeline(model, "CPU", **F32)
        pipe.generate(PROMPT)
        pipe.generate(PROMPT, genai.GenerationConfig(max_new_tokens=50, stop_token_ids={2}))
    for result in (od.diagnose(tmp_path / "case", reference=tiny, call=0), od.diagnose(model, PROMPT, tiny, **F32)):
        assert [(one.setting, one.confirmed) for one in result.findings] == [("max_new_tokens", True)]
    assert od.diagnose(tmp_path / "case", reference=tiny, call=1).healthy
    assert od.diagnose(tmp_path / "case", call=0).healthy


@pytest.mark.slow
def test_a_bundles_other_calls_meet_the_reference_where_it_arrives(tiny, ids, tmp_path):
    broken = plants.edit_graph(tiny, tmp_path / "m", late(ids, 3))
    with od.capture(tmp_path / "case"):
        reply(broken, ids, **F32)
        genai.LLMPipeline(broken, "CPU", **F32).generate(f"{PROMPT} And the sea?", max_new_tokens=2)
    assert od.diagnose(tmp_path / "case", bundle=tmp_path / "run.zip").healthy
    assert said(od.diagnose(tmp_path / "run.zip", reference=tiny)) == [("layer", DOWN, "export")]
    assert od.diagnose(tmp_path / "run.zip", reference=tiny, moved_model=tiny).verdict == "incomplete"


@pytest.mark.slow
def test_each_of_several_returned_sequences_is_followed(tiny, ids, tmp_path):
    broken = plants.edit_graph(tiny, tmp_path / "m", late(ids, 5, onset=40))
    asked = {"do_sample": True, "num_return_sequences": 2, "max_new_tokens": 50, "stop_token_ids": {*range(2, 12)}}

    def lengths(seed):
        pipe = genai.LLMPipeline(broken, "CPU", **F32)
        return [*map(len, pipe.generate(ov.Tensor(np.array([ids])), rng_seed=seed, **asked).tokens)]

    seed = next(seed for seed in range(40) if (got := lengths(seed))[0] < 30 and got[1] > 45)
    with od.capture(tmp_path / "case"):
        lengths(seed)
    assert said(od.diagnose(tmp_path / "case", reference=tiny)) == [("layer", DOWN, "export")]


@pytest.mark.parametrize(
    "settings",
    [
        {"ignore_eos": True},
        {"do_sample": True, "temperature": 3.0, "rng_seed": 1},
    ],
)
@pytest.mark.slow
def test_a_vlms_reply_is_followed_past_where_a_greedy_one_ends(settings, tmp_path):
    llava, asked = staged_models.tiny("llava"), {"image": ov.Tensor(staged_models.picture()[None])}
    first = od.Stepper(llava).start("What?", images=staged_models.picture()).step().token_id
    good = plants.edit_json(llava, tmp_path / "good", "generation_config.json", eos_token_id=first)
    start = genai.VLMPipeline(good, "CPU").generate("What?", max_new_tokens=1, **asked).perf_metrics
    module = "model.language_model.layers.1.mlp.down_proj"
    edit = late(range(start.get_num_input_tokens()), 5, module, onset=8)
    with od.capture(tmp_path / "case"):
        pipe = genai.VLMPipeline(plants.edit_graph(good, tmp_path / "m", edit, "openvino_language_model"), "CPU", **F32)
        assert (
            pipe.generate("What?", max_new_tokens=16, **asked, **settings).perf_metrics.get_num_generated_tokens() > 12
        )
    # The planted stop token is not the one that ends a turn.
    wanted = [("layer", module, "export"), ("generation-config", None, "export")]
    assert said(od.diagnose(tmp_path / "case", reference=good)) == wanted
