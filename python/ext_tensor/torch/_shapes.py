"""An op on fake and meta tensors, which have shapes but no values.

The runtime runs the op's real checks and shape rule, on sizes that may be PyTorch's symbols.
Tensors pass to and from it as *layouts*: tuples (dtype, GPU's index or -1, shape, strides).
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import (
    guard_or_false,
    guard_or_true,
    statically_known_true,
)

from .. import _core
from .._declaration import Declaration, Param
from .._torch_private import hint_of
from ._schema import Wanted, is_wanted


class _SymIntAlgebra:
    """The `algebra` that _core.infer takes, for SymInts. A size that depends on data has no value
    while tracing, so `same` then assumes that it differs, and `match` that it is equal."""

    add, sub, mul, floordiv = operator.add, operator.sub, operator.mul, operator.floordiv
    pin, pin_float = int, float

    @staticmethod
    def larger(a: Any, b: Any) -> Any:
        return a if statically_known_true(a >= b) else torch.sym_max(a, b)  # type: ignore[no-untyped-call]

    @staticmethod
    def same(a: Any, b: Any) -> bool:
        return guard_or_false(a == b)

    @staticmethod
    def match(a: Any, b: Any) -> bool:
        possible = guard_or_true(a == b)
        if possible:
            torch._check(a == b)  # type: ignore[no-untyped-call]
        return possible

    @staticmethod
    def name(symbol: Any) -> str:
        return str(hint_of(symbol))


class AnyFloat:
    """Stands for a float whose value comes at run time, and that the shape rule does not read."""


def layout_of(value: Any) -> Any:
    """A tensor's layout. For a number it gives a number."""
    if isinstance(value, Tensor):
        gpu = -1 if value.device.type in ("cpu", "meta") else value.device.index or 0
        return value.dtype, gpu, tuple(value.shape), value.stride()
    # A symbolic operand's value matters only to the kernel, so any number of its type will do.
    if isinstance(value, torch.SymInt):
        return 1
    return 1.0 if isinstance(value, (torch.SymFloat, AnyFloat)) else value


def infer(op: Declaration, arguments: list[Any]) -> list[list[Any]]:
    """A list of layouts for each input, as the shape rule left it, and then for each output.

    If the rule reads a symbol's value, PyTorch specialises the graph for that value.
    """
    layouts = [
        param.map(layout_of, value) if param.kind == "input" else value
        for param, value in zip(op.arguments, arguments, strict=True)
    ]
    return _core.infer(op.handle, tuple(layouts), _SymIntAlgebra)


def _device(op: Declaration, arguments: list[Any]) -> torch.device:
    """The device of a call's results. The runtime has checked that its tensors are on one place,
    but it takes a meta tensor for one on the CPU, so those are checked here."""
    inputs = [
        (param, tensor)
        for param, value in zip(op.inputs, arguments, strict=False)
        for tensor in param.entries(value)
        if isinstance(tensor, Tensor) and not (op.pointwise and tensor.is_cpu and tensor.ndim == 0)
    ]
    read = [tensor.device for param, tensor in inputs if not param.shape_only]
    device: torch.device = [*read, *(tensor.device for _, tensor in inputs), torch.device("cpu")][0]
    for param, tensor in inputs:
        if tensor.is_meta != (device.type == "meta") and (tensor.is_meta or not param.shape_only):
            raise ValueError(
                f"{op.name}: {param.name} is on {tensor.device}, but the call is on {device}"
            )
    return device


def _empty(op: Declaration, param: Param, layout: Any, device: torch.device) -> Tensor:
    dtype, _, shape, strides = layout
    if not param.is_open:
        return torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=device)
    if device.type == "meta":
        raise RuntimeError(
            f"{op.name}: the size of {param.name} depends on the data, which a meta tensor lacks"
        )
    shape = list(shape)
    for i in param.open_dims(len(shape)):
        shape[i] = torch.library.get_ctx().new_dynamic_size()
    return torch.empty(shape, dtype=getattr(torch, dtype), device=device)


def empty_results(op: Declaration, arguments: list[Any], wanted: Wanted) -> list[Any]:
    """The results of a call, with the right layouts but no values."""
    layouts = infer(op, arguments)[len(op.inputs) :]
    device = _device(op, arguments)
    results: list[Any] = []
    for i, param in enumerate(op.outputs):
        entries = [
            _empty(op, param, layout, device) if layout and is_wanted(wanted, i, k) else None
            for k, layout in enumerate(layouts[i])
        ]
        results.append(entries if param.is_list else entries[0])
    return results
