"""Under torch.onnx.export, turns a call into the ONNX node that docs/onnx.md describes.

The exporter has no public registry of translations. But it traces a program once more, to make it
functional, and present an op can be replaced by `torch.onnx.ops.symbolic_multi_out`, which the
exporter writes out as a node.
"""

import struct
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._adapters import dtype_name
from ..._declaration import Declaration, Param
from .._op import Op
from .._schema import Wanted, only_wanted
from .._shapes import infer

VERSION = 1  # of every library's domain

_domains: set[str] = set()  # the names of the libraries whose ops have been exported
_forbidding_libraries: list[Any] = []  # empty, or what _ForbidRunningNodes has registered


def as_node(op: Op, arguments: list[Any], wanted: Wanted) -> list[Any]:
    """Traces an ONNX node in place of a call, and returns its results."""
    _domains.add(op.library_name)
    with nullcontext() if _forbidding_libraries else _ForbidRunningNodes():
        entries = _node(op.declaration, op.library_name, arguments)
    results = [each if p.is_list else each[0] for p, each in zip(op.outputs, entries, strict=True)]
    return only_wanted(op.operator, results, wanted)


class _ForbidRunningNodes(TorchFunctionMode):
    """Makes it an error to run one of our ONNX nodes in PyTorch.

    In an ONNXProgram's `exported_program`, each node is a placeholder op that silently returns
    zeros. This mode learns which op that is by seeing it called. It then gives that op kernels that
    raise for our domains.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _forbidding_libraries and (kwargs or {}).get("domain") in _domains:
            namespace, _, name = func.name().partition("::")
            _forbidding_libraries.append(torch.library.Library(namespace, "IMPL"))  # type: ignore[no-untyped-call]
            for key in "CPU", "CUDA":
                kernel = _refusing_ours(torch.library.get_kernel(func, key))
                _forbidding_libraries[0].impl(name, kernel, key, with_keyset=True)
        return func(*args, **kwargs or {})


def _refusing_ours(stock: Any) -> Callable[..., Any]:
    def kernel(keys: Any, inputs: Any, op_type: str, *args: Any, **keywords: Any) -> Any:
        if keywords.get("domain") in _domains:
            raise RuntimeError(
                f"{op_type}: this program holds the op only as an ONNX node, which PyTorch can't "
                "run; use ONNX Runtime, or the program that torch.export.export gives"
            )
        return stock.call_boxed(keys, inputs, op_type, *args, **keywords)

    return kernel


def _node(op: Declaration, domain: str, arguments: list[Any]) -> list[Any]:
    """Traces the node, and returns a list of entries for each output."""
    layouts = infer(op, arguments)
    for param, entries in zip(op.inputs + op.outputs, layouts, strict=True):
        _check_tensors(op, param, entries)
    outputs = list(zip(op.outputs, layouts[len(op.inputs) :], strict=True))
    present = [
        (p, layout) for p, entries in outputs for layout in entries if layout and not p.saved
    ]
    tensors = torch.onnx.ops.symbolic_multi_out(
        f"{domain}::{op.name}",
        *_inputs_and_attributes(op, arguments, layouts),
        dtypes=[getattr(torch, layout[0]) for _, layout in present],
        shapes=[_with_open_sizes(param, layout[2], _unknown_size) for param, layout in present],
        version=VERSION,
    )
    results = (
        _with_actual_sizes(param, tensor)
        if param.is_open
        else _with_stride_order(tensor, layout[3])
        for (param, layout), tensor in zip(present, tensors, strict=True)
    )
    return [
        [
            layout and (_saved_stand_in(op, domain, p, layout) if p.saved else next(results))
            for layout in entries
        ]
        for p, entries in outputs
    ]


def _saved_stand_in(op: Declaration, domain: str, saved: Param, layout: Any) -> Tensor:
    """A stand-in for a `saved` output, which our nodes don't have. It is a node of its own, which
    the exporter drops if nothing uses it. If something does, ONNX Runtime refuses the model, and
    the node's name says why."""
    name = f"{domain}::{op.name}_does_not_return_{saved.name}"
    dtypes, shapes = [getattr(torch, layout[0])], [layout[2]]
    return torch.onnx.ops.symbolic_multi_out(
        name, [], dtypes=dtypes, shapes=shapes, version=VERSION
    )[0]


