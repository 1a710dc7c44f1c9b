"""Wall-clock cases for the cost of CPU memory: copies to and from a GPU, and page faults.

In a case's name, "up" is from the CPU to the GPU, and "down" is back.
"""

from collections.abc import Callable
from functools import partial

import ext_tensor as et
import torch

from .case import Data
from .timing import Times, WallClockCases, wall_times

COPY_FLOATS = 2**26  # 256 MB
FRESH_FLOATS = 2**24  # 64 MB
ROUNDS = 7  # few, since a slow copy takes 0.2 s


def copy(source: str, target: str) -> Times:
    """Copies to a new tensor on the other device. The CPU's side is ordinary, pageable memory."""
    x = Data("cuda").normal((COPY_FLOATS,)).to(source)
    tensor = et.from_dlpack(x)

    def finished(result: object) -> object:
        torch.cuda.synchronize()
        return result

    if not torch.equal(torch.utils.dlpack.from_dlpack(tensor.copy_to(target)), x.to(target)):
        raise ValueError("the copy is wrong")
    calls = {
        "ours": lambda: finished(tensor.copy_to(target)),
        "PyTorch": lambda: finished(x.to(target)),
    }
    return wall_times(calls, ROUNDS)


def pinned_copy(to_gpu: bool) -> Times:
    """Copies between two existing tensors. The CPU's one is in pinned memory."""
    x = Data("cuda").normal((COPY_FLOATS,))
    ours = [et.empty(x.shape, pinned=True), et.empty(x.shape, place="cuda:0")]
    theirs = [torch.empty(x.shape, pin_memory=True), torch.empty_like(x)]
    source, target = ours if to_gpu else reversed(ours)
    their_source, their_target = theirs if to_gpu else reversed(theirs)
    source.copy_from(x)
    their_source.copy_(x)
    target.copy_from(source)
    if not torch.equal(torch.utils.dlpack.from_dlpack(target).cuda(), x):
        raise ValueError("the copy is wrong")
    calls: dict[str, Callable[[], object]] = {
        "ours": partial(target.copy_from, source),
        "PyTorch": partial(their_target.copy_, their_source),
    }
    return wall_times(calls, ROUNDS)


def fresh_result() -> Times:
    """An add on the CPU whose result lies in newly mapped pages, so page faults count too."""
    data = Data("cpu")
    x, y = data.normal((FRESH_FLOATS,)), data.normal((FRESH_FLOATS,))
    calls = {"ours": partial(et.ops.elementwise_add, x, y), "PyTorch": partial(torch.add, x, y)}
    if not torch.equal(calls["ours"](), calls["PyTorch"]()):
        raise ValueError("the sum is wrong")
    return wall_times(calls, ROUNDS)


def copy_cases(device: str) -> WallClockCases:
    if device == "cpu":
        return {"fresh 64 MB sum": fresh_result}
    return {
        "copy_to 256 MB up": partial(copy, "cpu", "cuda:0"),
        "copy_to 256 MB down": partial(copy, "cuda:0", "cpu"),
        "copy_from 256 MB up, pinned": partial(pinned_copy, to_gpu=True),
        "copy_from 256 MB down, pinned": partial(pinned_copy, to_gpu=False),
    }
