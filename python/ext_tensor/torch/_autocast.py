"""Under autocast, floats that an op needs in one dtype go to the widest of them."""

from functools import reduce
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
        return invoke(op.operator, widened(op.declaration, arguments), wanted)


def _may_change(op: Declaration, param: Param, value: Any) -> bool:
    """Not if the declaration takes it as it is, whatever the others are."""
    if not isinstance(value, Tensor) or value.dtype not in _FLOATS:
        return False
    is_scalar = op.pointwise and value.ndim == 0 and value.is_cpu and value.dtype == torch.float32
    return not is_scalar and dtype_name(value.dtype) not in param.dtypes


def _holding(dtypes: list[torch.dtype], allowed: list[str]) -> torch.dtype:
    """The narrowest allowed float that holds them all. With none, the call will say so."""
    widest = reduce(torch.promote_types, dtypes)
    holders = [each for each in _FLOATS if torch.promote_types(each, widest) == each]
    return next((each for each in holders if dtype_name(each) in allowed), widest)


def widened(op: Declaration, arguments: list[Any]) -> list[Any]:
    met: dict[str, list[torch.dtype]] = {}  # by type variable, or else by input
    for param, value in zip(op.inputs, arguments, strict=False):
        dtypes = [each.dtype for each in param.entries(value) if _may_change(op, param, each)]
        met.setdefault(param.type_variable or "." + param.name, []).extend(dtypes)

    def cast(param: Param, value: Any) -> Any:
        if param.mutated or not _may_change(op, param, value):
            return value
        variable = param.type_variable
        allowed = op.types[variable] if variable else param.dtypes
        return value.to(_holding(met[variable or "." + param.name], allowed))

    inputs = [
        param.map(lambda each, param=param: cast(param, each), value)  # type: ignore[misc]
        for param, value in zip(op.inputs, arguments, strict=False)
    ]
    return inputs + arguments[len(inputs) :]
