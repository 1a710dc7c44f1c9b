"""torch.vmap: one call where broadcasting can carry the batch, and else a call for each sample."""

from typing import Any

import torch
from torch import Tensor

from .._declaration import Declaration
from ._schema import Operator, Wanted, invoke, received, returned
from ._shapes import empty_results, infer


def batch(
    op: Declaration,
    operator: Operator,
    info: Any,
    in_dims: tuple[Any, ...],
    /,
    *args: Any,
    **keywords: Any,
) -> tuple[Any, Any]:
    arguments, wanted = received(operator, args, keywords)
    dims = [*in_dims, *[None] * (len(arguments) - len(in_dims))]
    _refuse_what_differs(op, arguments, dims)
    results = _broadcast(op, operator, arguments, dims)
    if results is None:
        results = _loop(op, operator, arguments, dims, wanted, info.batch_size)
    result = returned(operator, results)
    return result, torch.utils._pytree.tree_map(lambda each: None if each is None else 0, result)


def _refuse_what_differs(op: Declaration, arguments: list[Any], dims: list[Any]) -> None:
    for param in op.outputs:
        if param.is_open:
            raise RuntimeError(
                f"{op.name}: the size of {param.name} depends on the data, so vmap can't stack it"
            )
    for param, value, dim in zip(op.inputs, arguments, dims, strict=False):
        if param.mutated and value is not None and None in (dim if param.is_list else [dim]):
            raise RuntimeError(
                f"{op.name}: {param.name} is written in place, so it must be batched under vmap"
            )


def _sample(op: Declaration, arguments: list[Any], dims: list[Any], index: int | None) -> list[Any]:
    """The arguments of one sample. With no index, they only have a sample's shapes."""

    def pick(value: Any, dim: int | None) -> Any:
        if dim is None:
            return value
        if index is None:
            shape = value.shape[:dim] + value.shape[dim + 1 :]
            return value.new_empty(()).expand(shape)
        return value.select(dim, index)

    inputs = [
        list(map(pick, value, dim))
        if param.is_list and value
        else pick(value, None if param.is_list else dim)
        for param, value, dim in zip(op.inputs, arguments, dims, strict=False)
    ]
    return inputs + arguments[len(inputs) :]


def _aligned_shapes(op: Declaration, arguments: list[Any], rank: int) -> list[tuple[Any, ...]]:
    """The inputs' shapes as the loop sees them."""
    shapes = [layouts[0][2] for layouts in infer(op, arguments)[: len(op.inputs)]]
    return [(1,) * (rank - len(shape)) + shape for shape in shapes]


def _broadcast(
    op: Declaration, operator: Operator, arguments: list[Any], dims: list[Any]
) -> list[Any] | None:
    # A gradient would be summed over the batch.
    if not op.pointwise or op.outputs[0].optional or op.outputs[0].name.endswith("_grad"):
        return None
    try:
        batched = _lined_up(op, arguments, dims)
    except (TypeError, ValueError):  # the loop will say so, unless autocast mends it
        return None
    return invoke(operator, batched) if batched else None


def _lined_up(op: Declaration, arguments: list[Any], dims: list[Any]) -> list[Any] | None:
    """Arguments with the batch as their first dim, if the op would line them up as a sample's."""
    sample = _sample(op, arguments, dims, None)
    rank = len(infer(op, sample)[-1][0][2])
    shapes = _aligned_shapes(op, sample, rank)
    batched = list(arguments)
    for i, shape in enumerate(shapes):
        shapes[i] = (1 if dims[i] is None else arguments[i].shape[dims[i]], *shape)
        if dims[i] is not None:
            batched[i] = arguments[i].movedim(dims[i], 0).reshape(shapes[i])
    return batched if _aligned_shapes(op, batched, rank + 1) == shapes else None


def _loop(
    op: Declaration,
    operator: Operator,
    arguments: list[Any],
    dims: list[Any],
    wanted: Wanted,
    size: int,
) -> list[Any]:
    if size == 0:
        shaped = empty_results(op, _sample(op, arguments, dims, None), wanted)
        return [
            param.map(lambda each: each.new_empty((0, *each.shape)), result)
            for param, result in zip(op.outputs, shaped, strict=True)
        ]

    def stack(*samples: Tensor) -> Tensor | None:
        return None if samples[0] is None else torch.stack(samples)

    calls = [invoke(operator, _sample(op, arguments, dims, index), wanted) for index in range(size)]
    return [
        list(map(stack, *samples)) if param.is_list else stack(*samples)
        for param, samples in zip(op.outputs, zip(*calls, strict=True), strict=True)
    ]
