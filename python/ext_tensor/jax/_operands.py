"""Converts a call's inputs to what a JAX primitive takes: arrays, or plain numbers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _core, _numpy
from .._adapters import plain_number
from .._declaration import Declaration, Param
from ._plan import is_array, wider_dtypes

# In the order of type promotion: a number can be converted to its own kind or a later one.
_KINDS = jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating
_16_BIT_FLOATS = jnp.float16, jnp.bfloat16


@contextmanager
def prefixing_errors(op: Declaration, label: str) -> Iterator[None]:
    """Starts an error's message with "op: argument: ", as in a call that does not use JAX."""
    try:
        yield
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if type(error).__module__ != "builtins":  # JAX's own can't be made from a message
            raise
        reason = str(error).removeprefix("from_dlpack: x: ")
        raise type(error)(f"{op.name}: {label}: {reason}") from None


def operand(op: Declaration, param: Param, value: Any) -> Any:
    """Converts one entry of an input.

    An array that is not JAX's is copied, unless it can never change. JAX may read it long after the
    call: its work is queued, and it keeps arrays for a backward, and as the constants of a jitted
    function.
    """
    if isinstance(value, jax.Ref):
        return value[...]
    if param.mutated:
        raise BufferError(
            "it is written in place, which in JAX only a reference can be; pass jax.new_ref(array)"
        )
    if isinstance(value, jax.Array):
        return value
    if op.pointwise and not is_array(value):
        number = plain_number(value)
        if isinstance(number, (int, float, complex)):
            return number
    if isinstance(value, np.ndarray):
        _numpy.check_type(type(value))
        return _narrowed(np.array(value))
    tensor = value if isinstance(value, _core.Tensor) else _core.from_dlpack(value)
    return _constant(tensor if tensor._is_frozen else tensor.copy_to(tensor.place))


def _constant(tensor: _core.Tensor) -> Any:
    """One of our Tensors as an array for JAX, which shares its memory where it can.

    One on the CPU becomes a NumPy array, which JAX moves to wherever the call runs.
    """
    dtype = jnp.dtype(tensor.dtype)
    must_be_checked = dtype.kind in "iu" and tensor.dtype in wider_dtypes().values()
    tensor = tensor.copy_to("cpu") if must_be_checked else tensor.contiguous()
    if tensor.place == "cpu":  # as bytes, since NumPy's DLPack has no bfloat16 or float8
        raw = _core.view_bytes(tensor, 0, "uint8", [tensor.size * dtype.itemsize], [1])
        return _narrowed(np.from_dlpack(raw).view(dtype).reshape(tensor.shape))
    # JAX's version of DLPack can't mark a tensor read-only, so it is given a writable view. That
    # view knows nothing of the tensor's queued work. Exporting the tensor itself first, though the
    # result is dropped, orders that work before the view's.
    tensor.__dlpack__(max_version=(1, 0))
    view = _core.view_bytes(tensor, 0, tensor.dtype, tensor.shape, tensor.strides)
    return jax.dlpack.from_dlpack(view)


def _narrowed(array: Any) -> Any:
    """Without x64, narrows a 64-bit array as JAX would, but refuses an integer that does not fit.

    JAX would silently wrap it, and an id that is far too large would then look valid.
    """
    if str(array.dtype) not in wider_dtypes().values():
        return array
    narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    if array.dtype.kind in "iu" and (narrow != array).any():
        raise ValueError(f"it holds {array[narrow != array][0]}, which needs jax_enable_x64")
    return narrow


def _kind(dtype: Any) -> int:
    return next((i for i, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), len(_KINDS))


def _is_weak(array: Any) -> bool:
    """Whether it has one of JAX's weak types, as a Python number that went through jit has."""
    return getattr(array, "weak_type", False)


def _dtype_for_weak(param: Param, arrays: list[tuple[Param, Any]]) -> str:
    """The dtype that a weak type takes: as in jax.numpy, that of the arrays that it must match."""
    if not param.type_variable:
        return param.dtypes[-1]  # the widest, as for a number

    def priority(peer: Param, array: Any) -> tuple[bool, bool, int]:
        return not _is_weak(array), str(array.dtype) not in peer.dtypes, _kind(array.dtype)

    peers = [each for each in arrays if each[0].type_variable == param.type_variable]
    return str(max(peers, key=lambda each: priority(*each))[1].dtype)


def promote_scalars(op: Declaration, arguments: list[list[Any]]) -> None:
    """Adapts scalars to the dtypes of the other inputs, by changing `arguments` in place.

    A weakly typed array is cast to their dtype. A NumPy float32 scalar beside 16-bit floats becomes
    a Python number, which a pointwise op takes with any dtype.
    """
    inputs = list(zip(op.inputs, arguments, strict=False))
    arrays = [(param, each) for param, value in inputs for each in value if is_array(each)]
    has_16_bit_floats = any(
        each.dtype in _16_BIT_FLOATS and not _is_weak(each) for _, each in arrays
    )
    for param, value in inputs:
        for k, each in enumerate(value):
            if _is_weak(each) and str(each.dtype) not in param.dtypes:
                dtype = _dtype_for_weak(param, arrays)
                if _kind(each.dtype) <= _kind(dtype):
                    value[k] = each.astype(jax.dtypes.canonicalize_dtype(dtype))
            elif op.pointwise and has_16_bit_floats and isinstance(each, np.ndarray):
                value[k] = each.item() if each.ndim == 0 and each.dtype == np.float32 else each
