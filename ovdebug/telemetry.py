"""Keeps the libraries that ovdebug loads from reporting home. Importing openvino sends an event by default."""

import os
from types import ModuleType

from ovdebug.imports import AfterImport

# The start of a program that runs only libraries, and cannot count on ovdebug. They work without this package.
WITHOUT_TELEMETRY = "import sys; sys.modules['openvino_telemetry'] = None"
_CONSENT, _SENDER = "openvino_telemetry.utils.opt_in_checker", "openvino_telemetry.utils.sender"
_silencers: list[AfterImport] = []


def opt_out() -> None:
    """Call before importing openvino, nncf or transformers. OPENVINO_TELEMETRY_OPTOUT=0 leaves OpenVINO's on.

    openvino-telemetry ignores that variable before version 2026.5, so the package is silenced as it loads. It is
    not hidden, since the user's own code shares this process and may import it.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1") != "0" and not _silencers:
        _silencers.extend(AfterImport(name, _silence) for name in (_CONSENT, _SENDER))


def _silence(module: ModuleType) -> None:
    """Without consent no client id is written. Some events are sent even so, and all go through one sender."""
    if checker := getattr(module, "OptInChecker", None):
        checker.check = lambda *_, **__: module.ConsentCheckResult.DECLINED
    if sender := getattr(module, "TelemetrySender", None):
        sender.send = lambda *_, **__: None
