"""What the notation promises of reductions, branches, indices, constants and operands."""

import math
from math import inf, nan

import pytest
import torch
from support.asserts import assert_same, refused
from support.formulas import FormulaFile, gradients_of
from support.tensors import tensor_of
from torch.testing import assert_close

formulas = FormulaFile()


@pytest.fixture
def floats(device):
    return lambda values: tensor_of(values, "float32", device)


@pytest.fixture
def integers(device):
    return lambda values: tensor_of(values, "int64", device)


def assert_gradients(function, inputs, *wanted):
    for got, want in zip(gradients_of(function, *inputs), wanted, strict=True):
        assert_same(got, want, signed_zeros=False)


# ---- Reductions ----

reduce = formulas.add("""
op reduce(x: float32[..., H])
    -> (total: float32[...], average: float32[...], spread: float32[...], top: float32[...],
        bottom: float32[...], place: int64[...], soft: float32[...]) {
  total = sum(x); average = mean(x); spread = var(x);
  top = max(x); bottom = min(x); place = argmax(x); soft = logsumexp(x);
}""")
REDUCTIONS = ["sum", "mean", "var", "max", "min", "argmax", "logsumexp"]


def reduction(name):
    return lambda x: reduce(x)[REDUCTIONS.index(name)]


def test_each_reduction_runs_along_the_last_dim(floats):
    results = reduce(floats([[[1, 2, 6, 3]], [[0, -4, 0, 0]]]))
    wanted = [[12, -4], [3, -1], [3.5, 3], [6, 0], [1, -4], [2, 0]]
    for got, want in zip(results, wanted, strict=False):
        assert_same(got, [[want[0]], [want[1]]], signed_zeros=False)
    assert results[-1][1].item() == pytest.approx(math.log(3 + math.exp(-4)))


def test_a_tie_shares_the_gradient_equally(floats):
    x = floats([[5, 1, 5, 1, 5, 5], [2, 2, 2, 3, 2, 9]])
    assert_gradients(reduction("max"), [x], [[0.25, 0, 0.25, 0, 0.25, 0.25], [0, 0, 0, 0, 0, 1]])
    assert_gradients(reduction("min"), [x], [[0, 0.5, 0, 0.5, 0, 0], [0.25] * 3 + [0, 0.25, 0]])


def test_a_nan_anywhere_is_the_max_and_the_min(floats):
    x = floats([[nan, 1, inf], [1, nan, -inf], [inf, 1, nan]])
    for name in ["max", "min", "logsumexp"]:
        assert reduction(name)(x).isnan().all()
    assert reduction("argmax")(x).tolist() == [0, 1, 2]


def test_var_keeps_its_digits_far_from_zero(floats):
    x = floats([1e6, 1e6 + 1, 1e6 + 2, 1e6 + 3])
    assert reduction("var")(x).item() == 1.25
    assert_gradients(reduction("var"), [x], [-0.75, -0.25, 0.25, 0.75])


def test_logsumexp_never_overflows_and_takes_infinities(floats):
    x = floats([[3e38, 3e38], [-3e38, -inf], [-inf, -inf], [inf, 0], [inf, inf], [-inf, 2]])
    assert_same(reduction("logsumexp")(x), floats([3e38, -3e38, -inf, inf, inf, 2]))
    (gradient,) = gradients_of(reduction("logsumexp"), floats([1e30, -inf, 1e30]))
    assert_close(gradient, floats([0.5, 0, 0.5]))


def test_a_row_of_no_elements_gives_each_reductions_identity(device):
    total, average, _, top, bottom, _, soft = reduce(torch.empty(0, device=device))
    assert_same(torch.stack([total, average, top, bottom, soft]), [0, nan, -inf, inf, -inf])


log_softmax = formulas.add("""
op log_softmax(x: float32[..., H]) -> (y: float32[..., H], z: float32[..., H]) {
  y = x - logsumexp(x);
  z = logsumexp(x) - x;
}""")


def test_a_large_logsumexp_loses_no_digits_in_a_difference(floats):
    y, z = log_softmax(floats([1e7, 1e7]))
    assert y.tolist() == (-z).tolist() == pytest.approx([-math.log(2)] * 2, rel=1e-6)


reduce_integers = formulas.add("""
op reduce_integers(n: int64[..., H])
    -> (total: int64[...], top: int64[...], bottom: int64[...], place: int32[...], odd: int8[...]) {
  total = sum(n); top = max(n); bottom = min(n); place = argmax(n); odd = sum(n % 2 != 0);
}""")


