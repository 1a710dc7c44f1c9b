"""The rule for jax.vmap. There are three ways to run an op on a batch:

 - A pointwise op takes the batch as one more dim to broadcast over: `_by_broadcasting`.
 - A rowwise op takes it as the first dim of its `...`: `_as_samples`.
 - Any other op runs once for each sample, in a compiled loop.

`stacks` has the operands that are batched, by position, each with the batch as its first dim.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._declaration import Param, Shape
from ._buffer import Buffer
from ._plan import Plan, Values, infer, is_operand
from ._primitive import apply, unsharded


def batch(
    operands: Sequence[Any], dims: Sequence[int | None], *, plan: Plan
) -> tuple[Sequence[Any], list[int]]:
    """Gives the results, and the dim in which each has the batch, which is always the first."""
    operands = [unsharded(jnp.asarray(each)) for each in operands]
    stacks = {i: jnp.moveaxis(operands[i], d, 0) for i, d in enumerate(dims) if d is not None}

    def run(sample: dict[int, Any]) -> list[jax.Array]:
        arguments = plan.with_operands(sample.get(i, each) for i, each in enumerate(operands))
        return apply(plan.op, arguments, plan.wanted)[1]

    op = plan.op.declaration
    in_one_call = _by_broadcasting if op.pointwise else _as_samples
    results = None if op.positional else in_one_call(plan, operands, stacks)
    if results is None:
        results = jax.lax.map(run, stacks)
    return results, [0] * len(results)


def _as_samples(plan: Plan, operands: Sequence[Any], stacks: dict[int, Any]) -> list[Any] | None:
    """The results of one call with the batch as the first dim of `...`, or None if it can't be."""
    op, size = plan.op.declaration, next(iter(stacks.values())).shape[0]
    computed = [p for p, value in zip(op.outputs, plan.outputs, strict=True) for y in value if y]
    varying = {param.name for param in computed} | {plan.operands[i][0].name for i in stacks}
    if not op.takes_batch_as_samples(varying):
        return None
    inputs = zip(op.inputs, plan.arguments, strict=False)
    ranks = {param.name: len(value[0].shape) for param, value in inputs if value}

    def with_batch(param: Param, entry: Any, position: int | None) -> Any:
        """Adds the batch dim. `position` is among the operands, or None for an unread input."""
        shape, batch_dim = op.lined_up(param, entry.shape, ranks), param.dims.index("...")
        is_shared = param.broadcast and not varying & {param.name, f"{param.name}_grad"}
        count = 1 if is_shared else size
        if position is None:
            return entry._replace(shape=(*shape[:batch_dim], count, *shape[batch_dim:]))
        if position in stacks:
            return jnp.moveaxis(stacks[position].reshape(size, *shape), 0, batch_dim)
        return jnp.moveaxis(jnp.broadcast_to(operands[position], (count, *shape)), 0, batch_dim)

    arguments, positions = plan.with_operands(operands), iter(range(len(operands)))
    for i, param in enumerate(op.inputs):
        for k, entry in enumerate(plan.arguments[i]):
            position = next(positions) if is_operand(entry) else None
            if param.has_samples:
                arguments[i][k] = with_batch(param, entry, position)
    params = computed + [param for param, _ in plan.operands if param.mutated]
    results = zip(params, apply(plan.op, arguments, plan.wanted)[1], plan.results, strict=True)
    return [
        jnp.moveaxis(result, param.dims.index("..."), 0).reshape(size, *sample.shape)
        for param, result, sample in results
    ]


def _by_broadcasting(
    plan: Plan, operands: Sequence[Any], stacks: dict[int, Any]
) -> list[Any] | None:
    """The results of one call of a pointwise op on the whole batch, or None if it can't be."""
    op, size = plan.op.declaration, next(iter(stacks.values())).shape[0]
    positions = [i for i, value in enumerate(plan.arguments) for each in value if is_operand(each)]
    # An unbatched input is repeated if its gradient is wanted, or else the kernel would sum that
    # gradient over the batch.
    wanted_outputs = [
        param.name for param, (each,) in zip(op.outputs, plan.outputs, strict=True) if each
    ]
    varying = {positions[i] for i in stacks}
    varying |= {i for i, param in enumerate(op.inputs) if f"{param.name}_grad" in wanted_outputs}
    varying |= {i for i in positions if op.arguments[i].mutated}
    shapes = _batched_shapes(plan, varying, size)
    if shapes is None:
        return None

    arguments = plan.with_operands(operands)
    for i, (at, operand) in enumerate(zip(positions, operands, strict=True)):
        if at in shapes:
            stack = stacks[i] if i in stacks else jnp.broadcast_to(operand, (size, *operand.shape))
            arguments[at] = [stack.reshape(shapes[at])]
    for at, shape in shapes.items():
        if at not in positions:  # an input that is not read
            arguments[at] = [plan.arguments[at][0]._replace(shape=shape)]
    results = zip(apply(plan.op, arguments, plan.wanted)[1], plan.results, strict=True)
    return [result.reshape(size, *sample.shape) for result, sample in results]


def _batched_shapes(plan: Plan, varying: set[int], size: Any) -> dict[int, Shape] | None:
    """Batched shapes for the inputs that vary, or None if no shapes would work.

    The op's shape rule may align its inputs in any way, as `axis` does. So each candidate is run
    through that rule, and is taken only if the inputs still line up as they do for one sample.
    """
    if not all(isinstance(plan.arguments[i][0], Buffer) for i in varying):
        return None
    shapes = _aligned_shapes(plan, plan.arguments)
    counts = [size if i in varying else 1 for i in range(len(shapes))]
    candidates = [[(count, *shape) for count, shape in zip(counts, shapes, strict=True)]]
    # A new first dim would upset a shape rule that counts dims from the front. So the second
    # candidate merges the batch into the first dim.
    first = shapes[min(varying)][:1]
    if all(shape[:1] == (first if i in varying else (1,)) for i, shape in enumerate(shapes)):
        candidates.append(
            [(count * shape[0], *shape[1:]) for count, *shape in candidates[0] if shape]
        )
    for candidate in filter(None, candidates):
        changed = {i: candidate[i] for i in varying}
        try:
            if _aligned_shapes(plan, _reshaped(plan, changed)) == candidate:
                return changed
        except (TypeError, ValueError):
            continue
    return None


def _reshaped(plan: Plan, shapes: dict[int, Shape]) -> list[Sequence[Any]]:
    return [
        [value[0]._replace(shape=shapes[i])] if i in shapes else value
        for i, value in enumerate(plan.arguments)
    ]


def _aligned_shapes(plan: Plan, arguments: Values) -> list[Shape]:
    """The shapes of a pointwise op's inputs, as its loop sees them. An absent one is all ones."""
    op = plan.op.declaration
    shapes = [each[0].shape if each else () for each in infer(op, arguments)[: len(op.inputs)]]
    return [(1,) * (max(map(len, shapes)) - len(shape)) + shape for shape in shapes]
