"""`ovbisect doctor`."""

from pathlib import Path
from typing import Any

import click

from ovbisect.cli.inspecting import JSON, options_of, tell
from ovbisect.cli.options import PATH, shared
from ovbisect.cli.outputs import STDOUT, Command, check_outputs
from ovbisect.errors import InputError

_SELF_TEST_REPORT = Path("ovbisect-self-test.json")


@click.command(cls=Command)
@click.option("--release", default="", metavar="RELEASE", help="Look at another release, or at the Python of a build.")
@click.option("--build-dir", type=PATH, metavar="DIR", help="Also read the CMakeCache.txt of a build of OpenVINO.")
@click.option(
    "--self-test",
    is_flag=True,
    help=f"Hunt healthy and seeded models, count the wrong verdicts, and write {_SELF_TEST_REPORT}.",
)
@click.option("-d", "--device", multiple=True, metavar="NAME", help="A device to self-test; repeatable. Default: each.")
@shared("config", "verbose")
@JSON
def doctor(release: str, build_dir: Path | None, self_test: bool, json_path: Path | None, **given: Any) -> int:
    """Print versions, devices, what this build can do, and the variables that it ignores."""
    if self_test:
        if build_dir is not None:
            raise InputError("--self-test doesn't read a build's folder. Leave out --build-dir.")
        return _self_test(release, json_path or _SELF_TEST_REPORT, given)
    if given["device"] or given["config"]:
        raise InputError("-d and -c choose what --self-test runs. Add that, or leave them out.")
    from ovbisect.inspection.doctor import check_up
    from ovbisect.inspection.words.doctor import of_checkup

    checkup = check_up(release, build_dir)
    tell(of_checkup(checkup), json_path, **vars(checkup))
    return 0


def _self_test(release: str, path: Path, given: dict[str, Any]) -> int:
    from ovbisect.inspection.self_test import self_test
    from ovbisect.inspection.words.self_test import of_self_test
    from ovbisect.results import EXIT_CODES

    check_outputs({"--json": path})
    with options_of(given) as options:
        result = self_test(options, release)
    tell(of_self_test(result, None if path == STDOUT else path), path, **vars(result))
    return EXIT_CODES[result.verdict]
