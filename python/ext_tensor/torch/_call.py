"""What `lib.op(...)` does by way of the dispatcher. torch.compile traces this in its place."""

from typing import Any

import torch
from torch import Tensor

from .._adapters import dtype_name, plain_number
from .._core import from_dlpack
from .._declaration import Param
from .._torch import Unread
from ._schema import Operator, as_returned, invoke, is_number


def call(op: Operator, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    keywords = dict(keywords)
    out = keywords.pop("out", None) if op.outputs else None
    arguments = _bind(op, args, keywords)
    if out is None:
        return as_returned(invoke(op, arguments))

    outs = [out] if len(op.outputs) == 1 else out
    if len(op.outputs) > 1 and not (isinstance(out, tuple) and len(out) == len(op.outputs)):
        raise TypeError(f"{op.name}: out must be a tuple of {len(op.outputs)} tensors")
    wanted = [_wanted(op, param, each) for param, each in zip(op.outputs, outs, strict=True)]
    results = invoke(op, arguments, wanted)
    for i, param in enumerate(op.outputs):
        if not param.is_list:
            results[i] = _write(op, param, results[i], outs[i])
        elif isinstance(outs[i], (list, tuple)):
            pairs = zip(results[i], outs[i], strict=True)
            results[i] = [_write(op, param, result, given) for result, given in pairs]
    return as_returned(results)


def _bind(op: Operator, args: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
    if len(args) > len(op.params):
        raise TypeError(
            f"{op.name}: {len(args)} arguments were given, but it takes {len(op.params)}"
        )
    arguments = []
    for i, param in enumerate(op.params):
        value = args[i] if i < len(args) else keywords.pop(param.name, param.default)
        if value is None and not param.optional:
            raise TypeError(f"{op.name}: the argument {param.name} is missing")
        if not param.is_list:
            arguments.append(_convert(op, param, value))
        elif value is None or isinstance(value, (list, tuple)):
            arguments.append([_convert(op, param, entry) for entry in value or ()])
        else:
            raise TypeError(f"{op.name}: {param.name} must be a list or a tuple")
    for name in keywords:
        raise TypeError(f"{op.name}: no argument is named '{name}', or it is given twice")
    return arguments


def _convert(op: Operator, param: Param, value: Any) -> Any:
    if value is None or isinstance(value, (Tensor, torch.dtype)):
        return value
    if isinstance(value, Unread):
        return value.stand_in()
    if param.kind == "dtype":
        dtype = getattr(torch, dtype_name(value).lower(), None)
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"{op.name}: {param.name} is {value!r}, which is not a dtype")
        return dtype
    if not (is_number(value) or isinstance(value, str) or hasattr(value, "__dlpack__")):
        value = plain_number(value)
    is_array = param.kind == "input" and not is_number(value)
    return _as_tensor(op, param.name, value, param.mutated) if is_array else value


def _as_tensor(op: Operator, name: str, value: Any, is_written: bool) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        # Our export copies negative strides, on which some versions of PyTorch abort.
        array = from_dlpack(value)
        if is_written and any(stride < 0 for stride in array.strides):
            raise BufferError("PyTorch can't write an array with negative strides")
        if is_written:
            array.__dlpack__()  # this legacy form refuses read-only memory
    except (BufferError, TypeError) as error:
        raise type(error)(f"{op.name}: {name}: {error}") from None
    return torch.from_dlpack(array)  # type: ignore[attr-defined]


def _wanted(op: Operator, param: Param, given: Any) -> bool | list[bool]:
    by_entry = param.is_list and isinstance(given, (list, tuple))
    wanted = [entry is not False for entry in (given if by_entry else [given])]
    if all(wanted):
        return True
    if not param.optional:
        raise ValueError(f"{op.name}: {param.name} is not optional, so it can't be skipped")
    return wanted if by_entry else False


def _write(op: Operator, param: Param, result: Any, given: Any) -> Any:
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
