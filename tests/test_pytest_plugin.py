"""The pytest plugin, in projects of its own."""

import re
import shutil

import numpy as np
import pytest
import tomli

from tests.commands import ROOT
from tests.models import tiny

pytest_plugins = ["pytester"]
PLUGIN = ("-p", "ovdebug.pytest_plugin")

TENSOR_TEST = """
import numpy as np, pytest

@pytest.mark.parametrize("label", ["../a:b", "../A:B"])
def test_tensor(ovdebug_reference, label):
    ovdebug_reference.check(np.array({values}, np.float32) + (label == "../a:b"), "con/../x", atol=0.01)
"""
RUN_TESTS = """
import ovdebug as od, pytest

def spoil(event):
    if event.name == "model.layers.1":
        event.assign(event.array * float("nan"))

def generate(hook, model={fp32!r}, taps="model.layers.*", steps=3, prompts=("Why", "What"), nan=False):
    stepper = od.Stepper(model, taps=taps, hooks=[spoil] * nan + [hook])
    for prompt in prompts:
        list(stepper.start(prompt).generate(steps))

@pytest.mark.parametrize(("name", "change"), {changes!r}.items(), ids=list({changes!r}))
def test_run(ovdebug_reference, name, change):
    with ovdebug_reference.run() as hook:
        generate(hook, **change)
"""


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTHONIOENCODING", "utf-8")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(source, *flags):
        pytester.makepyfile(test_model=source)
        shutil.rmtree(pytester.path / "__pycache__", ignore_errors=True)
        return pytester.runpytest_subprocess(*PLUGIN, "--tb=short", *flags)

    return run


@pytest.fixture(scope="module")
def models():
    """Found before pytester moves the home folder, and the cache with it."""
    return {variant: str(tiny("llama", variant)) for variant in ("fp32", "int4")}


def stored(pytester):
    return {path: path.read_bytes() for path in (pytester.path / "ovdebug_references").rglob("*") if path.is_file()}


def test_a_tensor_is_missing_then_written_then_checked_then_updated(project, pytester):
    missing = project(TENSOR_TEST.format(values=[1, 2, 3]))
    missing.assert_outcomes(failed=2)
    missing.stdout.fnmatch_lines(["*There is no reference *Run pytest --ovdebug-update*"])
    assert not stored(pytester)

    written = project(TENSOR_TEST.format(values=[1, 2, 3]), "--ovdebug-update")
    written.stdout.fnmatch_lines(["*ovdebug wrote 2 references and checked none*"])
    assert sorted(np.load(path).tolist() for path in stored(pytester)) == [[1, 2, 3], [2, 3, 4]]
    project(TENSOR_TEST.format(values=[1, 2.005, 3])).assert_outcomes(passed=2)

    drifted = project(TENSOR_TEST.format(values=[1, 2.5, 3]))
    drifted.assert_outcomes(failed=2)
    drifted.stdout.fnmatch_lines(["*1 of 3 values differ*", "*ref = 2 act = 2.5*"])
    project(TENSOR_TEST.format(values=[1, 2.5, 3]), "--ovdebug-update").assert_outcomes(passed=2)
    project(TENSOR_TEST.format(values=[1, 2.5, 3])).assert_outcomes(passed=2)


@pytest.mark.parametrize(("values", "message"), [("[np.nan]", "has NaN"), ("[]", "is empty")])
def test_a_worthless_tensor_does_not_become_a_reference(project, pytester, values, message):
    result = project(TENSOR_TEST.format(values=values), "--ovdebug-update")

    result.assert_outcomes(failed=2)
    assert message in result.stdout.str()
    assert not stored(pytester)


def test_a_name_cannot_be_used_twice(project):
    source = "def test_twice(ovdebug_reference):\n ovdebug_reference.check([1])\n ovdebug_reference.check([2])"

    result = project(source, "--ovdebug-update")

    result.assert_outcomes(failed=1)
    assert "Give each check its own name" in result.stdout.str()


@pytest.mark.slow
def test_a_run_fails_on_each_kind_of_regression(project, pytester, models):
    regressions = {
        "weights": ({"model": models["int4"]}, "first: step 0 model.layers.0: MISMATCH"),
        "short": ({"steps": 2}, "Steps only in expected: 2"),
        "layers": ({"taps": "model.layers.0"}, "only in expected: model.layers.1"),
        "second": ({"prompts": ("Why", "Count")}, "In generation 1"),
        "fewer": ({"prompts": ("Why",)}, "generations is 1, but the reference has 2"),
        "nothing": ({"prompts": ()}, "Nothing was recorded"),
        "new": ({}, "Run pytest --ovdebug-update to write it"),
    }

    def run(changes, *flags):
        return project(RUN_TESTS.format(fp32=models["fp32"], changes=changes), *flags)

    first = {name: {} for name in regressions if name != "new"} | {"same": {"steps": 5}}
    run(first, "--ovdebug-update").assert_outcomes(passed=7)
    # These two fail, and so must leave their references as they were.
    updated = run({"same": {}, "short": {"nan": True}, "fewer": {"prompts": ("Why", "")}}, "--ovdebug-update")
    updated.assert_outcomes(passed=1, failed=2)
    updated.stdout.fnmatch_lines(["*'model.layers.1' at step 0 has NaN*", "*wrote 1 reference and*"])
    references = stored(pytester)

    result = run({name: change for name, (change, _) in regressions.items()} | {"same": {}})

    result.assert_outcomes(passed=1, failed=7)
    sections = re.split(r"_+ test_run\[(\w+)\] _+", result.stdout.str())
    for name, text in zip(sections[1::2], sections[2::2], strict=True):
        assert regressions.pop(name)[1] in text
    assert not regressions
    assert stored(pytester) == references


def test_a_test_run_that_does_not_use_it_loads_nothing_more(project):
    result = project("""
        import sys

        def test_modules():
            ours = {name for name in sys.modules if name.startswith(("ovdebug", "numpy", "openvino", "torch"))}
            assert ours == {"ovdebug", "ovdebug.display", "ovdebug.pytest_plugin"}
    """)

    result.assert_outcomes(passed=1)
    assert "ovdebug wrote" not in result.stdout.str()
    assert PLUGIN[1] in tomli.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pytest11"]
