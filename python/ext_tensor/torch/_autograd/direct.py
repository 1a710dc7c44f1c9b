"""The autograd node for a call that skips the dispatcher, which costs more than a small op does.

The extension runs the kernel first, and then calls `DirectRecorder.record` with the call's entries
and its *plan key*. That is a tuple which is equal for any two calls that can share a plan (see
extension/call/record.c). It has an item for each entry, which is True for an input that needs a
gradient, and then the length of each list.

The node's inputs are only the tensors that need a gradient, as autograd spends time on each input.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ... import _torch_private
from ..._backward import Plan, gathered, locations_of
from ..._torch_private import set_backward, untraced
from .._op import Op
from .node import keep, node_class, tracked_gradients

_MAX_PLANS = 1024  # for one op. A model needs only a few, so this just bounds the memory


def _forward(ctx: Any, call: tuple[Op, Plan, list[Any]], *_tracked: Tensor) -> tuple[Any, ...]:
    """Returns the results that the kernel has computed already, so that autograd adopts them."""
    op, plan, entries = call
    results = tuple(entries[plan.first_result :])
    keep(ctx, op, plan, entries)
    return results


@untraced
def _backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
    return None, *tracked_gradients(ctx, incoming)


class DirectRecorder:
    """Adds one op's finished calls to the autograd graph."""

    def __init__(self, op: Op) -> None:
        self._op = op
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._returns_one_tensor = op.returned_count == 1 and 0 not in op.output_lists
        node = node_class(op, forward=_forward, backward=_backward)
        set_backward(node, _backward)
        self._apply = node.apply

    @untraced
    def record(self, plan_key: tuple[Any, ...], entries: list[Any]) -> Any:
        """Adds a node for a call, and returns what the user's call must return."""
        plan = self._plans.get(plan_key) or self._plan_for(plan_key, entries)
        assert _torch_private.is_below_autograd
        if _torch_private.is_below_autograd():
            results = entries[plan.first_result :]
        else:
            results = self._apply((self._op, plan, entries), *plan.tracked_among(entries))
        if self._returns_one_tensor:
            return results[0]
        return self._by_output(results, plan_key[len(entries) :])

    def _plan_for(self, plan_key: tuple[Any, ...], entries: list[Any]) -> Plan:
        planner, count = self._op.planner, len(entries)
        plan = planner.plan(
            entries, plan_key[count:], tuple([item is True for item in plan_key[:count]])
        )
        if not planner.looks_at_shapes:  # a plan key says nothing of shapes
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            self._plans[plan_key] = plan
        return plan

    def _by_output(self, results: Sequence[Any], lengths: tuple[int, ...]) -> Any:
        """What the user's call returns, from the entries of its results."""
        op, by_output = self._op, list(results)
        if op.output_lists:
            by_output = gathered(by_output, locations_of(op.outputs, lengths[len(op.lists) :]))
        return op.for_caller(by_output)