def _inputs_and_attributes(
    op: Declaration, arguments: list[Any], layouts: list[Any]
) -> tuple[list[Tensor], dict[str, Any]]:
    """A node's inputs and attributes. Defaults are written out too, so that the model keeps its
    meaning if they change."""
    inputs: list[Tensor] = []
    attributes: dict[str, Any] = {}
    for i, (param, value) in enumerate(zip(op.arguments, arguments, strict=True)):
        if param.kind != "input":
            values = [_constant(op, param, entry) for entry in param.entries(value)]
            attributes[param.name] = (
                _list_attribute(values) if param.is_list else _attribute(*values)
            )
        elif isinstance(value, (int, float)):
            number = value if -(2**63) <= value < 2**63 else float(value)
            attributes[param.name + "__number"] = _attribute(number)
        else:
            if isinstance(value, (torch.SymInt, torch.SymFloat)):
                value = torch.scalar_tensor(value, dtype=getattr(torch, layouts[i][0][0]))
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


def _constant(op: Declaration, param: Param, value: Any) -> int | float | str:
    """One entry of an attribute, as a Python constant."""
    if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        raise ValueError(
            f"{op.name}: {param.name} depends on a dynamic size or on data, but an attribute in "
            "ONNX is a constant"
        )
    if param.kind == "dtype":
        return dtype_name(value)
    return value if isinstance(value, (float, str)) else int(value)


def _fits_number_attribute(value: int | float | str) -> bool:
    """Whether one of ONNX's number attributes, an int64 or a float32, holds the value exactly."""
    if isinstance(value, float):
        return abs(value) < 2**127 and struct.unpack("f", struct.pack("f", value))[0] == value
    return isinstance(value, int)


def _attribute(value: int | float | str) -> int | float | str:
    return value if _fits_number_attribute(value) else str(value)


def _list_attribute(values: list[Any]) -> list[Any] | str:
    """A list of numbers if ONNX can hold them exactly; otherwise one comma-separated string."""
    if values and all(map(_fits_number_attribute, values)):
        return values
    entries = [str(value).replace("\\", "\\\\").replace(",", "\\,") for value in values]
    return ",".join(entries) + "," * (entries[-1:] == [""])


def _with_open_sizes(param: Param, shape: Any, size_at: Any) -> list[Any]:
    """The shape, with `size_at(dim)` for each dim that is declared `?`."""
    dims = param.open_dims(len(shape))
    return [size_at(dim) if dim in dims else size for dim, size in enumerate(shape)]


def _size_in(tensor: Tensor) -> Any:
    """A symbolic size, from a tensor that holds one integer."""
    size = tensor.item()
    torch._check(size >= 0)  # type: ignore[no-untyped-call]
    return size


def _unknown_size(dim: int) -> Any:
    """A new symbol that nothing will read. A node must be told its shapes, even those of a `?`."""
    return _size_in(torch.empty((), dtype=torch.int64))


def _with_actual_sizes(param: Param, tensor: Tensor) -> Tensor:
    """The tensor, with each `?` as a symbol that the model reads from the tensor's actual shape."""
    sizes = torch.onnx.ops.symbolic("::Shape", [tensor], dtype=torch.int64, shape=[tensor.ndim])
    shape = _with_open_sizes(param, tensor.shape, lambda dim: _size_in(sizes[dim]))
    return torch.onnx.ops.symbolic("::Identity", [tensor], dtype=tensor.dtype, shape=shape)


def _with_stride_order(tensor: Tensor, strides: Any) -> Tensor:
    """The tensor, with the order of strides that the real op gives, on which a later `view` may
    rely. The two transposes cancel each other in the model."""
    order = torch.empty_strided(tensor.shape, strides).dim_order()
    if list(order) == sorted(order):
        return tensor
    return tensor.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])
