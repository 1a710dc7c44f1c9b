"""Prints the results as Markdown tables, and writes them to a file."""

import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean, median

import ext_tensor as et
import torch

from .llama import Step
from .measure import Machine, Result

NEAR_THE_LIMIT = 1.3  # the summary counts the cases that take more than this times the limit
BEHIND_A_PEER = 1 / 1.05  # below this speedup, a peer is ahead by more than noise


def hardware_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return model[1] if model else platform.machine()


def format_time(time: float | None) -> str:
    """Microseconds, with fewer decimals for a longer time. None gives an empty cell."""
    if time is None:
        return ""
    return f"{time:,.{3 if time < 1 else 2 if time < 10 else 1 if time < 1000 else 0}f}"


def format_ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def format_geomean(values: Iterable[float | None]) -> str:
    known = [value for value in values if value is not None]
    return format_ratio(geometric_mean(known)) if known else ""


class Report:
    """A Markdown file. Each line is saved at once, so an interrupted benchmark loses none."""

    def __init__(self, path: Path, printed: bool = True) -> None:
        self.path, self.printed = path, printed
        self.external_name = ""  # the external peer's column in the open table, if it has one
        path.write_text("", encoding="utf-8")

    def line(self, text: str = "") -> None:
        if self.printed:
            print(text, flush=True)
        with self.path.open("a", encoding="utf-8") as file:
            print(text, file=file)

    def header(self, device: str) -> None:
        self.line(f"### {hardware_name(device)}\n")
        self.line(
            f"{et.get_num_threads()} CPU threads, {et.cpu_isa()}; ext_tensor {et.__version__}, "
            f"PyTorch {torch.__version__}, Python {platform.python_version()}. "
            "Times are medians, in microseconds."
        )

    def limit(self, machine: Machine) -> None:
        rate, launch = machine.rate / 1e3, format_time(machine.launch)
        self.line(f"\nStreaming {rate:,.1f} GB/s, empty launch {launch} us.")

    def table(self, *columns: str) -> None:
        """Starts a table with these column titles."""
        self.line()
        self.cells(*columns)
        self.line("|---|" + "--:|" * (len(columns) - 1))

    def cells(self, name: str, *values: str) -> None:
        """Adds a line to the open table."""
        self.line(f"| {name:27} | " + " | ".join(f"{value:>7}" for value in values) + " |")

    def start_results(self, external_name: str = "") -> None:
        """Starts a table of cases. `result` adds a case, and `end_results` the means."""
        self.external_name = external_name
        peers = ["Eager", "torch.compile", *filter(None, [external_name])]
        self.table("Row", "Limit", "Ours", *peers, "Ours / limit", "Best peer / ours")

    def result(self, r: Result) -> None:
        eager = format_time(r.eager) + ("" if r.eager_name == "eager" else f" ({r.eager_name})")
        peers = [eager, format_time(r.compiled)]
        if self.external_name:
            peers.append(format_time(r.outsider))
        self.cells(
            r.name,
            format_time(r.limit),
            format_time(r.ours),
            *peers,
            format_ratio(r.over_limit),
            format_ratio(r.speedup),
        )

    def end_results(self, results: Sequence[Result]) -> None:
        over_limit = format_geomean(r.over_limit for r in results)
        speedup = format_geomean(r.speedup for r in results)
        self.cells("**geomean**", *[""] * (5 if self.external_name else 4), over_limit, speedup)

    def worst(self, results: Iterable[Result], external_name: str = "") -> None:
        self.line("\nThe ten that are furthest from the limit:")
        self.start_results(external_name)
        for r in sorted(results, key=lambda r: -r.over_limit)[:10]:
            self.result(r)

    def summary(self, families: Mapping[str, Sequence[Result]]) -> None:
        """A line for each family. It gives medians, which no single case can move far."""
        self.table(
            "Family",
            "Cases",
            "Ours / limit",
            "Worst",
            f"Over {NEAR_THE_LIMIT}",
            "Best peer / ours",
            "5% behind a peer",
        )
        for family, results in families.items():
            over_limits = [r.over_limit for r in results]
            speedups = [r.speedup for r in results if r.speedup]
            self.cells(
                family,
                str(len(results)),
                format_ratio(median(over_limits)),
                format_ratio(max(over_limits)),
                str(sum(over_limit > NEAR_THE_LIMIT for over_limit in over_limits)),
                format_ratio(median(speedups)) if speedups else "",
                str(sum(speedup < BEHIND_A_PEER for speedup in speedups)) if speedups else "",
            )

    def training(self, name: str, steps: Mapping[str, Step]) -> None:
        """The table of a model's training step, with a line for each contestant."""
        self.table(name, "Loss", "Gradients off by", "Step, ms", "Peak, GB", "Step / ours")
        ours = steps.get("ours")
        for contestant, step in steps.items():
            self.cells(
                contestant,
                f"{step.loss:.4f}",
                f"{step.gradient_error:.1%}",
                f"{step.microseconds / 1e3:.1f}",
                f"{step.peak_bytes / 1e9:.1f}",
                format_ratio(step.microseconds / ours.microseconds if ours else None),
            )

    def build(self, name: str, seconds: list[float]) -> None:
        """Adds a line for the times that `measure_build` gives, two or four of them."""
        times = [f"{each:.2f} s" if each >= 0.1 else f"{each * 1e3:.1f} ms" for each in seconds]
        self.cells(name, *times, *[format_ratio(theirs / seconds[0]) for theirs in seconds[2:3]])
