"""The dumps of one comparison, opened and labelled."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ovbisect.dumps import fusions
from ovbisect.dumps.readers import open_dump
from ovbisect.dumps.record import Dump, Hints, Item
from ovbisect.errors import InputError
from ovbisect.judge import tolerances
from ovbisect.model.exec_graph import read_exec_graph
from ovbisect.results import Note, RecordSummary
from ovbisect.runtimes import engines


@dataclass(frozen=True)
class Side:
    dump: Dump
    label: str
    """What the report calls it, in the place of a device."""

    def summary(self, paired: Iterable[Item]) -> RecordSummary:
        used = set(paired)
        unpaired = tuple(dict.fromkeys(item.title for item in self.dump.items if item not in used))
        return RecordSummary(str(self.dump.path), self.dump.format, len(self.dump.items), len(used), unpaired)

    @property
    def doubts(self) -> list[str]:
        """A run that its own recording changed beyond rounding can't vouch for the real one."""
        manifest = self.dump.manifest
        is_changed = manifest and manifest.moved > tolerances.floor(self.dump.precision or "f32").rel_l2
        return [f"{self.label}: {text}" for text in manifest.warnings] if manifest and is_changed else []

    @property
    def notes(self) -> list[Note]:
        warnings = self.dump.manifest.warnings if self.dump.manifest and not self.doubts else ()
        notes = [Note("scope", text, (), self.label) for text in warnings]
        return notes + [Note("reference", text, (), self.label) for text in self.dump.caveats]


def _device_of(dump: Dump) -> str:
    if dump.manifest is None:
        return dump.path.absolute().name
    device = dump.manifest.device
    return f"the {device} dump" if device in engines.reference_names() else device


def open_sides(paths: Sequence[Path], hints: Sequence[Hints], exec_graphs: Sequence[Path] = ()) -> list[Side]:
    """Each execution graph goes to the first dump of its plugin that has none. A single one serves both."""
    dumps = [open_dump(path, hint) for path, hint in zip(paths, hints, strict=False)]
    served = set[int]()
    for file in exec_graphs:
        graph = read_exec_graph(file)
        fitting = [at for at, dump in enumerate(dumps) if fusions.fits(dump, graph) and at not in served]
        if not fitting:
            plugin = "GPU" if graph.is_gpu else "CPU"
            raise InputError(f"{file} is the {plugin} plugin's execution graph, and no dump of that plugin needs one.")
        for at in fitting if len(exec_graphs) == 1 else fitting[:1]:
            if (renamed := fusions.through(dumps[at], graph)) is None:
                raise InputError(f"{file} has no layer of {paths[at]}. Give the execution graph of that same run.")
            dumps[at] = renamed
            served.add(at)
    options = (
        list(map(_device_of, dumps)),
        [dump.path.absolute().name for dump in dumps],
        [hint.runner or str(dump.path) for dump, hint in zip(dumps, hints, strict=False)],
        [f"{word} {dump.path.name}" for word, dump in zip(("the first", "the second"), dumps, strict=False)],
    )
    return list(map(Side, dumps, next(labels for labels in options if len(set(labels)) == len(dumps))))
