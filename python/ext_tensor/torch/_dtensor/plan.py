"""Plans how a call on DTensors is cut into a part for each rank.

For each dim of the mesh, one of the call's axes (see _axes.py) is chosen, along which an input is
sharded already; or none. A tensor that has that axis is then sharded along it. Of those that lack
it, an input is replicated, and a gradient is a partial sum. A gradient op is planned as any other.
Only what all ranks know may decide anything here, or they would wait in different collectives.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..._declaration import Declaration, Shape
from .._shapes import infer, layout_of
from .axes import Entry, matching_dims

Inputs = list[tuple[Entry, Any]]  # each with its tensor or number


class Cut(NamedTuple):
    """What a dim of the mesh shards."""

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
    """By dim of the mesh. `layouts` is what `infer` made of the arguments."""
    cuts = [_choose_cut(inputs, axes, mesh_dim) for mesh_dim in range(len(mesh_shape))]
    is_sound = _suits_every_rank(op, arguments, inputs, layouts, cuts, mesh_shape)
    return cuts if is_sound else [None] * len(cuts)


def with_inputs(op: Declaration, arguments: list[Any], entries: Iterator[Any]) -> list[Any]:
    inputs = [
        p.map(lambda _: next(entries), each) for p, each in zip(op.inputs, arguments, strict=False)
    ]
    return inputs + arguments[len(inputs) :]


def _choose_cut(inputs: Inputs, axes: set[int], mesh_dim: int) -> Cut | None:
    """Follows what is written in place, or else the largest input, so that the least is moved."""
    sharded = [(entry, each) for entry, each in inputs if isinstance(each, DTensor)]
    written = [(entry, each) for entry, each in sharded if entry.param.mutated]
    for entry, tensor in written or sorted(sharded, key=lambda pair: -pair[1].numel()):
        placement = tensor.placements[mesh_dim]
        for axis in axes & entry.dims.keys():
            if hasattr(placement, "dim") and placement.dim % tensor.ndim == entry.dims[axis]:
                return Cut(axis, placement)
    return None


def placements_of(entry: Entry, cuts: list[Cut | None]) -> tuple[Placement, ...]:
    def placement(cut: Cut | None) -> Placement:
        if cut and cut.axis in entry.dims:
            return Shard(entry.dims[cut.axis]) if type(cut.placement) is Shard else cut.placement
        return Partial() if cut and entry.param.kind == "output" else Replicate()

    return tuple(map(placement, cuts))


def _part_sizes(size: int, ranks: int) -> list[int]:
    """The different sizes that ranks get. The last may have fewer, or none."""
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
            having = [(entry, each) for entry, each in inputs if cut.axis in entry.dims]
            if type(cut.placement) is not Shard and not _are_laid_out_alike(having, cuts):
                return False
            whole = [entry.shape[entry.dims[cut.axis]] for entry, _ in having[:1]]
            sizes[cut.axis] = [n for m in sizes.get(cut.axis, whole) for n in _part_sizes(m, ranks)]
    return not sizes or all(
        _is_lined_up_alike(op, arguments, inputs, layouts, dict(zip(sizes, each, strict=True)))
        for each in product(*sizes.values())
    )


def _are_laid_out_alike(inputs: Inputs, cuts: list[Cut | None]) -> bool:
    """Whether no input has to be moved. FSDP on top of tensor parallelism interleaves its shards,
    and we can work on such shards, but can't bring another tensor into that layout."""
    return len({len(entry.shape) for entry, _ in inputs}) == 1 and all(
        getattr(each, "placements", None) == placements_of(entry, cuts) for entry, each in inputs
    )


def _is_lined_up_alike(
    op: Declaration,
    arguments: list[Any],
    inputs: Inputs,
    layouts: list[Any],
    sizes: dict[int, int],
) -> bool:
    """Whether a call on parts of those sizes, by axis, sees its inputs as parts of the whole's."""

    def layout_of_part(entry: Entry, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        dtype, gpu, *_ = layout_of(value)
        return dtype, gpu, _cut_shape(entry.shape, entry.dims, sizes), (0,) * value.ndim

    parts = (layout_of_part(entry, value) for entry, value in inputs)
    try:
        of_parts = infer(op, with_inputs(op, arguments, parts))
    except (TypeError, ValueError):
        return False
    count = len(op.inputs)
    pairs = zip(inputs, _shapes_in(layouts[:count]), _shapes_in(of_parts[:count]), strict=True)
    for (entry, _), whole, part in pairs:
        dims = matching_dims(entry.dims, entry.shape, whole)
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
