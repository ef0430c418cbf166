"""A failure as a script for plain GenAI, which exits with 1 for as long as the fault is there."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from ovdebug.checks.precision import AGREEMENT
from ovdebug.diagnosis.findings import Finding
from ovdebug.diagnosis.quick import Aspect, Failure, QuickCheck
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.experiments.data import Call, Setup
from ovdebug.files import write_text
from ovdebug.kinds.judge import BACKEND
from ovdebug.kinds.staged.judge import StagedJudge
from ovdebug.kinds.symptoms import Broken, Promise, Sign
from ovdebug.kinds.text.judge import TextJudge
from ovdebug.kinds.text.requests import SPECULATION, Request
from ovdebug.models.pipelines import DIFFUSING, EMBEDDING, RERANK, SPEAKING, TEXT
from ovdebug.runners.devices import FULL_PRECISION
from ovdebug.sweep.python_source import WIDTH, PythonSource
from ovdebug.text import visible

_START = """import sys
from pathlib import Path

import numpy as np
import openvino as ov
import openvino_genai as genai

HERE = Path(__file__).parent
MODEL = sys.argv[1] if sys.argv[1:] else {model!a}
"""
_TOLERANCE = 0.01
# The seconds after which a script ends a call that hangs.
_PATIENCE = 20


def write_script(path: Path, run: QuickCheck, failure: Failure, finding: Finding, result: Diagnosis | None) -> None:
    """The run's last call with a result is the one that fails. Pictures and sounds are saved beside the script."""
    source, setup = PythonSource(path.parent), run.setup
    *before, last = run.workload.calls[: run.workload.asking[-1] + 1]
    if setup.kind == RERANK:
        setup = setup.changed(top_n=len(last.arguments["texts"]))
    lines = [source.build("pipe", setup), *(source.call("pipe", one) for one in before)]
    if failure.has_hung:
        source.definitions["hang"] = "\nimport faulthandler\n"
        lines.append(f"faulthandler.dump_traceback_later({_PATIENCE}, exit=True)")
    lines += [f"got = {source.result('pipe', setup.kind, last, failure.row)}", 'print("got:   ", ascii(got))']
    if run.asked and not (failure.symptom and failure.symptom.sign in (Sign.CRASH, Sign.ERROR)):
        request = next(one for one in run.asked if (one.call, one.row) == (failure.call, failure.row))
        control = _control(run, request, failure, finding, result)
        lines += (
            (failure.broken and isinstance(request, Request) and _of_a_promise(source, failure.broken, request))
            or (setup.kind == SPEAKING and _of_speech(finding))
            or (control and _against(source, run, last, *control))
            or _as_recorded(source, setup.kind, request, result)
        )
    about = f"{finding.summary[:1].upper()}{finding.summary[1:]}. {finding.advice.partition('Report it')[0]}"
    comment = textwrap.wrap(visible(about), WIDTH, initial_indent="# ", subsequent_indent="# ")
    model = Path(setup.model)
    start = _START.format(model=str(model.parent if model.suffix == ".xml" else model))
    usage = "# It fails for as long as the fault is there. An argument gives another model."
    write_text(path, "\n".join([*comment, usage, start + "".join(source.definitions.values()), *lines, ""]))


def _against(source: PythonSource, run: QuickCheck, last: Call, setup: Setup, call: Call, about: str) -> list[str]:
    """Return the lines that hold the result of the `last` call against that of a control."""
    wanted, differs = source.result("plain", setup.kind, call, 0), "got != wanted"
    if [isinstance(one.arguments.get("inputs"), np.ndarray) for one in (last, call)] == [False, True]:
        wanted = f"plain.get_tokenizer().decode({wanted})"
    if isinstance(run.judge, StagedJudge) and setup.kind in (EMBEDDING, RERANK, *DIFFUSING):
        alone = "".join(f"    {source.result('plain', setup.kind, one, 0)},\n" for one in run.judge.kind.alone(call))
        wanted = f"np.concatenate([\n{alone}])"
        errors = "np.linalg.norm(got - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)"
        differs = f"not np.max({errors}) <= {run.judge.limit or AGREEMENT:.2g}"
    lines = ["", f"# {about}", "del pipe", source.build("plain", setup), f"wanted = {wanted}"]
    return [*lines, 'print("wanted:", ascii(wanted))', f"sys.exit(1 if {differs} else 0)"]


def _as_recorded(source: PythonSource, kind: str, request: Any, result: Diagnosis | None) -> list[str]:
    lines = ["", "# No other call of GenAI's is known to be right here. This is the result that was judged wrong."]
    if isinstance(request, Request) and request.answer:
        is_ids = isinstance(request.prompt, list)
        known = request.answer.tokens if is_ids else request.answer.text
        if result and result.expected and not request.is_sampled:
            if (wanted := [*result.expected.tokens] if is_ids else result.expected.text) == known:
                return ["", "# This reply is the reference's, so it cannot show the fault. `ovdebug diagnose` does."]
            lines.append(f'print("wanted:", ascii({wanted!a}))')
        return [*lines, f"sys.exit(1 if got == {known!a} else 0)"]
    if (values := request.outcome.values) is None:
        return [*lines, f"sys.exit(1 if got == {request.outcome.text!a} else 0)"]
    known_values = source.file(values.ravel() if kind in DIFFUSING else values)
    return [*lines, f"sys.exit(1 if np.allclose(got, {known_values}, {_TOLERANCE}, {_TOLERANCE}) else 0)"]


def _of_speech(finding: Finding) -> list[str]:
    """The dropout differs from build to build, so no other run can serve as a control."""
    if finding.setting == "batch":
        return ["", "# Two texts cannot sound the same.", "sys.exit(1 if np.array_equal(got[0], got[-1]) else 0)"]
    return ["", "# This model's dropout is random, so one sound cannot show the fault. `ovdebug diagnose` does."]


def _of_a_promise(source: PythonSource, broken: Broken, request: Request) -> list[str]:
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
