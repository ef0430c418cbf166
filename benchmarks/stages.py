"""`diagnose` on each kind of pipeline that has several stages: healthy, and with one fault.

The healthy runs are fp32 and int8, each in f32 and in emulated bf16. Each model has one input, and all faults were
known while the code was written.

python -m benchmarks.stages [KIND ...]
"""

import argparse
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ovdebug as od
from tests import models, staged_faults, staged_models, warm_workers


def row(name):
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        subject = staged_faults.subject(name, work)
        forms = {"fp32": subject.export, "int8": staged_models.as_int8(subject.export, work / "int8")}
        results = [
            (subject.diagnose(x, **models.precision(bits)), weights)
            for weights, x in forms.items()
            for bits in (32, 16)
        ]
        # One that is called incomplete counts as blamed.
        healthy = [[*(x.summary for x in staged_faults.blame(one, weights)), *one.gaps] for one, weights in results]
        named, confirmed, missed = 0, 0, []
        runs = [(fault, bits) for fault in staged_faults.FAULTS if fault.kind == name for bits in (32, 16)]
        for number, (fault, bits) in enumerate(runs):
            first = fault.diagnose(subject, work / str(number), **models.precision(bits)).findings[:1]
            if is_named := any(map(fault.is_named_by, first)):
                named, confirmed = named + is_named, confirmed + first[0].confirmed
            else:
                missed.append(f"{fault.name} in {bits} bits: {[one.summary for one in first]}")
    blamed = f"{sum(map(bool, healthy))} of {len(healthy)}"
    wrong = [f"healthy: {one}" for found in healthy for one in found] + missed
    return "\n".join([f"| {name} | {blamed} | {named} of {len(runs)} | {confirmed} |", *wrong])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="kind")
    warm_workers.install()
    warnings.simplefilter("ignore", od.OvdebugWarning)
    with ThreadPoolExecutor(2) as pool:
        rows = list(pool.map(row, parser.parse_args().names or staged_faults.KINDS))
    print("| Model | Healthy runs blamed | Faults named first | and confirmed |", "|---|--:|--:|--:|", *rows, sep="\n")


if __name__ == "__main__":
    main()
