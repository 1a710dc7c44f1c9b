"""elementwise_add and its family: values in each dtype, broadcasting with `axis`, and Python
numbers."""

from math import nan

import numpy as np
import pytest
import torch
from ext_tensor import ops
from support import reference
from support.asserts import assert_same, assert_within, refused
from support.reference import COMPLEXES, FLOATS, FNS, HALVES, INTEGERS, UFUNCS
from support.tensors import all_pairs, randn, random_bits, special_floats, tensor_of, to, values_of


def op_of(fn):
    return getattr(ops, f"elementwise_{fn}")


@pytest.mark.parametrize("fn", FNS)
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_exact_and_wrap(dtype, fn, device):
    limits = np.iinfo(dtype)
    edges = [limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, 64, limits.max - 1, limits.max]
    x, y = (
        np.concatenate([side, values_of(random_bits(150, dtype))])
        for side in all_pairs(reference.wrap(edges, dtype))
    )
    if fn == "div":
        y[y == 0] = 5
    got = op_of(fn)(tensor_of(x, dtype, device), tensor_of(y, dtype, device))
    assert_same(got, reference.integer_binary(fn, x, y), dtype)


@pytest.mark.parametrize("fn", FNS[:6])
@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_are_correctly_rounded(dtype, fn, device):
    x, y = (
        torch.cat([tensor_of(side, dtype), randn(2000, dtype), random_bits(2000, dtype)])
        for side in all_pairs(special_floats(dtype))
    )
    want = reference.float_binary(fn, values_of(x), values_of(y), dtype)
    assert_same(op_of(fn)(*to(device, x, y)), want, dtype, signed_zeros=fn not in ("min", "max"))


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_pow_is_within_four_ulp(dtype, device):
    x = torch.cat([randn(2000, dtype).abs() * 3 + 0.25, randn(501, dtype) - 6])
    y = torch.cat([randn(2000, dtype), randn(501, dtype).round()])
    want = np.power(values_of(x).astype(np.longdouble), values_of(y)).astype(np.float64)
    if dtype in HALVES:
        bound = 4 * reference.ulp(want, "float32") + reference.ulp(want, dtype) / 2
    else:
        bound = 4 * reference.ulp(want, dtype)
    assert_within(ops.elementwise_pow(*to(device, x, y)), want, bound, dtype)


def test_float_pow_is_within_four_ulp_to_the_ends_of_the_range(device):
    x = torch.cat([random_bits(3000, "float32").abs(), torch.rand(3000) + 0.5])
    x = x[x.isfinite() & (x > 0) & (x != 1)]
    y = (torch.rand(len(x)) * 280 - 153) / x.double().log2().float()
    want = np.power(x.double().numpy(), y.double().numpy())
    bound = 4 * reference.ulp(want, "float32")
    assert_within(ops.elementwise_pow(*to(device, x, y)), want, bound, "float32")


@pytest.mark.parametrize("dtype", HALVES)
def test_a_power_of_any_half_is_rounded_from_within_four_ulp_of_a_float(dtype, device):
    x = torch.arange(-(2**15), 2**15).short().view(getattr(torch, dtype))
    x = x[x.isfinite() & (x != 0)]
    y = torch.cat([randn((24, len(x)), dtype), random_bits(8 * len(x), dtype).view(8, -1)])
    y[:6] = torch.tensor([[2], [3], [-1], [0.5], [0], [1000]])
    y[6:12] *= 10
    want = x.double() ** y.double()
    got = ops.elementwise_pow(*to(device, x, y)).cpu()
    low, high = ((want * (1 + error)).to(x.dtype) for error in (-(2**-22), 2**-22))
    assert ((got == low) | (got == high) | (got.isnan() & want.isnan())).all()


