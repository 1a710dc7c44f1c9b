"""The op `f_grad` as the backward of `f`. Its declaration says what the forward must keep."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._declaration import Param
from ._op import Op, as_out

# The input and the entry of each tensor that requires grad.
Tracked = tuple[tuple[int, int], ...]

_SAVED = object()  # marks the place of the next saved tensor


class _Unread(NamedTuple):
    """All that is kept of a tensor whose values the gradient does not read."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class _Plan(NamedTuple):
    out: Any  # for the gradient, to skip what is not wanted
    # By the gradient's param: where it is in the forward's arguments, then its results, and then
    # their gradients; and whether its values are read, entry by entry if that may differ.
    sources: list[tuple[int, bool | list[bool]]]
    picks: list[tuple[int, int | None]]  # by tracked tensor: the gradient's output, and its entry
    refusal: str | None


def keep(ctx: Any, op: Op, tracked: Tracked, arguments: list[Any], results: list[Any]) -> None:
    # Little else about a call matters, and a plan takes longer to make than a small op to run.
    lengths = tuple(len(arguments[i]) for i in op.lists)
    choices = tuple(tuple(op.params[i].entries(arguments[i])) for i in op.choices)
    plan = ctx.plan = _plan(op, tracked, lengths, choices)
    known, saved = arguments + results, []

    def kept(value: Any, is_read: bool) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not is_read:
            return _Unread(value.shape, value.dtype, value.device)
        saved.append(value)
        return _SAVED

    ctx.op, ctx.kept = op, []
    for source, reads in plan.sources:
        value: Any = known[source] if source < len(known) else None
        if isinstance(reads, list):
            ctx.kept.append(list(map(kept, value, reads)))
        elif isinstance(value, list):
            ctx.kept.append([kept(each, reads) for each in value])
        else:
            ctx.kept.append(kept(value, reads))
    ctx.save_for_backward(*saved)


def gradients(ctx: Any, result_grads: list[Any]) -> list[Tensor]:
    """One for each tracked tensor."""
    plan, op = ctx.plan, ctx.op
    if plan.refusal:
        raise RuntimeError(plan.refusal)
    saved, first_grad = iter(ctx.saved_tensors), len(op.params)
    arguments = [
        _restored(kept, saved) if source < first_grad else result_grads[source - first_grad]
        for (source, _), kept in zip(plan.sources, ctx.kept, strict=True)
    ]
    results = op.gradient.function(*arguments, out=plan.out)  # a plain call, where it can be
    results = results if isinstance(results, tuple) else (results,)
    return [results[i] if entry is None else results[i][entry] for i, entry in plan.picks]


def _restored(kept: Any, saved: Iterator[Tensor]) -> Any:
    if isinstance(kept, list):
        return [_restored(each, saved) for each in kept]
    if isinstance(kept, _Unread):  # one element stands in
        strides = (0,) * len(kept.shape)
        return torch.empty_strided(kept.shape, strides, dtype=kept.dtype, device=kept.device)
    return next(saved) if kept is _SAVED else kept


@lru_cache(maxsize=1024)
def _plan(
    op: Op, tracked: Tracked, lengths: tuple[int, ...], choices: tuple[tuple[str, ...], ...]
) -> _Plan:
    if refusal := _refusal(op, tracked):
        return _Plan(None, [], [], refusal)
    assert op.gradient
    names = [param.name for param in op.params]
    names += [param.name + "_grad" for param in op.declaration.outputs]
    length_of = dict(zip(op.lists, lengths, strict=True))
    chosen = {names[i]: each for i, each in zip(op.choices, choices, strict=True)}

    wanted: dict[str, bool | list[bool]] = {}
    all_tracked = set(tracked)
    for param in op.gradient.operator.outputs:
        i = names.index(param.name.removesuffix("_grad"))
        entries = [(i, k) in all_tracked for k in range(length_of.get(i, 1))]
        wanted[param.name] = not param.optional or (any(entries) and (all(entries) or entries))

    def reads(param: Param) -> bool | list[bool]:
        if param.read_if:
            readers = [name.lower() for name in param.readers]
            by_entry = [choice.lower() in readers for choice in chosen[param.read_if]]
            return by_entry if len(by_entry) > 1 else any(by_entry)
        return any(map(wanted.get, param.readers)) if param.readers else not param.shape_only

    sources = [(names.index(param.name), reads(param)) for param in op.gradient.operator.params]
    picks = [
        (list(wanted).index(names[i] + "_grad"), k if i in length_of else None) for i, k in tracked
    ]
    return _Plan(as_out(list(wanted.values())), sources, picks, None)


def _refusal(op: Op, tracked: Tracked) -> str | None:
    name = op.declaration.name
    if op.is_gradient:
        return f"{name} is a gradient, and ops have no second derivative"
    if op.gradient is None:
        return f"{name} has no gradient, as its library has no op {name}_grad"
    given = [param.name for param in op.gradient.operator.outputs]
    for missing in (op.params[i].name for i, _ in tracked):
        if missing + "_grad" not in given:
            return (
                f"{name} has no gradient for {missing}, which requires one; detach it, or give "
                f"{name}_grad the output {missing}_grad"
            )
    return None
