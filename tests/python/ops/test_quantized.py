"""quantized_elementwise against its formula, on every pair of int8 values, and its refusals."""

from math import inf, nan

import numpy as np
import pytest
import torch
from ext_tensor import ops
from support.asserts import assert_same, assert_within, refused
from support.reference import FNS, UFUNCS
from support.tensors import all_pairs, randn, tensor_of, values_of

CODES = np.arange(-128, 128, dtype=np.int8)


def check(x, y, fn, device, axis=-1, aligned=...):
    x_scale, y_scale, out_scale = 0.043, 0.0171, 0.052
    with np.errstate(all="ignore"):
        real = UFUNCS[fn](x * x_scale, y[aligned].astype(np.float64) * y_scale) / out_scale
    operands = (tensor_of(v, v.dtype.name, device) for v in (x, y))
    got = ops.quantized_elementwise(*operands, fn, x_scale, y_scale, out_scale, axis)
    assert got.shape == real.shape
    defined = ~np.isnan(real)
    want = np.clip(np.rint(real[defined]), -128, 127)
    assert_within(got.cpu()[torch.from_numpy(defined)], want, 1, "int8")


@pytest.mark.parametrize("fn", FNS)
def test_every_pair_of_codes_is_within_one_of_the_formula(fn, device):
    check(*all_pairs(CODES), fn, device)


@pytest.mark.parametrize("fn", FNS)
def test_a_float32_weight_applies_per_channel(fn, device):
    x = np.resize(CODES, (3, 11, 49))
    weight = values_of(randn(11) * 50).astype(np.float32)
    check(x, weight, fn, device, axis=1, aligned=np.s_[:, None])


def test_the_result_is_clamped_to_int8(device):
    x, y = (tensor_of(v, "int8", device) for v in ([10, 100, -100], [8, 100, -100]))
    got = ops.quantized_elementwise(x, y, fn="add", x_scale=0.5, y_scale=0.25, out_scale=0.5)
    assert_same(got, [14, 127, -128], "int8")


def test_ties_round_to_even(device):
    got = ops.quantized_elementwise(tensor_of(CODES, "int8", device), 0.0, "add", 1, 1, 2)
    assert_same(got, np.rint(CODES / 2).astype(np.int8), "int8")


def test_division_by_zero_saturates(device):
    x, y = (tensor_of(v, "int8", device) for v in ([3, -3], [0, 0]))
    assert ops.quantized_elementwise(x, y, "div", 1, 1, 1).tolist() == [127, -128]


@pytest.mark.parametrize("name", ["x_scale", "y_scale", "out_scale"])
@pytest.mark.parametrize("scale", [0, -0.5, inf, nan])
def test_a_scale_must_be_a_positive_step(name, scale):
    x = tensor_of([1], "int8")
    scales = {"x_scale": 1, "y_scale": 1, "out_scale": 1, name: scale}
    with refused(ValueError, "quantized_elementwise", f"{name} is {scale}"):
        ops.quantized_elementwise(x, x, "add", **scales)


def test_other_dtypes_and_functions_are_named():
    x = tensor_of([1], "int8")
    with refused(TypeError, "quantized_elementwise", "x is uint8", "must be int8"):
        ops.quantized_elementwise(tensor_of([1], "uint8"), x, "add", 1, 1, 1)
    with refused(TypeError, "quantized_elementwise", "y is float64", "float32"):
        ops.quantized_elementwise(x, tensor_of([1], "float64"), "add", 1, 1, 1)
    with refused(ValueError, "quantized_elementwise", "fn", "mod", "pow"):
        ops.quantized_elementwise(x, x, "mod", 1, 1, 1)
