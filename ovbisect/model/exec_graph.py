"""An execution graph, or a model in the middle of compilation. `read_model` refuses both, so they are read as XML."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from ovbisect.errors import InputError

_MOST_DEPTH = 64
_GPU_MODEL = "runtime_gpu_graph"


@dataclass(frozen=True)
class Kernel:
    """A node of an execution graph."""

    name: str
    info: Mapping[str, str]
    """layerType, originalLayersNames, execOrder, primitiveType and the rest."""
    inputs: tuple[tuple[int, int], ...] = ()
    """The places of the kernels that it reads, each with the number of the output."""
    shapes: tuple[str, ...] = ()
    types: tuple[str, ...] = ()
    fused: tuple[str, ...] | None = None
    """Its layers, where the model was at hand to name them."""

    @property
    def kind(self) -> str:
        return self.info.get("layerType", "")

    @property
    def order(self) -> int:
        text = self.info.get("execOrder", "")
        return int(text) if text.isascii() and text.isdecimal() and len(text) < 10 else -1

    @property
    def layers(self) -> list[str]:
        """Those of the model that were fused into it. Nothing escapes a comma, but its own name is known."""
        if self.fused is not None:
            return list(self.fused)
        listed = self.info.get("originalLayersNames", "")
        own = [self.name] if f"{listed},".startswith(f"{self.name},") else []
        return [*own, *filter(None, listed[len(self.name) * len(own) :].split(","))]


@dataclass(frozen=True)
class ExecGraph:
    kernels: tuple[Kernel, ...]
    is_gpu: bool


def is_exec_graph(path: Path) -> bool:
    if path.suffix.lower() != ".xml" or not path.is_file():
        return False
    with path.open("rb") as file:
        return b"execTimeMcs" in file.read(2**16).replace(b"\0", b"")


def read_exec_graph(path: Path, any_ir: bool = False) -> ExecGraph:
    remedy = "Give what OV_CPU_EXEC_GRAPH_PATH or benchmark_app's -exec_graph_path wrote."
    try:
        (root,) = _within_depth(path)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path} is malformed XML, or cut short: {error}. {remedy}") from error
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}. Check its path.") from error
    layers = root.findall("layers/layer")
    if not any(any_ir or layer.find("data[@execTimeMcs]") is not None for layer in layers):
        raise InputError(f"{path} is not an execution graph. {remedy}")
    outputs = {
        (layer.get("id"), port.get("id")): (at, number)
        for at, layer in enumerate(layers)
        for number, port in enumerate(layer.findall("output/port"))
    }
    sources = {}
    for edge in root.findall("edges/edge"):
        if (source := outputs.get((edge.get("from-layer"), edge.get("from-port")))) is None:
            raise InputError(
                f"{path} has an edge from layer {edge.get('from-layer')}, which has no such port. {remedy}"
            )
        sources[edge.get("to-layer"), edge.get("to-port")] = source
    return ExecGraph(tuple(_kernel(layer, sources) for layer in layers), root.get("name") == _GPU_MODEL)


def _within_depth(path: Path) -> Iterator[ElementTree.Element]:
    """The root, once the whole file is parsed."""
    depth = 0
    with path.open("rb") as file:
        for event, element in ElementTree.iterparse(file, ("start", "end")):
            depth += 1 if event == "start" else -1
            if depth > _MOST_DEPTH:
                raise ValueError(f"it nests deeper than {_MOST_DEPTH} levels")
            if not depth:
                yield element


def _kernel(layer: ElementTree.Element, sources: Mapping[tuple[str | None, str | None], tuple[int, int]]) -> Kernel:
    data, ends = layer.find("data"), ((layer.get("id"), port.get("id")) for port in layer.findall("input/port"))
    shapes = (
        ",".join((dim.text or "").replace("-1", "?") for dim in port.findall("dim"))
        for port in layer.findall("output/port")
    )
    return Kernel(
        layer.get("name", ""),
        {**({} if data is None else data.attrib), "layerType": layer.get("type", "")},
        tuple(sources[end] for end in ends if end in sources),
        tuple(f"[{shape}]" for shape in shapes),
        tuple(port.get("precision", "").lower().replace("fp", "f") for port in layer.findall("output/port")),
    )
