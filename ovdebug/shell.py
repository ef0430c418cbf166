"""Command lines for a user to paste. No word in one can act as anything but an argument."""

import os
import re
import shlex
from collections.abc import Sequence

IS_WINDOWS = os.name == "nt"
_EITHER = "PowerShell or cmd"
_BARE = re.compile(r"--?[A-Za-z][\w-]*|[0-9]{1,9}|[A-Za-z./\\][\w./\\:-]*", re.ASCII)
# What PowerShell or cmd acts on even between double quotes. PowerShell takes typographic quotes for quotes.
_ACTIVE = re.compile('[$`%!"\u201c-\u201e]')


def command_line(words: Sequence[object], windows: bool = IS_WINDOWS) -> str:
    """Return a command to print. One that cmd and PowerShell would read differently says whose it is."""
    shell, line = for_a_shell(words, windows)
    return f"(in {shell}) {line}" if windows and shell != _EITHER else line


def for_a_shell(words: Sequence[object], windows: bool = IS_WINDOWS) -> tuple[str, str]:
    """Return where the command can be pasted, and the command."""
    texts = [*map(str, words)]
    if not windows:
        return "a shell", " ".join(map(_for_posix, texts))
    if all(word and word.isprintable() and not _ACTIVE.search(word) for word in texts):
        line = " ".join(word if _BARE.fullmatch(word) else _in_double_quotes(word) for word in texts)
        return _EITHER if _BARE.fullmatch(texts[0]) else "cmd, or in PowerShell after an &", line
    line = " ".join(map(_for_powershell, texts))
    return "PowerShell", line if _BARE.fullmatch(texts[0]) else f"& {line}"


def _in_double_quotes(word: str) -> str:
    """A backslash before the closing quote would escape it."""
    return '"' + re.sub(r"\\+$", r"\g<0>\g<0>", word) + '"'


def _for_posix(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    # A page cannot hold every character, and a terminal would act on some as they are pasted.
    parts = (
        c if c.isprintable() and c not in "\\'!" else "".join(map("\\x{:02x}".format, os.fsencode(c))) for c in word
    )
    return f"$'{''.join(parts)}'"


def _for_powershell(word: str) -> str:
    if _BARE.fullmatch(word):
        return word
    if word.isprintable():
        return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'"
    # Windows' own PowerShell has no escape for a code point.
    parts = (c if c.isalnum() or c == " " else f"$([char]::ConvertFromUtf32({ord(c)}))" for c in word)
    return f'"{"".join(parts)}"'
