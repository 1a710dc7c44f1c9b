"""Under autocast, floats that an op needs in one dtype go to the widest of them.

In an op with EXT_OP_ROWWISE only the activations have a say, so that a float32 weight does not make
a bfloat16 model's results float32.
"""

from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from .._adapters import dtype_name
from .._declaration import Declaration, Param
from .._torch_private import without_autocast
from ._op import Op
from ._schema import Wanted, invoke

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def run(op: Op, arguments: list[Any], wanted: Wanted) -> list[Any]:
    with without_autocast():
        return invoke(op.operator, harmonized(op.declaration, arguments), wanted)


def _may_change(op: Declaration, param: Param, value: Any) -> bool:
    """Not if the declaration takes it as it is, whatever the others are."""
    if not isinstance(value, Tensor) or value.dtype not in _FLOATS:
        return False
    is_scalar = op.pointwise and value.ndim == 0 and value.is_cpu and value.dtype == torch.float32
    return (param.mutated or not is_scalar) and dtype_name(value.dtype) not in param.dtypes


def _holding(dtypes: list[torch.dtype], allowed: list[str]) -> torch.dtype:
    """The narrowest allowed float that holds them all. With none, the call will say so."""
    widest = reduce(torch.promote_types, dtypes)
    holders = [each for each in _FLOATS if torch.promote_types(each, widest) == each]
    return next((each for each in holders if dtype_name(each) in allowed), widest)


def _deciding(op: Declaration, floats: list[tuple[Param, Tensor]]) -> list[Tensor]:
    """Of the tensors that must share a dtype, those that it must be wide enough for."""
    everyone = [tensor for _, tensor in floats]
    if not op.rowwise:
        return everyone
    if written := [tensor for param, tensor in floats if param.mutated]:
        return written
    if op.pointwise:
        rank = max(tensor.ndim for tensor in everyone)
        return [tensor for tensor in everyone if tensor.ndim == rank]
    per_element = [x for p, x in floats if p.has_samples and len(p.dims) > 1 and not p.broadcast]
    return per_element or everyone


def harmonized(op: Declaration, arguments: list[Any], sample: list[Any] | None = None) -> list[Any]:
    """The arguments, cast. Under vmap, each is cast as it would be in one `sample`."""
    sample = sample or arguments
    met: dict[str, list[tuple[Param, Tensor]]] = {}  # by type variable, or else by input
    for param, value in zip(op.inputs, sample, strict=False):
        floats = [(param, each) for each in param.entries(value) if _may_change(op, param, each)]
        met.setdefault(param.type_variable or "." + param.name, []).extend(floats)

    def cast(param: Param, value: Any, in_sample: Any) -> Any:
        if param.mutated or not _may_change(op, param, in_sample):
            return value
        variable = param.type_variable
        allowed = op.types[variable] if variable else param.dtypes
        deciding = _deciding(op, met[variable or "." + param.name])
        return value.to(_holding([each.dtype for each in deciding], allowed))

    inputs = [
        list(map(partial(cast, param), value, in_sample))
        if param.is_list and value
        else cast(param, value, in_sample)
        for param, value, in_sample in zip(op.inputs, arguments, sample, strict=False)
    ]
    return inputs + arguments[len(inputs) :]
