import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovbisect.dumps.layouts import Layout
from tests.dumps import writers

PAIRS = [(4, 2), (4, 4), (8, 2), (8, 4), (16, 2), (16, 4), (16, 8), (16, 16), (16, 32), (32, 16), (32, 32)]
DESCRIBED = [
    *("bfyx", "byxf", "yxfb", "bfzyx", "fs_b_yx_fsv32"),
    *(f"b_fs_{axes}_fsv{k}" for axes in ("yx", "zyx") for k in (2, 4, 8, 16, 32)),
    *(f"bs_fs_{axes}_bsv{m}_fsv{k}" for axes in ("yx", "zyx") for m, k in PAIRS),
]
PLAIN = "fyxb fbyx fybx byfx bxfy xbfy ybfx bzyxf bfwzyx bfuwzyx bfvuwzyx oiyx ioyx oyxi yxio goiyx"
PADS = st.tuples(st.integers(0, 2), st.integers(0, 2))


@given(
    name=st.sampled_from(DESCRIBED),
    sizes=st.tuples(st.integers(1, 35), st.integers(1, 35), *[st.integers(1, 3)] * 3),
    pads=st.dictionaries(st.sampled_from("bfyx"), PADS),
    data=st.data(),
)
def test_a_layout_is_undone_as_its_formula_says(name, sizes, pads, data):
    layout, shape = Layout(name, pads), sizes if "z" in name else (*sizes[:2], *sizes[3:])
    tensor = np.arange(np.prod(shape)).reshape(shape)
    memory = writers.in_memory(
        np.pad(tensor, [pads.get(axis, (0, 0)) for axis in layout.axes], constant_values=-1), name
    )
    assert layout.count(shape) == memory.size
    np.testing.assert_array_equal(layout.unblocked(memory, shape), tensor)
    index = tuple(data.draw(st.integers(0, size - 1)) for size in shape)
    assert memory[layout.offset(shape, index)] == tensor[index]


@pytest.mark.parametrize("name", PLAIN.split())
def test_a_plain_layout_spells_its_order(name):
    letters = name.replace("o", "b").replace("i", "f")
    logical = "".join(axis for axis in "gbfvuwzyx" if axis in letters)
    tensor = np.random.default_rng(0).random([2 + at % 3 for at in range(len(name))])
    np.testing.assert_array_equal(
        Layout(name).unblocked(np.einsum(f"{logical}->{letters}", tensor).ravel(), tensor.shape), tensor
    )


@pytest.mark.parametrize(
    "name",
    [
        "os_iyx_osv16",
        "is_os_yx_isv16_osv16",
        "g_os_iyx_osv16",
        "gs_oiyx_gsv16",
        "nv12",
        "custom",
        "image_2d_rgba",
        "winograd_2x3_s1_data",
        "b_fs_yx",
        "bffyx",
        "b_yx_fsv4",
    ],
)
def test_other_layouts_are_refused(name):
    assert not Layout(name).is_known
