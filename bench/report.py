"""Writes the results as Markdown."""

import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean, median

import ext_tensor as et
import torch

from .llama import Step
from .measure import Machine, Result

NEAR_THE_LIMIT = 1.3  # times it
BEHIND = 1 / 1.05  # the lead below which a peer is ahead by more than noise


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return model[1] if model else platform.machine()


def micros(time: float | None) -> str:
    if time is None:
        return ""
    return f"{time:,.{3 if time < 1 else 2 if time < 10 else 1 if time < 1000 else 0}f}"


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def geomean(values: Iterable[float | None]) -> str:
    known = [value for value in values if value is not None]
    return ratio(geometric_mean(known)) if known else ""


class Report:
    """Saves each line at once, so that a run cut short keeps its figures."""

    def __init__(self, path: Path, printed: bool = True) -> None:
        self.path, self.printed = path, printed
        self.outsider = ""
        path.write_text("", encoding="utf-8")

    def line(self, text: str = "") -> None:
        if self.printed:
            print(text, flush=True)
        with self.path.open("a", encoding="utf-8") as file:
            print(text, file=file)

    def header(self, device: str) -> None:
        self.line(f"### {hardware(device)}\n")
        self.line(
            f"{et.get_num_threads()} CPU threads, {et.cpu_isa()}; ext_tensor {et.__version__}, "
            f"PyTorch {torch.__version__}, Python {platform.python_version()}. "
            "Times are medians, in microseconds."
        )

    def limit(self, machine: Machine) -> None:
        rate, launch = machine.rate / 1e3, micros(machine.launch)
        self.line(f"\nStreaming {rate:,.1f} GB/s, empty launch {launch} us.")

    def table(self, *columns: str) -> None:
        self.line()
        self.cells(*columns)
        self.line("|---|" + "--:|" * (len(columns) - 1))

    def cells(self, name: str, *values: str) -> None:
        self.line(f"| {name:27} | " + " | ".join(f"{value:>7}" for value in values) + " |")

    def start_rows(self, outsider: str = "") -> None:
        self.outsider = outsider
        peers = ["Eager", "torch.compile", *filter(None, [outsider])]
        self.table("Row", "Limit", "Ours", *peers, "Ours / limit", "Best peer / ours")

    def row(self, r: Result) -> None:
        eager = micros(r.eager) + ("" if r.eager_name == "eager" else f" ({r.eager_name})")
        peers = [eager, micros(r.compiled), *([micros(r.outsider)] if self.outsider else [])]
        self.cells(r.name, micros(r.limit), micros(r.ours), *peers, ratio(r.gap), ratio(r.lead))

    def end_rows(self, results: Sequence[Result]) -> None:
        gap, lead = geomean(r.gap for r in results), geomean(r.lead for r in results)
        self.cells("**geomean**", *[""] * (5 if self.outsider else 4), gap, lead)

    def worst(self, results: Iterable[Result], outsider: str = "") -> None:
        self.line("\nThe ten that are furthest from the limit:")
        self.start_rows(outsider)
        for r in sorted(results, key=lambda r: -r.gap)[:10]:
            self.row(r)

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
            gaps, leads = [r.gap for r in results], [r.lead for r in results if r.lead]
            self.cells(
                family,
                str(len(results)),
                ratio(median(gaps)),
                ratio(max(gaps)),
                str(sum(gap > NEAR_THE_LIMIT for gap in gaps)),
                ratio(median(leads)) if leads else "",
                str(sum(lead < BEHIND for lead in leads)) if leads else "",
            )

    def training(self, name: str, steps: Mapping[str, Step]) -> None:
        self.table(name, "Loss", "Gradients off by", "Step, ms", "Peak, GB", "Step / ours")
        ours = steps.get("ours")
        for contestant, step in steps.items():
            self.cells(
                contestant,
                f"{step.loss:.4f}",
                f"{step.gradient_error:.1%}",
                f"{step.microseconds / 1e3:.1f}",
                f"{step.peak_bytes / 1e9:.1f}",
                ratio(step.microseconds / ours.microseconds if ours else None),
            )

    def build(self, name: str, seconds: list[float]) -> None:
        times = [f"{each:.2f} s" if each >= 0.1 else f"{each * 1e3:.1f} ms" for each in seconds]
        self.cells(name, *times, *[ratio(theirs / seconds[0]) for theirs in seconds[2:3]])
