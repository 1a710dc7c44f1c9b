"""Times ops beside PyTorch eager, torch.compile and the memory limit, and times their builds."""

import argparse
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import ext_tensor as et
import torch

from .builds import BUILDS, measure_build
from .chart import draw
from .gradients import GRADIENT_ROWS
from .host import host_rows
from .measure import Result, describe, measure_limit, measure_row
from .report import Report, hardware, micros, ratio
from .rows import ROWS, Case, Data
from .third_party import THIRD_PARTY_ROWS
from .timing import Clock, CpuClock, GpuClock


def run(device: str, only: re.Pattern[str], with_peers: bool, output: Path) -> bool:
    """Reports on one device. False if a call of ours failed or gave a wrong value."""
    on_host = {name: row for name, row in host_rows(device).items() if only.search(name)}
    builds = [name for name, each in BUILDS.items() if each.device == device and only.search(name)]
    if not (on_host or builds or any(map(only.search, ROWS | GRADIENT_ROWS | THIRD_PARTY_ROWS))):
        print(f"no {device} row matches {only.pattern!r}", file=sys.stderr)
        return False

    clock: Clock = GpuClock() if device == "cuda" else CpuClock()
    limit = measure_limit(device, clock)
    report = Report(output / f"{device}.md")
    report.header(device, limit)
    failures: list[str] = []

    @contextmanager
    def attempt(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # reported, and the run goes on
            failures.append(f"{name}: {describe(error)}")
            report.cells(name, "failed")

    def table(rows: dict[str, Callable[[Data], Case]]) -> list[Result]:
        names, results = list(filter(only.search, rows)), []
        if names:
            report.table(
                "Limit", "Ours", "Eager", "torch.compile", "Ours / limit", "Best peer / ours"
            )
        for name in names:
            with attempt(name):
                results.append(
                    measure_row(name, rows[name](Data(device)), clock, limit, with_peers)
                )
                report.row(results[-1])
        return results

    if results := table(ROWS):
        report.geomean(results)
    if gradients := table(GRADIENT_ROWS):
        report.geomean(gradients)
    all_results = results + gradients + table(THIRD_PARTY_ROWS)

    if on_host:
        report.table("Ours", "PyTorch", "PyTorch / ours")
    for name, row in on_host.items():
        with attempt(name):
            times = row()
            ours, theirs = times["ours"], times["torch"]
            report.cells(name, micros(ours), micros(theirs), ratio(theirs / ours))

    if builds:
        report.table("Ours", "Ours, cached", "load_inline", "Cached", "load_inline / ours")
    for name in builds:
        with attempt(name):
            report.build(name, measure_build(name, with_peers))

    of_peers = [f"{r.name}, {peer}: {why}" for r in all_results for peer, why in r.failures.items()]
    if failures or of_peers:
        report.line("\nFailed:\n")
    for failure in failures + of_peers:
        report.line(f"- {failure}")
    if results:
        draw(results, hardware(device), output / f"{device}.svg")
    print()
    return not failures


def main() -> int:
    # The GPU goes first: its copies are into fresh memory, which the CPU's mallopt does away with.
    present = ["cuda", "cpu"] if et.gpu_count() and torch.cuda.is_available() else ["cpu"]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: every one present")
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows to run, by name")
    parser.add_argument("--no-peers", action="store_true", help="time the ops without PyTorch's")
    parser.add_argument("--output", type=Path, default=Path("build/bench"), metavar="DIR")
    args = parser.parse_args()
    if args.device and args.device not in present:
        parser.error("--device cuda needs a GPU that both ext_tensor and PyTorch can use")
    try:
        only = re.compile(args.only)
    except re.error as error:
        parser.error(f"--only: {error}")

    # Each row is one kernel, so a pool of compilers would only compete with the timed calls.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    warnings.filterwarnings("ignore", "Synchronization debug mode")
    et.set_num_threads(torch.get_num_threads())
    args.output.mkdir(parents=True, exist_ok=True)
    devices = [args.device] if args.device else present
    passed = [run(device, only, not args.no_peers, args.output) for device in devices]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
