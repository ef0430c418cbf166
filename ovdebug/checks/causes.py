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
# The project that takes the bugs of each origin.
PROJECTS: dict[Origin | None, str] = {
    "plugin": "openvinotoolkit/openvino",
    "genai": "openvinotoolkit/openvino.genai",
    "export": "huggingface/optimum-intel",
    "compression": "openvinotoolkit/nncf",
}
# These are what a choice costs, and nobody's bug.
NO_BUGS: tuple[Cause, ...] = ("near-tie", "weight-compression", "runtime-setting", "capacity", "generation-config")
