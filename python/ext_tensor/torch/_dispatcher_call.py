"""A user's `lib.op(...)`, as a call of PyTorch's dispatcher.

The extension sends a call here when PyTorch must see it, and torch.compile traces this code in
place of the builtin function. It does in Python what the extension does in C: it matches the
arguments to the params, converts them, and handles `out=`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .._adapters import dtype_name, plain_float, plain_number
from .._backward import spread
from .._core import from_dlpack
from .._declaration import Param, as_returned
from .._torch import Unread
from . import _jagged
from ._schema import Operator, Wanted, invoke, is_number
from ._tracing.write_copies import invoke_on_copies


class Target(NamedTuple):
    """All that `call` needs to know of an op, in a form that torch.compile can read."""

    operator: Operator
    kept_inputs: tuple[str, ...]  # those whose values a gradient may read
    # The next two are fallbacks for when _torch_private.py can't use a private name.
    copies_written: bool  # under torch.compile, the op must write copies of its `mut` inputs
    # If not None, it adds the autograd node before the dispatcher, and makes the call.
    record: Callable[[list[Any], Wanted], list[Any]] | None


def call(target: Target, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Calls the op as its builtin function would. For `out=`, it copies the results."""
    op, keywords = target.operator, dict(keywords)
    outputs = [param for param in op.outputs if not param.saved]
    out = keywords.pop("out", None) if outputs else None
    arguments = _match_arguments(target, args, keywords)
    # An optional `saved` output is skipped here. The autograd kernel asks for it if it needs it.
    saved_wanted = [not param.optional for param in op.outputs if param.saved]
    if out is None:
        wanted = None if all(saved_wanted) else [True] * len(outputs) + saved_wanted
        return as_returned(_invoke(target, arguments, wanted)[: len(outputs)])

    outs = [out] if len(outputs) == 1 else out
    if len(outputs) > 1 and not (isinstance(out, tuple) and len(out) == len(outputs)):
        raise TypeError(f"{op.name}: out must be a tuple of {len(outputs)} tensors")
    asked = [_wanted(op, param, each) for param, each in zip(outputs, outs, strict=True)]
    results = _invoke(target, arguments, [*asked, *saved_wanted])[: len(outputs)]
    for i, param in enumerate(outputs):
        if not param.is_list:
            results[i] = _copy_to_out(op, param, results[i], outs[i])
        elif isinstance(outs[i], (list, tuple)):
            pairs = zip(results[i], outs[i], strict=True)
            results[i] = [_copy_to_out(op, param, result, given) for result, given in pairs]
    return as_returned(results)


def _invoke(target: Target, arguments: list[Any], wanted: Wanted) -> list[Any]:
    op = target.operator
    if target.copies_written and torch.compiler.is_compiling():
        return invoke_on_copies(op, arguments, wanted)
    if target.record and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        entries, _ = spread(arguments, [i for i, param in enumerate(op.params) if param.is_list])
        is_traced = any(isinstance(entry, Proxy) for entry in entries)
        if not is_traced and any(map(_may_need_gradient, entries)):
            return target.record(arguments, wanted)
    return invoke(op, arguments, wanted)


def _may_need_gradient(entry: Any) -> bool:
    """A tensor that torch.func has wrapped counts, as the wrapper hides whether its tensor does."""
    if not isinstance(entry, Tensor):
        return False
    return entry.requires_grad or torch.func.debug_unwrap(entry, recurse=False) is not entry


