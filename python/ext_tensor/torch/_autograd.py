"""Autograd: the op `f_grad` is the backward of `f`, and its declaration says what to keep."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from .._declaration import Param
from ._schema import Wanted, as_list, invoke, is_wanted, received, returned

if TYPE_CHECKING:
    from ._registry import Op


class _Saved(NamedTuple):
    index: int


class _Unread(NamedTuple):
    """All that is kept of a tensor whose values the gradient does not read."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class _Call(NamedTuple):
    op: "Op"
    keyset: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    arguments: list[Any]
    tracked: list[tuple[int, int]]  # the input and the entry of each tensor that requires grad
    results: list[Any]  # filled by the forward


def kernel(op: "Op", keyset: Any, /, *args: Any, **keywords: Any) -> Any:
    if forward_ad._current_level >= 0:
        _refuse_tangents(op, args)
    if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
        return _below_autograd(op, keyset, args, keywords)

    arguments, wanted = received(op.operator, args, keywords)
    tracked, tensors = [], []
    for i, param in enumerate(op.inputs):
        for k, entry in enumerate(param.entries(arguments[i])):
            if isinstance(entry, Tensor) and entry.requires_grad and not param.shape_only:
                tracked.append((i, k))
                tensors.append(entry)
    if not tracked:
        return _below_autograd(op, keyset, args, keywords)
    if op.mutates:
        param, entry = op.inputs[tracked[0][0]], tracked[0][1]
        raise RuntimeError(
            f"{op.declaration.name}: {param.name}{f'[{entry}]' * param.is_list} requires grad, but "
            "an op that writes in place has no gradient; detach it, or call under torch.no_grad()"
        )
    if wanted and op.gradient:  # which may read any output
        keywords = {name: each for name, each in keywords.items() if not name.endswith("__wanted")}

    call = _Call(op, keyset, args, keywords, arguments, tracked, [])
    transformed = torch._C._are_functorch_transforms_active()
    with enable_single_level_autograd_function() if transformed else nullcontext():
        outputs = op.node.apply(call, *tensors)
    results = _arranged(op.operator.outputs, call.results, iter(outputs))
    return returned(op.operator, _only(wanted if op.gradient else None, op, results))


