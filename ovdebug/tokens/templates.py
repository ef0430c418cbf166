"""A chat template rendered by Jinja itself, set up as transformers sets it up. GenAI has an engine of its own."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from ovdebug.tokens.chat import Chat
from ovdebug.tokens.clock import moment_of

# These only mark the assistant's part for training.
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


def render(template: str, chat: Chat, special: Mapping[str, str], add_generation_prompt: bool = True) -> str | None:
    """Return None where Jinja does not take the template, or the template does not take the conversation."""
    moment = moment_of(chat.clock) if chat.clock else datetime.now()
    given = {"messages": chat.messages, "tools": chat.tools or None, "add_generation_prompt": add_generation_prompt}
    try:
        return str(
            _compiled(template).render({**special, **given, "strftime_now": moment.strftime, **chat.extra_context})
        )
    except Exception:  # A template is a program, and can raise anything.
        return None


@lru_cache(8)
def _compiled(template: str) -> Any:
    from jinja2.ext import loopcontrols
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **how: json.dumps(
        value, ensure_ascii=ensure_ascii, **how
    )
    environment.globals["raise_exception"] = _refuse
    return environment.from_string(
        _GENERATION_TAG.sub(lambda x: x[1] + ("endif" if x[2] else "if true") + x[3], template)
    )


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
