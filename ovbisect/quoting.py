"""Arguments as the user would type them: for sh, or on Windows for both cmd and PowerShell."""

import re
import shlex
import sys
from collections.abc import Iterable

_PLAIN_ON_WINDOWS = re.compile(r"[\w+=:./\\-]+")


def quoted(argument: str) -> str:
    if sys.platform != "win32":
        return shlex.quote(argument)
    if _PLAIN_ON_WINDOWS.fullmatch(argument):
        return argument
    # Backslashes are special only before a quote, which may be the closing one.
    escaped = re.sub(r'(\\*)("|\Z)', lambda found: 2 * found[1] + ('\\"' if found[2] else ""), argument)
    return f'"{escaped}"'


def command_line(arguments: Iterable[str]) -> str:
    return " ".join(map(quoted, arguments))
