"""Other OpenVINO releases: their names, the list of those published, and a cached environment for each.

uv does all that uses the network, so its settings for mirrors and credentials apply.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ovbisect.errors import InputError
from ovbisect.files import cache_folder

Version = tuple[int, int, int]
OLDEST: Version = (2024, 0, 0)
"""Earlier releases lack parts of the Python API that the workers need."""
_VERSION = re.compile(r"(\d{4})\.(\d{1,3})(?:\.(\d{1,3}))?", re.ASCII)
_INTERPRETERS = ("bin/python", "Scripts/python.exe")
_SECONDS_TO_INSTALL = 1800
_WHEELS_ONLY = ("--only-binary", ":all:")
_FOR_WORKERS = ("numpy", "cyminhook; sys_platform == 'win32' and platform_machine == 'AMD64'")
_MIRROR = "For a mirror of the package index, set UV_DEFAULT_INDEX."


class NotInstallable(InputError):
    """The package index has no such release for this Python, or can't be reached."""


class Release(NamedTuple):
    """A Python that has OpenVINO."""

    label: str = ""
    """What follows the @ in a device's name; empty for the OpenVINO that ovbisect was installed with."""
    python: str = sys.executable
    is_cached: bool = False

    def device(self, engine: str) -> str:
        return f"{engine}@{self.label}" if self.label else engine

    @property
    def environment(self) -> dict[str, str]:
        """The PYTHONPATH that a user's own build needs would put that build in the place of a published one."""
        return {key: value for key, value in os.environ.items() if not (self.is_cached and key == "PYTHONPATH")}


INSTALLED = Release()


def version_of(label: str) -> Version | None:
    match = _VERSION.fullmatch(label)
    return (int(match[1]), int(match[2]), int(match[3] or 0)) if match else None


def in_full(label: str) -> str:
    """2025.4 means 2025.4.0. A path stays as it is."""
    version = version_of(label.strip())
    return ".".join(map(str, version)) if version else label


def installed_version() -> str:
    import importlib.metadata  # too slow to load for every run

    try:
        return importlib.metadata.version("openvino")
    except importlib.metadata.PackageNotFoundError:  # a build on PYTHONPATH
        return ""


def needs_install(label: str) -> bool:
    return version_of(label) is not None and not _is_ours(label) and _python_in(_folder(label)) is None


def find_release(label: str, announce: Callable[[str], None] = lambda doing: None) -> Release:
    """Installs a published release on its first use."""
    if not label or _is_ours(label):
        return Release(label)
    if (version := version_of(label)) is None:
        return Release(label, _own_build(label))
    if version < OLDEST:
        raise NotInstallable(f"OpenVINO {label} is too old for ovbisect. Choose {OLDEST[0]}.{OLDEST[1]} or later.")
    if needs_install(label):
        announce(f"Installing OpenVINO {label}")
        _install(label)
    return Release(label, str(_python_in(_folder(label))), is_cached=True)


def published(first: str, last: str) -> list[str]:
    """The final releases from `first` to `last` that have a wheel for this Python, the oldest first."""
    found: list[str] = []
    # uv has no command that lists versions, but it resolves to the newest in a range.
    while first not in found:
        below = f"<{found[0]}" if found else f"<={last}"
        options = ("--no-deps", "--no-header", "--no-annotate", "--prerelease", "disallow", *_WHEELS_ONLY)
        done = _uv("pip", "compile", "--python", sys.executable, *options, "-", given=f"openvino>={first},{below}")
        if done.returncode and "No solution found" in done.stderr and "network was disabled" not in done.stderr:
            break
        if done.returncode or not (match := _VERSION.search(done.stdout)) or in_full(match[0]) in found:
            raise NotInstallable(
                f"OpenVINO's releases can't be listed: {_reason(done)} {_MIRROR} Or name them with --releases."
            )
        found.insert(0, in_full(match[0]))
    return found


def _is_ours(label: str) -> bool:
    return label == installed_version() and "openvino" not in os.environ.get("PYTHONPATH", "").lower()


def _own_build(label: str) -> str:
    """A link is not followed: a virtual environment's Python is one, and only its own place finds its packages."""
    path = Path(label).expanduser()
    python = _python_in(path) if path.is_dir() else shutil.which(str(path))
    if python is None:
        raise InputError(
            f"{label} is neither a release nor a Python. After the @, give a version such as 2025.4.1, "
            "or the path of a Python or a virtual environment that has openvino and numpy."
        )
    return os.path.abspath(python)


def _python_in(folder: Path) -> Path | None:
    return next((folder / name for name in _INTERPRETERS if (folder / name).is_file()), None)


def _folder(version: str) -> Path:
    python = f"{sys.implementation.cache_tag}-{zlib.crc32(os.fsencode(sys.base_prefix)):08x}"
    return cache_folder() / f"openvino-{version}-{python}"


def _install(version: str) -> None:
    """The environment appears whole or not at all, even if several processes build it at once."""
    folder = _folder(version)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
            partial = Path(scratch, "environment")
            for step in (
                ("venv", "--relocatable", "--no-project", "--python", sys.executable, str(partial)),
                ("pip", "install", "--python", str(partial), *_WHEELS_ONLY, f"openvino=={version}", *_FOR_WORKERS),
            ):
                if (done := _uv(*step)).returncode:
                    raise NotInstallable(f"OpenVINO {version} can't be installed: {_reason(done)} {_MIRROR}")
            if folder.exists() and _python_in(folder) is None:  # its Python was removed
                folder.rename(Path(scratch, "broken"))
            partial.rename(folder)
    except OSError as error:
        if _python_in(folder) is None:
            raise InputError(
                f"OpenVINO {version} can't be kept in {folder.parent}: {error.strerror}. "
                "Set OVBISECT_CACHE to a folder that you may write to."
            ) from error


def _uv(*arguments: str, given: str = "") -> "subprocess.CompletedProcess[str]":
    from uv import find_uv_bin

    environment = {**os.environ, "UV_PYTHON_DOWNLOADS": "never", "NO_COLOR": "1", "UV_NO_WRAP": "1"}
    if "PIP_INDEX_URL" in environment and "UV_INDEX_URL" not in environment:
        environment.setdefault("UV_DEFAULT_INDEX", environment["PIP_INDEX_URL"])
    command = [find_uv_bin(), "--quiet", *arguments]
    try:
        return subprocess.run(
            command, input=given, capture_output=True, encoding="utf-8", env=environment, timeout=_SECONDS_TO_INSTALL
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, "", f"uv took over {_SECONDS_TO_INSTALL} s")


def _reason(done: "subprocess.CompletedProcess[str]") -> str:
    words = re.sub(r"[^ -~]|^error:", " ", done.stderr).split()
    return (" ".join(words)[:400].rstrip(".") or "uv gave no answer") + "."
