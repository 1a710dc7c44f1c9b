"""The kernel that puts an op into the autograd graph.

PyTorch's own `register_autograd` would not do: it fails under torch.func, and drops tangents.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from . import _backward
from ._op import Op
from ._schema import as_list, as_returned, is_wanted, received
from ._untraced import untraced


class _Call(NamedTuple):
    op: Op
    keyset: DispatchKeySet
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    arguments: list[Any]
    tracked: _backward.Tracked
    counts: list[int]  # of each output's tensors, which the forward fills in


def kernel_for(op: Op) -> Callable[..., Any]:
    # A class for each op, so that a grad_fn has the op's name.
    methods = {"forward": staticmethod(_forward), "backward": staticmethod(_run_backward)}
    node: Any = type(op.declaration.name, (_SingleLevelFunction,), methods)

    @untraced
    def kernel(keyset: DispatchKeySet, /, *args: Any, **keywords: Any) -> Any:
        if forward_ad._current_level >= 0:
            _refuse_tangents(op, args)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            return _record(op, node, keyset, args, keywords)
        return _below_autograd(op, keyset, args, keywords)

    return kernel


def _record(
    op: Op, node: Any, keyset: DispatchKeySet, args: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    arguments, wanted = received(op.operator, args, keywords)
    tensors = {
        (i, k): entry
        for i, param in enumerate(op.inputs)
        if not param.shape_only
        for k, entry in enumerate(param.entries(arguments[i]))
        if isinstance(entry, Tensor) and entry.requires_grad
    }
    if not tensors:
        return _below_autograd(op, keyset, args, keywords)
    if op.mutates:
        i, k = next(iter(tensors))
        label = op.inputs[i].name + f"[{k}]" * (i in op.lists)
        raise RuntimeError(
            f"{op.declaration.name}: {label} requires grad, but an op that writes in place has no "
            "gradient; detach it, or call under torch.no_grad()"
        )
    if wanted and op.gradient:  # which may read any output
        keywords = {name: each for name, each in keywords.items() if not name.endswith("__wanted")}

    call = _Call(op, keyset, args, keywords, arguments, tuple(tensors), [])
    if torch._C._are_functorch_transforms_active():
        with enable_single_level_autograd_function():
            outputs = node.apply(call, *tensors.values())
    else:
        outputs = node.apply(call, *tensors.values())

    results = _by_output(op, call.counts, outputs)
    if wanted and op.gradient:
        for i, param in enumerate(op.operator.outputs):
            kept = [x for k, x in enumerate(param.entries(results[i])) if is_wanted(wanted, i, k)]
            results[i] = kept if param.is_list else kept[0] if kept else None
    return as_returned(results)


def _refuse_tangents(op: Op, args: tuple[Any, ...]) -> None:
    for param, value in zip(op.inputs, args, strict=False):
        for tensor in () if param.shape_only else param.entries(value):
            if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
                raise RuntimeError(
                    f"{op.declaration.name}: {param.name} has a tangent, but ops have no "
                    "forward-mode gradient"
                )


@cache
def _next_keys(raw_keyset: int) -> DispatchKeySet | None:
    """What follows autograd, or None if that is only our own kernel."""
    below: DispatchKeySet = (
        DispatchKeySet.from_raw_repr(raw_keyset) & torch._C._after_autograd_keyset
    )
    return None if below.highestPriorityTypeId() in (DispatchKey.CPU, DispatchKey.CUDA) else below


def _below_autograd(
    op: Op, keyset: DispatchKeySet, args: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    below = _next_keys(keyset.raw_repr())
    if below is None:  # saves a second trip through the dispatcher
        return op.run(*args, **keywords)
    with torch._C._AutoDispatchBelowAutograd():
        return op.operator.overload.redispatch(below, *args, **keywords)


def _by_output(op: Op, counts: list[int], tensors: Sequence[Any]) -> list[Any]:
    results: list[Any] = []
    end = 0
    for param, count in zip(op.operator.outputs, counts, strict=True):
        start, end = end, end + count
        results.append(
            list(tensors[start:end]) if param.is_list else tensors[start] if count else None
        )
    return results


def _forward(ctx: Any, call: _Call, *_: Tensor) -> tuple[Tensor, ...]:
    op = call.op
    if torch._C._are_functorch_transforms_active():
        # An outer transform needs these on, or it would take the results for constants.
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            result = _below_autograd(op, call.keyset, call.args, call.keywords)
    else:
        result = _below_autograd(op, call.keyset, call.args, call.keywords)
    results = as_list(op.operator, result)
    _backward.keep(ctx, op, call.tracked, call.arguments, results)

    tensors: list[Tensor] = []
    for param, each in zip(op.operator.outputs, results, strict=True):
        entries = param.entries(each)
        call.counts.append(len(entries))
        tensors += entries
    ctx.counts = call.counts
    return tuple(tensors)


@untraced
def _run_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    return None, *_backward.gradients(ctx, _by_output(ctx.op, ctx.counts, grads))
