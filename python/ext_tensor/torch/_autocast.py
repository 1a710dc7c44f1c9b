"""An op under torch.autocast: float inputs that must share a dtype are cast to the widest.

In an op with EXT_OP_ROWWISE, only the activations choose that dtype. So bfloat16 rows with a
float32 weight give a bfloat16 result. docs/pytorch.md has the rules.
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


def invoke_autocast(op: Op, arguments: list[Any], wanted: Wanted) -> list[Any]:
    """The kernel for the Autocast keys: casts the arguments, and passes the call on."""
    with without_autocast():
        return invoke(op.operator, cast_arguments(op.declaration, arguments), wanted)


def _may_need_cast(op: Declaration, param: Param, value: Any) -> bool:
    """Whether a value is a float tensor that may need a cast. It needs none if the declaration
    takes it as it is, whatever the other inputs are."""
    if not isinstance(value, Tensor) or value.dtype not in _FLOATS:
        return False
    is_scalar = op.pointwise and value.ndim == 0 and value.is_cpu and value.dtype == torch.float32
    return (param.mutated or not is_scalar) and dtype_name(value.dtype) not in param.dtypes


def _narrowest_holding(dtypes: list[torch.dtype], allowed: list[str]) -> torch.dtype:
    """The narrowest allowed float that can hold all of `dtypes`. If none can, this is the widest of
    `dtypes`, which the call then refuses."""
    widest = reduce(torch.promote_types, dtypes)
    holders = [each for each in _FLOATS if torch.promote_types(each, widest) == each]
    return next((each for each in holders if dtype_name(each) in allowed), widest)


def _tensors_that_decide(op: Declaration, floats: list[tuple[Param, Tensor]]) -> list[Tensor]:
    """Of the tensors that must share a dtype, those that choose it."""
    tensors = [tensor for _, tensor in floats]
    if not op.rowwise:
        return tensors
    if written := [tensor for param, tensor in floats if param.mutated]:
        return written
    if op.pointwise:
        rank = max(tensor.ndim for tensor in tensors)
        return [tensor for tensor in tensors if tensor.ndim == rank]
    per_element = [x for p, x in floats if p.has_samples and len(p.dims) > 1 and not p.broadcast]
    return per_element or tensors


def cast_arguments(
    op: Declaration, arguments: list[Any], sample: list[Any] | None = None
) -> list[Any]:
    """The arguments after casting. Under vmap, `sample` has them without their batch dims, and is
    what the dtypes are chosen from."""
    sample = sample or arguments
    # The tensors that must share a dtype: by type variable, or else by "." and the input's name.
    groups: dict[str, list[tuple[Param, Tensor]]] = {}
    for param, value in zip(op.inputs, sample, strict=False):
        floats = [(param, each) for each in param.entries(value) if _may_need_cast(op, param, each)]
        groups.setdefault(param.type_variable or "." + param.name, []).extend(floats)

    def cast(param: Param, value: Any, in_sample: Any) -> Any:
        if param.mutated or not _may_need_cast(op, param, in_sample):
            return value
        variable = param.type_variable
        allowed = op.types[variable] if variable else param.dtypes
        deciding = _tensors_that_decide(op, groups[variable or "." + param.name])
        return value.to(_narrowest_holding([each.dtype for each in deciding], allowed))

    inputs = [
        list(map(partial(cast, param), value, in_sample))
        if param.is_list and value
        else cast(param, value, in_sample)
        for param, value, in_sample in zip(op.inputs, arguments, sample, strict=False)
    ]
    return inputs + arguments[len(inputs) :]
