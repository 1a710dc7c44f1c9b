"""The *axes* of a call: the directions along which its declaration lets it be cut into parts.

The same axis may be dim 2 of one tensor and dim 0 of another, and some tensors lack it. Take
`x: T[..., H], bias: T[H]` on shapes [B, S, H] and [H]. B and S are axes, which only x has. If the
op treats each column alone, H is an axis too, which both have. A tensor that is broadcast along an
axis counts as lacking it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._declaration import Declaration, Param, Shape

COLUMN = 0  # every other axis is negative, and counts back from the end of `...` or of the loop


class Entry(NamedTuple):
    """A tensor of a call: an input, an output, or one of a list of either."""

    param: Param
    shape: Shape
    dims: dict[int, int]  # by axis, for those that it has


def entries_and_axes(
    op: Declaration, given: Sequence[Sequence[Shape]], layouts: list[Any]
) -> tuple[list[Entry], set[int]]:
    """`given` has the shapes of each input's entries, and `layouts` is what `infer` made of them.
    The entries are those of the inputs and then of the outputs, less any that is absent."""
    sample_ndim = _sample_ndim(op, layouts)
    inputs, reshaped = _input_entries(op, given, layouts, sample_ndim)
    # A pointwise op's gradient is lined up as its input was, perhaps by a shape rule.
    lined_up = {each.param.name + "_grad": each.dims for each in inputs if op.pointwise}
    outputs = [
        Entry(
            param, layout[2], lined_up.get(param.name, _dims_in(op, param, layout[2], sample_ndim))
        )
        for param, of_param in zip(op.outputs, layouts[len(op.inputs) :], strict=True)
        for layout in of_param
        if layout
    ]
    axes = {axis for entry in inputs for axis in entry.dims} - reshaped
    for entry in inputs + outputs:
        if _must_have_every_axis(op, entry.param):
            axes &= entry.dims.keys()
    if op.positional or any(param.is_open for param in op.outputs):
        axes.clear()
    return inputs + outputs, axes


def _sample_ndim(op: Declaration, layouts: list[Any]) -> int:
    """How many dims `...` stands for. A `broadcast` input may lack some."""
    for param, of_param in zip(op.inputs, layouts, strict=False):
        if param.has_samples and not param.broadcast and of_param:
            return len(of_param[0][2]) - len(param.dims) + 1
    return 0


def _input_entries(
    op: Declaration, given: Sequence[Sequence[Shape]], layouts: list[Any], sample_ndim: int
) -> tuple[list[Entry], set[int]]:
    """Also gives the axes that a shape rule has made by merging or splitting dims."""
    entries, reshaped = [], set[int]()
    for param, shapes, of_param in zip(op.inputs, given, layouts, strict=False):
        for shape, (_, _, seen, _) in zip(shapes, of_param, strict=True):
            dims = _dims_in(op, param, seen, sample_ndim)
            if [n for n in shape if n != 1] == [n for n in seen if n != 1]:
                dims = matching_dims(dims, seen, shape)
            else:
                reshaped |= dims.keys()
                dims = {}
            entries.append(Entry(param, shape, dims))
    return entries, reshaped


def matching_dims(dims: dict[int, int], shape: Shape, other: Shape) -> dict[int, int]:
    """Where those dims of `shape` are in `other`, which differs from it only by dims of size 1."""
    old, new = ([d for d, size in enumerate(each) if size != 1] for each in (shape, other))
    return {axis: new[old.index(d)] for axis, d in dims.items()}


def _dims_in(op: Declaration, param: Param, shape: Shape, sample_ndim: int) -> dict[int, int]:
    ndim, dims = len(shape), {}
    if op.pointwise:
        dims = {d - ndim: d for d in range(ndim)}
    elif op.rowwise:
        if param.has_samples:
            before = param.dims.index("...")
            end = ndim - (len(param.dims) - before - 1)
            dims = {d - end: d for d in range(max(end - sample_ndim, 0), end)}
        if op.columnwise and ndim and param.dims[-1] == _column_of(op):
            dims[COLUMN] = ndim - 1
    return {axis: d for axis, d in dims.items() if shape[d] != 1}


def _column_of(op: Declaration) -> Any:
    """The declared dim that tensors end in, if there is only one."""
    ends = [param.dims[-1] for param in op.params if param.dims and param.dims[-1] != "..."]
    return ends[0] if ends and all(end == ends[0] for end in ends) else None


def _must_have_every_axis(op: Declaration, param: Param) -> bool:
    """Whether the call can be cut only along axes that this tensor has.

    That holds for what the op writes, as every part would write the whole tensor. A gradient is the
    exception, since the parts' results can be summed. It also holds for an incoming gradient, which
    would otherwise be counted once for each part.
    """
    is_gradient = param.name.endswith("_grad") and op.is_gradient
    return not is_gradient if param.kind == "output" else param.mutated or is_gradient
