"""Readers for the files that hold inputs. None of them unpickles anything."""

from pathlib import Path

import numpy as np

from ovbisect.errors import InputError
from ovbisect.files import read_json
from ovbisect.model import arrays, elements
from ovbisect.model.graph import Tensor
from ovbisect.model.inputs.shapes import show
from ovbisect.numerics.rounding import Array

IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
ONE_TENSOR = (".npy", ".bin", ".raw", ".pb", *IMAGES)
WHOLE_SAMPLES = (".npz", ".json")
_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}


def read_samples(path: Path) -> list[dict[str, Array]]:
    """An .npz is one sample; Polygraphy's JSON is a list of them."""
    return [arrays.read_npz(path)] if path.suffix.lower() == ".npz" else _read_polygraphy(path)


def read_tensor(path: Path, declared: Tensor, shape: tuple[int, ...] | None) -> Array:
    """`shape` is what --data-shape gives this input, which settles raw files and images."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        with path.open("rb") as file:
            return arrays.read_npy(file, path.stat().st_size, str(path))
    if suffix == ".pb":
        return arrays.read_proto(path)[1].load()
    sizes = shape or (None if declared.shape is None else tuple(d.least if d.is_static else -1 for d in declared.shape))
    return (_read_image if suffix in IMAGES else _read_raw)(path, declared.element, sizes)


def _read_polygraphy(path: Path) -> list[dict[str, Array]]:
    remedy = "Give the file that `polygraphy run --save-inputs` writes, or an .npz."
    samples = read_json(path, arrays.MOST_JSON_BYTES, remedy)
    samples = [samples] if isinstance(samples, dict) else samples
    if not samples or not isinstance(samples, list) or not all(s and isinstance(s, dict) for s in samples):
        raise InputError(f"{path} is not a list of samples. {remedy}")
    return [{k: arrays.from_polygraphy(v, f"{k} in {path}", remedy) for k, v in sample.items()} for sample in samples]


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
