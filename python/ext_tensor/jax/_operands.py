"""Turns what a call gives for its inputs into arrays that JAX takes, or plain numbers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _core
from .._adapters import plain_number
from .._declaration import Declaration, Param
from ._plan import allowed_dtypes, is_array

_KINDS = jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating  # each holds the earlier


@contextmanager
def blaming(op: Declaration, label: str) -> Iterator[None]:
    """Words an error as a plain call does."""
    try:
        yield
    except (BufferError, TypeError, ValueError) as error:
        if type(error).__module__ != "builtins":  # JAX's own take no message
            raise
        reason = str(error).removeprefix("from_dlpack: x: ")
        raise type(error)(f"{op.name}: {label}: {reason}") from None


def operand(op: Declaration, param: Param, value: Any) -> Any:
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
        for kind in int, float, complex:
            if isinstance(number, kind):
                return kind(number)
    return _narrowed(value if type(value) is np.ndarray else _constant(value))


def _constant(producer: Any) -> Any:
    """Shares its memory. From the CPU it is a NumPy array, which goes wherever the call runs."""
    if isinstance(producer, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; pass array.filled()")
    tensor = producer if isinstance(producer, _core.Tensor) else _core.from_dlpack(producer)
    tensor, dtype = tensor.contiguous(), jnp.dtype(tensor.dtype)
    if tensor.place == "cpu":
        raw = _core.view_bytes(tensor, 0, "uint8", [tensor.size * dtype.itemsize], [1])
        return np.from_dlpack(raw).view(dtype).reshape(tensor.shape)
    # JAX's form of DLPack can't say read-only, so it gets a view that is not. The export that is
    # dropped puts the tensor's pending work before that view's.
    tensor.__dlpack__(max_version=(1, 0))
    view = _core.view_bytes(tensor, 0, tensor.dtype, tensor.shape, tensor.strides)
    return jax.dlpack.from_dlpack(view)


def _narrowed(array: Any) -> Any:
    """Without x64, JAX would wrap an id that is far too large into one that looks right."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    narrow = array.astype(dtype)
    if jnp.issubdtype(dtype, jnp.integer) and (narrow != array).any():
        raise ValueError(f"it holds {array[narrow != array][0]}, which needs jax_enable_x64")
    return narrow


def _kind(dtype: Any) -> int:
    return next((i for i, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), len(_KINDS))


def settle_weak_types(op: Declaration, inputs: list[list[Any]]) -> None:
    """As in jax.numpy, what came from a Python number takes the dtype of the arrays beside it."""
    arrays = [
        (param, value, k, bool(getattr(entry, "weak_type", False)))
        for param, value in zip(op.inputs, inputs, strict=False)
        for k, entry in enumerate(value)
        if is_array(entry)
    ]
    for param, value, k, _ in filter(lambda each: each[3], arrays):
        # What would fit whatever the type variable is says the least about it.
        beside = sorted(
            (is_weak, str(other[i].dtype) in p.dtypes, -_kind(other[i].dtype), str(other[i].dtype))
            for p, other, i, is_weak in arrays
            if p.type_variable == param.type_variable
        )
        own, allowed = str(value[k].dtype), allowed_dtypes(op, param)
        dtype = beside[0][-1] if param.type_variable else own
        if own in param.dtypes:
            dtype = own
        elif not param.type_variable:
            dtype = allowed[-1]
        if _kind(own) <= _kind(dtype):
            value[k] = value[k].astype(jax.dtypes.canonicalize_dtype(dtype))
