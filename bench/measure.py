"""Measures the machine's limit, and one row against it."""

from dataclasses import dataclass, field

import torch

from .rows import Call, Case, Data, listed, nbytes
from .timing import Clock


@dataclass
class Limit:
    """The least time that a device needs to move some bytes."""

    launch: float  # microseconds
    rate: float  # bytes per microsecond

    def time(self, nbytes: int) -> float:
        return self.launch + nbytes / self.rate


@dataclass
class Result:
    """One row's times, in microseconds. A peer that did not run has None."""

    name: str
    limit: float
    ours: float
    eager: float | None = None
    compiled: float | None = None
    eager_name: str = "eager"
    failures: dict[str, str] = field(default_factory=dict)  # by peer

    @property
    def lead(self) -> float | None:
        """The best peer's time over ours."""
        peers = [time for time in (self.eager, self.compiled) if time is not None]
        return min(peers) / self.ours if peers else None


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def measure_limit(device: str, clock: Clock) -> Limit:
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
    launch = clock.time({"empty": clock.prepare(lambda: one.fill_(1))})["empty"]
    times = clock.time({name: clock.prepare(call) for name, (_, call) in streams.items()})
    return Limit(launch, max(size / (times[name] - launch) for name, (size, _) in streams.items()))


def measure_row(name: str, case: Case, clock: Clock, limit: Limit, with_peers: bool) -> Result:
    calls = {"ours": clock.prepare(case.ours)}
    outputs = listed(calls["ours"]())  # on a GPU this checks the very graph that is timed
    case.check(outputs)

    peers = dict(case.eager) if with_peers else {}
    if with_peers and case.compilable:
        torch.compiler.reset()  # rows share code, and would run into the limit on recompiles
        peers["torch.compile"] = case.compiled()
    failures = {}
    for peer, call in peers.items():
        try:
            calls[peer] = clock.prepare(call)
        except Exception as error:  # reported, and the run goes on
            failures[peer] = describe(error)

    times = clock.time(calls)
    result = Result(name, limit.time(case.input_bytes + nbytes(*outputs)), times.pop("ours"))
    result.failures = failures
    result.compiled = times.pop("torch.compile", None)
    if times:
        result.eager, result.eager_name = min((time, peer) for peer, time in times.items())
    return result
