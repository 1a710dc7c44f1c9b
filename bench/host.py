"""The rows that the host's clock times: the cost of a call, and copies of pageable memory."""

from collections.abc import Callable
from functools import partial

import ext_tensor as et
import torch

from .rows import Data
from .timing import ROUNDS, wall_times

CALLS = 1000  # per sample, to dwarf the clock and the final wait
BACKWARD_CALLS = 200  # each takes about ten times as long
COPY_FLOATS = 2**26
COPY_ROUNDS = 7  # a slow copy takes 0.2 s


def small_call(device: str, into_out: bool) -> dict[str, float]:
    data = Data(device)
    x, y, out = data.normal((8,)), data.normal((8,)), data.normal((8,))

    def repeat(add: Callable[..., object]) -> None:
        if into_out:
            for _ in range(CALLS):
                add(x, y, out=out)
        else:
            for _ in range(CALLS):
                add(x, y)
        if device == "cuda":
            torch.cuda.synchronize()

    ours = et.ops.elementwise_add
    if not torch.equal(ours(x, y, out=out) if into_out else ours(x, y), x + y):
        raise ValueError("the sum is wrong")
    times = wall_times({"ours": lambda: repeat(ours), "torch": lambda: repeat(torch.add)}, ROUNDS)
    return {name: time / CALLS for name, time in times.items()}


def small_backward(device: str) -> dict[str, float]:
    data = Data(device)
    x, y, z_grad = data.normal((8,)), data.normal((8,)), data.normal((8,))
    leaves = x.requires_grad_(), y.requires_grad_()

    def repeat(mul: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, ...]:
        for _ in range(BACKWARD_CALLS):
            gradients = torch.autograd.grad(mul(x, y), leaves, z_grad)
        if device == "cuda":
            torch.cuda.synchronize()
        return gradients

    calls = {"ours": partial(repeat, et.ops.elementwise_mul), "torch": partial(repeat, torch.mul)}
    if not all(map(torch.equal, calls["ours"](), calls["torch"]())):
        raise ValueError("the gradients are wrong")
    return {name: time / BACKWARD_CALLS for name, time in wall_times(calls, ROUNDS).items()}


def copy(source: str, target: str) -> dict[str, float]:
    x = Data("cuda").normal((COPY_FLOATS,)).to(source)
    tensor = et.from_dlpack(x)

    def finished(result: object) -> object:
        torch.cuda.synchronize()
        return result

    if not torch.equal(torch.utils.dlpack.from_dlpack(tensor.copy_to(target)), x.to(target)):
        raise ValueError("the copy is wrong")
    calls = {
        "ours": lambda: finished(tensor.copy_to(target)),
        "torch": lambda: finished(x.to(target)),
    }
    return wall_times(calls, COPY_ROUNDS)


def host_rows(device: str) -> dict[str, Callable[[], dict[str, float]]]:
    """Each row gives the microseconds of "ours" and of "torch"."""
    rows: dict[str, Callable[[], dict[str, float]]] = {
        "call add on 8 floats": partial(small_call, device, into_out=False),
        "call add on 8 floats, out=": partial(small_call, device, into_out=True),
        "call mul and its backward": partial(small_backward, device),
    }
    if device == "cuda":
        rows["copy_to 256 MB up"] = partial(copy, "cpu", "cuda:0")
        rows["copy_to 256 MB down"] = partial(copy, "cuda:0", "cpu")
    return rows
