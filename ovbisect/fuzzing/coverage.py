"""What a model reached in OpenVINO. Each thing is a feature, written as text."""

import itertools

from ovbisect.fuzzing.case import Case
from ovbisect.fuzzing.screen import Outcome, node_number

MATCHER, PAIR, KERNEL = "matcher ", "pair ", "kernel "
_MOST_FUSED = 3


def matchers_of(outcome: Outcome) -> list[str]:
    """Those that rewrote something, in the order in which they first did."""
    return [name for name in outcome.trace.suspects() if outcome.trace.has_matcher(name)]


def features_of(case: Case, outcome: Outcome) -> list[str]:
    matchers, nodes = matchers_of(outcome), case.graph.nodes
    found = [MATCHER + name for name in matchers]
    found += [f"{PAIR}{first} {second}" for first, second in itertools.pairwise(matchers)]
    for kernel in outcome.kernels:
        numbers = [number for name in kernel.names if (number := node_number(name)) is not None]
        ops = [nodes[number].op for number in numbers if number < len(nodes)]
        # The generated kernels of Snippets take any chain of ops, and would swamp the rest.
        fused = ops[:_MOST_FUSED] if kernel.kind != "Subgraph" else ops[:1]
        found.append(KERNEL + " ".join((kernel.kind, kernel.implementation, *fused)))
    return list(dict.fromkeys(found))
