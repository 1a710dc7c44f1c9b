"""Cases for an op that is not built in: the one-line SwiGLU of examples/ops/swiglu.c.

They show what speed an op's author gets from EXT_POINTWISE, with no tuning.
"""

from pathlib import Path

import ext_tensor as et
import torch
import torch.nn.functional as F
from torch import Tensor

from .case import BF16, F16, F32, Case, Data, Family, nbytes

EXAMPLES = Path(__file__).parents[1] / "examples" / "ops"


def swiglu(gate: Tensor, up: Tensor) -> Case:
    ours = et.build(EXAMPLES / "swiglu.c").swiglu
    return Case(
        lambda: ours(gate, up),
        {"eager": lambda: F.silu(gate) * up},
        nbytes(gate, up),
        lambda: (F.silu(gate.float()) * up.float()).to(gate.dtype),
        rtol=max(torch.finfo(gate.dtype).eps, 1e-6),
        atol=1e-7,
    )


def separate_tensors(data: Data, dtype: torch.dtype) -> Case:
    shape = data.batch((8192, 11008))
    return swiglu(data.normal(shape, dtype), data.normal(shape, dtype))


def slices_of_one_projection(data: Data) -> Case:
    """The gate and `up` are the left and right columns of one matrix, so neither is dense."""
    return swiglu(*data.normal(data.batch((8192, 2 * 11008)), BF16).chunk(2, dim=1))


THIRD_PARTY_CASES: Family = {
    "swiglu f32": lambda d: separate_tensors(d, F32),
    "swiglu f16": lambda d: separate_tensors(d, F16),
    "swiglu bf16": lambda d: separate_tensors(d, BF16),
    "swiglu sliced bf16": slices_of_one_projection,
}
