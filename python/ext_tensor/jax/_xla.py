"""Lowers a Plan to an XLA custom call, in the form that src/hosts/xla/xla.h describes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._declaration import Param
from ._buffer import Buffer
from ._op import TARGET
from ._plan import Number, Plan


def _number(value: complex) -> Any:
    """Encodes a plain number that is given as an input."""
    if isinstance(value, complex):
        return np.array([value.real, value.imag])
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return np.array([value], np.int64 if value < 2**63 else np.uint64)
    return np.array([value], np.float64)


def _attribute(param: Param, value: Sequence[Any]) -> object:
    """Encodes one param as an attribute of the custom call."""
    if isinstance(value[0], Number):
        return value[0].dtype[0] * len(value)  # "f" for float64, or "i" for int64
    if param.kind in ("bool", "int", "float"):
        return np.array(value, np.float64 if param.kind == "float" else np.int64)
    if param.kind not in ("input", "output"):
        return "".join(f"{each}\0" for each in value)
    if isinstance(value[0], (int, float, complex)):
        return _number(value[0])
    # A letter for each tensor: "-" if it is absent, "b" for a buffer, or "s" for a shape alone.
    return "".join("-" if each is None else "b" if each.is_read else "s" for each in value)


def _as_kernel_takes(array: jax.Array, described: Buffer | Number) -> jax.Array:
    """Widens an array that JAX narrowed, or turns the two uint32 of a Number back into it."""
    if isinstance(described, Number) and array.ndim == 1:
        return jax.lax.bitcast_convert_type(array, described.dtype)
    return array.astype(described.dtype)


def custom_call(*operands: jax.Array, plan: Plan, platform: str) -> list[jax.Array]:
    """Gives the arrays of the plan's `results`. JAX traces this function to lower the primitive."""
    op = plan.op.declaration
    if not (op.has_cpu if platform == "cpu" else op.has_gpu):
        raise ValueError(f"{op.name}: it has no kernel for {platform}")
    values = zip(op.params, [*plan.arguments, *plan.outputs], strict=True)
    attributes = {param.name: _attribute(param, value) for param, value in values if value}
    attributes |= {"@library": plan.op.library, "@op": op.name}

    inputs = [
        (param, each)
        for param, value in zip(op.arguments, plan.arguments, strict=True)
        for each in value
        if isinstance(each, (Buffer, Number))
    ]
    written = [i for i, (param, _) in enumerate(inputs) if param.mutated]
    results, rest = plan.results, iter(operands)
    with jax.enable_x64(
        True
    ):  # the kernel may need 64-bit buffers, even if the user's code has none
        buffers = [
            _as_kernel_takes(next(rest), each)
            if isinstance(each, Number) or each.is_read
            else jnp.zeros((0, *each.shape), each.dtype)
            for _, each in inputs
        ]
        call = jax.ffi.ffi_call(
            TARGET,
            [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in results],
            has_side_effect=not results,
            input_output_aliases={i: k for k, i in enumerate(written, len(results) - len(written))},
        )
        computed = call(*buffers, **attributes)
    return [array.astype(each.dtype_in_jax) for array, each in zip(computed, results, strict=True)]
