"""How a call is timed on each device. Every time is a median, in microseconds."""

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
FEWEST_ROUNDS = 3  # for a contestant that is slow enough to use up the clock's patience

Setups = Mapping[str, Callable[[], None]]  # by contestant: what runs before each call, untimed
NO_SETUPS: Setups = {}


class Clock(Protocol):
    def prepare(self, call: Call) -> Call:
        """Warms the call up, and gives it in the form that is timed."""

    def time(self, calls: Mapping[str, Call], setups: Setups = NO_SETUPS) -> dict[str, float]:
        """Times prepared calls, interleaved so that a drift in speed falls on all alike."""


def wants_more(samples: list[float], patience: float) -> bool:
    return len(samples) < FEWEST_ROUNDS or sum(samples) < patience


def wall_times(
    calls: Mapping[str, Callable[[], object]],
    rounds: int,
    patience: float = math.inf,
    setups: Setups = NO_SETUPS,
) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random(0)  # shuffled, because a call inherits its predecessor's cache
    for _ in range(rounds):
        for name in order.sample(list(calls), len(calls)):
            if not wants_more(samples[name], patience):
                continue
            if name in setups:
                setups[name]()
            start = time.perf_counter()
            result = calls[name]()
            samples[name].append((time.perf_counter() - start) * 1e6)
            del result  # freed off the clock
    return {name: median(times) for name, times in samples.items()}


class CpuClock:
    """Wall time. From here on malloc keeps freed pages, or page faults would swamp the work."""

    def __init__(self) -> None:
        m_trim_threshold, m_mmap_max = -1, -4  # from glibc's malloc.h
        mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
        if not (mallopt and mallopt(m_mmap_max, 0) and mallopt(m_trim_threshold, -1)):
            warnings.warn("mallopt is unavailable, so times include page faults", stacklevel=1)

    def prepare(self, call: Call) -> Call:
        call()
        return call

    def time(self, calls: Mapping[str, Call], setups: Setups = NO_SETUPS) -> dict[str, float]:
        return wall_times(calls, ROUNDS, patience=300_000, setups=setups)


class GpuClock:
    """Events around the replay of a CUDA graph, with a cold L2."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        # Several times any L2, and slow enough to read that the host keeps ahead of the device.
        self.ballast = torch.ones(2**27, device="cuda")
        self.failed: list[torch.cuda.CUDAGraph] = []

    def flush(self) -> None:
        # By reading: writing would leave dirty lines for the timed kernel to write back.
        self.ballast.sum()

    def prepare(self, call: Call) -> Call:
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            call()
            try:
                # A failed capture can spoil later ones, so find a call that waits beforehand.
                torch.cuda.set_sync_debug_mode("error")
                call()
                torch.cuda.set_sync_debug_mode("default")
                gc.disable()  # collecting an old graph would break this capture
                with torch.cuda.graph(graph, pool, self.stream):
                    result = call()
            except Exception:
                # A capture that breaks leaves the allocator serving its pool, and pointing at it.
                self.failed.append(graph)
                with suppress(RuntimeError):  # raised if it does not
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

    def time(self, calls: Mapping[str, Call], setups: Setups = NO_SETUPS) -> dict[str, float]:
        samples = self.sample(calls, FEWEST_ROUNDS, setups)
        quick = {name: call for name, call in calls.items() if wants_more(samples[name], 15_000)}
        for name, more in self.sample(quick, ROUNDS - FEWEST_ROUNDS, setups).items():
            samples[name] += more
        return {name: median(times) for name, times in samples.items()}

    def sample(
        self, calls: Mapping[str, Call], rounds: int, setups: Setups = NO_SETUPS
    ) -> dict[str, list[float]]:
        spans: dict[str, list[tuple[torch.Event, torch.Event]]] = {name: [] for name in calls}
        for _ in range(8):  # a head start for the host, so the device never waits for a launch
            self.flush()
        for _ in range(rounds):
            for name, replay in calls.items():
                if name in setups:
                    setups[name]()
                self.flush()
                start = mark()
                replay()
                spans[name].append((start, mark()))
        torch.cuda.synchronize()
        return {
            name: [1e3 * start.elapsed_time(end) for start, end in pairs]
            for name, pairs in spans.items()
        }


def mark() -> torch.Event:
    event: torch.Event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record()
    return event
