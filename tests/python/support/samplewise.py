"""Calls of the ops in libraries/samplewise.c, and what they should give, computed by PyTorch.

Those ops treat each sample of a batch independently, so vmap and sharding need not loop over it.
"""

import pytest
import torch
from torch.utils._pytree import tree_leaves


def kernels_run_by(lib, function):
    """How many of the library's kernels the function runs."""
    lib.runs()
    function()
    return int(torch.from_dlpack(lib.runs()))


class Reference:
    @staticmethod
    def norm(x, weight, bias=0):
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 0.25) * weight + bias

    @staticmethod
    def gated(keep, x, scale, gate=0):
        return torch.where(keep, x * scale[..., None] * (1 + gate), 0)

    @staticmethod
    def skip(x, residual, weight):
        return (x + residual) * weight, x + residual

    @staticmethod
    def signs(x):
        return torch.where(x < 0, -1, 1).to(x.dtype), x.detach().abs().amax(-1)

    @staticmethod
    def blend(a, b, alpha, bias=None):
        y = (a + b) * alpha + (0 if bias is None else bias)
        total = (a + b).expand_as(y)
        return y, (total / 4).exp(), total > 0


# An op, and the shape of each input.
CASES = {
    "norm": ("norm", (2, 3, 4), (4,)),
    "norm of one row, with a bias": ("norm", (4,), (4,), (4,)),
    "gated in full": ("gated", (2, 3, 4), (2, 3, 4), (2, 3), (2, 3, 4)),
    "gated by broadcasting": ("gated", (4,), (2, 3, 4), (3,), (2, 1, 4)),
    "gated by scalars": ("gated", (3, 1), (2, 3, 4), (), ()),
    "gated with no gate": ("gated", (2, 1, 1), (2, 3, 4), (2, 1)),
    "skip": ("skip", (3, 4), (3, 4), (4,)),
    "signs": ("signs", (3, 4)),
    "blend of equal shapes": ("blend", (3, 4), (3, 4), ()),
    "blend by broadcasting": ("blend", (3, 1), (4,), (), (2, 1, 1)),
}
every_case = pytest.mark.parametrize("case", CASES)


def inputs_of(case, dtype=torch.float64, batch=()):
    """The op's name and its inputs. The first of `gated` is a mask."""
    name, *shapes = CASES[case]
    inputs = [torch.randn(batch + shape, dtype=dtype) for shape in shapes]
    return name, [inputs[0] > -0.5, *inputs[1:]] if name == "gated" else inputs


def loss_of(results):
    return sum(y.sin().sum() for y in tree_leaves(results) if y.is_floating_point())


def value_and_gradients(function, inputs):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    results = function(*inputs)
    loss, leaves = loss_of(results), [x for x in inputs if x.requires_grad]
    return results, torch.autograd.grad(loss, leaves) if loss.requires_grad else None


def batchings(case):
    """Inputs and `in_dims` for vmap: all batched, and each alone. The batch is the last dim."""
    name, batches = inputs_of(case, batch=(5,))
    count = len(batches)
    for dims in [
        (-1,) * count,
        *(tuple(-1 if i == k else None for i in range(count)) for k in range(count)),
    ]:
        yield (
            name,
            dims,
            [x.movedim(0, -1) if d else x[0] for x, d in zip(batches, dims, strict=True)],
        )


def needs_a_loop(name, dims):
    """Whether a batched input has no `...` in its declared shape, so that vmap must loop."""
    shared = {"norm": slice(1, 3), "skip": slice(2, 3), "blend": slice(2, 3)}
    return any(dims[shared.get(name, slice(0))])
