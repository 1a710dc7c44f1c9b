"""`ext-tensor check`: looks for bugs in ops, with calls that it makes from their declarations."""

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
from .cases import Turn
from .floats import ORDINARY
from .probes import places_of
from .values import EPSILONS
from .worker import Outcome, Trial, Worker

# Elements in one input. They grow from call to call, so a small failure is met first.
FIRST_BUDGET, LAST_BUDGET = 2**6, 2**17
GROWING_SHARE = 0.7  # of the calls; the rest are long, and have the last budget
TRIES_PER_TURN = 8  # after which the op evidently does not take that kind of call
# After a trial this slow they stop growing, as the op may be quadratic. A small one is slow only
# because the process or CUDA is starting.
SLOW_SECONDS, SLOW_SIZE = 2.0, 1000
TRIES_PER_CALL = 50
SHRINK_SECONDS = 60.0


def check_library(
    library: Library, only: list[str], hints: Path | None, calls: int, seed: int, timeout: float
) -> bool:
    """Prints a report. True if there is no finding."""
    ops = library._declarations
    if unknown := set(only) - set(ops):
        raise ValueError(f"{library.name} has no op {min(unknown)!r}; it has {', '.join(ops)}")
    if hints and not hints.is_file():
        raise FileNotFoundError(errno.ENOENT, "there is no such file of hints", str(hints))
    if hints:
        print(f"Using the hints in {hints}.")

    verdicts: dict[str, bool] = {}
    with closing(Worker(library, hints, timeout)) as worker:
        for name in sorted(set(only or ops)):
            forward = name.removesuffix("_grad")
            if not verdicts.get(forward, True):
                print(f"{name}: skipped, until {forward} is clean")
            elif not places_of(ops[name]) or not places_of(ops.get(forward, ops[name])):
                print(f"{name}: skipped, as there is no kernel for this machine")
            else:
                verdicts[name] = _check_op(worker, ops[name], calls, seed)
    if not _core.gpu_count():
        print("There is no GPU, so no GPU kernel was checked.")
    if not verdicts:
        raise RuntimeError("no op could be checked")
    return all(verdicts.values())


def _check_op(worker: Worker, op: Declaration, calls: int, seed: int) -> bool:
    taken, refusals, ceiling = 0, Counter[str](), LAST_BUDGET
    turn, tries = Turn(0, is_long=False), 0
    for attempt in range(TRIES_PER_CALL * calls):
        if taken == calls:
            break
        progress = min(max(taken, attempt / TRIES_PER_CALL) / (GROWING_SHARE * calls), 1)
        budget = min(ceiling, int(FIRST_BUDGET * (LAST_BUDGET / FIRST_BUDGET) ** progress))
        if taken >= GROWING_SHARE * calls and not turn.is_long and tries == 0:
            turn = Turn(0, is_long=True)
        # Where long calls are never taken, the later tries are left to chance.
        planned = turn._replace(is_long=turn.is_long and tries < TRIES_PER_TURN // 2)
        trial, started = Trial(op.name, seed << 32 | attempt, budget, planned), time.monotonic()
        outcome = worker.run(trial)
        if outcome.finding:
            _report(op, _shrink(worker, trial, outcome), has_hints=worker.job[1] is not None)
            return False
        if outcome.size > SLOW_SIZE and time.monotonic() - started > SLOW_SECONDS:
            ceiling = min(ceiling, outcome.size // 2)
        if outcome.refusal:
            refusals[outcome.refusal] += 1
        was_taken = not (outcome.unfit or outcome.refusal)
        taken, tries = taken + was_taken, tries + 1
        if was_taken or tries == TRIES_PER_TURN:
            turn, tries = turn._replace(number=turn.number + 1), 0

    if taken == 0:
        example = f"\n    It said: {refusals.most_common(1)[0][0]}" if refusals else ""
        print(f"{op.name}: FAILED: no call was taken, so nothing was checked{example}")
        print(
            f"    Give valid arguments from a function {op.name}_inputs; see --hints.", flush=True
        )
        return False
    refused = f"; it refused {refusals.total()} others" if refusals else ""
    print(f"{op.name}: ok, {taken} calls on {' and '.join(places_of(op))}{refused}", flush=True)
    return True


def _shrink(worker: Worker, trial: Trial, failure: Outcome) -> Outcome:
    """Tries a simpler option for each choice in turn, and keeps those that fail in the same way."""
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
