"""What a node of the autograd graph keeps of its call, and the gradients that it gives from that.

_backward.py has the plans, and says what an *entry* is.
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

_layout_of = attrgetter("shape", "dtype", "device")


def node_class(op: Op, **methods: Callable[..., Any]) -> Any:
    """An autograd Function. Each op has its own, so that a grad_fn has the op's name."""
    members: dict[str, Any] = {name: staticmethod(each) for name, each in methods.items()}
    return type(op.declaration.name, (node_kind.base,), members | {"generate_vmap_rule": True})


def keep(ctx: Any, op: Op, plan: Plan, entries: list[Any]) -> None:
    """Takes over `entries`, which has the arguments and then the results."""
    ctx.set_materialize_grads(False)
    layouts: Sequence[Any] = ()
    if plan.constant or len(entries) > plan.first_result + 1:
        results = entries[plan.first_result :]
        ctx.mark_non_differentiable(*[results[i] for i in plan.constant if results[i] is not None])
        # Only one of several results can lack its gradient, and need zeros in its place.
        layouts = [y is not None and _layout_of(y) for y in results]
    ctx.save_for_backward(*plan.read_among(entries))
    for at in plan.unread:
        entries[at] = Unread(_layout_of(entries[at]))
    for at in plan.released:  # the node must hold the saved tensors only by way of autograd
        entries[at] = None
    ctx.kept = op, plan, entries, layouts


def tracked_gradients(ctx: Any, incoming: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """The gradient of each entry that the plan tracks."""
    plan: Plan
    op, plan, kept, layouts = ctx.kept
    entries = kept.copy()
    for at, tensor in zip(plan.read, ctx.saved_tensors):  # noqa: B905
        entries[at] = tensor
    is_usual = plan.always_taken  # with no gradient to make up, hand on or refuse
    for index in plan.always_taken:
        gradient = incoming[index]
        if gradient is None or gradient.layout is not torch.strided:
            is_usual = False
    if not is_usual:
        return _in_any_case(op, plan, entries, layouts, incoming)
    entries += incoming
    returned = op.gradient(*plan.arguments_among(entries), out=plan.out)
    gradients: list[Tensor | None] = plan.picked_from(returned)
    return gradients


def _in_any_case(
    op: Op, plan: Plan, entries: list[Any], layouts: Sequence[Any], incoming: Sequence[Any]
) -> Sequence[Tensor | None]:
    def zeros(index: int) -> Tensor:
        shape, dtype, device = layouts[index]
        # One expanded element, as only such a plain tensor may be passed beside a DTensor.
        return torch.zeros((), dtype=dtype, device=device).expand(shape)

    def call(arguments: list[Any]) -> list[Any]:
        assert op.gradient
        return by_output(op.gradient(*arguments, out=plan.out), len(plan.wanted))

    # A sparse one comes from nn.Embedding(sparse=True), for example.
    dense = [g if g is None or g.layout is torch.strided else g.to_dense() for g in incoming]
    return plan.tracked_among(plan.gradients(entries, dense, zeros, call))
