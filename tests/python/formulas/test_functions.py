"""The value and the derivative of each function and operator of the notation."""

import itertools
import operator
from math import inf, nan

import pytest
import torch
from support.asserts import assert_same, assert_within
from support.formulas import FormulaFile, gradients_of
from support.tensors import tensor_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("formula_functions")]
formulas = FormulaFile(optimised=True)

ANY, POSITIVE, UNIT, ABOVE_ONE = (-4, 4), (0.1, 6), (-0.9, 0.9), (1.1, 6)


def away_from_zero(a):
    return (a.abs() + 0.5).floor().copysign(a)


# Each call, what it should give, and where its operands are drawn from.
REAL_CALLS = {
    "a + b": (operator.add, ANY),
    "a - b": (operator.sub, ANY),
    "a * b": (operator.mul, ANY),
    "a * a": (torch.square, ANY),
    "a / b": (operator.truediv, POSITIVE),
    "a % b": (torch.fmod, ANY),
    "-a": (operator.neg, ANY),
    **{
        f"{name}(a)": (getattr(torch, name), domain)
        for domain, names in [
            (ANY, "abs exp exp2 expm1 sin cos atan sinh cosh tanh asinh erf erfc sigmoid"),
            (ANY, "floor ceil trunc"),
            (POSITIVE, "log log2 log10 log1p sqrt rsqrt"),
            (UNIT, "tan asin acos atanh"),
            (ABOVE_ONE, "acosh"),
        ]
        for name in names.split()
    },
    **{
        f"{name}(a, b)": (getattr(torch, name), ANY)
        for name in ["atan2", "hypot", "copysign", "fmod", "fmax", "fmin"]
    },
    **{
        f"pow(a, {power})": (lambda a, power=power: a**power, POSITIVE)
        for power in [-1, -0.5, 0, 0.5, 1, 2, 3, 4, 5]
    },
    "pow(a, b)": (torch.pow, POSITIVE),
    "fabs(a)": (torch.abs, ANY),
    "cbrt(a)": (lambda a: (a.abs() ** (1 / 3)).copysign(a), ANY),
    "softplus(a)": (lambda a: torch.logaddexp(a, torch.zeros_like(a)), ANY),
    "rint(a)": (torch.round, ANY),
    "nearbyint(a)": (torch.round, ANY),
    "round(a)": (away_from_zero, ANY),
    "max(a, b)": (torch.maximum, ANY),
    "min(a, b)": (torch.minimum, ANY),
    "fdim(a, b)": (lambda a, b: (a - b).relu(), ANY),
    "clamp(a, b, c)": (torch.clamp, ANY),
    "fma(a, b, c)": (lambda a, b, c: a * b + c, ANY),
    "stop_gradient(lgamma(a))": (lambda a: a.detach().lgamma(), POSITIVE),
    "stop_gradient(tgamma(a))": (lambda a: a.detach().lgamma().exp(), POSITIVE),
}
PREDICATES = {
    "isnan(a)": torch.isnan,
    "isinf(a)": torch.isinf,
    "isfinite(a)": torch.isfinite,
    "signbit(a)": torch.signbit,
    "!a": lambda a: a == 0,
    "a < b": operator.lt,
    "a <= b": operator.le,
    "a > b": operator.gt,
    "a >= b": operator.ge,
    "a == b": operator.eq,
    "a != b": operator.ne,
    "a && b": torch.logical_and,
    "a || b": torch.logical_or,
}


def remainder(a, b):
    return 0 if b == 0 else abs(a) % abs(b) * (-1 if a < 0 else 1)


INTEGER_CALLS = {
    "a + b": operator.add,
    "a - b": operator.sub,
    "a * b": operator.mul,
    "a % b": remainder,
    "a & b": operator.and_,
    "a | b": operator.or_,
    "a ^ b": operator.xor,
    "a << b": lambda a, b: a << b if 0 <= b < 64 else 0,
    "a >> b": lambda a, b: a >> (b if 0 <= b < 64 else 63),
    "-a": lambda a, b: -a,
    "~a": lambda a, b: ~a,
    "abs(a)": lambda a, b: abs(a),
    "max(a, b)": max,
    "min(a, b)": min,
    "clamp(a, -5, b)": lambda a, b: min(max(a, -5), b),
    "a < b": operator.lt,
    "a == b": operator.eq,
    "a >= b": operator.ge,
    "a ? b : 7": lambda a, b: b if a else 7,
    "a + 9007199254740993": lambda a, b: a + 2**53 + 1,
    "a * 0x10": lambda a, b: a * 16,
}


def one_op_for(name, calls, signature):
    """An op for each call would take minutes to build, so an attribute chooses among branches."""
    branches = "".join(f"which == {i} ? {call} :\n" for i, call in enumerate(calls))
    op = formulas.add(f"op {name}{signature} {{ y = {branches} 0; }}")
    return lambda call, *operands: op(*operands, list(calls).index(call))


reals = one_op_for(
    "reals",
    REAL_CALLS,
    "(a: T[*], b: T[*], c: T[*], which: int) -> (y: T[*]) where T: float32 | float64",
)
predicates = one_op_for(
    "predicates", PREDICATES, "(a: float32[*], b: float32[*], which: int) -> (y: bool[*])"
)
integers = one_op_for(
    "integers", INTEGER_CALLS, "(a: int64[*], b: int64[*], which: int) -> (y: int64[*])"
)


