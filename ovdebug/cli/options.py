"""Options that several commands share, and their parsing."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ovdebug.cli.pages import check_path
from ovdebug.errors import OvdebugError
from ovdebug.files import read_text

if TYPE_CHECKING:
    from ovdebug.tokens.chat import Chat

_GENAI_PROPERTIES = ("scheduler_config", "prompt_lookup", "adapters", "draft_model")


def _trust(is_asked: bool, context: typer.Context) -> bool:
    from ovdebug.releases.processes import trusting

    context.with_resource(trusting(is_asked))
    return is_asked


Trust = Annotated[
    bool, typer.Option("--trust-remote-code", callback=_trust, help="Let an original model run its own Python code.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="An exported folder, an .xml, or a Hugging Face id.")]
Weights = Annotated[
    str | None,
    typer.Option(metavar="FORMAT", help="How to export a Hugging Face id: fp32 (default), fp16, int8, int4."),
]
Prompt = Annotated[str | None, typer.Option("--prompt", "-p", metavar="TEXT", help="The prompt.")]
Reference = Annotated[
    str | None,
    typer.Option(
        metavar="REF",
        help="The original model (an id or a folder), another export, or a trace.",
    ),
]
Device = Annotated[str, typer.Option("--device", "-d", metavar="DEVICE", help="CPU, GPU or NPU.")]
Property = Annotated[
    list[str] | None, typer.Option("--property", metavar="NAME=VALUE", help="A property for OpenVINO. Repeatable.")
]
Inputs = Annotated[
    list[str] | None, typer.Option("--input", metavar="NAME=FILE", help="An input of any IR. Repeatable.")
]
Images = Annotated[
    list[Path] | None, typer.Option("--image", metavar="FILE", help="A picture for the prompt. Repeatable.")
]
Audio = Annotated[Path | None, typer.Option(metavar="FILE", help="A sound for Whisper.")]
Documents = Annotated[
    list[str] | None, typer.Option("--document", metavar="TEXT", help="A text to embed or to rank. Repeatable.")
]
Generation = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUE", help="An argument that you give to generate. Repeatable.")
]
Seed = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="The seed of a picture's noise. Default: GenAI's, 42.")
]
Backend = Annotated[str | None, typer.Option(metavar="PA|SDPA", help="The pipeline's attention. Default: GenAI's.")]
MaxNewTokens = Annotated[
    int, typer.Option("--max-new-tokens", "-n", min=1, metavar="N", help="Generate at most N tokens.")
]
ChatTemplate = Annotated[
    bool, typer.Option("--chat-template/--no-chat-template", help="Whether the prompt gets the chat template.")
]
Portable = Annotated[
    bool, typer.Option("--portable", help="On the CPU, read layers in the way that a GPU or an NPU needs.")
]
Emulate = Annotated[str | None, typer.Option(metavar="f16|bf16", help="Round each module's output to this type.")]
Release = Annotated[
    str | None, typer.Option(metavar="VERSION", help="Run under this release, such as 2025.2. It is installed once.")
]
Python = Annotated[Path | None, typer.Option(metavar="PATH", help="Run under this interpreter's OpenVINO.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", callback=check_path, help="Also write an HTML report.")]
Rtol = Annotated[float | None, typer.Option(metavar="X", help="Relative tolerance. The default follows the type.")]
Atol = Annotated[float | None, typer.Option(metavar="X", help="Absolute tolerance. The default follows the type.")]
Partial = Annotated[bool, typer.Option("--partial", help="Exit with 0 although not all was compared.")]
Dtype = Annotated[str | None, typer.Option(metavar="TYPE", help="Element type of a file that has none: f32, bf16, u4.")]
Shape = Annotated[str | None, typer.Option(metavar="DIMS", help="Shape of a file that has none: 1,5,576.")]
Layout = Annotated[
    str | None, typer.Option(metavar="AXES", help="Stored order of the axes, fastest first: 0,1 is column-major.")
]
NameMap = Annotated[
    list[str] | None,
    typer.Option(
        "--map",
        metavar="OURS=THEIRS",
        help="Pair a name with the reference's, or give a JSON file of pairs.",
    ),
]


def parse_pairs(items: list[str] | None, flag: str) -> dict[str, str]:
    """Parse the NAME=VALUE arguments of a flag."""
    pairs: dict[str, str] = {}
    for item in items or []:
        name, equals, value = item.partition("=")
        if not equals or not name.strip():
            raise OvdebugError(f"{flag} takes NAME=VALUE, not {item!r}.")
        if pairs.setdefault(name.strip(), value.strip()) != value.strip():
            raise OvdebugError(f"{flag} gives {name} twice, with different values. Keep one.")
    return pairs


def parse_inputs(items: list[str] | None) -> list[dict[str, str]]:
    """Return the inputs of each inference. A name that is given once has that value in all of them."""
    files: dict[str, list[str]] = {}
    for item in items or []:
        [(name, file)] = parse_pairs([item], "--input").items()
        files.setdefault(name, []).append(file)
    count = max(map(len, files.values()), default=0)
    if odd := next((name for name, own in files.items() if len(own) not in (1, count)), None):
        raise OvdebugError(
            f"--input gives {odd} {len(files[odd])} times, for {count} inferences. Give it for each, or once."
        )
    return [{name: own[min(step, len(own) - 1)] for name, own in files.items()} for step in range(count)]


def parse_name_map(items: list[str] | None) -> dict[str, str]:
    """Parse --map arguments, each a pair or a JSON file of pairs."""
    names = parse_pairs([item for item in items or [] if "=" in item], "--map")
    for path in (item for item in items or [] if "=" not in item):
        try:
            names |= {str(ours): str(theirs) for ours, theirs in json.loads(read_text(path)).items()}
        except (OvdebugError, ValueError, AttributeError) as error:
            raise OvdebugError(f"--map takes OURS=THEIRS or a file with a JSON object, not {path}: {error}") from error
    return names


def parse_shape(text: str | None) -> tuple[int, ...] | None:
    """Parse `1,5,576`, `[1, 5, 576]` or `1x5x576`."""
    if text is None:
        return None
    words = re.findall(r"[^\s,x\[\]()]+", text)
    if not all(re.fullmatch(r"[0-9]+|-1", word) for word in words):
        raise OvdebugError(f"--shape takes whole numbers such as 1,5,576, not {text!r}.")
    return tuple(map(int, words))


def parse_layout(text: str | None) -> tuple[int, ...] | None:
    """Parse `0,2,1` or `{0, 2, 1}`."""
    if text is None:
        return None
    words = re.findall(r"[^\s,\[\](){}]+", text)
    if not all(re.fullmatch(r"[0-9]{1,2}", word) for word in words):
        raise OvdebugError(f"--layout takes the numbers of the axes, the fastest first, such as 0,2,1, not {text!r}.")
    return tuple(map(int, words))


def refuse_file_options(*given: str | None) -> None:
    """Refuse --dtype, --shape and --layout where there are many tensors, rather than ignore them."""
    if any(option is not None for option in given):
        raise OvdebugError("--dtype, --shape and --layout describe one tensor. Give its file, and --name if need be.")


def parse_steps(text: str | None) -> range | None:
    """Parse `3`, `2-5` (both ends included) or `2-`."""
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]+)(-([0-9]*))?", text.strip())
    if match is None or (match[3] and int(match[3]) < int(match[1])):
        raise OvdebugError(f"--steps takes a step or a range, such as 3, 2-5 or 2-, not {text!r}.")
    return range(int(match[1]), int(match[3] or 2**62 if match[2] else match[1]) + 1)


def parse_properties(items: list[str] | None, backend: str | None = None) -> dict[str, Any]:
    """Parse --property arguments. `scheduler_config.FIELD=VALUE` fills a SchedulerConfig."""
    from ovdebug.models.pipelines import EMBEDDING_SETTINGS, INSTRUCTIONS

    properties: dict[str, Any] = dict(parse_pairs(items, "--property"))
    if backend and properties.setdefault("ATTENTION_BACKEND", backend.upper()) != backend.upper():
        raise OvdebugError("--backend and the property ATTENTION_BACKEND differ. Keep one.")
    for key in [key for key in properties if key.startswith("scheduler_config.")]:
        from openvino_genai import SchedulerConfig

        config, value = properties.setdefault("scheduler_config", SchedulerConfig()), properties.pop(key)
        try:
            setattr(config, key.partition(".")[2], parse_value(value))
        except (AttributeError, TypeError) as error:
            raise OvdebugError(f"GenAI's SchedulerConfig does not take {key}={value}. Check both.") from error
    if "prompt_lookup" in properties:
        properties["prompt_lookup"] = bool(parse_value(properties["prompt_lookup"]))
    properties |= {key: parse_value(value) for key, value in properties.items() if key in EMBEDDING_SETTINGS}
    if unknown := [
        k for k in properties if k.islower() and k not in (*_GENAI_PROPERTIES, *EMBEDDING_SETTINGS, *INSTRUCTIONS)
    ]:
        raise OvdebugError(f"OpenVINO has no property {unknown[0]!r}. Its names are upper case: KV_CACHE_PRECISION.")
    return properties


def parse_generation(items: list[str] | None, seed: int | None) -> dict[str, Any]:
    arguments = {key: parse_value(value) for key, value in parse_pairs(items, "--generation").items()}
    return arguments | ({} if seed is None else {"rng_seed": seed})


def parse_value(text: str) -> Any:
    """Read a number, a list, true or false as such, and anything else as text."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def parse_numbers(text: str, flag: str) -> list[int]:
    """Parse whole numbers that are separated by commas or spaces."""
    words = re.findall(r"[^\s,\[\]]+", text)
    if not words or not all(re.fullmatch(r"-?[0-9]{1,30}", word) for word in words):
        raise OvdebugError(f"{flag} takes whole numbers such as 64,256, not {text!r}.")
    return [int(word) for word in words]


def read_prompts(path: Path) -> list[str]:
    """Read one prompt a line, skipping blank lines."""
    if not (prompts := [line.strip() for line in read_text(path).split("\n") if line.strip()]):
        raise OvdebugError(f"{path} holds no prompt. Write one a line.")
    return prompts


def read_messages(path: Path) -> "Chat":
    from ovdebug.tokens.chat import Chat

    text = read_text(path)
    try:
        return Chat.of(json.loads(text))
    except ValueError as error:
        raise OvdebugError(f'{path} is not JSON: {error}. Write [{{"role": "user", "content": "Hi"}}].') from error
    except OvdebugError as error:
        raise OvdebugError(f"{path} is not a conversation. {error}") from error
