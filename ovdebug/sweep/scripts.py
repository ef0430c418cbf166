"""A failure as a script for plain GenAI, which exits with 1 for as long as the fault is there."""

import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.quick import Aspect, Failure, QuickCheck
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.experiments.data import Call, Native, Setup
from ovdebug.experiments.reviving import STREAMER
from ovdebug.files import write_text
from ovdebug.kinds.judge import BACKEND
from ovdebug.kinds.staged.judge import StagedJudge, StagedRequest
from ovdebug.kinds.symptoms import Broken, Promise, Sign
from ovdebug.kinds.text.judge import TextJudge
from ovdebug.kinds.text.requests import SPECULATION, Request
from ovdebug.models.pipelines import EMBEDDING, IMAGE, RERANK, SPEECH, TEXT, VISION_LANGUAGE
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.text import visible
from ovdebug.tokens.chat import Chat

_START = """import sys
from pathlib import Path

import numpy as np
import openvino as ov
import openvino_genai as genai

HERE = Path(__file__).parent
MODEL = sys.argv[1] if sys.argv[1:] else {model!a}
"""
_CONFIGURED = """

def configured(config, **fields):
    for name, value in fields.items():
        setattr(config, name, value)
    return config

"""
# How each pipeline's result is read.
_READ = {
    **dict.fromkeys((VISION_LANGUAGE, SPEECH), "{}.texts[0]"),
    EMBEDDING: "np.array({})",
    RERANK: "np.array(sorted({}))[:, 1]",
    IMAGE: "np.array({}.data, float)",
}
# The arguments that are given by position.
_POSITIONAL = ("inputs", "prompt", "samples", "query", "texts")
_WIDTH = 116
_TOLERANCE = 0.01


def write_script(path: Path, run: QuickCheck, failure: Failure, finding: Finding, result: Diagnosis | None) -> None:
    """The last call of the run is the one that fails. Pictures and sounds are saved beside the script."""
    source, setup = _Source(path.parent), run.setup
    *before, last = run.workload.calls
    if not last.gives_result:
        *before, last = run.workload.calls[: run.workload.asking[-1] + 1]
    lines = [source.build("pipe", setup), *(source.call("pipe", setup.kind, one) for one in before)]
    lines += [f"got = {source.result('pipe', setup.kind, last, failure.row)}", 'print("got:   ", ascii(got))']
    lines += _ending(source, run, failure, finding, result)
    about = f"{finding.summary[:1].upper()}{finding.summary[1:]}. {finding.advice.partition('Report it')[0]}"
    comment = textwrap.wrap(visible(about), _WIDTH, initial_indent="# ", subsequent_indent="# ")
    model = Path(setup.model)
    start = _START.format(model=str(model.parent if model.suffix == ".xml" else model))
    usage = "# Exits with 1 while the fault is there. An argument gives another model."
    write_text(path, "\n".join([*comment, usage, start + "".join(source.definitions.values()), *lines, ""]))


def _ending(
    source: "_Source", run: QuickCheck, failure: Failure, finding: Finding, result: Diagnosis | None
) -> list[str]:
    if not run.asked or (failure.symptom and failure.symptom.sign in (Sign.CRASH, Sign.ERROR)):
        return []
    request = next(one for one in run.asked if (one.call, one.row) == (failure.call, failure.row))
    if (
        failure.broken
        and isinstance(request, Request)
        and (lines := _of_a_promise(source, failure.broken, run, request))
    ):
        return lines
    if control := _control(run, request, failure, finding, result):
        setup, call, about = control
        wanted = source.result("plain", setup.kind, call, 0)
        inputs = (one.arguments.get("inputs") for one in (run.workload.calls[request.place], call))
        if [isinstance(one, np.ndarray) for one in inputs] == [False, True]:
            wanted = f"plain.get_tokenizer().decode({wanted})"
        differs = "got != wanted"
        if setup.kind in (EMBEDDING, RERANK, IMAGE):
            differs = f"not np.linalg.norm(got - wanted) <= {_TOLERANCE} * np.linalg.norm(wanted)"
        lines = ["", f"# {about}", "del pipe", source.build("plain", setup), f"wanted = {wanted}"]
        return [*lines, 'print("wanted:", ascii(wanted))', f"sys.exit(1 if {differs} else 0)"]
    lines = [
        "",
        "# No other call of GenAI's gives what is right here. `ovdebug diagnose` has judged this result wrong.",
    ]
    if isinstance(request, Request) and request.answer:
        is_ids = isinstance(request.prompt, list)
        known = request.answer.tokens if is_ids else request.answer.text
        if result and result.expected and not request.is_sampled:
            lines.append(f'print("wanted:", ascii({[*result.expected.tokens] if is_ids else result.expected.text!a}))')
        return [*lines, f"sys.exit(1 if got == {known!a} else 0)"]
    assert isinstance(request, StagedRequest)
    if (values := request.outcome.values) is None:
        return [*lines, f"sys.exit(1 if got == {request.outcome.text!a} else 0)"]
    return [*lines, f"sys.exit(1 if np.allclose(got, {source.file(values)}, {_TOLERANCE}, {_TOLERANCE}) else 0)"]


