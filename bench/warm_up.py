"""Fills Inductor's and Triton's caches on disk from several processes, before anything is timed.

Compiling the peers one after another would take most of the benchmark's time.
"""

import os
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
from contextlib import suppress
from multiprocessing import get_context

import torch

from .case import CaseMaker, Data
from .measure import Peers

MOST_PROCESSES = 8  # each holds a case's tensors, which come to several GB


def call_peers(make_case: CaseMaker, device: str, peers: Peers) -> None:
    """Calls a case's peers once, which makes them compile their kernels."""
    case = make_case(Data(device))
    if peers >= Peers.COMPILED:
        torch.compiler.reset()
        case.compiled()()
    if liger := case.liger():
        liger.call()


def compile_peers(makers: Sequence[CaseMaker], device: str, peers: Peers) -> None:
    """Calls every case's peers, in parallel. Errors are left for the timed pass to report."""
    processes = min(MOST_PROCESSES, len(os.sched_getaffinity(0)) // 2, len(makers) // 2)
    # On a GPU there is something to compile even without torch.compile: Liger's Triton kernels.
    compiles = peers >= (Peers.EAGER if device == "cuda" else Peers.COMPILED)
    if compiles and processes > 1:
        with suppress(BrokenExecutor), ProcessPoolExecutor(processes, get_context("spawn")) as pool:
            wait([pool.submit(call_peers, make_case, device, peers) for make_case in makers])
