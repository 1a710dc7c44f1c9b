"""Tensors of any dtype as NumPy arrays, and when two of them agree."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core

Array = NDArray[Any]

# The gap from 1 to the next number, in order of width.
EPSILONS = {
    "float8_e5m2": 2.0**-2,
    "float8_e4m3fn": 2.0**-3,
    "bfloat16": 2.0**-7,
    "float16": 2.0**-10,
    "float32": 2.0**-23,
    "complex64": 2.0**-23,
    "float64": 2.0**-52,
    "complex128": 2.0**-52,
}
_NOT_IN_NUMPY = {"float8_e5m2": 1, "float8_e4m3fn": 1, "bfloat16": 2}


def item_size(dtype: str) -> int:
    return _NOT_IN_NUMPY.get(dtype) or np.dtype(dtype).itemsize


def _held_as(dtype: str) -> str:
    return "complex128" if "complex" in dtype else "float64" if dtype in EPSILONS else dtype


def _recast(array: Array, dtype: str, new_dtype: str) -> Array:
    """The bytes of `array`, read as `dtype`, converted by the library, and given as bytes."""
    count = array.nbytes // item_size(dtype)
    buffer = _core.from_dlpack(array.flatten().view(np.uint8))
    cast = _core.view_bytes(buffer, 0, dtype, [count], [1]).cast(new_dtype)
    return np.from_dlpack(_core.view_bytes(cast, 0, "uint8", [count * item_size(new_dtype)], [1]))


@dataclass(frozen=True)
class Value:
    """A tensor. `bits` has its shape, and then a dim of bytes."""

    dtype: str
    bits: Array

    @classmethod
    def of(cls, dtype: str, numbers: object) -> "Value":
        array = np.asarray(numbers).astype("float64" if dtype in _NOT_IN_NUMPY else dtype)
        bits = _recast(array, "float64", dtype) if dtype in _NOT_IN_NUMPY else array.flatten()
        return cls(dtype, bits.view(np.uint8).reshape((*array.shape, item_size(dtype))))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bits.shape[:-1]

    @property
    def size(self) -> int:
        return self.bits.size // item_size(self.dtype)

    def numbers(self) -> Array:
        """A copy in which floats are float64, and complex numbers complex128."""
        if self.dtype in _NOT_IN_NUMPY:
            return _recast(self.bits, self.dtype, "float64").view(np.float64).reshape(self.shape)
        plain = self.bits.flatten().view(self.dtype).reshape(self.shape)
        return plain != 0 if self.dtype == "bool" else plain.astype(_held_as(self.dtype))

    def __str__(self) -> str:
        text = f"{self.dtype}{list(self.shape)}"
        if 0 < self.size <= 8:
            text += " {" + ", ".join(f"{number:.4g}" for number in self.numbers().flat) + "}"
        return text


def element(label: str, where: Array) -> tuple[str, tuple[int, ...]]:
    """The name and the index of the first element at which `where` is true."""
    index = tuple(int(i) for i in np.argwhere(where)[0])
    return f"{label}{list(index)}" if index else label, index


@dataclass(frozen=True)
class Tolerance:
    """How far two right results may be apart, given that inputs are about 1 in size."""

    terms: int = 0  # the longest sum that there may be, whose order is free
    extra: float = 0.0  # the author's
    from_floats: bool = False  # integer results may have been rounded
    exact: bool = False

    def _integer_misses(self, a: Array, b: Array) -> Array:
        distance = np.abs(a.astype(float) - b)  # which may round to 0 above 2^53
        misses = (a != b) & (distance > self.extra if self.extra else True)
        # A float that is all but halfway between two integers may round to either.
        rare = np.count_nonzero(misses) <= misses.size // 1000
        return np.asarray(misses & (distance > 1) if self.from_floats and rare else misses)

    def misses(self, got: Value, want: Value) -> Array:
        if self.exact:
            return np.asarray((got.bits != want.bits).any(axis=-1))
        a, b = got.numbers(), want.numbers()
        if got.dtype not in EPSILONS:
            return self._integer_misses(a, b)
        finite = np.abs(b[np.isfinite(b)])
        size = np.abs(b) + max(1.0, float(np.median(finite)) if finite.size else 0.0)
        stored, computed = EPSILONS[got.dtype], min(EPSILONS[got.dtype], EPSILONS["float32"])
        allowed = (2 * stored + 256 * computed) * size + self.terms * computed + self.extra
        close = np.isfinite(b) & (np.abs(a - b) <= allowed)
        return np.asarray(~(close | (a == b) | (np.isnan(a) & np.isnan(b))))

    def difference(
        self, got: dict[str, Value], want: dict[str, Value]
    ) -> tuple[str, str, str] | None:
        """What first differs between two sets of results, and its value in each."""
        for label, value in got.items():
            other = want.get(label, value)
            if value.shape != other.shape:
                return f"the shape of {label}", str(list(value.shape)), str(list(other.shape))
            if value is not other and (misses := self.misses(value, other)).any():
                name, index = element(label, misses)
                digits = 17 if self.exact else 6
                first, second = (f"{each.numbers()[index]:.{digits}g}" for each in (value, other))
                return name, first, second
        return None


EXACTLY = Tolerance(exact=True)
