"""An op under torch.vmap.

Where the declaration allows, the whole batch is one call: a pointwise op gets the batch as a new
first dim, and a row-wise op as the first dim of its `...`. Any other op is called once for each
sample, and the results are stacked.

Below, `dims` has each argument's batch dim, or None if it has none; for a list, it has a list of
those. `size` is the number of samples, `layouts` is what `infer` gives for one sample, and
`computed` names the outputs that are wanted.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._declaration import Declaration, Param, Shape, as_returned
from . import _autocast
from ._schema import Operator, Wanted, as_list, invoke, is_wanted, received, returned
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
    """The rule for torch.library.register_vmap. Returns the results, and their batch dims."""
    arguments, wanted = received(operator, args, keywords)
    dims = [*in_dims, *[None] * (len(arguments) - len(in_dims))]
    _check_batchable(op, arguments, dims)
    # Autocast looks at ranks, so it is applied now, before the batch dim changes them.
    if _is_autocasting(op, arguments):
        arguments = _autocast.cast_arguments(op, arguments, _shaped_as_sample(op, arguments, dims))
    results = _in_one_call(op, operator, arguments, dims, wanted, info.batch_size)
    if results is None:
        results = _in_a_loop(op, operator, arguments, dims, wanted, info.batch_size)
    result = returned(operator, results)
    by_output = zip(op.outputs, as_list(operator, result), strict=True)
    return result, as_returned([param.map(lambda _: 0, each) for param, each in by_output])


def _is_autocasting(op: Declaration, arguments: list[Any]) -> bool:
    inputs = zip(op.inputs, arguments, strict=False)
    devices = {x.device.type for p, each in inputs for x in p.entries(each) if torch.is_tensor(x)}
    return any(map(torch.is_autocast_enabled, devices & {"cpu", "cuda"}))


def _check_batchable(op: Declaration, arguments: list[Any], dims: list[Any]) -> None:
    """Refuses outputs whose size may differ between samples, and an unbatched `mut` input."""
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


def _map_batched(
    op: Declaration, arguments: list[Any], dims: list[Any], change: Callable[[Any, int], Any]
) -> list[Any]:
    """The arguments, with `change(tensor, dim)` in place of each tensor that has a batch dim."""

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
    """The arguments with one sample's shapes. The values of batched ones are undefined."""

    def without_dim(x: Tensor, dim: int) -> Tensor:
        return x.new_empty(()).expand(x.shape[:dim] + x.shape[dim + 1 :])

    return _map_batched(op, arguments, dims, without_dim)


def _samples(op: Declaration, arguments: list[Any], dims: list[Any], size: int) -> list[list[Any]]:
    """The arguments of each sample.

    `unbind` is preferred, as its backward is one stack, while that of each `select` fills a whole
    batch with zeros. But PyTorch does not allow writes to the views that `unbind` returns.
    """

    def split(x: Tensor, dim: int) -> Sequence[Tensor]:
        return [x.select(dim, i) for i in range(size)] if is_written else x.unbind(dim)

    is_written = any(param.mutated for param in op.inputs)
    splits = _map_batched(op, arguments, dims, split)
    return [_map_batched(op, splits, dims, lambda parts, _, i=i: parts[i]) for i in range(size)]  # type: ignore[misc]


def _in_one_call(
    op: Declaration,
    operator: Operator,
    arguments: list[Any],
    dims: list[Any],
    wanted: Wanted,
    size: int,
) -> list[Any] | None:
    """The results, or None if the samples need a call each."""
    if op.positional or not (op.pointwise or op.rowwise):
        return None
    add_batch = _batch_pointwise if op.pointwise else _batch_rowwise
    try:
        layouts = infer(op, _shaped_as_sample(op, arguments, dims))
        of_outputs = list(zip(op.outputs, layouts[len(op.inputs) :], strict=True))
        computed = {
            param.name
            for i, (param, entries) in enumerate(of_outputs)
            if any(layout and is_wanted(wanted, i, k) for k, layout in enumerate(entries))
        }
        batched = add_batch(op, arguments, dims, layouts, computed, size)
    except (TypeError, ValueError):  # the loop will raise it again, for one sample
        return None
    if batched is None or not all(map(_can_be_written, op.inputs, batched)):
        return None

    def stacked(param: Param, result: Tensor | None, layout: Any) -> Tensor | None:
        if result is None:
            return None
        batch_dim = 0 if op.pointwise else param.dims.index("...")
        return result.movedim(batch_dim, 0).reshape(size, *layout[2])

    results = []
    for (param, entries), result in zip(of_outputs, invoke(operator, batched, wanted), strict=True):
        stacks = list(map(partial(stacked, param), result if param.is_list else [result], entries))
        results.append(stacks if param.is_list else stacks[0])
    return results


