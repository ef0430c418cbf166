"""Keeps the libraries that ovdebug loads from reporting home. Importing openvino sends an event by default."""

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# The start of a program that runs only libraries, and cannot count on ovdebug. They work without this package.
WITHOUT_TELEMETRY = "import sys; sys.modules['openvino_telemetry'] = None"
_CONSENT, _SENDER = "openvino_telemetry.utils.opt_in_checker", "openvino_telemetry.utils.sender"


def opt_out() -> None:
    """Call before importing openvino, nncf or transformers. OPENVINO_TELEMETRY_OPTOUT=0 leaves OpenVINO's on.

    openvino-telemetry ignores that variable before version 2026.5, so the package is silenced as it loads. It is
    not hidden, since the user's own code shares this process and may import it.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1") == "0" or _SILENCER in sys.meta_path:
        return
    sys.meta_path.insert(0, _SILENCER)
    for module in filter(None, map(sys.modules.get, (_CONSENT, _SENDER))):
        _silence(module)


def _silence(module: ModuleType) -> None:
    """Without consent no client id is written. Some events are sent even so, and all go through one sender."""
    if checker := getattr(module, "OptInChecker", None):
        checker.check = lambda *_, **__: module.ConsentCheckResult.DECLINED
    if sender := getattr(module, "TelemetrySender", None):
        sender.send = lambda *_, **__: None


class _Silencer:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in (_CONSENT, _SENDER):
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _silence(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


_SILENCER = _Silencer()
