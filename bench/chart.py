"""Draws the two SVG charts: the summary of all families, and time against size."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from random import Random

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .measure import Result

ResultsByFamily = Mapping[str, Sequence[Result]]

# The summary's axis, in times the limit. A dot beyond either end is drawn at that end, or one very
# slow peer would squeeze all the rest together.
TICKS = [0.5, 1, 2, 4, 8, 16, 32, 64]


def new_chart(height: float, title: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(8, height), layout="constrained")
    axes = figure.subplots()
    axes.set_frame_on(False)
    axes.set_title(title, loc="left", fontsize=11)
    axes.tick_params(length=0)
    axes.grid(color="#e8e8e8")
    return figure, axes


def save(figure: Figure, path: Path) -> None:
    figure.axes[0].minorticks_off()
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ext_tensor"}):
        figure.savefig(path, metadata={"Date": None})


def draw_summary(families: ResultsByFamily, title: str, path: Path) -> None:
    """Plots time over the limit, with a horizontal line of dots for each family.

    Each case has one dot for our call, and one for its quickest peer.
    """
    series: list[tuple[str, Callable[[Result], float | None], str, str]] = [
        ("the quickest peer", lambda r: r.best_peer, "s", "#b0b4ba"),
        ("ext_tensor", lambda r: r.ours, "o", "#0060b0"),  # last, so that it lies on top
    ]
    figure, axes = new_chart(1.4 + 0.3 * len(families), title)
    jitter = Random(0)  # spreads a line's dots, so that they don't hide each other
    heights = [
        (r, line + jitter.uniform(-0.3, 0.3))
        for line, results in enumerate(families.values())
        for r in results
    ]
    low, high = TICKS[0], TICKS[-1]
    for label, time_of, marker, color in series:
        dots = [(time / r.limit, y) for r, y in heights if (time := time_of(r)) is not None]
        if dots:
            xs, ys = zip(*dots, strict=True)
            clamped = [min(max(x, low), high) for x in xs]
            axes.scatter(clamped, ys, 9, color, marker=marker, label=label, zorder=3)

    axes.set_xscale("log")
    labels = [f"{tick:g}\N{MULTIPLICATION SIGN}" for tick in TICKS]
    axes.set_xticks(
        TICKS,
        [
            f"\N{LESS-THAN OR EQUAL TO}{labels[0]}",
            *labels[1:-1],
            f"\N{GREATER-THAN OR EQUAL TO}{labels[-1]}",
        ],
    )
    axes.set_xlim(low / 1.12, high * 1.12)
    axes.set_xlabel("Time over the memory limit (lower is better)")
    axes.set_yticks(range(len(families)), list(families), fontsize=9)
    axes.set_ylim(len(families) - 0.4, -0.6)
    axes.axvline(1, color="#444444", linewidth=1)
    save(figure, path)


def draw_scaling(families: ResultsByFamily, title: str, path: Path) -> None:
    """Plots our time against compulsory bytes, with a curve for each op and one for the limit."""
    figure, axes = new_chart(4.6, title)
    limits = sorted((r.bytes / 1e6, r.limit) for results in families.values() for r in results)
    axes.loglog(*zip(*limits, strict=True), color="#444444", linewidth=1, label="the limit")
    for family, results in families.items():
        sizes, times = [r.bytes / 1e6 for r in results], [r.ours for r in results]
        axes.loglog(sizes, times, "o-", markersize=3, linewidth=0.8, label=family)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,g}")
    axes.set_xlabel("Compulsory bytes, MB")
    axes.set_ylabel("Microseconds")
    save(figure, path)