def test_reductions_of_integers_are_exact(integers):
    big = 2**60
    results = reduce_integers(integers([big + 1, big + 3, -big, big + 2]))
    assert [each.item() for each in results] == [2 * big + 6, big + 3, -big, 1, 2]


spreading = formulas.add("""
op spreading(x: float32[..., H], r: float32[...], s: float32[])
    -> (y: float32[..., H], z: float32[...]) {
  y = r;
  z = sum(s) + max(r) + H;
}""")


def test_a_value_of_the_row_or_of_the_call_is_broadcast_along_the_row(floats):
    x, r, s = floats([[0, 0, 0, 0]] * 2), floats([1, 2]), floats(10)
    y, z = spreading(x, r, s)
    assert (y.tolist(), z.tolist()) == ([[1] * 4, [2] * 4], [45, 46])
    assert_gradients(lambda *each: spreading(*each)[0], [x, r, s], x, [4, 4], 0)
    assert_gradients(lambda *each: spreading(*each)[1], [x, r, s], x, [1, 1], 8)


# ---- Branches ----

guarded = formulas.add("""
op guarded(x: float32[..., H], w: float32[H], r: float32[...])
    -> (y: float32[..., H], z: float32[...]) {
  root = sqrt(r);
  y = x > 0 ? w / x * root : x;
  z = r > 0 ? sum(x * root) : r;
}""")


def test_a_branch_that_is_not_taken_gives_no_nan_to_an_element_a_column_or_a_row(floats):
    x, w, r = floats([[2, 0], [-1, 0]]), floats([8, inf]), floats([4, -1])
    y, z = guarded(x, w, r)
    assert (y.tolist(), z.tolist()) == ([[8, 0], [-1, 0]], [4, -1])
    assert_gradients(lambda *each: guarded(*each)[0], [x, w, r], [[-4, 1], [1, 1]], [1, 0], [1, 0])
    assert_gradients(lambda *each: guarded(*each)[1], [x, w, r], [[2, 2], [0, 0]], [0, 0], [0.5, 1])


def test_a_branch_that_is_taken_keeps_its_nan(floats):
    inputs = floats([[2]]), floats([8]), floats([-1])
    assert guarded(*inputs)[0].isnan().all()
    assert all(each.isnan().all() for each in gradients_of(lambda *a: guarded(*a)[0], *inputs))


overflowing = formulas.add("""
op overflowing(x: float32[*], k: float32[*], form: int) -> (y: float32[*]) {
  e = exp(-x);
  y = form == 0 ? 1 / (1 + e)
    : form == 1 ? 1 / (1 + k * e)
    : form == 2 ? 1 / (1 + e / k)
    : form == 3 ? k / pow(1 + e, 2)
    : form == 4 ? 1 / fma(k, e, 1)
    : form == 5 ? rsqrt(1 + e * exp2(-x))
    : form == 6 ? 1 / (k * cosh(x))
    : form == 7 ? exp(-k * expm1(-x))
    : 1 / (1 + k * pow(3, -x));
}""")


@pytest.mark.parametrize("form", range(9))
def test_a_gradient_of_zero_times_an_overflow_is_zero(form, floats):
    x, k = floats([-200, -1e30]), floats([2, 2])
    assert overflowing(x, k, form).tolist() == [0, 0]
    assert_gradients(lambda x, k: overflowing(x, k, form), [x, k], [0, 0], [0, 0])


# ---- Indices ----

pick = formulas.add("""
op pick(x: float32[..., H], w: float32[H], t: I[...], ignored: int = -100) -> (y: float32[...])
    where I: int8 | int16 {
  y = t == ignored ? 0 : (x * w + column)[t];
}""")


def test_an_entry_is_of_any_expression_and_alone_gets_the_gradient(floats, device):
    x, w = floats([[1, 2, nan], [4, 5, 6], [nan, nan, nan]]), floats([10, 20, inf])
    t = tensor_of([1, 0, -100], "int8", device)
    assert pick(x, w, t).tolist() == [41, 40, 0]
    wanted = [[0, 20, 0], [10, 0, 0], [0, 0, 0]], [4, 2, 0]
    assert_gradients(lambda x, w: pick(x, w, t), [x, w], *wanted)


@pytest.mark.parametrize("index", [3, -1, -32768])
def test_an_index_out_of_range_is_named_with_its_value(index, floats, device):
    with refused(IndexError, "pick", f"t is {index}, but a row has 3 entries"):
        pick(floats([[1, 2, 3]] * 2), floats([1, 1, 1]), tensor_of([0, index], "int16", device))


