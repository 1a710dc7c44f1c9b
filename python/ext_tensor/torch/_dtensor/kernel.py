"""An op's kernel for DTensors. It redistributes the inputs as plan.py says, calls the op on this
rank's parts, and returns the results as DTensors."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement

from ..._declaration import Declaration, Param, Shape
from ..._torch_private import replicates_implicitly, untraced
from .._op import Op
from .._schema import Wanted, invoke, received, returned
from .._shapes import infer
from .axes import CallTensor, tensors_and_axes
from .plan import Cut, Inputs, placements_of, plan_cuts, with_inputs


def register_for_dtensors(op: Op, library: Any) -> None:
    @untraced
    def rule(_class: Any, _overload: Any, _types: Any, args: Any, keywords: Any) -> Any:
        with torch.no_grad():  # autograd has seen the call already
            return returned(op.operator, _run_sharded(op, *received(op.operator, args, keywords)))

    torch.library.register_torch_dispatch(op.operator.overload, DTensor, rule, lib=library)


def _run_sharded(op: Op, arguments: list[Any], wanted: Wanted) -> list[Any]:
    declaration = op.declaration
    by_param = [param.entries(value) for param, value in zip(op.inputs, arguments, strict=False)]
    mesh = _mesh_of(declaration, by_param)
    layouts = infer(declaration, arguments)  # so a bad call fails alike on every rank
    shapes = [[tuple(getattr(each, "shape", ())) for each in given] for given in by_param]
    tensors, axes = tensors_and_axes(declaration, shapes, layouts)
    values = [each for given in by_param for each in given]
    inputs = list(zip(tensors, values, strict=False))

    cuts = plan_cuts(declaration, arguments, inputs, layouts, axes, mesh.shape)
    parts = _local_parts(inputs, cuts, mesh)
    if mesh.get_coordinate() is None:  # this rank is outside the mesh, so it holds nothing
        results = _empty_results(op, layouts, mesh)
    else:
        results = invoke(op.operator, with_inputs(declaration, arguments, iter(parts)), wanted)
    for (tensor, value), part in zip(inputs, parts, strict=True):
        if tensor.param.mutated:
            _write_back(value, part, placements_of(tensor, cuts))

    outputs = iter(tensors[len(inputs) :])
    return [
        _as_dtensors(param, result, of_param, outputs, cuts, mesh)
        for param, result, of_param in zip(
            op.outputs, results, layouts[len(op.inputs) :], strict=True
        )
    ]


def _mesh_of(op: Declaration, by_param: list[list[Any]]) -> Any:
    """The mesh of a call's DTensors, after checking that its other tensors can go with them."""
    tensors = [
        (param, each)
        for param, given in zip(op.inputs, by_param, strict=True)
        for each in given
        if isinstance(each, Tensor)
    ]
    first, mesh = next((p, each.device_mesh) for p, each in tensors if isinstance(each, DTensor))
    for param, each in tensors:
        if isinstance(each, DTensor):
            if each.device_mesh != mesh:
                raise ValueError(
                    f"{op.name}: {param.name} and {first.name} are on different meshes"
                )
        elif param.mutated or (_lacks_placement(each) and not replicates_implicitly(DTensor)):
            raise TypeError(
                f"{op.name}: {first.name} is a DTensor, but {param.name} is a plain tensor, which "
                "may be a shard or a whole; say which with DTensor.from_local or distribute_tensor"
            )
    return mesh


def _lacks_placement(value: Any) -> bool:
    """Whether a value is a plain tensor, and so might be either a shard or a whole.

    One that has a single element, perhaps expanded, does not count, as any part of it is the same.
    A backward passes such tensors for a gradient of zero, and for an input that is not read.
    """
    if not isinstance(value, Tensor) or isinstance(value, DTensor):
        return False
    dims = zip(value.shape, value.stride(), strict=True)
    return not all(step == 0 or size == 1 for size, step in dims)


def _local_parts(inputs: Inputs, cuts: list[Cut | None], mesh: Any) -> list[Any]:
    """This rank's part of each input, once that has the placements which the cuts ask for."""
    parts, sizes = [], dict[int, int]()
    for tensor, value in inputs:
        if _lacks_placement(value):  # which _mesh_of allows only under implicit_replication()
            value = DTensor.from_local(value, mesh)
        if isinstance(value, DTensor):
            placements = placements_of(tensor, cuts)
            if value.placements != placements:
                # Some releases of PyTorch would otherwise detach it in place, which fails.
                detached: Any = value.detach()
                value = detached.redistribute(placements=placements)
            value = value.to_local()
            sizes |= {axis: value.shape[d] for axis, d in tensor.dims.items() if d < value.ndim}
        parts.append(value)
    for i, (tensor, value) in enumerate(inputs):
        if parts[i] is value:  # a number, or one expanded element, so any part of it will do
            for axis in tensor.dims.keys() & sizes.keys():
                parts[i] = parts[i].narrow(tensor.dims[axis], 0, sizes[axis])
    return parts


def _empty_results(op: Op, layouts: list[Any], mesh: Any) -> list[Any]:
    """The results on a rank that is outside the mesh: empty tensors of the right dtypes."""

    def empty(layout: Any) -> Tensor | None:
        return layout and torch.empty(0, dtype=getattr(torch, layout[0]), device=mesh.device_type)

    pairs = zip(op.outputs, layouts[len(op.inputs) :], strict=True)
    return [list(map(empty, each)) if param.is_list else empty(each[0]) for param, each in pairs]


def _write_back(whole: DTensor, part: Tensor, placements: tuple[Placement, ...]) -> None:
    """Makes a `mut` input hold what the op wrote to `part`, which has these placements."""
    if whole.placements != placements:  # so the op wrote a copy
        written = DTensor.from_local(
            part, whole.device_mesh, placements, shape=whole.shape, stride=whole.stride()
        )
        if any(each.is_partial() for each in whole.placements):  # redistribute can't make those
            whole.copy_(written)
        else:  # copy_ refuses a sharded dim of size 1
            whole.to_local().copy_(written.redistribute(placements=whole.placements).to_local())
    torch.autograd.graph.increment_version(whole)


def _as_dtensors(
    param: Param,
    result: Any,
    layouts: list[Any],
    tensors: Iterator[CallTensor],
    cuts: list[Cut | None],
    mesh: Any,
) -> Any:
    """An output as DTensors, from this rank's parts of it."""
    joined: list[DTensor | None] = []
    for layout, part in zip(layouts, result if param.is_list else [result], strict=False):
        tensor = next(tensors) if layout else None
        if tensor is None or part is None:
            joined.append(None)
        elif not any(cuts) and mesh.get_coordinate() is not None:
            joined.append(DTensor.from_local(part, mesh))
        else:
            shape, strides = torch.Size(tensor.shape), layout[3]
            part = _with_stride_order(part, strides)
            joined.append(
                DTensor.from_local(
                    part, mesh, placements_of(tensor, cuts), shape=shape, stride=strides
                )
            )
    return joined if param.is_list else joined[0]


def _with_stride_order(part: Tensor, strides: Shape) -> Tensor:
    """The part, with its dims in the order in memory that `strides` gives, as a DTensor's views
    rely on that."""
    order = sorted(range(part.ndim), key=lambda d: -strides[d]) if part.ndim == len(strides) else []
    if not order or part.permute(order).is_contiguous():
        return part
    return torch.empty_permuted(part.shape, order, dtype=part.dtype, device=part.device).copy_(part)
