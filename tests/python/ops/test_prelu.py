"""prelu: how each mode and data format lines alpha up with x, special values, and bad arguments."""

from math import inf, nan

import pytest
import torch
from ext_tensor import ops
from support import reference
from support.asserts import assert_same, refused
from support.reference import FLOATS, HALVES
from support.tensors import all_pairs, randn, special_floats, tensor_of, to, values_of

DTYPE_PAIRS = [(d, d) for d in FLOATS] + [(d, "float32") for d in [*HALVES, "float64"]]
CASES = [
    # mode, format, x's shape, alpha's shape, alpha lined up with x
    ("all", "NCHW", (), (1,), ()),
    ("all", "NCHW", (1031,), (), ()),
    ("all", "NHWC", (2, 3, 4, 5), (1, 1), ()),
    ("channel", "NCHW", (37, 5), (5,), (5,)),
    ("channel", "NCHW", (3, 6, 7, 7), (6,), (6, 1, 1)),
    ("channel", "NCHW", (2, 6, 16, 16), (1, 6, 1, 1), (6, 1, 1)),
    ("channel", "NCHW", (2, 6, 3, 2, 3), (2, 3), (6, 1, 1, 1)),
    ("channel", "NCHW", (0, 6, 3), (6,), (6, 1)),
    ("channel", "NHWC", (2, 9, 11, 3), (3,), (3,)),
    ("channel", "NHWC", (2, 5, 5, 64), (1, 64, 1, 1), (64,)),
    ("element", "NCHW", (3, 4, 5, 7), (1, 4, 5, 7), (4, 5, 7)),
    ("element", "NHWC", (3, 4, 5, 8), (160,), (4, 5, 8)),
]


@pytest.mark.parametrize(("dtype", "alpha_dtype"), DTYPE_PAIRS)
def test_each_mode_lines_alpha_up_with_x(dtype, alpha_dtype, device):
    for case in CASES:
        mode, data_format, shape, alpha_shape, aligned = case
        x, alpha = randn(shape, dtype), randn(alpha_shape, alpha_dtype)
        got = ops.prelu(*to(device, x, alpha), mode=mode, data_format=data_format)
        want = reference.prelu(values_of(x), values_of(alpha).reshape(aligned), dtype)
        assert_same(got, want, dtype, note=case)


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values_follow_the_formula(dtype, device):
    x, alpha = (side[None] for side in all_pairs(special_floats(dtype)))
    got = ops.prelu(tensor_of(x, dtype, device), tensor_of(alpha, dtype, device), mode="element")
    assert_same(got, reference.prelu(x, alpha, dtype), dtype)


def test_infinities_and_nan_pass_through(device):
    x, alpha = to(device, torch.tensor([-2.5, nan, inf, -inf]), torch.tensor([0.25]))
    assert_same(ops.prelu(x, alpha), [-0.625, nan, inf, -inf])


def test_the_channel_is_found_in_the_shape_whatever_the_strides(device):
    x, alpha = randn((2, 5, 5, 5)).contiguous(memory_format=torch.channels_last), randn(5)
    got = ops.prelu(*to(device, x, alpha), mode="channel")
    assert_same(got, torch.where(x > 0, x, x * alpha[:, None, None]))
    assert got.stride() == x.stride()


def test_alpha_may_be_strided(device):
    x, alpha = to(device, randn((3, 6, 5)), randn((3, 2)).t())
    got = ops.prelu(x, alpha, mode="channel")
    assert_same(got, torch.where(x > 0, x, x * alpha.reshape(6, 1)))


def test_alpha_may_be_a_python_number(device):
    assert ops.prelu(tensor_of([-2, 3], "float16", device), 0.25).tolist() == [-0.5, 3]


@pytest.mark.parametrize(("mode", "size"), [("all", 1), ("channel", 3), ("element", 12)])
def test_an_alpha_of_the_wrong_size_is_named(mode, size):
    with refused(ValueError, "prelu", "alpha", "[4]", "[2, 3, 4]", mode, f"must be {size}"):
        ops.prelu(torch.ones(2, 3, 4), torch.ones(4), mode=mode)


def test_a_vector_has_no_channels():
    with refused(ValueError, "prelu", "x", "[3]", "channel"):
        ops.prelu(torch.ones(3), torch.ones(3), mode="channel")


def test_other_dtypes_are_named():
    with refused(TypeError, "prelu", "x is int32"):
        ops.prelu(tensor_of([1], "int32"), torch.ones(1))
    with refused(TypeError, "prelu", "alpha is float16", "float32"):
        ops.prelu(torch.ones(3), tensor_of([1], "float16"))
