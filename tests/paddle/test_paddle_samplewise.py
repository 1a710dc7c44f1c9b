"""The ops of libraries/samplewise.c in Paddle: `broadcast` inputs, `nograd` outputs, writes in
place."""

import numpy as np
import pytest


@pytest.fixture(scope="module")
def lib(build):
    return build("samplewise.c")


def test_the_gradient_of_a_broadcast_input_has_its_shape(paddle, lib, leaf):
    x, scale, gate = leaf([[1, 2], [3, 4]]), leaf([2]), leaf([[0], [1]])
    lib.gated(paddle.to_tensor([True, False]), x, scale, gate).sum().backward()
    assert [each.grad.tolist() for each in (x, scale, gate)] == [[[2, 0], [4, 0]], [7], [[2], [6]]]


def test_saved_statistics_reach_the_gradient(paddle, lib, leaf, rng):
    x, weight = leaf(rng.normal(size=(3, 4))), leaf(rng.normal(size=4))
    want = x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + 0.25) * weight
    gradients = (paddle.grad(y.sum(), [x, weight]) for y in (lib.norm(x, weight), want))
    for ours, theirs in zip(*gradients, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-12)


def test_a_loss_may_use_one_output_of_a_pointwise_op(lib, leaf):
    a, b, alpha = leaf([1, 2]), leaf([[1], [2], [3]]), leaf(2.0)
    y, _, positive = lib.blend(a, b, alpha)
    y.sum().backward()
    assert [each.grad.tolist() for each in (a, b, alpha)] == [[6, 6], [[4]] * 3, 21]
    assert positive.stop_gradient


def test_an_op_whose_outputs_are_all_nograd_gives_constants(lib, leaf):
    x = leaf([[1, -2]])
    sign, size = lib.signs(x)
    assert sign.stop_gradient and size.stop_gradient
    (x * sign).sum().backward()
    assert x.grad.tolist() == [[1, -1]]


def test_a_pointwise_op_writes_in_place(paddle, lib):
    p, velocity = paddle.ones([2]), paddle.zeros([2])
    lib.momentum(p, velocity, 4)
    assert (p.tolist(), velocity.tolist()) == ([-1, -1], [4, 4])
