"""Stopping the clock of a chat template that prints the date, as Llama 3.2's does.

A clock is a local time in ISO 8601 with its offset, a space and the name of its zone.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from typing import Any

_FUNCTION = "strftime_now"
# The directives that GenAI knows on every system. It prints others, such as %-d, as they stand.
_DIRECTIVES = "aAbBcCdDeFgGhHIjmMprRSTuUVwWxXyYzZ"


def reads_clock(template: str) -> bool:
    return _FUNCTION in template


def now() -> str:
    moment = datetime.now().astimezone()
    return f"{moment.isoformat(timespec='seconds')} {moment.tzname()}"


def moment_of(clock: str) -> datetime:
    """Raise ValueError for what is no clock."""
    time, _, zone = clock.partition(" ")
    moment = datetime.fromisoformat(time)
    if (offset := moment.utcoffset()) is None:
        raise ValueError(f"the time {time} has no offset")
    # The name goes into a template, so it must not be able to end its quotes.
    return moment.replace(tzinfo=timezone(offset, re.sub(r"[^\w +:-]", "", zone)))


def at_time(template: str, clock: str) -> str:
    """Return a template that prints this time whenever it is rendered."""
    if not (clock and reads_clock(template)):
        return template
    moment = moment_of(clock)
    texts = {letter: moment.strftime(f"%{letter}") for letter in _DIRECTIVES}
    texts |= {"s": str(int(moment.timestamp())), "n": "\\n", "t": "\\t"}
    filled = "".join(f'.replace("%{letter}", "{text}")' for letter, text in texts.items())
    body = f'format.replace("%%", "<percent>"){filled}.replace("<percent>", "%")'
    # The line break after a block is dropped, and lets the template begin on a line of its own as before.
    return f"{{% macro {_FUNCTION}(format) %}}{{{{ {body} }}}}{{% endmacro %}}\n{template}"


@contextmanager
def stopped_clock(tokenizer: Any, clock: str) -> Iterator[None]:
    """Have one of GenAI's tokenizers, and so its pipeline, render this time. An empty clock leaves it running."""
    if not clock:
        yield
        return
    template = tokenizer.chat_template
    tokenizer.set_chat_template(at_time(template, clock))
    try:
        yield
    finally:
        tokenizer.set_chat_template(template)
