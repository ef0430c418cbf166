"""The manual's example of a fault on the GPU runs as it stands."""

import re
import shlex

import numpy as np

from tests.commands import ROOT, ovdebug
from tests.gpu.bugs import BUGS


def test_the_manuals_fault_is_found_and_fixed_as_it_shows(tmp_path):
    page = (ROOT / "docs" / "devices.md").read_text(encoding="utf-8")
    command, shown = re.search(r"```console\n\$ ovdebug (diagnose model.xml .*?)\n(.*?)```", page, re.DOTALL).groups()
    _, inputs = BUGS["multiply_fused_into_gather"].save(tmp_path)
    for name, values in inputs.items():
        np.save(tmp_path / f"{name}.npy", values)

    result = ovdebug(*shlex.split(command), cwd=tmp_path)

    def steady_lines(text):
        """The number in an op's name depends on what the process has built before."""
        lines = re.sub(r"_\d+\b", "", text).splitlines()
        return [line for line in lines if line.startswith(("Cause:", "  - Kernels:", "Whose fault:", "Fixed:"))]

    assert result.returncode == 1, result.stderr
    assert len(steady_lines(shown)) == 4
    assert steady_lines(result.stdout) == steady_lines(shown)
