"""Readers for the files that hold inputs. None of them unpickles anything."""

import base64
import io
import json
import math
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np

from ovbisect.errors import InputError
from ovbisect.model import elements
from ovbisect.model.graph import Tensor
from ovbisect.model.inputs.shapes import show
from ovbisect.model.onnx_schema import schema, tensor_value
from ovbisect.numerics.rounding import Array

IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
ONE_TENSOR = (".npy", ".bin", ".raw", ".pb", *IMAGES)
WHOLE_SAMPLES = (".npz", ".json")
_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}


def read_samples(path: Path) -> list[dict[str, Array]]:
    """An .npz is one sample; Polygraphy's JSON is a list of them."""
    return [_read_npz(path)] if path.suffix.lower() == ".npz" else _read_polygraphy(path)


def read_tensor(path: Path, declared: Tensor, shape: tuple[int, ...] | None) -> Array:
    """`shape` is what --data-shape gives this input, which settles raw files and images."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        with path.open("rb") as file:
            return _read_npy(file, path.stat().st_size, str(path))
    if suffix == ".pb":
        return _read_proto(path)
    sizes = shape or (None if declared.shape is None else tuple(d.least if d.is_static else -1 for d in declared.shape))
    return (_read_image if suffix in IMAGES else _read_raw)(path, declared.element, sizes)


def _read_npy(file: IO[bytes], size: int, where: str) -> Array:
    try:
        version = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
    except (ValueError, EOFError) as error:
        raise InputError(
            f"{where} is not a NumPy array, and a pickle is never opened. Save it with numpy.save."
        ) from error
    if dtype.hasobject:
        raise InputError(
            f"{where} holds pickled objects, which could run code, so it is refused. "
            "Save plain arrays: numpy.savez(path, name=array)."
        )
    # Checked first, so that a damaged header can't ask for a huge allocation.
    if file.tell() + math.prod(shape) * dtype.itemsize > size:
        raise InputError(f"{where} is truncated: it is too short for its shape {show(shape)}. Save it again.")
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def _read_npz(path: Path | IO[bytes], where: str = "") -> dict[str, Array]:
    where, arrays = where or str(path), {}
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                name = entry.filename.removesuffix(".npy")
                with archive.open(entry) as file:
                    arrays[name] = _read_npy(file, entry.file_size, f"{name} in {where}")
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(
            f"{where} is damaged or not an .npz archive, and a pickle is never opened. Save it with numpy.savez."
        ) from error
    if not arrays:
        raise InputError(f"{where} holds no arrays. Save it with numpy.savez(path, name=array).")
    return arrays


def _read_polygraphy(path: Path) -> list[dict[str, Array]]:
    remedy = "Give the file that `polygraphy run --save-inputs` writes, or an .npz."
    try:
        samples = json.loads(path.read_bytes())  # from bytes, json detects a BOM and UTF-16
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. {remedy}") from error
    samples = [samples] if isinstance(samples, dict) else samples
    if not samples or not isinstance(samples, list) or not all(s and isinstance(s, dict) for s in samples):
        raise InputError(f"{path} is not a list of samples. {remedy}")
    return [{k: _polygraphy_array(v, f"{k} in {path}", remedy) for k, v in sample.items()} for sample in samples]


def _polygraphy_array(entry: Any, where: str, remedy: str) -> Array:
    if isinstance(entry, dict) and "tensor" in entry:
        raise InputError(
            f"{where} is a pickled torch tensor, which could run code, so it is refused. Save NumPy arrays."
        )
    if not isinstance(entry, dict) or not isinstance(text := entry.get("array"), str):
        raise InputError(f"{where} is not an array as Polygraphy saves it. {remedy}")
    try:
        # Old releases wrote the bytes as Latin-1 text, and some of them an .npz.
        data = text.encode("latin-1") if text.startswith(("\x93NUMPY", "PK\x03")) else base64.b64decode(text)
    except ValueError as error:
        raise InputError(f"{where} is damaged: {error}. {remedy}") from error
    if data.startswith(b"PK"):
        return next(iter(_read_npz(io.BytesIO(data), where).values()))
    return _read_npy(io.BytesIO(data), len(data), where)


def _read_proto(path: Path) -> Array:
    from google.protobuf.message import DecodeError

    try:
        value = tensor_value(schema().TensorProto.FromString(path.read_bytes()))
    except DecodeError:
        value = None
    if value is None or len(value.data) != value.nbytes:
        raise InputError(f"{path} is not an ONNX TensorProto of numbers. Save the input as .npy.")
    return value.load()


def _read_raw(path: Path, element: str, sizes: tuple[int, ...] | None) -> Array:
    if sizes is None or sizes.count(-1) > 1:
        raise InputError(f"{path} is raw data, and the input's shape is dynamic. Give its shape with --data-shape.")
    unit, size = elements.byte_size(element, tuple(abs(s) for s in sizes)), path.stat().st_size
    if size != unit and (-1 not in sizes or not size or not unit or size % unit):
        raise InputError(
            f"{path} has {size:,} bytes, but {element} {show(sizes).replace('-1', '?')} takes "
            f"{'a multiple of ' if -1 in sizes else ''}{unit:,}. Check its type and shape, or save it as .npy."
        )
    return elements.decode(np.fromfile(path, np.uint8), element, tuple(size // unit if s < 0 else s for s in sizes))


def _read_image(path: Path, element: str, sizes: tuple[int, ...] | None) -> Array:
    """RGB, resized to the input; 0 to 1 for a float input."""
    from PIL import Image, ImageOps

    sizes = (1, 3, -1, -1) if sizes is None else sizes
    if len(sizes) not in (3, 4) or not {sizes[-3], sizes[-1]} & {-1, *_CHANNELS}:
        raise InputError(f"{path} is an image, but the input's shape {show(sizes)} is not an image's. Save it as .npy.")
    channels_first = sizes[-3] in _CHANNELS or sizes[-1] not in _CHANNELS
    channels, height, width = sizes[-3:] if channels_first else (sizes[-1], *sizes[-3:-1])
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I;16"):  # converting would clip it
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert(_CHANNELS.get(channels, "RGB"))
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} can't be read as an image: {error}. Save it again, as PNG or JPEG.") from error
    image = image.resize((width if width > 0 else image.width, height if height > 0 else image.height))
    pixels = np.atleast_3d(np.asarray(image))
    pixels = pixels.transpose(2, 0, 1) if channels_first else pixels
    if len(sizes) == 4:
        pixels = np.stack([pixels] * max(sizes[0], 1))
    return (pixels / 255).astype(elements.CARRIED[element]) if elements.is_float(element) else pixels
