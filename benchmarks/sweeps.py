"""`check` on a tiny model of each architecture. The findings go into FOLDER, with each whole report.

Each gets the default budget and one core, without the conditions that go alike on all. The manual's figures have one
optional feature at a time on the CPU, and none on the other devices.

python -m benchmarks.sweeps FOLDER [--device CPU|NPU|GPU] [--features N] [NAME ...]
"""

import argparse
from collections import Counter
from pathlib import Path

import ovdebug as od
from ovdebug.report.documents import dumps
from ovdebug.sweep.inputs import ODD_TEXTS
from tests import architectures, warm_workers

# With these, the CPU executes what the NPU's plugin makes of a model, and a prompt of 65 tokens has two chunks.
WITHOUT_AN_NPU = {
    "NPU_USE_NPUW": "YES",
    "NPUW_DEVICES": "CPU",
    "NPUW_ONLINE_PIPELINE": "NONE",
    "INFERENCE_PRECISION_HINT": "f32",
    "MAX_PROMPT_LEN": 128,
    "MIN_RESPONSE_LEN": 64,
    "NPUW_LLM_PREFILL_CHUNK_SIZE": 64,
}

# These go alike on every architecture, as all have one tokenizer and one sampler.
ALIKE = [*ODD_TEXTS, "special token", "without the template", "system message"]
ALIKE += ["stop_strings", "no_repeat_ngram_size", "without a given alpha", "is turned", "ChatHistory after"]


def row(name, device, features, folder):
    scope = {"features": features, "skip": ALIKE + ["a prompt of 1 token"] * (device == "NPU"), "out": folder / name}
    properties = WITHOUT_AN_NPU if device == "NPU" else {}
    try:
        result = od.check_model(architectures.model(name), device, **scope, **properties)
    except od.OvdebugError as error:
        return f"| `{name}` | refused: {error} | | |"
    (folder / f"{name}.txt").write_text(str(result), encoding="utf-8")
    (folder / f"{name}.json").write_text(dumps(result), encoding="utf-8")
    counts = Counter(one.status for one in result.conditions)
    findings = [
        one.finding.summary + f" ({', '.join(one.needs)})" * bool(one.needs) + ", **not shown**" * (one.shown is False)
        for one in result.findings
    ]
    wanted = counts.total() - counts["skipped"]
    tried = f"{wanted - counts['not reached']} of {wanted} in {result.seconds:.0f} s"
    return f"| `{name}` | {result.verdict} | {tried} | {'; '.join(findings)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="name")
    parser.add_argument("--device", default="CPU")
    parser.add_argument("--features", type=int, default=0)
    given = parser.parse_intermixed_args()
    names = given.names or list(architectures.ARCHITECTURES)
    warm_workers.install()
    architectures.prepare(names)
    given.folder.mkdir(parents=True, exist_ok=True)
    print("| Architecture | Verdict | Conditions tried | Findings |\n|---|---|--:|---|")
    for name in names:
        print(row(name, given.device, given.features, given.folder), flush=True)


if __name__ == "__main__":
    main()
