"""The adapter for CuPy arrays. Results and scratch memory come from CuPy's own allocator."""

import math
import sys
from functools import lru_cache
from typing import Any

import cupy
import numpy as np

from . import _core
from ._numpy import Layout, byte_layout


def check_type(cls: type) -> None:
    """Accepts every subclass, as all kinds of CuPy array are plain memory."""


def current_stream(gpu: int) -> int:
    return int(cupy.cuda.get_current_stream(gpu).ptr)


@lru_cache
def _keywords(layout: Layout, dtype_name: str) -> dict[str, Any]:
    # CuPy has bfloat16 if it found ml_dtypes, which teaches NumPy the name.
    if dtype_name.startswith("float8") or dtype_name not in np.sctypeDict:
        raise TypeError(f"CuPy has no {dtype_name}; use ext_tensor.from_dlpack on the input")
    return byte_layout(layout, np.dtype(dtype_name))


def empty(like: Any, layout: Layout, dtype_name: str) -> tuple[object, int]:
    """Gives a new array on the device of `like`, and its address."""
    keywords = _keywords(layout, dtype_name)
    with like.device:
        memory = cupy.cuda.alloc(math.prod(layout[0]) * keywords["dtype"].itemsize)
        array = cupy.ndarray(memptr=memory, **keywords)
        if cupy.cuda.get_current_stream().is_capturing():
            # Each replay of the CUDA graph writes to this memory. CuPy's pool does not know that,
            # and would reuse it once the array is dropped, so the graph must keep it alive.
            _core.keep_for_graph(array, sys.modules[__name__])
        return array, memory.ptr


def scratch(like: Any, size: int) -> tuple[object, int]:
    """Gives an object that owns `size` bytes for a kernel's own use, and their address."""
    with like.device:
        # CuPy's pool would reuse memory that a graph's replays write, so a graph owns its scratch.
        in_graph = cupy.cuda.get_current_stream().is_capturing()
        memory = (cupy.cuda.malloc_async if in_graph else cupy.cuda.alloc)(size)
        return memory, memory.ptr
