"""The CPU with each instruction set and thread count, and with PyTorch's ops around ours."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import groupby
from multiprocessing import get_context
from unittest.mock import patch

import ext_tensor as et
import torch
from torch import Tensor

from .case import Case, Data, Row
from .measure import Failures, Machine, Peers, Result
from .rows import ROWS

Setting = tuple[str, int]  # an instruction set, and a thread count


def between_torch_ops(kilobytes: int, data: Data) -> Case:
    """Each op reads what the last one's threads wrote, and finds them still awake."""
    x, y = (data.normal((kilobytes * 256,)) for _ in range(2))

    def chain(add: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        z = x
        for _ in range(4):
            z = add(torch.neg(z), y)
        return z

    return Case(
        partial(chain, et.ops.elementwise_add),
        {"eager": partial(chain, torch.add)},
        (4 * 5 - 1) * x.nbytes,  # all that the eight ops move, but the result
        compilable=False,
    )


INTERLEAVED_ROWS: dict[str, Row] = {
    f"interleaved {kilobytes:,} KB": partial(between_torch_ops, kilobytes)
    for kilobytes in (64, 512, 4096, 32768)
}


def settings() -> list[Setting]:
    most, best = torch.get_num_threads(), et.cpu_isa()
    sets = ["avx2", best] if best == "avx512" else [best]
    return [(isa, threads) for isa in sets for threads in sorted({1, min(2, most), most})]


def measure_here(names: Sequence[str], threads: int, peers: Peers) -> tuple[list[Result], Failures]:
    torch.set_num_threads(threads)
    if et.get_num_threads() != threads:
        raise RuntimeError("ext_tensor did not follow torch.set_num_threads")
    machine = Machine("cpu", Failures())
    results = [machine.measure(name, ROWS[name], peers) for name in names]
    return [r for r in results if r], machine.failures


def measure_settings(
    names: Sequence[str], peers: Peers, failures: Failures
) -> dict[Setting, list[Result]]:
    """Each instruction set gets a process, since both libraries choose theirs when they load."""
    measured = {}
    for isa, group in groupby(settings(), key=lambda setting: setting[0]):
        environment = {
            "EXT_TENSOR_ISA": isa,
            "ATEN_CPU_CAPABILITY": isa.replace("baseline", "default"),
        }
        with (
            patch.dict(os.environ, environment),
            ProcessPoolExecutor(1, get_context("spawn")) as pool,
        ):
            for _, threads in group:
                measured[isa, threads], met = pool.submit(
                    measure_here, names, threads, peers
                ).result()
                failures.ours += met.ours
                failures.peers += met.peers
    return measured
