"""Makes a `Case` of an elementwise op, of prelu or of a cast, from given tensors."""

from collections.abc import Callable
from functools import partial

import ext_tensor as et
import torch
import torch.nn.functional as F
from torch import Tensor

from .case import SIGNED, Case, dtype_name, nbytes, signed

QUANTIZATION_SCALES = 0.02, 0.03, 0.04  # of the quantized case's x, y and result


def torch_binary(name: str, dtype: torch.dtype) -> Callable[[Tensor, Tensor], Tensor]:
    """PyTorch's equivalent of our `elementwise_<name>`, for that dtype."""
    if dtype in SIGNED:  # computed as signed, which is right for values that both dtypes hold
        return lambda x, y: torch_binary(name, SIGNED[dtype])(signed(x), signed(y)).view(dtype)
    if name == "div" and not (dtype.is_floating_point or dtype.is_complex):
        return partial(torch.div, rounding_mode="trunc")
    return partial(getattr(torch, {"max": "maximum", "min": "minimum"}.get(name, name)))


def binary(name: str, x: Tensor, y: Tensor) -> Case:
    ours, theirs = getattr(et.ops, f"elementwise_{name}"), torch_binary(name, x.dtype)
    rtol = 0.0
    if x.is_complex() or (name == "pow" and x.is_floating_point()):
        # Each side may be 4 ULP off, which after rounding to 16 bits is at most one step.
        rtol = torch.finfo(x.dtype).eps * (1 if x.itemsize == 2 else 8)
    return Case(
        lambda: ours(x, y),
        {"eager": lambda: theirs(x, y)},
        nbytes(x, y),
        rtol=rtol,
        op=name,
        operands=(x, y),
    )


def quantized(x: Tensor, y: Tensor) -> Case:
    """Adds two int8 tensors that have scales. Rounding may differ from PyTorch's by one."""
    x_scale, y_scale, out_scale = QUANTIZATION_SCALES

    def eager() -> Tensor:
        total = (x.float() * x_scale + y.float() * y_scale) / out_scale
        return total.round().clamp(-128, 127).to(torch.int8)

    return Case(
        lambda: et.ops.quantized_elementwise(x, y, "add", *QUANTIZATION_SCALES),
        {"eager": eager},
        nbytes(x, y),
        atol=1,
        op="quantized",
        operands=(x, y),
    )


def torch_prelu(x: Tensor, alpha: Tensor) -> Tensor:
    return F.prelu(x, alpha) if alpha.ndim == 1 else torch.where(x > 0, x, alpha * x)


def prelu(x: Tensor, alpha: Tensor, mode: str) -> Case:
    return Case(
        lambda: et.ops.prelu(x, alpha, mode=mode),
        {"eager": lambda: torch_prelu(x, alpha)},
        nbytes(x, alpha),
        op="prelu",
        operands=(x, alpha, mode),
    )


def cast(x: Tensor, dtype: torch.dtype) -> Case:
    target = dtype_name(dtype)
    return Case(
        lambda: et.ops.cast(x, target),
        {"eager": lambda: x.to(dtype, copy=True)},
        nbytes(x),
        op="cast",
        operands=(x, target),
    )
