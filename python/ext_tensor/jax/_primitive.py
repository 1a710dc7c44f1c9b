"""The one JAX primitive that stands for every op. Its parameter, a Plan, says which op it is."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla
from jax.sharding import PartitionSpec

from ._numbers import with_numbers_as_operands
from ._op import TARGET, Op
from ._plan import Plan, Values, Wanted, is_array, plan_for
from ._xla import custom_call

call_p = Primitive("ext_tensor")
call_p.multiple_results = True


def apply(op: Op, arguments: Values, wanted: Wanted) -> tuple[Plan, list[jax.Array]]:
    """Runs or traces an op, and gives the arrays of its plan's `results`."""
    plan = plan_for(op, arguments, wanted)
    operands = [each for value in arguments for each in value if is_array(each)]
    return plan, call_p.bind(*_varying_over_same_axes(list(map(unsharded, operands))), plan=plan)


def unsharded(array: Any) -> Any:
    """The array, whole on every device, as a kernel needs it.

    XLA gathers it by itself if the sharding is automatic. An explicit sharding has to be changed by
    hand.
    """
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec()))


def _varying_axes(array: Any) -> Any:
    """The axes of shard_map's mesh along which the array differs from device to device."""
    aval = jax.typeof(array)
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma


def _varying_over_same_axes(arrays: Sequence[Any]) -> list[Any]:
    """In shard_map, marks each array as varying along every axis that any of them does.

    The transpose of that marking is a sum, so this is what sums a shared array's gradient over the
    devices.
    """
    axes = list(map(_varying_axes, arrays))
    joined = frozenset().union(*axes)
    return [
        jax.lax.pcast(array, tuple(joined - own), to="varying") if joined - own else array
        for array, own in zip(arrays, axes, strict=True)
    ]


def _run_eagerly(*operands: Any, plan: Plan) -> Any:
    plan, arrays = with_numbers_as_operands(plan, operands)
    return xla.apply_primitive(call_p, *arrays, plan=plan)


@cache
def _side_effect() -> Any:
    """JAX's mark for a foreign call with side effects, which keeps an op with no result alive."""
    return jax.make_jaxpr(jax.ffi.ffi_call(TARGET, [], has_side_effect=True))().effects


def _abstract_eval(*operands: Any, plan: Plan) -> tuple[list[Any], Any]:
    """The results' shapes and dtypes. Each is unsharded, on the operands' largest mesh."""
    like = max(operands, key=lambda each: each.sharding.mesh.size, default=jax.typeof(0))
    results = [
        like.update(
            shape=each.shape,
            dtype=each.dtype_in_jax,
            weak_type=False,
            sharding=like.sharding.update(spec=PartitionSpec()),
        )
        for each in plan.results
    ]
    return results, frozenset() if results else _side_effect()


call_p.def_impl(_run_eagerly)
call_p.def_effectful_abstract_eval(_abstract_eval)
for _platform in "cpu", "cuda":
    _lowering = mlir.lower_fun(partial(custom_call, platform=_platform))
    mlir.register_lowering(call_p, _lowering, platform=_platform)
