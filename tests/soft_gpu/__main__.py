"""`python -m tests.soft_gpu COMMAND...` runs a command with the software GPU."""

import os
import sys

from tests.soft_gpu import environment

if len(sys.argv) < 2:
    sys.exit(__doc__)
os.execvpe(sys.argv[1], sys.argv[1:], environment())
