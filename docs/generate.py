"""Rewrite the generated parts of the manual, from `--help`, the public names and `explain`: python docs/generate.py.

A part stands between `<!-- generated: NAME -->` and `<!-- end -->`, where NAME is a function below.
"""

import inspect
import re
from pathlib import Path

import typer

import ovdebug
from ovdebug.cli import app
from ovdebug.cli.help import flag_of
from ovdebug.report.causes import CAUSES
from ovdebug.report.glossary import TERMS

DOCS = Path(__file__).parent
# Of a function with more parameters, the manual shows only the first.
MOST_PARAMETERS = 8


def options_of(command) -> list:
    return [one for one in command.params if one.param_type_name == "option" and one.name != "help_all"]


def commands() -> list[str]:
    lines = []
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [one.metavar or one.name.upper() for one in command.params if one.param_type_name == "argument"]
        flags = " ".join(map(flag_of, options_of(command)))
        lines.append(f"- **`{' '.join([name, *arguments])}`** {command.help.splitlines()[0]} `{flags}`")
    return lines


def flags() -> list[str]:
    """A flag whose help differs between commands has each."""
    helps: dict[str, dict[str, list[str]]] = {}
    usages = {}
    for name, command in typer.main.get_command(app).commands.items():
        for one in options_of(command):
            others = [f"{flag}," for flag in one.opts if flag != flag_of(one)]
            usages.setdefault(flag_of(one), " ".join([*others, flag_of(one), *filter(None, [one.metavar])]))
            helps.setdefault(flag_of(one), {}).setdefault(one.help, []).append(name)
    lines = []
    for flag, texts in sorted(helps.items()):
        usual, *others = texts
        said = [usual, *(f"For `{'`, `'.join(texts[text])}`: {text}" for text in others)]
        lines.append(f"- `{usages[flag]}` {' '.join(said)}")
    return lines


def names() -> list[str]:
    lines = []
    for name in sorted(ovdebug.__all__, key=lambda name: getattr(ovdebug, name).__module__):
        value = getattr(ovdebug, name)
        about = " ".join(inspect.getdoc(value).partition("\n\n")[0].split())
        lines.append(f"- `{name}{parameters_of(value)}` {re.split(r'(?<=[.]) (?=[A-Z`])', about)[0]}")
    return lines


def parameters_of(value) -> str:
    if inspect.isclass(value) and (issubclass(value, BaseException) or value in (ovdebug.Event, ovdebug.Comparison)):
        return ""
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    shown = [
        stars.get(one.kind, "") + one.name + "=" * (one.default is not one.empty)
        for one in inspect.signature(value).parameters.values()
        if one.name != "progress"
    ]
    return f"({', '.join(shown if len(shown) <= MOST_PARAMETERS else [*shown[:3], '...'])})"


def causes() -> list[str]:
    return [f"- `{name}`: {one.meaning}" for name, one in CAUSES.items()]


def terms() -> list[str]:
    return [f"- **{term}**: {meaning}." for term, meaning in TERMS.items()]


def generated(page: str) -> str:
    def part(match: re.Match) -> str:
        return "\n".join([f"<!-- generated: {match[1]} -->", *globals()[match[1]](), "<!-- end -->"])

    return re.sub(r"<!-- generated: (\w+) -->.*?<!-- end -->", part, page, flags=re.DOTALL)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(generated(path.read_text("utf-8")), "utf-8")
