"""cast and cast_grad, between every pair of dtypes: rounding, ties, overflow and special values."""

import functools
from math import inf, nan

import ext_tensor as et
import numpy as np
import pytest
import torch
from ext_tensor import ops
from support import reference
from support.asserts import assert_same, refused
from support.reference import DTYPES, FLOAT8S, FORMATS, HALVES, INTEGERS, PARTS
from support.tensors import LaidOut, blank, random_bits, special_floats, tensor_of, values_of

NARROW_FLOATS = FLOAT8S + HALVES


def every_code(dtype):
    kind = getattr(torch, dtype)
    codes = np.arange(256**kind.itemsize).astype(f"i{kind.itemsize}")
    return torch.from_numpy(codes).view(kind)


def hard_integers():
    """The ends of every range, and each side of a tie in every float format."""
    values = {0, 3, 100, 447, 448, 464, 465, 57344, 61439, 61440, 65504, 65519, 65520}
    for power in (0, 7, 8, 11, 12, 15, 16, 24, 25, 30, 31, 32, 40, 53, 54, 62, 63, 64):
        values |= {2**power + step for step in (-1, 0, 1)}
        for form in FORMATS.values():
            if power >= form.digits:
                ties = [2**power + odd * 2 ** (power - form.digits) for odd in (1, 3)]
                values |= {tie + step for tie in ties for step in (-1, 0, 1)}
    return sorted(values | {-value for value in values})


def hard_floats():
    values = [0.1, 0.49, 0.99, 1.5, 127.5, 128.5, 255.9, 2**31 - 0.5, 2**31 + 0.5, 2**32 - 0.5]
    values += [float(value) for value in hard_integers() if value > 0]
    for dtype, form in FORMATS.items():
        values += special_floats(dtype).tolist()
        for start in (0.0, 2.0**form.least_exponent, 1.0, form.largest):
            gap = float(reference.ulp(start, dtype))
            values += [start + odd * gap / 2 for odd in (-1, 1, 3)]
    return with_neighbours(np.array(values))


@np.errstate(over="ignore")
def with_neighbours(values):
    """Both signs of the values, and of the float64 and float32 numbers next to each."""
    steps = [np.nextafter(v, end) for v in (values, values.astype("f4")) for end in (-inf, inf)]
    values = np.concatenate([values, *steps])
    return np.concatenate([values, -values])


@functools.cache
def hard_values(dtype):
    if dtype == "bool":
        return np.arange(131) % 3 == 0
    if dtype in INTEGERS:
        return reference.wrap(hard_integers(), dtype)
    if dtype in PARTS:
        real = hard_values(PARTS[dtype])
        values = np.concatenate([real, real, np.zeros_like(real)]).astype(np.complex128)
        values.imag = np.concatenate([np.roll(real, 7), np.zeros_like(real), real])
        return values
    return reference.round_to(hard_floats(), dtype)


def check_casts(x, targets, device):
    values, x = values_of(x), x.to(device)
    for target in targets:
        assert_same(ops.cast(x, target), reference.cast(values, target), target, note=target)


@pytest.mark.parametrize("source", DTYPES)
def test_limits_ties_and_special_values_cast_exactly_to_every_dtype(source, device):
    check_casts(tensor_of(hard_values(source), source), DTYPES, device)


@pytest.mark.parametrize("source", [*INTEGERS, "float32", "float64", *PARTS])
def test_random_bits_cast_exactly_to_every_dtype(source, device):
    check_casts(random_bits(301, source), DTYPES, device)


WIDE_DTYPES = ["int32", "int64", "uint32", "uint64", "float32", "float64"]


@pytest.mark.parametrize("bound", [2**24, 2**31])
@pytest.mark.parametrize("source", WIDE_DTYPES)
def test_values_that_all_fit_an_int32_cast_exactly_to_every_dtype(source, bound, device):
    """The CPU has a short cut for these, which it leaves at the first larger value."""
    values = hard_values(source)
    fitting = values[np.abs(values.astype("f8")) < bound]
    check_casts(tensor_of(np.random.default_rng(0).permutation(fitting), source), DTYPES, device)


@pytest.mark.parametrize("source", WIDE_DTYPES)
def test_one_large_value_among_small_ones_casts_exactly(source, device):
    sizes = [2**24 + 2**16 + 1, 2**31 - 1, 2**31, 2**31 + 1, 2**32 - 1, 2**32 + 5, 2**63 + 5]
    large = sizes + [-size for size in sizes]
    if source in INTEGERS:
        large = reference.wrap(large, source)
    else:
        large = reference.round_to(np.array([*large, inf, -inf, nan], "f8"), source)
    for number, value in enumerate(large):
        values = np.arange(128, dtype=large.dtype)
        values[7 * number] = value
        check_casts(tensor_of(values, source), DTYPES, device)


@pytest.mark.parametrize("source", NARROW_FLOATS)
def test_every_code_of_a_narrow_float_casts_exactly_to_every_dtype(source, device):
    check_casts(every_code(source), DTYPES, device)


def every_tie(dtype):
    """The point above each number that is not negative, at which rounding turns to the next."""
    codes = values_of(every_code(dtype))
    sizes = codes[np.isfinite(codes) & ~np.signbit(codes)]
    return sizes + reference.ulp(sizes, dtype) / 2


