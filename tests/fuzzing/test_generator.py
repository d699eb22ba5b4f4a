"""Generated models are valid, and mean the same in every form."""

import random

import numpy as np
import onnx
import openvino as ov
import pytest

from ovbisect import InputError
from ovbisect.fuzzing.case import Case, part_of, side_by_side
from ovbisect.fuzzing.generator.maker import STEPS
from ovbisect.fuzzing.generator.program import Program, Rejected
from ovbisect.fuzzing.generator.recipe import Ingredient, Recipe, build
from ovbisect.fuzzing.guide import Experience, Guide
from ovbisect.fuzzing.ir_file import write_ir
from ovbisect.fuzzing.onnx_file import to_onnx
from ovbisect.fuzzing.screen import wrong_outputs
from tests.helpers import graph_of, on_onnxruntime


def cases_of(step, count=12):
    built = (build(Recipe("ir", seed, (Ingredient(step, seed),))) for seed in range(count))
    return [case for case in built if case is not None]


def outputs_of(case):
    return [[call[port] for port in case.graph.outputs.values()] for call in case.values]


def inputs_of(case):
    return {name: case.calls[0][port] for name, port in case.graph.inputs.items()}


@pytest.mark.parametrize("step", STEPS)
def test_a_step_gives_models_that_openvino_reads_and_onnxruntime_computes_alike(step, tmp_path):
    cases = cases_of(step)
    assert len(cases) >= 3
    for number, case in enumerate(cases):
        write_ir(case.graph, path := tmp_path / f"{number}.xml")
        for port, values in zip(ov.Core().read_model(path).outputs, outputs_of(case)[0], strict=True):
            assert port.get_partial_shape().compatible(ov.PartialShape(list(values.shape)))
            assert np.isfinite(values).all()
        if (proto := to_onnx(case)) is not None:
            onnx.checker.check_model(proto)
            assert not wrong_outputs(case, [on_onnxruntime(proto, inputs_of(case))], "f32")


@pytest.fixture(scope="module")
def mixed():
    built = (build(Recipe.parse(seed)) for seed in Guide(Experience(), STEPS, random.Random(0)).guided(200))
    return [case for case in built if case is not None]


def test_the_models_have_every_kind_of_thing_that_is_promised(mixed):
    types = {tensor.element for case in mixed for node in case.graph.nodes for tensor in node.outputs}
    assert {"f16", "i8", "u4"} <= types
    assert any("FakeQuantize" in case.ops for case in mixed)
    assert {case.is_dynamic for case in mixed} == {case.graph.writers != {} for case in mixed} == {True, False}
    assert {to_onnx(case) is None for case in mixed} == {True, False}
    assert any(len(readers) > 1 for case in mixed for readers in case.graph.consumers.values())


def test_a_node_whose_result_is_undefined_is_rejected():
    program = Program()
    (quotient,) = program.add("Divide", [[6, 6], [2, 3]], [""], {})
    assert quotient.array.tolist() == [3, 2]
    with pytest.raises(Rejected), np.errstate(all="ignore"):
        program.add("Divide", [[6, 6], [2, 0]], [""], {})


def test_a_model_follows_from_its_seed_alone():
    seed = "ir.5/dense_block.17/between_transposes.3"
    first, second, other = (build(Recipe.parse(each)).to_json() for each in (seed, seed, seed + "1"))
    assert (str(Recipe.parse(seed)), first == second, first == other) == (seed, True, False)


@pytest.mark.parametrize("seed", ["", "7", "ir.7", "ir.7/reduce", "ir.7/no_such_step.1", "ir.7" + "/pad.1" * 13])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(InputError, match="seed"):
        Recipe.parse(seed)


def test_models_side_by_side_give_their_own_outputs(tmp_path):
    cases = [*cases_of("running_total", 4), *cases_of("cache", 4)]
    joint = side_by_side(cases)
    write_ir(joint.graph, tmp_path / "joint.xml")
    as_read = graph_of(ov.Core().read_model(tmp_path / "joint.xml"), tmp_path)
    calls = [{as_read.inputs[name]: call[port] for name, port in joint.graph.inputs.items()} for call in joint.calls]
    for number, found in enumerate(outputs_of(Case(as_read, calls))):
        expected = [values for case in cases for values in outputs_of(case)[number]]
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_array_equal(ours, theirs)


def test_a_model_without_its_state_computes_each_call():
    case = cases_of("cache")[0]
    calls = case.without_state()
    assert [len(call.graph.writers) for call in calls] == [0, 0, 0]
    for call, expected in zip(calls, outputs_of(case), strict=True):
        np.testing.assert_allclose(outputs_of(call)[0][0], expected[0], 1e-5, 1e-6)


def test_one_wrong_element_makes_a_suspect():
    (case, *_) = cases_of("matmul")
    (right,) = outputs_of(case)
    wrong = [values.copy() for values in right]
    wrong[0].flat[0] += 0.01
    assert (wrong_outputs(case, [right], "f32"), len(wrong_outputs(case, [wrong], "f32"))) == ((), 1)


def test_a_tie_makes_no_suspect():
    program = Program()
    x = program.input(np.array([1 / 3, 0.5], np.float32))
    (floor,) = program.add("Floor", program.add("Multiply", [x, 3.0], [""], {}), [""], {})
    case = part_of(program.nodes, [{x.port: x.array}], [floor.port], "ir")
    assert not wrong_outputs(case, [[np.array([0, 1], np.float32)]], "f32")
    assert wrong_outputs(case, [[np.array([1, 0], np.float32)]], "f32")
