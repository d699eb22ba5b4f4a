"""Reading a model: whatever OpenVINO opens, and the two kinds of JSON."""

from pathlib import Path
from typing import Any

from ovbisect.files import read_json
from ovbisect.model import graph_json
from ovbisect.model.files import is_json


def read_model(core: Any, path: str) -> Any:
    if not is_json(Path(path)):
        return core.read_model(path)
    fields = read_json(Path(path), 2 * graph_json.MOST_WEIGHT_BYTES, "Export it again")
    if isinstance(fields, dict):
        return core.read_model(*graph_json.to_ir(fields))
    from ovbisect.runtimes.workers import ngraph_json

    return ngraph_json.build(fields)
