"""Big ops are computed in parts, on several threads. Each must give what it gives in one piece."""

import contextvars
import threading
import tracemalloc

import numpy as np
import openvino as ov
import pytest

from ovbisect.interpreter import matrices, noise, threads
from ovbisect.interpreter.run import Interpreter, run
from ovbisect.model.stored import Stored
from ovbisect.runtimes.workers.openvino_names import api
from tests.helpers import graph_of

ops = api.opset13
RANDOM = np.random.default_rng(0)


def on_threads(function):
    context = contextvars.copy_context()
    context.run(threads.use_threads, 3)
    return context.run(function)


def result_of(graph, arrays):
    feeds = {port: lambda x=x: x for port, x in zip(graph.inputs.values(), arrays, strict=True)}
    ((_, found),) = run(graph, list(graph.outputs.values()), feeds)
    return found


def test_parts_run_side_by_side_and_may_have_parts_of_their_own():
    meeting, seen = threading.Barrier(3, timeout=30), []

    def part(number):
        meeting.wait()
        threads.for_each(seen.append, [number, number + 10])

    on_threads(lambda: threads.for_each(part, range(3)))
    assert sorted(seen) == [0, 1, 2, 10, 11, 12]


def test_an_error_in_another_thread_reaches_the_caller():
    meeting, caller = threading.Barrier(2, timeout=30), threading.current_thread()

    def part(number):
        meeting.wait()
        if threading.current_thread() is not caller:
            raise ValueError("wrong shape")

    with pytest.raises(ValueError, match="wrong shape"):
        on_threads(lambda: threads.for_each(part, range(2)))


@pytest.mark.parametrize(("left", "right"), [((700, 9), (9, 5)), ((2, 1, 5, 9), (3, 9, 601))])
def test_a_product_in_parts(monkeypatch, left, right):
    monkeypatch.setattr(matrices, "_PRODUCT_PART", 100)
    a, b = RANDOM.standard_normal(left), RANDOM.standard_normal(right)
    np.testing.assert_allclose(on_threads(lambda: matrices.product(a, b)), a @ b, atol=1e-12)


@pytest.mark.parametrize("mask", [None, "causal", "boolean", "added"])
def test_an_attention_in_parts(tmp_path, monkeypatch, mask):
    arrays = [RANDOM.standard_normal(shape, np.float32) for shape in ([2, 3, 7, 4], [2, 1, 9, 4], [2, 1, 9, 5])]
    if mask == "boolean":
        arrays.append(RANDOM.random([2, 1, 7, 9]) < 0.7)
    elif mask == "added":
        arrays.append(np.float32(-1e9) * (RANDOM.random([1, 9]) < 0.3))
    inputs = [ops.parameter(x.shape, x.dtype) for x in arrays]
    graph = graph_of(ov.Model([ops.scaled_dot_product_attention(*inputs, causal=mask == "causal")], inputs), tmp_path)
    whole = result_of(graph, arrays)
    monkeypatch.setattr(matrices, "_SCORES_PART", 20)
    np.testing.assert_allclose(on_threads(lambda: result_of(graph, arrays)), whole, atol=1e-12)


def compressed_layer(folder):
    """With a state, so that its calls go in lockstep. Returns the graph and the weight."""
    codes, scale = RANDOM.integers(0, 256, (4096, 512), np.uint8), RANDOM.random((4096, 1)).astype(np.float16)
    shifted = ops.subtract(ops.convert(ops.constant(codes), "f16"), np.float16(128))
    x = ops.parameter([-1, 512], np.float32)
    product = ops.matmul(x, ops.convert(ops.multiply(shifted, scale), "f32"), False, True)
    state = ops.read_value(ops.constant(np.zeros(1, "f")), "unchanged")
    model = ov.Model([ops.result(ops.add(product, state))], [ops.assign(state, "unchanged")], [x])
    return graph_of(model, folder), (codes - 128.0) * scale


@pytest.mark.parametrize("reads_the_state", [True, False])
def test_the_calls_of_a_sequence_share_the_decompression_of_a_weight(tmp_path, monkeypatch, reads_the_state):
    (graph, weight), read, reader = compressed_layer(tmp_path), [], Stored.row_reader
    monkeypatch.setattr(Stored, "row_reader", lambda self: lambda at: read.append(rows := reader(self)(at)) or rows)
    inputs, steps = [RANDOM.standard_normal((count, 512)) for count in (5, 1, 0, 2)], []
    calls = [dict.fromkeys(graph.inputs.values(), lambda x=x: x) for x in inputs]
    interpreter = Interpreter(graph, progress=lambda *step: steps.append(step))
    (total,) = graph.outputs.values()
    output = total if reads_the_state else graph.nodes[total.node].inputs[0]
    found = on_threads(lambda: list(interpreter.run([output], calls, [False, True, True, True])))
    assert [call for call, _, _ in found] == [0, 1, 2, 3]
    for call, _, values in found:
        np.testing.assert_allclose(values, inputs[call] @ weight.T, atol=1e-9)
    assert sum(map(len, read)) == len(weight)
    assert steps == [(done, len(steps)) for done in range(len(steps))]


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_noise_is_sized_without_widening_a_big_weight(tmp_path, monkeypatch, precision):
    (graph, weight), x = compressed_layer(tmp_path), RANDOM.standard_normal((3, 512), np.float32)
    (output,), feeds = graph.outputs.values(), dict.fromkeys(graph.inputs.values(), lambda: x)
    at_once = noise.Simulation(graph, precision).size(output, feeds)
    monkeypatch.setattr(noise, "_WIDENED_AT_ONCE", 0)
    tracemalloc.start()
    in_blocks = noise.Simulation(graph, precision).size(output, feeds)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(in_blocks.exact, x @ weight.T, atol=1e-9)
    assert in_blocks.level.rel_l2 == pytest.approx(at_once.level.rel_l2, rel=0.1)
    assert peak < weight.nbytes / 2
