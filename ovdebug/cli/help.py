"""`--help` that fits a screen: a command's rare flags are only named, in groups, and `--help-all` describes them."""

import textwrap
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from ovdebug.report.console import show_text

_GROUPS = {
    "Other inputs": "--prompts --system --messages --batch --sweep --reply-file --no-chat-template --generation "
    "--image --audio --document --seed --input --fit --pad",
    "How the model runs": "--weights --backend --pipeline --prefix-caching --verify --transformers --emulate "
    "--portable --release --python --trust-remote-code",
    "What is compared": "--call --model --thorough --max-kl --partial --rtol --atol --map --assign --stop-on-nan "
    "--features --skip",
    "What is written": "--bundle --private --junit --save --steps --statistics-only --overwrite --top",
}
_GROUP_OF = {flag: title for title, flags in _GROUPS.items() for flag in flags.split()}


def _show_all(context: typer.Context, is_asked: bool) -> None:
    if is_asked:
        context.meta[__name__] = True
        show_text(context.get_help())
        raise typer.Exit


# Only a command with this option has groups.
HelpAll = Annotated[bool, typer.Option("--help-all", callback=_show_all, is_eager=True, help="Describe every flag.")]


class GroupedCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[Any]] = {title: [] for title in ("Arguments", "Options", *_GROUPS)}
        groups = _GROUP_OF if any(one.name == "help_all" for one in self.params) else {}
        for one in self.get_params(ctx):
            sections[groups.get(flag_of(one), "Options") if isinstance(one, TyperOption) else "Arguments"].append(one)
        is_whole, named = ctx.meta.get(__name__), []
        for title, parameters in sections.items():
            if parameters and title in _GROUPS and not is_whole:
                named.append((title, " ".join(map(flag_of, parameters))))
            elif parameters:
                with formatter.section(title):
                    formatter.write_dl([one.get_help_record(ctx) for one in parameters], col_max=24)
        if named:
            with formatter.section("More options, which --help-all describes"):
                # The formatter would break a flag at its hyphens.
                formatter.write_dl([(title, _in_lines(flags, formatter.width - 24)) for title, flags in named])


def flag_of(parameter: Any) -> str:
    return str(max([*parameter.opts, *parameter.secondary_opts], key=len))


def _in_lines(flags: str, width: int) -> str:
    return "\b\n" + textwrap.fill(flags, width, break_on_hyphens=False)