@pytest.mark.parametrize("source", ["float32", "float64", *PARTS])
@pytest.mark.parametrize("target", NARROW_FLOATS)
def test_every_tie_goes_to_even_and_its_neighbours_to_the_nearest(source, target, device):
    check_casts(tensor_of(with_neighbours(every_tie(target)), source), [target], device)


@pytest.mark.parametrize("target", NARROW_FLOATS)
def test_the_integers_at_and_beside_every_tie_are_rounded_once(target, device):
    sizes = {int(tie) + step for tie in every_tie(target) if tie < 2**64 for step in (-1, 0, 1)}
    integers = sorted(sizes | {-size for size in sizes})
    for source in INTEGERS:
        least, most = np.iinfo(source).min, np.iinfo(source).max
        held = np.array([value for value in integers if least <= value <= most], source)
        check_casts(tensor_of(held, source), [target], device)


@pytest.mark.parametrize("source", NARROW_FLOATS)
def test_every_code_of_a_narrow_float_casts_alike_from_a_strided_tensor(source, device):
    x = every_code(source).view(16, -1)
    for target in DTYPES:
        want = ops.cast(x, target)
        for layout in ("stepped", "transposed"):
            out = blank(x.shape, target, "dense", device)
            ops.cast(LaidOut(x, layout, device), target, out=out)
            assert_same(out, want, note=(target, layout))


@pytest.mark.parametrize(
    ("source", "value", "target", "want"),
    [
        # By way of float32, each of these would land on a tie and then go the wrong way.
        ("float64", 63343.99805, "float16", 63328),
        ("float64", 1 + 2**-11 + 2**-40, "float16", 1 + 2**-10),
        ("float64", 1 + 2**-8 + 2**-40, "bfloat16", 1 + 2**-7),
        ("float64", 1 + 2**-4 + 2**-40, "float8_e4m3fn", 1.125),
        ("int64", 2**24 + 2**16 + 1, "bfloat16", 2**24 + 2**17),
        ("uint64", 2**63 + 2**39 + 1, "float32", 2.0**63 + 2.0**40),
    ],
)
def test_a_value_is_rounded_only_once(source, value, target, want, device):
    assert_same(ops.cast(tensor_of([value], source, device), target), [want], target)


@pytest.mark.parametrize(
    ("target", "values", "want"),
    [
        ("float8_e4m3fn", [464, 465, -465, inf], [448, nan, nan, nan]),
        ("float8_e5m2", [61439, 61440, -61440], [57344, inf, -inf]),
        ("float16", [65519, 65520, -65520], [65504, inf, -inf]),
    ],
)
def test_overflow_gives_infinity_or_nan_where_there_is_none(target, values, want, device):
    assert_same(ops.cast(tensor_of(values, "float32", device), target), want, target)


def test_floats_truncate_and_saturate_and_nan_gives_zero(device):
    x = tensor_of([1.9, -1.9, inf, -1e30, nan], "float32", device)
    assert ops.cast(x, "int32").tolist() == [1, -1, 2**31 - 1, -(2**31), 0]
    assert ops.cast(x, "uint8").tolist() == [1, 0, 255, 0, 0]


def test_int8_keeps_its_sign_as_a_float(device):
    assert ops.cast(tensor_of([127, -128], "int8", device), "float32").tolist() == [127, -128]


def test_any_nonzero_byte_of_a_bool_reads_as_one(device):
    x = torch.arange(256).to(torch.uint8).to(device).view(torch.bool)
    for target in DTYPES[1:]:
        assert_same(ops.cast(x, target), [0] + [1] * 255, target, note=target)


def test_a_cast_to_the_same_dtype_gives_new_storage(device):
    x = torch.arange(5.0, device=device)
    results = ops.cast(x, "float32"), et.from_dlpack(x).cast("float32")
    x.zero_()
    for result in results:
        assert_same(result, [0, 1, 2, 3, 4])


def test_a_cast_may_overwrite_its_input_at_the_same_width(device):
    x = torch.arange(1001.0, device=device)
    ops.cast(x, "int32", out=x.view(torch.int32))
    assert x.view(torch.int32).tolist() == list(range(1001))


def test_an_unknown_dtype_is_named():
    with refused(TypeError, "cast", "dtype", "float24"):
        ops.cast(torch.ones(2), "float24")


@pytest.mark.parametrize("source", [*FORMATS, *PARTS])
def test_the_gradient_is_y_grad_in_xs_dtype(source, device):
    x = torch.empty((3, 50), dtype=getattr(torch, source), device=device)
    for target in [*FORMATS, *PARTS]:
        y_grad = ops.cast(torch.randn((3, 50), dtype=torch.complex128, device=device), target)
        assert_same(ops.cast_grad(x, y_grad, target), ops.cast(y_grad, source).cpu(), source)


def test_the_gradient_keeps_y_grads_layout_and_may_be_unwanted(device):
    x, y_grad = torch.ones(3, 5, device=device), torch.randn(5, 3, device=device).half().t()
    assert ops.cast_grad(x, y_grad, "float16").stride() == y_grad.stride()
    assert ops.cast_grad(x, y_grad, "float16", out=False) is None


def test_the_gradient_refuses_integers_and_another_shape():
    with refused(TypeError, "cast_grad", "x is int64"):
        ops.cast_grad(torch.arange(3), torch.ones(3), "float32")
    with refused(ValueError, "cast_grad", "y_grad", "[1]", "[3]"):
        ops.cast_grad(torch.ones(3), torch.ones(1), "float32")
