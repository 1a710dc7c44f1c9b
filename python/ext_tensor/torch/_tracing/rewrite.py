"""Rewrites a call while it is traced, where PyTorch would compile it wrongly, or again and again.

`rewritten` decides. A call that is being exported is left to onnx.py, aoti.py or write_copies.py.
Under torch.compile, a call may go to a *variant* of the op, which takes three more arguments first:

    views      For a `mut` input that is a view, the graph passes its base tensor, and this list
               says which part of that is meant. PyTorch itself would rebuild the view from its
               offset in the storage. That is wrong if the graph's input is a view too, and
               Inductor takes the offset for 0.
    numbers    The floats that change from call to call, as tensors on the CPU. If they were passed
               as floats, PyTorch would compile anew for each value.
    positions  The position of each of those numbers among the call's entries.

For each written tensor, `views` holds either _WHOLE, or the view's rank, offset, shape and strides
followed by its base's strides.

There are two variants. `<op>__varying` is for a call that reads a number from the CPU when it runs.
It is tagged so that no CUDA graph captures it, as a replay would use the old number.
`<op>__viewing` is for the other calls. They are ops of their own and not overloads, as PyTorch's
opcheck refuses an op that has overloads.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import free_symbols

from ..._backward import gathered, locations_of, spread
from ..._declaration import Declaration
from ..._torch_private import functionalization, is_compiling_ahead, untraced
from .._op import Op
from .._schema import Wanted, invoke, received, returned, schema_of
from .._shapes import infer
from . import aoti, onnx, write_copies

# These stand in `views` in place of a rank.
_WHOLE = -1  # the tensor is not a view
_ABSENT = -2  # every `mut` input is absent, and the tensor is a dummy


def variants_of(op: Declaration) -> dict[str, tuple[str, list[Any]]]:
    """The schema and the tags of each variant that an op may need, by its suffix."""
    tags = {}
    if any(param.mutated for param in op.inputs):
        tags["__viewing"] = list[Any]()
    if op.pointwise or any(param.kind == "float" for param in op.params):
        tags["__varying"] = [torch.Tag.cudagraph_unsafe]
    first = "SymInt[] views__", "Tensor[] numbers__", "int[] positions__"
    return {name: (schema_of(op, name, first), each) for name, each in tags.items()}


def rule_for(op: Op) -> Callable[..., Any]:
    """The op's rule for FunctionalTensorMode, the step of a trace where calls are rewritten."""

    def rule(mode: Any, overload: Any, types: Any, args: Any, keywords: Any) -> Any:
        with mode:
            results = rewritten(op, *received(op.operator, args, keywords))
        if results is None:
            return mode.__torch_dispatch__(overload, types, args, keywords)
        return returned(op.operator, results)

    return rule


def rewritten(op: Op, arguments: list[Any], wanted: Wanted) -> list[Any] | None:
    """Traces other calls in place of this one, and returns their results. Returns None if this call
    is to be traced as it is."""
    entries, lengths = spread(arguments, op.lists)
    if any(hasattr(each, "device_mesh") for each in entries):
        return None  # it has a DTensor, and will be back here with the local tensors
    if torch.onnx.is_in_onnx_export():
        # Without `functionalization`, the autograd kernel calls this. PyTorch also runs that kernel
        # just to learn shapes, and then no tracer is recording.
        is_recorded = functionalization or get_proxy_mode()
        return onnx.as_node(op, arguments, wanted) if is_recorded else None
    is_aoti = is_compiling_ahead() if is_compiling_ahead else None  # None: unknown
    if is_aoti:
        aoti.check_compilable(op, arguments)
    is_exported = is_aoti or torch.compiler.is_exporting()  # then it must hold no variant
    may_be_aoti = is_exported if is_aoti is None else is_aoti
    if may_be_aoti and (results := aoti.adapted(op, arguments, wanted)) is not None:
        return results
    if op.mutates and write_copies.are_needed(op.operator, arguments, for_views=is_exported):
        return write_copies.invoke_on_copies(op.operator, arguments, wanted)
    if is_exported:
        return None
    if any(isinstance(each, torch.SymFloat) for each in entries):
        infer(op.declaration, arguments)  # this makes constants of floats that shapes depend on
    positions = [at for at, each in enumerate(entries) if _is_changing(each)]
    numbers = [torch.ones((), dtype=torch.float64, device="cpu") * entries[at] for at in positions]
    for at in positions:
        entries[at] = 1.0
    arguments = gathered(entries, locations_of(op.operator.params, lengths))

    views = _replace_views_by_bases(op, arguments) if op.mutates and functionalization else []
    varies = bool(numbers) or _reads_cpu_scalar(op, entries)
    if not varies and all(each == _WHOLE for each in views if isinstance(each, int)):
        return None
    overload = op.variants["__varying" if varies else "__viewing"]

    def call(*args: Any, **keywords: Any) -> Any:
        return overload(views, numbers, positions, *args, **keywords)

    return invoke(op.operator._replace(overload=call), arguments, wanted)


def _is_changing(entry: object) -> bool:
    """Whether an entry is a symbolic float that may change while the sizes stay the same."""
    return isinstance(entry, torch.SymFloat) and not all(s.is_integer for s in free_symbols(entry))


def _reads_cpu_scalar(op: Op, entries: list[Any]) -> bool:
    """Whether a pointwise op on a GPU has an operand on the CPU, which it reads at each launch."""
    devices = {each.device.type for each in entries if isinstance(each, Tensor)}
    return op.declaration.pointwise and devices >= {"cpu", "cuda"}


def _interpretation_of(tensor: Tensor) -> tuple[torch.dtype, bool, bool]:
    """What decides how a tensor's bytes are read as values."""
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _replace_views_by_bases(op: Op, arguments: list[Any]) -> list[Any]:
    """Replaces each written view in `arguments` by its base, and returns `views`."""
    assert functionalization
    base_of, views = functionalization.base_of, list[Any]()

    def whole(view: Tensor) -> Tensor:
        base = base_of(view)
        if base is None:
            views.append(_WHOLE)
            return view
        if _interpretation_of(base) != _interpretation_of(view):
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
    if not views:  # Inductor fails on a call that writes nothing, so it is given a dummy
        i, param = written[0]
        arguments[i] = [torch.empty(0)] if param.is_list else torch.empty(0)
        views.append(_ABSENT)
    return views


def _view_of(op: Op, views: Iterator[Any], base: Tensor) -> Tensor:
    """Rebuilds the next view that `views` describes, from its base."""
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


def variant_kernel_of(
    op: Op, function: Callable[[list[Any], Wanted], list[Any]], read: Callable[[Tensor], Any]
) -> Callable[..., Any]:
    """Makes a kernel for both variants, from a function of `arguments` and `wanted`. `read` turns
    each of `numbers` into the value to pass."""

    @untraced
    def kernel(views: Any, numbers: Any, positions: Any, /, *args: Any, **keywords: Any) -> Any:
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
        if positions:
            entries, lengths = spread(arguments, op.lists)
            for at, number in zip(positions, numbers, strict=True):
                entries[at] = read(number)
            arguments = gathered(entries, locations_of(op.operator.params, lengths))
        return returned(op.operator, function(arguments, wanted))

    return kernel
