"""The op `f_grad` as the transpose of f's derivative. Its declaration says what is kept for it.

The derivative is a primitive that can only be transposed, which is all that reverse mode asks.
Unlike with jax.custom_vjp, vmap batches an op before it is differentiated, so the gradient of a
shared weight is summed in the kernel.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, compress
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._declaration import Param
from .._gradients import refusal_of_backward
from ._op import Op
from ._plan import Buffer, Plan, Values, is_array, is_operand, plan_for
from ._primitive import apply

Entry = tuple[str, int]  # a param's name, and a place in its list

derivative_p = Primitive("ext_tensor_derivative")
derivative_p.multiple_results = True


class Derivative(NamedTuple):
    """It takes the arrays that are kept, and then a tangent for each tracked entry. It gives one
    for each of the forward's inexact results."""

    forward: Plan
    tracked: tuple[Entry, ...]
    avals: tuple[Any, ...]
    backward: Plan | None  # None if there is a refusal

    def __repr__(self) -> str:
        return repr(self.forward)


def _is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _by_name(params: Sequence[Param], values: Values) -> dict[str, Sequence[Any]]:
    return {param.name: value for param, value in zip(params, values, strict=True)}


def _refusal(op: Op, tracked: Sequence[Entry]) -> str | None:
    gradient = op.gradient.declaration if op.gradient else None
    remedy = "pass it through jax.lax.stop_gradient"
    return refusal_of_backward(op.declaration, gradient, [name for name, _ in tracked], remedy)


def jvp(primals: Sequence[Any], tangents: Sequence[Any], *, plan: Plan) -> tuple[Any, Any]:
    tracked = {
        (param.name, k): tangent
        for (param, k, buffer), tangent in zip(plan.operands, tangents, strict=True)
        if not isinstance(tangent, ad.Zero) and _is_inexact(buffer) and not param.shape_only
    }
    arguments = plan.with_operands(map(jnp.asarray, primals))
    gradient = plan.op.gradient if tracked and not _refusal(plan.op, list(tracked)) else None
    # The gradient may read an output that the caller skips.
    forward, results = apply(
        plan.op, arguments, [True] * len(plan.outputs) if gradient else plan.wanted
    )

    moved = [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results]
    inexact = [i for i, each in enumerate(results) if _is_inexact(each)]
    if tracked and inexact:
        values = _by_name(plan.op.declaration.params, arguments + forward.with_results(results))
        backward, kept = _plan_backward(gradient, values, list(tracked)) if gradient else (None, [])
        of = Derivative(forward, tuple(tracked), tuple(moved[i].aval for i in inexact), backward)
        for i, each in zip(
            inexact, derivative_p.bind(*kept, *tracked.values(), of=of), strict=True
        ):
            moved[i] = each
    if not gradient:
        return results, moved
    wanted = list(chain.from_iterable(plan.wanted))
    return list(compress(results, wanted)), list(compress(moved, wanted))


def _plan_backward(
    gradient: Op, values: dict[str, Sequence[Any]], tracked: list[Entry]
) -> tuple[Plan, list[Any]]:
    """Takes the forward's values, and also gives the arrays among them that must be kept."""
    wanted: dict[str, bool | list[bool]] = {}
    for param in gradient.declaration.outputs:
        name = param.name.removesuffix("_grad")
        entries = [(name, k) in tracked for k in range(len(values[name]))]
        wanted[param.name] = not param.optional or (any(entries) and entries)

    def is_read(param: Param, entry: int) -> bool:
        if param.read_if:
            choices = values[param.read_if]
            choice = choices[entry if len(choices) > 1 else 0]
            return choice.lower() in map(str.lower, param.readers)
        return any(map(wanted.get, param.readers)) if param.readers else not param.shape_only

    def entries_of(param: Param) -> Iterator[Any]:
        is_cotangent = param.name not in values
        for k, each in enumerate(values[param.name.removesuffix("_grad" * is_cotangent)]):
            if is_array(each) and (is_cotangent or not is_read(param, k)):
                each = Buffer(each.shape, str(each.dtype), is_read(param, k))
            yield each

    arguments = [list(entries_of(param)) for param in gradient.declaration.arguments]
    kept = list(filter(is_array, chain.from_iterable(arguments)))
    return plan_for(gradient, arguments, list(wanted.values())), kept


def _conjugate(array: Any) -> Any:
    """A complex cotangent in JAX is the conjugate of PyTorch's, which ops follow."""
    return jnp.conj(array) if jnp.iscomplexobj(array) else jnp.asarray(array)


def _transpose(cotangents: Sequence[Any], *operands: Any, of: Derivative) -> list[Any]:
    if all(isinstance(each, ad.Zero) for each in cotangents):
        return [None] * len(operands)
    if of.backward is None:
        _refuse(of=of)
    op, gradient = of.forward.op.declaration, of.backward.op.declaration
    given = (_conjugate(ad.instantiate_zeros(each)) for each in cotangents)
    of_results = of.forward.with_results(
        next(given) if _is_inexact(each) else jnp.zeros(each.shape, each.dtype_in_jax)
        for each in of.forward.results
    )
    sources = {
        f"{name}_grad": iter(each) for name, each in _by_name(op.outputs, of_results).items()
    }
    kept = map(jnp.asarray, operands)
    arguments = [
        [next(sources.get(param.name, kept)) if is_operand(each) else each for each in value]
        for param, value in zip(gradient.arguments, of.backward.arguments, strict=True)
    ]
    plan, results = apply(of.backward.op, arguments, of.backward.wanted)
    gradients = _by_name(gradient.outputs, plan.with_results(results))
    tracked = [_conjugate(gradients[f"{name}_grad"][k]) for name, k in of.tracked]
    return [None] * (len(operands) - len(tracked)) + tracked


def _refuse(*_: Any, of: Derivative) -> NoReturn:
    name = of.forward.op.declaration.name
    raise RuntimeError(
        _refusal(of.forward.op, of.tracked)
        or f"{name} has no forward-mode or second derivative; use jax.grad, jax.vjp or jax.jacrev"
    )


derivative_p.def_abstract_eval(lambda *_, of: of.avals)
ad.primitive_transposes[derivative_p] = _transpose
derivative_p.def_impl(_refuse)
mlir.register_lowering(derivative_p, _refuse)
ad.primitive_jvps[derivative_p] = batching.primitive_batchers[derivative_p] = _refuse
