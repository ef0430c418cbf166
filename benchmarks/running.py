"""Stepping, tapping and recording, and what they leave behind."""

import itertools
import subprocess
import sys

import numpy as np
import psutil

import ovdebug as od
from benchmarks.timing import MIB, in_turns, report
from ovdebug.graph.language import language_inputs
from ovdebug.models import hub
from ovdebug.traces.patterns import EVERY_LAYER
from tests import loops, models
from tests.resources import held_around

PROMPT = "Write a long story about the sea."
TOKENS = 32
LONG_STEPS = 2000
OPENINGS = 200


def stepping(stepper, tokens=TOKENS):
    stepper.start(PROMPT)
    for _ in range(tokens):
        stepper.step()


def recording(stepper, folder, tokens=TOKENS):
    with od.record(folder, overwrite=True) as hook:
        stepper.hooks[:] = [hook]
        stepping(stepper, tokens)


def running(scratch):
    import openvino_genai as genai

    int4, limits = hub.export(models.SMOLLM, "int4"), {"max_new_tokens": TOKENS, "ignore_eos": True}
    stepper, sdpa = od.Stepper(int4), genai.LLMPipeline(int4, "CPU", ATTENTION_BACKEND="SDPA")
    tapped = od.Stepper(int4, taps=EVERY_LAYER)

    def watched():
        with od.watch(lambda event: None):
            stepping(stepper)

    # These differ by less than one round does from the next, so they take many rounds.
    works = {"stepper": lambda: stepping(stepper), "pipeline": lambda: sdpa.generate(PROMPT, **limits)}
    times = in_turns(25, **works, watched=watched)
    report("`Stepper`, s", times["stepper"], "`LLMPipeline`, SDPA", times["pipeline"], "1.15", 1.15)
    report("`watch`, idle hook, s", times["watched"], "no hook", times["stepper"], "1.05", 1.05)
    times = in_turns(5, stepper=works["stepper"], recorded=lambda: recording(tapped, scratch / "trace"))
    report("recording every module, s", times["recorded"], "untapped", times["stepper"], "2.0", 2.0)
    with od.open_pipeline(genai.LLMPipeline, int4, taps="model.layers.*", hooks=lambda event: None) as pipe:
        # A scheduler of its own turns the baseline's prefix cache off, so that both read the whole prompt.
        plain = genai.LLMPipeline(int4, "CPU", scheduler_config=genai.SchedulerConfig())
        times = in_turns(
            9, ours=lambda: pipe.generate(PROMPT, **limits), plain=lambda: plain.generate(PROMPT, **limits)
        )
    report("30 block taps in `LLMPipeline`, s", times["ours"], "untapped", times["plain"], "1.2", 1.2)
    long_trace(scratch)


def capturing(scratch):
    model, cases = hub.export(models.SMOLLM, "int4"), (scratch / str(number) for number in itertools.count())
    request, prompt = loops.request_for(model, {}), od.Stepper(model).start(PROMPT).prompt_ids

    def plain():
        loops.one_by_one(request, prompt, count=4 * TOKENS)

    def captured():
        with od.capture(next(cases)):
            plain()

    times = in_turns(9, plain=plain, captured=captured)
    report("capturing a loop of 128 tokens, s", times["captured"], "the loop", times["plain"], "1.1", 1.1)


def leaking(scratch):
    """In a process of its own, where a large resident size cannot hide a leak."""
    subprocess.run([sys.executable, "-W", "ignore", "-m", "benchmarks.running"], check=True)


def long_trace(scratch):
    process, folder = psutil.Process(), scratch / "long"
    stepper = od.Stepper(models.tiny())
    before = process.io_counters().write_chars
    recording(stepper, folder, LONG_STEPS)
    written, size = process.io_counters().write_chars - before, sum(x.stat().st_size for x in folder.iterdir())
    report(f"written for {LONG_STEPS:,} steps, tiny model, MiB", written / MIB, "its size", size / MIB, "1.2", 1.2)


def leaks():
    """Each figure is the process's after `OPENINGS` uses, beside its own before them."""
    import openvino as ov
    import openvino_genai as genai

    tiny, core = models.tiny(), ov.Core()

    def pipeline():
        with od.open_pipeline(genai.LLMPipeline, tiny, taps="model.layers.*", hooks=lambda event: None) as pipe:
            pipe.generate(PROMPT, max_new_tokens=2)

    def stepper(**properties):
        with od.Stepper(tiny, taps="**", hooks=lambda event: None, **properties) as opened:
            stepping(opened, 2)

    def bare():
        request = core.compile_model(tiny / "openvino_model.xml", "CPU").create_infer_request()
        for start, ids in ((0, prompt_ids), (len(prompt_ids), [1])):
            feed = language_inputs(ids, start) | {"beam_idx": np.zeros(1, np.int32)}
            request.infer({port: feed[port.any_name] for port in request.model_inputs})

    prompt_ids = od.Stepper(tiny).start(PROMPT).prompt_ids
    # OpenVINO never frees its kernel cache for a model with SDPA. Two rows tell that from a leak of ours.
    works = {
        "pipelines": pipeline,
        "steppers without OpenVINO's kernel cache": lambda: stepper(CPU_RUNTIME_CACHE_CAPACITY=0),
        "steppers": stepper,
    }
    for name, work in works.items():
        before, after = held_around(work, OPENINGS)
        label = f"after {OPENINGS} tapped {name}"
        for unit, field in (("descriptors", "descriptors"), ("mappings of weights", "weight_mappings")):
            # One more on each side, since a healthy process may map no weights at all.
            report(f"{label}, {unit} + 1", getattr(after, field) + 1, "before", getattr(before, field) + 1, "1", 1)
        report(f"{label}, resident MiB", after.resident_mib, "before", before.resident_mib, "1.1", 1.1)
    before, after = held_around(bare, OPENINGS)
    report(f"after {OPENINGS} bare requests, resident MiB", after.resident_mib, "before", before.resident_mib, "")


if __name__ == "__main__":
    leaks()
