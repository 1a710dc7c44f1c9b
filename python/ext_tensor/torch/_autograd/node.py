"""What an autograd node keeps of its call, and how it computes gradients from that.

The forward calls `keep`, and the backward `tracked_gradients`. Both follow a Plan of _backward.py.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ..._backward import Plan
from ..._declaration import by_output
from ..._torch import Unread
from ..._torch_private import node_kind
from .._op import Op

_metadata_of = attrgetter("shape", "dtype", "device")


def node_class(op: Op, **methods: Callable[..., Any]) -> Any:
    """An autograd Function with these methods. Each op has its own class, so that a tensor's
    grad_fn shows the op's name."""
    members: dict[str, Any] = {name: staticmethod(each) for name, each in methods.items()}
    return type(op.declaration.name, (node_kind.base,), members | {"generate_vmap_rule": True})


def keep(ctx: Any, op: Op, plan: Plan, entries: list[Any]) -> None:
    """Stores in `ctx` what the backward will need. It changes the list `entries`, and keeps it."""
    ctx.set_materialize_grads(False)
    result_metadata: Sequence[Any] = ()
    if plan.constant or len(entries) > plan.first_result + 1:
        results = entries[plan.first_result :]
        ctx.mark_non_differentiable(*[results[i] for i in plan.constant if results[i] is not None])
        # With several results, one may get no gradient, and zeros must be made in its place.
        result_metadata = [y is not None and _metadata_of(y) for y in results]
    ctx.save_for_backward(*plan.read_among(entries))
    for at in plan.unread:
        entries[at] = Unread(_metadata_of(entries[at]))
    for at in plan.released:  # tensors must be held only through save_for_backward
        entries[at] = None
    ctx.kept = op, plan, entries, result_metadata


def tracked_gradients(ctx: Any, incoming: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """The gradient of each entry that the plan tracks."""
    plan: Plan
    op, plan, kept, result_metadata = ctx.kept
    entries = kept.copy()
    for at, tensor in zip(plan.read, ctx.saved_tensors):  # noqa: B905
        entries[at] = tensor
    is_simple = plan.always_taken  # then `f_grad` can be called at once, if all are there
    for index in plan.always_taken:
        gradient = incoming[index]
        if gradient is None or gradient.layout is not torch.strided:
            is_simple = False
    if not is_simple:
        return _general_gradients(op, plan, entries, result_metadata, incoming)
    entries += incoming
    returned = op.gradient(*plan.arguments_among(entries), out=plan.out)
    gradients: list[Tensor | None] = plan.picked_from(returned)
    return gradients


def _general_gradients(
    op: Op, plan: Plan, entries: list[Any], result_metadata: Sequence[Any], incoming: Sequence[Any]
) -> Sequence[Tensor | None]:
    """The slower way, for an incoming gradient that is missing, sparse, refused or passed on."""

    def zeros(index: int) -> Tensor:
        shape, dtype, device = result_metadata[index]
        # One element, expanded: no other plain tensor may be passed beside a DTensor.
        return torch.zeros((), dtype=dtype, device=device).expand(shape)

    def call(arguments: list[Any]) -> list[Any]:
        assert op.gradient
        return by_output(op.gradient(*arguments, out=plan.out), len(plan.wanted))

    # A sparse gradient comes from nn.Embedding(sparse=True), for example.
    dense = [g if g is None or g.layout is torch.strided else g.to_dense() for g in incoming]
    return plan.tracked_among(plan.gradients(entries, dense, zeros, call))
