"""The manual is short, current and in plain words, and the tutorial works as it is written."""

import re
import runpy
import shlex
import shutil
from dataclasses import fields
from typing import get_args

import pytest

from ovdebug.checks.causes import Cause, Origin
from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.proof import Proof
from ovdebug.diagnosis.result import Diagnosis, Reply
from ovdebug.report.causes import CAUSES, ORIGINS
from tests.commands import ROOT, ovdebug

MANUAL = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
PAGES = MANUAL | {ROOT / name: (ROOT / name).read_text("utf-8") for name in ("SKILL.md", "CHANGELOG.md")}
# `mended` is a key of the JSON.
PRIVATE = re.compile(r"(?<![a-z])(plainest|rungs?|ladder|twins?|mend(s|ing)?|(re)?paint\w*|inquiry)(?![a-z])")


def shown_in(page):
    """Return each command of a page's console blocks, with the output that is shown for it."""
    blocks = re.findall(r"```console\n(.*?)```", PAGES[ROOT / page], re.DOTALL)
    found = (
        one for block in blocks for one in re.findall(r"^\$ ovdebug (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE)
    )
    return [(shlex.split(command), output) for command, output in found]


def test_the_manual_is_short():
    assert sum(len(text.split()) for text in MANUAL.values()) <= 14_000
    assert len(MANUAL[ROOT / "README.md"].splitlines()) <= 120


def test_the_generated_parts_are_current():
    generated = runpy.run_path(str(ROOT / "docs" / "generate.py"))["generated"]
    assert [path.name for path, text in MANUAL.items() if generated(text) != text] == [], "run docs/generate.py"


def test_every_link_leads_somewhere_and_every_page_is_linked():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", PAGES[path], re.MULTILINE)
        return {re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings}

    links = [
        ((path.parent / name).resolve() if name else path, anchor)
        for path, text in PAGES.items()
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text)
    ]
    assert [(to, anchor) for to, anchor in links if not to.exists() or (anchor and anchor not in anchors(to))] == []
    assert {*PAGES} - {to for to, _ in links} == set()


def test_no_private_word_is_left():
    code = {path: path.read_text("utf-8") for top in ("ovdebug", "samples") for path in (ROOT / top).rglob("*.py")}
    found = {path.name: PRIVATE.findall(f"{path.stem} {text}".lower()) for path, text in (MANUAL | code).items()}
    assert {name: words for name, words in found.items() if words} == {}


@pytest.mark.parametrize("result", [Diagnosis, Finding, Reply, Proof])
def test_every_key_of_the_json_is_documented(result):
    page = MANUAL[ROOT / "docs" / "json.md"]
    assert [one.name for one in fields(result) if one.repr and f"`{one.name}`" not in page] == []


def test_every_cause_and_origin_is_explained():
    assert ({*CAUSES}, {*ORIGINS}) == ({*get_args(Cause)}, {*get_args(Origin)})


def test_the_tutorial_goes_from_a_real_fault_to_a_healthy_script(tmp_path):
    def steady_lines(text):
        """The wrong replies and the figures vary with the processor."""
        varying = (
            "with the adapter:",
            "without it:       '\\",
            "  your reply",
            "  - Token 0",
            "    0.",
            "  They differ",
            "...",
        )
        return [line for line in text.splitlines() if line and not line.startswith(varying)]

    def follow(command, shown, status):
        done = ovdebug(*command, cwd=tmp_path)
        assert done.returncode == status, done.stdout
        assert steady_lines(shown) == [line for line in done.stdout.splitlines() if line in steady_lines(shown)]
        return done.stdout

    script = shutil.copytree(ROOT / "samples", tmp_path / "samples") / "change_adapter.py"
    capture, diagnose, capture_again, diagnose_again = shown_in("docs/tutorial.md")
    assert "Paris" not in follow(*capture, 0)
    report = follow(*diagnose, 1)
    assert {*steady_lines(shown_in("README.md")[0][1])} <= {*report.splitlines()}

    pasted = re.search(r"^import .*?^pipe = .*?$", report, re.DOTALL | re.MULTILINE)[0]
    (tmp_path / "fixed.py").write_text(re.sub(r"(?m)^pipe = .*$", lambda _: pasted, script.read_text("utf-8")), "utf-8")
    assert "The capital of France is Paris." in follow(*capture_again, 0)
    assert follow(*diagnose_again, 0).startswith("Healthy as far as checked")


def test_the_python_of_the_api_page_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    [code] = re.findall(r"```python\n(.*?)```", MANUAL[ROOT / "docs" / "api.md"], re.DOTALL)
    exec(code, {})
    assert "model.layers.11" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("page", ["export", "pipelines"])
def test_a_diagnosis_in_the_manual_starts_as_the_command_prints_it(page):
    """Figures and int4 tokens vary with the processor."""
    [(command, shown)] = shown_in(f"docs/{page}.md")
    assert ovdebug(*command).stdout.splitlines()[0] == shown.splitlines()[0]
