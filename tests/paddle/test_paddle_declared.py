"""`nograd`, `saved`, absent and equal gradients in Paddle, and what the backward keeps."""

import numpy as np
import pytest
from ext_tensor import ops


@pytest.fixture
def x(leaf):
    return leaf([1, -2], "float32")


def gradient_of(y, x):
    y.sum().backward()
    return x.grad.tolist()


def test_an_output_whose_gradient_is_not_taken_may_only_go_unused(declared, x):
    assert gradient_of(declared.forgets_square(x)[0], x) == [3, 12]
    with pytest.raises(Exception, match="takes no square_grad"):
        gradient_of(sum(declared.forgets_square(x)), x)


def test_a_nograd_output_is_a_constant(declared, x):
    y, square = declared.freezes_square(x)
    assert square.stop_gradient
    assert gradient_of(y + square, x) == [3, 12]


@pytest.mark.parametrize("op", ["saves_square", "may_save_square"])
def test_a_saved_output_reaches_the_gradient_and_not_the_caller(op, declared, x):
    function = getattr(declared, op)
    assert function(x.detach()).tolist() == function(x).tolist() == [1, -8]
    assert gradient_of(function(x), x) == [3, 12]


@pytest.mark.parametrize(("used", "want"), [(0, [3, 12]), (1, [2, -4])])
def test_the_gradient_of_an_unused_output_is_absent_and_not_zeros(used, want, declared, x):
    assert gradient_of(declared.powers(x)[used], x) == want


def test_leaves_that_share_a_gradient_accumulate_apart(declared, leaf):
    a, b, skip = (leaf([1], "float32") for _ in range(3))
    declared.residual(a, b, skip).sum().backward()
    a.sum().backward()
    assert [each.grad.tolist() for each in (a, b, skip)] == [[3], [2], [1]]


def test_an_attribute_is_read_in_the_forward(paddle, declared, x):
    by = paddle.to_tensor(2.0)
    y = declared.times(x, by)
    by.fill_(100)
    assert gradient_of(y, x) == [2, 2]


def test_an_attribute_that_takes_a_gradient_is_refused(declared, x, leaf):
    with pytest.raises(TypeError, match="times: by"):
        declared.times(x, leaf(2.0))


def test_a_foreign_operand_may_be_refilled(x):
    array = np.float32([2, 3])
    z = ops.elementwise_mul(x, array)
    array[:] = 100
    assert gradient_of(z, x) == [2, 3]
