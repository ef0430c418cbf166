"""`diagnose` on a tiny model of each architecture: healthy, and with one weight 1.5 times too large.

Each is a random model of four blocks, and eight tokens are diagnosed against its original: as fp32 and int8, each in
f32 and in bf16. A blame is real if GenAI's own two backends, untapped and in f32, give that model different scores.
These models were known while the limits were set, so a trained or deeper one may go beyond those while healthy.

python -m benchmarks.architectures [NAME ...]
"""

import argparse
import warnings
from concurrent.futures import ThreadPoolExecutor

import openvino_genai as genai

import ovdebug as od
from ovdebug.graph.ir import within
from tests import architectures, models, warm_workers

HEALTHY = [("fp32", 32), ("fp32", 16), ("int8", 32), ("int8", 16)]
PLANTED = [("fp32", 32), ("int8", 16)]
STEPS = 8


def diagnosis(name, variant, bits, reference):
    model, reference = architectures.model(name, variant), architectures.model(name, reference)
    return od.diagnose(model, architectures.PROMPT, reference, max_new_tokens=STEPS, **models.precision(bits))


def blames(result, variant):
    """A healthy run may have a tie, and the cost of its own compressed weights."""
    allowed = ("near-tie", *(["weight-compression"] if variant == "int8" else []))
    return [one for one in result.findings if one.cause not in allowed]


def backends_differ(name):
    """Whether GenAI's own pipelines, in f32 and untapped, give the same tokens other scores."""
    exact = models.F32 | {"KV_CACHE_PRECISION": "f32"}
    replies = []
    for backend in ({}, {"ATTENTION_BACKEND": "SDPA"}):
        pipeline = genai.LLMPipeline(architectures.model(name), "CPU", **exact, **backend)
        replies.append(pipeline.generate([architectures.PROMPT], max_new_tokens=4, num_beams=2).scores[0])
    return abs(replies[0] - replies[1]) > 1e-3


def naming(result, name):
    """The finding may name the planted module, or one that holds it within its block."""
    planted, found = architectures.planted_module(name), next((x for x in result.findings if x.cause == "layer"), None)
    if found is None:
        return "missed"
    if not within(planted, found.layer) or found.expert not in (None, architectures.PLANTED_EXPERT):
        return f"**wrong**: {found.layer}"
    return "named" if found.layer == planted else f"in {found.layer.rpartition('.1.')[2]}"


def row(name):
    try:
        healthy = [(diagnosis(name, *form, "original"), form[0]) for form in HEALTHY]
        planted = [diagnosis(name, *form, "planted") for form in PLANTED]
    except od.OvdebugError as error:
        return f"| `{name}` | | refused: {error} | |"
    blamed = [one for result, variant in healthy for one in blames(result, variant)]
    verdict = "; ".join(dict.fromkeys(f"`{one.cause}`, {one.layer or one.setting}" for one in blamed)) or "none"
    if any(one.setting == "ATTENTION_BACKEND" for one in blamed):
        verdict += " (real)" if backends_differ(name) else " (**not** seen in GenAI)"
    names = "; ".join(dict.fromkeys(naming(result, name) for result in planted))
    confirmed = sum(any(x.cause == "layer" and x.confirmed for x in result.findings) for result in planted)
    paired = "" if (share := healthy[0][0].paired) is None else f"{share:.0%}"
    return f"| `{name}` | {paired} | {verdict} | {names} | {confirmed} of {len(planted)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="name")
    names = parser.parse_args().names or list(architectures.ARCHITECTURES)
    warm_workers.install()
    warnings.simplefilter("ignore", od.OvdebugWarning)
    architectures.prepare(names)
    print("| Architecture | Paired | Blamed, in four runs with no plant | The plant, in two runs | Confirmed |")
    print("|---|--:|---|---|--:|")
    with ThreadPoolExecutor(2) as pool:
        for line in pool.map(row, names):
            print(line, flush=True)


if __name__ == "__main__":
    main()