def _of_a_promise(source: "_Source", broken: Broken, run: QuickCheck, request: Request) -> list[str]:
    """Return the lines that hold a reply against its own settings, for the promises that plain Python can check."""
    is_ids = isinstance(request.prompt, list)
    text = "pipe.get_tokenizer().decode(got)" if is_ids else "got"
    if broken.promise in (Promise.STOP_STRING_KEPT, Promise.PAST_STOP_STRING):
        kept = f"{text}.partition({broken.values['stop']!a})"
        return [f"sys.exit(1 if {kept}[{1 if broken.promise == Promise.STOP_STRING_KEPT else 2}] else 0)"]
    if broken.promise == Promise.STREAMED:
        return ['print("streamed:", ascii("".join(chunks)))', f'sys.exit(1 if "".join(chunks) != {text} else 0)']
    if broken.promise == Promise.NGRAM and is_ids and broken.values["size"] == 1:
        return [f"sys.exit(1 if len(got) > len(set(got) - set({source.value(request.prompt)})) else 0)"]
    return []


def _control(
    run: QuickCheck, request: Any, failure: Failure, finding: Finding, result: Diagnosis | None
) -> tuple[Setup, Call, str] | None:
    """Return the call of GenAI's that gives what the failing one should, if there is one."""
    about = "The same request alone, on the CPU in f32, with every optional feature off."
    if isinstance(run.judge, StagedJudge):
        is_plain = failure.symptom and not (failure.broken or request.in_chat)
        return (run.judge.kind.baseline(run.setup), request.given, about) if is_plain else None
    assert isinstance(run.judge, TextJudge) and isinstance(request, Request)
    is_text = isinstance(request.prompt, str)
    inputs, adapters = request.prompt if is_text else np.array([run.judge.baseline.ids(request)]), request.adapters
    if finding.cause == "input" and result and result.expected:
        inputs, about = np.array([result.expected.prompt_ids]), "The same with the ids that the prompt should have."
    elif adapters and failure.aspect == Aspect.ADAPTERS and (alphas := (finding.fix or {}).get("adapters")):
        adapters = adapters.changed(adapters=[{"path": path, "alpha": alpha} for path, alpha in alphas.items()])
        about = "The same with the scale that the adapter was made for."
    elif (
        not failure.symptom
        or finding.origin in ("export", "compression")
        or (request.is_sampled and request.settings["top_k"] != 1)
        or failure.broken
    ):
        return None
    setup = Setup(TEXT, run.setup.model, "CPU", FULL_PRECISION | {BACKEND: "SDPA"}).changed(adapters=adapters)
    dropped = dict.fromkeys((*SPECULATION, "adapters", "streamer"))
    return setup, run.workload.calls[request.place].changed(inputs=inputs, **dropped), about


