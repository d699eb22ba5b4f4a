"""Writes the JSON schemas of the reports to docs/schemas, from the types that the reports are made of."""

import json
from pathlib import Path
from typing import Any

import msgspec

from ovbisect.results import SCHEMA_VERSION, Report
from ovbisect.results.gate import GateReport

FOLDER = Path(__file__).parents[1] / "docs" / "schemas"


def schemas() -> dict[str, dict[str, Any]]:
    return {"report.schema.json": _schema(Report), "gate.schema.json": _schema(GateReport)}


def _schema(root: type) -> dict[str, Any]:
    schema = _with_figures(json.loads(json.dumps(msgspec.json.schema(root))))
    types = schema["$defs"]
    types["Figure"] = {"anyOf": [{"type": "number"}, {"enum": ["nan", "inf", "-inf"]}]}
    # An output has its statistics among its own keys.
    del types["Output"]["properties"]["statistics"]
    types["Output"]["required"].remove("statistics")
    types["Output"]["allOf"] = [{"$ref": "#/$defs/Statistics"}]
    added = {"schema_version": {"const": SCHEMA_VERSION}, "verdict": types["Report"]["properties"]["verdict"]}
    for each in (types["Report"], types[root.__name__]):
        each["properties"] = {**added, **each["properties"]}
        each["required"] = list(dict.fromkeys((*added, *each["required"])))
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _with_figures(value: Any) -> Any:
    """Strict JSON has no NaN and no infinities, so any float may be text."""
    if isinstance(value, list):
        return [_with_figures(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "number":
        return {"$ref": "#/$defs/Figure"}
    return {key: _with_figures(item) for key, item in value.items() if key != "title" or isinstance(item, dict)}


def _text(schema: dict[str, Any]) -> str:
    """A line for each key of a report."""

    def lines(value: Any, depth: int) -> str:
        if not isinstance(value, dict) or depth == 4:
            return json.dumps(value)
        items = (f"{'  ' * (depth + 1)}{json.dumps(key)}: {lines(item, depth + 1)}" for key, item in value.items())
        return "{\n" + ",\n".join(items) + "\n" + "  " * depth + "}"

    return lines(schema, 0) + "\n"


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, each in schemas().items():
        (FOLDER / name).write_text(_text(each), "utf-8")
