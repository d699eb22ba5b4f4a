"""Made-up values in the coarse range of real ones.

Each is drawn on its own, so it tells nothing of the real value at its place, and nothing of any value's digits.
"""

import math

import numpy as np

from ovbisect.model import elements
from ovbisect.model.stored import Stored
from ovbisect.numerics.rounding import Array
from ovbisect.repair.synthetic import rule

# A larger tensor repeats this many values. It is eight times a prime: they fill whole bytes, and no two rows are alike.
_MOST_DRAWN = 8 * 131_071


class Draw:
    """One set of made-up values. Tensors that were equal stay equal, as a quantiser's two scales must."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._drawn: dict[tuple[str, bool], Array] = {}

    def constant(self, real: Stored, is_structural: bool) -> bytes:
        """Returns the bytes that stand for a constant of the model."""
        return self._bytes(real, is_constant=True, is_structural=is_structural)

    def array(self, real: Array, is_constant: bool, is_structural: bool) -> Array:
        """Returns the array that stands for an input or a constant."""
        if real.dtype.kind == "c":
            return (self.array(real.real, False, False) + 1j * self.array(real.imag, False, False)).astype(real.dtype)
        stored = Stored(elements.name_of(real.dtype), real.shape, real.tobytes())
        return Stored(stored.element, real.shape, self._bytes(stored, is_constant, is_structural)).load()

    def number(self, real: float) -> float:
        """Returns the number that stands for one in a model's attributes or its code."""
        return float(self.array(np.array(real), is_constant=True, is_structural=False))

    def _bytes(self, real: Stored, is_constant: bool, is_structural: bool) -> bytes:
        values, element = real.load(), real.element
        if rule.stays(values, element, is_constant, is_structural):
            return real.raw().tobytes()
        is_one_number = is_constant and rule.is_one_number(values)
        key = Stored(element, (values.size,), real.data, real.path, real.offset).digest(), is_one_number
        if key not in self._drawn:
            count = 1 if is_one_number else min(values.size, _MOST_DRAWN)
            draw = self._floats if elements.is_float(element) else self._integers
            drawn = np.resize(draw(values.reshape(-1), count), min(values.size, _MOST_DRAWN))
            if element in elements.NATIVE:
                self._drawn[key] = drawn.astype(elements.NATIVE[element]).view(np.uint8)
            else:
                self._drawn[key] = elements.encode(drawn, element)
        return np.resize(self._drawn[key], real.nbytes).tobytes()

    def _integers(self, real: Array, count: int) -> Array:
        """They lie between zero and the real extremes, so that an index stays valid and a divisor is never zero."""
        least, most = min(int(real.min()), 1), max(int(real.max()), -1)
        return self._random.integers(least, most, count, real.dtype, endpoint=True)

    def _floats(self, real: Array, count: int) -> Array:
        """Each has the sign and the power of two of a real value from any place. Zero, NaN and Inf are as common."""
        picked = self._random.choice(real, count).astype(np.float64)
        # One outlier is all that an overflow takes.
        outliers = np.unique([np.fmin.reduce(real), np.fmax.reduce(real), real.max()])[:count]
        picked[self._random.choice(count, len(outliers), replace=False)] = outliers
        _, exponents = np.frexp(np.nextafter(picked, 0))  # so that nothing of at most 1 comes out above 1
        sizes = np.ldexp(self._random.uniform(0.5, 1, count), exponents)
        if np.array_equal(picked, np.round(picked)) and np.abs(picked).max() < math.inf:
            sizes = np.ceil(sizes)
        drawn = np.copysign(np.minimum(sizes, np.finfo(real.dtype).max), picked)
        return np.where(np.isfinite(picked) & (picked != 0), drawn, picked)
