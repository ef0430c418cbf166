"""`--help` and `explain`."""

import re

import pytest
import typer
from typer.testing import CliRunner

from ovdebug.cli import app
from ovdebug.report.causes import CAUSES
from tests.commands import assert_refused, ovdebug, strict_json

COMMANDS = typer.main.get_command(app).commands


def printed(*arguments):
    done = CliRunner().invoke(app, arguments, terminal_width=80)
    assert done.exit_code == 0, done.output
    return done.output


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_fits_a_screen_and_names_every_flag(name):
    text, options = printed(name, "--help"), [one for one in COMMANDS[name].params if one.opts[0].startswith("-")]
    assert len(text.splitlines()) <= 32 and max(map(len, text.splitlines())) <= 80
    assert [one.opts for one in options if not {*one.opts, *one.secondary_opts} & {*text.split()}] == []
    whole = printed(name, "--help-all") if "--help-all" in text else text
    assert [one.opts for one in options if re.sub(r"\s", "", one.help) not in re.sub(r"\s", "", whole)] == []


@pytest.mark.parametrize(("typed", "cause"), [(["Near", "tie"], "near-tie"), (["pipeline,"], "pipeline")])
def test_a_cause_is_explained_however_it_is_typed(typed, cause):
    text = " ".join(printed("explain", *typed).split())
    assert text.startswith(f"{cause}: {CAUSES[cause].meaning}")
    assert CAUSES[cause].confirmed_by in text and CAUSES[cause].what_to_do in text


@pytest.mark.portable
def test_explain_lists_the_causes_knows_terms_and_suggests_the_nearest():
    assert all(name in ovdebug("explain").stdout for name in ["incomplete", *CAUSES][::8])
    assert strict_json(ovdebug("explain", "KL", "--json"))["name"] == "mean KL"
    assert_refused(ovdebug("explain", "overflwo"), "'overflwo'", "Closest: overflow")
