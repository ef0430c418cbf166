"""`--without-torch`: where torch is not installed, a test that has failed for want of it counts as skipped.

One that is marked `portable` needs none, and is not excused.
"""

import re

import pytest

_WANTED = re.compile(r"`hf` extra|No module named '(torch|transformers|nncf|optimum|diffusers)\b")


def pytest_addoption(parser):
    parser.addoption("--without-torch", action="store_true", help="skip the tests that need the `hf` extra")


def _excused(config, report, place):
    said = f"{report.longreprtext}\n{getattr(report, 'caplog', '')}"
    # The traceback quotes the test's own code too. What was raised or printed is in the other lines.
    told = "\n".join(line for line in said.splitlines() if not line.startswith((" ", ">")))
    if config.getoption("--without-torch") and report.failed and _WANTED.search(told):
        report.outcome, report.longrepr = "skipped", (str(place), 0, "Skipped: needs torch")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("portable") else _excused(item.config, report, item.path)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _excused(collector.config, (yield), collector.path)
