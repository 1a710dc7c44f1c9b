"""A small tensor runtime, and operators that take PyTorch, NumPy and CuPy tensors as they are."""

from . import _exit, ops
from ._bound import Bound, bind
from ._build import build, define
from ._core import (
    Tensor,
    __version__,
    cpu_isa,
    empty,
    from_dlpack,
    get_num_threads,
    gpu_count,
    release_cached_memory,
    set_num_threads,
    synchronize,
)
from ._library import Library, load
from ._paths import get_cmake_dir, get_include, get_library_dir
from ._streams import stream

__all__ = [
    "Bound",
    "Library",
    "Tensor",
    "__version__",
    "bind",
    "build",
    "cpu_isa",
    "define",
    "empty",
    "from_dlpack",
    "get_cmake_dir",
    "get_include",
    "get_library_dir",
    "get_num_threads",
    "gpu_count",
    "load",
    "ops",
    "release_cached_memory",
    "set_num_threads",
    "stream",
    "synchronize",
]

_exit.watch()
