"""The two ways to run on an NPU's interface without an NPU."""

import os
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "tests" / "devices" / "stand_in_npu"
GENERATIONS = ("new", "old")
NPUW_OVER_THE_CPU = {"NPU_USE_NPUW": "YES", "NPUW_DEVICES": "CPU"}
"""With these properties, the real NPU plugin has the CPU do its work."""


def variables(generation: str = "new", on: str = "GPU", spoils: str = "") -> dict[str, str]:
    """A process that starts with these has the stand-in of `tests/devices/stand_in_npu` as its NPU."""
    paths = os.pathsep.join(filter(None, (str(FOLDER), os.environ.get("PYTHONPATH"))))
    return {"PYTHONPATH": paths, "STAND_IN_NPU": generation, "STAND_IN_NPU_ON": on, "STAND_IN_NPU_SPOILS": spoils}
