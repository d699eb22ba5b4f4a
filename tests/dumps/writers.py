"""Files as the debug builds write them, from their published descriptions and with none of ovbisect's code."""

import itertools
import struct

import numpy as np

from ovbisect.dumps.readers import open_dump
from ovbisect.dumps.record import Hints


def read(path, **hints):
    """Each tensor's values, by its title."""
    return {item.title: item.load().array for item in open_dump(path, Hints(**hints)).items}


def written(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder if len(files) > 1 else folder / next(iter(files))


def ieb(array, code=4):
    sizes = [*array.shape, *[0] * (7 - array.ndim)]
    return (
        struct.pack("<4s2BBB7IB3x4Q", b"IEB0", 0, 1, code, array.ndim, *sizes, 255, 72, array.nbytes, 0, 0)
        + array.tobytes()
    )


def ieb_text(array):
    header = f"f32 {array.ndim}D shape: {''.join(f'{size} ' for size in array.shape)}({array.size}) by address 0x55e0c0"
    return "\n".join([header, *(f"{value:g}" for value in array.flat), ""])


def offset(layout, sizes, index):
    """Element by element, from the table of formats."""
    (_, F, Z, Y, X), (b, f, z, y, x), B = sizes, index, sizes[0]
    M, K = (int(layout.partition(key)[2].split("_")[0] or 1) for key in ("bsv", "fsv"))
    FS = -(-F // K)
    if layout.startswith("bs_fs"):
        return ((((((b // M) * FS + f // K) * Z + z) * Y + y) * X + x) * M + b % M) * K + f % K
    if layout.startswith("b_fs"):
        return ((((b * FS + f // K) * Z + z) * Y + y) * X + x) * K + f % K
    return {
        "fs_b_yx_fsv32": ((((f // 32) * B + b) * Y + y) * X + x) * 32 + f % 32,
        "bfyx": ((b * F + f) * Y + y) * X + x,
        "byxf": ((b * Y + y) * X + x) * F + f,
        "yxfb": ((y * X + x) * F + f) * B + b,
        "bfzyx": (((b * F + f) * Z + z) * Y + y) * X + x,
    }[layout]


def in_memory(array, layout):
    """The unused ends of its blocks hold rubbish."""
    five = array if array.ndim == 5 else array.reshape(*(*array.shape, 1, 1, 1)[:2], 1, *(*array.shape, 1, 1, 1)[2:4])
    M, K = (int(layout.partition(key)[2].split("_")[0] or 1) for key in ("bsv", "fsv"))
    memory = np.full(-(-five.shape[0] // M) * M * -(-five.shape[1] // K) * K * five[0, 0].size, 77, array.dtype)
    memory[offset(layout, five.shape, np.indices(five.shape))] = five
    return memory


def gpu_name(op, name):
    return f"program1_network1_0_{op}_{name.translate(str.maketrans('/: ', '___'))}_dst0"


def gpu_binary(op, name, array, layout="b_fs_yx_fsv16"):
    sizes = "_".join(map(str, (*array.shape, 1, 1, 1)[:4]))
    return {f"{gpu_name(op, name)}__f{8 * array.itemsize}__{sizes}__{layout}.bin": in_memory(array, layout).tobytes()}


def gpu_text(op, name, array):
    b, f, y, x = (*array.shape, 1, 1, 1)[:4]
    header = f"shape: [b:{b}, f:{f}, x:{x}, y:{y}, z:1, w:1] (count: {array.size}, original format: bfyx)"
    return {f"{gpu_name(op, name)}.txt": "\n".join([header, *(f"{value:.6f}" for value in array.flat), ""])}


def ort_grid(array, edge=0):
    def kept(items, dots):
        return [*items[:edge], dots, *items[-edge:]] if edge and len(items) > 2 * edge else list(items)

    if array.ndim < 2:
        return ", ".join(kept([f"{value:.8g}" for value in array.flat], "... ")) + "\n\n"
    parts = array if array.ndim == 2 else array.reshape(-1, *array.shape[-2:])
    texts = [ort_grid(part, edge)[: -1 if array.ndim == 2 else None] for part in parts]
    return "".join(itertools.chain(kept(texts, "...\n"), "\n"))
