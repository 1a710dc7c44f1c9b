"""The adapter for JAX: what `lib.op(...)` does if any argument is a JAX array, tracer or reference.

Other adapters only lend memory to the extension. A tracer has none, so this one takes over the
whole call, and turns it into a JAX primitive.
"""

import operator
from typing import Any

import jax
import jax.numpy as jnp

from .._adapters import dtype_name, plain_float, plain_number
from .._declaration import Declaration, Param, as_returned
from ._numbers import bits_of
from ._op import by_handle
from ._operands import operand, prefixing_errors, promote_scalars
from ._plan import allowed_dtypes, is_array, wider_dtypes
from ._primitive import apply

TAKES_EVERY_CALL = True  # tells the extension to leave each call to `call`


def check_type(cls: type) -> None:
    """Accepts every subclass, as all kinds of JAX array go to `call`."""


def current_stream(gpu: int) -> int:
    """The default stream. A bound op copies its weights on it, before JAX takes them."""
    return 0


def call(handle: object, given: list[Any], out: Any) -> Any:
    """Runs or traces a call. `given` has a value for each argument, or None if it was left out."""
    op = by_handle[handle].declaration
    entries = [_entries(op, *each) for each in zip(op.arguments, given, strict=True)]
    arguments = [_converted(op, *each) for each in zip(op.arguments, entries, strict=True)]
    promote_scalars(op, arguments)
    outs = _out_by_output(op, out)
    mutated = [
        ref
        for param, value in zip(op.inputs, entries, strict=False)
        for ref in value
        if param.mutated
    ]
    targets = [each for each in jax.tree.leaves(outs) if each is not False]
    if len(set(map(id, mutated + targets))) < len(mutated + targets):
        raise ValueError(f"{op.name}: one reference is given twice to be written")

    wanted = [[e is not False for e in o] if isinstance(o, list) else o is not False for o in outs]
    wanted += [not param.optional for param in op.outputs if param.saved]
    plan, results = apply(by_handle[handle], arguments, wanted)
    outputs = [
        _written_to_refs(op, *each)
        for each in zip(op.returned, plan.with_results(results), outs, strict=False)
    ]
    for ref, result in zip(mutated, results[len(results) - len(mutated) :], strict=True):
        ref[...] = result
    return as_returned(outputs)


def _entries(op: Declaration, param: Param, value: Any) -> list[Any]:
    """An argument or its default, as a list of entries."""
    if value is None and param.is_required:
        raise TypeError(f"{op.name}: the argument {param.name} is missing")
    if param.is_list and not isinstance(value, (list, tuple, type(None))):
        raise TypeError(
            f"{op.name}: {param.name}: expected a list or a tuple, but got {type(value)}"
        )
    return param.entries(param.default if value is None else value)


def _converted(op: Declaration, param: Param, entries: list[Any]) -> list[Any]:
    converted: list[Any] = []
    for k, entry in enumerate(entries):
        with prefixing_errors(op, f"{param.name}[{k}]" if param.is_list else param.name):
            convert = operand if param.kind == "input" else _attribute
            converted.append(convert(op, param, entry))
    # If one entry of an attribute list is traced, all of them must be passed as arrays.
    if param.kind != "input" and any(map(is_array, converted)):
        dtype = "float64" if param.kind == "float" else "int64"
        return [each if is_array(each) else bits_of(each, dtype) for each in converted]
    return converted


def _attribute(op: Declaration, param: Param, value: Any) -> Any:
    """One entry of an attribute, as a Python value, or as it is if it is a traced number."""
    if isinstance(value, jax.core.Tracer):
        kinds = {"int": jnp.integer, "float": jnp.number}
        if param.kind not in kinds:
            raise TypeError("only a number can be traced; make it a static argument of jit")
        if (
            value.shape
            or jnp.iscomplexobj(value)
            or not jnp.issubdtype(value.dtype, kinds[param.kind])
        ):
            raise TypeError(f"expected one {param.kind}, but got {jax.typeof(value).str_short()}")
        return value
    if param.kind == "float":
        return float(value) if isinstance(value, jax.Array) else plain_float(value)
    if param.kind == "int":
        return operator.index(value)
    if param.kind != "dtype":
        return value.item() if isinstance(value, jax.Array) else plain_number(value)
    name = value if isinstance(value, str) else dtype_name(value)
    # Without x64, a 64-bit dtype means the 32-bit one, as it does everywhere in JAX.
    narrow = {wide: narrow for narrow, wide in wider_dtypes().items()}.get(name.lower(), name)
    return narrow if narrow in allowed_dtypes(op, param) else name


def _out_by_output(op: Declaration, out: Any) -> list[Any]:
    """Checks `out=`. For each output it gives None, False or a reference, or a list of those."""
    count = len(op.returned)
    if out is None:
        return [None] * count
    if count != 1 and not (isinstance(out, tuple) and len(out) == count):
        raise TypeError(f"{op.name}: out must be a tuple of {count} tensors")
    outs = []
    for param, given in zip(op.returned, [out] if count == 1 else out, strict=True):
        by_entry = param.is_list and given is not None and given is not False
        if by_entry and not isinstance(given, (list, tuple)):
            raise TypeError(f"{op.name}: out: {param.name} is a list")
        for each in given if by_entry else [given]:
            if not (each is None or each is False or isinstance(each, jax.Ref)):
                raise BufferError(
                    f"{op.name}: out is written in place, which in JAX only a reference can be; "
                    "leave it out, or pass jax.new_ref(array)"
                )
        outs.append(list(given) if by_entry else given)
    return outs


def _written_to_refs(op: Declaration, param: Param, results: list[Any], out: Any) -> Any:
    """Writes each result that has a reference in `out`, and returns that reference for it."""
    for k, ref in enumerate(out if isinstance(out, list) else [out]):
        if not isinstance(ref, jax.Ref):
            continue
        result = results[k]
        if result is None:
            raise ValueError(f"{op.name}: {param.name} is given, but its input is not")
        if ref.dtype != result.dtype:
            raise TypeError(f"{op.name}: out is {ref.dtype}, but the result is {result.dtype}")
        if ref.shape != result.shape:
            raise ValueError(
                f"{op.name}: out has shape {list(ref.shape)}, but the result has "
                f"{list(result.shape)}"
            )
        ref[...], results[k] = result, ref
    return results if param.is_list else results[0]
