"""The clocks that time a call on each device. Every time is a median, in microseconds."""

import ctypes
import gc
import math
import random
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from statistics import median
from typing import Protocol

import torch

from .case import Call, Outputs

ROUNDS = 25  # the median has settled by then
FEWEST_ROUNDS = 3  # for a contestant that is so slow that it uses up its time budget sooner

# A contestant gets no more rounds once its samples add up to this many microseconds. The GPU's
# clock queues many rounds at once, so it checks that only after the first FEWEST_ROUNDS.
CPU_TIME_BUDGET = 300_000
GPU_TIME_BUDGET = 15_000

FLUSH_FLOATS = 2**27  # 512 MB: several times any L2, and so slow to read that the CPU keeps ahead
HEAD_START_FLUSHES = 8  # queued before the first call, so that the GPU never waits for a launch

Times = dict[str, float]  # microseconds, by contestant
WallClockCases = Mapping[str, Callable[[], Times]]  # by name; each checks and times itself
Setups = Mapping[str, Callable[[], None]]  # by contestant: what runs before each call, untimed
NO_SETUPS: Setups = {}


class Clock(Protocol):
    def prepare(self, call: Call) -> Call:
        """Warms the call up, and gives it in the form that is timed."""

    def time(self, calls: Mapping[str, Call], setups: Setups = NO_SETUPS) -> Times:
        """Times prepared calls, interleaved so that a drift in speed falls on all alike."""


def needs_more_samples(samples: list[float], time_budget: float) -> bool:
    return len(samples) < FEWEST_ROUNDS or sum(samples) < time_budget


def wall_times(
    calls: Mapping[str, Callable[[], object]],
    rounds: int,
    time_budget: float = math.inf,
    setups: Setups = NO_SETUPS,
) -> Times:
    """Times calls by the wall clock. In each round, every contestant is called once."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random(0)  # shuffled, because a call inherits its predecessor's cache
    for _ in range(rounds):
        for name in order.sample(list(calls), len(calls)):
            if not needs_more_samples(samples[name], time_budget):
                continue
            if name in setups:
                setups[name]()
            start = time.perf_counter()
            result = calls[name]()
            samples[name].append((time.perf_counter() - start) * 1e6)
            del result  # freed here, so that freeing is not timed
    return {name: median(times) for name, times in samples.items()}


class CpuClock:
    """Times calls by the wall clock.

    Making one tells malloc to keep freed pages, for the rest of the process. Otherwise each large
    result would lie in newly mapped pages, and their page faults would hide the cost of the work.
    """

    def __init__(self) -> None:
        m_trim_threshold, m_mmap_max = -1, -4  # from glibc's malloc.h
        mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
        if not (mallopt and mallopt(m_mmap_max, 0) and mallopt(m_trim_threshold, -1)):
            warnings.warn("mallopt is unavailable, so times include page faults", stacklevel=1)

    def prepare(self, call: Call) -> Call:
        call()
        return call

    def time(self, calls: Mapping[str, Call], setups: Setups = NO_SETUPS) -> Times:
        return wall_times(calls, ROUNDS, CPU_TIME_BUDGET, setups=setups)


class GpuClock:
    """Times calls by CUDA events, with a cold L2 cache.

    A call is captured in a CUDA graph and replayed, so its time leaves out Python and the
    dispatcher.
    """

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self.flush_buffer = torch.ones(FLUSH_FLOATS, device="cuda")
        self.failed_graphs: list[torch.cuda.CUDAGraph] = []

    def flush_l2(self) -> None:
        """Evicts everything from L2 by reading a larger buffer.

        Writing one would leave dirty cache lines, which the timed kernel would have to write back.
        """
        self.flush_buffer.sum()

    def prepare(self, call: Call) -> Call:
        """Captures the call in a graph. Each replay fills the same output tensors again."""
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            call()
            try:
                # A call that waits for the GPU can't be captured, and a failed capture can spoil
                # later ones. So first let PyTorch raise an error for such a call.
                torch.cuda.set_sync_debug_mode("error")
                call()
                torch.cuda.set_sync_debug_mode("default")
                gc.disable()  # collecting an old graph would break this capture
                with torch.cuda.graph(graph, pool, self.stream):
                    result = call()
            except Exception:
                # After a failed capture, PyTorch's allocator still points at the graph and
                # allocates from its pool. So keep the graph alive, and end that allocation.
                self.failed_graphs.append(graph)
                with suppress(RuntimeError):  # raised if it was not allocating from the pool
                    torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
                raise
            finally:
                gc.enable()
                torch.cuda.set_sync_debug_mode("default")

        def replay() -> Outputs:
            graph.replay()
            return result

        replay()
        torch.cuda.synchronize()
        return replay

    def time(self, calls: Mapping[str, Call], setups: Setups = NO_SETUPS) -> Times:
        samples = self.sample(calls, FEWEST_ROUNDS, setups)
        quick = {
            name: call
            for name, call in calls.items()
            if needs_more_samples(samples[name], GPU_TIME_BUDGET)
        }
        for name, more in self.sample(quick, ROUNDS - FEWEST_ROUNDS, setups).items():
            samples[name] += more
        return {name: median(times) for name, times in samples.items()}

    def sample(
        self, calls: Mapping[str, Call], rounds: int, setups: Setups = NO_SETUPS
    ) -> dict[str, list[float]]:
        """Queues all the rounds, waits for the GPU once, and gives each contestant's samples."""
        events: dict[str, list[tuple[torch.Event, torch.Event]]] = {name: [] for name in calls}
        for _ in range(HEAD_START_FLUSHES):
            self.flush_l2()
        for _ in range(rounds):
            for name, replay in calls.items():
                if name in setups:
                    setups[name]()
                self.flush_l2()
                start = record_event()
                replay()
                events[name].append((start, record_event()))
        torch.cuda.synchronize()
        return {
            name: [1e3 * start.elapsed_time(end) for start, end in pairs]
            for name, pairs in events.items()
        }


def record_event() -> torch.Event:
    event: torch.Event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record()
    return event
