"""`python -m tests.soft_windows ARGUMENT...` runs Windows' Python with these arguments."""

import sys

from tests.soft_windows import prepare, python

prepare()
sys.exit(python(*sys.argv[1:]))
