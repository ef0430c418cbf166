"""Speed and memory, each as a ratio to a baseline that is measured in the same run.

python -m benchmarks.speed [GROUP ...]    The groups that are not usual take minutes, and run only when named.
"""

import sys
import tempfile
import warnings
from pathlib import Path

from benchmarks.diagnosing import diagnosing, large, largest, mixture, replaying
from benchmarks.growth import diffing, growth
from benchmarks.running import capturing, leaking, running
from benchmarks.tensors import comparing, files

USUAL = (comparing, files, running, capturing, leaking, diagnosing, replaying)


def main():
    warnings.simplefilter("ignore")
    groups = {group.__name__: group for group in (*USUAL, diffing, growth, large, mixture, largest)}
    if unknown := set(sys.argv[1:]) - set(groups):
        sys.exit(f"No group {unknown.pop()}. Choose from {', '.join(groups)}.")
    print("| Work | Ours | Baseline | Its figure | Ratio | At most | |\n|---|--:|---|--:|--:|--:|---|")
    for group in [groups[name] for name in sys.argv[1:]] or USUAL:
        with tempfile.TemporaryDirectory() as scratch:
            group(Path(scratch))


if __name__ == "__main__":
    main()