def _match_arguments(target: Target, args: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
    """A converted value for each param, with defaults filled in. It empties `keywords`."""
    op = target.operator
    if len(args) > len(op.params):
        raise TypeError(
            f"{op.name}: {len(args)} arguments were given, but it takes {len(op.params)}"
        )
    values = []
    for i, param in enumerate(op.params):
        if i < len(args) or param.name in keywords:
            values.append(args[i] if i < len(args) else keywords.pop(param.name))
        elif param.kind == "float":
            # With dynamic=True, the compiler would take even a default for a float that changes.
            values.append(param.map(guard_scalar, param.default))
        else:
            values.append(param.default)
    if len(values) > 1 and values[1] is None and op.params[1].name == "offsets":
        _unpack_jagged(op, values)
    arguments = []
    for param, value in zip(op.params, values, strict=True):
        if value is None and not param.optional:
            raise TypeError(f"{op.name}: the argument {param.name} is missing")
        if not param.is_list:
            arguments.append(_convert(target, param, value))
        elif value is None or isinstance(value, (list, tuple)):
            arguments.append([_convert(target, param, entry) for entry in value or ()])
        else:
            raise TypeError(f"{op.name}: {param.name} must be a list or a tuple")
    for name in keywords:
        raise TypeError(f"{op.name}: no argument is named '{name}', or it is given twice")
    return arguments


def _unpack_jagged(op: Operator, values: list[Any]) -> None:
    """If the first input is a nested tensor, or a list of them, replaces it by its rows and fills
    in `offsets`, the second."""
    first, names = op.params[0], [param.name for param in op.params]
    entries = values[0] if isinstance(values[0], (list, tuple)) else [values[0]]
    if first.is_list != (entries is values[0]) or not any([_is_nested(x) for x in entries]):
        return  # the caller reports that offsets is missing
    unpack: Any = _jagged.unpack_each if first.is_list else _jagged.unpack
    weights = values[names.index("weights")] if "weights" in names else None
    values[0], values[1], weights = unpack(f"{op.name}: {first.name}", values[0], weights)
    if "weights" in names:
        values[names.index("weights")] = weights


def _is_nested(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_nested


def _convert(target: Target, param: Param, value: Any) -> Any:
    """One entry of an argument, as the dispatcher takes it."""
    op = target.operator
    if value is None or isinstance(value, (torch.dtype, Proxy)):
        return value
    if param.kind in ("input", "float") and _is_traced_numpy_scalar(value):
        value = torch.as_tensor(value).item()
    if param.kind != "input":
        return _attribute(op, param, value)
    if param.mutated and is_number(value):
        raise TypeError(f"{op.name}: {param.name} is written in place, so it can't be a number")
    if _is_nested(value):
        takes_one = len(op.params) > 1 and op.params[1].name == "offsets"
        raise TypeError(
            f"{op.name}: {param.name} is a nested tensor; pass its values()"
            + (", or leave out offsets" if takes_one else "")
        )
    if isinstance(value, Tensor) or is_number(value):
        return value
    if isinstance(value, Unread):
        return value.stand_in()
    if not hasattr(value, "__dlpack__") and is_number(number := plain_number(value)):
        return number
    tensor = _as_tensor(op, param.name, value, param.mutated)
    # Autograd can't detect a write to another framework's array, so it is given a copy to keep. A
    # bound op's weight is frozen, and needs none.
    is_kept = param.name in target.kept_inputs and torch.is_grad_enabled()
    return tensor.clone() if is_kept and not getattr(value, "_is_frozen", False) else tensor


def _is_traced_numpy_scalar(value: Any) -> bool:
    """torch.compile presents a NumPy scalar as an array with no dims, and reads it at run time."""
    is_traced = torch.compiler.is_dynamo_compiling()
    return is_traced and type(value).__module__ == "numpy" and value.ndim == 0


def _attribute(op: Operator, param: Param, value: Any) -> Any:
    """An attribute as a plain value. A tensor or an array could change before the backward."""
    if param.kind == "dtype":
        dtype = getattr(torch, dtype_name(value).lower(), None)
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"{op.name}: {param.name} is {value!r}, which is not a dtype")
        return dtype
    if is_number(value) or isinstance(value, (str, torch.SymBool)):
        return value
    if isinstance(value, Tensor) and value.is_cpu and not value.requires_grad:
        return value.item()  # which torch.compile can trace
    try:
        return plain_float(value) if param.kind == "float" else _item(value)
    except TypeError as error:
        raise TypeError(f"{op.name}: {param.name}: {error}") from None


def _item(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


def _as_tensor(op: Operator, name: str, value: Any, is_written: bool) -> Tensor:
    """Any framework's array as a PyTorch tensor. Only one with negative strides is copied."""
    if isinstance(value, Tensor):
        return value
    try:
        # Our export copies negative strides, on which some versions of PyTorch abort.
        array = from_dlpack(value)
        if is_written and any(stride < 0 for stride in array.strides):
            raise BufferError("PyTorch can't write an array with negative strides")
        if is_written:
            array.__dlpack__()  # this legacy form refuses read-only memory
            array._note_write()
    except (BufferError, TypeError) as error:
        raise type(error)(f"{op.name}: {name}: {error}") from None
    return torch.from_dlpack(array)  # type: ignore[attr-defined]


def _wanted(op: Operator, param: Param, given: Any) -> bool | list[bool]:
    """Whether an output is wanted, from its item of `out=`, in which False skips."""
    by_entry = param.is_list and isinstance(given, (list, tuple))
    wanted = [entry is not False for entry in (given if by_entry else [given])]
    if all(wanted):
        return True
    if not param.optional:
        raise ValueError(f"{op.name}: {param.name} is not optional, so it can't be skipped")
    return wanted if by_entry else False


def _copy_to_out(op: Operator, param: Param, result: Any, given: Any) -> Any:
    """Copies a result into the tensor that `out=` gave for it, if any, and returns that."""
    if given is None or given is False:
        return result
    target = _as_tensor(op, "out", given, True)
    if param.is_open:
        raise ValueError(f"{op.name}: out can't be given, as only the kernel knows its size")
    if result.requires_grad or (target.requires_grad and torch.is_grad_enabled()):
        raise RuntimeError(
            f"{op.name}: out= has no gradient, but a tensor requires grad; leave it out, or call "
            "under torch.no_grad()"
        )
    if target.dtype != result.dtype:
        raise TypeError(f"{op.name}: out is {target.dtype}, but the result is {result.dtype}")
    if target.shape != result.shape or target.device != result.device:
        raise ValueError(
            f"{op.name}: out is {list(target.shape)} on {target.device}, but the result is "
            f"{list(result.shape)} on {result.device}"
        )
    target.copy_(result)
    return given
