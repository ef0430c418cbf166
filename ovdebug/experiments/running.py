"""The job that turns a setup and a workload into a trace."""

import math
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from ovdebug.experiments.bench import Bench
from ovdebug.experiments.data import IR, REFERENCE, STEPPER, Hints, Setup, Workload
from ovdebug.experiments.pipelines import run_pipeline, with_copied_caches
from ovdebug.experiments.reviving import Reviver
from ovdebug.graph.ir import block
from ovdebug.models.exports import Export
from ovdebug.models.references import OriginalModel, is_original
from ovdebug.runners.following import follow
from ovdebug.runners.one_pass import OnePass, can_read_at_once, rows_for
from ovdebug.runners.plain import infer_in_turn
from ovdebug.runners.prompts import encode_prompt
from ovdebug.runners.pytorch.stepper import OriginalStepper
from ovdebug.runners.references import infer_reference, open_reference, open_rounded
from ovdebug.runners.stepper import Stepper, open_follower
from ovdebug.runners.window import Window
from ovdebug.tokens.chat import last_text
from ovdebug.traces.event import Event, Hook
from ovdebug.traces.recorder import record


def run(
    bench: Bench,
    setup: Setup,
    workload: Workload,
    taps: Sequence[str] | None,
    tokens: list[int] | None,
    folder: str,
    *first: Hook,
) -> None:
    """Record a run for each call that gives a result. The hooks in `first` get each event before. See `Lab.run`."""

    def note_step(event: Event) -> None:
        if event.ends_step:
            bench.reached(0, event.step + 1)
            bench.advance((event.step + 1) / steps, "the reply")
        elif not event.step and blocks and event.name == block(event.name):
            bench.advance((int(event.name.rpartition(".")[2]) + 1) / blocks, "the prompt")

    asked = workload.calls[0].arguments if workload.calls else {}
    window: Window | None = asked.get("window")
    blocks = asked.get("hints", Hints()).blocks
    steps = len(tokens or ()) or asked.get("max_new_tokens") or math.inf

    shutil.rmtree(folder, ignore_errors=True)  # An earlier try may have failed half way.
    with record(Path(folder)) as hook:
        if taps is not None or setup.kind in (IR, STEPPER, REFERENCE):
            bench.hooks[:] = [*first, window.applied_to(hook) if window else hook, note_step]
        try:
            if workload.calls and workload.calls[0].method == "infer":
                _infer(bench, setup, workload, taps or ())
            elif asked.get("at_once") and (export := _one_pass_export(bench, setup)):
                _at_once(bench, setup, export, asked, tokens)
            elif setup.kind in (STEPPER, REFERENCE):
                _step(bench, setup, workload, taps or (), tokens, window.last if window else 0)
            else:
                run_pipeline(bench, setup, workload, taps, tokens, hook)
        finally:
            bench.hooks.clear()


def _reference(bench: Bench, setup: Setup) -> Export | OriginalModel:
    return OriginalModel(setup.model) if is_original(setup.model) else bench.export(setup.model)


def _one_pass_export(bench: Bench, setup: Setup) -> Export | None:
    """An original reads the tokens that it is given at once anyway."""
    return None if is_original(setup.model) or not can_read_at_once(export := bench.export(setup.model)) else export


def _at_once(bench: Bench, setup: Setup, export: Export, asked: dict[str, Any], tokens: list[int] | None) -> None:
    prompt, with_peak, hints = asked["inputs"], bool(asked.get("with_peak")), asked.get("hints", Hints())
    rows = rows_for(guess := tokens or hints.reply or [])
    model = bench.hold((setup, rows, with_peak), partial(OnePass.of, export, rows, None, with_peak), hints.is_roomy)
    ids, text = encode_prompt(export.tokenizer, prompt, asked.get("apply_chat_template", True)), last_text(prompt)
    if tokens:
        model.read(ids, tokens, bench.relay, text)
    else:
        model.reply(ids, guess, asked["max_new_tokens"], bench.relay, text)


def _infer(bench: Bench, setup: Setup, workload: Workload, taps: Sequence[str]) -> None:
    bench.release()
    [arguments] = (call.arguments for call in workload.calls)
    feeds = [arguments["inputs"], *arguments.get("later", ())]
    if setup.kind == REFERENCE:
        infer_reference(_reference(bench, setup), feeds, arguments["outputs"], taps, [bench.relay])
        return
    with ExitStack() as stack:
        properties = Reviver(bench.kept)(with_copied_caches(setup.properties, bench, stack))
        export = bench.export(setup.model)
        infer_in_turn(export, feeds, setup.device, taps, [bench.relay], False, setup.emulate, properties)


def _step(
    bench: Bench, setup: Setup, workload: Workload, taps: Sequence[str], tokens: list[int] | None, head_rows: int
) -> None:
    build: Callable[[], Stepper | OriginalStepper]
    if setup.kind == REFERENCE and (rounding := setup.properties):
        build = partial(open_rounded, setup.model, bench.export(rounding["model"]), rounding["names"], bench.relay)
    elif setup.kind == REFERENCE:
        build = partial(open_reference, _reference(bench, setup), taps, bench.relay, head_rows)
    else:
        options = Reviver(bench.kept)(setup.properties) | {"emulate": setup.emulate}
        build = partial(open_follower, bench.export(setup.model), setup.device, taps=taps, hooks=bench.relay, **options)
    stepper = bench.hold((setup, list(taps), head_rows), build)
    for call in workload.calls:
        stepper.start(call.arguments["inputs"], chat_template=call.arguments.get("apply_chat_template", True))
        limit = call.arguments.get("max_new_tokens", 0)
        if isinstance(stepper, OriginalStepper):
            guess = tokens or call.arguments.get("hints", Hints()).reply or []
            with stepper.noting_peak() if call.arguments.get("with_peak") else nullcontext():
                stepper.reply(guess, len(tokens) if tokens else limit, forced=bool(tokens))
        else:
            for _ in stepper.generate(limit) if tokens is None else follow(stepper, stepper.prompt_ids, tokens):
                pass
        stepper.close()
