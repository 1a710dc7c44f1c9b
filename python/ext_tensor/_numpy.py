"""The adapter for NumPy arrays.

An adapter is a module whose functions the extension calls when an op meets a framework's array:
`check_type` refuses a subclass that can't be used, and `empty` allocates a result of that
framework. _adapters.py chooses the adapter for a type.
"""

from functools import lru_cache
from typing import Any

import numpy as np

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # a shape, and strides in elements


def check_type(cls: type) -> None:
    if issubclass(cls, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; pass array.filled()")


def byte_layout(layout: Layout, dtype: np.dtype[Any]) -> dict[str, Any]:
    """Keywords for ndarray, from a shape and strides in elements."""
    shape, strides = layout
    # ndarray checks that the strides fit within the buffer, so an empty array is given none.
    byte_strides = None if 0 in shape else tuple(stride * dtype.itemsize for stride in strides)
    return {"shape": shape, "dtype": dtype, "strides": byte_strides}


@lru_cache
def _keywords(layout: Layout, dtype_name: str) -> dict[str, Any]:
    if not hasattr(np, dtype_name):
        raise TypeError(f"NumPy has no {dtype_name}; use ext_tensor.from_dlpack on the input")
    return byte_layout(layout, np.dtype(dtype_name))


def empty(like: object, layout: Layout, dtype_name: str) -> tuple[object, None]:
    """Gives a new array, and None for its address, which the extension finds for itself."""
    return np.ndarray(**_keywords(layout, dtype_name)), None
