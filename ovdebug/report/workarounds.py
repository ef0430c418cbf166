"""A finding's workaround as lines of Python. The script's own values have names such as `model_path` and `pipe`."""

from pathlib import Path
from typing import Any

from ovdebug.diagnosis.calls.media import OtherRate, SwappedColours
from ovdebug.diagnosis.code.generation import OtherStopTokens, ShortLimit
from ovdebug.diagnosis.code.inputs import IdsPattern, InGenai, OtherIds
from ovdebug.diagnosis.code.template_file import JINJA, TemplateInUse
from ovdebug.diagnosis.compiling import OpenShapes
from ovdebug.diagnosis.elsewhere.loops import WronglyFed, WronglyRead
from ovdebug.diagnosis.findings import Finding
from ovdebug.experiments.data import IR, OPTIMUM, Native, Setup
from ovdebug.kinds.text.baseline import scheduler_of
from ovdebug.models.pipelines import EMBEDDING, SPEAKING, SPEECH, TEXT
from ovdebug.runners.media import SAMPLE_RATE
from ovdebug.subjects.replies import Slip
from ovdebug.sweep.python_source import PythonSource, as_genai_takes, is_name, keyword

_BATCHING, _SCHEDULER = "ContinuousBatchingPipeline", "scheduler_config"
# Programs that do not use GenAI's pipelines.
_OWN = (IR, OPTIMUM)
_SETS = ("stop_token_ids", "stop_strings")
_IMPORTS = {
    "json.loads(": "import json",
    "sys.maxsize": "import sys",
    "Path(": "from pathlib import Path",
    "librosa.load(": "import librosa",
    "ov.Core(": "import openvino as ov",
    " genai.": "import openvino_genai as genai",
    f" {OPTIMUM}.": f"from optimum.intel import {OPTIMUM}",
}
_AS_IDS = [
    "tokenizer = pipe.get_tokenizer()",
    "text = tokenizer.apply_chat_template(messages, add_generation_prompt=True)",
    "ids = tokenizer.encode(text, add_special_tokens=False)",
    "reply = tokenizer.decode(pipe.generate(ids, generation_config).tokens[0])",
]
_ONE_BY_ONE = {
    TEXT: "replies = [pipe.generate(prompt, generation_config) for prompt in prompts]",
    EMBEDDING: "vectors = [pipe.embed_documents([text])[0] for text in texts]",
    SPEAKING: "sounds = [pipe.generate(text).speeches[0].data.copy() for text in texts]  # keep your other arguments",
}
_SLIPS = {
    Slip.NOT_RESET: "request.reset_state()  # once before each prompt, not before each token",
    Slip.RIGHT_PADDING: "tokenizer.padding_side = 'left'",
}
_LONGEST_TEXT = 400
_python = PythonSource(Path())


def python_for(finding: Finding) -> tuple[str, ...]:
    """Return nothing for a workaround that was not seen to work, or that is no change to a script."""
    if finding.setup is None or not (finding.confirmed or finding.origin == "application"):
        return ()
    lines = [x for facts in (finding.facts, *finding.also) for x in _of_facts(facts, finding, finding.setup)]
    if not any(isinstance(facts, InGenai) for facts in finding.also):  # Its right ids are another tokenizer's.
        lines = lines or _of_fix(finding.fix or {}, finding.setup)
    return *(line for name, line in _IMPORTS.items() if any(name in one for one in lines)), *lines


def _of_facts(facts: object, finding: Finding, setup: Setup) -> list[str]:
    match facts:
        case OtherIds(IdsPattern.TEMPLATE_TWICE | IdsPattern.EXTRA_TEMPLATE, in_chat=False) if setup.kind not in _OWN:
            shortened = [f"prompt = prompt.removeprefix({facts.start!a})"] * bool(facts.start)
            return [*shortened, *_call(setup, {"apply_chat_template": False})]
        case TemplateInUse(right=Path() as path) if setup.kind not in _OWN:
            text = f"Path({str(path)!a}).read_text('utf-8-sig')"
            template = text if path.name == JINJA else f"json.loads({text})['chat_template']"
            return [f"template = {template}", "pipe.get_tokenizer().set_chat_template(template)"]
        case InGenai(text=str() as text) if len(text) <= _LONGEST_TEXT and setup.kind not in _OWN:
            leaving = ["pipe.finish_chat()  # a chat would apply the template again"] * finding.facts.in_chat
            return [*leaving, f"prompt = {text!a}", *_call(setup, {"apply_chat_template": False})]
        case OtherStopTokens(wanted=wanted) if finding.fix and wanted:
            return _call(setup, {"eos_token_id": min(wanted), "stop_token_ids": [*wanted], "ignore_eos": False})
        case ShortLimit() if finding.fix:
            return _call(setup, finding.fix["settings"])
        case SwappedColours():
            return ["pixels = pixels[..., ::-1].copy()  # from BGR to RGB"]
        case OtherRate():
            return [f"samples, _ = librosa.load(path, sr={SAMPLE_RATE})"]
        case WronglyFed() | WronglyRead() if facts.mistake.slip in _SLIPS:
            return [_SLIPS[facts.mistake.slip]]
        case OpenShapes():
            return [f"model.reshape({facts.shapes!a})  # before compile_model"]
    return []


