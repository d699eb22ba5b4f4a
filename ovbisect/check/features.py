"""Which of the lossy features that a property switches off were on in a run."""

from ovbisect.judge import table
from ovbisect.judge.allowances import Feature
from ovbisect.model.graph import Port
from ovbisect.model.probe import Record
from ovbisect.model.segments import Segment
from ovbisect.runtimes.runtime import Runtime
from ovbisect.runtimes.variation import Variation


def switched_on(target: Runtime, record: Record) -> dict[Feature, Variation]:
    """Returns each with the way to do without it."""
    ways = {feature: target.backend.switch_off(feature.excuse, target, record) for feature in table.FEATURES}
    return {feature: way for feature, way in ways.items() if way}


def may_be_at_work(target: Runtime, record: Record) -> bool:
    """Whether this run had one of the features switched on, and the model a node at which it acts."""
    everything = Segment(Port(0), tuple(range(len(target.graph.nodes))), ())
    return any(feature.acts_at(target.graph, everything) for feature in switched_on(target, record))