@dataclass(eq=False)
class _Source:
    """Python's text for plain data. Every text goes through `ascii`, so none can become code."""

    folder: Path
    # What the expressions need to be defined before.
    definitions: dict[str, str] = field(default_factory=dict)
    _files: list[np.ndarray] = field(default_factory=list)

    def build(self, name: str, setup: Setup) -> str:
        limits = {k: int(x) for k, x in setup.properties.items() if k in ("MAX_PROMPT_LEN", "MIN_RESPONSE_LEN")}
        properties, exact = setup.properties | limits, setup.properties.items() >= FULL_PRECISION.items()
        if exact:
            self.definitions["F32"] = f"F32 = {FULL_PRECISION!a}\n"
            properties = {key: value for key, value in properties.items() if key not in FULL_PRECISION}
        if isinstance(pooling := properties.get("pooling_type"), str):
            properties["pooling_type"] = Native("TextEmbeddingPipeline.PoolingType", {"name": pooling})
        given = ["MODEL", ascii(setup.device), *self._keywords(properties), *["**F32"] * exact]
        return _invoked(f"{name} = genai.{setup.kind}", given)

    def call(self, name: str, kind: str, call: Call) -> str:
        given, first = dict(call.arguments), []
        if "images" in given:
            given["images"] = [one[None] for one in given["images"]]
        for key in (key for key in _POSITIONAL if key in given):
            value = given.pop(key)
            value = value[0] if call.method == "embed_query" else value
            first.append(f"{self.file(value)}.tolist()" if key == "samples" else self.value(value))
        return _invoked(f"{name}.{call.method}", [*first, *self._keywords(given)])

    def result(self, name: str, kind: str, call: Call, row: int) -> str:
        inputs = call.arguments.get("inputs")
        read = (
            "str({})"
            if isinstance(inputs, str)
            else f"{{}}.{'tokens' if isinstance(inputs, np.ndarray) else 'texts'}[{row}]"
        )
        return _READ.get(kind, read).format(self.call(name, kind, call))

    def file(self, values: np.ndarray) -> str:
        if (number := next((n for n, x in enumerate(self._files) if np.array_equal(x, values)), None)) is None:
            number = len(self._files)
            self._files.append(values)
            np.save(self.folder / f"values-{number}.npy", values)
        return f'np.load(HERE / "values-{number}.npy")'

    def value(self, value: Any) -> str:
        match value:
            case np.ndarray() if value.dtype.kind == "i":
                return f"ov.Tensor(np.array([{self.value(value[0].tolist())}], np.int64))"
            case np.ndarray():
                return f"ov.Tensor({self.file(value)})"
            case list() if len(value) > 8 and all(isinstance(one, int) for one in value):
                name = f"IDS_{sum(key.startswith('[') for key in self.definitions)}"
                rows = textwrap.fill(str(value)[1:-1], _WIDTH, initial_indent="    ", subsequent_indent="    ")
                return self.definitions.setdefault(str(value), f"{name} = [\n{rows}\n]\n").partition(" ")[0]
            case list():
                return f"[{', '.join(map(self.value, value))}]"
            case Chat():
                return f"genai.ChatHistory({value.messages!a})"
            case Native():
                return self._object(value)
        return "sys.maxsize" if value == sys.maxsize else ascii(value)

    def _object(self, value: Native) -> str:
        fields = value.fields
        if value.type == STREAMER and "status" in fields:
            return f"lambda text: genai.StreamingStatus.{fields['status']}"
        if value.type == STREAMER:
            self.definitions[STREAMER] = "chunks = []\n"
            return "chunks.append"
        if value.type == "draft_model":
            given = [self._path(fields["model"]), ascii(fields["device"]), *self._keywords(fields["properties"])]
            return f"genai.draft_model({', '.join(given)})"
        if value.type == "AdapterConfig":
            pairs = (f"({self._adapter(one['path'])}, {one['alpha']})" for one in fields["adapters"])
            return f"genai.AdapterConfig([{', '.join(pairs)}])" if fields["adapters"] else "genai.AdapterConfig()"
        if [*fields] == ["name"]:
            return f"genai.{value.type}.{fields['name']}"
        self.definitions["configured"] = _CONFIGURED
        return f"configured({', '.join([f'genai.{value.type}()', *self._keywords(fields)])})"

    def _adapter(self, path: str) -> str:
        name = f"ADAPTER_{sum(one.startswith('ADAPTER') for one in self.definitions.values())}"
        return self.definitions.setdefault(path, f"{name} = genai.Adapter({self._path(path)})\n").partition(" ")[0]

    def _path(self, path: str) -> str:
        """What lies beside the findings is found wherever those are moved."""
        is_beside = Path(path).is_relative_to(self.folder.parent)
        return f"HERE.parent / {Path(path).relative_to(self.folder.parent).as_posix()!a}" if is_beside else ascii(path)

    def _keywords(self, values: dict[str, Any]) -> list[str]:
        return [
            f"{key}={self.value(x)}" if key.isascii() and key.isidentifier() else f"**{{{key!a}: {self.value(x)}}}"
            for key, x in values.items()
        ]


def _invoked(start: str, arguments: list[str]) -> str:
    line = f"{start}({', '.join(arguments)})"
    return line if len(line) <= _WIDTH - 6 else f"{start}(\n" + "".join(f"    {one},\n" for one in arguments) + ")"
