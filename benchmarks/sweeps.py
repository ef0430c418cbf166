"""`check` on a tiny model of each architecture. The findings go into FOLDER, with each whole report.

python -m benchmarks.sweeps FOLDER [--device CPU|NPU|GPU] [--budget SECONDS] [NAME ...]
"""

import argparse
from collections import Counter
from pathlib import Path

import ovdebug as od
from ovdebug.report.documents import dumps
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


def row(name, device, budget, folder):
    properties = WITHOUT_AN_NPU if device == "NPU" else {}
    try:
        result = od.check_model(architectures.model(name), device, budget=budget, out=folder / name, **properties)
    except od.OvdebugError as error:
        return f"| `{name}` | refused: {error} | | |"
    (folder / f"{name}.txt").write_text(str(result), encoding="utf-8")
    (folder / f"{name}.json").write_text(dumps(result), encoding="utf-8")
    counts = Counter(one.status for one in result.conditions)
    findings = [
        one.finding.summary + f" ({', '.join(one.needs)})" * bool(one.needs) + ", **not shown**" * (one.shown is False)
        for one in result.findings
    ]
    tried = f"{counts.total() - counts['not reached']} of {counts.total()}"
    return f"| `{name}` | {result.verdict} | {tried} | {'; '.join(findings)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="name")
    parser.add_argument("--device", default="CPU")
    parser.add_argument("--budget", type=float, default=300)
    given = parser.parse_intermixed_args()
    names = given.names or list(architectures.ARCHITECTURES)
    warm_workers.install()
    architectures.prepare(names)
    given.folder.mkdir(parents=True, exist_ok=True)
    print("| Architecture | Verdict | Conditions tried | Findings |\n|---|---|--:|---|")
    for name in names:
        print(row(name, given.device, given.budget, given.folder), flush=True)


if __name__ == "__main__":
    main()
