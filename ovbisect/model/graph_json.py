"""Our JSON form of a model. It holds all that an IR does, so any op survives the round trip."""

import base64
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from ovbisect.errors import InputError

GRAPH_VERSION = 1
MOST_WEIGHT_BYTES = 2**30
_STRUCTURE = ("data", "input", "output", "dim", "layers", "edges")


def from_ir(xml: bytes, weights: bytes) -> dict[str, Any]:
    root = ElementTree.fromstring(xml)
    ends = {
        (edge.get("to-layer"), edge.get("to-port")): [int(edge.attrib["from-layer"]), int(edge.attrib["from-port"])]
        for edge in root.findall("edges/edge")
    }

    def port(element: Element) -> dict[str, Any]:
        shape = [int(dim.text or -1) for dim in element.findall("dim")]
        return {**element.attrib, "id": int(element.attrib["id"]), "shape": shape, **_rest(element)}

    def node(layer: Element) -> dict[str, Any]:
        data, number = layer.find("data"), layer.attrib["id"]
        return {
            **{("op" if key == "type" else key): value for key, value in layer.attrib.items()},
            "id": int(number),
            "attributes": {} if data is None else dict(data.attrib),
            "inputs": [{**port(each), "from": ends[number, each.get("id")]} for each in layer.findall("input/port")],
            "outputs": [port(each) for each in layer.findall("output/port")],
            **_rest(layer),
        }

    nodes = [node(layer) for layer in root.findall("layers/layer")]
    top = {"graph_version": GRAPH_VERSION, "name": root.get("name"), "ir_version": root.get("version"), **_rest(root)}
    return {**top, "nodes": nodes, "weights": base64.b64encode(weights).decode()}


def _rest(element: Element) -> dict[str, Any]:
    """Run-time information and the bodies of loops stay XML."""
    others = [ElementTree.tostring(each, "unicode").strip() for each in element if each.tag not in _STRUCTURE]
    return {"xml": others} if others else {}


def to_ir(fields: dict[str, Any]) -> tuple[bytes, bytes]:
    """The XML and the weights."""
    if "graph_version" not in fields or "weights" not in fields:
        raise InputError("it is not a model. `ovbisect graph MODEL -o model.json` writes one")
    if fields["graph_version"] != GRAPH_VERSION:
        raise InputError(f"it has version {fields['graph_version']!r}, not {GRAPH_VERSION}. Upgrade ovbisect")
    try:
        root = Element("net", name=str(fields["name"]), version=str(fields["ir_version"]))
        layers, edges = SubElement(root, "layers"), SubElement(root, "edges")
        for node in fields["nodes"]:
            layer = _element(layers, "layer", {("type" if key == "op" else key): v for key, v in node.items()})
            SubElement(layer, "data", {key: str(value) for key, value in node["attributes"].items()})
            for side in ("input", "output"):
                ports = SubElement(layer, side) if node[f"{side}s"] else layer
                for port in node[f"{side}s"]:
                    written = _element(ports, "port", port)
                    for size in port["shape"]:
                        SubElement(written, "dim").text = str(size)
            for port in node["inputs"]:
                ends = zip(
                    ("from-layer", "from-port", "to-layer", "to-port"),
                    (*port["from"], node["id"], port["id"]),
                    strict=True,
                )
                SubElement(edges, "edge", {key: str(value) for key, value in ends})
        root.extend(map(ElementTree.fromstring, fields.get("xml", ())))
        return ElementTree.tostring(root), base64.b64decode(fields["weights"], validate=True)
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError, ElementTree.ParseError) as error:
        raise InputError(f"it is damaged ({type(error).__name__}: {error}). Write it again") from error


def _element(parent: Element, tag: str, fields: dict[str, Any]) -> Element:
    element = SubElement(
        parent, tag, {key: str(value) for key, value in fields.items() if isinstance(value, str | int)}
    )
    element.extend(map(ElementTree.fromstring, fields.get("xml", ())))
    return element
