"""What every listener needs: standing in for a method, and the script's line."""

import inspect
import sysconfig
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, wraps
from pathlib import Path
from typing import Any, Literal

from ovdebug.runners.unheard import is_busy

PACKAGE = Path(__file__).parent.parent
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# The frames of these are between a script and OpenVINO.
_IN_BETWEEN = ("interception.py", "patching.py", "watch.py")


def patch(stack: ExitStack, owner: Any, name: str, handler: Callable[..., Any]) -> None:
    """The handler gets the name, the original and the arguments. Classes change in place, for names bound earlier."""
    original = getattr(owner, name)

    @wraps(original)
    def heard(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if is_busy() else handler(name, original, *args, **kwargs)

    replace_member(stack, owner, name, heard)


def replace_member(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, value)


def script_line() -> str | None:
    """Return the innermost line of the user's own code, or else that of the library which called."""
    frame, fallback = inspect.currentframe(), None
    while frame := frame and frame.f_back:
        whose, name = owner_of(frame.f_code.co_filename)
        if whose == "user":
            return f"{name}:{frame.f_lineno}"
        if whose == "library":
            fallback = fallback or f"{name}:{frame.f_lineno}"
    return fallback


@cache
def owner_of(file: str) -> tuple[Literal["ovdebug", "library", "user"], str]:
    """Return whose code a file is, and its name."""
    if (path := Path(file)).is_relative_to(PACKAGE):
        return "ovdebug", path.name
    is_library = file.startswith((_STANDARD_LIBRARY, "<frozen")) or {"site-packages", "dist-packages"} & {*path.parts}
    return "library" if is_library or path.name == "_ov_api.py" else "user", path.name


def is_called_by_ovdebug() -> bool:
    """Whether the model is one of a stepper or the like, which the script uses to look for itself."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        file = frame.f_code.co_filename
        if owner_of(file)[0] == "user":
            return False
        if Path(file).is_relative_to(PACKAGE / "runners") and Path(file).name not in _IN_BETWEEN:
            return True
    return False
