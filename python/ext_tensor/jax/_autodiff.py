"""The op `f_grad` as the transpose of f's derivative. Its declaration says what is kept for it.

The derivative itself is a primitive that can only be transposed, which is all that reverse mode
asks. Unlike jax.custom_vjp, that lets vmap batch an op before it is differentiated.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._declaration import Param
from ._op import Op
from ._plan import Buffer, Plan, is_array, is_operand, plan_for, unread
from ._primitive import apply, call_p

derivative_p = Primitive("ext_tensor_derivative")
derivative_p.multiple_results = True

Entry = tuple[str, int]  # a param's name, and a place in its list


class Derivative(NamedTuple):
    """Its operands are the arrays that are kept, and then a tangent for each tracked entry."""

    forward: Plan
    tracked: tuple[Entry, ...]
    avals: tuple[Any, ...]  # of the forward's inexact results
    backward: Plan | None = None  # if there is none, `refusal` says why
    refusal: str = ""

    def __repr__(self) -> str:
        return repr(self.forward)


def _is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _zero_like(array: Any) -> ad.Zero:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def _by_name(params: Sequence[Param], values: Sequence[Any], ending: str = "") -> dict[str, Any]:
    return {param.name + ending: value for param, value in zip(params, values, strict=False)}


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, plan: Plan) -> tuple[Any, Any]:
    op = plan.op.declaration
    tangent_of = {
        (param.name, k): tangent
        for param, value, entries in zip(
            op.inputs, plan.arguments, plan.with_operands(tangents), strict=False
        )
        for k, tangent in enumerate(entries)
        if is_operand(value[k]) and not param.shape_only and not isinstance(tangent, ad.Zero)
        if _is_inexact(tangent)
    }
    arguments = plan.with_operands(primals)
    refusal = _refusal(plan.op, tuple(tangent_of))
    # The gradient may read an output that this call skips.
    whole, results = apply(plan.op, arguments, plan.wanted if refusal else [True] * len(op.outputs))

    inexact = list(filter(_is_inexact, results)) if tangent_of else []
    derivative = Derivative(whole, tuple(tangent_of), tuple(map(jax.typeof, inexact)))
    kept: list[Any] = []
    if refusal:
        derivative = derivative._replace(refusal=refusal)
    elif inexact:
        backward, kept = _plan_backward(derivative, arguments, whole.with_results(results))
        derivative = derivative._replace(backward=backward)
    moved = iter(inexact and derivative_p.bind(*kept, *tangent_of.values(), of=derivative))
    pairs = [(r, next(moved) if inexact and _is_inexact(r) else _zero_like(r)) for r in results]
    if whole != plan:
        entries = zip(whole.with_results(pairs), plan.outputs, strict=True)
        pairs = [p for each in entries for p, is_wanted in zip(*each, strict=True) if is_wanted]
    return [result for result, _ in pairs], [tangent for _, tangent in pairs]


def _plan_backward(of: Derivative, arguments: Any, outputs: Any) -> tuple[Plan, list[Any]]:
    """Also gives the arrays to keep for it."""
    op, gradient = of.forward.op.declaration, of.forward.op.gradient
    assert gradient
    values = _by_name(op.params, [*arguments, *outputs])
    stems = {param: param.removesuffix("_grad") for param, *_ in gradient.declaration.outputs}
    wanted = {
        param.name: not param.optional
        or [(stems[param.name], k) in of.tracked for k in range(len(values[stems[param.name]]))]
        or param.is_list
        for param in gradient.declaration.outputs
    }

    def is_read(param: Param, entry: int) -> bool:
        if param.read_if:
            choices = values[param.read_if]
            choice = choices[entry if len(choices) > 1 else 0]
            return choice.lower() in map(str.lower, param.readers)
        if param.readers:
            return any((stems[name], k) in of.tracked for name in param.readers for k in _ks(name))
        return not param.shape_only

    def _ks(name: str) -> range:
        return range(len(values[stems[name]]))

    taken, kept = [], []
    for param in gradient.declaration.arguments:
        if param.name in values:
            entries = [
                unread(each) if is_array(each) and not is_read(param, k) else each
                for k, each in enumerate(values[param.name])
            ]
            kept += filter(is_array, entries)
        else:
            results = values[param.name.removesuffix("_grad")]
            entries = [Buffer(each.shape, str(each.dtype)) for each in results]
        taken.append(entries)
    return plan_for(gradient, taken, list(wanted.values())), kept


def _conjugate(array: Any) -> Any:
    """A complex cotangent in JAX is the conjugate of PyTorch's, which ops follow."""
    return jnp.conj(array) if jnp.iscomplexobj(array) else array


def _transpose(cotangents: Sequence[Any], *operands: Any, of: Derivative) -> list[Any]:
    if all(isinstance(each, ad.Zero) for each in cotangents):
        return [None] * len(operands)
    if of.backward is None:
        raise RuntimeError(of.refusal)
    op, gradient = of.forward.op.declaration, of.backward.op.declaration
    rest = (_conjugate(ad.instantiate_zeros(each)) for each in cotangents)
    result_grads = of.forward.with_results(
        next(rest)
        if _is_inexact(each)
        else jnp.zeros(each.shape, jax.dtypes.canonicalize_dtype(each.dtype))
        for each in of.forward.results
    )
    grads, kept = _by_name(op.outputs, result_grads, "_grad"), iter(operands)
    arguments = [
        grads.get(param.name) or [next(kept) if is_operand(each) else each for each in value]
        for param, value in zip(gradient.arguments, of.backward.arguments, strict=True)
    ]
    plan, results = apply(of.backward.op, arguments, of.backward.wanted)
    given = _by_name(gradient.outputs, plan.with_results(results))
    tracked = [_conjugate(given[f"{name}_grad"][k]) for name, k in of.tracked]
    return [None] * (len(operands) - len(tracked)) + tracked


def _refusal(op: Op, tracked: Sequence[Entry]) -> str:
    name = op.declaration.name
    if op.is_gradient:
        return f"{name} is a gradient, and ops have no second derivative"
    if op.gradient is None:
        return f"{name} has no gradient, as its library has no op {name}_grad"
    given = [param.name for param in op.gradient.declaration.outputs]
    for missing, _ in tracked:
        if f"{missing}_grad" not in given:
            return (
                f"{name} has no gradient for {missing}; pass it through jax.lax.stop_gradient, or "
                f"give {name}_grad the output {missing}_grad"
            )
    return ""


def _refuse_forward_mode(*operands: Any, of: Derivative) -> NoReturn:
    raise RuntimeError(
        of.refusal
        or f"{of.forward.op.declaration.name} has no forward-mode derivative; use "
        "jax.grad, jax.vjp or jax.jacrev"
    )


ad.primitive_jvps[call_p] = _jvp
derivative_p.def_abstract_eval(lambda *operands, of: of.avals)
ad.primitive_transposes[derivative_p] = _transpose
derivative_p.def_impl(_refuse_forward_mode)
mlir.register_lowering(derivative_p, _refuse_forward_mode)
ad.primitive_jvps[derivative_p] = batching.primitive_batchers[derivative_p] = _refuse_forward_mode
