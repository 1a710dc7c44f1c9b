"""`ext-tensor check` on formulas that fail only on some values, and on right ones that look odd."""

import os

import pytest
from support.command_line import ext_tensor
from support.paths import LIBRARIES

pytestmark = pytest.mark.slow
SEEDS = range(int(os.environ.get("EXT_TEST_SEEDS", "1")))

WRONG = [
    "softmax_zero_when_wide",
    "softmax_zero_in_bfloat16",
    "softmax_with_no_max",
    "softmax_with_max_from_zero",
    "softplus_that_overflows",
    "variance_in_one_pass",
    "norm_in_one_pass",
    "relu6_with_no_top",
    "max_that_drops_nan",
]
WRONG_GRADIENTS = ["size_grad", "relu6_grad", "clamp_grad", "sigmoid_grad", "softmax_grad"]
RIGHT = ["mean", "norm", "variance"]
RIGHT_WITH_GRADIENTS = ["clamp", "gelu", "relu6", "size", "softmax", "softplus", "steps", "wave"]


def check(seed, *ops, status):
    options = [f"--op={op}" for op in ops]
    return ext_tensor(
        "check", LIBRARIES / "subtle.c", "--no-cuda", "--seed", seed, *options, status=status
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_each_wrong_formula_is_found(seed):
    report = check(seed, *WRONG, status=1)
    assert [op for op in WRONG if f"{op}: FAILED: differs from the reference" not in report] == []


@pytest.mark.parametrize("seed", SEEDS)
def test_each_wrong_gradient_is_found(seed):
    report = check(seed, *WRONG_GRADIENTS, status=1)
    assert [op for op in WRONG_GRADIENTS if f"{op}: FAILED: wrong gradient" not in report] == []


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", RIGHT + RIGHT_WITH_GRADIENTS)
def test_a_right_op_raises_no_alarm(name, seed):
    ops = [f"fine_{name}"] + [f"fine_{name}_grad"] * (name in RIGHT_WITH_GRADIENTS)
    assert check(seed, *ops, status=0).count(": ok, 100 calls") == len(ops)


def test_gradients_are_held_to_their_declarations(declared):
    names = "forgets_square", "powers", "freezes_square", "may_save_square", "residual"
    options = [f"--op={name}_grad" for name in names]
    report = ext_tensor("check", declared.path, "--calls=30", *options, status=1)
    assert "forgets_square_grad: FAILED: drops a gradient" in report
    assert "declare square nograd or saved" in report
    assert "powers_grad: FAILED: takes an absent gradient for more than zero" in report
    assert report.count(": ok, 30 calls") == 3
