"""torch.vmap: one call where broadcasting can carry the batch, and else a call for each sample."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._declaration import Declaration, as_returned
from ._schema import Operator, Wanted, as_list, invoke, received, returned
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
    by_output = zip(op.outputs, as_list(operator, result), strict=True)
    return result, as_returned([param.map(lambda _: 0, each) for param, each in by_output])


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


def _with_inputs(
    op: Declaration, arguments: list[Any], dims: list[Any], change: Callable[[Any, int], Any]
) -> list[Any]:
    """Applies a function to each tensor that has a batch dim, and that dim."""

    def changed(value: Any, dim: int | None) -> Any:
        return value if dim is None else change(value, dim)

    inputs = [
        list(map(changed, value, dim))
        if param.is_list and value
        else changed(value, None if param.is_list else dim)
        for param, value, dim in zip(op.inputs, arguments, dims, strict=False)
    ]
    return inputs + arguments[len(inputs) :]


def _shaped_as_sample(op: Declaration, arguments: list[Any], dims: list[Any]) -> list[Any]:
    def without_dim(x: Tensor, dim: int) -> Tensor:
        return x.new_empty(()).expand(x.shape[:dim] + x.shape[dim + 1 :])

    return _with_inputs(op, arguments, dims, without_dim)


def _samples(op: Declaration, arguments: list[Any], dims: list[Any], size: int) -> list[list[Any]]:
    """The arguments of each sample. The backward of `unbind` is one stack, where that of each
    `select` would fill a whole batch with zeros. But PyTorch lets nothing write to its views."""

    def split(x: Tensor, dim: int) -> Sequence[Tensor]:
        return [x.select(dim, i) for i in range(size)] if is_written else x.unbind(dim)

    is_written = any(param.mutated for param in op.inputs)
    splits = _with_inputs(op, arguments, dims, split)
    return [_with_inputs(op, splits, dims, lambda parts, _, i=i: parts[i]) for i in range(size)]  # type: ignore[misc]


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
    sample = _shaped_as_sample(op, arguments, dims)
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
        shaped = empty_results(op, _shaped_as_sample(op, arguments, dims), wanted)
        return [
            param.map(lambda each: each.new_empty((0, *each.shape)), result)
            for param, result in zip(op.outputs, shaped, strict=True)
        ]

    def stack(*samples: Tensor) -> Tensor | None:
        return None if samples[0] is None else torch.stack(samples)

    calls = [invoke(operator, sample, wanted) for sample in _samples(op, arguments, dims, size)]
    return [
        list(map(stack, *samples)) if param.is_list else stack(*samples)
        for param, samples in zip(op.outputs, zip(*calls, strict=True), strict=True)
    ]