def _can_be_written(param: Param, value: Any) -> bool:
    """A `mut` input that is not `strided` must be contiguous, and a batch of contiguous samples
    need not be."""
    needs_dense = param.mutated and not param.strided
    return not needs_dense or all(each.is_contiguous() for each in param.entries(value))


def _batch_first(x: Tensor, dim: int | None, shape: Shape, count: int) -> Tensor:
    """x as [count, *shape]. If it has no batch dim it is repeated, with no copy."""
    if dim is None:
        return x.reshape(shape).expand(count, *shape)
    return x.movedim(dim, 0).reshape(count, *shape)


def _aligned_shapes(op: Declaration, layouts: list[Any]) -> list[Shape]:
    """A pointwise op's input shapes, padded with ones to one rank. An absent input is all ones."""
    shapes = [entries[0][2] if entries else () for entries in layouts[: len(op.inputs)]]
    return [(1,) * (max(map(len, shapes)) - len(shape)) + shape for shape in shapes]


def _batch_pointwise(
    op: Declaration,
    arguments: list[Any],
    dims: list[Any],
    layouts: list[Any],
    computed: set[str],
    size: int,
) -> list[Any] | None:
    """A pointwise op's arguments, with the batch as their first dim. None if the op would then
    broadcast them otherwise than it does one sample."""
    batched, expected = list(arguments), []
    for i, (param, shape) in enumerate(zip(op.inputs, _aligned_shapes(op, layouts), strict=True)):
        # An input whose gradient is wanted is repeated, or that would be summed over the batch.
        varies = dims[i] is not None or f"{param.name}_grad" in computed
        expected.append((size if varies else 1, *shape))
        if not varies:
            continue
        # With a shape rule, `reshape` might make a copy, and writes to that would be lost.
        if not isinstance(arguments[i], Tensor) or (param.mutated and op.has_shape_rule):
            return None
        batched[i] = _batch_first(arguments[i], dims[i], shape, size)
    return batched if _aligned_shapes(op, infer(op, batched)) == expected else None


def _batch_rowwise(
    op: Declaration,
    arguments: list[Any],
    dims: list[Any],
    layouts: list[Any],
    computed: set[str],
    size: int,
) -> list[Any] | None:
    """A row-wise op's arguments, with the batch as the first dim of `...`. None if the op would
    then mix the samples."""
    inputs = [
        (param, param.entries(value), dim if param.is_list else [dim])
        for param, value, dim in zip(op.inputs, arguments, dims, strict=False)
    ]
    varying = {p.name for p, there, dims in inputs if there and any(d is not None for d in dims)}
    if not op.takes_batch_as_samples(varying | computed):
        return None
    ranks = {p.name: len(each[0][2]) for p, each in zip(op.inputs, layouts, strict=False) if each}

    def with_batch(param: Param, x: Tensor, dim: int | None) -> Tensor:
        shape = tuple(n for d, n in enumerate(x.shape) if d != dim)
        is_shared = param.broadcast and dim is None and f"{param.name}_grad" not in computed
        stack = _batch_first(x, dim, op.lined_up(param, shape, ranks), 1 if is_shared else size)
        return stack.movedim(0, param.dims.index("..."))

    batched = list(arguments)
    for i, (param, entries, entry_dims) in enumerate(inputs):
        if param.has_samples and entries:
            stacks = list(map(partial(with_batch, param), entries, entry_dims))
            batched[i] = stacks if param.is_list else stacks[0]
    return batched


def _in_a_loop(
    op: Declaration,
    operator: Operator,
    arguments: list[Any],
    dims: list[Any],
    wanted: Wanted,
    size: int,
) -> list[Any]:
    """Calls the op once for each sample, and stacks the results."""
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
