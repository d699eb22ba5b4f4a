"""Two dumps without their model: where do they first differ by more than rounding? One pair is in memory at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ovbisect.compare.sides import Side
from ovbisect.dumps.align import Sides, align
from ovbisect.dumps.pairing import pair_items, renamed
from ovbisect.dumps.record import Dump, Item, Unreadable
from ovbisect.judge.chained import Chain
from ovbisect.judge.judgement import Judgement
from ovbisect.judge.symptoms import symptom_of
from ovbisect.model.inputs.shapes import show
from ovbisect.numerics.metrics import Error, is_all_nan, is_blank, measure
from ovbisect.numerics.rounding import Array
from ovbisect.numerics.statistics import Statistics, describe
from ovbisect.results import Status
from ovbisect.subject.options import Options
from ovbisect.words import percent

_UNREAD = Judgement("unchecked")


@dataclass(frozen=True)
class Pair:
    ours: Item
    theirs: Item
    depth: int
    judgement: Judgement = _UNREAD
    words: str = ""
    """How it differs, or why it is unchecked."""
    is_sample: bool = False
    statistics: Statistics | None = None
    blind_spot: str = ""
    """Why agreeing on it shows nothing, if that is so."""

    @property
    def status(self) -> Status:
        return self.judgement.status

    @property
    def op(self) -> str:
        return self.ours.op or self.theirs.op

    @property
    def is_source(self) -> bool:
        return any(item.role in ("input", "constant") for item in (self.ours, self.theirs))

    @property
    def name(self) -> str:
        """As the model has it, if either side knows that."""
        exact = next((item for item in (self.ours, self.theirs) if not item.mangling), self.ours)
        return self.ours.layer or self.theirs.layer or exact.title


def paired(first: Side, second: Side, names: Mapping[str, str]) -> tuple[Side, list[Pair]]:
    """In execution order, if either side has one. With them comes the first side as the map renamed it."""
    first = replace(first, dump=renamed(first.dump, second.dump.items, names)) if names else first
    ours, theirs, found = first.dump, second.dump, list[Pair]()
    if lone := _lone_pair(ours, theirs):
        return first, [lone]
    is_single = len(ours.calls) == len(theirs.calls) == 1
    by_call: list[dict[int, list[Item]]] = [{}, {}]
    for groups, dump in zip(by_call, (ours, theirs), strict=True):
        for item in dump.items:
            groups.setdefault(0 if is_single else item.call, []).append(item)
    for call in sorted(by_call[0].keys() & by_call[1].keys()):
        pairs = pair_items(by_call[0][call], by_call[1][call])
        leader = 0 if ours.is_ordered or not theirs.is_ordered else 1
        places = {item: at for at, item in enumerate(by_call[leader][call])}
        for both in sorted(pairs.items(), key=lambda both: places[both[leader]]):
            item = both[leader]
            found.append(Pair(*both, item.node[0] if item.node else item.step or places[item]))
    return first, found


def _lone_pair(ours: Dump, theirs: Dump) -> Pair | None:
    """A file with one tensor is meant for the other side's only tensor, whatever the two are called."""
    if len(ours.items) == len(theirs.items) == 1 and (ours.is_lone_tensor or theirs.is_lone_tensor):
        return Pair(ours.items[0], theirs.items[0], 0)
    return None


@dataclass
class DumpComparison:
    first: Side
    second: Side
    options: Options
    precision: str

    def judged(self, pairs: Sequence[Pair]) -> Iterator[Pair]:
        chain, call = Chain(self.precision, self.options.limits().most_loss), None
        for done, pair in enumerate(pairs):
            self.options.progress("Comparing", done, len(pairs))
            if pair.ours.call != call:
                chain.start_a_call()
                call = pair.ours.call
            try:
                sides = align(pair.ours, pair.theirs)
            except Unreadable as error:
                yield replace(pair, words=str(error))
                continue
            result = self._described(pair, sides, chain)
            if result.status == "healthy" and result.judgement.error and not pair.is_source:
                chain.inherit(result.judgement.error, pair.depth)
            yield result

    def _described(self, pair: Pair, sides: Sides, chain: Chain) -> Pair:
        """Returns the pair with its judgement, held against the user's own limits too."""
        judgement = chain.judge(sides.first, sides.second, sides.slack, pair.depth)
        limits, left = self.options.limits(), judgement.unexplained or Error()
        is_output = "output" in (pair.ours.role, pair.theirs.role)
        statistics = self.describe(sides) if self.options.layers or limits.are_by_element or is_output else None
        words = ""
        if judgement.status == "differs":
            words = _how(sides, judgement)
        elif limits.max_error is not None and left.rel_l2 > limits.max_error:
            words = f"it is off by {percent(judgement.size)}, over --max-error {limits.max_error:g}"
        elif is_output and sides.slack is None and (part := chain.part_over_the_limit(sides.first, sides.second)):
            words = f"its part {part.subscript} is off by {percent(part.rel_l2)}"
        elif statistics and limits.are_by_element and _is_outside(sides, statistics):
            words = f"{100 * statistics.outside_limits:.3g}% of it lies outside the limits"
        if words:
            judgement = replace(judgement, status="differs")
        blind_spot = _blind_spot(pair.name, sides.second) if judgement.status == "not exercised" else ""
        return replace(
            pair,
            judgement=judgement,
            words=words,
            is_sample=sides.is_sample,
            statistics=statistics,
            blind_spot=blind_spot,
        )

    def describe(self, sides: Sides) -> Statistics:
        return describe(sides.first, sides.second, self.precision, self.options.rtol, self.options.atol)


def _blind_spot(name: str, values: Array) -> str:
    """A constant or empty tensor is a result like any other. NaN is none, and nor is what printing left of it."""
    if is_all_nan(values):
        return f"{name} is NaN throughout on both sides"
    return "" if is_blank(values) else f"{name} was printed with too few digits"


def _is_outside(sides: Sides, stats: Statistics) -> bool:
    if not stats.outside_limits or sides.slack is None:
        return bool(stats.outside_limits)
    limit = (stats.atol or 0) + (stats.rtol or 0) * np.abs(sides.second) + sides.slack
    return not measure(sides.first, sides.second, excused=np.nan_to_num(limit)).is_zero


def _how(sides: Sides, judgement: Judgement) -> str:
    assert judgement.unexplained is not None
    assert judgement.tolerance is not None
    if not judgement.unexplained.same_shape:
        return f"it has the shape {show(sides.first.shape)}, not {show(sides.second.shape)}"
    beyond = f"it is off by {percent(judgement.size)}, where rounding explains {percent(judgement.tolerance.rel_l2)}"
    return symptom_of(judgement.unexplained, judgement.tolerance) or beyond
