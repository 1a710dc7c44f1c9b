"""Checks the two ops that try out pointwise expressions: libraries/menu.c, which calls each math
function, and libraries/forms.c, which has each form of expression."""

import math
import re
from pathlib import Path

import ext_tensor as et
import numpy as np
import torch

from support.asserts import assert_same, assert_within
from support.paths import LIBRARIES
from support.reference import ulp
from support.tensors import all_pairs, special_floats, tensor_of

# The rest are in Python's math module, under their own names.
_OTHERS = {
    "exp2": np.exp2,
    "cbrt": np.cbrt,
    "round": lambda x: math.copysign(math.floor(abs(x) + 0.5), x),
    "rint": np.rint,
    "tgamma": math.gamma,
    "fma": lambda x, y, z: np.longdouble(x) * y + z,
    "fmax": np.fmax,
    "fmin": np.fmin,
}


def _exact(name, *arguments):
    try:
        return float((_OTHERS.get(name) or getattr(math, name))(*arguments))
    except ValueError:  # outside its domain
        return math.nan


def check_menu(library, dtype, device="cpu"):
    items = re.findall(r"ITEM\((\d+), (\w+), ([xy, ]+)\)", (LIBRARIES / "menu.c").read_text())
    header = Path(et.get_include(), "ext_tensor/pointwise_math.h").read_text()
    offered = {*re.findall(r"X\((\w+), \d\)", header), "fmax", "fmin"}
    assert {name for _, name, _ in items} == offered

    values = {
        "x": np.append(np.linspace(-3.9, 4.1, 97), [-2.5, 0.5, 2.5]),
        "y": np.linspace(3, -2, 100),
    }
    values = {name: each.astype(dtype).astype(float) for name, each in values.items()}
    inputs = [tensor_of(each, dtype, device) for each in values.values()]
    for item, name, arguments in items:
        columns = [values[argument] for argument in arguments.split(", ")]
        want = np.array([_exact(name, *row) for row in zip(*columns, strict=True)])
        scale = np.maximum(np.abs(want), 4) if name == "lgamma" else want  # which has zeros
        got = library.menu(int(item), *inputs)
        assert_within(got, want, 12 * ulp(scale, dtype), dtype, note=name)


@np.errstate(all="ignore")
def check_forms(library, dtype, device="cpu", literal_dtype=None):
    some = np.concatenate([special_floats(dtype), torch.randn(20).numpy()]).astype(dtype)
    x, y = all_pairs(some)
    literal = np.dtype(literal_dtype or dtype).type
    wide_x = x.astype(literal)
    comparisons = [x < y, x <= y, x == y, x != y, x >= y, x > y]
    forms = [
        np.where(x > 0, x, 0),
        np.where(x < y, 1, 0.5),
        sum(each * 2**k for k, each in enumerate(comparisons)),
        np.logical_and(x, y) + 2 * np.logical_or(x, y) + 4 * (x == 0),
        np.isnan(x),
        np.isinf(x),
        np.isfinite(x),
        np.signbit(x),
        np.abs(x),
        np.where(x > y, np.inf, np.nan),
        -x / y,
        (wide_x + literal(0.1)) - wide_x,
        wide_x * literal(math.pi),
        x * np.sqrt(x.dtype.type(2)),
        np.fmax(x, y) + 0,
        np.fmin(x, y) + 0,
    ]
    inputs = tensor_of(x, dtype, device), tensor_of(y, dtype, device)
    for item, want in enumerate(forms):
        assert_same(library.forms(item, *inputs), want.astype(dtype), dtype, note=f"item {item}")
