"""Fills Inductor's and Triton's caches on disk from several processes, before anything is timed.

Compiling the peers one after another would take most of a run.
"""

import os
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
from contextlib import suppress
from multiprocessing import get_context

import torch

from .case import Data, Row
from .measure import Peers

MOST_PROCESSES = 8  # each holds a row's tensors, which come to several GB


def call_peers(row: Row, device: str, peers: Peers) -> None:
    case = row(Data(device))
    if peers >= Peers.COMPILED:
        torch.compiler.reset()
        case.compiled()()
    if liger := case.liger():
        liger.call()


def compile_peers(rows: Sequence[Row], device: str, peers: Peers) -> None:
    """Errors are dropped here, as the timed run meets them again and reports them."""
    processes = min(MOST_PROCESSES, len(os.sched_getaffinity(0)) // 2, len(rows) // 2)
    compiles = peers >= (Peers.EAGER if device == "cuda" else Peers.COMPILED)
    if compiles and processes > 1:
        with suppress(BrokenExecutor), ProcessPoolExecutor(processes, get_context("spawn")) as pool:
            wait([pool.submit(call_peers, row, device, peers) for row in rows])
