"""Plans how a call on DTensors is cut into a part for each rank.

For each dim of the device mesh, the plan has a *cut*: one of the call's axes (see axes.py), along
which some input is sharded already. It has None if there is no such axis. Then, on that mesh dim:

    a tensor that has the axis   is sharded along it
    an input that lacks it       is replicated
    an output that lacks it      is a gradient, and each rank holds a partial sum of it

A gradient op is planned as any other op. The plan may depend only on what all ranks know. If two
ranks made different plans, they would wait for each other in different collectives.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..._declaration import Declaration, Shape
from .._shapes import infer, layout_of
from .axes import CallTensor, matching_dims

Inputs = list[tuple[CallTensor, Any]]  # each with its DTensor, plain tensor or number


class Cut(NamedTuple):
    """The axis that one dim of the mesh shards."""

    axis: int
    placement: Any  # of the input that it was taken from


def plan_cuts(
    op: Declaration,
    arguments: list[Any],
    inputs: Inputs,
    layouts: list[Any],
    axes: set[int],
    mesh_shape: Shape,
) -> list[Cut | None]:
    """A cut, or None, for each dim of the mesh. `layouts` is what `infer` made of the arguments."""
    cuts = [_choose_cut(inputs, axes, mesh_dim) for mesh_dim in range(len(mesh_shape))]
    is_usable = _suits_every_rank(op, arguments, inputs, layouts, cuts, mesh_shape)
    return cuts if is_usable else [None] * len(cuts)


def with_inputs(op: Declaration, arguments: list[Any], entries: Iterator[Any]) -> list[Any]:
    """The arguments, with each entry of the inputs replaced by the next of `entries`."""
    inputs = [
        p.map(lambda _: next(entries), each) for p, each in zip(op.inputs, arguments, strict=False)
    ]
    return inputs + arguments[len(inputs) :]


def _choose_cut(inputs: Inputs, axes: set[int], mesh_dim: int) -> Cut | None:
    """Follows an input that is written in place, or else the largest input that is sharded along an
    axis, so that the least data is moved."""
    sharded = [(tensor, each) for tensor, each in inputs if isinstance(each, DTensor)]
    written = [(tensor, each) for tensor, each in sharded if tensor.param.mutated]
    for tensor, value in written or sorted(sharded, key=lambda pair: -pair[1].numel()):
        placement = value.placements[mesh_dim]
        for axis in axes & tensor.dims.keys():
            if hasattr(placement, "dim") and placement.dim % value.ndim == tensor.dims[axis]:
                return Cut(axis, placement)
    return None


def placements_of(tensor: CallTensor, cuts: list[Cut | None]) -> tuple[Placement, ...]:
    """The placement that a tensor must have on each dim of the mesh."""

    def placement(cut: Cut | None) -> Placement:
        if cut and cut.axis in tensor.dims:
            return Shard(tensor.dims[cut.axis]) if type(cut.placement) is Shard else cut.placement
        return Partial() if cut and tensor.param.kind == "output" else Replicate()

    return tuple(map(placement, cuts))


def _part_sizes(size: int, ranks: int) -> list[int]:
    """The sizes that a dim's parts may have, as the last ranks may get less, or nothing."""
    if size % ranks == 0:
        return [size // ranks]
    most = -(-size // ranks)
    return [most, size % most, max(size - most * (ranks - 1), 0)]


def _suits_every_rank(
    op: Declaration,
    arguments: list[Any],
    inputs: Inputs,
    layouts: list[Any],
    cuts: list[Cut | None],
    mesh_shape: Shape,
) -> bool:
    """Whether the op accepts each rank's parts, and reads them as it reads the whole tensors.

    It may not: a shape rule can match dims by their sizes, and an attribute can state a size.
    """
    sizes: dict[int, list[int]] = {}
    for cut, ranks in zip(cuts, mesh_shape, strict=True):
        if cut:
            having = [(tensor, each) for tensor, each in inputs if cut.axis in tensor.dims]
            if type(cut.placement) is not Shard and not _need_no_moving(having, cuts):
                return False
            whole = [tensor.shape[tensor.dims[cut.axis]] for tensor, _ in having[:1]]
            sizes[cut.axis] = [n for m in sizes.get(cut.axis, whole) for n in _part_sizes(m, ranks)]
    return not sizes or all(
        _reads_parts_as_whole(op, arguments, inputs, layouts, dict(zip(sizes, each, strict=True)))
        for each in product(*sizes.values())
    )


def _need_no_moving(inputs: Inputs, cuts: list[Cut | None]) -> bool:
    """Whether every input has its placements already. FSDP on top of tensor parallelism interleaves
    its shards. We can work on such shards, but can't bring another tensor into that layout."""
    return len({len(tensor.shape) for tensor, _ in inputs}) == 1 and all(
        getattr(each, "placements", None) == placements_of(tensor, cuts) for tensor, each in inputs
    )


def _reads_parts_as_whole(
    op: Declaration,
    arguments: list[Any],
    inputs: Inputs,
    layouts: list[Any],
    sizes: dict[int, int],
) -> bool:
    """Whether the op accepts parts with these sizes, by axis, and its shape rule matches their dims
    as it matches those of the whole tensors."""

    def layout_of_part(tensor: CallTensor, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        dtype, gpu, *_ = layout_of(value)
        return dtype, gpu, _cut_shape(tensor.shape, tensor.dims, sizes), (0,) * value.ndim

    parts = (layout_of_part(tensor, value) for tensor, value in inputs)
    try:
        of_parts = infer(op, with_inputs(op, arguments, parts))
    except (TypeError, ValueError):
        return False
    count = len(op.inputs)
    pairs = zip(inputs, _shapes_in(layouts[:count]), _shapes_in(of_parts[:count]), strict=True)
    for (tensor, _), whole, part in pairs:
        dims = matching_dims(tensor.dims, tensor.shape, whole)
        if _without_leading_ones(part) != _without_leading_ones(_cut_shape(whole, dims, sizes)):
            return False
    return True


def _shapes_in(layouts: list[Any]) -> list[Shape]:
    return [layout[2] for of_param in layouts for layout in of_param]


def _cut_shape(shape: Shape, dims: dict[int, int], sizes: dict[int, int]) -> Shape:
    changed = {d: sizes[axis] for axis, d in dims.items() if axis in sizes}
    return tuple(changed.get(d, size) for d, size in enumerate(shape))


def _without_leading_ones(shape: Shape) -> Shape:
    return _without_leading_ones(shape[1:]) if shape and shape[0] == 1 else shape
