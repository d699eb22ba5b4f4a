"""The passes of a fault whose smallest case misleads: in the whole model another pass comes first, or takes over."""

from collections.abc import Iterator

from ovbisect.diagnose.case import CrashCase
from ovbisect.diagnose.diagnosis import Diagnosis, PassSkip
from ovbisect.diagnose.lab import Lab
from ovbisect.diagnose.passes import PassSearch
from ovbisect.diagnose.region import grown
from ovbisect.diagnose.shrink import MinimalCase, in_place
from ovbisect.model.naming import names_of
from ovbisect.model.probe import Probe

# A larger pattern reaches about so many layers beyond the smallest case.
_REACH = 3


def skips_in_the_whole_model(diagnosis: Diagnosis) -> Iterator[PassSkip]:
    """Each try compiles the whole model, so only the passes that rewrite layers near the fault are searched."""
    whole = _whole_case(diagnosis)
    if whole is None or diagnosis.minimal is None:
        return
    graph = diagnosis.check.graph
    near = frozenset(names_of(graph.layers(grown(graph, diagnosis.minimal.nodes, _REACH))))
    search = PassSearch(Lab(whole), near)
    yield from search.proofs(search.healing_sets())


def _whole_case(diagnosis: Diagnosis) -> MinimalCase | None:
    """None if the whole model was searched already, or if the fault has no place in it."""
    check, minimal = diagnosis.check, diagnosis.minimal
    if minimal is None or minimal.is_whole or diagnosis.inside:
        return None
    if failure := check.baseline.failure:
        case = CrashCase(check.judge(), Probe(tuple(check.graph.outputs.values()), check.calls, whole=True), failure)
        return MinimalCase(check.target, case, case.assess(failure), ())
    if diagnosis.segment is None:
        return None
    return in_place(check.target, minimal.case.judge, diagnosis.segment, check.calls)
