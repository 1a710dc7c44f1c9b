"""Lists of dtypes, their formats, and what each op should give, in NumPy and exact arithmetic."""

import operator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOAT8S = ["float8_e4m3fn", "float8_e5m2"]
HALVES = ["float16", "bfloat16"]
FLOATS = [*HALVES, "float32", "float64"]
COMPLEXES = ["complex64", "complex128"]
DTYPES = ["bool", *INTEGERS, *FLOAT8S, *FLOATS, *COMPLEXES]
SIZES = dict(zip(DTYPES, [1, *[1, 2, 4, 8] * 2, 1, 1, 2, 2, 4, 8, 8, 16], strict=True))  # in bytes

# The elementwise family. The first four take complex numbers, and only pow is approximated.
FNS = ["add", "sub", "mul", "div", "min", "max", "pow"]
UFUNCS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "pow": np.power,
}
POOLS = {
    "sum": lambda rows: rows.sum(0),
    "average": lambda rows: rows.sum(0) / len(rows),
    "sqrt": lambda rows: rows.sum(0) / np.sqrt(len(rows)),
    "max": lambda rows: rows.max(0),
    "min": lambda rows: rows.min(0),
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
}
# For the pool types that sum: what the sum of n rows is divided by.
DIVISORS = {"sum": lambda n: 1, "average": lambda n: n, "sqrt": np.sqrt}
# For the pool types that pick one row: which row each column's gradient goes to.
PICKED_ROWS = {
    "max": lambda rows: rows.argmax(0),  # NumPy too gives the first of equals, or the first NaN
    "min": lambda rows: rows.argmin(0),
    "first": lambda rows: 0,
    "last": lambda rows: -1,
}


class Format(NamedTuple):
    digits: int  # of the significand, with the hidden one
    least_exponent: int  # of a normal number
    largest: float


FORMATS = {
    "float8_e4m3fn": Format(4, -6, 448.0),
    "float8_e5m2": Format(3, -14, 57344.0),
    "float16": Format(11, -14, 65504.0),
    "bfloat16": Format(8, -126, (2 - 2**-7) * 2.0**127),
    "float32": Format(24, -126, (2 - 2**-23) * 2.0**127),
    "float64": Format(53, -1022, (2 - 2**-52) * 2.0**1023),
}
PARTS = {"complex64": "float32", "complex128": "float64"}  # the dtype of each of its two parts


def ulp(values, dtype):
    """The gap between neighbouring numbers of `dtype`, at each of the values."""
    form = FORMATS[dtype]
    exponent = np.frexp(np.maximum(np.abs(values), 2.0**form.least_exponent))[1]
    return np.ldexp(1.0, exponent - form.digits)


@np.errstate(all="ignore")
def round_to(values, dtype):
    """Rounds float64 values once. Every step is exact, as the gap is a power of two."""
    gap = ulp(values, dtype)
    rounded = np.rint(values / gap) * gap
    overflow = np.nan if dtype == "float8_e4m3fn" else np.copysign(np.inf, values)
    return np.where(np.abs(rounded) > FORMATS[dtype].largest, overflow, rounded)


def _round_integer(value, dtype):
    gap = 1 << max(abs(value).bit_length() - FORMATS[dtype].digits, 0)
    return float(round(Fraction(value, gap)) * gap)


def wrap(integers, dtype):
    """Python integers, modulo the range of `dtype`."""
    return np.array([value % 2**64 for value in integers], np.uint64).astype(dtype)


def _saturate(values, dtype):
    limits = np.iinfo(dtype)
    whole = np.trunc(np.where(np.isnan(values), 0, values))
    above, below = whole >= float(limits.max + 1), whole < float(limits.min)
    result = np.where(above | below, 0, whole).astype(dtype)
    result[above], result[below] = limits.max, limits.min
    return result


@np.errstate(all="ignore")
def cast(values, dtype):
    """Casts a vector of bools, integers, float64 or complex128. Floats come back widened."""
    if dtype == "bool":
        return values != 0
    if dtype in PARTS:
        result = cast(values.real, PARTS[dtype]).astype(np.complex128)
        result.imag = cast(values.imag, PARTS[dtype])
        return result
    if values.dtype.kind in "fc":
        return (_saturate if dtype in INTEGERS else round_to)(values.real, dtype)
    integers = [int(value) for value in values]
    if dtype in INTEGERS:
        return wrap(integers, dtype)
    return round_to(np.array([_round_integer(value, dtype) for value in integers]), dtype)


def _power(base, exponent):
    if exponent >= 0:
        return pow(base, exponent, 2**64)
    return base ** (exponent % 2) if abs(base) == 1 else 0


def integer_binary(fn, x, y):
    exact = {
        "add": operator.add,
        "sub": operator.sub,
        "mul": operator.mul,
        "div": lambda a, b: int(Fraction(a, b)),
        "min": min,
        "max": max,
        "pow": _power,
    }[fn]
    return wrap(map(exact, x.tolist(), y.tolist()), x.dtype)


@np.errstate(all="ignore")
def float_binary(fn, x, y, dtype):
    """IEEE arithmetic in the computing type, rounded once. Exact for all but pow."""
    computing = np.float64 if dtype == "float64" else np.float32
    result = UFUNCS[fn](np.asarray(x).astype(computing), np.asarray(y).astype(computing))
    return round_to(result.astype(np.float64), dtype)


def prelu(x, alpha, dtype):
    return np.where(x > 0, x, float_binary("mul", x, alpha, dtype))


@np.errstate(invalid="ignore")
def pool(x, lengths, kind, pad_value=0.0):
    result = np.full((len(lengths), *x.shape[1:]), float(pad_value))
    begin = 0
    for sequence, length in enumerate(lengths):
        if length:
            result[sequence] = POOLS[kind](x[begin : begin + length])
        begin += length
    return result


def emb_layernorm(ids, tables, scale, bias, eps=1e-5):
    v = sum(table.double()[i.long()] for i, table in zip(ids, tables, strict=True))
    centred = v - v.mean(-1, keepdim=True)
    deviation = (centred.square().mean(-1, keepdim=True) + eps).sqrt()
    return (scale.double() * centred / deviation + bias.double()).numpy()