@pytest.mark.parametrize(("base", "power"), [(-1.5, 3), (0, 1), (1e-40, 1), (2, 500), (3, 2)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_power_does_not_depend_on_its_neighbours(dtype, base, power, device):
    x, y = to(device, randn(256, dtype).abs() + 0.5, randn(256, dtype))
    y[128:] = 2
    alone = ops.elementwise_pow(x, y)
    x[::2], y[::2] = base, power
    assert_same(ops.elementwise_pow(x, y)[1::2], alone[1::2])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_fractional_power_of_minus_zero_or_minus_infinity_has_no_sign(dtype, device):
    x, y = tensor_of([[-0.0], [-np.inf]], dtype, device), tensor_of([1.5, -1.5], dtype, device)
    assert_same(ops.elementwise_pow(x, y), tensor_of([[0, np.inf], [np.inf, 0]], dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_pow_has_the_special_cases_of_c(dtype, device):
    sizes = np.array([0, 0.5, 1, 2, 3, np.inf])
    x, y = all_pairs(np.concatenate([sizes, -sizes, [nan]]))
    with np.errstate(all="ignore"):
        want = np.power(x.astype(np.longdouble), y).astype(np.float64)
    special = ~np.isfinite(want) | (want == 0) | (x == 1) | (y == 0) | np.isinf(y)
    got = ops.elementwise_pow(*(tensor_of(v[special], dtype, device) for v in (x, y)))
    assert_same(got, want[special], dtype)


@pytest.mark.parametrize("fn", FNS[:4])
@pytest.mark.parametrize("dtype", COMPLEXES)
def test_complex_arithmetic_is_right_to_rounding(dtype, fn, device):
    x, y = randn((7, 143), dtype), randn(143, dtype)
    want = UFUNCS[fn](values_of(x).astype(np.clongdouble), values_of(y))
    bound = 3 * np.finfo(dtype).eps * np.abs(want)
    assert_within(op_of(fn)(*to(device, x, y)), want, bound, dtype)


def test_complex_division_does_not_overflow_on_the_way(device):
    x = tensor_of([2.0**100 * (1 + 1j), 2.0**-100 * (1 + 1j)], "complex64", device)
    assert ops.elementwise_div(x, x).tolist() == [1, 1]


def test_integer_division_truncates_and_the_least_over_minus_one_wraps(device):
    x, y = (tensor_of(v, "int32", device) for v in ([-7, 7, -(2**31)], [2, -2, -1]))
    assert ops.elementwise_div(x, y).tolist() == [-3, -3, -(2**31)]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_short_integers_divide_exactly_at_and_beside_each_multiple(dtype, device):
    limits = np.iinfo(dtype)
    y = np.setdiff1d(np.arange(limits.min, limits.max + 1), [0])
    x = np.stack([limits.max // abs(y) * abs(y) - less for less in (0, 1)]).clip(0)
    x = np.concatenate([x, -x]) if limits.min else x
    got = ops.elementwise_div(*(tensor_of(v.astype(dtype), dtype, device) for v in (x, y)))
    assert_same(got, np.trunc(x / y).astype(dtype))


def test_integer_pow_is_exact_past_the_digits_of_a_double(device):
    x, y = (tensor_of(v, "int64", device) for v in ([123456789, 3], [2, 39]))
    assert ops.elementwise_pow(x, y).tolist() == [123456789**2, 3**39]


def test_a_negative_exponent_gives_zero_unless_the_base_is_one_or_minus_one(device):
    x, y = (tensor_of(v, "int32", device) for v in ([2, 0, 1, -1, -1], [-1, -1, -5, -5, -4]))
    assert ops.elementwise_pow(x, y).tolist() == [0, 0, 1, -1, 1]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_an_integer_divided_by_zero_is_refused(dtype, device):
    x, y = np.ones(70001, dtype), np.ones(70001, dtype)
    y[-1] = 0
    with refused(ValueError, "elementwise_div", "y", "zero"):
        ops.elementwise_div(tensor_of(x, dtype, device), tensor_of(y, dtype, device))
    with refused(ValueError, "elementwise_div", "y", "zero"):
        ops.elementwise_div(tensor_of(x, dtype, device), 0)


@pytest.mark.parametrize(("fn", "want"), [("min", [1, nan, 10]), ("max", [10, nan, 11])])
def test_min_and_max_give_nan_from_either_side_of_a_broadcast(fn, want, device):
    column, ten = to(device, torch.tensor([[1], [nan], [11]]), torch.tensor([10.0]))
    assert_same(op_of(fn)(column, ten), np.array(want)[:, None])
    assert_same(op_of(fn)(ten, column), np.array(want)[:, None])
    assert_same(op_of(fn)(ten, nan), [nan])


@pytest.mark.parametrize(
    ("high", "low", "axis", "aligned"),
    [
        ((2, 3, 4, 5), (5,), -1, (5,)),
        ((2, 3, 4, 5), (4, 1), -1, (4, 1)),
        ((2, 1, 4), (3, 1), -1, (3, 1)),
        ((2, 3, 4, 5), (2,), 0, (2, 1, 1, 1)),
        ((2, 3, 4, 5), (3,), 1, (3, 1, 1)),
        ((3, 3, 3, 3), (3,), 2, (3, 1)),
        ((2, 3, 4, 5), (5,), 3, (5,)),
        ((2, 3, 4, 5), (3, 4), 1, (3, 4, 1)),
        ((2, 3, 4, 5), (2, 1, 4), 0, (2, 1, 4, 1)),
        ((2, 3, 4, 5), (), 2, ()),
        pytest.param((2, 3, 4, 5), (4, 5, 1), 2, (4, 5), id="a-trailing-one-is-dropped"),
        pytest.param((2, 3, 4, 5), (5, 1, 1), 3, (5,), id="trailing-ones-are-dropped"),
        pytest.param((2, 1, 4, 5), (3, 1), 1, (3, 1, 1), id="both-sides-broadcast"),
        pytest.param((2, 1, 4), (1, 3, 4), 0, (1, 3, 4), id="equal-ranks-take-zero"),
        pytest.param((2, 3), (2, 3), 7, (2, 3), id="equal-shapes-ignore-axis"),
    ],
)
def test_the_operand_of_lower_rank_starts_at_axis(high, low, axis, aligned, device):
    a, b = randn(high), randn(low)
    assert_same(ops.elementwise_sub(*to(device, a, b), axis=axis), a - b.reshape(aligned))
    assert_same(ops.elementwise_sub(*to(device, b, a), axis=axis), b.reshape(aligned) - a)


@pytest.mark.parametrize(
    ("x", "y", "axis"),
    [
        ((2, 3, 4), (3,), -1),
        ((2, 3, 4), (4,), 1),
        ((2, 3, 4), (4,), -2),
        ((2, 3, 4), (4, 2), 2),
        ((2, 3, 4), (4,), 9),
        ((2, 3, 4), (1, 3, 4), 1),
        ((2, 0), (2, 3), -1),
    ],
)
def test_shapes_that_do_not_line_up_are_named(x, y, axis):
    words = [] if axis == -1 else ["axis", str(axis)]
    with refused(ValueError, "elementwise_mul", str(list(x)), str(list(y)), *words):
        ops.elementwise_mul(torch.ones(x), torch.ones(y), axis=axis)


@pytest.mark.parametrize("fn", FNS[:6])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_python_number_takes_the_computing_type_on_either_side(dtype, fn, device):
    x = randn(1001, dtype)
    values, x = values_of(x), x.to(device)
    for number in (0.1, 3):
        assert_same(op_of(fn)(x, number), reference.float_binary(fn, values, number, dtype), dtype)
        assert_same(op_of(fn)(number, x), reference.float_binary(fn, number, values, dtype), dtype)


def test_a_number_past_the_range_of_a_half_tensor_is_not_rounded_to_it(device):
    x = tensor_of([2**-10], "float16", device)
    assert_same(ops.elementwise_mul(x, 2**20), [1024], "float16")


@pytest.mark.parametrize("dtype", INTEGERS)
def test_an_integer_tensor_takes_every_number_that_it_can_hold(dtype, device):
    zeros = tensor_of([0] * 70, dtype, device)
    for number in (np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max - 1):
        assert_same(ops.elementwise_add(zeros, number), np.full(70, number, dtype), dtype)


@pytest.mark.parametrize(
    ("dtype", "number"),
    [("int8", 128), ("uint8", -1), ("uint64", -1), ("int32", 1.5), ("int64", 2**63), ("int8", nan)],
)
def test_a_number_that_an_integer_tensor_cannot_hold_is_refused(dtype, number):
    with refused(ValueError, "elementwise_add", "y", str(number), dtype):
        ops.elementwise_add(tensor_of([1], dtype), number)


def test_only_a_complex_tensor_takes_a_complex_number(device):
    assert ops.elementwise_mul(tensor_of([1 + 2j], "complex64", device), 1j).tolist() == [-2 + 1j]
    with refused(ValueError, "elementwise_mul", "y", "float32"):
        ops.elementwise_mul(torch.ones(1, device=device), 1j)


@pytest.mark.parametrize("dtype", ["int16", "int64", *FLOATS, "complex128"])
def test_a_rank_zero_cpu_tensor_goes_with_any_place(dtype, device):
    x, three = tensor_of([5, 7], dtype, device), tensor_of(3, dtype)
    after, before = ops.elementwise_sub(x, three), ops.elementwise_sub(three, x)
    assert after.device == before.device == x.device
    assert (after.tolist(), before.tolist()) == ([2, 4], [-2, -4])


def test_mixed_dtypes_are_refused_with_advice_to_cast():
    with refused(TypeError, "elementwise_add", "x is float32", "y is float64", "cast"):
        ops.elementwise_add(torch.ones(2), torch.ones(2, dtype=torch.float64))


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [("add", "bool"), ("mul", "float8_e5m2"), *((fn, "complex64") for fn in FNS[4:])],
)
def test_a_dtype_that_the_op_lacks_is_named(fn, dtype):
    x = tensor_of(np.ones(2), dtype)
    with refused(TypeError, f"elementwise_{fn}", f"x is {dtype}"):
        op_of(fn)(x, x)


def test_two_numbers_are_refused():
    with refused(TypeError, "elementwise_add"):
        ops.elementwise_add(1.0, 2.0)
