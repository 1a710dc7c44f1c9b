"""Measures the machine's limit, and one row against it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

import torch

from .case import Call, Case, Data, Row, check_in_norm, listed
from .timing import Clock, CpuClock, GpuClock

Outsider = Callable[[Case], float | None]  # times another framework, where it has the op
RATE_ROUNDS = 5


class Peers(IntEnum):
    NONE = 0
    EAGER = 1
    COMPILED = 2  # and eager


@dataclass
class Result:
    """One row's times, in microseconds. A peer that did not run has None."""

    name: str
    bytes: int
    limit: float
    ours: float
    eager: float | None = None
    compiled: float | None = None
    outsider: float | None = None
    eager_name: str = "eager"

    @property
    def gap(self) -> float:
        return self.ours / self.limit

    @property
    def best_peer(self) -> float | None:
        peers = self.eager, self.compiled, self.outsider
        return min((time for time in peers if time is not None), default=None)

    @property
    def lead(self) -> float | None:
        """The best peer's time over ours."""
        return None if self.best_peer is None else self.best_peer / self.ours


@dataclass
class Failures:
    """What went wrong. The run goes on, and lists these at its end."""

    ours: list[str] = field(default_factory=list)
    peers: list[str] = field(default_factory=list)


def describe(name: str, error: Exception) -> str:
    return f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"


class Machine:
    """A device, its clock, and the least time that it needs to move some bytes."""

    def __init__(self, device: str, failures: Failures) -> None:
        self.device, self.failures = device, failures
        self.clock: Clock = GpuClock() if device == "cuda" else CpuClock()
        data = Data(device)
        # On a GPU, so large that what stays in L2 doesn't count. A CPU's caches are not flushed, so
        # there it is the size of a row, and they help both alike.
        shape = (2**23 if device == "cpu" else 2**28,)
        x, y, z, one = data.normal(shape), data.normal(shape), data.normal(shape), data.normal((1,))
        streams: dict[str, tuple[int, Call]] = {
            "copy": (2 * x.nbytes, lambda: z.copy_(x)),
            "scale": (2 * x.nbytes, lambda: torch.mul(x, 2, out=z)),
            "add": (3 * x.nbytes, lambda: torch.add(x, y, out=z)),
        }
        self.launch = self.clock.time({"empty": self.clock.prepare(lambda: one.fill_(1))})["empty"]
        calls = {name: self.clock.prepare(call) for name, (_, call) in streams.items()}
        # In bytes per microsecond. A slow spell would flatter every row, so the best round counts.
        self.rate = max(
            streams[name][0] / (time - self.launch)
            for _ in range(RATE_ROUNDS)
            for name, time in self.clock.time(calls).items()
        )

    def measure(
        self, name: str, row: Row, peers: Peers, outsider: Outsider | None = None
    ) -> Result | None:
        """None if our call failed, or gave a wrong value."""
        try:
            case = row(Data(self.device))
            result = self.race(name, case, peers)
        except Exception as error:
            self.failures.ours.append(describe(name, error))
            return None
        try:
            if outsider:
                result.outsider = outsider(case)
        except Exception as error:
            self.failures.peers.append(describe(f"{name}, outside PyTorch", error))
        return result

    def race(self, name: str, case: Case, peers: Peers) -> Result:
        calls = {"ours": self.clock.prepare(case.ours)}
        outputs = listed(calls["ours"]())  # on a GPU this checks the very graph that is timed
        case.check(outputs)

        rivals = dict(case.eager) if peers >= Peers.EAGER else {}
        if peers >= Peers.COMPILED and case.compilable:
            torch.compiler.reset()  # rows share code, and would run into the limit on recompiles
            rivals["torch.compile"] = case.compiled()
        for peer, call in rivals.items():
            try:
                calls[peer] = self.clock.prepare(call)
            except Exception as error:
                self.failures.peers.append(describe(f"{name}, {peer}", error))

        setups = {}
        try:
            if peers >= Peers.EAGER and (liger := case.liger()):
                call = self.clock.prepare(liger.call)
                liger.restore()
                for theirs, ours in zip(listed(call()), outputs, strict=True):
                    check_in_norm(theirs, ours)
                calls["Liger"], setups["Liger"] = call, liger.restore
        except Exception as error:
            self.failures.peers.append(describe(f"{name}, Liger", error))

        times = self.clock.time(calls, setups)
        size = case.compulsory_bytes(outputs)
        result = Result(name, size, self.launch + size / self.rate, times.pop("ours"))
        result.compiled = times.pop("torch.compile", None)
        result.outsider = times.pop("Liger", None)
        if times:
            result.eager, result.eager_name = min((time, peer) for peer, time in times.items())
        return result
