import contextlib
import gc

import numpy as np

from ovbisect.model.stored import Packer, own


def test_small_tensors_share_a_file_that_lasts_as_long_as_any_of_them(tmp_path):
    arrays = [np.arange(2000, dtype=np.float32).reshape(40, 50).T, np.arange(1501, dtype=np.uint8), np.arange(300.0)]
    with contextlib.closing(Packer(tmp_path)) as packer:
        tensors = [packer.store(array) for array in arrays]
    own(tensors)
    while tensors:
        assert len(list(tmp_path.iterdir())) == 1
        np.testing.assert_array_equal(tensors.pop().load(), arrays.pop(), strict=True)
        gc.collect()
    assert not list(tmp_path.iterdir())
