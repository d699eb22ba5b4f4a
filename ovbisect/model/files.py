"""Model files: what kind each is, and why one can't be read."""

from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.parsers import expat

from ovbisect.errors import InputError

_OLDEST_IR = 10
_EXPORTED, _TOKENIZERS = "openvino_model.xml", ("openvino_tokenizer.xml", "openvino_detokenizer.xml")


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def is_ir(path: Path) -> bool:
    return _ir_version(path) is not None


def is_json(path: Path) -> bool:
    """Paddle's models are JSON too, and have their weights beside them."""
    return path.suffix.lower() == ".json" and not path.with_suffix(".pdiparams").exists()


def short_name(path: Path) -> str:
    """Every export has the same file name, so its folder tells it from others."""
    return f"{path.parent.name}/{path.name}" if path.name == _EXPORTED and path.parent.name else path.name


def onnx_beside(path: Path) -> Path | None:
    """The `model.onnx` that lies beside `model.xml`."""
    sibling = path.with_suffix(".onnx")
    return sibling if path.suffix.lower() == ".xml" and sibling.is_file() else None


def models_in(folder: Path) -> tuple[list[Path], list[Path]]:
    """The models of a folder; and apart from them, those of an export that are its tokenizer."""
    if (folder / "saved_model.pb").exists():
        return [folder], []
    found = [p for p in sorted(folder.glob("*.xml")) if _ir_version(p)] or sorted(folder.glob("*.onnx"))
    return [p for p in found if p.name not in _TOKENIZERS], [p for p in found if p.name in _TOKENIZERS]


def find_model(given: Path) -> Path:
    """The model that a path means: the file, or the only model in a folder."""
    if not given.exists():
        raise InputError(f"{given} does not exist. Give the path of a model, such as model.xml or model.onnx.")
    if given.is_dir() and not (given / "saved_model.pb").exists():
        models, tokenizers = models_in(given)
        models = [p for p in models if p.name == _EXPORTED] or models or tokenizers
        if len(models) != 1:
            found = f"several models ({', '.join(p.name for p in models[:6])})" if models else "no .xml or .onnx model"
            raise InputError(f"The folder {given} holds {found}. Give the path of one model.")
        return models[0]
    if given.is_file():
        _refuse_placeholder(given)
    if given.suffix.lower() == ".bin" and given.with_suffix(".xml").exists():
        raise InputError(f"{given} holds only weights. Give {given.with_suffix('.xml')} instead.")
    return given


class Place(NamedTuple):
    offset: int
    size: int


def constant_places(path: Path) -> dict[str, Place | None]:
    """Where an IR's layers have their data in its weights file; None for a name that several of them share."""
    places: dict[str, Place | None] = {}
    layer = ""

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal layer
        if tag == "layer":
            layer = attributes.get("name", "")
        elif tag == "data" and all(attributes.get(key, "").isdecimal() for key in Place._fields):
            places[layer] = None if layer in places else Place(int(attributes["offset"]), int(attributes["size"]))

    parser = expat.ParserCreate()
    parser.StartElementHandler = start
    try:
        with path.open("rb") as file:
            parser.ParseFile(file)
    except (expat.ExpatError, ValueError):  # OpenVINO's parser is more lenient
        return {}
    return places


def unreadable(path: Path, reason: str) -> InputError:
    """Explain a failed `read_model`, whose own message is often just "Unable to read the model"."""
    if is_json(path):
        return InputError(f"{reason}." if str(path.name) in reason else f"{path} can't be read: {reason.rstrip('.')}.")
    if "unsupported opset: extension" in reason:
        remedy = "Give its library with --extension."
        if path.name in _TOKENIZERS:
            remedy = "It only turns text into tokens or back, so give one of the other models of its export."
        return InputError(f"{path} has the custom ops of an extension that is not loaded. {remedy}")
    if "No conversion rule found" in reason:
        remedy = "If they are custom ops, give their library with --extension."
        return InputError(f"OpenVINO can't read {path}: {reason.rstrip('.')}. {remedy}")
    if path.suffix.lower() == ".xml":
        try:
            return InputError(
                _ir_problem(path) or f"OpenVINO can't read {path}: {reason.rstrip('.')}. Convert the model again."
            )
        except ElementTree.ParseError as error:
            return InputError(
                f"{path} is not a model: its XML is malformed or cut short ({error}). Copy or convert it again."
            )
    if "Unable to read the model" in reason or "Error during import of ONNX model" in reason:
        return InputError(
            f"{path} is not a model that OpenVINO can open, or it is damaged. "
            "Give an IR (.xml), ONNX, TensorFlow, TFLite or PaddlePaddle model."
        )
    return InputError(
        f"OpenVINO's frontend can't convert {path}: {reason} ovbisect needs a model that read_model opens: "
        "try a newer OpenVINO, or export the model with other ops."
    )


def _refuse_placeholder(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(40)
    except OSError as error:
        raise InputError(f"{path} can't be opened: {error.strerror}. Check its permissions.") from error
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if not start and path.suffix != ".bin":
        raise InputError(f"{path} is empty, so it is not a model. Copy or export it again.")


def _ir_version(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            _, root = next(ElementTree.iterparse(file, events=("start",)))
    except (ElementTree.ParseError, OSError):
        return None
    return root.get("version") if root.tag.lower() == "net" else None


def _ir_problem(path: Path) -> str | None:
    needed, executed = 0, False
    with path.open("rb") as file:
        for _, element in ElementTree.iterparse(file):
            if element.tag == "data":
                executed |= "execTimeMcs" in element.attrib
                offset, size = element.get("offset", ""), element.get("size", "")
                if offset.isdecimal() and size.isdecimal():
                    needed = max(needed, int(offset) + int(size))
            element.clear()
    version = _ir_version(path)
    if executed:
        return f"{path} is an execution graph, which can't be run. Give the model that it was compiled from."
    if version is None:
        return f"{path} is XML, but not an OpenVINO model. Give the .xml that ovc or save_model wrote."
    if version.isdecimal() and int(version) < _OLDEST_IR:
        return (
            f"{path} is IR v{version}, and OpenVINO reads only v{_OLDEST_IR} and later. "
            "Convert the original model again with `ovc`."
        )
    weights = path.with_suffix(".bin")
    if not weights.is_file():
        return f"The weights file {weights} is missing. Put it beside {path.name}." if needed else None
    _refuse_placeholder(weights)
    if (held := weights.stat().st_size) < needed:
        return (
            f"The weights file {weights} is truncated: it has {held:,} bytes and {path.name} needs {needed:,}. "
            "Copy it again, or convert the model again."
        )
    return None
