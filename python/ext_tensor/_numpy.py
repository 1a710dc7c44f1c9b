"""NumPy."""

from functools import lru_cache
from typing import Any

import numpy as np

Layout = tuple[tuple[int, ...], tuple[int, ...]]


def check_type(cls: type) -> None:
    if issubclass(cls, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; pass array.filled()")


def byte_layout(layout: Layout, dtype: np.dtype[Any]) -> dict[str, Any]:
    """Keywords for ndarray, from a shape and strides in elements."""
    shape, strides = layout
    # Strides are held against the size of the buffer, so an empty array gets none.
    byte_strides = None if 0 in shape else tuple(stride * dtype.itemsize for stride in strides)
    return {"shape": shape, "dtype": dtype, "strides": byte_strides}


@lru_cache
def _keywords(layout: Layout, dtype_name: str) -> dict[str, Any]:
    if not hasattr(np, dtype_name):
        raise TypeError(f"NumPy has no {dtype_name}; use ext_tensor.from_dlpack on the input")
    return byte_layout(layout, np.dtype(dtype_name))


def empty(like: object, layout: Layout, dtype_name: str) -> tuple[object, None]:
    return np.ndarray(**_keywords(layout, dtype_name)), None
