"""What the judge says of one segment."""

from dataclasses import dataclass

from ovbisect.numerics.metrics import Error
from ovbisect.numerics.tolerances import Tolerance
from ovbisect.results import Excuse, Status

LOSSY_FEATURES: dict[Excuse, str] = {
    "saturation": "int8 saturation",
    "dynamic": "dynamic quantisation",
    "cache": "the KV cache's precision",
}


@dataclass(frozen=True)
class Judgement:
    status: Status
    error: Error | None = None
    tolerance: Tolerance | None = None
    excuse: Excuse | None = None
    """Why an error above the floor is no fault."""
    nodes: tuple[int, ...] = ()
    """Those that the excuse rests on."""
    unexplained: Error | None = None
    """What is left of a faulty segment's error after ties."""
    graph_agrees: bool | None = None
    """Whether `numpy`, on OpenVINO's graph, sides with the target; None if it can't run the segment."""
    reason: str = ""
    """Why the segment is unchecked."""
    precision: str = "f32"
    """The float type whose rounding was allowed for."""
    in_int8: bool = False
