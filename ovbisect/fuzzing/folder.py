"""A campaign's folder: `campaign.json`, and a `finding-N` for each fault."""

import base64
import itertools
import json
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from ovbisect.errors import InputError
from ovbisect.files import read_json, write_atomically
from ovbisect.fuzzing.case import Case
from ovbisect.fuzzing.guide import Experience
from ovbisect.fuzzing.hunting import CASE_FILE
from ovbisect.report.findings import BUG_REPORT
from ovbisect.results import Finding, strict_json
from ovbisect.results.fuzzing import Fault

VERSION = 1
_STATE_FILE = "campaign.json"
_MOST_BYTES = 2**28
_START_AFRESH = "Give --out another folder."


@dataclass
class Entry:
    """A fault. Its paths are relative to the campaign's folder, which may be moved."""

    fault: Fault
    finding: Finding


@dataclass
class State:
    """All that the next run into the folder needs."""

    subject: str
    """In words: what the models run on. Faults of different subjects don't mix."""
    release: str = ""
    models: int = 0
    entries: list[Entry] = field(default_factory=list)
    signatures: dict[str, str] = field(default_factory=dict)
    experience: Experience = field(default_factory=Experience)


def read_state(folder: Path, subject: str) -> State:
    """A new one if the folder holds no campaign."""
    path = folder / _STATE_FILE
    if not os.path.lexists(path):
        return State(subject)
    fields = read_json(path, _MOST_BYTES, _START_AFRESH)
    version = fields.get("campaign_version") if isinstance(fields, dict) else None
    if version is None:
        raise InputError(f"{path} was not written by `ovbisect fuzz`. {_START_AFRESH}")
    if version != VERSION:
        raise InputError(f"{path} is of version {version!r}, not {VERSION}. Upgrade ovbisect.")
    try:
        state = msgspec.convert(fields, State, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is damaged: {error}. {_START_AFRESH}") from error
    if any(Path(entry.fault.folder).name != entry.fault.folder for entry in state.entries):
        raise InputError(f"{path} is damaged: it names a folder outside its own. {_START_AFRESH}")
    if state.subject != subject:
        raise InputError(f"{folder} holds a campaign on {state.subject}, and this one is on {subject}. {_START_AFRESH}")
    return state


def write_state(folder: Path, state: State) -> None:
    fields = {"campaign_version": VERSION, **strict_json(msgspec.to_builtins(state))}
    write_atomically(folder / _STATE_FILE, json.dumps(fields, indent=1))


def write_finding(folder: Path, files: dict[str, str], taken: set[str]) -> str:
    """Returns the name of its folder, which appears complete or not at all."""
    names = (f"finding-{number}" for number in itertools.count(1))
    name = next(each for each in names if each not in taken and not os.path.lexists(folder / each))
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
        (partial := Path(scratch, name)).mkdir()
        for file, content in files.items():
            is_to_post = Path(file).parent == Path(BUG_REPORT)
            path = partial / (file if is_to_post else Path(file).name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(base64.b64decode(content))
        partial.rename(folder / name)
    return name


def case_of(folder: Path, fault: Fault) -> Case | None:
    """The model that was hunted; None if its file is gone or damaged."""
    try:
        return Case.from_json(read_json(folder / fault.folder / CASE_FILE, _MOST_BYTES, ""))
    except (InputError, KeyError, TypeError, ValueError):
        return None
