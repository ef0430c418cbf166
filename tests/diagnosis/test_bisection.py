"""The search over releases, on made-up verdicts. tests/releases has real ones."""

import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ovdebug as od
from ovdebug.checks.coverage import Compared, Coverage
from ovdebug.diagnosis import bisection
from ovdebug.diagnosis.findings import Finding, Quoted, Rank
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.releases.release import Release
from ovdebug.report.diagnosis import bisection_text

FAULT, OTHER = (Finding("layer", Quoted(f"{name} is wrong", (), ""), layer=name, rank=Rank.LAYER) for name in "ab")
TIE = Finding("near-tie", Quoted("a tie", (), ""), rank=Rank.TIE)


@given(st.integers(2, 30).flatmap(lambda n: st.tuples(st.just(n), st.integers(1, n - 1), st.sets(st.integers(1, n)))))
def test_narrowing_ends_at_the_nearest_releases_that_can_be_judged(drawn):
    count, first_bad, skipped = drawn
    skipped, asked = skipped - {count - 1}, []
    found = bisection.narrow(
        range(count), lambda one: asked.append(one) or (None if one in skipped else one >= first_bad)
    )
    judged = [one for one in range(count) if one not in skipped]
    assert found == (max(one for one in judged if one < first_bad), min(one for one in judged if one >= first_bad))
    assert len({*asked} - skipped) <= math.ceil(math.log2(count)) and len(asked) == len({*asked})


@pytest.fixture
def bisect(monkeypatch):
    """Search releases 2025.1, 2025.2 and so on, each of which has these findings, or with None cannot run."""

    def run(findings, good, bad):
        def diagnose(self, asking, number):
            if (found := findings[number[1] - 1]) is None:
                raise od.OvdebugError("It lacks an op.")
            return Diagnosis("m", "r", "CPU", None, "", tuple(found), (Coverage.of("model", Compared.UNUSED),))

        installed = set()
        monkeypatch.setattr(bisection, "available", lambda _: [(2025, n + 1, 0) for n in range(len(findings))])
        monkeypatch.setattr(bisection, "install", lambda number, *_: installed.add(number[1]) or Release(number))
        monkeypatch.setattr(bisection._ReleaseSearch, "_diagnose", diagnose)
        return SimpleNamespace(found=od.bisect("m", good=f"2025.{good}", bad=f"2025.{bad}"), installed=installed)

    return run


def test_a_release_that_cannot_run_or_has_another_fault_is_skipped_and_none_outside_is_fetched(bisect):
    result = bisect([[], [], [TIE], None, [OTHER], [FAULT], [FAULT], []], good=2, bad=7)
    found = result.found
    assert (found.good, found.bad, found.change, found.skipped) == (
        "2025.3",
        "2025.6",
        "regression",
        ("2025.4", "2025.5"),
    )
    assert "could not be judged in between, under 2025.4, 2025.5" in bisection_text(found)
    assert result.installed <= {*range(2, 8)}


def test_a_fault_of_both_ends_is_not_the_one_searched_for(bisect):
    found = bisect([[OTHER, FAULT], [OTHER, FAULT], [OTHER], [OTHER]], good=4, bad=1).found
    assert (found.good, found.bad, found.change) == ("2025.3", "2025.2", "fix")
    assert [(one.layer, one.fix) for one in found.diagnosis.findings] == [("a", {"release": "2025.3"}), ("b", None)]


@pytest.mark.parametrize(
    ("good", "bad", "why"),
    [([FAULT], [], "Swap"), ([FAULT], [FAULT], "same fault"), ([], [TIE], "Neither"), (None, [FAULT], "Under 2025.1")],
)
def test_the_ends_are_checked_first(bisect, good, bad, why):
    with pytest.raises(od.OvdebugError, match=why):
        bisect([good, [], bad], good=1, bad=3)
