"""Wall-clock cases for the overhead of a call, on tensors so small that the work is negligible.

One call is too short to time, so each contestant is a *loop*: a function that takes a number, and
makes that many calls.
"""

import subprocess
import tempfile
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ext_tensor as et
import torch
from ext_tensor._build import toolchain
from torch import Tensor

from .case import F16, Data
from .embeddings import torch_embedding
from .pools import Sequences
from .timing import ROUNDS, Times, WallClockCases, wall_times

NATIVE = Path(__file__).parent / "native"
# Calls of an add in one sample: so many that reading the clock and the final wait for the GPU are
# negligible. Slower ops make fewer.
CALLS = 1000

Functions = dict[str, Callable[..., Tensor]]


def per_call(device: str, loops: Mapping[str, Callable[[int], object]], calls: int) -> Times:
    """Times loops of `calls` calls, and gives each contestant's time for one call."""

    def sample(loop: Callable[[int], object]) -> None:
        loop(calls)
        if device == "cuda":
            torch.cuda.synchronize()

    times = wall_times({name: partial(sample, loop) for name, loop in loops.items()}, ROUNDS)
    return {name: time / calls for name, time in times.items()}


def repeat(function: Callable[..., Any], *args: Any, out: Tensor | None = None) -> Any:
    """Makes a loop that calls `function(*args)`, and returns the last call's result."""

    def loop(calls: int) -> Any:
        for _ in range(calls - 1):
            function(*args)
        return function(*args)

    def loop_into_out(calls: int) -> Tensor | None:
        for _ in range(calls):
            function(*args, out=out)
        return out

    return loop if out is None else loop_into_out


def check_and_time(
    device: str, loops: Mapping[str, Callable[[int], Any]], calls: int, tolerance: float = 0
) -> Times:
    """Like `per_call`, after checking each loop's result against that of "PyTorch"."""
    expected = loops["PyTorch"](1)
    for loop in loops.values():
        torch.testing.assert_close(loop(1), expected, rtol=tolerance, atol=tolerance)
    return per_call(device, loops, calls)


# The "custom_op" peer: PyTorch's own kernels, behind its way to register an op from Python.
@torch.library.custom_op("bench::add", mutates_args=())
def custom_add(x: Tensor, y: Tensor) -> Tensor:
    return torch.add(x, y)


@torch.library.custom_op("bench::add_into", mutates_args=("out",))
def custom_add_into(x: Tensor, y: Tensor, out: Tensor) -> None:
    torch.add(x, y, out=out)


@torch.library.custom_op("bench::mul", mutates_args=())
def custom_mul(x: Tensor, y: Tensor) -> Tensor:
    return torch.mul(x, y)


