"""Suspects, trades and proofs, on made-up readings."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovdebug.checks.coverage import Compared, Coverage, Missed, NoOracle, completed
from ovdebug.diagnosis.findings import Finding, Quoted
from ovdebug.diagnosis.merging import merged
from ovdebug.diagnosis.model.layers.readings import Reading, Traits, _add
from ovdebug.diagnosis.model.layers.suspects import judge
from ovdebug.diagnosis.model.layers.trades import find_trades, holding
from ovdebug.diagnosis.proof import Proof
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.report.coverage import _WHY
from ovdebug.runners.probe import ForwardPass

TOKENS, WIDTH = 24, 256
QUANTISED = Traits("u4", "u4, group 32", has_weights=True, quantised=1)


def reading(name, change=lambda values: values, rounding=0.0, traits=None, seed=0):
    """An output with an error of `rounding`, which is predicted where the traits have a weight that is quantised."""
    random, traits = np.random.default_rng([seed, *name.encode()]), traits or Traits()
    expected = random.normal(size=(TOKENS, WIDTH))
    actual = change(expected + rounding * random.normal(size=expected.shape))
    found = Reading(name, name, name, traits)
    variance = np.full(expected.shape, rounding**2) if traits.storage else None
    _add(found, ForwardPass(0, {}, TOKENS, 0, TOKENS), actual, expected, variance)
    return found


def suspects(readings, arithmetic="f32", same_weights=False):
    verdicts = judge(readings, [{"INFERENCE_PRECISION_HINT": arithmetic}, {}], same_weights)
    return {one.reading.name: one.test for one in verdicts if one.suspect}


def blocks(odd=lambda values: values, where=(2,), **options):
    return [reading(f"h.{at}.proj", odd if at in where else lambda x: x, **options) for at in range(6)]


@given(st.integers(0, 999), st.sampled_from([0.005, 0.1, 0.2]))
def test_error_as_predicted_is_no_suspect(seed, rounding):
    assert suspects(blocks(rounding=rounding, traits=QUANTISED, seed=seed)) == {}


@pytest.mark.parametrize(
    ("change", "test"),
    [
        (lambda x: x * 1.08, "gain"),
        (lambda x: x * (np.arange(WIDTH) != 9), "channel"),
        (lambda x: x + 0.4 * (np.arange(TOKENS) == 5)[:, None], "token"),
    ],
)
def test_a_fault_smaller_than_the_rounding_shows_by_its_shape(change, test):
    assert suspects(blocks(change, rounding=0.1, traits=QUANTISED)) == {"h.2.proj": test}


@pytest.mark.parametrize("traits", [QUANTISED, Traits()], ids=["quantised", "f32"])
def test_a_fault_in_every_block_is_not_excused_by_its_siblings(traits):
    readings = blocks(lambda x: x * 1.1, range(6), rounding=0.1 if traits.storage else 1e-7, traits=traits)
    assert len(suspects(readings)) == 6


@pytest.mark.parametrize(("arithmetic", "count"), [("f32", 6), ("f16", 0), ("bf16", 0)])
def test_the_ceiling_follows_the_arithmetic(arithmetic, count):
    assert len(suspects(blocks(rounding=0.003), arithmetic, same_weights=True)) == count


def test_siblings_tighten_a_wide_ceiling():
    assert suspects(blocks(lambda x: x * 1.05, rounding=0.003), "bf16", same_weights=True) == {"h.2.proj": "token"}


@pytest.mark.parametrize(("factor", "found"), [(1 + 1e-5, {}), (1 + 2e-4, {"h.2.proj": "token"})])
def test_siblings_tighten_the_worst_case_of_f32_down_to_a_random_walk(factor, found):
    assert suspects(blocks(lambda x: x * factor, rounding=2e-7)) == found


def test_nan_on_one_side_is_a_suspect_at_any_precision():
    with np.errstate(all="ignore"):
        assert [*suspects(blocks(lambda x: x * np.nan, rounding=0.1, traits=QUANTISED), "bf16")] == ["h.2.proj"]


def test_a_trade_holds_only_if_its_second_half_is_right_on_both():
    def verdicts(down):
        reader = Traits(has_weights=True, scaled_by=("up",))
        readings = [
            reading("up", lambda x: x * 2, traits=Traits(has_weights=True)),
            reading("down", down, traits=reader),
        ]
        return judge(readings, [{}], False)

    [trade] = find_trades(verdicts(lambda x: x / 2), [])
    assert (trade.passed, trade.ends) == ({"up"}, {"down"})
    assert holding([trade], verdicts(lambda x: x)) == [trade]
    assert holding([trade], verdicts(lambda x: x * 1.2)) == []
    assert find_trades(verdicts(lambda x: x), []) == []


@pytest.mark.parametrize(
    ("before", "after", "control", "why"),
    [
        (5, 0.5, 5, None),
        (5, 2, 5, "stays after undoing"),
        (5, 0.5, 0.5, "removes the error too"),
        (0.5, 0.5, 5, "too small to test"),
        (5, np.nan, 5, "stays after undoing"),
        (np.nan, 0.5, 5, "too small to test"),
        (5, 0.5, np.nan, "removes the error too"),
    ],
)
def test_confirmed_needs_a_symptom_a_cure_and_a_control(before, after, control, why):
    finding = Finding(
        "layer", Quoted("", ("Seen.",), ""), proof=Proof("undoing", "repeating", before, after, control, 1)
    )
    assert finding.confirmed == (why is None)
    assert (why or "Seen.") in str(finding).splitlines()[-1]


def test_confirmed_cannot_be_passed_in():
    assert not Finding("layer", None).confirmed
    with pytest.raises(TypeError):
        Finding("layer", None, confirmed=True)


def test_no_layer_is_not_healthy_and_another_prompts_caveat_is_kept():
    first, second = (Diagnosis("m", "r", "CPU", None, prompt, (), remarks=(note,)) for prompt, note in ("aA", "bB"))
    result = merged([first, second])
    assert "Healthy" not in str(result)
    assert result.notes == ("A", "With the prompt 'b': B")


WHOLE = Coverage.of("model", Compared.WHOLE, against="the reference")


@pytest.mark.parametrize(
    ("causes", "coverage", "verdict"),
    [
        ([], [], "incomplete"),
        ([], [Coverage.of("input", NoOracle.ASSUMED_RGB)], "incomplete"),
        ([], [WHOLE], "healthy"),
        (["near-tie"], [WHOLE, Coverage.of("input", NoOracle.ASSUMED_RGB)], "healthy"),
        (["near-tie"], [WHOLE, Coverage.of("call", Missed.EMPTY)], "incomplete"),
        (["near-tie", "unknown"], [WHOLE], "faulty"),
        (["layer"], [], "faulty"),
    ],
)
def test_a_pass_needs_something_compared_and_nothing_missed(causes, coverage, verdict):
    findings = tuple(Finding(cause, Quoted("", (), "")) for cause in causes)
    result = Diagnosis("m", "r", "CPU", findings=findings, coverage=tuple(coverage))
    assert (result.verdict, result.healthy, "Healthy" in str(result)) == (verdict, *[verdict == "healthy"] * 2)


def test_a_step_that_no_check_speaks_for_is_missed():
    found = completed([WHOLE.at(0)], [(0, "model"), (1, "model"), (0, "prompt")], Missed.NOT_REACHED)
    assert [(one.call, one.step) for one in found if one.is_gap] == [(1, "model"), (0, "prompt")]


def test_every_reason_has_words():
    assert {*_WHY} == {*Compared, *NoOracle, *Missed}