indexed = formulas.add("""
op indexed(x: float32[..., H], t: int64[...], form: int) -> (y: float32[..., H]) {
  next = t + 1;
  y = form == 0 ? (x > 0 ? x[t] : 0)
    : form == 1 ? t < H && x[t] > 0
    : form == 2 ? t >= H || x[t] > 0
    : form == 3 ? x[next]
    : form == 4 ? x[H - 1] + x[argmax(x)]
    : form == 5 ? (x > 0 ? x : 7)[t]
    : (x + column)[t - 1];
}""")


def test_an_index_counts_only_if_some_element_takes_its_branch(floats, integers):
    assert indexed(floats([[-1, -2], [3, -4]]), integers([2**40, 1]), 0).tolist() == [
        [0, 0],
        [-4, 0],
    ]
    with refused(IndexError, f"t is {2**40}"):
        indexed(floats([[-1, 2]]), integers([2**40]), 0)


def test_and_and_or_guard_an_index_as_in_c(floats, integers):
    x, t = floats([[1, 1], [1, -1]]), integers([2, 1])
    assert indexed(x, t, 1)[:, 0].tolist() == [0, 0]
    assert indexed(x, t, 2)[:, 0].tolist() == [1, 0]


def test_an_index_may_be_computed(floats, integers):
    x = floats([-1, 5, 3])
    assert [indexed(x, integers(0), form)[0].item() for form in (3, 4, 5)] == [5, 8, 7]
    with refused(IndexError, "next is 3"):
        indexed(x, integers(2), 3)
    with refused(IndexError, "an index is -1"):
        indexed(x, integers(0), 6)


entry_of_any = formulas.add("""
def at(a, t) = a[t];
op entry_of_any(n: int64[..., H], keep: broadcast bool[..., H], t: int64[...])
    -> (m: int64[...], kept: bool[...], same: int64[...]) {
  m = n[t]; kept = keep[t]; same = at(t, t) + (keep ? t : t)[t];
}""")


def test_an_entry_is_also_of_integers_bools_and_broadcast_values(integers, device):
    keep = tensor_of([False, True], "bool", device)
    results = entry_of_any(integers([[1, 2**60 + 1], [3, 4]]), keep, integers([1, 0]))
    assert [each.tolist() for each in results] == [[2**60 + 1, 3], [True, False], [2, 0]]


# ---- Constants ----

constants = formulas.add("""
op constants(x: float32[*], big: float, n: int, on: bool = true, low: float = -inf)
    -> (half: float32[*], folded: float32[*], one: float32[*], exact: int64[*], rest: float32[*]) {
  half = x * (1/2);
  folded = x * (1e300 / 1e299 + (1e10 + 1 - 1e10));
  one = x * (exp(big) / exp(big) + (big + 1e-6 - big > 0));
  exact = n * n + on;
  rest = max(low, x * pi);
}""")


def test_division_is_real_and_constants_and_attributes_are_computed_in_double(floats):
    results = constants(floats(1), 500.0, 2**31 + 1)
    pi = floats(math.pi).item()
    assert [each.item() for each in results] == [0.5, 11, 2, (2**31 + 1) ** 2 + 1, pi]


# Each would give another result under the rules of Python, or from right to left.
PRECEDENCE = {
    "1 + 2 * 3": 7,
    "12 - 3 - 2": 7,
    "12 / 3 / 2": 2,
    "7 * 3 % 4": 1,
    "-7 % 3": -1,
    "1 << 1 + 1": 4,
    "3 < 1 << 2": 1,
    "2 & 2 == 2": 0,
    "0 == 1 < 0": 1,
    "1 | 3 ^ 3 & 2": 1,
    "1 || 0 && 0": 1,
    "!0 + 1": 2,
    "1 ? 2 : 0 ? 3 : 4": 2,
    "0 || 1 ? 5 : 6": 5,
    "1 - (2 - 3)": 2,
    "8 / (4 / 2)": 4,
    "8 / (2 * 2)": 2,
    "-(1.0 + 2) * - -2": -6,
    "1.f + .5 + 25e-2 + 0x1p-3": 1.875,
}
precedence = formulas.add(
    "op precedence(x: float32[..., H]) -> (y: nograd float32[..., H]) { y = "
    + "".join(f"column == {i} ? ({text}) : " for i, text in enumerate(PRECEDENCE))
    + "x; }"
)


def test_operators_bind_as_in_c(floats):
    results = precedence(floats([0] * len(PRECEDENCE))).tolist()
    assert dict(zip(PRECEDENCE, results, strict=True)) == PRECEDENCE


