"""Patterns with state, which carries over from one call to the next."""

import numpy as np

from ovbisect.fuzzing.generator import single_ops as ops
from ovbisect.fuzzing.generator.maker import Maker, pattern
from ovbisect.interpreter.program import Value, require


def _read(m: Maker, initial: Value, growing_axis: int | None = None) -> tuple[Value, str]:
    """The state and the name of its variable."""
    name = f"state{len(m.program.nodes)}"
    shape = ["?" if at == growing_axis else str(size) for at, size in enumerate(initial.shape)]
    attributes = {"variable_id": name, "variable_type": "f32", "variable_shape": shape}
    return m.program.add("ReadValue", [initial], [""], attributes)[0], name


def _write(m: Maker, values: Value, name: str) -> None:
    m.program.add("Assign", [values], [""], {"variable_id": name})


@pattern()
def running_total(m: Maker, x: Value) -> Value:
    initial = m.pick(m.program.constant(np.zeros(x.shape)), m.program.constant(m.normal(x.shape)), ops.unary(m, x))
    before, name = _read(m, initial)
    after = m.op(m.pick("Add", "Maximum", "Subtract"), m.vary(before, m.op("Tanh", before)), x)
    written = m.vary(after, x, before, m.step(after, ops.with_constant, ops.transpose))
    require(written.shape == x.shape)
    _write(m, written, name)
    return m.vary(after, before)


@pattern()
def cache(m: Maker, x: Value) -> Value:
    """It grows with each call, or keeps only its newest part."""
    axis, grows = m.random.randrange(x.rank), m.chance(0.5)
    before, name = _read(m, m.program.constant(m.normal(x.shape)), axis if grows else None)
    both = m.op("Concat", *m.vary([before, x], [x, before]), axis=axis)
    newest = m.slice(both, axis, -x.shape[axis], 99) if not grows else both
    _write(m, newest, name)
    return m.op(m.pick(*ops.REDUCTIONS[:3]), both, [axis], keep_dims=m.chance(0.5)) if grows else both
