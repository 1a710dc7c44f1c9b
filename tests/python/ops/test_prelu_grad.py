"""prelu_grad against autograd in float64, in each mode and layout."""

from math import inf, nan

import numpy as np
import pytest
import torch
from ext_tensor import ops
from support.asserts import assert_same, assert_within, refused
from support.layouts import LAYOUTS
from support.reference import HALVES, ulp
from support.tensors import LaidOut, blank, dtype_of, randn, to, values_of

from .test_prelu import CASES, DTYPE_PAIRS


def assert_gradients(gradients, x, alpha, y_grad, aligned, note=""):
    """Both are right to a few units in the computing type's last place, and rounded once."""
    slopes = alpha.double().reshape(aligned).expand(x.shape)
    leaves = [each.clone().requires_grad_() for each in (x.double(), slopes)]
    y = torch.where(leaves[0] > 0, leaves[0], leaves[0] * leaves[1])
    terms = torch.autograd.grad(y, leaves, y_grad.double())
    computing = "float32" if dtype_of(x) in HALVES else dtype_of(x)
    for got, each, like, kept in zip(gradients, terms, (x, alpha), (x.shape, aligned), strict=True):
        want, size = (
            values_of(t.sum_to_size(kept).reshape(like.shape)) for t in (each, each.abs())
        )
        bound = 8 * ulp(size, computing) + ulp(np.abs(want), dtype_of(like)) / 2
        assert_within(got, want, bound, dtype_of(like), note=note)


@pytest.mark.parametrize(("dtype", "alpha_dtype"), DTYPE_PAIRS)
def test_each_mode_matches_autograd(dtype, alpha_dtype, device):
    for case in [*CASES, ("element", "NCHW", (1, 4, 5), (20,), (4, 5))]:
        mode, data_format, shape, alpha_shape, aligned = case
        arguments = randn(shape, dtype), randn(alpha_shape, alpha_dtype), randn(shape, dtype)
        got = ops.prelu_grad(*to(device, *arguments), mode=mode, data_format=data_format)
        assert_gradients(got, *arguments, aligned, note=case)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("shift", [0, 1, 4])
def test_any_layout_is_taken_and_filled(dtype, shift, device):
    shapes = [(5, 6, 33), (2, 3), (5, 6, 33)]
    arguments = [randn(shape, dtype) for shape in shapes]
    for layout, other in zip(LAYOUTS, LAYOUTS[shift:] + LAYOUTS[:shift], strict=True):
        outs = tuple(blank(shape, dtype, layout, device) for shape in shapes[:2])
        laid_out = [
            LaidOut(a, k, device) for a, k in zip(arguments, (layout, other, other), strict=True)
        ]
        ops.prelu_grad(*laid_out, mode="channel", out=outs)
        assert_gradients(outs, *arguments, (6, 1), note=(layout, other))


def test_channels_last_stays_channels_last(device):
    x, y_grad = (randn((9, 16, 7, 7)).contiguous(memory_format=torch.channels_last) for _ in "xy")
    alpha = randn(16)
    got = ops.prelu_grad(*to(device, x, alpha, y_grad), mode="channel")
    assert got[0].stride() == x.stride()
    assert_gradients(got, x, alpha, y_grad, (16, 1, 1))


def test_zero_and_nan_take_alphas_branch(device):
    x = torch.tensor([[0.0, -0.0, nan, inf, -inf]])
    arguments = to(device, x, torch.full((5,), 0.25), torch.full_like(x, 2))
    x_grad, alpha_grad = ops.prelu_grad(*arguments, mode="element")
    assert_same(x_grad, [[0.5, 0.5, 0.5, 2, 0.5]])
    assert_same(alpha_grad, [0, 0, nan, 0, -inf], signed_zeros=False)


def test_one_gradient_is_the_same_without_the_other(device):
    x, alpha, y_grad = to(device, randn((9, 6, 33)), randn(6), randn((9, 6, 33)))
    x_grad, alpha_grad = ops.prelu_grad(x, alpha, y_grad, mode="channel")
    got = ops.prelu_grad(x, alpha, y_grad, mode="channel", out=(None, False))
    assert got[1] is None
    assert_same(got[0], x_grad)
    got = ops.prelu_grad(x, alpha * nan, y_grad, mode="channel", out=(False, None))
    assert got[0] is None
    assert_same(got[1], alpha_grad)


def test_alpha_may_be_a_python_number(device):
    x, y_grad = randn((100,), "float16"), randn((100,), "float16")
    got = ops.prelu_grad(x.to(device), 0.1, y_grad.to(device))
    assert_gradients(got, x, torch.tensor(0.1), y_grad, ())


@pytest.mark.parametrize("shape", [(3,), (1, 3), (4, 2, 3)], ids=str)
def test_a_y_grad_of_another_shape_is_refused(shape):
    with refused(ValueError, "prelu_grad", "y_grad", str(list(shape))):
        ops.prelu_grad(torch.ones(2, 3), torch.ones(1), torch.ones(shape))
