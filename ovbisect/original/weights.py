"""Giving the module the IR's weights, so that the layers are compared on equal terms."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ovbisect.model.module_run import Setup, Step, WeightPair
from ovbisect.original.following import Followed, Follower

_BETTER = 2


class SharedWeights(NamedTuple):
    followed: Followed
    """The first run, with those weights."""
    lossy: Sequence[WeightPair]
    differing: Sequence[WeightPair]


def share_weights(follower: Follower, pairs: Sequence[WeightPair], in_float64: bool) -> SharedWeights:
    """A weight that only resembles the module's may be a folded one. Its layer then agrees less with it, not more."""
    lossy = [pair for pair in pairs if pair.status in ("rounded", "quantised")]
    suspects = [pair for pair in pairs if pair.status == "differs"]

    def follow(differing: Sequence[WeightPair]) -> Followed:
        known = [pair.port for pair in pairs if pair.status != "differs" or pair in differing]
        rest = replace(follower, storage=follower.storage.without(follower.graph, known))
        return rest.follow(Setup(in_float64, tuple((pair.name, pair.port) for pair in (*lossy, *differing))))

    with_its_own = follow([])
    if not suspects:
        return SharedWeights(with_its_own, lossy, [])
    with_the_irs = follow(suspects)
    differing = [pair for pair in suspects if _is_borne_out(pair, with_its_own, with_the_irs)]
    if differing != suspects:
        with_the_irs = follow(differing) if differing else with_its_own
    return SharedWeights(with_the_irs, lossy, differing)


def first_reader(followed: Followed, weight: str) -> Step | None:
    readers = [step for step in followed.run.steps if weight in step.weights and step.shape is not None]
    return next((step for step in readers if not step.is_view), readers[0] if readers else None)


def _is_borne_out(pair: WeightPair, with_its_own: Followed, with_the_irs: Followed) -> bool:
    before, after = first_reader(with_its_own, pair.name), first_reader(with_the_irs, pair.name)
    if before is None or after is None:
        return False
    if pair.is_by_name:
        return after.is_paired or not before.is_paired
    return after.is_paired and _BETTER * after.size < before.size
