"""jax.vmap: one call where broadcasting can carry the batch, and else a compiled loop."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ._plan import Buffer, Plan, described, infer, is_array
from ._primitive import apply, call_p

Shape = tuple[Any, ...]


def batch(
    operands: Sequence[Any], dims: Sequence[int | None], *, plan: Plan
) -> tuple[Sequence[Any], list[int]]:
    stacks = {i: jnp.moveaxis(operands[i], d, 0) for i, d in enumerate(dims) if d is not None}

    def merged(replaced: dict[int, Any]) -> list[Any]:
        return [replaced.get(i, each) for i, each in enumerate(operands)]

    def run(sample: dict[int, Any]) -> list[jax.Array]:
        return apply(plan.op, plan.with_operands(merged(sample)), plan.wanted)[1]

    results = None
    if plan.op.declaration.pointwise:
        results = _broadcast(plan, merged(stacks), [d is not None for d in dims])
    if results is None:
        results = jax.lax.map(run, stacks)
    return results, [0] * len(results)


def _aligned_shapes(plan: Plan, arguments: Any) -> list[Shape]:
    """The shapes of a pointwise op's inputs, as its loop sees them."""
    op = plan.op.declaration
    inputs = infer(op, described(op, arguments))[: len(op.inputs)]
    shapes = [each.shape for value in inputs for each in value if each]
    return [(1,) * (max(map(len, shapes)) - len(shape)) + shape for shape in shapes]


def _broadcast(plan: Plan, operands: list[Any], is_stacked: list[bool]) -> list[Any] | None:
    """The batch goes before the first dim, or else into it, if the op then lines its inputs up as
    it does a sample's. A shape rule that counts dims from the front allows only the second."""
    op, size = plan.op.declaration, operands[is_stacked.index(True)].shape[0]
    arguments, stacked = plan.with_operands(operands), plan.with_operands(is_stacked)
    stacked = [value[0] is True and is_array(arguments[i][0]) for i, value in enumerate(stacked)]
    # The gradient of an input that the samples share would be summed over them.
    summed = {param.name for param, value in zip(op.outputs, plan.outputs, strict=True) if value[0]}
    varies = [stacked[i] or f"{param.name}_grad" in summed for i, param in enumerate(op.inputs)]
    shapes = _aligned_shapes(plan, plan.arguments)

    def attempt(joined: Callable[[Any, Shape], Shape]) -> list[Any] | None:
        wanted = [joined(size if varies[i] else 1, shape) for i, shape in enumerate(shapes)]
        trial = [list(value) for value in plan.arguments]
        for i in (i for i in range(len(shapes)) if varies[i]):
            if not isinstance(trial[i][0], Buffer):
                return None
            trial[i] = [trial[i][0]._replace(shape=wanted[i])]
        try:
            if _aligned_shapes(plan, trial) != wanted:
                return None
        except (TypeError, ValueError):
            return None
        for i, (entry,) in enumerate(arguments[: len(shapes)]):
            if varies[i] and is_array(entry):
                stack = entry if stacked[i] else jnp.broadcast_to(entry, (size, *entry.shape))
                trial[i] = [stack.reshape(wanted[i])]
            elif is_array(entry):
                trial[i] = [entry]
        results = zip(apply(plan.op, trial, plan.wanted)[1], plan.results, strict=True)
        return [result.reshape(size, *sample.shape) for result, sample in results]

    results = attempt(lambda count, shape: (count, *shape))
    if results is None and shapes[0] and _can_fold(shapes, varies):
        results = attempt(lambda count, shape: (count * shape[0], *shape[1:]))
    return results


def _can_fold(shapes: list[Shape], varies: list[bool]) -> bool:
    """Whether what varies spans the first dim, and what is shared is stretched along it."""
    first = shapes[varies.index(True)][0]
    return all(shape[0] == (first if v else 1) for shape, v in zip(shapes, varies, strict=True))


jax.interpreters.batching.primitive_batchers[call_p] = batch
