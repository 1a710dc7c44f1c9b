"""Registers op libraries with libext_tensor_xla.so, the handler of our XLA custom call.

A compiled program names a library by a key, such as "norms@0123456789abcdef", which has the digest
of its file. So no cache of programs, in memory or on disk, can give a rebuilt op its old code.
"""

import ctypes
import os
from dataclasses import dataclass, field

import jax

from .._backward import Planner
from .._declaration import Declaration
from .._library import Library
from .._paths import get_library_dir
from ._buffer import Buffer

if jax.__version_info__ < (0, 8, 2):
    raise RuntimeError(f"ext_tensor needs JAX 0.8.2 or later, but this is {jax.__version__}")

TARGET = "ext_tensor"  # the name of the custom call

_path = os.path.join(get_library_dir(), "libext_tensor_xla.so")
if not os.path.exists(_path):
    raise RuntimeError(
        "this ext_tensor was built without JAX, as jaxlib's headers were not found; install "
        "jaxlib, and then ext_tensor again"
    )
_handlers = ctypes.CDLL(_path)
jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(_handlers.ext_xla_cpu), platform="cpu")
jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(_handlers.ext_xla_gpu), platform="CUDA")


@dataclass(eq=False)
class Op:
    """An op of one build of a library."""

    library: str  # the library's key
    declaration: Declaration = field(repr=False)
    planner: Planner = field(repr=False)
    gradient: "Op | None" = None


by_handle: dict[object, Op] = {}
_latest: dict[str, Library] = {}  # by name


def _planner(op: Declaration, gradient: Declaration | None) -> Planner:
    return Planner(op, gradient, Buffer, Buffer.is_like, "pass {} through jax.lax.stop_gradient")


def register_replacing(library: Library) -> None:
    """Registers a library. If it replaces one, jitted functions are traced anew, with its ops."""
    if _latest.get(library.name, library) is not library:
        jax.clear_caches()
    register(library)


def register(library: Library) -> None:
    """Gives the handler a library's key and address, and adds its ops to `by_handle`."""
    _latest[library.name] = library
    declarations = library._declarations
    if any(each.handle in by_handle for each in declarations.values()):
        return
    key = f"{library.name}@{library._digest[:16]}" if library._digest else library.name
    if _handlers.ext_xla_add_library(key.encode(), ctypes.c_void_p(library._address)):
        raise MemoryError(f"there is no memory to give JAX the library {library.name}")
    ops = {
        name: Op(key, each, _planner(each, declarations.get(f"{name}_grad")))
        for name, each in declarations.items()
    }
    for name, op in ops.items():
        op.gradient = ops.get(f"{name}_grad")
    by_handle.update({op.declaration.handle: op for op in ops.values()})
