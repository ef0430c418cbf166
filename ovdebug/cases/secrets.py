"""Keeping tokens and passwords out of a case."""

import re
from typing import Any

from ovdebug.experiments.data import UNKNOWN, Native

_SECRET = re.compile(r"secret|passw|credential|(token|key|auth|authorization|cookie)$", re.IGNORECASE)


def without_secrets(described: dict[str, Any]) -> dict[str, Any]:
    """Return properties or keywords without the texts whose names suggest a secret."""

    def kept(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return without_secrets(value)
        is_secret = isinstance(value, str | list) and _SECRET.search(key)
        return Native(UNKNOWN, {"what": "a secret"}) if is_secret else value

    return {key: kept(key, value) for key, value in described.items()}
