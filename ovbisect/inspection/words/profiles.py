from collections import defaultdict
from collections.abc import Sequence

from ovbisect.inspection.timings import Matched, Memory, Profile, Timed
from ovbisect.report.text import Block, Row, Table, milliseconds, percentage, shortened
from ovbisect.words import counted, in_units

_ROWS = 10


def _legend(count: int, shown: Sequence[object]) -> str:
    return f"({count - len(shown):,} more: see --all)" * (len(shown) < count)


def _title(profile: Profile) -> str:
    precision = profile.settings.get("INFERENCE_PRECISION_HINT")
    return profile.title + (f" ({precision})" if precision not in (None, "dynamic") else "")


def of_profile(profile: Profile, everything: bool) -> list[Block]:
    total, rows = profile.layer_seconds or 1, [("Profile", _title(profile))]
    rows += [("", f"One inference is {profile.calls} calls in order, on one state.")] * (profile.calls > 1)
    phases = [
        (
            p.name,
            p.runs,
            *map(milliseconds, (p.median, p.first, p.least, p.p90, p.most)),
            "-" if p.peak_bytes is None else in_units(p.peak_bytes),
        )
        for p in profile.phases
    ]
    ops: dict[str, list[Timed]] = defaultdict(list)
    for layer in profile.layers:
        ops[layer.op].append(layer)
    by_op = sorted(((op, len(each), sum(e.seconds for e in each)) for op, each in ops.items()), key=lambda row: -row[2])
    most = None if everything else _ROWS
    layers = [
        (e.name, e.op, milliseconds(e.seconds), percentage(e.seconds / total), e.kernel, e.precision)
        for e in profile.layers[:most]
    ]
    types = [(op, count, milliseconds(seconds), percentage(seconds / total)) for op, count, seconds in by_op[:most]]
    return [
        rows,
        Table(phases, ("phase", "runs", "median ms", "first", "min", "p90", "max", "peak memory")),
        Table(
            layers, ("layer", "op", "ms", "share", "kernel", "precision"), legend=_legend(len(profile.layers), layers)
        ),
        Table(types, ("op", "layers", "ms", "share"), legend=_legend(len(by_op), types)),
        [*_shares(profile), *(_memory(profile.memory) if profile.memory else ())],
    ]


def _shares(profile: Profile) -> list[Row]:
    if not (total := profile.layer_seconds):
        return []
    text = f"{milliseconds(total)} ms"
    if profile.counted_seconds:
        text += f", of the {milliseconds(profile.counted_seconds)} ms that an inference takes with the counters on"
    rows = [("All layers", text)]
    kinds = {
        "Reorders": [e for e in profile.layers if e.is_reorder],
        "Reference kernels": [e for e in profile.layers if e.is_reference],
    }
    for label, found in kinds.items():
        ops = f": {shortened(list(dict.fromkeys(each.op for each in found)))}" * (bool(found) and label != "Reorders")
        rows.append(
            (
                label,
                f"{percentage(sum(e.seconds for e in found) / total)} of that, in {counted(len(found), 'layer')}{ops}",
            )
        )
    return rows


def _memory(memory: Memory) -> list[Row]:
    rows = [("Weights", f"{in_units(memory.weights)}; the process takes {in_units(memory.idle or 0)} without a model")]
    if memory.live:
        largest = ", ".join(f"{name} {in_units(size)}" for name, size in memory.largest_live.items())
        rows.append(
            ("Live tensors", f"about {in_units(memory.live)} at most, at {memory.live_at}; the largest: {largest}")
        )
    if memory.device:
        used = ", ".join(f"{kind} {in_units(size)}" for kind, size in memory.device.items() if size)
        rows.append(("On the device", used or "none in use"))
    if memory.growth is not None:
        growth = in_units(memory.growth) if memory.growth > 0 else "none"
        rows.append(("Growth", f"{growth} over {counted(memory.growth_runs, 'warm inference')}"))
    return rows


def of_two(first: Profile, second: Profile, matched: Sequence[Matched], everything: bool) -> list[Block]:
    def ratio(ours: float | None, theirs: float | None) -> str:
        return f"{theirs / ours:.2f}x" if ours and theirs else "-"

    medians = [{phase.name: phase.median for phase in each.phases} for each in (first, second)]
    for side, profile in zip(medians, (first, second), strict=True):
        side["all layers"] = profile.layer_seconds
    both = [(name, medians[0].get(name), medians[1].get(name)) for name in dict.fromkeys((*medians[0], *medians[1]))]
    phases = [(name, milliseconds(a), milliseconds(b), ratio(a, b)) for name, a, b in both]
    rows = [
        (
            e.name,
            milliseconds(e.first),
            milliseconds(e.second),
            ratio(e.first, e.second),
            *(", ".join(k[:2]) for k in (e.first_kernels, e.second_kernels)),
        )
        for e in matched[: None if everything else _ROWS]
    ]
    headers = ("largest changes", "first ms", "second ms", "ratio", "first's kernels", "second's kernels")
    return [
        [("First", _title(first)), ("Second", _title(second))],
        Table(phases, ("median", "first ms", "second ms", "ratio")),
        Table(rows, headers, legend=_legend(len(matched), rows)),
    ]
