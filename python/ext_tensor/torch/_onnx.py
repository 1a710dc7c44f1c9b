"""Under torch.onnx.export, turns a call into the node that docs/onnx.md describes."""

import struct
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from .._adapters import dtype_name
from .._declaration import Declaration, Param
from ._schema import Operator, is_wanted, received, returned
from ._shapes import infer

VERSION = 1  # of every library's domain


def add_rule(op: Declaration, operator: Operator, domain: str, library: Any) -> None:
    """The exporter has no public registry of translations. But it traces a program once more, to
    make it functional, and there an op may give way to `torch.onnx.ops.symbolic`."""

    def rule(mode: Any, overload: Any, types: Any, args: Any, keywords: Any) -> Any:
        if not torch.onnx.is_in_onnx_export():
            return mode.__torch_dispatch__(overload, types, args, keywords)
        arguments, wanted = received(operator, args, keywords)
        with mode:
            results = _node(op, domain, arguments)
        for i, param in enumerate(op.outputs):
            kept = [x if is_wanted(wanted, i, k) else None for k, x in enumerate(results[i])]
            results[i] = kept if param.is_list else kept[0]
        return returned(operator, results)

    torch.library.register_torch_dispatch(
        operator.overload, FunctionalTensorMode, rule, lib=library
    )


def _node(op: Declaration, domain: str, arguments: list[Any]) -> list[Any]:
    """The entries of each output."""
    layouts = infer(op, arguments)
    for param, entries in zip(op.inputs + op.outputs, layouts, strict=True):
        _check_tensors(op, param, entries)
    outputs = list(zip(op.outputs, layouts[len(op.inputs) :], strict=True))
    there = [(param, layout) for param, entries in outputs for layout in entries if layout]
    tensors = torch.onnx.ops.symbolic_multi_out(
        f"{domain}::{op.name}",
        *_spelt(op, arguments, layouts),
        dtypes=[getattr(torch, layout[0]) for _, layout in there],
        shapes=[_with_sizes(param, layout[2], _unknown_size) for param, layout in there],
        version=VERSION,
    )
    results = (
        _measured(param, tensor) if param.is_open else _laid_out(tensor, layout[3])
        for (param, layout), tensor in zip(there, tensors, strict=True)
    )
    return [[layout and next(results) for layout in entries] for _, entries in outputs]


def _spelt(
    op: Declaration, arguments: list[Any], layouts: list[Any]
) -> tuple[list[Tensor], dict[str, Any]]:
    """A node's inputs and attributes. It has defaults too, so that its meaning can't change."""
    inputs: list[Tensor] = []
    attributes: dict[str, Any] = {}
    for i, (param, value) in enumerate(zip(op.arguments, arguments, strict=True)):
        if param.kind != "input":
            values = [_plain(op, param, entry) for entry in param.entries(value)]
            attributes[param.name] = (
                _list_attribute(values) if param.is_list else _attribute(*values)
            )
        elif isinstance(value, (int, float)):
            number = value if -(2**63) <= value < 2**63 else float(value)
            attributes[param.name + "__number"] = _attribute(number)
        elif isinstance(value, (torch.SymInt, torch.SymFloat)):
            inputs.append(torch.scalar_tensor(value, dtype=getattr(torch, layouts[i][0][0])))
        else:
            inputs += param.entries(value)
            if param.is_list or param.optional:
                attributes[param.name + "__count"] = len(layouts[i])
    return inputs, attributes


def _check_tensors(op: Declaration, param: Param, layouts: list[Any]) -> None:
    if param.mutated and layouts:
        raise ValueError(
            f"{op.name}: {param.name} is written in place, which ONNX does not allow of an input"
        )
    for dtype, *_ in filter(None, layouts):
        if dtype.startswith("complex"):
            raise TypeError(
                f"{op.name}: {param.name} is {dtype}, which ONNX Runtime has no tensors of"
            )


def _plain(op: Declaration, param: Param, value: Any) -> int | float | str:
    if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        raise ValueError(
            f"{op.name}: {param.name} depends on a dynamic size or on data, but an attribute in "
            "ONNX is a constant"
        )
    if param.kind == "dtype":
        return dtype_name(value)
    return value if isinstance(value, (float, str)) else int(value)


def _is_native(value: int | float | str) -> bool:
    """Whether one of ONNX's number attributes holds it exactly."""
    if isinstance(value, float):
        return abs(value) < 2**127 and struct.unpack("f", struct.pack("f", value))[0] == value
    return isinstance(value, int)


def _attribute(value: int | float | str) -> int | float | str:
    return value if _is_native(value) else str(value)


def _list_attribute(values: list[Any]) -> list[Any] | str:
    if values and all(map(_is_native, values)):
        return values
    entries = [str(value).replace("\\", "\\\\").replace(",", "\\,") for value in values]
    return ",".join(entries) + "," * (entries[-1:] == [""])


def _with_sizes(param: Param, shape: Any, size_at: Any) -> list[Any]:
    dims = param.open_dims(len(shape))
    return [size_at(dim) if dim in dims else size for dim, size in enumerate(shape)]


def _size_in(tensor: Tensor) -> Any:
    size = tensor.item()
    torch._check(size >= 0)  # type: ignore[no-untyped-call]
    return size


def _unknown_size(dim: int) -> Any:
    """A symbol that nothing will read. A node is given its shapes, so it can't make new ones."""
    return _size_in(torch.empty((), dtype=torch.int64))


def _measured(param: Param, tensor: Tensor) -> Tensor:
    """The tensor, with the sizes that only its kernel knows read from it."""
    sizes = torch.onnx.ops.symbolic("::Shape", [tensor], dtype=torch.int64, shape=[tensor.ndim])
    shape = _with_sizes(param, tensor.shape, lambda dim: _size_in(sizes[dim]))
    return torch.onnx.ops.symbolic("::Identity", [tensor], dtype=tensor.dtype, shape=shape)


def _laid_out(tensor: Tensor, strides: Any) -> Tensor:
    """With the real result's strides, on which a later `view` may rely. The transposes cancel."""
    order = torch.empty_strided(tensor.shape, strides).dim_order()
    if list(order) == sorted(order):
        return tensor
    return tensor.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])
