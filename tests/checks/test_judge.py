"""The judge on made-up tensors, with NumPy as the oracle."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovdebug.checks import precision
from ovdebug.checks.judge import Judge
from ovdebug.checks.logits import logit_error
from ovdebug.checks.rows import row_errors
from ovdebug.checks.weights import Rounded, misfit
from ovdebug.formats.stored import Stored
from ovdebug.tensors.emulation import round_through
from ovdebug.tensors.view import View
from ovdebug.traces.event import Run
from ovdebug.traces.runs import judge_of

RANDOM = np.random.default_rng(0)
LOGITS = (3 * RANDOM.normal(size=(1, 1, 5000))).astype(np.float32)
HIDDEN = RANDOM.normal(size=(1, 12, 256)).astype(np.float32)


def judged(name, actual, expected, arithmetic="f32"):
    judge = Judge(True, noise=precision.noise([arithmetic]), basis=arithmetic)
    return judge(name, View.of_array(actual.astype(np.float32)), Stored(View.of_array(expected)))


@given(st.floats(-100, 100), st.floats(0.5, 2), st.integers(0, 9))
def test_the_figures_of_logits_ignore_an_offset_and_kl_is_kl(offset, gain, seed):
    expected = np.random.default_rng(seed).normal(size=50) * 3
    p, q = (np.exp(row) / np.exp(row).sum() for row in (expected, expected * gain))
    error = logit_error(expected * gain + offset, expected)
    assert error.kl == pytest.approx((p * np.log(p / q)).sum(), abs=1e-9)
    assert (error.gain, error.distance) == pytest.approx((gain - 1, abs(gain - 1)), abs=1e-9)


@pytest.mark.parametrize("arithmetic", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("offset", [0, -70])
def test_logits_pass_with_their_rounding_and_fail_with_one_likely_logit_or_a_temperature(arithmetic, offset):
    expected = LOGITS + np.float32(offset)
    rounded = expected if arithmetic == "f32" else round_through(expected, arithmetic)
    assert judged("logits", rounded, expected, arithmetic)
    assert "token 17" in judged("logits", rounded + 15 * (np.arange(5000) == 17), expected, arithmetic).reason
    assert "times 1.1" in judged("logits", rounded * 1.1, expected, arithmetic).reason


def test_tokens_that_both_sides_rule_out_are_left_out_and_one_sided_ones_are_not():
    masked = np.where(np.arange(5000) < 100, -np.inf, LOGITS).astype(np.float32)
    assert judged("logits", masked, masked).kl == 0
    assert not judged("logits", masked, LOGITS)


@pytest.mark.parametrize(("arithmetic", "passes"), [("f32", False), ("f16", False), ("bf16", True)])
def test_a_layers_limit_follows_the_precision(arithmetic, passes):
    assert bool(judged("x", HIDDEN * 1.05, HIDDEN, arithmetic)) == passes


def test_the_worst_token_may_err_more_than_the_typical_one():
    one = HIDDEN * np.where(np.arange(12) == 3, 1.15, 1)[:, None]
    assert judged("x", one, HIDDEN, "bf16")
    assert not judged("x", HIDDEN * 1.15, HIDDEN, "bf16")


@pytest.mark.parametrize(
    ("arithmetic", "count", "gain", "passes"),
    [("bf16", 1, 1.5, True), ("bf16", 2, 1.5, False), ("bf16", 1, 3, False), ("f32", 1, 1.02, False)],
)
def test_coarse_rounding_may_tip_a_rare_token_of_a_long_prompt(arithmetic, count, gain, passes):
    expected = np.tile(HIDDEN, (1, 8, 1))
    actual = expected * np.where(np.arange(96) < count, gain, 1)[:, None]
    assert bool(judged("x", actual, expected, arithmetic)) == passes


@given(st.integers(1, 20), st.floats(2, 5))
def test_an_error_shows_whatever_the_huge_channels(count, exponent):
    expected, huge = HIDDEN[0, 0].astype(np.float64), np.arange(256) < count
    expected[huge] = 10**exponent
    assert row_errors(expected * np.where(huge, 1, 1.4), expected) == pytest.approx(0.4)
    assert row_errors(expected * np.where(huge, 1.4, 1), expected) > 0.38


@pytest.mark.parametrize(
    ("ours", "basis"),
    [
        ({"properties": {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f16"}}, "f32"),
        ({"properties": {"INFERENCE_PRECISION_HINT": "bf16"}}, "bf16"),
        ({"emulate": "f16"}, "f16"),
        ({"device": "NPU"}, "f16"),
        ({"properties": {"KV_CACHE_PRECISION": "u8"}}, "a u8 cache"),
        ({"properties": {"KV_CACHE_PRECISION": "u4"}, "weights": "u4"}, "f32"),
        ({"properties": {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "32"}, "weights": "f32"}, "f32"),
    ],
)
def test_the_limits_come_from_what_either_run_records(ours, basis):
    runs = Run("stepper", **ours), Run("transformers")
    assert {judge_of(*sides, ({}, {}), True, None, None).basis for sides in (runs, runs[::-1])} == {basis}


def test_an_original_that_is_known_only_roughly_may_be_nearest_to_the_other_level():
    stored = Rounded(View.of_array(np.uint8([[3, 3]])), np.float32([[1]]))
    assert misfit(stored, np.float32([[3.58, 3.7]]), 0.1).count == 1


def test_two_runs_that_round_alike_are_held_to_the_tightest_limit():
    def run(processor):
        return Run("stepper", properties={"INFERENCE_PRECISION_HINT": "bf16"}, build={"processor": processor})

    assert judge_of(run("a"), run("a"), ({}, {}), True, None, None).noise == precision.LEAST_NOISE
    assert judge_of(run("a"), run("b"), ({}, {}), True, None, None).noise == precision.unit("bf16")


@given(st.integers(0, 99), st.booleans())
def test_a_rounded_weight_lies_within_half_a_step_and_the_next_level_does_not(seed, scale_in_f16):
    original = np.random.default_rng(seed).normal(size=(8, 64)).astype(np.float32)
    scale = np.abs(original).max(axis=1, keepdims=True) / 127
    codes = np.rint(original / scale).astype(np.int8)
    scale = scale.astype(np.float16).astype(np.float32) if scale_in_f16 else scale
    assert misfit(Rounded(View.of_array(codes), scale), original).count == 0
    at = np.unravel_index(np.abs(original / scale - codes).argmin(), codes.shape)
    codes[at] -= np.sign(codes[at]) or 1
    assert misfit(Rounded(View.of_array(codes), scale), original).count == 1
