"""CuPy."""

import math
import sys
from functools import lru_cache
from typing import Any

import cupy
import numpy as np

from . import _core
from ._numpy import Layout, byte_layout


def check_type(cls: type) -> None:
    """Every kind of CuPy array is plain memory."""


def current_stream(gpu: int) -> int:
    return int(cupy.cuda.get_current_stream(gpu).ptr)


@lru_cache
def _keywords(layout: Layout, dtype_name: str) -> dict[str, Any]:
    # CuPy has bfloat16 if it found ml_dtypes, which teaches NumPy the name.
    if dtype_name.startswith("float8") or dtype_name not in np.sctypeDict:
        raise TypeError(f"CuPy has no {dtype_name}; use ext_tensor.from_dlpack on the input")
    return byte_layout(layout, np.dtype(dtype_name))


def empty(like: Any, layout: Layout, dtype_name: str) -> tuple[object, int]:
    keywords = _keywords(layout, dtype_name)
    with like.device:
        memory = cupy.cuda.alloc(math.prod(layout[0]) * keywords["dtype"].itemsize)
        array = cupy.ndarray(memptr=memory, **keywords)
        if cupy.cuda.get_current_stream().is_capturing():
            # CuPy's pool knows nothing of graphs, and would hand out what each replay writes.
            _core.keep_for_graph(array, sys.modules[__name__])
        return array, memory.ptr


def scratch(like: Any, size: int) -> tuple[object, int]:
    with like.device:
        # CuPy's pool would hand out again what each replay writes, so a graph owns its scratch.
        in_graph = cupy.cuda.get_current_stream().is_capturing()
        memory = (cupy.cuda.malloc_async if in_graph else cupy.cuda.alloc)(size)
        return memory, memory.ptr
