"""Names, counts and sizes as they stand in a sentence."""

import difflib
import math
from collections.abc import Iterable, Sequence
from decimal import Decimal

_MOST_IN_FULL = 1e7
_LEAST_SHARE = 1e-10
_MOST_DIGITS = 15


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


def listed(names: Sequence[str], most: int | None = None) -> str:
    """Returns them as in "a, b and c", or with at most two as in "a, b and 5 more"."""
    if most is not None and len(names) > most:
        names = [*names[:most], f"{len(names) - most} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def percent(share: float, beside: float | None = None) -> str:
    """A relative error to two digits, as in 46% or 0.000012%, or to as many as tell it from the limit `beside` it."""
    if not math.isfinite(share):
        return "an unbounded amount"
    if 0 < share < _LEAST_SHARE:
        return f"under {percent(_LEAST_SHARE)}"
    if share >= _MOST_IN_FULL:
        return f"{100 * share:.1e}%"
    digits = 2
    while beside is not None and digits < _MOST_DIGITS and share != beside:
        if _in_percent(share, digits) != _in_percent(beside, digits):
            break
        digits += 1
    return f"{_in_percent(share, digits).normalize():,f}%"


def _in_percent(share: float, digits: int) -> Decimal:
    return Decimal(f"{100 * share:.{digits}g}")


def as_sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else f"{text}."


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"
