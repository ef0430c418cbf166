"""The one exception that ovdebug raises, and its warnings."""

import importlib.util
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class OvdebugError(Exception):
    """Something could not be done. A mismatch is a result, never this error."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the `result` of the work that was done by then."""

    def __init__(self, result: Any) -> None:
        super().__init__()
        self.result = result


class BuildFailed(OvdebugError):
    """A model could not be loaded or compiled, for OpenVINO's `reason`."""

    def __init__(self, what: str, cause: object, advice: str = "Check the device and the properties") -> None:
        self.reason = native_reason(cause)
        self.parts = what, self.reason, advice
        super().__init__(f"{what}: {self.reason}. {advice}.")


class OvdebugWarning(UserWarning):
    """Something was done differently than asked, or could not be known."""


class TapWarning(OvdebugWarning):
    """How a tapped run differs from the user's own. A diagnosis makes the user's calls untapped too."""


@contextmanager
def caveats() -> Iterator[list[str]]:
    """Yield a list that gets ovdebug's warnings, in place of their being shown."""
    said: list[str] = []
    with warnings.catch_warnings():
        show = warnings.showwarning

        def keep(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> None:
            said.append(str(message)) if issubclass(category, OvdebugWarning) else show(
                message, category, *args, **kwargs
            )

        warnings.showwarning = keep
        warnings.simplefilter("always", OvdebugWarning)
        warnings.simplefilter("ignore", TapWarning)
        yield said


@contextmanager
def ignoring(category: type[Warning] = Warning) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", category)
        yield


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Refuse, naming the extra, when a module that `purpose` needs is not installed."""
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise OvdebugError(
            f"{purpose} needs {', '.join(missing)}. Install ovdebug's `{extra}` extra: "
            f'pip install ".[{extra}]" in a clone of ovdebug.'
        )


def require_hf(purpose: str, *modules: str) -> None:
    require_extra("hf", purpose, *modules)


def gist(reason: str) -> str:
    """Return what two occurrences of one error have in common. Ops and parts are numbered anew in each build."""
    return re.sub(r"\d+", "", reason)


def native_reason(error: object) -> str:
    """Return the cause in an OpenVINO exception, without the C++ source locations that wrap it."""
    lines = [line.strip() for line in str(error).splitlines()]
    causes = [line for line in lines if line and not re.match(r"(Exception from |Check '.*' failed at )\S+:$", line)]
    return " ".join(causes or lines)[:600].rstrip(". ") or type(error).__name__
