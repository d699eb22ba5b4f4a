"""Does rounding explain how far a tensor of the IR is from the original's?"""

from dataclasses import dataclass, replace

import numpy as np

from ovbisect.interpreter.noise import Noise, Simulation
from ovbisect.interpreter.registry import Unsupported
from ovbisect.interpreter.run import run
from ovbisect.judge import ratios, tolerances
from ovbisect.judge.tolerances import Tolerance
from ovbisect.model.bodies import computed_types
from ovbisect.model.calls import Tensors
from ovbisect.model.graph import Graph, Port
from ovbisect.numerics.metrics import Error, measure
from ovbisect.numerics.rounding import Array, lossiest
from ovbisect.original.storage import Storage
from ovbisect.results import Excuse, Status

# What a quantiser may do to one layer. The outputs' limit judges what they all do together.
_MOST_QUANTISED = 0.6
_STEADY = 100


@dataclass(frozen=True)
class Agreement:
    status: Status
    error: Error
    tolerance: Tolerance
    excuse: Excuse | None = None
    is_steady: bool = False
    """For an unchecked one: whether the IR gives the same in its own types as in float64, whatever might have moved."""

    @property
    def differs(self) -> bool:
        return self.status == "faulty"


def judge(
    graph: Graph, storage: Storage, port: Port, cuts: Tensors, sides: tuple[Array, Array], precision: str = "f32"
) -> Agreement:
    """`sides` are the IR's tensor and the original's. Both were computed from `cuts`, the original's in `precision`."""
    nodes = graph.cone([port], cuts, updates=False).nodes
    precision = lossiest([precision, *computed_types(graph, nodes)])
    error, floor = measure(*sides, precision), tolerances.floor(precision)
    if floor.admits(error):
        return Agreement("healthy", error, floor)
    if not error.same_shape:
        return Agreement("faulty", error, floor)
    if storage.is_calibrated or not storage.quantised.isdisjoint(nodes):
        if error.lost or (error.size > _MOST_QUANTISED and port not in graph.outputs.values()):
            return Agreement("faulty", error, tolerances.up_to(_MOST_QUANTISED))
        return Agreement("healthy", error, tolerances.up_to(max(_MOST_QUANTISED, error.size)), "quantised")

    # The original defines what OpenVINO's specification leaves open, but for an Inf or the like cast to an integer.
    simulation = Simulation(
        graph,
        precision,
        compressed=storage.rounded,
        opens_undefined=False,
        open_in_any_standard=("Convert", "ReduceProd"),
        has_wide_inputs=True,
    )
    feeds = {each: tensor.load for each, tensor in cuts.items()}
    try:
        noise = simulation.size(port, feeds)
        agreement = _by_noise(
            noise, sides, precision, "sensitive" if storage.rounded.isdisjoint(nodes) else "compressed"
        )
        if agreement.status != "unchecked":
            return agreement
        ((_, declared),) = run(graph, [port], feeds, as_declared=True)
    except Unsupported:
        return Agreement("faulty", error, floor)
    return replace(agreement, is_steady=_STEADY * measure(declared, noise.exact).size < min(error.size, 1))


def _by_noise(noise: Noise, sides: tuple[Array, Array], precision: str, excuse: Excuse) -> Agreement:
    tolerance = tolerances.floor(precision).widened(noise.level)
    error = left = measure(*sides, precision, median=True)
    if not tolerance.admits(error):
        if noise.slack is None or noise.slack.size != sides[0].size:
            return Agreement("faulty", error, tolerance)
        slack, excuse = noise.slack.reshape(sides[0].shape), "tie"
        if not tolerance.admits(measure(*sides, precision, slack, median=True)):
            return Agreement("faulty", error, tolerance)
        left = measure(*sides, precision, slack if noise.undefined else np.where(np.isinf(slack), 0, slack))
    # A bound that would accept a gross fault shows nothing, unless the error is small all the same.
    if ratios.is_gross(left.size):
        return Agreement("unchecked", error, tolerance, excuse)
    return Agreement("healthy", error, tolerances.up_to(min(tolerance.rel_l2, 0.1)), excuse)
