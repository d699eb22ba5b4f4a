"""A recipe: the few words from which one model follows. Reports give it as that model's seed."""

import math
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ovbisect.errors import InputError
from ovbisect.fuzzing.case import ANY_SIZE, Case, Form, part_of
from ovbisect.fuzzing.generator.maker import STEPS, Maker, Step
from ovbisect.interpreter.program import Program, Rejected, Value
from ovbisect.interpreter.registry import Unsupported
from ovbisect.numerics.metrics import is_blank
from ovbisect.words import choices

MOST_STEPS = 12
_TEXT = re.compile(r"(ir|onnx)\.(\d{1,9})((?:/[a-z_0-9]+\.\d{1,9})+)")
# Small sizes coincide, and those around a vector's length reach a kernel's tail.
_SIZES = (1, 2, 2, 3, 3, 4, 4, 4, 6, 6, 8, 8, 5, 7, 16, 17)
_TRIES, _CALLS_WITH_STATE = 4, 3
_MOST_INPUT_ELEMENTS = 4096


class Ingredient(NamedTuple):
    step: str
    seed: int


@dataclass(frozen=True)
class Recipe:
    form: Form
    """ONNX is a wish. A model with an op that ONNX lacks becomes an IR."""
    seed: int
    """It decides the first input, the sizes and which of them are dynamic."""
    ingredients: tuple[Ingredient, ...]

    def __str__(self) -> str:
        return "/".join(f"{name}.{seed}" for name, seed in ((self.form, self.seed), *self.ingredients))

    @staticmethod
    def parse(text: str, steps: Mapping[str, Step] = STEPS) -> "Recipe":
        match = _TEXT.fullmatch(text.strip())
        if match is None or match[3].count("/") > MOST_STEPS:
            raise InputError(f"{text} is not the seed of a model. Copy one from a report, as in ir.7/reduce.12.")
        parts = [part.split(".") for part in match[3].split("/")[1:]]
        for name, _ in parts:
            if name not in steps:
                raise InputError(f"The seed {text} has the step {name}, which is unknown. {choices(name, steps)}")
        form: Form = "onnx" if match[1] == "onnx" else "ir"
        return Recipe(form, int(match[2]), tuple(Ingredient(name, int(seed)) for name, seed in parts))


def build(recipe: Recipe, steps: Mapping[str, Step] = STEPS, program: Program | None = None) -> Case | None:
    """None if no model that is worth running comes of it. A step that doesn't fit is left out."""
    chooser, program = random.Random(recipe.seed), program or Program()
    sizes = chooser.choices(_SIZES, k=chooser.choice((1, 2, 2, 3, 3)))
    sizes = sizes if max(sizes) > 1 else [1, 4]
    start = Maker(program, recipe.seed, sizes)
    shape = start.shape(start.pick(*steps[recipe.ingredients[0].step].ranks))
    while math.prod(shape) > _MOST_INPUT_ELEMENTS:
        shape[shape.index(max(shape))] = 2
    x = first = program.input(start.normal(shape))
    for name, seed in recipe.ingredients:
        before, x = x, _after_step(program, steps[name], seed, sizes, x)
        if x is before and steps[name].is_essential:
            return None
    if x is first:
        return None

    if chooser.random() < 0.15:
        program.extra_outputs.append(chooser.choice(program.results))
    if chooser.random() < 0.3:
        _make_dynamic(program, chooser)
    outputs = [each.port for each in (x, *program.extra_outputs) if _can_be_an_output(program, each)]
    # Later calls get the same values in other places, so that they stay in each op's domain.
    calls = [{each.port: np.roll(each.array, call) for each in program.inputs} for call in range(_CALLS_WITH_STATE)]
    case = part_of(program.nodes, calls, list(dict.fromkeys(outputs)), recipe.form)
    return case if _is_worth_running(case, program) else None


def _after_step(program: Program, step: Step, seed: int, sizes: Sequence[int], x: Value) -> Value:
    maker, count = Maker(program, seed, sizes, rewires=step.is_pattern), len(program.nodes)
    for _ in range(_TRIES):
        try:
            result = step.build(maker, maker.of_rank(x, step.ranks))
            if result.element == "f32" and not is_blank(result.array):
                return result
        except Rejected:
            pass
        program.undo_from(count)
    return x


def _make_dynamic(program: Program, chooser: random.Random) -> None:
    """The batch, or all but the channels, of the first input or of all that hold data."""
    only_batch = chooser.random() < 0.4
    for value in chooser.choice((program.inputs[:1], program.inputs)):
        node = program.nodes[value.port.node]
        tensor, shape = node.outputs[0], list(node.outputs[0].shape or ())
        for axis in range(len(shape)):
            if value.element == "f32" and shape[axis].least > 1 and (axis == 0 or not (only_batch or axis == 1)):
                shape[axis] = ANY_SIZE
        program.nodes[value.port.node] = replace(node, outputs=(tensor._replace(shape=tuple(shape)),))
    # A state must be able to hold whatever it starts with.
    for index, node in enumerate(program.nodes):
        if node.op == "ReadValue" and program.nodes[node.inputs[0].node].op != "Constant":
            any_shape = ["?"] * len(node.attributes["variable_shape"])
            program.nodes[index] = replace(node, attributes={**node.attributes, "variable_shape": any_shape})


def _can_be_an_output(program: Program, value: Value) -> bool:
    return value.element == "f32" and not program.nodes[value.port.node].is_source


def _is_worth_running(case: Case, program: Program) -> bool:
    graph = case.graph
    if (
        not graph.outputs
        or not graph.inputs
        or any(port.node in graph.constant_nodes for port in graph.outputs.values())
    ):
        return False
    if len(case.calls) == 1:
        return True
    try:  # a state can outgrow the shapes and the values for which later nodes were made
        return all(program.is_tame(values) for call in case.values[1:] for values in call.values())
    except Unsupported:
        return False