with_helpers = formulas.add("""
def twice(x) = once(x) + once(x);
def once(y) = y * H;
def cbrt(x) = x + 100;
def two() = 2;
op with_helpers(x: float32[..., H], y: float32[...]) -> (z: float32[..., H]) {
  z = twice(x) + cbrt(y) * two();
}""")


def test_a_helper_has_its_own_names_comes_in_any_order_and_hides_a_function(floats):
    assert with_helpers(floats([1, 2, 3]), floats(8)).tolist() == [222, 228, 234]


# ---- Operands ----

stopped = formulas.add("""
op stopped(x: float32[*], unused: float32[*])
    -> (y: float32[*], copy: nograd float32[*], n: int32[*], q: float8_e5m2[*]) {
  y = x * stop_gradient(x);
  copy = x; n = x; q = x;
}""")


def test_no_gradient_passes_stop_gradient_or_comes_from_a_nograd_output(floats):
    x = floats([3]).requires_grad_()
    assert [each.requires_grad for each in stopped(x, x)] == [True, False, False, False]
    assert_gradients(lambda x, unused: stopped(x, unused)[0], [x, x], [3], [0])


absent = formulas.add("""
op absent(x: float32[..., H], w: optional float32[H] = 2, b: optional float32[...] = -inf,
          keep: optional broadcast bool[..., H] = true, n: optional int64[] = -3)
    -> (y: float32[..., H]) {
  y = keep ? max(x * w, b) + n : 0;
}""")


def test_an_absent_input_stands_for_its_number(floats, integers, device):
    x = floats([[1, -4]])
    assert absent(x).tolist() == [[-1, -11]]
    assert absent(x, None, floats([0]), n=integers(1)).tolist() == [[3, 1]]
    assert absent(x, floats([0, 1]), keep=tensor_of([0, 1], "bool", device)).tolist() == [[0, -7]]
    assert_gradients(absent, [x], [[2, 2]])


one_hot = formulas.add("""
op one_hot(t: int64[...], r: float32[...], H: int) -> (y: float32[..., H]) {
  y = column == t ? r : 0;
}""")


def test_an_attribute_may_give_the_length_of_a_row(floats, integers):
    t, r = integers([2, 0]), floats([5, 6])
    assert one_hot(t, r, 3).tolist() == [[0, 0, 5], [6, 0, 0]]
    assert_gradients(lambda r: one_hot(t, r, 2), [r], [0, 1])


without_columns = formulas.add("""
op without_columns(a: float32[...], b: broadcast float32[...], s: float32[]) -> (y: float32[...]) {
  y = a * b + s;
}""")
scalars = formulas.add("op scalars(a: float32[], b: float32[]) -> (y: float32[]) { y = a * b; }")


def test_an_op_may_have_rows_alone_or_scalars_alone(floats):
    a, b, s = floats([[1, 2], [3, 4]]), floats([10, 20]), floats(1)
    assert without_columns(a, b, s).tolist() == [[11, 41], [31, 81]]
    assert_gradients(without_columns, [a, b, s], [[10, 20]] * 2, [4, 6], 4)
    assert scalars(floats(2), floats(3)).item() == 6
    assert_gradients(scalars, [floats(2), floats(3)], 3, 2)


exchange = formulas.add("""
op exchange(a: mut float32[*], b: mut bfloat16[*], step: float32[*]) -> (y: float32[*]) {
  old = a;
  a = b + step;
  b = old;
  y = a;
}""")


def test_a_mut_input_is_its_old_value_until_it_is_assigned(floats):
    a, b = floats([1, 2]), floats([10, 20]).bfloat16()
    assert exchange(a, b, floats([1])).tolist() == [11, 21]
    assert (a.tolist(), b.tolist()) == ([11, 21], [1, 2])
    assert "exchange_grad" not in formulas.library.__all__


recentre = formulas.add("""
op recentre(x: mut float32[..., H], seen: mut int64[...]) -> (first: float32[...]) {
  first = x[argmax(-x)];
  x = x - x[0] - mean(x) + seen;
  seen = seen + H;
}""")


@pytest.mark.parametrize("width", [4, 2**17])
def test_a_row_that_is_written_in_place_is_read_whole_first(width, floats, integers):
    x, seen = floats([[1, 3] * (width // 2)] * 2), integers([0, 10])
    assert recentre(x, seen).tolist() == [1, 1]
    assert x.tolist() == [[-2, 0] * (width // 2), [8, 10] * (width // 2)]
    assert seen.tolist() == [width, width + 10]
