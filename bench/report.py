"""Writes the results as Markdown."""

import platform
import re
from pathlib import Path
from statistics import geometric_mean

import ext_tensor as et
import torch

from .measure import Limit, Result


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return model[1] if model else platform.machine()


def micros(time: float | None) -> str:
    return "" if time is None else f"{time:,.{2 if time < 10 else 1 if time < 1000 else 0}f}"


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


class Report:
    """Prints each line and saves it at once, so that a run cut short keeps its figures."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.write_text("", encoding="utf-8")

    def line(self, text: str = "") -> None:
        print(text, flush=True)
        with self.path.open("a", encoding="utf-8") as file:
            print(text, file=file)

    def header(self, device: str, limit: Limit) -> None:
        version = getattr(et, "__version__", "(unversioned)")
        self.line(f"### {hardware(device)}\n")
        self.line(
            f"{et.get_num_threads()} CPU threads, {et.cpu_isa()}; ext_tensor {version}, "
            f"PyTorch {torch.__version__}, Python {platform.python_version()}."
        )
        self.line(
            f"Streaming {limit.rate / 1e3:,.1f} GB/s, empty launch {micros(limit.launch)} us. "
            "Times are medians, in microseconds."
        )

    def table(self, *columns: str) -> None:
        self.line()
        self.cells("Row", *columns)
        self.line("|---|" + "--:|" * len(columns))

    def cells(self, name: str, *values: str) -> None:
        self.line(f"| {name:27} | " + " | ".join(f"{value:>7}" for value in values) + " |")

    def row(self, r: Result) -> None:
        eager = "failed" if r.eager is None and r.failures.keys() - {"torch.compile"} else ""
        if r.eager is not None:
            eager = micros(r.eager) + ("" if r.eager_name == "eager" else f" ({r.eager_name})")
        compiled = "failed" if "torch.compile" in r.failures else micros(r.compiled)
        times = micros(r.limit), micros(r.ours), eager, compiled
        self.cells(r.name, *times, ratio(r.ours / r.limit), ratio(r.lead))

    def build(self, name: str, seconds: list[float]) -> None:
        times = [f"{each:.2f} s" if each >= 0.1 else f"{each * 1e3:.1f} ms" for each in seconds]
        self.cells(name, *times, *[ratio(theirs / seconds[0]) for theirs in seconds[2:3]])

    def geomean(self, results: list[Result]) -> None:
        gap = geometric_mean(r.ours / r.limit for r in results)
        leads = [r.lead for r in results if r.lead is not None]
        lead = geometric_mean(leads) if leads else None
        self.cells("**geomean**", "", "", "", "", ratio(gap), ratio(lead))
