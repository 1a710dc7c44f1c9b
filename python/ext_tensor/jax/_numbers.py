"""Passes a call's Python numbers at run time, so that a new value does not compile a new program.

Outside jit, JAX compiles and caches a program for each distinct Plan. With `eps=1e-5` inside the
Plan, each new eps would compile again. So it is replaced there by a Number, and is passed as an
array.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from ._op import Op
from ._plan import Number, Plan, Values, infer, is_operand, may_come_at_run_time


def bits_of(number: float, dtype: str) -> Any:
    """A 64-bit number as two uint32. Without x64, JAX would narrow an array of 64-bit numbers."""
    return np.array([number], dtype).view(np.uint32)


def _as_number(entry: Any) -> Any:
    if isinstance(entry, float):
        return Number("float64")
    return Number("int64") if isinstance(entry, int) and -(2**63) <= entry < 2**63 else entry


@lru_cache(maxsize=1024)
def _run_time_params(op: Op) -> list[bool]:
    return [may_come_at_run_time(op.declaration, param) for param in op.declaration.arguments]


@lru_cache(maxsize=1024)
def _can_infer_shapes(op: Op, arguments: Values) -> bool:
    """Whether the results' shapes can be worked out without the values of the Numbers."""
    try:
        infer(op.declaration, arguments)
    except (TypeError, ValueError):
        return False
    return True


def with_numbers_as_operands(plan: Plan, operands: tuple[Any, ...]) -> tuple[Plan, list[Any]]:
    """The same call, as a Plan and its arrays, with a Number for each number that may be one."""
    arguments = tuple(
        tuple(map(_as_number, value)) if at_run_time else value
        for at_run_time, value in zip(_run_time_params(plan.op), plan.arguments, strict=True)
    )
    if arguments == plan.arguments or not _can_infer_shapes(plan.op, arguments):
        return plan, list(operands)
    rest = iter(operands)
    arrays = [
        next(rest) if is_operand(old) else bits_of(old, new.dtype)
        for before, after in zip(plan.arguments, arguments, strict=True)
        for old, new in zip(before, after, strict=True)
        if is_operand(new)
    ]
    return Plan(plan.op, arguments, plan.outputs, repr(arguments)), arrays
