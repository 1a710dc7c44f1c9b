"""The *axes* of a call: the directions along which it can be cut into parts that are independent.

The same axis may be dim 2 of one tensor and dim 0 of another, and some tensors lack it. Take `x:
T[..., H], bias: T[H]` on shapes [B, S, H] and [H]:

    axis    -2   -1   COLUMN
    x       B    S    H
    bias              H

B and S are axes, which only x has. H is an axis only if the op treats each column alone. A tensor
that is broadcast along an axis counts as lacking it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._declaration import Declaration, Param, Shape

# The axis along a row. The others are negative: they count back from the end of `...` or, in a
# pointwise op, from the last dim.
COLUMN = 0


class CallTensor(NamedTuple):
    """A tensor of a call: an input, an output, or one entry of a list of either."""

    param: Param
    shape: Shape
    dims: dict[int, int]  # the dim that each axis is, for the axes that it has


def tensors_and_axes(
    op: Declaration, given: Sequence[Sequence[Shape]], layouts: list[Any]
) -> tuple[list[CallTensor], set[int]]:
    """The tensors of a call, inputs first and without the absent ones; and the call's axes.

    `given` has the shapes of each input's entries, and `layouts` is what `infer` made of them.
    """
    sample_ndim = _sample_ndim(op, layouts)
    inputs, reshaped = _input_tensors(op, given, layouts, sample_ndim)
    # In a pointwise op, `x_grad` has the axes of x, which a shape rule may have moved.
    lined_up = {each.param.name + "_grad": each.dims for each in inputs if op.pointwise}
    outputs = [
        CallTensor(
            param, layout[2], lined_up.get(param.name, _dims_in(op, param, layout[2], sample_ndim))
        )
        for param, of_param in zip(op.outputs, layouts[len(op.inputs) :], strict=True)
        for layout in of_param
        if layout
    ]
    axes = {axis for tensor in inputs for axis in tensor.dims} - reshaped
    for tensor in inputs + outputs:
        if _must_have_every_axis(op, tensor.param):
            axes &= tensor.dims.keys()
    if op.positional or any(param.is_open for param in op.outputs):
        axes.clear()
    return inputs + outputs, axes


def _sample_ndim(op: Declaration, layouts: list[Any]) -> int:
    """How many dims `...` stands for. A `broadcast` input may lack some."""
    for param, of_param in zip(op.inputs, layouts, strict=False):
        if param.has_samples and not param.broadcast and of_param:
            return len(of_param[0][2]) - len(param.dims) + 1
    return 0


def _input_tensors(
    op: Declaration, given: Sequence[Sequence[Shape]], layouts: list[Any], sample_ndim: int
) -> tuple[list[CallTensor], set[int]]:
    """The inputs, and the axes that can't be cut because a shape rule made them by merging or
    splitting dims."""
    tensors, reshaped = [], set[int]()
    for param, shapes, of_param in zip(op.inputs, given, layouts, strict=False):
        for shape, (_, _, seen, _) in zip(shapes, of_param, strict=True):
            dims = _dims_in(op, param, seen, sample_ndim)
            if [n for n in shape if n != 1] == [n for n in seen if n != 1]:
                dims = matching_dims(dims, seen, shape)
            else:
                reshaped |= dims.keys()
                dims = {}
            tensors.append(CallTensor(param, shape, dims))
    return tensors, reshaped


def matching_dims(dims: dict[int, int], shape: Shape, other: Shape) -> dict[int, int]:
    """Where those dims of `shape` are in `other`, which differs from it only by dims of size 1."""
    old, new = ([d for d, size in enumerate(each) if size != 1] for each in (shape, other))
    return {axis: new[old.index(d)] for axis, d in dims.items()}


def _dims_in(op: Declaration, param: Param, shape: Shape, sample_ndim: int) -> dict[int, int]:
    """Which dim of a tensor each axis is. A dim of size 1 has no axis."""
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
    """The declared dim that the op's tensors end in, if they all end in the same one."""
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
