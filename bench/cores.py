"""Cases for the CPU's threads and instruction sets.

"interleaved ..." alternates our op with PyTorch's, as a model would. "cores ..." repeats the
built-in cases with several instruction sets and thread counts.
"""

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

from .built_in_cases import BUILT_IN_CASES
from .case import Case, Data, Family
from .measure import Failures, Machine, Peers, Result

Setting = tuple[str, int]  # an instruction set, and a thread count


def between_torch_ops(kilobytes: int, data: Data) -> Case:
    """A chain of PyTorch's neg and our add, beside the same chain with PyTorch's add.

    Each op reads what the previous op's threads wrote, and starts while those threads are still
    awake.
    """
    x, y = (data.normal((kilobytes * 256,)) for _ in range(2))

    def chain(add: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        z = x
        for _ in range(4):
            z = add(torch.neg(z), y)
        return z

    return Case(
        partial(chain, et.ops.elementwise_add),
        {"eager": partial(chain, torch.add)},
        # Each of the 4 steps moves 5 tensors: 2 for neg and 3 for add. `Case` adds the last result.
        (4 * 5 - 1) * x.nbytes,
        compilable=False,
    )


INTERLEAVED_CASES: Family = {
    f"interleaved {kilobytes:,} KB": partial(between_torch_ops, kilobytes)
    for kilobytes in (64, 512, 4096, 32768)
}


def settings() -> list[Setting]:
    """The best instruction set (and AVX2 too, below AVX-512), each on 1, 2 and all threads."""
    most, best = torch.get_num_threads(), et.cpu_isa()
    sets = ["avx2", best] if best == "avx512" else [best]
    return [(isa, threads) for isa in sets for threads in sorted({1, min(2, most), most})]


def measure_in_this_process(
    names: Sequence[str], threads: int, peers: Peers
) -> tuple[list[Result], Failures]:
    torch.set_num_threads(threads)
    if et.get_num_threads() != threads:
        raise RuntimeError("ext_tensor did not follow torch.set_num_threads")
    machine = Machine("cpu", Failures())
    results = [machine.measure(name, BUILT_IN_CASES[name], peers) for name in names]
    return [r for r in results if r], machine.failures


def measure_settings(
    names: Sequence[str], peers: Peers, failures: Failures
) -> dict[Setting, list[Result]]:
    """Measures the named built-in cases with each setting.

    Each instruction set gets a new process, since both libraries choose theirs when they load.
    """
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
                measured[isa, threads], new_failures = pool.submit(
                    measure_in_this_process, names, threads, peers
                ).result()
                failures.ours += new_failures.ours
                failures.peers += new_failures.peers
    return measured
