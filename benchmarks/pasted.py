"""Replies of SmolLM2, judged by their text alone: how often a healthy one is blamed, and a known fault is named.

Replies have up to 40 tokens, and are made in bf16, with int8 weights or activations, or by sampling. The prompts are
drawn from 128 with seed 401; the limits were set on other draws. Each fault is made for three prompts in bf16, and a
reply that it leaves unchanged is not counted. `faint` makes some in f32, and says so to `diagnose`.

python -m benchmarks.pasted [--seed N] [healthy|faults|faint]
"""

import argparse
import sys
from collections import Counter, defaultdict

import numpy as np

import ovdebug as od
from tests import models, warm_workers
from tests.misgiven import Maker

TOKENS, PER_FAULT = 40, 3
FORMS = [
    *("Explain {} to a child.", "Write a short poem about {}.", "List three facts about {}."),
    *("Write a Python function that prints a sentence on {}.", "Translate into French and Chinese: I like {}."),
    *("Why do people care about {}?", "Answer with emoji: what do you think of {}?", "Give me a JSON object on {}."),
]
TOPICS = [
    *("volcanoes", "prime numbers", "the Roman empire", "coffee", "black holes", "football", "bees", "the piano"),
    *("inflation", "the Sahara", "vaccines", "chess", "bridges", "the moon", "whales", "electric cars"),
]
EXACT = models.F32 | {"KV_CACHE_PRECISION": "f32"}
SYSTEMS = ["You are a pirate. Speak as one.", "Answer in one short sentence.", "You are a strict teacher of physics."]
# How many replies, the weights, the bits that they are computed in, and the settings.
HEALTHY = {
    "bf16": (30, "fp32", 16, {}),
    "int8 weights, bf16": (15, "int8", 16, {}),
    "int8 weights, f32 with int8 activations": (15, "int8", 32, {}),
    "sampled at 0.7, top_p 0.9": (20, "fp32", 16, {"do_sample": True, "temperature": 0.7, "top_p": 0.9}),
    "sampled at 1.0, top_k 40, int8 weights": (20, "int8", 16, {"do_sample": True, "temperature": 1.0, "top_k": 40}),
}


def maker(weights, bits):
    properties = {} if bits == 16 else {"INFERENCE_PRECISION_HINT": "f32"}
    return Maker(od.export(models.SMOLLM, weights), TOKENS, properties)


def healthy(prompts):
    print("| Made in | Replies | Not healthy |\n|---|--:|--:|")
    for name, (count, weights, bits, settings) in HEALTHY.items():
        making, asked, wrong = maker(weights, bits), [next(prompts) for _ in range(count)], 0
        replies = [making.reply(making.rendered(one), rng_seed=seed, **settings) for seed, one in enumerate(asked)]
        while asked:  # A diagnosis ends at the first reply that is wrong.
            result = od.diagnose(making.model, asked, reply=replies, generation=settings, max_new_tokens=1)
            done = len(asked) if result.verdict != "faulty" else result.call + 1
            if not result.healthy:
                print(result)
            asked, replies, wrong = asked[done:], replies[done:], wrong + (not result.healthy)
        print(f"| {name} | {count} | {wrong} |", flush=True)


def faint(prompts):
    """The faults that often stay within what 16 bits may round, made in f32 and said to be."""
    faults(prompts, EXACT, ("template twice", "missing BOS", "doubled BOS"))


def faults(prompts, told=None, only=None):
    making, tally = Maker(od.export(models.SMOLLM), TOKENS, told or {}), defaultdict(Counter)
    for number in range(PER_FAULT):
        for name, made in making.faults(next(prompts), SYSTEMS[number % len(SYSTEMS)], next(prompts)).items():
            if only and name not in only:
                continue
            reply = made.arguments["reply"]
            if made.right == (reply if isinstance(reply, str) else reply[-1]):
                tally[name]["unchanged"] += 1
                continue
            result = od.diagnose(making.model, **made.arguments, max_new_tokens=1, **told or {})
            top = next((one for one in result.findings if not one.expected), None)
            outcome = "passed" if top is None else "named" if made.words in top.summary else "other"
            tally[name]["unknown" if top and top.cause == "unknown" else outcome] += 1
            tally[name]["wrongly confirmed"] += outcome == "other" and top.confirmed
            print(f"{name}: {top.summary if top else 'passed'}", file=sys.stderr, flush=True)
    columns = ("named", "other", "wrongly confirmed", "unknown", "passed", "unchanged")
    print(f"| Fault | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, counts in tally.items():
        print(f"| {name} | {' | '.join(str(counts[one]) for one in columns)} |")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("part", nargs="?", choices=["healthy", "faults", "faint"])
    parser.add_argument("--seed", type=int, default=401)
    given = parser.parse_args()
    warm_workers.install()
    every = [form.format(topic) for form in FORMS for topic in TOPICS]
    for part in (healthy, faults, faint):
        if given.part in (None, part.__name__):
            part(map(str, np.random.default_rng(given.seed).permutation(every)))


if __name__ == "__main__":
    main()
