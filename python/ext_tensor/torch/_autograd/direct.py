"""Records a call that needs a gradient and nothing else of the dispatcher, which is slow.

The extension has already run the kernel. It gives the call's entries, and its *kind*: a tuple that
is equal for any two calls that can share a plan. That has a mark for each entry, which is True for
an input that needs a gradient, and then the length of each list.

The node's inputs are only the tensors that need a gradient, as autograd spends time on each input.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ... import _torch_private
from ..._backward import Plan, gathered, places_of
from ..._torch_private import set_backward, untraced
from .._op import Op
from .node import keep, node_class, tracked_gradients

_MOST_PLANS = 1024  # for one op. A model has a few, so this only stops a leak


def _forward(ctx: Any, call: tuple[Op, Plan, list[Any]], *_tracked: Tensor) -> tuple[Any, ...]:
    op, plan, entries = call
    results = tuple(entries[plan.first_result :])
    keep(ctx, op, plan, entries)
    return results


@untraced
def _backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
    return None, *tracked_gradients(ctx, incoming)


class PlainRecorder:
    def __init__(self, op: Op) -> None:
        self._op = op
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._returns_one_tensor = op.returned_count == 1 and 0 not in op.output_lists
        node = node_class(op, forward=_forward, backward=_backward)
        set_backward(node, _backward)
        self._apply = node.apply

    @untraced
    def record(self, kind: tuple[Any, ...], entries: list[Any]) -> Any:
        """Gives what the user's call returns."""
        plan = self._plans.get(kind) or self._plan_for(kind, entries)
        assert _torch_private.is_below_autograd
        if _torch_private.is_below_autograd():
            results = entries[plan.first_result :]
        else:
            results = self._apply((self._op, plan, entries), *plan.tracked_among(entries))
        if self._returns_one_tensor:
            return results[0]
        return self._by_output(results, kind[len(entries) :])

    def _plan_for(self, kind: tuple[Any, ...], entries: list[Any]) -> Plan:
        planner, count = self._op.planner, len(entries)
        plan = planner.plan(entries, kind[count:], tuple([mark is True for mark in kind[:count]]))
        if not planner.looks_at_shapes:  # which a kind does not tell
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[kind] = plan
        return plan

    def _by_output(self, results: Sequence[Any], lengths: tuple[int, ...]) -> Any:
        op, by_output = self._op, list(results)
        if op.output_lists:
            by_output = gathered(by_output, places_of(op.outputs, lengths[len(op.lists) :]))
        return op.for_caller(by_output)
