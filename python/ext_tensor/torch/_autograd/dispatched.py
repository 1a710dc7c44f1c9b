"""The autograd kernel and node for a call that goes through the dispatcher.

The node's inputs are a _Call and then the entries of the arguments. Its forward runs the rest of
the dispatch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ... import _torch_private
from ..._backward import gathered, locations_of, spread
from ..._torch import has_tangent
from ..._torch_private import below_autograd, node_kind, untraced
from .. import _autocast
from .._op import Op
from .._schema import Wanted, as_list, invoke, only_wanted, received, returned
from .._tracing.rewrite import rewritten
from .node import keep, node_class, tracked_gradients

Compute = Callable[[list[Any]], list[Any]]  # from a call's arguments to all its results


class _Call:
    """A node's first input, with all that it needs besides the entries."""

    __slots__ = "arguments", "compute", "lengths", "op"

    def __init__(self, op: Op, compute: Compute, arguments: list[Any]) -> None:
        self.op, self.compute, self.arguments = op, compute, arguments
        self.lengths: tuple[int, ...] = ()  # of the lists among the arguments, then the results


def _forward(ctx: Any, call: _Call, *entries: Any) -> tuple[Any, ...]:
    results = call.compute(call.arguments)
    if call.op.output_lists:
        results = _spread_results(call, results)
    _keep(ctx, call, entries, results)
    return tuple(results)


def _forward_without_context(call: _Call, *entries: Any) -> tuple[Any, ...]:
    """`_forward` for a Function that has a separate `setup_context`. It computes from `entries` and
    not from `call.arguments`, as torch.func has unwrapped those."""
    places = locations_of(call.op.operator.params, call.lengths)
    return tuple(_spread_results(call, call.compute(gathered(list(entries), places))))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], results: tuple[Any, ...]) -> None:
    _keep(ctx, inputs[0], inputs[1:], results)


def _spread_results(call: _Call, results: list[Any]) -> list[Any]:
    """The entries of the results. The lengths of their lists are added to `call.lengths`."""
    entries, lengths = spread(results, call.op.output_lists)
    call.lengths = call.lengths[: len(call.op.lists)] + lengths
    return entries


def _keep(ctx: Any, call: _Call, inputs: Sequence[Any], results: Sequence[Any]) -> None:
    entries = [*inputs, *results]
    plan = call.op.planner.plan(entries, call.lengths, ctx.needs_input_grad[1:])
    keep(ctx, call.op, plan, entries)


@untraced
def _backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
    plan = ctx.kept[1]
    found: list[Tensor | None] = [None] * plan.first_result
    for at, gradient in zip(plan.tracked, tracked_gradients(ctx, incoming), strict=True):
        found[at] = gradient
    return None, *found


class DispatchedRecorder:
    """Adds one op's calls to the autograd graph, from `kernel` or else `before_dispatcher`."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self._shape_inputs = [i for i, param in enumerate(op.inputs) if param.shape_only]
        methods: dict[str, Any] = {"forward": _forward, "backward": _backward}
        if not node_kind.suits_transforms:  # torch.func needs a plain Function in this form
            methods |= {"forward": _forward_without_context, "setup_context": _setup_context}
        self._node = node_class(op, **methods)

    def _record(self, compute: Compute, arguments: list[Any]) -> list[Any]:
        """Applies a node whose forward is `compute(arguments)`, and returns the results."""
        op = self.op
        for i in self._shape_inputs:  # they get no gradient, so the graph needs no edge to them
            arguments[i] = op.inputs[i].map(_detached, arguments[i])
        call, entries = _Call(op, compute, arguments), arguments
        if op.lists:
            entries, call.lengths = spread(arguments, op.lists)
        results = list(self._node.apply(call, *entries))
        if not op.output_lists:
            return results
        return gathered(results, locations_of(op.outputs, call.lengths[len(op.lists) :]))

    def before_dispatcher(self, arguments: list[Any], wanted: Wanted) -> list[Any]:
        """As `invoke`, but it applies the node first. That is for a PyTorch in which a node that is
        applied inside a kernel would fail under torch.func."""
        op = self.op
        if _torch_private.is_autocasting():
            arguments = _autocast.cast_arguments(op.declaration, arguments)
        results = self._record(partial(invoke, op.operator), list(arguments))
        return only_wanted(op.operator, results, wanted)

    @untraced
    def kernel(self, keys: Any, /, *args: Any, **keywords: Any) -> Any:
        """The op's kernel for the Autograd key."""
        op = self.op
        may_have_tangents = _torch_private.forward_ad_state.get(_torch_private.dual_level, 0) >= 0
        if may_have_tangents and (label := _first_input(op, args, has_tangent)):
            raise RuntimeError(
                f"{op.declaration.name}: {label} has a tangent, but ops have no forward-mode "
                "gradient"
            )
        tracked = torch.is_grad_enabled() and _first_input(op, args, attrgetter("requires_grad"))
        if not tracked:
            return self._redispatch(keys, args, keywords)
        if op.mutates:
            raise RuntimeError(
                f"{op.declaration.name}: {tracked} requires grad, but an op that writes in place "
                "has no gradient; detach it, or call under torch.no_grad()"
            )
        if not op.outputs:
            return self._redispatch(keys, args, keywords)
        arguments, wanted = received(op.operator, args, keywords)
        # The gradient op may read any output, so all are computed, even those that the caller
        # skips. If there is no such op, the node still needs every entry of a list.
        needed = {f"{p.name}__wanted" for p in op.outputs if op.gradient or p.is_list}
        for_node = {name: each for name, each in keywords.items() if name not in needed}

        def compute(_: list[Any]) -> list[Any]:
            return as_list(op.operator, self._redispatch(keys, args, for_node))

        results = node_kind.in_kernel(self._record, compute, arguments)
        return returned(op.operator, only_wanted(op.operator, results, wanted))

    def _redispatch(self, keys: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Passes the call on to the dispatch keys below autograd."""
        op = self.op
        if not _torch_private.functionalization:
            results = rewritten(op, *received(op.operator, args, keywords))
            if results is not None:
                return returned(op.operator, results)
        return below_autograd(op.operator.overload, op.run, keys, args, keywords)


def _detached(entry: Any) -> Any:
    return entry.detach() if isinstance(entry, Tensor) and entry.requires_grad else entry


def _first_input(op: Op, args: Sequence[Any], test: Callable[[Tensor], Any]) -> str | None:
    """The name, such as "xs[2]", of the first tensor that passes the test, or None. `shape` inputs
    don't count."""
    for param, value in zip(op.inputs, args, strict=False):
        for k, tensor in enumerate(() if param.shape_only else param.entries(value)):
            if test(tensor):
                return f"{param.name}[{k}]" if param.is_list else param.name
    return None
