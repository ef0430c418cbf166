"""Read many damaged files of each format: `python -m benchmarks.fuzz_formats [COUNT [FORMAT ...]]`."""

import sys
import tempfile
from pathlib import Path

from tests import mutations

if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000
    for name in sys.argv[2:] or mutations.SAMPLES:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            outcomes = mutations.run(name, Path(folder), count)
        print(f"{name}: {outcomes['read']} read, {outcomes['refused']} refused", flush=True)
