"""The parts of a run on one device. Each measures the rows that were asked for, and reports."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from .builds import BUILDS, measure_build
from .calls import call_rows
from .case import Row
from .chart import draw_gaps, draw_scaling
from .cores import INTERLEAVED_ROWS, measure_settings
from .formula_rows import FORMULA_FAMILIES, width_sweep
from .formulas import library
from .gradients import GRADIENT_ROWS
from .host import host_rows
from .llama import LLAMA_ROW, measure_llama
from .lookups import LOOKUP_GRADIENT_ROWS, LOOKUP_ROWS, step_rows
from .measure import Failures, Machine, Outsider, Peers, Result, describe
from .report import Report, geomean, hardware, micros, ratio
from .rows import BUILT_IN_FAMILIES, ROWS
from .scaling import MEGABYTES, SCALING
from .serving import serving_rows
from .sweep import sweep
from .third_party import THIRD_PARTY_ROWS
from .warm_up import compile_peers

T = TypeVar("T")


@dataclass
class Options:
    only: re.Pattern[str]
    peers: Peers
    sweep_peers: Peers
    seed: int
    output: Path


class Run:
    def __init__(self, device: str, options: Options) -> None:
        self.device, self.options = device, options
        self.failures = Failures()
        self.matched = False
        self.families: dict[str, list[Result]] = {}  # what the summary and its chart show
        self.report = Report(self.path(".md"))
        self.liger_label = "Liger" if device == "cuda" else ""

    def path(self, ending: str) -> Path:
        return self.options.output / f"{self.device}{ending}"

    def chosen(self, rows: Mapping[str, T]) -> dict[str, T]:
        found = {name: row for name, row in rows.items() if self.options.only.search(name)}
        self.matched |= bool(found)
        return found

    @cached_property
    def machine(self) -> Machine:
        machine = Machine(self.device, self.failures)
        self.report.limit(machine)
        return machine

    def everything(self) -> bool:
        """False if no row was asked for, or if a call of ours failed or gave a wrong value."""
        self.report.header(self.device)
        # First, as the CPU's clock does away with fresh pages, and a profiler slows launches.
        self.on_host(call_rows(self.device))
        self.on_host(host_rows(self.device))
        self.on_host(step_rows(self.device))
        self.serving()
        self.fixed_rows()
        self.family("gradients", GRADIENT_ROWS)
        self.family("lookups", LOOKUP_ROWS)
        self.family("lookup gradients", LOOKUP_GRADIENT_ROWS)
        self.family("EXT_POINTWISE", THIRD_PARTY_ROWS)
        self.formulas()
        self.widths()
        self.sweep()
        self.summarise()
        self.scaling()
        if self.device == "cpu":
            self.table(INTERLEAVED_ROWS)
            self.cores()
        else:
            self.llama()
        self.builds()

        if not self.matched:
            self.failures.ours.append(f"no row matches {self.options.only.pattern!r}")
        if failed := self.failures.ours + self.failures.peers:
            self.report.line("\nFailed:\n" + "".join(f"\n- {each}" for each in failed))
        self.report.line()
        return not self.failures.ours

    def measure(
        self, rows: Mapping[str, Row], peers: Peers, into: Report, outsider: Outsider | None = None
    ) -> list[Result]:
        results = []
        for name, row in self.chosen(rows).items():
            if result := self.machine.measure(name, row, peers, outsider):
                results.append(result)
                into.row(result)
            else:
                into.cells(name, "failed")
        return results

    def table(
        self, rows: Mapping[str, Row], label: str = "", outsider: Outsider | None = None
    ) -> list[Result]:
        if not (self.chosen(rows) and self.machine):
            return []
        self.report.start_rows(label)
        results = self.measure(rows, self.options.peers, self.report, outsider)
        self.report.end_rows(results)
        return results

    def family(
        self, name: str, rows: Mapping[str, Row], label: str = "", outsider: Outsider | None = None
    ) -> None:
        if results := self.table(rows, label, outsider):
            self.families[name] = results

    def summarise(self) -> None:
        """Writes the summary and its chart, and saves the times for `python -m bench.compare`."""
        if not self.families:
            return
        self.report.summary(self.families)
        draw_gaps(self.families, hardware(self.device), self.path(".svg"))
        saved = {name: list(map(asdict, results)) for name, results in self.families.items()}
        self.path(".json").write_text(json.dumps(saved, indent=1), encoding="utf-8")

    def outsider(self) -> tuple[str, Outsider | None]:
        """Imported late, so that a run without peers needs neither."""
        try:
            if self.device == "cuda":
                from .xla import Xla

                return "JAX", Xla(self.machine)
            from .onnx_runtime import time_fused_embedding

            return "ONNX Runtime", time_fused_embedding
        except (ImportError, RuntimeError) as error:
            self.failures.peers.append(describe("the peer outside PyTorch", error))
            return "", None

    def fixed_rows(self) -> None:
        label, outsider = (
            self.outsider() if self.options.peers and self.chosen(ROWS) else ("", None)
        )
        for name, rows in BUILT_IN_FAMILIES.items():
            self.family(name, rows, label, outsider)

    def groups(
        self, groups: Mapping[str, Mapping[str, Row]], peers: Peers, ending: str, label: str = ""
    ) -> dict[str, list[Result]]:
        """Measures rows that are too many to print, into a file of their own."""
        if not any(map(self.chosen, groups.values())):
            return {}
        in_full = Report(self.path(ending), printed=False)
        in_full.start_rows(label)
        measured = {name: self.measure(rows, peers, in_full) for name, rows in groups.items()}
        return {name: results for name, results in measured.items() if results}

    def prepare_formulas(self, tables: Iterable[Mapping[str, Row]], peers: Peers) -> bool:
        """False if no row was asked for, or if the build failed, which every row would repeat."""
        if not (rows := [row for table in tables for row in self.chosen(table).values()]):
            return False
        try:
            library()
        except Exception as error:
            self.failures.ours.append(describe("building the formulas", error))
            return False
        compile_peers(rows, self.device, peers)
        return True

    def formulas(self) -> None:
        if self.prepare_formulas(FORMULA_FAMILIES.values(), self.options.peers):
            for name, rows in FORMULA_FAMILIES.items():
                self.family(name, rows, self.liger_label)

    def widths(self) -> None:
        ways, peers = width_sweep(self.options.seed), self.options.sweep_peers
        if not self.prepare_formulas(ways.values(), peers):
            return
        measured = self.groups(ways, peers, "-widths.md", self.liger_label)
        self.add_random(
            {f"formulas, {way}": each for way, each in measured.items()}, self.liger_label
        )

    def sweep(self) -> None:
        self.add_random(
            self.groups(sweep(self.options.seed), self.options.sweep_peers, "-sweep.md")
        )

    def add_random(self, families: Mapping[str, list[Result]], label: str = "") -> None:
        if families:
            self.families |= {f"random {name}": results for name, results in families.items()}
            self.report.worst((r for results in families.values() for r in results), label)

    def scaling(self) -> None:
        if kinds := self.groups(SCALING, Peers.NONE, "-scaling.md"):
            self.report.table("Ours / limit, by MB", *(f"{size:,}" for size in MEGABYTES))
            for kind, results in kinds.items():
                gaps = {r.name: r.gap for r in results}
                self.report.cells(kind, *(ratio(gaps.get(name)) for name in SCALING[kind]))
            draw_scaling(kinds, hardware(self.device), self.path("-scaling.svg"))

    def cores(self) -> None:
        names = list(self.chosen({f"cores {name}": name for name in ROWS}).values())
        if not names:
            return
        measured = measure_settings(names, min(self.options.peers, Peers.EAGER), self.failures)
        self.report.table("Ours (eager / ours)", *(f"{isa}, {n}" for isa, n in measured))
        columns = [
            {r.name: f"{micros(r.ours)} ({ratio(r.lead)})" for r in results}
            for results in measured.values()
        ]
        for name in names:
            self.report.cells(name, *(column.get(name, "failed") for column in columns))
        for title, figure in {"ours / limit": "gap", "eager / ours": "lead"}.items():
            means = (geomean(getattr(r, figure) for r in results) for results in measured.values())
            self.report.cells(f"**geomean, {title}**", *means)

    def attempts(self, rows: Mapping[str, Callable[[], T]]) -> dict[str, T]:
        measured = {}
        for name, row in self.chosen(rows).items():
            try:
                measured[name] = row()
            except Exception as error:
                self.failures.ours.append(describe(name, error))
        return measured

    def on_host(self, rows: Mapping[str, Callable[[], dict[str, float]]]) -> None:
        if not (measured := self.attempts(rows)):
            return
        peers = list({peer: 0 for times in measured.values() for peer in times if peer != "ours"})
        self.report.table("Row", "Ours", *peers, "PyTorch / ours")
        for name, times in measured.items():
            lead = times["PyTorch"] / times["ours"] if "PyTorch" in times else None
            self.report.cells(name, *(micros(times.get(k)) for k in ["ours", *peers]), ratio(lead))

    def serving(self) -> None:
        if not (measured := self.attempts(serving_rows(self.device))):
            return
        ways = ["", " in a graph"] if self.device == "cuda" else [""]
        titles = [title + way for way in ways for title in ("Ours", "Stock", "Stock / ours")]
        self.report.table("In ONNX Runtime", *titles)
        for name, times in measured.items():
            pairs = [(times["Ours" + way], times["Stock" + way]) for way in ways]
            cells = [(micros(ours), micros(stock), ratio(stock / ours)) for ours, stock in pairs]
            self.report.cells(name, *(cell for each in cells for cell in each))

    def llama(self) -> None:
        row = partial(measure_llama, self.options.peers, self.failures)
        for name, steps in self.attempts({LLAMA_ROW: row}).items():
            self.report.training(name, steps)

    def builds(self) -> None:
        rows = {
            name: partial(measure_build, name, bool(self.options.peers))
            for name, build in BUILDS.items()
            if build.device == self.device
        }
        if measured := self.attempts(rows):
            self.report.table(
                "Row", "Ours", "Ours, cached", "load_inline", "Cached", "load_inline / ours"
            )
        for name, seconds in measured.items():
            self.report.build(name, seconds)
