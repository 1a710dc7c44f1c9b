"""Each op of ops/bench_formulas.op, with its inputs and the same function in PyTorch and Liger.

formula_case.py makes a `Case` of one of these, and formula_families.py chooses the shapes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import ext_tensor as et
import torch
import torch.nn.functional as F
from torch import Tensor

from . import liger
from .case import F32, Data, Outputs

OPS = Path(__file__).with_name("ops")
EPS = 1e-6

Function = Callable[..., Outputs]
MatrixShape = tuple[int, int]  # rows, and their width


@dataclass
class Formula:
    """An op's inputs and implementations. Each function takes `inputs` as its arguments."""

    inputs: list[Tensor]  # those that get a gradient
    ours: Function
    eager: Function  # which is also what torch.compile compiles
    liger: Function | None = None
    reference: Function | None = None  # where eager in float64 would compute something else
    other_eager: dict[str, Function] = field(default_factory=dict)
    constant_bytes: int = 0  # of the inputs that get no gradient
    shared_bytes: int = 0  # of an input that costs the backward no read and no write


@cache
def library() -> Any:
    """Our ops, which are built at the first call."""
    return et.build(OPS / "bench_formulas.op")


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, F32))


def if_liger_supports(function: Function, shape: MatrixShape) -> Function | None:
    """The Liger function, or None if the rows are too wide for it."""
    return function if shape[1] <= liger.WIDEST_ROW else None


def rms_norm(data: Data, shape: MatrixShape, dtype: torch.dtype) -> Formula:
    return Formula(
        [data.normal(shape, dtype), data.normal(shape[1:], dtype)],
        partial(library().rms_norm, eps=EPS),
        lambda x, weight: F.rms_norm(x, weight.shape, weight, EPS),
        if_liger_supports(partial(liger.rms_norm, eps=EPS), shape),
    )


def layer_norm(data: Data, shape: MatrixShape, dtype: torch.dtype) -> Formula:
    return Formula(
        [data.normal(each, dtype) for each in (shape, shape[1:], shape[1:])],
        partial(library().layer_norm, eps=EPS),
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias, EPS),
        if_liger_supports(partial(liger.layer_norm, eps=EPS), shape),
    )


def add_rms_norm(data: Data, shape: MatrixShape, dtype: torch.dtype) -> Formula:
    def eager(x: Tensor, residual: Tensor, weight: Tensor) -> Outputs:
        total = x + residual
        return F.rms_norm(total, weight.shape, weight, EPS), total

    def reference(x: Tensor, residual: Tensor, weight: Tensor) -> Outputs:
        exact = (x + residual).detach()
        rounding = exact.to(dtype) - exact  # the op normalises the sum as it is stored
        return eager(x, residual + rounding, weight)

    inputs = [data.normal(each, dtype) for each in (shape, shape, shape[1:])]
    return Formula(
        inputs,
        partial(library().add_rms_norm, eps=EPS),
        eager,
        if_liger_supports(partial(liger.add_rms_norm, eps=EPS), shape),
        reference,
        # A backward can read `total` instead of both x and the residual, and can write one tensor
        # as the gradient of both.
        shared_bytes=inputs[1].nbytes,
    )


def softmax(data: Data, shape: MatrixShape, dtype: torch.dtype) -> Formula:
    inputs = [data.normal(shape, dtype)]
    return Formula(inputs, library().softmax, lambda x: x.softmax(-1), liger.softmax)


def masked_softmax(data: Data, shape: MatrixShape, dtype: torch.dtype) -> Formula:
    """Attention scores, as square matrices that share one random mask.

    With a causal mask, a kernel could skip half of the bytes that the limit counts.
    """
    (rows, width), scale, op = shape, 0.125, library().masked_softmax
    keep = data.integers(0, 9, (width, width)) > 0
    return Formula(
        [data.normal((rows // width, width, width), dtype)],
        lambda x: op(x, keep, scale),
        lambda x: torch.where(keep, x * scale, -math.inf).softmax(-1),
        constant_bytes=keep.nbytes,
    )


def cross_entropy(data: Data, shape: MatrixShape, dtype: torch.dtype) -> Formula:
    target, op = data.integers(0, shape[1] - 1, shape[:1]), library().cross_entropy

    def loss(logits: Tensor) -> Tensor:
        return F.cross_entropy(logits, target, reduction="none")

    return Formula(
        [data.normal(shape, dtype)],
        lambda logits: op(logits, target),
        lambda logits: loss(at_least_float32(logits)),
        lambda logits: liger.cross_entropy(logits, target),
        # This is faster, though its loss has only the precision of the logits.
        other_eager={"not widened": lambda x: loss(x).float()} if dtype.itemsize == 2 else {},
        constant_bytes=target.nbytes,
    )


def quantize_fp8(data: Data, shape: MatrixShape, dtype: torch.dtype) -> Formula:
    def eager(x: Tensor) -> Outputs:
        # 448 is the largest float8_e4m3fn.
        scale = at_least_float32(x.abs().amax(-1)).clamp(min=1e-12) / 448
        return (x / scale[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    return Formula([data.normal(shape, dtype)], library().quantize_fp8, eager)


def softcap(data: Data, shape: MatrixShape, dtype: torch.dtype) -> Formula:
    cap = 30.0
    return Formula(
        [data.normal(shape, dtype) * 10],  # large enough that tanh is not nearly linear
        partial(library().softcap, cap=cap),
        lambda x: cap * torch.tanh(x / cap),
    )


def gelu_dropout(data: Data, shape: MatrixShape, dtype: torch.dtype) -> Formula:
    p, seed = 0.1, data.integers(0, 2**31, ())
    ours = partial(library().gelu_dropout, seed=seed, p=p)

    def reference(x: Tensor, bias: Tensor) -> Tensor:
        # PyTorch draws other numbers, so take our mask: an input of ones is 0 only where dropped.
        dropped = ours(*(torch.ones_like(each, dtype=dtype) for each in (x, bias))) == 0
        share, deviation = int(dropped.sum()) / x.numel(), math.sqrt(p * (1 - p) / x.numel())
        if abs(share - p) > 5 * deviation:
            raise ValueError(f"{share:.3%} of the values were dropped, not {p:.0%}")
        return torch.where(dropped, 0, F.gelu(x + bias) / (1 - p))

    return Formula(
        [data.normal(shape, dtype), data.normal(shape[1:], dtype)],
        ours,
        lambda x, bias: F.dropout(F.gelu(x + bias), p),
        reference=reference,
    )


def swiglu(data: Data, shape: MatrixShape, dtype: torch.dtype) -> Formula:
    return Formula(
        [data.normal(shape, dtype), data.normal(shape, dtype)],
        library().swiglu,
        lambda gate, up: F.silu(gate) * up,
        if_liger_supports(liger.swiglu, shape),
    )