custom_mul.register_autograd(
    lambda ctx, z_grad: tuple(z_grad * other for other in reversed(ctx.saved_tensors)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@cache
def tvm_add(device: str) -> Any:
    """The "tvm-ffi" peer: compiles native/tvm_add.c, and loads its function."""
    import tvm_ffi

    if device == "cuda":
        compiler = [*toolchain.compiler("cuda"), *toolchain.architecture_flags(), "-x", "cu"]
        compiler.append("-Xcompiler=-fPIC")
    else:
        compiler = [*toolchain.compiler("c"), "-fPIC"]
    root = Path(tvm_ffi.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/tvm_add.so"
        flags = ["-O3", "-shared", f"-I{root}/include", f"-L{root}/lib", "-ltvm_ffi", "-o", library]
        subprocess.run([*compiler, NATIVE / "tvm_add.c", *flags], check=True)
        return tvm_ffi.load_module(library).add


def vectors(device: str) -> tuple[Tensor, Tensor, Tensor]:
    data = Data(device)
    return data.normal((8,)), data.normal((8,)), data.normal((8,))


def add_from_c(device: str) -> Times:
    """Our add with no Python between the calls: the loop is in native/add_loop.c."""
    x, y, _ = vectors(device)
    loop = partial(et.build(NATIVE / "add_loop.c").add_loop, x, y)
    torch.testing.assert_close(loop(1), x + y, rtol=0, atol=0)
    return per_call(device, {"ours": loop}, CALLS if device == "cuda" else 10 * CALLS)


def add(device: str) -> Times:
    x, y, _ = vectors(device)
    adds: Functions = {
        "ours": et.ops.elementwise_add,
        "PyTorch": torch.add,
        "custom_op": custom_add,
    }
    return check_and_time(device, {name: repeat(each, x, y) for name, each in adds.items()}, CALLS)


def add_into_out(device: str) -> Times:
    x, y, out = vectors(device)
    loops = {
        "ours": repeat(et.ops.elementwise_add, x, y, out=out),
        "PyTorch": repeat(torch.add, x, y, out=out),
        "custom_op": repeat(custom_add_into, x, y, out),
    }
    if find_spec("tvm_ffi"):
        loops["tvm-ffi"] = repeat(tvm_add(device), x, y, out)
    for loop in loops.values():
        out.zero_()
        loop(1)
        torch.testing.assert_close(out, x + y, rtol=0, atol=0)
    return per_call(device, loops, CALLS)


def with_backward(forward: Callable[[], Tensor], leaves: list[Tensor], grad: Tensor) -> Any:
    """Makes a loop that runs the forward and its backward."""
    return repeat(lambda: torch.autograd.grad(forward(), leaves, grad))


def mul_and_backward(device: str) -> Times:
    x, y, z_grad = vectors(device)
    leaves = [x.requires_grad_(), y.requires_grad_()]
    muls: Functions = {
        "ours": et.ops.elementwise_mul,
        "PyTorch": torch.mul,
        "custom_op": custom_mul,
    }
    loops = {name: with_backward(partial(mul, x, y), leaves, z_grad) for name, mul in muls.items()}
    return check_and_time(device, loops, CALLS // 10)


def embed_a_sentence(device: str) -> Times:
    data, tokens, width = Data(device), 16, 384
    tables = [data.normal((rows, width), F16) for rows in (30522, 512, 2)]
    ids = [data.integers(0, len(table) - 1, (1, tokens)) for table in tables]
    args = ids, tables, data.normal((width,), F16), data.normal((width,), F16)
    loops = {"ours": repeat(et.ops.emb_layernorm, *args), "PyTorch": repeat(torch_embedding, *args)}
    # The tolerance is loose because PyTorch rounds each sum to float16.
    return check_and_time(device, loops, CALLS // 5, tolerance=0.02)


def concat(device: str, backward: bool) -> Times:
    data, kinds = Data(device), ("sum", "mean", "max")
    slots = [Sequences(data, data.integers(1, 3, (2,)), 8, kinds[k % 3]) for k in range(64)]
    xs, offsets = [s.x.requires_grad_(backward) for s in slots], [s.offsets for s in slots]
    forwards: Functions = {
        "ours": partial(et.ops.sequence_pool_concat, xs, offsets, [s.pool for s in slots]),
        "PyTorch": lambda: torch.cat([s.segment_reduce() for s in slots], dim=1),
    }
    y_grad = data.normal((2, 64 * 8))
    loops = {
        name: with_backward(forward, xs, y_grad) if backward else repeat(forward)
        for name, forward in forwards.items()
    }
    return check_and_time(device, loops, 4 if backward else 16, tolerance=1e-5)


def call_cases(device: str) -> WallClockCases:
    """The contestants are "ours" and, where they apply, "PyTorch", "custom_op" and "tvm-ffi"."""
    return {
        "call add on 8 floats from C": partial(add_from_c, device),
        "call add on 8 floats": partial(add, device),
        "call add on 8 floats, out=": partial(add_into_out, device),
        "call mul and its backward": partial(mul_and_backward, device),
        "call emb on 16 tokens": partial(embed_a_sentence, device),
        "call concat of 64 slots": partial(concat, device, backward=False),
        "call concat and its backward": partial(concat, device, backward=True),
    }
