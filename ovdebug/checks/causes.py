"""What a finding can be, and whose fault."""

from typing import Literal

Cause = Literal[
    "input",
    "generation-config",
    "detokenizer",
    "capacity",
    "state",
    "runtime-setting",
    "overflow",
    "layer",
    "weight-compression",
    "near-tie",
    "pipeline",
    "preprocessing",
    "postprocessing",
    "compile",
    "crash",
    "unknown",
]
# Whose fault it is: the check at which the gap opens.
Origin = Literal["export", "compression", "plugin", "genai", "application"]
