"""Runs the benchmark on one device, a section of the report at a time.

Each section picks its cases that `--only` matches, measures them, and prints a table. A section
with no such case prints nothing. `DeviceBenchmark.run` lists the sections in order.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from .builds import BUILDS, measure_build
from .built_in_cases import BUILT_IN_CASES, BUILT_IN_FAMILIES
from .calls import call_cases
from .case import Family
from .chart import draw_scaling, draw_summary
from .copies import copy_cases
from .cores import INTERLEAVED_CASES, measure_settings
from .formula_families import FORMULA_FAMILIES, width_sweep
from .formulas import library
from .gradients import GRADIENT_CASES
from .llama import LLAMA_CASE, measure_llama
from .lookups import LOOKUP_CASES, LOOKUP_GRADIENT_CASES
from .measure import ExternalPeer, Failures, Machine, Peers, Result, describe_error
from .report import Report, format_geomean, format_ratio, format_time, hardware_name
from .scaling import MEGABYTES, SCALING_FAMILIES
from .serving import serving_cases
from .sparse_step import sparse_step_cases
from .sweep import sweep
from .third_party import THIRD_PARTY_CASES
from .timing import WallClockCases
from .warm_up import compile_peers

T = TypeVar("T")


@dataclass
class Options:
    """What the command line asked for."""

    only: re.Pattern[str]  # selects cases by name
    peers: Peers
    sweep_peers: (
        Peers  # for the built-in ops' random cases, which are too many to compile by default
    )
    seed: int  # of the random cases' shapes
    output: Path  # the folder for reports, charts and saved times


class DeviceBenchmark:
    """The benchmark on one device, with the results and failures that it has gathered so far.

    Several methods take an `external_name`: the title of the external peer's column in a table,
    or "" for a table without that column.
    """

    def __init__(self, device: str, options: Options) -> None:
        self.device, self.options = device, options
        self.failures = Failures()
        self.any_case_matched = False
        self.results: dict[str, list[Result]] = {}  # by family, for the summary and its chart
        self.report = Report(self.output_path(".md"))
        self.liger_name = "Liger" if device == "cuda" else ""  # Liger has only GPU kernels

    def run(self) -> bool:
        """Runs every section. False if no case matched, or a call of ours failed or was wrong."""
        self.report.header(self.device)
        # The wall-clock cases go first, as later sections would change their times: `CpuClock`
        # makes malloc reuse its pages, and the profiler that times JAX slows launches.
        self.wall_clock_section(call_cases(self.device))
        self.wall_clock_section(copy_cases(self.device))
        self.wall_clock_section(sparse_step_cases(self.device))
        self.serving_section()
        self.built_in_section()
        self.measure_family("gradients", GRADIENT_CASES)
        self.measure_family("lookups", LOOKUP_CASES)
        self.measure_family("lookup gradients", LOOKUP_GRADIENT_CASES)
        self.measure_family("EXT_POINTWISE", THIRD_PARTY_CASES)
        self.formula_section()
        self.width_sweep_section()
        self.sweep_section()
        self.summary_section()
        self.scaling_section()
        if self.device == "cpu":
            self.measure_table(INTERLEAVED_CASES)
            self.cores_section()
        else:
            self.llama_section()
        self.build_section()

        if not self.any_case_matched:
            self.failures.ours.append(f"no case matches {self.options.only.pattern!r}")
        if failed := self.failures.ours + self.failures.peers:
            self.report.line("\nFailed:\n" + "".join(f"\n- {each}" for each in failed))
        self.report.line()
        return not self.failures.ours

    # What the sections share.

    def output_path(self, ending: str) -> Path:
        return self.options.output / f"{self.device}{ending}"

    def select(self, cases: Mapping[str, T]) -> dict[str, T]:
        """The cases whose names `--only` matches."""
        found = {name: case for name, case in cases.items() if self.options.only.search(name)}
        self.any_case_matched |= bool(found)
        return found

    @cached_property
    def machine(self) -> Machine:
        """The device's clock and limit, which are measured and printed at the first use."""
        machine = Machine(self.device, self.failures)
        self.report.limit(machine)
        return machine

    def measure_into(
        self, report: Report, cases: Family, peers: Peers, external: ExternalPeer | None = None
    ) -> list[Result]:
        """Measures the selected cases, and adds a line for each to the report's open table."""
        results = []
        for name, make_case in self.select(cases).items():
            if result := self.machine.measure(name, make_case, peers, external):
                results.append(result)
                report.result(result)
            else:
                report.cells(name, "failed")
        return results

    def measure_table(
        self, cases: Family, external_name: str = "", external: ExternalPeer | None = None
    ) -> list[Result]:
        """Measures the selected cases, and prints a table of them."""
        # `self.machine` is read here so that the line which it prints comes above the table.
        if not (self.select(cases) and self.machine):
            return []
        self.report.start_results(external_name)
        results = self.measure_into(self.report, cases, self.options.peers, external)
        self.report.end_results(results)
        return results

    def measure_family(
        self,
        name: str,
        cases: Family,
        external_name: str = "",
        external: ExternalPeer | None = None,
    ) -> None:
        """Like `measure_table`, and keeps the results for the summary, under that name."""
        if results := self.measure_table(cases, external_name, external):
            self.results[name] = results

    def measure_to_file(
        self, families: Mapping[str, Family], peers: Peers, ending: str, external_name: str = ""
    ) -> dict[str, list[Result]]:
        """Measures cases that are too many to print, and writes their table to its own file."""
        if not any(map(self.select, families.values())):
            return {}
        report = Report(self.output_path(ending), printed=False)
        report.start_results(external_name)
        measured = {
            name: self.measure_into(report, cases, peers) for name, cases in families.items()
        }
        return {name: results for name, results in measured.items() if results}

    def keep_sweep(self, families: Mapping[str, list[Result]], external_name: str = "") -> None:
        """Keeps a sweep's results for the summary, and prints those furthest from the limit."""
        if families:
            self.results |= {f"random {name}": results for name, results in families.items()}
            self.report.worst((r for results in families.values() for r in results), external_name)

    def run_wall_clock_cases(self, cases: Mapping[str, Callable[[], T]]) -> dict[str, T]:
        """What each selected case returns. One that raises is recorded as a failure of ours."""
        measured = {}
        for name, measure in self.select(cases).items():
            try:
                measured[name] = measure()
            except Exception as error:
                self.failures.ours.append(describe_error(name, error))
        return measured

    def load_external_peer(self) -> tuple[str, ExternalPeer | None]:
        """The name and timer of the built-in ops' external peer: JAX on a GPU, else ONNX Runtime.

        They are imported here, so that the benchmark also works where they are not installed.
        """
        try:
            if self.device == "cuda":
                from .xla import JaxPeer

                return "JAX", JaxPeer(self.machine)
            from .onnx_runtime import time_fused_embedding

            return "ONNX Runtime", time_fused_embedding
        except (ImportError, RuntimeError) as error:
            self.failures.peers.append(describe_error("the peer outside PyTorch", error))
            return "", None

    def prepare_formulas(self, families: Mapping[str, Family], peers: Peers) -> bool:
        """Builds our formulas and compiles their peers. False if there is nothing to measure.

        That is so if no case is selected, or if the build fails, which every case would repeat.
        """
        makers = [make for cases in families.values() for make in self.select(cases).values()]
        if not makers:
            return False
        try:
            library()
        except Exception as error:
            self.failures.ours.append(describe_error("building the formulas", error))
            return False
        compile_peers(makers, self.device, peers)
        return True

    # The sections, in the order in which they run.

    def wall_clock_section(self, cases: WallClockCases) -> None:
        """Prints a table with a column for each contestant that any of the cases has."""
        if not (measured := self.run_wall_clock_cases(cases)):
            return
        contestants = dict.fromkeys(name for times in measured.values() for name in times)
        peers = [name for name in contestants if name != "ours"]
        self.report.table("Row", "Ours", *peers, "PyTorch / ours")
        for name, times in measured.items():
            speedup = times["PyTorch"] / times["ours"] if "PyTorch" in times else None
            cells = (format_time(times.get(contestant)) for contestant in ["ours", *peers])
            self.report.cells(name, *cells, format_ratio(speedup))

    def serving_section(self) -> None:
        if not (measured := self.run_wall_clock_cases(serving_cases(self.device))):
            return
        modes = ["", " in a graph"] if self.device == "cuda" else [""]
        titles = [title + mode for mode in modes for title in ("Ours", "Stock", "Stock / ours")]
        self.report.table("In ONNX Runtime", *titles)
        for name, times in measured.items():
            cells = []
            for mode in modes:
                ours, stock = times["Ours" + mode], times["Stock" + mode]
                cells += [format_time(ours), format_time(stock), format_ratio(stock / ours)]
            self.report.cells(name, *cells)

    def built_in_section(self) -> None:
        needs_peer = self.options.peers and self.select(BUILT_IN_CASES)
        external_name, external = self.load_external_peer() if needs_peer else ("", None)
        for name, cases in BUILT_IN_FAMILIES.items():
            self.measure_family(name, cases, external_name, external)

    def formula_section(self) -> None:
        if self.prepare_formulas(FORMULA_FAMILIES, self.options.peers):
            for name, cases in FORMULA_FAMILIES.items():
                self.measure_family(name, cases, self.liger_name)

    def width_sweep_section(self) -> None:
        families, peers = width_sweep(self.options.seed), self.options.peers
        if self.prepare_formulas(families, peers):
            measured = self.measure_to_file(families, peers, "-widths.md", self.liger_name)
            named = {f"formulas, {name}": results for name, results in measured.items()}
            self.keep_sweep(named, self.liger_name)

    def sweep_section(self) -> None:
        families = sweep(self.options.seed)
        self.keep_sweep(self.measure_to_file(families, self.options.sweep_peers, "-sweep.md"))

    def summary_section(self) -> None:
        """Writes the summary and its chart, and saves the times for `python -m bench.compare`."""
        if not self.results:
            return
        self.report.summary(self.results)
        draw_summary(self.results, hardware_name(self.device), self.output_path(".svg"))
        saved = {name: list(map(asdict, results)) for name, results in self.results.items()}
        self.output_path(".json").write_text(json.dumps(saved, indent=1), encoding="utf-8")

    def scaling_section(self) -> None:
        """Prints a table with a line for each op and a column for each size, and draws it."""
        if not (measured := self.measure_to_file(SCALING_FAMILIES, Peers.NONE, "-scaling.md")):
            return
        self.report.table("Ours / limit, by MB", *(f"{size:,}" for size in MEGABYTES))
        for family, results in measured.items():
            over_limit = {r.name: r.over_limit for r in results}
            cells = (format_ratio(over_limit.get(name)) for name in SCALING_FAMILIES[family])
            self.report.cells(family, *cells)
        draw_scaling(measured, hardware_name(self.device), self.output_path("-scaling.svg"))

    def cores_section(self) -> None:
        """Prints the built-in cases with a column for each instruction set and thread count."""
        names = list(self.select({f"cores {name}": name for name in BUILT_IN_CASES}).values())
        if not names:
            return
        measured = measure_settings(names, min(self.options.peers, Peers.EAGER), self.failures)
        self.report.table("Ours (eager / ours)", *(f"{isa}, {n}" for isa, n in measured))
        columns = [
            {r.name: f"{format_time(r.ours)} ({format_ratio(r.speedup)})" for r in results}
            for results in measured.values()
        ]
        for name in names:
            self.report.cells(name, *(column.get(name, "failed") for column in columns))
        over_limit = (format_geomean(r.over_limit for r in each) for each in measured.values())
        self.report.cells("**geomean, ours / limit**", *over_limit)
        speedups = (format_geomean(r.speedup for r in each) for each in measured.values())
        self.report.cells("**geomean, eager / ours**", *speedups)

    def llama_section(self) -> None:
        cases = {LLAMA_CASE: partial(measure_llama, self.options.peers, self.failures)}
        for name, steps in self.run_wall_clock_cases(cases).items():
            self.report.training(name, steps)

    def build_section(self) -> None:
        cases = {
            name: partial(measure_build, name, bool(self.options.peers))
            for name, build in BUILDS.items()
            if build.device == self.device
        }
        if measured := self.run_wall_clock_cases(cases):
            self.report.table(
                "Row", "Ours", "Ours, cached", "load_inline", "Cached", "load_inline / ours"
            )
        for name, seconds in measured.items():
            self.report.build(name, seconds)
