"""Rewrites a call while it is traced, where PyTorch would compile it wrongly, or again and again.

The call then goes to one of two variants of the op, which take three more arguments first:

    views     For each `mut` input, the graph passes the whole tensor, and here says which part of
              it is meant. PyTorch would rebuild a view from its offset in the storage, which is
              wrong once the graph's input is itself a view, and which Inductor takes for 0.
    numbers   Floats that change from call to call, as tensors on the CPU. PyTorch would compile
    places    anew for each value. `places` has the position of each among the entries.

`<op>__varying` is for a call that reads a number from the CPU when it runs. It is marked so that no
CUDA graph captures it, along with the value that the number had. `<op>__viewing` is for the rest.
They are ops of their own, as PyTorch's opcheck refuses an op that has overloads.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import free_symbols

from ..._backward import gathered, places_of, spread
from ..._declaration import Declaration
from ..._torch_private import functionalization, is_compiling_ahead, untraced
from .._op import Op
from .._schema import Wanted, invoke, received, returned, schema_of
from .._shapes import infer
from . import aoti, onnx, write_copies

_WHOLE, _ABSENT = -1, -2  # in `views`, in place of a rank


def variants_of(op: Declaration) -> dict[str, tuple[str, list[Any]]]:
    """By suffix: the schema and the tags of each that the op needs."""
    tags = {}
    if any(param.mutated for param in op.inputs):
        tags["__viewing"] = list[Any]()
    if op.pointwise or any(param.kind == "float" for param in op.params):
        tags["__varying"] = [torch.Tag.cudagraph_unsafe]
    first = "SymInt[] views__", "Tensor[] numbers__", "int[] places__"
    return {name: (schema_of(op, name, first), each) for name, each in tags.items()}


def rule_for(op: Op) -> Callable[..., Any]:
    """What the op does under PyTorch's mode for making a trace functional."""

    def rule(mode: Any, overload: Any, types: Any, args: Any, keywords: Any) -> Any:
        with mode:
            results = rewritten(op, *received(op.operator, args, keywords))
        if results is None:
            return mode.__torch_dispatch__(overload, types, args, keywords)
        return returned(op.operator, results)

    return rule


def rewritten(op: Op, arguments: list[Any], wanted: Wanted) -> list[Any] | None:
    """The results, or None if the call is to be traced as it is."""
    entries, lengths = spread(arguments, op.lists)
    if any(hasattr(each, "device_mesh") for each in entries):
        return None  # a DTensor's call comes by here again, on its local tensors
    if torch.onnx.is_in_onnx_export():
        # An autograd kernel is also run only to learn shapes, when nothing records what it calls.
        is_recorded = functionalization or get_proxy_mode()
        return onnx.as_node(op, arguments, wanted) if is_recorded else None
    is_ahead = is_compiling_ahead() if is_compiling_ahead else None  # None: unknown
    if is_ahead:
        aoti.refuse_what_it_would_miscompile(op, arguments)
    is_saved = is_ahead or torch.compiler.is_exporting()  # so it must hold no variant
    may_be_ahead = is_saved if is_ahead is None else is_ahead
    if may_be_ahead and (results := aoti.fitted(op, arguments, wanted)) is not None:
        return results
    if op.mutates and write_copies.are_needed(op.operator, arguments, for_views=is_saved):
        return write_copies.invoke_on_copies(op.operator, arguments, wanted)
    if is_saved:
        return None
    if any(isinstance(each, torch.SymFloat) for each in entries):
        infer(op.declaration, arguments)  # after which those that shapes depend on are constants
    places = [at for at, each in enumerate(entries) if _is_changing(each)]
    numbers = [torch.ones((), dtype=torch.float64, device="cpu") * entries[at] for at in places]
    for at in places:
        entries[at] = 1.0
    arguments = gathered(entries, places_of(op.operator.params, lengths))

    views = _put_in_bases(op, arguments) if op.mutates and functionalization else []
    varies = bool(numbers) or _reads_cpu_scalar(op, entries)
    if not varies and all(each == _WHOLE for each in views if isinstance(each, int)):
        return None
    overload = op.variants["__varying" if varies else "__viewing"]

    def call(*args: Any, **keywords: Any) -> Any:
        return overload(views, numbers, places, *args, **keywords)

    return invoke(op.operator._replace(overload=call), arguments, wanted)


def _is_changing(entry: object) -> bool:
    """A float that comes from sizes alone changes only when they do."""
    return isinstance(entry, torch.SymFloat) and not all(s.is_integer for s in free_symbols(entry))


def _reads_cpu_scalar(op: Op, entries: list[Any]) -> bool:
    devices = {each.device.type for each in entries if isinstance(each, Tensor)}
    return op.declaration.pointwise and devices >= {"cpu", "cuda"}


def _reading_of(tensor: Tensor) -> tuple[torch.dtype, bool, bool]:
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _put_in_bases(op: Op, arguments: list[Any]) -> list[Any]:
    """Puts the whole tensor in place of each written view, and gives `views`."""
    assert functionalization
    base_of, views = functionalization.base_of, list[Any]()

    def whole(view: Tensor) -> Tensor:
        base = base_of(view)
        if base is None:
            views.append(_WHOLE)
            return view
        if _reading_of(base) != _reading_of(view):
            raise RuntimeError(
                f"{op.declaration.name}: a compiled function can't write a view whose dtype or "
                "sign is not that of its base; take the view outside the function"
            )
        offset = view.storage_offset() - base.storage_offset()
        views.extend([view.ndim, offset, *view.shape, *view.stride(), *base.stride()])
        return base

    written = [(i, param) for i, param in enumerate(op.inputs) if param.mutated]
    for i, param in written:
        arguments[i] = param.map(whole, arguments[i])
    if not views:  # Inductor fails on a call that writes nothing, so it is given something
        i, param = written[0]
        arguments[i] = [torch.empty(0)] if param.is_list else torch.empty(0)
        views.append(_ABSENT)
    return views


def _view_of(op: Op, views: Iterator[Any], base: Tensor) -> Tensor:
    rank = next(views)
    if rank == _WHOLE:
        return base
    offset, shape, strides = next(views), list(islice(views, rank)), list(islice(views, rank))
    traced = islice(views, base.ndim)
    # A list, as any() would stop early and leave some strides in `views`.
    moved = [n > 1 and a != b for n, a, b in zip(base.shape, base.stride(), traced, strict=True)]
    if any(moved):
        raise RuntimeError(
            f"{op.declaration.name}: the compiler changed a written tensor's strides"
        )
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def kernel_of(
    op: Op, function: Callable[[list[Any], Wanted], list[Any]], read: Callable[[Tensor], Any]
) -> Callable[..., Any]:
    """A kernel for both variants, from a function that is like `invoke`."""

    @untraced
    def kernel(views: Any, numbers: Any, places: Any, /, *args: Any, **keywords: Any) -> Any:
        arguments, wanted = received(op.operator, args, keywords)
        rest = iter(views)
        for i, param in enumerate(op.inputs):
            if param.mutated and views:
                is_absent = views[0] == _ABSENT
                arguments[i] = (
                    None
                    if is_absent
                    else param.map(lambda base: _view_of(op, rest, base), arguments[i])
                )
        if places:
            entries, lengths = spread(arguments, op.lists)
            for at, number in zip(places, numbers, strict=True):
                entries[at] = read(number)
            arguments = gathered(entries, places_of(op.operator.params, lengths))
        return returned(op.operator, function(arguments, wanted))

    return kernel
