"""A small tensor runtime, with operators that take other frameworks' tensors as they are.

An op takes the tensors of PyTorch, NumPy, CuPy, JAX or Paddle, and gives results of the same kind:

    import ext_tensor as et

    y = et.ops.prelu(x, alpha)   # a built-in op
    lib = et.build("norms.op")   # your own ops, from formulas, C, C++ or CUDA
    y = lib.rms_norm(x, weight)

See help() on `ops`, `build`, `define`, `load`, `bind` and `Tensor`. The command `ext-tensor` makes,
builds, lists and checks op libraries.
"""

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

_exit.install_hooks()
