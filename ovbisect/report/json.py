"""Reports as strict JSON."""

import json

from ovbisect.gate_results import GateReport
from ovbisect.results import Report


def to_json(report: Report | GateReport) -> str:
    return json.dumps(report.to_dict(), indent=2, allow_nan=False) + "\n"
