"""The type that a formula computes in, and how its values are rounded."""

import ext_tensor as et
import numpy as np
import pytest
import torch
from support.asserts import assert_same
from support.formulas import FormulaFile, gradients_of
from support.reference import FORMATS
from support.tensors import special_floats, tensor_of

formulas = FormulaFile()

NARROW = ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32"]
WHOLE = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"]


def awkward_reals(dtype):
    """Each format's special values and ties, the ends of the integers, and their neighbours."""
    values = [special_floats(each) for each in NARROW]
    for form in (FORMATS[each] for each in NARROW):
        step, least = 2.0**-form.digits, 2.0 ** (form.least_exponent - form.digits)
        last_step = step * 2.0 ** np.floor(np.log2(form.largest))
        values.append([1 + step, 1 + 3 * step, least, 3 * least, form.largest + last_step])
    values.append([2.0**power - less for power in (7, 8, 15, 16, 31, 32, 63) for less in (0, 0.5)])
    x = torch.from_numpy(np.concatenate(values)).to(getattr(torch, dtype))
    x = torch.cat([x, x.nextafter(x * 2), x.nextafter(x / 2)])
    return torch.cat([x, -x]).repeat(2)  # as a CPU stores the last few by another path


def awkward_integers():
    sizes = [2**power + step for power in (0, 7, 8, 15, 16, 24, 31, 32, 62) for step in (-1, 0, 1)]
    sizes += [2**40 + 2**32 + 1, 2**62 + 2**38 + 1]  # just past a tie of bfloat16, and of float32
    return torch.tensor(sizes + [-size for size in sizes])


def converter(name, source, targets, wide):
    """An op that gives x as an output of some dtype, and as `O(x)` in a wider one."""
    return formulas.add(f"""
op {name}(x: T[*], dtype: O) -> (stored: nograd O[*], on_the_way: nograd {wide}[*])
    where T: {source}; O: {" | ".join(targets)} {{
  stored = x;
  on_the_way = O(x);
}}""")


real_to_real = converter("real_to_real", "float32 | float64", NARROW, "T")
real_to_whole = converter("real_to_whole", "float32 | float64", WHOLE, "int64")
whole_to_whole = converter("whole_to_whole", "int64", WHOLE, "int64")
whole_to_real = converter("whole_to_real", "int64", NARROW, "float32")


@pytest.mark.parametrize("target", NARROW + WHOLE)
@pytest.mark.parametrize("source", ["float32", "float64", "int64"])
def test_an_output_and_a_conversion_round_once_as_cast_does(source, target, device):
    if source == "int64":
        x, op = awkward_integers(), whole_to_real if target in NARROW else whole_to_whole
    else:
        x, op = awkward_reals(source), real_to_real if target in NARROW else real_to_whole
    want = et.ops.cast(x, target)
    stored, on_the_way = op(x.to(device), target)
    assert_same(stored, want, target)
    if op is whole_to_real:  # on the way, an integer becomes a real before it is rounded
        want = et.ops.cast(x.float(), target)
    assert_same(on_the_way, et.ops.cast(want, on_the_way.dtype))


named_dtypes = formulas.add("""
op named_dtypes(x: float32[*], scale: float)
    -> (y: float32[*], half: float32[*], tiny: float32[*], n: int64[*], any: int64[*]) {
  y = bfloat16(x) * x;
  half = float16(scale);
  tiny = float8_e4m3fn(x);
  n = int8(x) + uint8(int32(x));
  any = bool(x);
}""")


def test_a_dtype_rounds_by_its_name_and_the_gradient_passes_through(device):
    x = tensor_of([257, 0], "float32", device)
    results = named_dtypes(x, 2049.0000001)
    wanted = [[256 * 257, 0], [2050, 2050], [256, 0], [127 + 1, 0], [1, 0]]
    assert [each.tolist() for each in results] == wanted
    assert gradients_of(lambda x: named_dtypes(x, 1.0)[0], x)[0].tolist() == [256 + 257, 0]


mixed = formulas.add("""
op mixed(a: A[*], b: B[*], dtype: O = float32) -> (y: O[*])
    where A: bfloat16 | float64; B: float16 | float32; O: float16 | float32 | float64 {
  y = (a + b) - a;
}""")


@pytest.mark.parametrize(
    ("a_type", "b_type", "y_type", "large", "want"),
    [
        ("bfloat16", "float16", "float16", 2**20, 1),
        ("bfloat16", "float16", "float32", 2**30, 0),
        ("bfloat16", "float32", "float16", 2**30, 0),
        ("float64", "float16", "float16", 2**30, 1),
        ("bfloat16", "float32", "float64", 2**30, 1),
    ],
)
def test_arithmetic_is_in_float32_unless_a_tensor_is_float64(
    a_type, b_type, y_type, large, want, device
):
    a, b = tensor_of([large], a_type, device), tensor_of([1], b_type, device)
    assert_same(mixed(a, b, y_type), [want], y_type)
    a_grad, b_grad = gradients_of(lambda a, b: mixed(a, b, y_type), a, b)
    assert_same(a_grad, [0], a_type)
    assert_same(b_grad, [1], b_type)


def test_a_dtype_attribute_has_its_default(device):
    ones = torch.ones(2, device=device)
    assert mixed(ones.bfloat16(), ones).dtype == torch.float32


short_integers = formulas.add("""
op short_integers(a: int16[*], b: uint32[*], c: bool[*]) -> (y: int64[*], ratio: float32[*]) {
  y = a * a * a + b + (c + c);
  ratio = a / (a - 1 + c);
}""")


def test_short_integers_and_bools_compute_in_64_bits(device):
    given = [(32767, "int16"), (2**32 - 1, "uint32"), (True, "bool")]
    y, ratio = short_integers(*(tensor_of([value], dtype, device) for value, dtype in given))
    assert (y.item(), ratio.item()) == (32767**3 + 2**32 + 1, 1)


dequantise = formulas.add("""
op dequantise(q: Q[..., H], scale: float32[...]) -> (y: float32[..., H])
    where Q: float8_e4m3fn | float8_e5m2 {
  y = q * scale;
}""")


@pytest.mark.parametrize("dtype", NARROW[:2])
def test_a_float8_input_is_read_and_gets_no_gradient(dtype, device):
    q, scale = tensor_of([[1.5, -448]], dtype, device), tensor_of([2], "float32", device)
    assert dequantise(q, scale).tolist() == [[3, -896]]
    assert gradients_of(lambda scale: dequantise(q, scale), scale)[0].tolist() == [-446.5]
