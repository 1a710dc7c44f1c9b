"""`ext-tensor check`: looks for bugs in ops, with calls that it makes from their declarations.

It is property-based testing: it makes up random calls, tests what must hold of any op, and shrinks
the first call that fails. docs/check.md lists what it finds. Kernels may crash or hang, so they run
in a second process, the worker. This module stays in the first: it sends trials, and prints
reports.

    worker.py       the second process, in which each trial does the following
    cases.py        makes up a call, from the choices of draws.py and the values of floats.py
    hints.py        lets the op's author correct that call, and give a reference
    probes.py       runs it in many ways (devices, layouts, threads), whose results must agree
    gradients.py    compares `f_grad` with finite differences of `f`, judged by differences.py
    runner.py       runs it once, on the guarded tensors of memory.py
    tolerance.py    decides whether two results agree
"""

import errno
import textwrap
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from .. import _core
from .._declaration import Declaration
from .._library import Library
from .cases import Schedule
from .floats import ORDINARY
from .probes import runnable_places
from .values import EPSILONS
from .worker import Outcome, Trial, Worker

# A call's budget is the most elements that one input may have. It grows from call to call, so that
# a bug is first met on a small one.
FIRST_BUDGET, LAST_BUDGET = 2**6, 2**17
GROWING_SHARE = 0.7  # of the calls; the rest are long calls (see Schedule), with the last budget
# After a trial this slow the budget stops growing, as the op may take quadratic time. A trial below
# this size does not count: it is slow only because the process or CUDA is starting.
SLOW_SECONDS, SLOW_SIZE = 2.0, 1000
TRIES_PER_SCHEDULE = 8  # if the op refuses this many, it evidently does not take that kind of call
TRIES_PER_CALL = 50  # on average; this ends the check of an op that refuses nearly everything
SHRINK_SECONDS = 60.0  # after which the smallest failing call so far is reported


def check_library(
    library: Library, only: list[str], hints: Path | None, calls: int, seed: int, timeout: float
) -> bool:
    """Checks the ops named in `only`, or all if that is empty, and prints a report.

    Gives True if there is no finding.
    """
    ops = library._declarations
    if unknown := set(only) - set(ops):
        raise ValueError(f"{library.name} has no op {min(unknown)!r}; it has {', '.join(ops)}")
    if hints and not hints.is_file():
        raise FileNotFoundError(errno.ENOENT, "there is no such file of hints", str(hints))
    if hints:
        print(f"Using the hints in {hints}.")

    is_clean: dict[str, bool] = {}
    with closing(Worker(library, hints, timeout)) as worker:
        for name in sorted(set(only or ops)):
            forward = name.removesuffix("_grad")
            if not is_clean.get(forward, True):
                print(f"{name}: skipped, until {forward} is clean")
            elif not runnable_places(ops[name]) or not runnable_places(ops.get(forward, ops[name])):
                print(f"{name}: skipped, as there is no kernel for this machine")
            else:
                is_clean[name] = _check_op(worker, ops[name], calls, seed)
    if not _core.gpu_count():
        print("There is no GPU, so no GPU kernel was checked.")
    if not is_clean:
        raise RuntimeError("no op could be checked")
    return all(is_clean.values())


def _check_op(worker: Worker, op: Declaration, calls: int, seed: int) -> bool:
    """Tries calls until the op has taken `calls` of them, or one fails. True if none fails."""
    taken, refusals, budget_limit = 0, Counter[str](), LAST_BUDGET
    schedule, tries = Schedule(0, is_long=False), 0
    for attempt in range(TRIES_PER_CALL * calls):
        if taken == calls:
            break
        progress = min(max(taken, attempt / TRIES_PER_CALL) / (GROWING_SHARE * calls), 1)
        budget = min(budget_limit, int(FIRST_BUDGET * (LAST_BUDGET / FIRST_BUDGET) ** progress))
        if taken >= GROWING_SHARE * calls and not schedule.is_long and tries == 0:
            schedule = Schedule(0, is_long=True)
        # The op may refuse every long call, so the later tries of a schedule are ordinary calls.
        planned = schedule._replace(is_long=schedule.is_long and tries < TRIES_PER_SCHEDULE // 2)
        trial, started = Trial(op.name, seed << 32 | attempt, budget, planned), time.monotonic()
        outcome = worker.run(trial)
        if outcome.finding:
            _report(op, _shrink(worker, trial, outcome), has_hints=worker.hints is not None)
            return False
        if outcome.size > SLOW_SIZE and time.monotonic() - started > SLOW_SECONDS:
            budget_limit = min(budget_limit, outcome.size // 2)
        if outcome.refusal:
            refusals[outcome.refusal] += 1
        was_taken = not (outcome.unfit or outcome.refusal)
        taken, tries = taken + was_taken, tries + 1
        if was_taken or tries == TRIES_PER_SCHEDULE:
            schedule, tries = schedule._replace(number=schedule.number + 1), 0

    if taken == 0:
        example = f"\n    It said: {refusals.most_common(1)[0][0]}" if refusals else ""
        print(f"{op.name}: FAILED: no call was taken, so nothing was checked{example}")
        print(
            f"    Give valid arguments from a function {op.name}_inputs; see --hints.", flush=True
        )
        return False
    refused = f"; it refused {refusals.total()} others" if refusals else ""
    print(
        f"{op.name}: ok, {taken} calls on {' and '.join(runnable_places(op))}{refused}", flush=True
    )
    return True


def _shrink(worker: Worker, trial: Trial, failure: Outcome) -> Outcome:
    """Tries simpler options for each choice, and keeps those that still fail in the same way."""
    deadline = time.monotonic() + SHRINK_SECONDS
    kind, shrunk = failure.finding and failure.finding.kind, True
    while shrunk:
        shrunk = False
        for name in list(failure.choices):
            for simpler in range(failure.choices.get(name, 0)):
                if time.monotonic() > deadline:
                    return failure
                outcome = worker.run(replace(trial, choices=failure.choices | {name: simpler}))
                if outcome.finding and outcome.finding.kind == kind:
                    failure, shrunk = outcome, True
                    break
    return failure


def _report(op: Declaration, failure: Outcome, has_hints: bool) -> None:
    assert failure.finding
    lines = [
        failure.finding.detail,
        "The smallest failing call:",
        textwrap.indent(failure.call, "    "),
    ]
    if failure.values and failure.values not in ORDINARY:
        lines.append(
            f"It takes values {failure.values} to show this. If the op is not meant for those, "
            f"give others from {op.name}_inputs; see --hints."
        )
    takes_integers = any(dtype not in EPSILONS for param in op.inputs for dtype in param.dtypes)
    if takes_integers and not has_hints:
        lines.append(
            f"If it trusts its ids or offsets, give valid ones from {op.name}_inputs; see --hints."
        )
    print(f"{op.name}: FAILED: {failure.finding.kind}")
    print(textwrap.indent("\n".join(lines), "    "), flush=True)
