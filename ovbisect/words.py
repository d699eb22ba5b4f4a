"""Names, counts and sizes as they stand in a sentence."""

import difflib
from collections.abc import Iterable, Sequence


def choices(wrong: str, known: Iterable[str], most: int = 12, nearest: bool = False) -> str:
    """A sentence that points from a wrong name to the right ones. `nearest` lists the most similar first."""
    names = list(known)
    if nearest:
        names.sort(key=lambda name: -difflib.SequenceMatcher(None, wrong.lower(), name.lower()).ratio())
    by_lower = {name.lower(): name for name in names}
    close = difflib.get_close_matches(wrong.lower(), by_lower, n=1)
    shown = ", ".join(names[:most]) + (", ..." if len(names) > most else "")
    hint = f"Did you mean {by_lower[close[0]]}? " if close else ""
    return f"{hint}Choose from: {shown or 'none'}."


def in_units(size: float) -> str:
    """A number of bytes, as in 1.5 GiB."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"
