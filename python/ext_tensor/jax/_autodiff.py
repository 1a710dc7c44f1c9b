"""The op `f_grad` as the transpose of f's derivative. Its declaration says what is kept for it.

The derivative is a primitive that can only be transposed, which is all that reverse mode asks.
Unlike with jax.custom_vjp, vmap batches an op before it is differentiated, so the gradient of a
shared weight is summed in the kernel.
"""

from collections.abc import Sequence
from itertools import chain, compress
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .. import _backward
from .._declaration import Param
from ._buffer import Buffer
from ._plan import Number, Plan, Values, is_operand
from ._primitive import apply

derivative_p = Primitive("ext_tensor_derivative")
derivative_p.multiple_results = True


class Derivative(NamedTuple):
    """It takes the arrays that are kept, and then a tangent for each tracked entry. It gives one
    for each result that `moves`."""

    forward: Plan
    backward: _backward.Plan
    moves: tuple[bool, ...]  # by entry of the outputs
    avals: tuple[Any, ...]

    def __repr__(self) -> str:
        return repr(self.forward)


def _is_inexact(array: Any) -> bool:
    return array is not None and jnp.issubdtype(array.dtype, jnp.inexact)


def _as_in_python(params: Sequence[Param], values: Values) -> list[Any]:
    pairs = zip(params, values, strict=True)
    return [list(value) if param.is_list else value[0] if value else None for param, value in pairs]


def _entries(plan: Plan, values: Values) -> tuple[list[Any], tuple[int, ...]]:
    """Values for the arguments and the outputs, as the planner counts them."""
    params = plan.op.declaration.params
    lists = [i for i, param in enumerate(params) if param.is_list]
    return _backward.spread(_as_in_python(params, values), lists)


def jvp(primals: Sequence[Any], tangents: Sequence[Any], *, plan: Plan) -> tuple[Any, Any]:
    op = plan.op.declaration
    tangents = [
        _tangent_of(plan, *operand, tangent)
        for operand, tangent in zip(plan.operands, tangents, strict=True)
    ]
    arguments = plan.with_operands(map(jnp.asarray, primals))
    if all(tangent is None for tangent in tangents):
        results = apply(plan.op, arguments, plan.wanted)[1]
        return results, [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results]
    # The gradient may read an output that the caller skips.
    has_gradient = plan.op.planner.gradient is not None
    forward, results = apply(
        plan.op, arguments, [True] * len(op.outputs) if has_gradient else plan.wanted
    )

    described, lengths = _entries(plan, [*forward.arguments, *forward.outputs])
    arrays, _ = _entries(plan, arguments + forward.with_results(results))
    moved_by, _ = _entries(plan, [*plan.with_operands(tangents), *forward.outputs])
    needs = tuple(is_operand(x) and t is not None for x, t in zip(described, moved_by, strict=True))
    backward = plan.op.planner.plan(described, lengths, needs)

    outputs = list(chain.from_iterable(forward.outputs))
    moves = [_is_inexact(y) and i not in backward.constant for i, y in enumerate(outputs)]
    written = forward.results[len(list(filter(None, outputs))) :]  # the `mut` inputs' new values
    moving = [*compress(moves, outputs), *map(_is_inexact, written)]
    moved = [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results]
    if any(moving):
        kept = [arrays[at] for at in _kept_arrays(backward, described)]
        of = Derivative(
            forward, backward, tuple(moves), tuple(z.aval for z in compress(moved, moving))
        )
        found = iter(derivative_p.bind(*kept, *[moved_by[at] for at in backward.tracked], of=of))
        moved = [next(found) if flag else zero for flag, zero in zip(moving, moved, strict=True)]
    if not has_gradient:
        return results, moved
    wanted = list(chain.from_iterable(plan.wanted))
    return list(compress(results, wanted)), list(compress(moved, wanted))


def _tangent_of(plan: Plan, param: Param, operand: Buffer | Number, tangent: Any) -> Any:
    """None if no gradient is to flow into the operand."""
    if isinstance(tangent, ad.Zero) or param.shape_only or not _is_inexact(tangent):
        return None
    if isinstance(operand, Number):
        raise TypeError(
            f"{plan.op.declaration.name}: {param.name} is an attribute, which can't have a "
            "gradient; pass it through jax.lax.stop_gradient, or declare it as an input of the op"
        )
    return tangent


def _kept_arrays(backward: _backward.Plan, described: list[Any]) -> list[int]:
    return backward.read + [at for at in backward.plain if is_operand(described[at])]


def _conjugate(array: Any) -> Any:
    """A complex cotangent in JAX is the conjugate of PyTorch's, which ops follow."""
    return jnp.conj(array) if jnp.iscomplexobj(array) else jnp.asarray(array)


def _transpose(cotangents: Sequence[Any], *operands: Any, of: Derivative) -> list[Any]:
    forward, backward = of.forward, of.backward
    given = [None if isinstance(each, ad.Zero) else _conjugate(each) for each in cotangents]
    if any(each is not None for each in given[sum(of.moves) :]):
        _refuse(of=of)  # it is that of a `mut` input
    rest = iter(given)
    incoming = [next(rest) if moves else None for moves in of.moves]

    entries, _ = _entries(forward, [*forward.arguments, *forward.outputs])
    for at, array in zip(_kept_arrays(backward, entries), operands, strict=False):
        entries[at] = jnp.asarray(array)
    for at in backward.unread:
        entries[at] = entries[at]._replace(is_read=False)

    def zeros(index: int) -> Any:
        output = list(chain.from_iterable(forward.outputs))[index]
        return jnp.zeros(output.shape, output.dtype_in_jax)

    def call(arguments: list[Any]) -> list[Any]:
        assert forward.op.gradient
        op = forward.op.gradient.declaration
        values = [param.entries(x) for param, x in zip(op.arguments, arguments, strict=True)]
        plan, results = apply(forward.op.gradient, values, backward.wanted)
        return _as_in_python(op.outputs, plan.with_results(results))

    found = backward.gradients(entries, incoming, zeros, call)
    tracked = [None if found[at] is None else _conjugate(found[at]) for at in backward.tracked]
    return [None] * (len(operands) - len(tracked)) + tracked


def _refuse(*_: Any, of: Derivative) -> NoReturn:
    planner = of.forward.op.planner
    raise RuntimeError(
        planner.refusal([])
        or f"{planner.op.name} has no forward-mode or second derivative; use jax.grad, jax.vjp or "
        "jax.jacrev"
    )


derivative_p.def_abstract_eval(lambda *_, of: of.avals)
ad.primitive_transposes[derivative_p] = _transpose
derivative_p.def_impl(_refuse)
mlir.register_lowering(derivative_p, _refuse)
ad.primitive_jvps[derivative_p] = batching.primitive_batchers[derivative_p] = _refuse
