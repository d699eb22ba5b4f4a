"""What OpenVINO's passes did to a model, from the pass filter's log."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

# On Windows, OpenVINO's own logs put a keyword before each type.
_NAMESPACE = re.compile(r"^[^<]*::|\b(class|struct) ")
# Windows takes none of the first in the name of a file.
_IN_A_PASS, _IN_A_FILE = ":<>", ";{}"
# These annotate nodes for later passes or for the plugin, and rewrite nothing.
_ONLY_MARKS = re.compile(
    r"Mark|^(Disable|Enable|Keep|Init|Validate)|RuntimeInfo|Attribute|Preserved|^(Propagate|Align)"
)


class Skip(NamedTuple):
    name: str
    node: str = ""
    """The node's key in the Graph; empty for everywhere."""


class Rewrite(NamedTuple):
    name: str
    node: str
    """Empty for a pass over the whole model, which has no matcher to name."""
    is_lowering: bool = False
    """Whether it is a step of Snippets, the CPU plugin's code generator, and not of the graph's pipeline."""


class Term(NamedTuple):
    """An op of a model in the middle of compilation."""

    op: str
    name: str
    inputs: tuple[str, ...]
    """Their keys among the model's terms."""


class Change(NamedTuple):
    """All the ops of a model before and after one rewrite."""

    node: str
    before: dict[str, Term]
    after: dict[str, Term]


@dataclass(frozen=True)
class Trace:
    passes: tuple[str, ...] = ()
    rewrites: tuple[Rewrite, ...] = ()
    vetoes: tuple[Skip, ...] = ()
    changes: tuple[Change, ...] = ()
    """Those of the watched pass."""

    def has_matcher(self, name: str) -> bool:
        return any(each.name == name and each.node for each in self.rewrites)

    def suspects(self) -> list[str]:
        """The passes that can be blamed: matchers first, in the order in which they fired."""
        real = [each for each in self.rewrites if not each.is_lowering and not _ONLY_MARKS.search(each.name)]
        return list(dict.fromkeys(each.name for each in sorted(real, key=lambda each: not each.node)))


def short_name(name: str) -> str:
    return _NAMESPACE.sub("", name)


def fit_for_a_file(name: str) -> str:
    """Returns a pass's name as it stands in the names of snapshots on Windows."""
    return name.translate(str.maketrans(_IN_A_PASS, _IN_A_FILE))


def snapshot_name(path: Path) -> str:
    """Returns the name that OpenVINO meant to give: the model's, a number and the pass's."""
    return path.stem.translate(str.maketrans(_IN_A_FILE, _IN_A_PASS))


def op_name(cpp_type: str) -> str:
    return re.sub(r".*::|>", "", cpp_type)


def records_of(log: Path) -> Iterator[tuple[str, str, str]]:
    """Reads the log and deletes it. One that a crash cut short gives what it holds."""
    fields = log.read_bytes().decode(errors="replace").split("\0")[:-1] if log.exists() else []
    log.unlink(missing_ok=True)
    return zip(fields[::3], fields[1::3], fields[2::3], strict=False)


def read_trace(log: Path) -> Trace:
    passes, rewrites, vetoes, changes = [], [], [], []
    # For each pass that is running: its name, and whether anything ran inside it.
    running: list[tuple[str, bool]] = []
    ops: dict[str, dict[str, Term]] = {"B": {}, "A": {}}
    for kind, full_name, node in records_of(log):
        name = short_name(full_name)
        in_snippets = any("snippets" in each.lower() for each in (full_name, *(outer for outer, _ in running)))
        if kind in "PR" and running:
            running[-1] = running[-1][0], True
        if kind == "P":
            passes.append(name)
            running.append((full_name, False))
        elif kind in "CE" and running:
            # A group heals whenever its matcher does, so only a pass with nothing inside it is named.
            if not running.pop()[1] and kind == "C":
                rewrites.append(Rewrite(name, "", in_snippets))
        elif kind == "V":
            vetoes.append(Skip(name, node))
        elif kind == "W":
            ops = {"B": {}, "A": {}}
        elif kind in ops:
            links, _, node_name = node.partition(":")
            address, *inputs = links.split()
            ops[kind][address] = Term(op_name(full_name), node_name, tuple(inputs))
        elif kind == "R":
            rewrites.append(Rewrite(name, node, in_snippets))
            if ops["A"]:
                changes.append(Change(node, ops["B"], ops["A"]))
                ops = {"B": {}, "A": {}}
    # The pass in which the process died.
    rewrites += [Rewrite(short_name(name), "") for name, has_inner in running[-1:] if not has_inner]
    return Trace(tuple(dict.fromkeys(passes)), tuple(rewrites), tuple(vetoes), tuple(changes))
