"""The models of the folders that a suite lists, and the name that each has in the baseline."""

import posixpath
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath

from ovbisect.model.files import EXPORTED
from ovbisect.model.folders import Member, contents_of
from ovbisect.results import Skipped
from ovbisect.suite.baseline import read_baseline


@dataclass
class Exports:
    root: Path
    """The suite's own folder. Paths in plain strings are relative to it."""
    baseline: Path
    listed: Sequence[str]
    """Every file and folder that the suite lists."""
    skipped: list[Skipped] = field(default_factory=list)

    def models(
        self, name: str, path: str, other_uses: Iterable[str], excluded: Collection[str]
    ) -> Iterator[tuple[str, Member]]:
        """Yields each model of a folder, after its name. The main one has the folder's name."""
        contents = contents_of(self.root / path, other_uses)
        self.skipped += [replace(each, model=f"{name}/{each.model}") for each in contents.skipped]
        if not contents.members:  # the hunt says why it has nothing to judge
            yield name, Member(self.root / path, ".")
        main = _main_model(contents.members)
        for member in contents.members:
            own_name = f"{name}/{member.name}"
            # The member, and the folders between it and the listed one.
            steps = [member.name, *map(str, PurePosixPath(member.name).parents[:-1])]
            places = [posixpath.normpath(posixpath.join(path, step)) for step in steps]
            if any(place in excluded for place in places):
                continue
            is_listed = any(place in self.listed for place in places)
            # A model that was one of several keeps its name when the others go.
            if member == main and (name in self._recorded or own_name not in self._recorded or is_listed):
                yield name, member
            elif not is_listed:
                yield own_name, member

    @cached_property
    def _recorded(self) -> Collection[str]:
        return read_baseline(self.baseline).models if self.baseline.exists() else ()


def _main_model(members: Sequence[Member]) -> Member | None:
    """Returns the folder's SavedModel or openvino_model.xml; else its only IR; else its only ONNX."""
    for member in members:
        if member.name in (".", EXPORTED):
            return member
    for suffix in (".xml", ".onnx"):
        found = [each for each in members if "/" not in each.name and each.name.endswith(suffix) and not each.problem]
        if found:
            return found[0] if len(found) == 1 else None
    return None