def _of_fix(fix: dict[str, Any], setup: Setup) -> list[str]:
    match fix:
        case {"properties": changes}:
            return _build(setup, changes)
        case _ if setup.kind in _OWN:
            return []
        case {"generation": {"chat_template": str() as template}}:
            return [f"pipe.get_tokenizer().set_chat_template({template!a})"] * (len(template) <= _LONGEST_TEXT)
        case {"generation": changes}:
            return _call(setup, changes)
        case {"adapters": alphas}:
            pairs = ", ".join(f"(genai.Adapter({path!a}), {alpha:g})" for path, alpha in alphas.items())
            return [f"adapters = genai.AdapterConfig([{pairs}])  # give it as adapters="]
        case {"fresh_pipeline": True}:
            return ["# For each request:", *_build(setup, {})]
        case {"pipeline_per_adapter": True}:
            return ["# For each choice of adapters:", *_build(setup, {})]
        case {"batch": False} if setup.kind in _ONE_BY_ONE:
            return [_ONE_BY_ONE[setup.kind]]
        case {"inputs": "ids"} if setup.kind == TEXT:
            return _AS_IDS
    return []


def _build(setup: Setup, changes: dict[str, Any]) -> list[str]:
    """The script's own objects stand under their keywords' names."""
    lines, given = [], setup.properties | changes
    if fields := changes.get(_SCHEDULER):
        if _SCHEDULER not in setup.properties:
            # A new SchedulerConfig has other limits than the one that the pipeline makes for itself.
            lines.append(f"{_SCHEDULER} = genai.SchedulerConfig()")
            fields = scheduler_of(setup).fields | fields
        for key, value in fields.items():
            lines.append(
                f"{_SCHEDULER}.{key} = {_python.value(value)}" + "  # as before" * (key not in changes[_SCHEDULER])
            )
        given[_SCHEDULER] = Native("SchedulerConfig")
    given = as_genai_takes({key: value for key, value in given.items() if value is not None})
    values = {key: _value(key, value) for key, value in given.items()}
    listed = ", ".join(f"{key!a}: {value}" for key, value in values.items() if key != _SCHEDULER)
    if setup.kind == OPTIMUM:
        return [f"model = {OPTIMUM}.from_pretrained(model_path, device={setup.device!a}, ov_config={{{listed}}})"]
    if setup.kind in (IR, _BATCHING):
        start = "compiled = ov.Core().compile_model(model_path"
        start = start if setup.kind == IR else f"pipe = genai.{setup.kind}(model_path, {_SCHEDULER}"
        return [*lines, f"{start}, {setup.device!a}, {{{listed}}})"]
    keywords = (keyword(key, value) for key, value in values.items())
    return [*lines, f"pipe = genai.{setup.kind}({', '.join(['model_path', ascii(setup.device), *keywords])})"]


def _value(key: str, value: Any) -> str:
    is_object = any(
        isinstance(x, Native) and [*x.fields] != ["name"] for x in (value if isinstance(value, list) else [value])
    )
    return (key if is_name(key) else "...") if is_object else _python.value(value)


def _call(setup: Setup, changes: dict[str, Any]) -> list[str]:
    given = {key: {*value} if key in _SETS else value for key, value in changes.items() if value is not None}
    if setup.kind in _OWN or not given:
        return []
    if setup.kind == _BATCHING:
        return [f"generation_config.{key} = {_python.value(value)}" for key, value in given.items()]
    arguments = ["samples" if setup.kind == SPEECH else "prompt", *_python.keywords(given)]
    return [f"result = pipe.generate({', '.join(arguments)})  # keep your other arguments"]
