"""Names from a model, kept as text in Markdown."""

import re

from ovbisect.report.text import plain

# An underscore inside a word is no markup.
_SPECIAL = re.compile(r"[\\`*\[\]|~#$@]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = str.maketrans({"<": "&lt;", "&": "&amp;"})


def escaped(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", plain(text)).translate(_ENTITIES)


def fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
