"""Reverse-mode differentiation, with the op `f_grad` as the backward of `f`.

JAX computes a gradient in two steps. It first applies each primitive's JVP rule, which gives a
linear map from input tangents to output tangents. It then transposes that map. An op has no such
linear map, only its transpose, which is `f_grad`. So `jvp` here emits a placeholder primitive,
`derivative_p`, which can't be evaluated, and whose transpose rule calls `f_grad`.

jax.custom_vjp would be simpler. But this way, vmap batches an op before it is differentiated, so
the gradient of a shared weight is summed within the kernel.

_backward.py decides what is kept for `f_grad`. It sees a call as one flat list of "entries": the
arguments and then the results, with each list spread out.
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
    """The parameter of `derivative_p`.

    That primitive takes the arrays that are kept for `f_grad`, and then a tangent for each input
    that needs a gradient. It gives a tangent for each result that can have one.
    """

    forward: Plan
    backward: _backward.Plan
    has_tangent: tuple[bool, ...]  # by entry of the outputs
    avals: tuple[Any, ...]  # the abstract values of the tangents that it gives

    def __repr__(self) -> str:
        return repr(self.forward)


def _is_float_or_complex(array: Any) -> bool:
    return array is not None and jnp.issubdtype(array.dtype, jnp.inexact)


def _as_python_arguments(params: Sequence[Param], values: Values) -> list[Any]:
    """From a sequence of entries for each param, to a list, a single value or None."""
    pairs = zip(params, values, strict=True)
    return [list(value) if param.is_list else value[0] if value else None for param, value in pairs]


def _flat_entries(plan: Plan, values: Values) -> tuple[list[Any], tuple[int, ...]]:
    """The entries of all arguments and outputs as one list, and the length of each list param."""
    params = plan.op.declaration.params
    lists = [i for i, param in enumerate(params) if param.is_list]
    return _backward.spread(_as_python_arguments(params, values), lists)


def jvp(primals: Sequence[Any], tangents: Sequence[Any], *, plan: Plan) -> tuple[Any, Any]:
    """The JVP rule of `call_p`: gives the op's results, and their tangents from `derivative_p`."""
    op = plan.op.declaration
    tangents = [
        _tangent_of(plan, *operand, tangent)
        for operand, tangent in zip(plan.operands, tangents, strict=True)
    ]
    arguments = plan.with_operands(map(jnp.asarray, primals))
    if all(tangent is None for tangent in tangents):
        results = apply(plan.op, arguments, plan.wanted)[1]
        return results, [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results]
    # The gradient may read an output that the caller skips, so all of them are computed.
    has_gradient = plan.op.planner.gradient is not None
    forward, results = apply(
        plan.op, arguments, [True] * len(op.outputs) if has_gradient else plan.wanted
    )

    described, lengths = _flat_entries(plan, [*forward.arguments, *forward.outputs])
    arrays, _ = _flat_entries(plan, arguments + forward.with_results(results))
    entry_tangents, _ = _flat_entries(plan, [*plan.with_operands(tangents), *forward.outputs])
    needs = tuple(
        is_operand(x) and t is not None for x, t in zip(described, entry_tangents, strict=True)
    )
    backward = plan.op.planner.plan(described, lengths, needs)

    outputs = list(chain.from_iterable(forward.outputs))
    has_tangent = [
        _is_float_or_complex(y) and i not in backward.constant for i, y in enumerate(outputs)
    ]
    written = forward.results[len(list(filter(None, outputs))) :]  # the `mut` inputs' new values
    result_has_tangent = [*compress(has_tangent, outputs), *map(_is_float_or_complex, written)]
    result_tangents = [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results]
    if any(result_has_tangent):
        kept = [arrays[at] for at in _kept_arrays(backward, described)]
        of = Derivative(
            forward,
            backward,
            tuple(has_tangent),
            tuple(z.aval for z in compress(result_tangents, result_has_tangent)),
        )
        found = iter(
            derivative_p.bind(*kept, *[entry_tangents[at] for at in backward.tracked], of=of)
        )
        result_tangents = [
            next(found) if flag else zero
            for flag, zero in zip(result_has_tangent, result_tangents, strict=True)
        ]
    if not has_gradient:
        return results, result_tangents
    wanted = list(chain.from_iterable(plan.wanted))
    return list(compress(results, wanted)), list(compress(result_tangents, wanted))


def _tangent_of(plan: Plan, param: Param, operand: Buffer | Number, tangent: Any) -> Any:
    """The tangent, or None if the operand is to get no gradient."""
    if isinstance(tangent, ad.Zero) or param.shape_only or not _is_float_or_complex(tangent):
        return None
    if isinstance(operand, Number):
        raise TypeError(
            f"{plan.op.declaration.name}: {param.name} is an attribute, which can't have a "
            "gradient; pass it through jax.lax.stop_gradient, or declare it as an input of the op"
        )
    return tangent


def _kept_arrays(backward: _backward.Plan, described: list[Any]) -> list[int]:
    """The positions of the entries whose arrays the backward needs."""
    return backward.read + [at for at in backward.plain if is_operand(described[at])]


def _conjugate(array: Any) -> Any:
    """A complex cotangent in JAX is the conjugate of PyTorch's, which ops follow."""
    return jnp.conj(array) if jnp.iscomplexobj(array) else jnp.asarray(array)


def _transpose(cotangents: Sequence[Any], *operands: Any, of: Derivative) -> list[Any]:
    """The transpose rule of `derivative_p`: calls `f_grad` on the results' cotangents."""
    forward, backward = of.forward, of.backward
    given = [None if isinstance(each, ad.Zero) else _conjugate(each) for each in cotangents]
    if any(each is not None for each in given[sum(of.has_tangent) :]):
        _refuse(of=of)  # the loss depends on a `mut` input's new value, which has no gradient
    rest = iter(given)
    incoming = [next(rest) if has_tangent else None for has_tangent in of.has_tangent]

    entries, _ = _flat_entries(forward, [*forward.arguments, *forward.outputs])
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
        return _as_python_arguments(op.outputs, plan.with_results(results))

    found = backward.gradients(entries, incoming, zeros, call)
    tracked = [None if found[at] is None else _conjugate(found[at]) for at in backward.tracked]
    return [None] * (len(operands) - len(tracked)) + tracked


def _refuse(*_: Any, of: Derivative) -> NoReturn:
    """Every other rule of `derivative_p`. Only forward mode or a second derivative gets here."""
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
