"""JAX as an external peer on the GPU, with each case as one jitted function.

XLA launches on a stream of its own, so our CUDA events can't be put around its work. Instead, the
profiler gives the time of its kernels, without any idle time between them. The overhead that events
add to the other contestants' times is then added to that.
"""

import os
from collections.abc import Callable, Sequence
from itertools import groupby
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

from .case import Case, as_list, check_elementwise
from .measure import Machine
from .pointwise import QUANTIZATION_SCALES
from .pools import Sequences
from .timing import ROUNDS, GpuClock

FunctionAndInputs = tuple[Callable[..., Array], Sequence[Tensor]]


def embedding(
    ids: list[Tensor], tables: list[Tensor], scale: Tensor, bias: Tensor
) -> FunctionAndInputs:
    def compute(scale: Array, bias: Array, *pairs: Array) -> Array:
        rows = [table[i] for i, table in zip(pairs[: len(ids)], pairs[len(ids) :], strict=True)]
        total = sum(row.astype(jnp.float32) for row in rows)
        normal = jax.nn.standardize(total, epsilon=1e-5)
        return (normal * scale + bias).astype(scale.dtype)

    return compute, [scale, bias, *ids, *tables]


def quantized(x: Array, y: Array) -> Array:
    x_scale, y_scale, out_scale = QUANTIZATION_SCALES
    total = (x.astype(jnp.float32) * x_scale + y.astype(jnp.float32) * y_scale) / out_scale
    return total.round().clip(-128, 127).astype(jnp.int8)


def prelu(x: Tensor, alpha: Tensor, mode: str) -> FunctionAndInputs:
    shaped = alpha.view(-1, *[1] * (x.ndim - 2)) if mode == "channel" else alpha
    return lambda x, alpha: jnp.where(x > 0, x, alpha * x), [x, shaped]


def pools(*slots: Sequences) -> FunctionAndInputs:
    def pool(kind: str, x: Array, sequence_of_row: Array, counts: Array) -> Array:
        reduce = jax.ops.segment_max if kind == "max" else jax.ops.segment_sum
        pooled = reduce(x, sequence_of_row, len(counts), indices_are_sorted=True)
        return pooled / counts if kind == "mean" else pooled

    def compute(*arrays: Array) -> Array:
        return jnp.hstack([pool(s.pool, *arrays[3 * k : 3 * k + 3]) for k, s in enumerate(slots)])

    return compute, [each for s in slots for each in (s.x, s.sequence_of_row.int(), s.counts)]


def in_jax(case: Case) -> FunctionAndInputs:
    """The case's op as a function of JAX arrays, and the tensors to pass to it."""
    makers: dict[str, Callable[..., FunctionAndInputs]] = {
        "emb": embedding,
        "quantized": lambda *operands: (quantized, operands),
        "prelu": prelu,
        "pool": pools,
        "cast": lambda x, dtype: (lambda x: x.astype(dtype), [x]),
    }
    if case.op in makers:
        return makers[case.op](*case.operands)
    names = {"add": "add", "mul": "multiply", "div": "divide", "max": "maximum", "pow": "power"}
    return getattr(jnp, names[case.op]), case.operands


def jitted(case: Case) -> Callable[[], Array]:
    """A call of the case in JAX, which has been checked against our result.

    JAX has no strides, so arrays go in and out with their dims in the order of memory. JAX then
    reads and writes the same layouts as we do.
    """
    compute, tensors = in_jax(case)
    (ours,) = as_list(case.ours())
    orders = [t.dim_order() for t in tensors]
    arrays = [jnp.from_dlpack(t.permute(t.dim_order())) for t in tensors]

    @jax.jit
    def function(*stored: Array) -> Array:
        logical = (
            jnp.moveaxis(array, range(array.ndim), order)
            for array, order in zip(stored, orders, strict=True)
        )
        return compute(*logical).transpose(ours.dim_order())

    def call() -> Array:
        result: Array = function(*arrays).block_until_ready()
        return result

    check_elementwise(torch.utils.dlpack.from_dlpack(call()), ours.permute(ours.dim_order()))
    return call


class JaxPeer:
    """An `ExternalPeer`: calling it with a case gives JAX's time, in microseconds."""

    def __init__(self, machine: Machine) -> None:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # it would take most of the memory
        jax.config.update("jax_enable_x64", True)  # type: ignore[no-untyped-call]
        jax.devices("gpu")  # raises if this JAX has only the CPU
        assert isinstance(machine.clock, GpuClock)
        self.clock = machine.clock
        one = torch.empty(1, device="cuda")

        def empty() -> None:
            with torch.cuda.stream(self.clock.stream):
                one.fill_(1)
            torch.cuda.synchronize()

        # What events measure beyond a kernel's own time, found on a kernel with no work.
        self.overhead = machine.launch - self.kernel_time(empty)

    def __call__(self, case: Case) -> float:
        return self.overhead + self.kernel_time(jitted(case))

    def kernel_time(self, call: Callable[[], object]) -> float:
        """The median time that a call's kernels take, by the profiler, with a cold L2."""
        activities = [torch.profiler.ProfilerActivity.CUDA]
        with torch.profiler.profile(activities=activities, acc_events=True) as profile:
            for _ in range(ROUNDS):
                self.clock.flush_l2()
                torch.cuda.synchronize()
                call()
        events: Any = profile.events()
        kernels = sorted(
            (each for each in events if each.device_type.name == "CUDA"),
            key=lambda each: each.time_range.start,
        )
        # The first kernel is a flush. The kernels on other streams between two flushes are a call.
        flush_stream = kernels[0].device_resource_id
        calls = groupby(kernels, lambda each: each.device_resource_id != flush_stream)
        return median(
            float(sum(each.time_range.elapsed_us() for each in call))
            for is_call, call in calls
            if is_call
        )
