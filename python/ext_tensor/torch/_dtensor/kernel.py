"""Runs an op on DTensors: it lays the inputs out as _cuts.py plans, calls the op on this rank's
parts, and gives its results as DTensors."""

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
from .axes import Entry, entries_and_axes
from .plan import Cut, Inputs, placements_of, plan_cuts, with_inputs


def register_for_dtensors(op: Op, library: Any) -> None:
    @untraced
    def rule(_class: Any, _overload: Any, _types: Any, args: Any, keywords: Any) -> Any:
        with torch.no_grad():  # autograd has seen the call already
            return returned(op.operator, _run(op, *received(op.operator, args, keywords)))

    torch.library.register_torch_dispatch(op.operator.overload, DTensor, rule, lib=library)


def _run(op: Op, arguments: list[Any], wanted: Wanted) -> list[Any]:
    declaration = op.declaration
    by_param = [param.entries(value) for param, value in zip(op.inputs, arguments, strict=False)]
    mesh = _mesh_of(declaration, by_param)
    layouts = infer(declaration, arguments)  # so a bad call fails alike on every rank
    shapes = [[tuple(getattr(each, "shape", ())) for each in given] for given in by_param]
    entries, axes = entries_and_axes(declaration, shapes, layouts)
    values = [each for given in by_param for each in given]
    inputs = list(zip(entries, values, strict=False))

    cuts = plan_cuts(declaration, arguments, inputs, layouts, axes, mesh.shape)
    parts = _local_parts(inputs, cuts, mesh)
    if mesh.get_coordinate() is None:  # this rank is outside the mesh, so it holds nothing
        results = _nothing(op, layouts, mesh)
    else:
        results = invoke(op.operator, with_inputs(declaration, arguments, iter(parts)), wanted)
    for (entry, value), part in zip(inputs, parts, strict=True):
        if entry.param.mutated:
            _write_back(value, part, placements_of(entry, cuts))

    outputs = iter(entries[len(inputs) :])
    return [
        _joined(param, result, of_param, outputs, cuts, mesh)
        for param, result, of_param in zip(
            op.outputs, results, layouts[len(op.inputs) :], strict=True
        )
    ]


def _mesh_of(op: Declaration, by_param: list[list[Any]]) -> Any:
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
        elif param.mutated or not (_is_one_value(each) or replicates_implicitly(DTensor)):
            raise TypeError(
                f"{op.name}: {first.name} is a DTensor, but {param.name} is a plain tensor, which "
                "may be a shard or a whole; say which with DTensor.from_local or distribute_tensor"
            )
    return mesh


def _is_one_value(tensor: Tensor) -> bool:
    """Whether it is one element, perhaps expanded, so that it needs no placement. A backward passes
    such tensors for a gradient of zero, and for an input that is not read."""
    return all(
        step == 0 or size == 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _local_parts(inputs: Inputs, cuts: list[Cut | None], mesh: Any) -> list[Any]:
    parts, sizes = [], dict[int, int]()
    for entry, value in inputs:
        if (
            isinstance(value, Tensor)
            and not isinstance(value, DTensor)
            and not _is_one_value(value)
        ):
            value = DTensor.from_local(value, mesh)  # under implicit_replication()
        if isinstance(value, DTensor):
            placements = placements_of(entry, cuts)
            if value.placements != placements:
                # Some releases of PyTorch would otherwise detach it in place, which fails.
                detached: Any = value.detach()
                value = detached.redistribute(placements=placements)
            value = value.to_local()
            sizes |= {axis: value.shape[d] for axis, d in entry.dims.items() if d < value.ndim}
        parts.append(value)
    for i, (entry, value) in enumerate(inputs):
        if parts[i] is value:  # it is one value throughout, so any part of it will do
            for axis in entry.dims.keys() & sizes.keys():
                parts[i] = parts[i].narrow(entry.dims[axis], 0, sizes[axis])
    return parts


def _nothing(op: Op, layouts: list[Any], mesh: Any) -> list[Any]:
    def empty(layout: Any) -> Tensor | None:
        return layout and torch.empty(0, dtype=getattr(torch, layout[0]), device=mesh.device_type)

    pairs = zip(op.outputs, layouts[len(op.inputs) :], strict=True)
    return [list(map(empty, each)) if param.is_list else empty(each[0]) for param, each in pairs]


def _write_back(whole: DTensor, part: Tensor, placements: tuple[Placement, ...]) -> None:
    if whole.placements != placements:  # so the op wrote a copy
        written = DTensor.from_local(
            part, whole.device_mesh, placements, shape=whole.shape, stride=whole.stride()
        )
        if any(each.is_partial() for each in whole.placements):  # which redistribute won't make
            whole.copy_(written)
        else:  # copy_ refuses a sharded dim of size 1
            whole.to_local().copy_(written.redistribute(placements=whole.placements).to_local())
    torch.autograd.graph.increment_version(whole)


def _joined(
    param: Param,
    result: Any,
    layouts: list[Any],
    entries: Iterator[Entry],
    cuts: list[Cut | None],
    mesh: Any,
) -> Any:
    """An output as DTensors, from this rank's parts of it."""
    joined: list[DTensor | None] = []
    for layout, part in zip(layouts, result if param.is_list else [result], strict=False):
        entry = next(entries) if layout else None
        if entry is None or part is None:
            joined.append(None)
        elif not any(cuts) and mesh.get_coordinate() is not None:
            joined.append(DTensor.from_local(part, mesh))
        else:
            shape, strides = torch.Size(entry.shape), layout[3]
            part = _in_order(part, strides)
            joined.append(
                DTensor.from_local(
                    part, mesh, placements_of(entry, cuts), shape=shape, stride=strides
                )
            )
    return joined if param.is_list else joined[0]


def _in_order(part: Tensor, strides: Shape) -> Tensor:
    """A DTensor's views rely on its parts' dims being in the order that its strides say."""
    order = sorted(range(part.ndim), key=lambda d: -strides[d]) if part.ndim == len(strides) else []
    if not order or part.permute(order).is_contiguous():
        return part
    return torch.empty_permuted(part.shape, order, dtype=part.dtype, device=part.device).copy_(part)
