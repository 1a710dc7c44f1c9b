"""A Plan describes a call without its arrays: the op, its attributes, and all shapes and dtypes.

It is the parameter of our JAX primitive, so it is hashable. Making one has the runtime check the
arguments and infer the results, with the same code as in a real call.

In this package, a param's value is always a sequence of entries: one for a single value, any number
for a list, and none if it is absent.
"""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np

from .. import _core
from .._declaration import Declaration, Param
from ._buffer import Buffer
from ._op import Op

Values = Sequence[Sequence[Any]]  # by param
Wanted = Sequence[bool | Sequence[bool]]  # by output, for all its entries or for each

_WIDER = {"int32": "int64", "uint32": "uint64", "float32": "float64", "complex64": "complex128"}
_PYTHON_TYPES = {"bool": bool, "float": float}
_MUST_BE_STATIC = "shapes may depend on it, so it can't be traced; make it a static argument of jit"


class Number(NamedTuple):
    """Stands in a Plan for a number whose value is known only at run time.

    That is an attribute, or a Python number that is given as an input. Its value comes as an array:
    a traced scalar, or the two uint32 that hold its 64 bits.
    """

    dtype: str  # float64 or int64


@dataclass(frozen=True)
class Plan:
    """One call of an op, with a description instead of each array."""

    op: Op
    arguments: Values = field(compare=False)  # with a Buffer for each tensor, and any Numbers
    outputs: Values  # a Buffer, or None for one that is absent or unwanted
    text: str  # repr(arguments), which is compared instead of them, as 0.0 == -0.0 and nan != nan

    def __repr__(self) -> str:
        return f"{self.op.library}.{self.op.declaration.name}"

    @property
    def operands(self) -> list[tuple[Param, Any]]:
        """Each Buffer or Number that takes an array, with its param."""
        arguments = zip(self.op.declaration.arguments, self.arguments, strict=True)
        return [(param, each) for param, value in arguments for each in value if is_operand(each)]

    @property
    def results(self) -> list[Buffer]:
        """The outputs, and then the new values of the `mut` inputs."""
        outputs = [each for value in self.outputs for each in value if each]
        return outputs + [each for param, each in self.operands if param.mutated]

    @property
    def wanted(self) -> list[list[bool]]:
        return [[each is not None for each in value] for value in self.outputs]

    def with_operands(self, operands: Iterable[Any]) -> list[list[Any]]:
        """The arguments, with these values put in, in order, for the entries that take an array."""
        rest = iter(operands)
        return [[next(rest) if is_operand(v) else v for v in value] for value in self.arguments]

    def with_results(self, results: Iterable[Any]) -> list[list[Any]]:
        """The outputs, with these values put in, in order, for the entries that are computed."""
        rest = iter(results)
        return [[each and next(rest) for each in value] for value in self.outputs]


# Cached, as NumPy takes as long to print a dtype as JAX does to run an op.
_dtype_name = cache(str)


def is_operand(entry: object) -> bool:
    """Whether an entry of a Plan stands for an array that the primitive is given."""
    return isinstance(entry, Number) or (isinstance(entry, Buffer) and entry.is_read)


def is_array(entry: object) -> bool:
    return isinstance(entry, (jax.Array, np.ndarray))


def wider_dtypes() -> dict[str, str]:
    """The 64-bit dtype that each 32-bit dtype may stand for.

    Without its option jax_enable_x64 ("x64"), JAX narrows every 64-bit dtype. With it, this is
    empty.
    """
    return {} if jax.dtypes.canonicalize_dtype("int64") == "int64" else _WIDER


def allowed_dtypes(op: Declaration, param: Param) -> list[str]:
    return op.types.get(param.type_variable or "", []) + param.dtypes


def _described(op: Declaration, arguments: Values) -> Values:
    """The arguments, with a Buffer for each array, or a Number if that is an attribute."""

    def buffer(param: Param, entry: Any) -> Any:
        if not (is_array(entry) or isinstance(entry, Buffer)):
            return entry
        if param.kind != "input":
            return Number("float64" if param.kind == "float" else "int64")
        dtype, allowed = _dtype_name(entry.dtype), allowed_dtypes(op, param)
        if dtype not in allowed and wider_dtypes().get(dtype) in allowed:
            dtype = wider_dtypes()[dtype]
        return Buffer(entry.shape, dtype, getattr(entry, "is_read", True))

    return tuple(
        tuple(buffer(param, each) for each in value)
        for param, value in zip(op.arguments, arguments, strict=True)
    )


