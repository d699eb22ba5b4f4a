import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovbisect.model.calls import Calls
from ovbisect.model.inputs.vary import varied
from reference_models.builder import Builder
from tests.helpers import graph_of


@given(st.sets(st.integers(1, 9)), st.sets(st.integers(0, 9), min_size=1))
def test_picked_calls_share_a_state_only_if_they_did_before(resets, kept):
    picked = Calls(tuple(range(10)), frozenset(resets)).pick(sorted(kept))
    conversations = [sum(reset <= call for reset in resets) for call in picked]
    assert list(picked) == sorted(kept)
    assert picked.continues == [at > 0 and conversations[at] == conversations[at - 1] for at in range(len(kept))]


def test_a_reset_lies_between_joined_calls():
    assert Calls.of({}, {}).then(Calls(({}, {}, {}), frozenset({2}))).continues == [False, True, False, True, False]


@pytest.mark.parametrize(
    "values",
    [np.float32(0), np.zeros(3, "f"), np.array([-1, 2], "f"), np.ones((2, 2), np.int64), np.int32(0), np.array([True])],
)
def test_every_input_gets_new_values_of_its_own_shape_and_type(values, tmp_path):
    b, values = Builder(), np.asarray(values)
    graph = graph_of(b.model(b.op("Cast", "cast", b.input("x", values), to=11)), tmp_path)
    other = varied(graph, graph.inputs["x"], values, b.random, careful=False)
    assert (other.shape, other.dtype, np.array_equal(other, values)) == (values.shape, values.dtype, False)
