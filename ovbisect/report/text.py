"""Names, figures and tables as plain text."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ovbisect.model.inputs.shapes import show
from ovbisect.numerics.statistics import Statistics

_NAME_ROOM = 180
_TRACED_NAME = re.compile(r"__module\.([\w.]+)/(\w+)::(\w+)/(\w+)")

Row = tuple[str, str]


def plain(text: str) -> str:
    """Names come from the model, and must not steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def with_module_paths(text: str) -> str:
    """PyTorch's frontend wraps each module's path in names of its own, which tell a user nothing."""

    def shorter(match: re.Match[str]) -> str:
        module, namespace, function, op = match.groups()
        is_implied = namespace == "ov_ext" or op.lower().startswith(function.replace("_", ""))
        return f"{module}/{op}" if is_implied else f"{module}/{function}/{op}"

    return _TRACED_NAME.sub(shorter, text)


def with_op(name: str, op: str) -> str:
    """A traced name ends in its op already."""
    path = with_module_paths(name)
    return name if not op else f"{path.removesuffix(f'/{op}') if path != name else name} ({op})"


def shortened(names: Sequence[str], separator: str = ", ") -> str:
    """The first names and the last, as many as fit a few lines."""
    names = [with_module_paths(name) for name in names]
    if len(names) <= 2 or sum(map(len, names)) <= _NAME_ROOM:
        return separator.join(names)
    fitting = sum(used <= _NAME_ROOM - len(names[-1]) for used in itertools.accumulate(map(len, names[:-2])))
    first = names[: max(fitting, 1)]
    left_out = len(names) - len(first) - 1
    return separator.join(names if left_out == 1 else [*first, f"({left_out} more)", names[-1]])


@dataclass(frozen=True)
class Table:
    rows: Sequence[Sequence[object]]
    headers: Sequence[str]
    hidden: int = 0
    """How many more rows there are."""
    legend: str = ""
    title: str = ""

    def __bool__(self) -> bool:
        return bool(self.rows)

    @property
    def cells(self) -> list[list[str]]:
        return [[readable(str(cell)) for cell in row] for row in self.rows]

    @property
    def footer(self) -> str:
        return f"({self.hidden} more: see --layers or --json)" if self.hidden else self.legend


@dataclass(frozen=True)
class Lines:
    """Text whose indentation matters."""

    lines: Sequence[str]


Block = list[Row] | Table | Lines
"""A part of a report, in no format yet."""


def readable(text: str) -> str:
    return plain(with_module_paths(text))


def figure(value: float | None, form: str = ".1e") -> str:
    return "-" if value is None else "0" if value == 0 else format(value, form)


def milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1e3 * seconds:,.0f}" if abs(seconds) >= 0.1 else f"{1e3 * seconds:.3g}"


def percentage(value: float) -> str:
    return "0%" if not value else "<0.1%" if value < 1e-3 else f"{100 * value:.3g}%"


def values_at_worst(stats: Statistics) -> str:
    got, want = (str(v) if isinstance(v, int) else f"{v:.7g}" for v in (stats.worst_value, stats.worst_reference_value))
    return f"{show(stats.worst_index)} is {got}, not {want}"
