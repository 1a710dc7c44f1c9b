"""Outside jit, makes a call's numbers operands, so that a new value compiles nothing."""

from functools import lru_cache
from typing import Any

import numpy as np

from ._op import Op
from ._plan import Number, Plan, Values, infer, is_operand, may_come_at_run_time


def bits_of(number: float, dtype: str) -> Any:
    """Without x64, JAX would narrow an array of 64-bit numbers."""
    return np.array([number], dtype).view(np.uint32)


def _as_number(entry: Any) -> Any:
    if isinstance(entry, float):
        return Number("float64")
    return Number("int64") if isinstance(entry, int) and -(2**63) <= entry < 2**63 else entry


@lru_cache(maxsize=1024)
def _open_params(op: Op) -> list[bool]:
    return [may_come_at_run_time(op.declaration, param) for param in op.declaration.arguments]


@lru_cache(maxsize=1024)
def _shapes_follow(op: Op, arguments: Values) -> bool:
    """Whether the shape rule does without the values of the Numbers."""
    try:
        infer(op.declaration, arguments)
    except (TypeError, ValueError):
        return False
    return True


def opened(plan: Plan, operands: tuple[Any, ...]) -> tuple[Plan, list[Any]]:
    """The same call, with a Number for each that may have one."""
    arguments = tuple(
        tuple(map(_as_number, value)) if is_open else value
        for is_open, value in zip(_open_params(plan.op), plan.arguments, strict=True)
    )
    if arguments == plan.arguments or not _shapes_follow(plan.op, arguments):
        return plan, list(operands)
    rest = iter(operands)
    arrays = [
        next(rest) if is_operand(old) else bits_of(old, new.dtype)
        for before, after in zip(plan.arguments, arguments, strict=True)
        for old, new in zip(before, after, strict=True)
        if is_operand(new)
    ]
    return Plan(plan.op, arguments, plan.outputs, repr(arguments)), arrays
