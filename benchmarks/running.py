"""Stepping, tapping and recording."""

import ovdebug as od
from benchmarks.timing import in_turns, report
from ovdebug.models import hub
from ovdebug.traces.patterns import EVERY_LAYER
from tests import models

PROMPT = "Write a long story about the sea."
TOKENS = 32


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
    report("recording every module, s", times["recorded"], "untapped", times["stepper"], "2.5", 2.5)
    with od.open_pipeline(genai.LLMPipeline, int4, taps="model.layers.*", hooks=lambda event: None) as pipe:
        # A scheduler of its own turns the baseline's prefix cache off, so that both read the whole prompt.
        plain = genai.LLMPipeline(int4, "CPU", scheduler_config=genai.SchedulerConfig())
        times = in_turns(
            9, ours=lambda: pipe.generate(PROMPT, **limits), plain=lambda: plain.generate(PROMPT, **limits)
        )
    report("30 block taps in `LLMPipeline`, s", times["ours"], "untapped", times["plain"], "1.3", 1.3)
