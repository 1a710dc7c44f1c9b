"""The formulas' cases: some with fixed shapes, and a seeded sweep over the width of a row."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import NamedTuple

import torch

from . import formulas
from .case import BF16, F16, F32, Case, Data, Family
from .formula_case import FormulaCase
from .formulas import Formula, MatrixShape
from .sweep import log_uniform

CPU_DIVISOR = 16  # a CPU gets this many times fewer rows than a GPU
SHORT_NAMES = {F16: "f16", BF16: "bf16", F32: "f32"}

SWEPT_WIDTH_COUNT = 40
NARROWEST, WIDEST = 32, 1_000_000
SMALLEST, LARGEST = 50e6, 200e6  # bytes that the forward moves on a GPU, without the weights

FormulaMaker = Callable[[Data, MatrixShape, torch.dtype], Formula]

# The swept ops, and how many tensors of the full size each reads or writes in its forward.
SWEPT_OPS: dict[FormulaMaker, int] = {
    formulas.rms_norm: 2,
    formulas.softmax: 2,
    formulas.layer_norm: 2,
    formulas.cross_entropy: 1,
    formulas.add_rms_norm: 4,
}


class Problem(NamedTuple):
    """An op, and the shape and dtype of its input on a GPU. It holds no tensors."""

    make: FormulaMaker
    rows: int
    width: int
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.make.__name__} {self.rows}x{self.width} {SHORT_NAMES[self.dtype]}"

    def case(self, data: Data, with_backward: bool) -> Case:
        rows = math.ceil(self.rows / CPU_DIVISOR) if data.device == "cpu" else self.rows
        return FormulaCase(self.make(data, (rows, self.width), self.dtype), data, with_backward)


def forward_and_backward_families(prefix: str, problems: Sequence[Problem]) -> dict[str, Family]:
    """Two families of these problems: "forward", and "with backward"."""
    return {
        family: {
            f"{prefix} {problem}, {family}": partial(problem.case, with_backward=with_backward)
            for problem in problems
            if not (with_backward and problem.make is formulas.quantize_fp8)  # it has no gradient
        }
        for family, with_backward in {"forward": False, "with backward": True}.items()
    }


def draw_widths(seed: int) -> list[Problem]:
    """Problems with random widths, from NARROWEST to WIDEST.

    This is stratified sampling: the range is cut into equal steps on a log scale, and one width is
    drawn from each, so that no seed leaves a part of the range out.
    """
    rng, step = Random(seed), (WIDEST / NARROWEST) ** (1 / SWEPT_WIDTH_COUNT)
    problems = []
    for k in range(SWEPT_WIDTH_COUNT):
        width = log_uniform(rng, NARROWEST * step**k, NARROWEST * step ** (k + 1))
        # Every third width is odd, and the others are multiples of 8.
        width = width | 1 if k % 3 == 1 else width // 8 * 8
        make, dtype = list(SWEPT_OPS)[k % len(SWEPT_OPS)], rng.choice([F16, BF16, BF16, F32])
        row_bytes = SWEPT_OPS[make] * width * dtype.itemsize
        rows = log_uniform(rng, math.ceil(SMALLEST / row_bytes), LARGEST // row_bytes)
        problems.append(Problem(make, rows, width, dtype))
    return problems


def width_sweep(seed: int) -> dict[str, Family]:
    return forward_and_backward_families("width", draw_widths(seed))


# Ops that reduce each row to a statistic, such as its mean or its maximum.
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
    f"{kind}, {family}": cases
    for kind, problems in {
        "row formulas": REDUCTIONS,
        "other formulas": POINTWISE_AND_MASKED,
    }.items()
    for family, cases in forward_and_backward_families("formula", problems).items()
}
