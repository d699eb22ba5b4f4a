"""Installed outside the checkout, as a user would."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from reference_models import healthy
from tests.helpers import lone_ir

pytestmark = pytest.mark.download
ROOT = Path(__file__).parents[2]
UV = (sys.executable, "-m", "uv")


def run(*arguments, **options):
    return subprocess.run(list(map(str, arguments)), capture_output=True, text=True, check=True, **options).stdout


@pytest.fixture
def source(tmp_path):
    """A git repository of the working tree, so that building leaves the checkout alone."""
    copy = tmp_path / "source"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist"))
    for step in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "test"],
    ):
        run("git", *step, cwd=copy)
    return copy


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_demo_and_accuracy(source, tmp_path, origin):
    environment = tmp_path / "environment"
    run(*UV, "venv", "--python", sys.executable, environment)
    install = (*UV, "pip", "install", "--python", environment / "bin" / "python")
    if subprocess.run([*install, "--no-cache", "tabulate"], capture_output=True).returncode:
        pytest.skip("no package index can be reached")
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--installer", "uv", "--outdir", tmp_path / "dist", source)
    run(*install, next((tmp_path / "dist").glob("*.whl")) if origin == "wheel" else f"git+{source.as_uri()}")
    shutil.rmtree(source)

    command = environment / "bin" / "ovbisect"
    assert "DIVERGED" in run(command, "demo", cwd=tmp_path)
    assert run(command, "accuracy", lone_ir(healthy.transformer(), tmp_path), cwd=tmp_path).startswith("PASS")
