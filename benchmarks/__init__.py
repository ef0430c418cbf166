"""Measurements whose figures the docs quote. Run them from the top of the checkout."""

import os

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
