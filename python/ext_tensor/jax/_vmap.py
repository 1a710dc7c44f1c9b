"""jax.vmap: one call where broadcasting can carry the batch, and else a compiled loop."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ._buffer import Buffer
from ._plan import Plan, Values, infer, is_operand
from ._primitive import apply, gathered

Shape = tuple[Any, ...]


def batch(
    operands: Sequence[Any], dims: Sequence[int | None], *, plan: Plan
) -> tuple[Sequence[Any], list[int]]:
    operands = [gathered(jnp.asarray(each)) for each in operands]
    stacks = {i: jnp.moveaxis(operands[i], d, 0) for i, d in enumerate(dims) if d is not None}

    def run(sample: dict[int, Any]) -> list[jax.Array]:
        arguments = plan.with_operands(sample.get(i, each) for i, each in enumerate(operands))
        return apply(plan.op, arguments, plan.wanted)[1]

    # Only a pointwise op promises that its samples don't mix: `...` may as well be summed over.
    results = _broadcast(plan, operands, stacks) if plan.op.declaration.pointwise else None
    if results is None:
        results = jax.lax.map(run, stacks)
    return results, [0] * len(results)


def _broadcast(plan: Plan, operands: Sequence[Any], stacks: dict[int, Any]) -> list[Any] | None:
    op, size = plan.op.declaration, next(iter(stacks.values())).shape[0]
    positions = [i for i, value in enumerate(plan.arguments) for each in value if is_operand(each)]
    # An input is repeated if its gradient is wanted, which would else be summed over the batch.
    summed = [param.name for param, (each,) in zip(op.outputs, plan.outputs, strict=True) if each]
    varying = {positions[i] for i in stacks}
    varying |= {i for i, param in enumerate(op.inputs) if f"{param.name}_grad" in summed}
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
    """For the inputs that vary, shapes with which the op lines all up as it does a sample's."""
    if not all(isinstance(plan.arguments[i][0], Buffer) for i in varying):
        return None
    shapes = _aligned_shapes(plan, plan.arguments)
    counts = [size if i in varying else 1 for i in range(len(shapes))]
    candidates = [[(count, *shape) for count, shape in zip(counts, shapes, strict=True)]]
    # A shape rule that counts dims from the front needs the batch within the first dim.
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
    """The shapes of a pointwise op's inputs, as its loop sees them."""
    op = plan.op.declaration
    shapes = [each.shape for (each,) in infer(op, arguments)[: len(op.inputs)]]
    return [(1,) * (max(map(len, shapes)) - len(shape)) + shape for shape in shapes]
