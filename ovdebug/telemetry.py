"""Keeps the libraries that ovdebug loads from reporting home. Importing openvino sends an event by default."""

import os


def opt_out() -> None:
    """Call before importing openvino, nncf or transformers. A choice that the user has made is kept."""
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("NNCF_CI", "1")
