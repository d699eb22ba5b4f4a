"""A dump's tensors for a person: as a list, or one with its values."""

import re
import sys
from collections.abc import Sequence

import numpy as np

from ovbisect.dumps.record import Dump, Item, Unreadable, Values
from ovbisect.errors import InputError
from ovbisect.model import elements
from ovbisect.model.inputs.shapes import show
from ovbisect.numerics.metrics import norm
from ovbisect.numerics.rounding import Array, widened
from ovbisect.numerics.statistics import Statistics
from ovbisect.report.text import Row, Table, figure, percentage, values_at_worst
from ovbisect.words import counted

Index = tuple[int | slice, ...]
_PART = re.compile(r"(-?\d{1,18})|(-?\d{0,18}):(-?\d{0,18})(?::(-?[1-9]\d{0,17})?)?", re.ASCII)
_ELIDED_ABOVE, _EDGE = 200, 3


def dump_rows(dump: Dump) -> list[Row]:
    calls = f" in {len(dump.calls)} calls" if len(dump.calls) > 1 else ""
    rows = [("Dump", f"{dump.path} ({dump.format}): {counted(len(dump.items), 'tensor')}{calls}")]
    if manifest := dump.manifest:
        release = str(manifest.environment.get("openvino", "")).partition("-")[0]
        run = f"{manifest.model} on {manifest.device} in {manifest.precision}, with OpenVINO {release}"
        rows += [("Run", f"{run}; level {manifest.level}"), *(("Warning", text) for text in manifest.warnings)]
    return rows


def listing(dump: Dump) -> Table:
    rows, problems = [], []
    for number, item in enumerate(dump.items, start=1):
        try:
            figures = _figures(item.load().array)
        except Unreadable as error:
            figures = dict.fromkeys(_figures(np.zeros(0)), "?")
            problems.append(str(error))
        what = item.title, item.call + 1, item.op, item.element or "?", show(item.shape), _layout(item)
        rows.append((number, *what, *(figures[key] for key in ("min", "max", "mean", "NaN", "Inf"))))
    legend = f"{counted(len(problems), 'tensor')} can't be read. {problems[0]}" if problems else ""
    headers = ("#", "tensor", "call", "op", "type", "shape", "layout", "min", "max", "mean", "NaN", "Inf")
    return Table(rows, headers, legend=legend)


def _layout(item: Item) -> str:
    return item.layout.name if item.layout else "Fortran order" if item.is_fortran else "C order"


def _figures(array: Array) -> dict[str, str]:
    flat = array.reshape(-1)
    finite = flat[np.isfinite(flat)]
    wide, found = widened(finite), dict.fromkeys(("min", "max", "mean", "RMS"), "-")
    if wide.size:
        with np.errstate(all="ignore"):
            mean, rms = float(wide.mean()), norm(wide) / wide.size**0.5
        ends = (f"{each:.4g}" if flat.dtype.kind == "f" else str(int(each)) for each in (finite.min(), finite.max()))
        found = {"min": next(ends), "max": next(ends), "mean": f"{mean:.4g}", "RMS": f"{rms:.4g}"}
    counts = {"zeros": flat == 0, "NaN": np.isnan(flat), "Inf": np.isinf(flat)}
    return found | {name: f"{np.count_nonzero(each):,}" for name, each in counts.items()}


def tensor_rows(item: Item, values: Values) -> list[Row]:
    pads = ", ".join(f"{axis} {a}+{b}" for axis, (a, b) in item.layout.pads.items()) if item.layout else ""
    rows = [
        (
            "Tensor",
            item.title
            + (f", of {item.layer}" if item.layer not in ("", item.title) else "")
            + f" ({item.op})" * bool(item.op),
        ),
        ("From", item.place),
        ("Type", item.element or "not recorded"),
        ("Shape", "not recorded" if item.shape is None else show(item.shape)),
        ("Layout", _layout(item) + f", padded by {pads}" * bool(pads)),
        ("Statistics", ", ".join(f"{name} {text}" for name, text in _figures(values.array).items())),
    ]
    sample = [("Sample", f"The dump has only these {values.array.size:,} values.")]
    return rows if values.picks is None else rows + sample


def parse_index(text: str, shape: Sequence[int]) -> Index:
    parts = [part.strip() for part in text.strip().strip("[]").split(",")]
    if "..." in parts:
        at = parts.index("...")
        parts[at : at + 1] = [":"] * (len(shape) - len(parts) + 1)
    matches = [_PART.fullmatch(part) for part in parts]
    if not all(matches) or len(parts) > len(shape):
        raise InputError(
            f"--index {text} doesn't fit the shape {show(shape)}. Write it as NumPy does, as in 0,3,:,1:5."
        )
    index: list[int | slice] = []
    for axis, (match, size) in enumerate(zip(filter(None, matches), shape, strict=False)):
        if match[1] and not -size <= int(match[1]) < size:
            raise InputError(f"--index {text} lies outside the shape {show(shape)}, on axis {axis}. Count from 0.")
        bounds = (int(each) if each not in (None, "", "-") else None for each in match.groups()[1:])
        index.append(int(match[1]) % size if match[1] else slice(*bounds))
    return tuple(index)


def offset_rows(item: Item, shape: Sequence[int], index: Index) -> list[Row]:
    """For a single element: where it lies in the memory that was dumped."""
    places = [at for at in index if isinstance(at, int)]
    if len(places) != len(shape) or not places:
        return []
    if item.layout and tuple(shape) == item.shape:
        offset = item.layout.offset(shape, places)
    else:
        offset = int(np.ravel_multi_index(places, shape, order="F" if item.is_fortran else "C"))
    is_sized = item.element in (*elements.NATIVE, "bf16")
    byte = f", which is byte {elements.byte_size(str(item.element), (offset,)):,} of its data" if is_sized else ""
    return [("Offset", f"{show(places)} is element {offset:,} in {_layout(item)}{byte}")]


def difference_rows(other: Item, stats: Statistics) -> list[Row]:
    rows = [("Against", other.place)]
    if stats.shape != stats.reference_shape:
        return [*rows, ("Error", f"the shapes differ: {show(stats.shape)} and {show(stats.reference_shape)}")]
    sizes = f"rel L2 {figure(stats.rel_l2)}, max abs {figure(stats.max_abs)}, mean abs {figure(stats.mean_abs)}"
    rows.append(
        (
            "Error",
            f"{sizes}, cosine {figure(stats.cosine, '.5f')}; {percentage(stats.outside_limits)} outside"
            f" rtol {figure(stats.rtol, 'g')} and atol {figure(stats.atol, '.2g')}",
        )
    )
    is_off = stats.worst_index is not None and (stats.max_abs or stats.outside_limits)
    return [*rows, ("Worst element", values_at_worst(stats))] if is_off else rows


def values_text(array: Array, full: bool, width: int) -> str:
    """Elided, an axis keeps its ends. With many axes it keeps fewer, so that the text stays short."""
    edge = next((each for each in range(_EDGE, 1, -1) if np.prod(np.minimum(array.shape, 2 * each)) <= 1296), 1)
    threshold = sys.maxsize if full else _ELIDED_ABOVE
    digits = None if array.size <= 1 or full else 5
    return np.array2string(
        array,
        width,
        digits,
        False,
        threshold=threshold,
        edgeitems=edge,
        floatmode="unique" if digits is None else "maxprec",
    )
