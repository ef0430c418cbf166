"""The sampler's oracle on GenAI's own sampler: how often it blames a healthy reply, and finds settings that are off.

Each reply has 24 tokens, and is tested as if it were a diagnosis's only one. The healthy ones have 50 random mixes of
settings, in f32 and bf16. For a fault, GenAI is given another value than the call asks for.

python -m benchmarks.sampling
"""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np

from benchmarks.accuracy import PROMPTS
from ovdebug.experiments.data import Call, Setup, Workload
from ovdebug.experiments.lab import open_lab
from ovdebug.kinds.judge import Attempt
from ovdebug.kinds.symptoms import Sign
from ovdebug.kinds.text.baseline import open_baseline
from ovdebug.kinds.text.judge import TextJudge
from ovdebug.kinds.text.requests import with_settings
from ovdebug.models import hub
from tests import models, warm_workers

SEED, GROUPS, REPLIES, TOKENS = 302, 50, 10, 24
CHOICES = {
    "temperature": [0.3, 0.7, 1.0, 1.5],
    "top_k": [None, None, 5, 40],
    "top_p": [1.0, 0.95, 0.8, 0.5],
    "min_p": [0.0, 0.0, 0.05],
    "repetition_penalty": [1.0, 1.0, 1.1, 1.4],
}
# What the call asks for, and what GenAI is given.
FAULTS = {
    "half the temperature": ({"temperature": 0.8}, {"temperature": 0.4}),
    "1.5 times the temperature": ({"temperature": 0.8}, {"temperature": 1.2}),
    "an ignored top_p": ({"top_p": 0.8}, {"top_p": 1.0}),
    "an ignored repetition_penalty": ({"repetition_penalty": 1.3}, {"repetition_penalty": 1.0}),
}


@dataclass(eq=False)
class Planted(TextJudge):
    """Gives GenAI other settings than the judge is told of."""

    asked: dict = field(default_factory=dict)
    used: dict = field(default_factory=dict)

    def make(self, doing, setup, workload, attempt=0):
        changed = Workload(tuple(with_settings(call, **self.used) for call in workload.calls))
        found = super().make(doing, setup, changed, attempt)
        found[0].sampled.replies = 1
        return [replace(one, settings=one.settings | self.asked) for one in found]


def all_models():
    tiny = [models.tiny(family, x) for family in ("llama", "qwen3", "gemma3_text") for x in ("fp32", "int8", "int4")]
    return [*tiny, hub.export(models.DISTILGPT2), hub.export(models.SMOLLM, "int8"), hub.export(models.SMOLLM, "int4")]


def alarms(model, bits, settings, seeds, used=None):
    """Return each reply's symptom, as if it were the one sampled reply of a diagnosis. That also turns sampling off."""
    properties = dict(models.precision(bits))
    setup = Setup("LLMPipeline", str(model), "CPU", emulate=properties.pop("emulate", None)).changed(**properties)
    common = {"do_sample": True, "max_new_tokens": TOKENS, **settings}
    calls = (Call("generate").changed(inputs=PROMPTS[x % len(PROMPTS)], rng_seed=x, **common) for x in seeds)
    workload = Workload(tuple(calls))
    with open_lab() as lab:
        judge = Planted(
            open_baseline(lab, setup, str(model), False), setup, asked=settings if used else {}, used=used or {}
        )
        asked = judge.make("", setup, workload)
        found = symptoms(judge, workload)
        if used and not any(found):
            found = symptoms(judge, judge.comparable(setup, workload, asked)[1])
    return found


def symptoms(judge, workload):
    """What is within rounding is judged again in f32, as in a diagnosis."""
    found = [*map(judge.symptom, judge.make("", judge.setup, workload))]
    ties = [place for place, one in enumerate(found) if one and one.sign == Sign.TIE]
    if ties and (exact := judge.in_f32(Attempt.of(judge.setup, workload, 0, 0))):
        closer = Planted(exact[0].baseline, judge.setup, True, judge.asked, judge.used)
        again = closer.make("", exact[1].setup, workload)
        for place in ties:
            found[place] = closer.symptom(again[place])
    return [one if one and one.sign != Sign.TIE else None for one in found]


def healthy(group):
    random, chosen = np.random.default_rng([SEED, group]), all_models()
    settings = {key: values[random.integers(len(values))] for key, values in CHOICES.items()}
    model, bits = chosen[group % len(chosen)], int(random.choice([16, 32]))
    found = [*filter(None, alarms(model, bits, settings, random.integers(1, 10**6, REPLIES).tolist()))]
    for one in found:
        print(f"false alarm: {model}, {bits} bits, {settings}: {one}", flush=True)
    return len(found)


def planted(job):
    name, model, bits = job
    asked, used = FAULTS[name]
    [found] = alarms(model, bits, asked, [SEED + bits], used)
    return name, bool(found), getattr(found and found.seen, "setting", None) in asked


def main():
    warm_workers.install()
    chosen = [models.tiny(), models.tiny("qwen3", "int8"), hub.export(models.SMOLLM, "int8")]
    jobs = [(name, model, bits) for name in FAULTS for model in chosen for bits in (32, 16)]
    with ThreadPoolExecutor(2) as pool:
        rows = list(pool.map(planted, jobs))
        found, named = (Counter(row[0] for row in rows if row[column]) for column in (1, 2))
        for name in FAULTS:
            print(f"{name}: {found[name]} of {2 * len(chosen)} found, {named[name]} with its setting", flush=True)
        print(f"false alarms: {sum(pool.map(healthy, range(GROUPS)))} in {GROUPS * REPLIES} healthy replies")


if __name__ == "__main__":
    main()
