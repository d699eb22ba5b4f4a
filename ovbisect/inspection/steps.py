"""What a trace of compilation holds, whether it was made here or read from a log."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True, order=True)
class Touched:
    """A node that a rewrite removed or made."""

    name: str
    op: str
    key: str
    """What OpenVINO calls it."""


@dataclass(frozen=True)
class Rewritten:
    matcher: str
    node: str
    """Where it matched. Both are empty for what a pass over the whole model did."""
    gone: tuple[Touched, ...] = ()
    new: tuple[Touched, ...] = ()
    order: int = 0


@dataclass(frozen=True)
class Matcher:
    name: str
    tries: int
    seconds: float


@dataclass(frozen=True)
class Step:
    """One run of one pass."""

    name: str
    depth: int
    seconds: float | None = None
    """With the passes inside it; None if it never ended."""
    changed: bool = False
    """As the pass itself says, which isn't always so."""
    rewrites: tuple[Rewritten, ...] = ()
    matchers: tuple[Matcher, ...] = ()
    finished: int = 0
    """Its place in the order in which the passes ended."""


@dataclass(frozen=True)
class Attempt:
    """From a debug build's log: a matcher on one node."""

    matcher: str
    node: str
    result: str
    reason: str
    """The innermost mismatch."""


@dataclass(frozen=True)
class Declined:
    node: str
    steps: int | None
    """How many parts of the pattern were tried; None if all of it matched."""


class Placed(NamedTuple):
    step: Step
    rewrite: Rewritten


@dataclass(frozen=True)
class Passes:
    title: str
    steps: tuple[Step, ...] = ()
    """In the order in which they began."""
    seconds: float | None = None
    """Of the whole compilation."""
    failure: str = ""
    limit: str = ""
    """What this trace can't tell."""
    built: tuple[str, ...] = ()
    disabled: tuple[str, ...] = ()
    """The matchers that the pipeline constructed, and the passes that it switched off."""
    declined: tuple[Declined, ...] = ()
    """The nodes on which the pass in question was tried in vain."""
    kernels: Mapping[str, str] = field(default_factory=dict)
    """For each layer, the kernel that it ended in."""
    attempts: tuple[Attempt, ...] = ()

    @property
    def rewrites(self) -> list[Placed]:
        found = (Placed(step, rewrite) for step in self.steps for rewrite in step.rewrites)
        return sorted(found, key=lambda each: each.rewrite.order)

    def own_seconds(self) -> list[float]:
        """Each step's time without that of the steps inside it."""
        own, outer = [step.seconds or 0.0 for step in self.steps], list[int]()
        for at, step in enumerate(self.steps):
            del outer[step.depth :]
            if outer:
                own[outer[-1]] -= step.seconds or 0.0
            outer.append(at)
        return [max(seconds, 0.0) for seconds in own]