def arity_of(call):
    return 3 if ", c" in call else 2 if " b" in call else 1


def evaluated(call, *operands):
    return reals(call, *operands, *[operands[0].detach()] * (3 - len(operands)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("call", REAL_CALLS)
def test_a_function_and_its_derivative_are_right_to_a_few_units(call, dtype, device):
    reference, domain = REAL_CALLS[call]
    given = [torch.empty(300, dtype=dtype).uniform_(*domain) for _ in range(arity_of(call))]
    moved, wide = [x.to(device) for x in given], [x.double() for x in given]
    unit = 8 * torch.finfo(dtype).eps
    want = reference(*wide)
    assert_within(evaluated(call, *moved), want, unit * (want.abs() + 0.1).numpy())

    got = gradients_of(lambda *operands: evaluated(call, *operands), *moved)
    wanted = gradients_of(lambda *operands: reference(*operands) + 0 * operands[0], *wide)
    for gradient, want in zip(got, wanted, strict=True):
        assert_within(gradient, want, unit * (want.abs() + 1).numpy())


SPECIAL = [nan, -inf, -1e30, -2.5, -1, -0.5, -0.0, 0, 0.5, 1, 2.5, 1e30, inf]
# The references of these are computed indirectly, and so are wrong for some NaN or huge operands.
INDIRECT_REFERENCES = ["stop_gradient(tgamma(a))", "a % b", "fmod(a, b)", "fdim(a, b)"]


@pytest.mark.parametrize("call", [call for call in REAL_CALLS if call not in INDIRECT_REFERENCES])
def test_a_function_takes_nan_infinities_and_huge_values(call, device):
    operands = torch.tensor(list(itertools.product(SPECIAL, repeat=arity_of(call)))).T
    want = REAL_CALLS[call][0](*operands.double()).float().double()
    bound = 8 * torch.finfo(torch.float32).eps * want.abs()
    assert_within(evaluated(call, *operands.to(device)), want, bound.numpy())


@pytest.mark.parametrize(
    ("call", "operands", "gradients"),
    [
        ("abs(a)", [0], [0]),
        ("max(a, b)", [2, 2], [0.5, 0.5]),
        ("min(a, b)", [2, 2], [0.5, 0.5]),
        ("max(a, b)", [-inf, 1], [0, 1]),
        ("fmax(a, b)", [nan, 1], [0, 1]),
        ("clamp(a, b, c)", [1, 1, 2], [1, 0, 0]),
        ("clamp(a, b, c)", [2, 1, 2], [1, 0, 0]),
        ("pow(a, 0)", [0], [0]),
        ("pow(a, b)", [0, 2], [0, 0]),
        ("pow(a, 5)", [-1], [5]),
        ("sqrt(a)", [0], [inf]),
        ("sigmoid(a)", [-200], [0]),
        ("sigmoid(a)", [200], [0]),
        ("softplus(a)", [-200], [0]),
        ("softplus(a)", [200], [1]),
        ("softplus(a)", [0], [0.5]),
        ("tanh(a)", [inf], [0]),
        ("erf(a)", [1e30], [0]),
    ],
)
def test_the_derivative_at_a_corner_or_an_extreme(call, operands, gradients, device):
    given = tensor_of(operands, "float32", device)
    assert_same(
        torch.stack(gradients_of(lambda *each: evaluated(call, *each), *given)),
        gradients,
        signed_zeros=False,
    )


@pytest.mark.parametrize("call", PREDICATES)
def test_a_predicate_gives_what_it_does_in_c(call, device):
    a, b = torch.tensor(list(itertools.product(SPECIAL, repeat=2))).T
    want = PREDICATES[call](*[a, b][: arity_of(call)])
    assert_same(predicates(call, a.to(device), b.to(device)), want, "bool")


@pytest.mark.parametrize("call", INTEGER_CALLS)
def test_integers_are_exact_in_64_bits_and_wrap(call, device):
    values = [0, 1, -1, 3, -7, 63, 64, 2**24 + 1, 2**53 + 1, 2**53 + 2, 2**63 - 1, -(2**63)]
    pairs = list(itertools.product(values, repeat=2))
    want = [(INTEGER_CALLS[call](a, b) + 2**63) % 2**64 - 2**63 for a, b in pairs]
    assert integers(call, *tensor_of(pairs, "int64", device).T).tolist() == want


# The vector and scalar forms of a function may differ in the last bit. These are two ops, as a loop
# that has one scalar call is scalar throughout.
largest = formulas.add("""
op largest(x: T[..., H]) -> (y: T[...]) where T: bfloat16 | float32 {
  y = max(log1p(x) * erf(x) * exp(x) / H);
}""")
equals = formulas.add("""
op equals(x: T[..., H], t: int64[...]) -> (y: nograd T[...]) where T: bfloat16 | float32 {
  z = (tanh(x) + sin(x)) / H;
  y = sum(z == z[t] ? 1.0 : 0.0);
}""")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_gradient_finds_the_element_that_was_the_max(dtype, device):
    x = (torch.rand(500, 40, device=device).argsort() / 32).to(dtype)
    (gradient,) = gradients_of(largest, x)
    assert gradient.isfinite().all()
    assert torch.equal(gradient != 0, x == x.amax(-1, keepdim=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_entry_equals_its_own_element(dtype, device):
    x = torch.rand(500, 40, device=device).to(dtype)
    assert (equals(x, torch.randint(40, (500,), device=device)) >= 1).all()
