"""The formulas' fixed rows, and a seeded sweep over the width of a row."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import NamedTuple

import torch

from . import formulas
from .case import BF16, F16, F32, Case, Data, Row
from .formula_case import FormulaCase
from .formulas import Formula, Matrix
from .sweep import spread

CPU_DIVISOR = 16  # a CPU takes this fraction of the rows
SHORT_NAMES = {F16: "f16", BF16: "bf16", F32: "f32"}

WIDTH_CASES = 40
NARROWEST, WIDEST = 32, 1_000_000
SMALLEST, LARGEST = 50e6, 200e6  # bytes that the forward moves on a GPU, without the weights

Maker = Callable[[Data, Matrix, torch.dtype], Formula]

# The swept ops, and how many tensors of the full size each reads or writes in its forward.
SWEPT: dict[Maker, int] = {
    formulas.rms_norm: 2,
    formulas.softmax: 2,
    formulas.layer_norm: 2,
    formulas.cross_entropy: 1,
    formulas.add_rms_norm: 4,
}


class Problem(NamedTuple):
    make: Maker
    rows: int
    width: int
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.make.__name__} {self.rows}x{self.width} {SHORT_NAMES[self.dtype]}"

    def case(self, data: Data, with_backward: bool) -> Case:
        rows = math.ceil(self.rows / CPU_DIVISOR) if data.device == "cpu" else self.rows
        return FormulaCase(self.make(data, (rows, self.width), self.dtype), data, with_backward)


def both_ways(prefix: str, problems: Sequence[Problem]) -> dict[str, dict[str, Row]]:
    """The rows for the forward alone, and those for the forward with the backward."""
    return {
        way: {
            f"{prefix} {problem}, {way}": partial(problem.case, with_backward=with_backward)
            for problem in problems
            if not (with_backward and problem.make is formulas.quantize_fp8)  # it has no gradient
        }
        for way, with_backward in {"forward": False, "with backward": True}.items()
    }


def draw_widths(seed: int) -> list[Problem]:
    """One width from each of equal steps on a log scale, so that no seed leaves a range out."""
    rng, step = Random(seed), (WIDEST / NARROWEST) ** (1 / WIDTH_CASES)
    problems = []
    for k in range(WIDTH_CASES):
        width = spread(rng, NARROWEST * step**k, NARROWEST * step ** (k + 1))
        width = width | 1 if k % 3 == 1 else width // 8 * 8
        make, dtype = list(SWEPT)[k % len(SWEPT)], rng.choice([F16, BF16, BF16, F32])
        row_bytes = SWEPT[make] * width * dtype.itemsize
        rows = spread(rng, math.ceil(SMALLEST / row_bytes), LARGEST // row_bytes)
        problems.append(Problem(make, rows, width, dtype))
    return problems


def width_sweep(seed: int) -> dict[str, dict[str, Row]]:
    return both_ways("width", draw_widths(seed))


REDUCTIONS = [
    Problem(formulas.rms_norm, 16384, 4096, BF16),
    Problem(formulas.rms_norm, 524288, 128, BF16),
    Problem(formulas.layer_norm, 65536, 768, F16),
    Problem(formulas.layer_norm, 8192, 8192, F32),
    Problem(formulas.add_rms_norm, 16384, 4096, BF16),
    Problem(formulas.softmax, 65536, 1024, F16),
    Problem(formulas.softmax, 1024, 65536, BF16),
    Problem(formulas.cross_entropy, 4096, 50257, BF16),
    Problem(formulas.cross_entropy, 2048, 128256, BF16),
    Problem(formulas.quantize_fp8, 16384, 7168, BF16),
]
POINTWISE_AND_MASKED = [
    Problem(formulas.softcap, 16384, 4096, BF16),
    Problem(formulas.gelu_dropout, 16384, 4096, BF16),
    Problem(formulas.swiglu, 8192, 8192, BF16),
    Problem(formulas.masked_softmax, 65536, 1024, F16),
]

FORMULA_FAMILIES = {
    f"{kind}, {way}": rows
    for kind, problems in {
        "row formulas": REDUCTIONS,
        "other formulas": POINTWISE_AND_MASKED,
    }.items()
    for way, rows in both_ways("formula", problems).items()
}
