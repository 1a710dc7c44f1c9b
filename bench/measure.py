"""Measures a device's memory limit, and checks and times one case against it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

import torch

from .case import Call, Case, CaseMaker, Data, as_list, check_in_norm
from .timing import Clock, CpuClock, GpuClock

# Times a case in another framework, in microseconds. Returns None if that one lacks the op.
ExternalPeer = Callable[[Case], float | None]

RATE_ROUNDS = 5  # how often the streaming rate is measured; the best counts


class Peers(IntEnum):
    """Which peers to time. Each level includes the ones before it."""

    NONE = 0
    EAGER = 1  # and the external peers
    COMPILED = 2


@dataclass
class Result:
    """One case's times, in microseconds. A peer that did not run has None.

    The names of the fields are the keys of the saved JSON.
    """

    name: str
    bytes: int  # compulsory
    limit: float
    ours: float
    eager: float | None = None  # the fastest of the eager peers
    compiled: float | None = None  # torch.compile
    outsider: float | None = None  # the external peer: JAX, ONNX Runtime or Liger
    eager_name: str = "eager"  # which of the eager peers was the fastest

    @property
    def over_limit(self) -> float:
        """Our time over the limit: 1 is as fast as memory allows, and 2 takes twice as long."""
        return self.ours / self.limit

    @property
    def best_peer(self) -> float | None:
        peers = self.eager, self.compiled, self.outsider
        return min((time for time in peers if time is not None), default=None)

    @property
    def speedup(self) -> float | None:
        """The best peer's time over ours: above 1, we are faster."""
        return None if self.best_peer is None else self.best_peer / self.ours


@dataclass
class Failures:
    """Messages about what went wrong, which are printed at the end.

    The benchmark goes on after either kind. Only a failure of ours makes it exit with an error.
    """

    ours: list[str] = field(default_factory=list)
    peers: list[str] = field(default_factory=list)


def describe_error(name: str, error: Exception) -> str:
    """One line for the list of failures."""
    return f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"


class Machine:
    """A device, its clock, and the launch time and streaming rate that make up its limit."""

    def __init__(self, device: str, failures: Failures) -> None:
        self.device, self.failures = device, failures
        self.clock: Clock = GpuClock() if device == "cuda" else CpuClock()
        data = Data(device)
        # On a GPU the tensors are so large that the part which stays in L2 is negligible. A CPU's
        # caches are not flushed, so there they are as large as a typical case's, and the caches
        # help the limit as much as they help the case.
        shape = (2**23 if device == "cpu" else 2**28,)
        x, y, z, one = data.normal(shape), data.normal(shape), data.normal(shape), data.normal((1,))
        streaming_ops: dict[str, tuple[int, Call]] = {
            "copy": (2 * x.nbytes, lambda: z.copy_(x)),
            "scale": (2 * x.nbytes, lambda: torch.mul(x, 2, out=z)),
            "add": (3 * x.nbytes, lambda: torch.add(x, y, out=z)),
        }
        # The time of a call with next to no work, in microseconds.
        self.launch = self.clock.time({"empty": self.clock.prepare(lambda: one.fill_(1))})["empty"]
        calls = {name: self.clock.prepare(call) for name, (_, call) in streaming_ops.items()}
        # In bytes per microsecond. The best round counts, because a rate that was measured while
        # the machine was busy would make every case look better than it is.
        self.rate = max(
            streaming_ops[name][0] / (time - self.launch)
            for _ in range(RATE_ROUNDS)
            for name, time in self.clock.time(calls).items()
        )

    def measure(
        self, name: str, make_case: CaseMaker, peers: Peers, external: ExternalPeer | None = None
    ) -> Result | None:
        """Makes, checks and times a case. None if our call failed, or gave a wrong value."""
        try:
            case = make_case(Data(self.device))
            result = self.check_and_time(name, case, peers)
        except Exception as error:
            self.failures.ours.append(describe_error(name, error))
            return None
        try:
            if external:
                result.outsider = external(case)
        except Exception as error:
            self.failures.peers.append(describe_error(f"{name}, outside PyTorch", error))
        return result

    def check_and_time(self, name: str, case: Case, peers: Peers) -> Result:
        """Times our call, and in turn with it the peers that run on PyTorch's tensors.

        Raises if our call fails or is wrong. A peer that fails is recorded and left out.
        """
        calls = {"ours": self.clock.prepare(case.ours)}
        outputs = as_list(calls["ours"]())  # on a GPU this checks the very graph that is timed
        case.check(outputs)

        peer_calls = dict(case.eager) if peers >= Peers.EAGER else {}
        if peers >= Peers.COMPILED and case.compilable:
            torch.compiler.reset()  # cases share code, and would hit the limit on recompiles
            peer_calls["torch.compile"] = case.compiled()
        for peer, call in peer_calls.items():
            try:
                calls[peer] = self.clock.prepare(call)
            except Exception as error:
                self.failures.peers.append(describe_error(f"{name}, {peer}", error))

        # Liger may write over its inputs, so they are restored before each call, untimed.
        setups = {}
        try:
            if peers >= Peers.EAGER and (liger := case.liger()):
                call = self.clock.prepare(liger.call)
                liger.restore()
                for theirs, ours in zip(as_list(call()), outputs, strict=True):
                    check_in_norm(theirs, ours)
                calls["Liger"], setups["Liger"] = call, liger.restore
        except Exception as error:
            self.failures.peers.append(describe_error(f"{name}, Liger", error))

        times = self.clock.time(calls, setups)
        size = case.compulsory_bytes(outputs)
        result = Result(name, size, self.launch + size / self.rate, times.pop("ours"))
        result.compiled = times.pop("torch.compile", None)
        result.outsider = times.pop("Liger", None)
        if times:
            result.eager, result.eager_name = min((time, peer) for peer, time in times.items())
        return result