def _below_autograd(op: "Op", keyset: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        below = keyset & torch._C._after_autograd_keyset
        return op.operator.overload.redispatch(below, *args, **keywords)


def _refuse_tangents(op: "Op", args: tuple[Any, ...]) -> None:
    for param, value in zip(op.inputs, args, strict=False):
        for tensor in param.entries(value):
            if not param.shape_only and forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
                raise RuntimeError(
                    f"{op.declaration.name}: {param.name} has a tangent, but ops have no "
                    "forward-mode gradient"
                )


def _arranged(outputs: Sequence[Param], like: list[Any], flat: Iterator[Any]) -> list[Any]:
    return [
        param.map(lambda _: next(flat), each) for param, each in zip(outputs, like, strict=True)
    ]


def _only(wanted: Wanted, op: "Op", results: list[Any]) -> list[Any]:
    if wanted is None:
        return results
    return [
        [each if is_wanted(wanted, i, k) else None for k, each in enumerate(results[i])]
        if param.is_list
        else (results[i] if wanted[i] else None)
        for i, param in enumerate(op.operator.outputs)
    ]


def _wanted_gradients(call: _Call, gradient: "Op") -> dict[str, bool | list[bool]]:
    names = {(call.op.inputs[i].name + "_grad", k) for i, k in call.tracked}
    counts = {
        param.name + "_grad": len(param.entries(each))
        for param, each in zip(call.op.inputs, call.arguments, strict=False)
    }
    wanted: dict[str, bool | list[bool]] = {}
    for param in gradient.operator.outputs:
        entries = [(param.name, k) in names for k in range(counts[param.name])]
        wanted[param.name] = (
            True if all(entries) or not param.optional else any(entries) and entries
        )
    return wanted


def _is_read(param: Param, entry: int, known: dict[str, Any], wanted: dict[str, Any]) -> bool:
    if param.read_if:
        choice = known[param.read_if]
        choice = choice if isinstance(choice, str) else choice[entry]
        return choice.lower() in map(str.lower, param.readers)
    return any(wanted[name] for name in param.readers) if param.readers else not param.shape_only


def _keep(ctx: Any, call: _Call, gradient: "Op") -> None:
    """Leaves in `ctx.known` each argument of the gradient that the forward has."""
    params = call.op.declaration.params
    known = {
        param.name: each for param, each in zip(params, call.arguments + call.results, strict=True)
    }
    ctx.wanted = _wanted_gradients(call, gradient)
    saved: list[Tensor] = []

    def keep(param: Param, entry: int, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not _is_read(param, entry, known, ctx.wanted):
            return _Unread(value.shape, value.dtype, value.device)
        saved.append(value)
        return _Saved(len(saved) - 1)

    ctx.known = {}
    for param in gradient.operator.params:
        if param.name not in known:
            continue
        value = known[param.name]
        if param.kind == "input" and param.is_list:
            ctx.known[param.name] = [keep(param, k, each) for k, each in enumerate(value or ())]
        else:
            ctx.known[param.name] = keep(param, 0, value)
    ctx.save_for_backward(*saved)


def _forward(ctx: Any, call: _Call, *_: Tensor) -> tuple[Tensor, ...]:
    op = call.op
    # An outer level of torch.func needs these on, or it would take the results for constants.
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        call.results.extend(
            as_list(op.operator, _below_autograd(op, call.keyset, call.args, call.keywords))
        )
    ctx.op, ctx.tracked = op, call.tracked
    ctx.outputs = _arranged(op.operator.outputs, call.results, iter(lambda: True, None))
    if op.gradient:
        _keep(ctx, call, op.gradient)
    entries = (
        param.entries(each) for param, each in zip(op.operator.outputs, call.results, strict=True)
    )
    return tuple(tensor for each in entries for tensor in each)


def _backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
    op: Op = ctx.op
    name = op.declaration.name
    if op.gradient is None:
        raise RuntimeError(
            f"{name} is a gradient, and ops have no second derivative"
            if op.is_gradient
            else f"{name} has no gradient, as its library has no op {name}_grad"
        )
    for i, _ in ctx.tracked:
        if op.inputs[i].name + "_grad" not in ctx.wanted:
            raise RuntimeError(
                f"{name} has no gradient for {op.inputs[i].name}, which requires one; detach it, "
                f"or give {name}_grad the output {op.inputs[i].name}_grad"
            )

    saved = ctx.saved_tensors

    def restore(kept: Any) -> Any:
        if isinstance(kept, _Unread):  # one element stands in
            strides = [0] * len(kept.shape)
            return torch.empty_strided(kept.shape, strides, dtype=kept.dtype, device=kept.device)
        return saved[kept.index] if isinstance(kept, _Saved) else kept

    outputs = op.operator.outputs
    grads = _arranged(outputs, ctx.outputs, iter(output_grads))
    given = {param.name + "_grad": each for param, each in zip(outputs, grads, strict=True)}
    gradient = op.gradient.operator
    arguments = [
        param.map(restore, ctx.known[param.name]) if param.name in ctx.known else given[param.name]
        for param in gradient.params
    ]
    results = dict(
        zip(ctx.wanted, invoke(gradient, arguments, [*ctx.wanted.values()]), strict=True)
    )
    by_input = [(op.inputs[i], results[op.inputs[i].name + "_grad"], k) for i, k in ctx.tracked]
    return None, *(result[k] if param.is_list else result for param, result, k in by_input)


def node_for(name: str) -> Any:
    """A class for each op, so that its grad_fn has the op's name.

    PyTorch's own `register_autograd` would not do: it fails under torch.func, and drops tangents.
    """
    backward = torch.compiler.disable(_backward)
    methods = {"forward": staticmethod(_forward), "backward": staticmethod(backward)}
    return type(name, (_SingleLevelFunction,), methods)
