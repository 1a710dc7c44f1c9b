"""Runs trials in a second process, since a kernel may crash or hang.

`Worker` is the first process's handle on it, and `serve` is its main function. For each Trial that
it is sent, it answers with an Outcome before and after each kernel, and with a final one. So if it
dies or falls silent, the latest Outcome tells which call did that.
"""

import ctypes
import os
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import numpy as np

from .. import _core
from .._declaration import Declaration
from .._library import Library
from .cases import Case, Schedule, Unfit, kind_of_values, make_case, plan_choices
from .draws import Choices, Draws
from .gradients import GradientCheck
from .hints import Hints
from .probes import Probe
from .runner import Finding, Refused, Runner

_SET_PARENT_DEATH_SIGNAL = 1  # PR_SET_PDEATHSIG, for prctl
THREADS = 4  # even on fewer cores, so that a wrong split of the work shows


@dataclass(frozen=True)
class Trial:
    """All that decides one call, so that the worker can make it up and check it."""

    op: str
    seed: int
    budget: int  # the most elements that one input may have
    schedule: Schedule
    choices: Choices | None = None  # drawn at random if None


@dataclass
class Outcome:
    """What is known of a trial so far."""

    choices: Choices = field(default_factory=dict)
    call: str = ""  # as a report shows it
    size: int = 0  # of the largest input
    values: str = ""  # one of floats.KINDS
    where: str = ""  # such as "on cpu" while a kernel runs, and else empty
    final: bool = False  # whether the trial is over
    unfit: bool = False  # whether the choices made no valid call
    refusal: str | None = None  # the op's message, if it refused the call
    finding: Finding | None = None


class Worker:
    """A handle on the second process, which is started when needed, and again after a crash."""

    def __init__(self, library: Library, hints: Path | None, timeout: float) -> None:
        self.library, self.hints, self.timeout = library, hints, timeout
        self.process: subprocess.Popen[bytes] | None = None

    def _start(self) -> subprocess.Popen[bytes]:
        self.connection, theirs = Pipe()
        self.crash_report = tempfile.TemporaryFile()  # noqa: SIM115
        descriptors = [theirs.fileno(), self.crash_report.fileno()]
        # Our sys.path gives it the same ext_tensor. NumPy's threads would only slow its start.
        environment = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        program = f"from {__name__} import serve; serve(*{descriptors})"
        command = [sys.executable, "-c", program]
        process = subprocess.Popen(command, pass_fds=descriptors, env=os.environ | environment)
        theirs.close()
        self.connection.send((self.library, self.hints))
        return process

    def close(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
            self.connection.close()
            self.crash_report.close()
        self.process = None

    def run(self, trial: Trial) -> Outcome:
        """Gives a trial's last Outcome, in which a crash or a hang is a finding too."""
        self.process = self.process or self._start()
        outcome = Outcome()
        try:
            self.connection.send(trial)
            # The timeout is only for kernels. Starting, and an author's hints, may take any time.
            while not outcome.final and self.connection.poll(
                self.timeout if outcome.where else None
            ):
                outcome = self.connection.recv()
                if isinstance(outcome, str):
                    raise RuntimeError(outcome)
        except (EOFError, ConnectionError):
            outcome.finding = self._crash(self.process.wait(), outcome.where)
        if not outcome.final and not outcome.finding:
            outcome.finding = Finding(
                "hangs", f"It had not returned after {self.timeout} s ({outcome.where})."
            )
        if outcome.finding and (not outcome.final or outcome.finding.kind == "fails"):
            self.close()  # a CUDA error may have spoilt the process
        return outcome

    def _crash(self, status: int, where: str) -> Finding:
        how = f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
        self.crash_report.seek(0)
        cause = self.crash_report.read().decode(errors="replace")
        after = f" Before that, this had failed: {cause}" if cause else ""
        return Finding("crashes", f"The process {how} ({where or 'between calls'}).{after}")


class _Server:
    """The second process's side: it makes up each trial's call, and checks it."""

    def __init__(self, connection: Connection, crash_report: int) -> None:
        self.connection = connection
        self.library, path = connection.recv()
        self.ops = self.library._declarations
        self.hints = Hints(path, self.ops)
        self.runner = Runner(self.library, crash_report, self.note_running)
        self.outcome = Outcome()

    def note_running(self, where: str) -> None:
        self.connection.send(replace(self.outcome, where=where))

    def redrawn(self, op: Declaration, like: Draws, number: int) -> Case | None:
        """A call with the same choices, on other values of the ordinary kind."""
        draws = Draws(like.seed + (number + 1 << 16), like.budget, like.made | {"values": 0})
        forward = self.ops[op.name.removesuffix("_grad")] if op.is_gradient else op
        returned = self.runner.returned
        try:
            case = self.hints.make_valid(make_case(forward, draws), draws)
            return (
                GradientCheck(self.runner, case, draws).gradient_case(op)
                if op.is_gradient
                else case
            )
        except (Unfit, Refused):
            return None
        finally:
            self.runner.returned = returned

    def probe(self, trial: Trial, draws: Draws) -> None:
        op = self.ops[trial.op]
        forward = self.ops.get(trial.op.removesuffix("_grad"), op)
        plan_choices(draws, trial.schedule, forward)
        case = self.hints.make_valid(make_case(forward, draws), draws)
        self.outcome.call = str(case)
        gradient = None if forward is op else GradientCheck(self.runner, case, draws)
        case = (gradient.gradient_case(op) if gradient else case).lay_out(draws)
        self.outcome.call = str(case)
        self.outcome.size, self.outcome.values = case.size, kind_of_values(draws)
        if gradient:
            gradient.check_that_none_is_dropped(op)
        probe = Probe(self.runner, self.hints, case, draws, partial(self.redrawn, op, draws))
        results = probe.check_all()
        if gradient and not probe.is_random:
            gradient.check(results, partial(self.redrawn, forward, draws))

    def run(self, trial: Trial) -> Outcome:
        draws = Draws(trial.seed, trial.budget, trial.choices)
        self.outcome = Outcome(draws.made)
        try:
            self.probe(trial, draws)
        except Unfit:
            self.outcome.unfit = True
        except Refused as refusal:
            self.outcome.refusal = str(refusal)
        except Finding as finding:
            self.outcome.finding = finding
        return replace(self.outcome, final=True)


def serve(descriptor: int, crash_report: int) -> None:
    """The second process's main function. It takes the file descriptors that `Worker` passed."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Linux is to kill this process when its parent ends, even if a kernel hangs.
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash leaves no core dump
    np.seterr(all="ignore")
    _core.set_num_threads(THREADS)
    connection = Connection(descriptor)
    with suppress(EOFError, ConnectionError):
        try:
            server = _Server(connection, crash_report)
            while True:
                connection.send(server.run(connection.recv()))
        except Exception:  # most likely a mistake in the author's hints
            connection.send(f"the check could not go on:\n{traceback.format_exc()}")