class _SizeAlgebra:
    """Answers the runtime's questions about jax.export's symbolic dims; see `_core.infer`.

    Two dims match only if JAX can prove them equal.
    """

    add, sub, mul, floordiv = operator.add, operator.sub, operator.mul, operator.floordiv
    same = match = operator.eq
    larger, pin, name = jax.core.max_dim, int, str

    @staticmethod
    def pin_float(number: Any) -> float:
        if isinstance(number, Number):
            raise TypeError(_MUST_BE_STATIC)
        return float(number)


def may_come_at_run_time(op: Declaration, param: Param) -> bool:
    """Whether a param may be a Number, which it can't if a shape may depend on its value.

    For a float this says yes. Only running the shape rule tells whether that reads it: see
    `pin_float`.
    """
    if param.kind != "int":
        return param.kind == "float" or (param.kind == "input" and op.pointwise)
    terms = [term for p in op.params for dim in p.dims if not isinstance(dim, str) for term in dim]
    names = {name for _, factors in terms for name in factors}
    names |= {p.named_dim for p in op.params if p.is_list and p.named_dim}
    return not op.has_shape_rule and param.name not in names


def infer(op: Declaration, arguments: Values) -> list[list[Any]]:
    """Checks a call. Gives Buffers for each input, after the shape rule, and each output."""

    def layout(param: Param, entry: Any) -> Any:
        if isinstance(entry, Number) and not may_come_at_run_time(op, param):
            raise TypeError(f"{op.name}: {param.name}: {_MUST_BE_STATIC}")
        if isinstance(entry, Number) and param.kind != "float":
            return 1  # any value will do, as no shape depends on it
        # A trace may run on any device, so it is held to a GPU's rules, which are the stricter.
        is_tensor = isinstance(entry, Buffer)
        return (entry.dtype, 0, entry.shape, (0,) * len(entry.shape)) if is_tensor else entry

    given = tuple(
        [layout(param, each) for each in value]
        if param.is_list
        else layout(param, value[0])
        if value
        else None
        for param, value in zip(op.arguments, arguments, strict=True)
    )
    return [
        [each and Buffer(shape=each[2], dtype=each[0]) for each in layouts]
        for layouts in _core.infer(op.handle, given, _SizeAlgebra)
    ]


def plan_for(op: Op, arguments: Values, wanted: Wanted) -> Plan:
    """The Plan of a call whose arguments hold arrays. It raises what a real call would."""
    declaration = op.declaration
    arguments = _described(declaration, arguments)
    inferred = infer(declaration, arguments)[len(declaration.inputs) :]
    outputs = tuple(
        _keep_wanted(declaration, *each)
        for each in zip(declaration.outputs, inferred, wanted, strict=True)
    )
    arguments = tuple(
        tuple(each if is_operand(each) else _PYTHON_TYPES[param.kind](each) for each in value)
        if param.kind in _PYTHON_TYPES
        else value
        for param, value in zip(declaration.arguments, arguments, strict=True)
    )
    return Plan(op, arguments, outputs, repr(arguments))


def _keep_wanted(
    op: Declaration, param: Param, entries: list[Buffer | None], wanted: bool | Sequence[bool]
) -> tuple[Buffer | None, ...]:
    """One output's Buffers, with None for each that is not wanted."""
    wanted = [wanted] * len(entries) if isinstance(wanted, bool) else wanted
    if len(wanted) != len(entries):
        raise ValueError(
            f"{op.name}: out has {len(wanted)} entries for {param.name}, which has {len(entries)}"
        )
    kept = tuple(each if want else None for each, want in zip(entries, wanted, strict=True))
    if not param.optional and list(kept) != entries:
        raise ValueError(f"{op.name}: {param.name} is not optional, so it can't be skipped")
    if param.is_open and any(kept):
        raise RuntimeError(
            f"{op.name}: the size of {param.name} depends on the data, but JAX must know it before "
            "the op runs; call it outside jit, on ext_tensor.from_dlpack of each array"
        )
    return kept
