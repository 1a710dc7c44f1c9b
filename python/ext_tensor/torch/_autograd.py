"""Puts an op into the autograd graph, with the op `f_grad` as the backward of `f`.

PyTorch's own `register_autograd` would not do: it fails under torch.func, and drops tangents.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import _torch_private
from .._backward import gathered, places_of, spread
from .._declaration import by_output
from .._torch import Unread, has_tangent
from .._torch_private import below_autograd, node_kind, untraced
from . import _autocast, _rewrite
from ._op import Op
from ._schema import Wanted, as_list, invoke, only_wanted, received, returned

Compute = Callable[[list[Any]], list[Any]]  # from a call's arguments to all its results

_layout_of = attrgetter("shape", "dtype", "device")


class _Call:
    """What a node needs to know besides the entries of the arguments, which are its inputs."""

    __slots__ = "compute", "lengths", "op", "output_lengths"

    def __init__(self, op: Op, compute: Compute, lengths: tuple[int, ...]) -> None:
        self.op, self.compute, self.lengths = op, compute, lengths
        self.output_lengths: tuple[int, ...] = ()


def _run(call: _Call, *entries: Any) -> tuple[Any, ...]:
    op = call.op
    places = places_of(op.operator.params, call.lengths) if op.lists else None
    results = call.compute(gathered(entries, places) if places else list(entries))
    if op.output_lists:
        results, call.output_lengths = spread(results, op.output_lists)
    return tuple(results)


def _forward(run: Callable[..., Any], *inputs: Any) -> Any:
    return run(*inputs)


def _are_alike(a: Tensor, b: Tensor) -> bool:
    if a.dtype != b.dtype or a.device != b.device or a.ndim != b.ndim:
        return False
    if type(a) is Tensor and type(b) is Tensor:
        return a.shape == b.shape
    return all(statically_known_true(m == n) for m, n in zip(a.shape, b.shape, strict=True))


def _keep(ctx: Any, inputs: tuple[Any, ...], results: tuple[Any, ...]) -> None:
    call, entries = inputs[1], inputs[2:] + results
    plan = call.op.planner.plan(
        entries,
        call.lengths + call.output_lengths,
        tuple(map(isinstance, entries, repeat(Tensor))),
        ctx.needs_input_grad[2:],
        _are_alike,
    )
    ctx.set_materialize_grads(False)
    if plan.constant:
        ctx.mark_non_differentiable(*[results[i] for i in plan.constant if results[i] is not None])
    entry_at = entries.__getitem__
    ctx.save_for_backward(*map(entry_at, plan.read))
    kept = [*map(Unread, map(_layout_of, map(entry_at, plan.unread))), *map(entry_at, plan.plain)]
    # Only one of several results can lack its gradient, and need zeros in its place.
    layouts = [y is not None and _layout_of(y) for y in results] if len(results) > 1 else ()
    ctx.kept = call.op, plan, kept, layouts, len(inputs)


@untraced
def _backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
    op, plan, kept, layouts, count = ctx.kept

    def zeros(index: int) -> Tensor:
        shape, dtype, device = layouts[index]
        return torch.zeros(shape, dtype=dtype, device=device)

    def call(arguments: list[Any]) -> list[Any]:
        return by_output(op.gradient(*arguments, out=plan.out), len(plan.wanted))

    # A sparse one comes from nn.Embedding(sparse=True), for example.
    dense = [g if g is None or g.layout is torch.strided else g.to_dense() for g in incoming]
    gradients: list[Tensor | None] = [None] * count
    found = plan.gradients([*ctx.saved_tensors, *kept], dense, zeros, call)
    for at, gradient in zip(plan.tracked, found, strict=True):
        gradients[2 + at] = gradient
    return tuple(gradients)


def _forward_and_keep(ctx: Any, run: Callable[..., Any], *inputs: Any) -> Any:
    results = run(*inputs)
    _keep(ctx, (run, *inputs), results)
    return results


class Recorder:
    """The ways into the graph for one op."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self._defaults = [
            (i, p.default) for i, p in enumerate(op.declaration.arguments) if p.default is not None
        ]
        self._shape_inputs = [i for i, param in enumerate(op.inputs) if param.shape_only]
        methods: dict[str, Any] = {"forward": _forward_and_keep, "backward": _backward}
        if not node_kind.suits_transforms:  # torch.func needs a plain Function in this form
            methods |= {"forward": _forward, "setup_context": _keep}
        members: dict[str, Any] = {name: staticmethod(each) for name, each in methods.items()}
        members["generate_vmap_rule"] = True
        # A class for each op, so that a grad_fn has the op's name.
        self._node = type(op.declaration.name, (node_kind.base,), members)

    def _record(self, compute: Compute, arguments: list[Any]) -> list[Any]:
        op = self.op
        for i in self._shape_inputs:  # which get no gradient, so the graph needs no edge to them
            arguments[i] = op.inputs[i].map(_detached, arguments[i])
        entries, lengths = spread(arguments, op.lists) if op.lists else (arguments, ())
        call = _Call(op, compute, lengths)
        results = node_kind.apply(self._node, _run, call, *entries)
        if not op.output_lists:
            return list(results)
        return gathered(results, places_of(op.outputs, call.output_lengths))

    @untraced
    def plainly(self, arguments: list[Any]) -> Any:
        """Takes a call that needs a gradient and nothing else of the dispatcher, which is slow."""
        op = self.op
        for i, default in self._defaults:
            if arguments[i] is None:
                arguments[i] = default
        assert _torch_private.is_below_autograd
        if _torch_private.is_below_autograd():
            return op.for_caller(op.compute(arguments, None))
        return op.for_caller(self._record(self._compute_plainly, arguments))

    def _compute_plainly(self, arguments: list[Any]) -> list[Any]:
        return by_output(self.op.direct(*arguments), len(self.op.outputs))

    def before_dispatcher(self, arguments: list[Any], wanted: Wanted) -> list[Any]:
        """As `invoke`, for a PyTorch whose torch.func can't take a node that is applied later."""
        op = self.op
        if _torch_private.is_autocasting():
            arguments = _autocast.widened(op.declaration, arguments)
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
            return self._go_on(keys, args, keywords)
        if op.mutates:
            raise RuntimeError(
                f"{op.declaration.name}: {tracked} requires grad, but an op that writes in place "
                "has no gradient; detach it, or call under torch.no_grad()"
            )
        if not op.outputs:
            return self._go_on(keys, args, keywords)
        arguments, wanted = received(op.operator, args, keywords)
        # The gradient may read any output.
        for_all = {name: each for name, each in keywords.items() if not name.endswith("__wanted")}
        results = self._record(
            lambda _: as_list(op.operator, self._go_on(keys, args, for_all)), arguments
        )
        return returned(op.operator, only_wanted(op.operator, results, wanted))

    def _go_on(self, keys: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        op = self.op
        if not _torch_private.functionalization:
            results = _rewrite.rewritten(op, *received(op.operator, args, keywords))
            if results is not None:
                return returned(op.operator, results)
        return below_autograd(op.operator.overload, op.run, keys, args, keywords)


def _detached(entry: Any) -> Any:
    return entry.detach() if isinstance(entry, Tensor) and entry.requires_grad else entry


def _first_input(op: Op, args: Sequence[Any], test: Callable[[Tensor], Any]) -> str | None:
    """The label of the first tensor whose values are read, and that passes the test."""
    for param, value in zip(op.inputs, args, strict=False):
        for k, tensor in enumerate(() if param.shape_only else param.entries(value)):
            if test(tensor):
                return f"{param.name}[{k}]" if param.is_list else param.name
    return None
