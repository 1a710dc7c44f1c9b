"""Puts an op into the autograd graph: from the dispatcher, or straight from an eager call.

PyTorch's own `register_autograd` would not do: it fails under torch.func, and drops tangents.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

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

_AUTOGRAD = DispatchKey.AutogradFunctionality


def _node_for(op: Op) -> Any:
    """A class for each op, so that a grad_fn has the op's name."""
    methods = {"forward": staticmethod(_forward), "backward": staticmethod(_run_backward)}
    return type(op.declaration.name, (_SingleLevelFunction,), methods)


def recorder_for(op: Op) -> Callable[[list[Any]], Any]:
    """Takes a call that needs a gradient and nothing else of the dispatcher, which is slow."""
    node = _node_for(op)
    optionals = [(i, p.default) for i, p in enumerate(op.operator.params) if not p.is_required]

    @untraced
    def record(arguments: list[Any]) -> Any:
        if torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD):  # as in a kernel
            return op.direct(*arguments)
        for i, default in optionals:
            if arguments[i] is None:
                arguments[i] = default
        return _apply(node, partial(op.direct, *arguments), *_backward.plan_for(op, arguments))

    return record


def kernel_for(op: Op) -> Callable[..., Any]:
    node = _node_for(op)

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
    plan, entries = _backward.plan_for(op, arguments)
    if not plan.tracked:
        return _below_autograd(op, keyset, args, keywords)
    if op.mutates:
        i, k = plan.labels[0]
        label = op.inputs[i].name + f"[{k}]" * (i in op.lists)
        raise RuntimeError(
            f"{op.declaration.name}: {label} requires grad, but an op that writes in place has no "
            "gradient; detach it, or call under torch.no_grad()"
        )
    if wanted and op.gradient:  # which may read any output
        keywords = {name: each for name, each in keywords.items() if not name.endswith("__wanted")}

    compute = partial(_below_autograd, op, keyset, args, keywords)
    if torch._C._are_functorch_transforms_active():
        with enable_single_level_autograd_function():
            result = _apply(node, partial(_within_transform, compute), plan, entries)
    else:
        result = _apply(node, compute, plan, entries)
    if not (wanted and op.gradient):
        return result

    results = as_list(op.operator, result)
    for i, param in enumerate(op.operator.outputs):
        kept = [x for k, x in enumerate(param.entries(results[i])) if is_wanted(wanted, i, k)]
        results[i] = kept if param.is_list else kept[0] if kept else None
    return as_returned(results)


def _within_transform(compute: Callable[[], Any]) -> Any:
    # An outer transform needs these on, or it would take the results for constants.
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        return compute()


def _apply(node: Any, compute: Callable[[], Any], plan: _backward.Plan, entries: list[Any]) -> Any:
    call: list[Any] = [plan, compute, entries]  # the forward may put a fuller plan in
    outputs = node.apply(call, *[entries[i] for i in plan.tracked])
    if not plan.kind.op.output_lists:
        return outputs
    return as_returned(_backward.gathered(outputs, call[0].outputs))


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


def _forward(ctx: Any, call: list[Any], *_: Tensor) -> Any:
    plan, compute, entries = call
    op, outputs = plan.kind.op, compute()
    results = as_list(op.operator, outputs)
    if op.output_lists:
        results, lengths = _backward.spread(results, op.output_lists)
        call[0] = plan = _backward.with_output_lengths(plan, lengths)
        outputs = tuple(results)
    _backward.keep(ctx, plan, entries + results)
    return outputs


@untraced
def _run_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    return None, *_backward.gradients(ctx, grads)
