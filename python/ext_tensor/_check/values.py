"""Holds and compares tensors of any dtype, even those that NumPy lacks, in NumPy arrays."""

from collections.abc import Callable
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
# About the least and the greatest size that a result can be trusted to keep.
RANGES = {
    "float8_e5m2": (2.0**-16, 57344.0),
    "float8_e4m3fn": (2.0**-9, 448.0),
    "float16": (2.0**-24, 65504.0),
    **dict.fromkeys(["bfloat16", "float32", "complex64"], (2.0**-126, 2.0**127)),
    **dict.fromkeys(["float64", "complex128"], (2.0**-1022, 2.0**1023)),
}
_NOT_IN_NUMPY = {"float8_e5m2": 1, "float8_e4m3fn": 1, "float8_e8m0fnu": 1, "bfloat16": 2}

# Neither of these is in EPSILONS: they are compared like integers, and never nudged.
SCALE = "float8_e8m0fnu"
PACKED = "float4_e2m1fn_x2"  # is held as its bytes, since an element is no single number


def _in_numpy(dtype: str) -> str:
    return "uint8" if dtype == PACKED else dtype


def item_size(dtype: str) -> int:
    return _NOT_IN_NUMPY.get(dtype) or np.dtype(_in_numpy(dtype)).itemsize


def _held_as(dtype: str) -> str:
    if dtype in EPSILONS:
        return "complex128" if "complex" in dtype else "float64"
    return _in_numpy(dtype)


def _recast(array: Array, dtype: str, new_dtype: str) -> Array:
    """The bytes of `array`, read as `dtype`, converted by the library, and given as bytes."""
    count = array.nbytes // item_size(dtype)
    buffer = _core.from_dlpack(array.flatten().view(np.uint8))
    cast = _core.view_bytes(buffer, 0, dtype, [count], [1]).cast(new_dtype)
    return np.from_dlpack(_core.view_bytes(cast, 0, "uint8", [count * item_size(new_dtype)], [1]))


@dataclass(frozen=True)
class Value:
    """A tensor's contents. `bits` is a uint8 array of its shape, plus a last dim of bytes."""

    dtype: str
    bits: Array

    @classmethod
    def of(cls, dtype: str, numbers: object) -> "Value":
        """Rounds the numbers to that dtype."""
        array = np.asarray(numbers).astype(
            "float64" if dtype in _NOT_IN_NUMPY else _in_numpy(dtype)
        )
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
        plain = self.bits.flatten().view(_in_numpy(self.dtype)).reshape(self.shape)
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


Results = dict[str, Value]  # by label: the outputs, and the inputs that are `mut`
Difference = tuple[str, str, str]  # what differs, and its two values


def first_difference(
    got: Results, want: Results, misses: Callable[[str], Array], digits: int
) -> Difference | None:
    """The first difference, or None. `misses(label)` gives a mask of the elements that differ."""
    for label, value in got.items():
        other = want.get(label, value)
        if value.shape != other.shape:
            return f"the shape of {label}", str(list(value.shape)), str(list(other.shape))
        if value is not other and (wrong := misses(label)).any():
            name, index = element(label, wrong)
            first, second = (f"{each.numbers()[index]:.{digits}g}" for each in (value, other))
            return name, first, second
    return None


def exact_difference(got: Results, want: Results) -> Difference | None:
    """The first element whose bits differ, or None."""

    def misses(label: str) -> Array:
        return np.asarray((got[label].bits != want[label].bits).any(axis=-1))

    return first_difference(got, want, misses, digits=17)
