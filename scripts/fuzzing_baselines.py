"""Two minutes of `ovbisect fuzz` on the CPU in f32, with its guidance and without, on a fresh seed."""

import secrets
from pathlib import Path

from tabulate import tabulate

import ovbisect

_SECONDS = 120


def table(folder: Path) -> str:
    seed, rows = secrets.randbelow(10**6), []
    for name in ("guided", "unguided"):
        report = ovbisect.fuzz(
            time=_SECONDS, seed=seed, precision="f32", unguided=name == "unguided", out=folder / name
        )
        campaign = report.campaign
        assert campaign is not None
        in_time = sum(fault.found_after <= _SECONDS for fault in campaign.faults)
        pace = report.models_tried / report.cost.seconds
        rows.append((name, in_time, report.models_tried, pace, pace / (1 - campaign.share_of_hunts), campaign.matchers))
    headers = (f"seed {seed}", "faults", "models", "a second", "without the hunts", "matchers")
    return tabulate(rows, headers, floatfmt=".0f")
