"""Gradients through Paddle's autograd: each is right, or refused by name."""

import ext_tensor as et
import numpy as np
import pytest
from ext_tensor import ops


def test_a_layer_trains_as_with_paddles_own_op(paddle):
    def train(prelu):
        paddle.seed(0)
        x, linear, slopes = paddle.randn([16, 3]), paddle.nn.Linear(3, 4), paddle.nn.PReLU(4)
        parameters = linear.parameters() + slopes.parameters()
        optimizer = paddle.optimizer.SGD(0.1, parameters)
        for _ in range(5):
            (prelu(linear(x), *slopes.parameters()) + 1).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
        return np.concatenate([each.numpy().ravel() for each in parameters])

    got = train(lambda x, alpha: ops.prelu(x, alpha=alpha, mode="channel"))
    np.testing.assert_allclose(got, train(paddle.nn.functional.prelu), rtol=1e-5)


def test_a_gradient_flows_past_numbers_and_arrays_of_other_kinds(paddle, leaf):
    x = leaf([1, 1])
    y = ops.elementwise_mul(np.array([2.0, 3])[::-1], ops.elementwise_mul(2, x))
    assert type(y) is paddle.Tensor
    y.sum().backward()
    assert x.grad.tolist() == [6, 4]


def test_one_tensor_given_twice_gets_both_gradients(leaf):
    x = leaf(3)
    ops.elementwise_mul(x, x).backward()
    assert x.grad.tolist() == 6


def test_a_strided_input_and_result_have_their_gradients(paddle, leaf):
    x, weights = leaf(np.ones((2, 3))), np.arange(6.0).reshape(3, 2)
    y = ops.elementwise_add(x.T, x.T)
    (y * paddle.to_tensor(weights)).sum().backward()
    assert x.grad.tolist() == (2 * weights.T).tolist()


def test_an_empty_tensor_has_an_empty_gradient(leaf):
    x, y = leaf(np.ones((0, 2))), leaf([1, 2])
    ops.elementwise_mul(x, y).sum().backward()
    assert (x.grad.shape, y.grad.tolist()) == ([0, 2], [0, 0])


def test_a_shared_table_has_its_gradient_with_and_without_weights(paddle, leaf):
    slots = [paddle.to_tensor([2, 0]), paddle.to_tensor([2, 1])], [paddle.to_tensor([0, 2])] * 2
    keywords = {"pool_types": ["sum", "max"], "table_of": [0, 0]}
    table = leaf([[1], [5], [3]])
    ops.embedding_pool(*slots, [table], **keywords).sum().backward()
    assert table.grad.tolist() == [[1], [1], [1]]

    table, weights = leaf([[1], [5], [3]]), [leaf([2, -1]), leaf([4, 1])]
    y = ops.embedding_pool(*slots, [table], weights, **keywords)
    y.sum().backward()
    assert (y.tolist(), table.grad.tolist()) == ([[5, 12]], [[-1], [0], [6]])
    assert [each.grad.tolist() for each in weights] == [[3, 1], [3, 0]]


def test_only_some_entries_of_a_list_may_want_a_gradient(paddle, leaf):
    xs, offsets = [paddle.ones([2, 1], "float64"), leaf([[1], [5]])], paddle.to_tensor([0, 2])
    ops.sequence_pool_concat(xs, [offsets] * 2, ["sum", "max"]).sum().backward()
    assert (xs[0].grad, xs[1].grad.tolist()) == (None, [[0], [1]])


def test_an_integer_result_stops_the_gradient(leaf):
    assert ops.cast(leaf([1]), "int32").stop_gradient


def test_an_input_of_which_only_the_shape_is_read_takes_no_gradient(leaf, trainable):
    assert trainable.squared(leaf([1, 2]), "dim").stop_gradient


def test_a_third_party_gradient_gets_the_result_and_zeros_for_an_unused_one(leaf, trainable):
    x = leaf([0, 1])
    y, _ = trainable.grow(x, np.zeros(2))
    y.sum().backward()
    assert x.grad.tolist() == y.tolist() == pytest.approx([1, np.e])


def test_a_list_of_results_has_a_gradient(leaf, trainable):
    x = leaf([1, 2, 3, 4])
    (3 * trainable.two_parts(x)[1]).sum().backward()
    assert x.grad.tolist() == [0, 0, 3, 3]


@pytest.mark.parametrize(("values", "want"), [([1, -2, 3], [1, 0, 1]), ([-1], [0])])
def test_a_result_whose_size_depends_on_the_data_has_a_gradient(leaf, trainable, values, want):
    x = leaf(values)
    trainable.above(x).sum().backward()
    assert x.grad.tolist() == want


def test_a_missing_gradient_is_refused_in_the_backward(leaf, shipped, trainable):
    y = shipped.silu_and_mul(leaf([1, 2], "float32"))
    with pytest.raises(OSError, match="silu_and_mul has no gradient, as its library has no op"):
        y.sum().backward()
    y, _ = trainable.grow(leaf([1]), leaf([2]))
    with pytest.raises(OSError, match="grow has no gradient for shift"):
        y.sum().backward()


def test_a_second_derivative_is_refused(paddle, leaf):
    x = leaf(3)
    with pytest.raises(OSError, match=r"elementwise_mul: .* no second derivative"):
        paddle.grad(ops.elementwise_mul(x, x), x, create_graph=True)


def test_a_write_in_place_that_would_lose_a_gradient_is_refused(paddle, leaf, shipped):
    x, plain = leaf([1, 2], "float32"), paddle.ones([2])
    for call in (
        lambda: ops.elementwise_add(x, 1, out=plain),
        lambda: ops.elementwise_add(plain, 1, out=x),
        lambda: shipped.sgd_step([x], [plain], 1),
        lambda: shipped.sgd_step([plain], [x], 1),
    ):
        with pytest.raises(RuntimeError, match=r"stop_gradient=False.*paddle.no_grad"):
            call()
    assert (x.tolist(), plain.tolist()) == ([1, 2], [1, 1])


def test_a_tensor_of_ours_cannot_carry_a_gradient(leaf):
    with pytest.raises(RuntimeError, match=r"from_dlpack: x: .*requires grad.*detach"):
        et.from_dlpack(leaf([1]))


def test_a_gradient_of_each_framework_in_one_call_is_refused(leaf):
    import torch

    theirs = torch.ones(1, dtype=torch.float64, requires_grad=True)
    for operands in [(leaf([1]), theirs), (theirs, leaf([1]))]:
        with pytest.raises(RuntimeError, match="detach"):
            ops.elementwise_mul(*operands)


def test_our_write_is_seen_by_paddles_gradients(paddle, leaf):
    x = paddle.ones([2], "float64")
    loss = (leaf([1, 2]) * x).sum()
    ops.elementwise_add(x, 1, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_paddles_write_is_seen_by_our_gradients_that_read_the_tensor(paddle, leaf):
    weight, x = leaf([1, 2]), paddle.ones([2], "float64")
    total, product = ops.elementwise_add(weight, x).sum(), ops.elementwise_mul(weight, x).sum()
    x.add_(x)
    total.backward()
    assert weight.grad.tolist() == [1, 1]
    with pytest.raises(OSError, match="elementwise_mul: its gradient reads y, which has been mod"):
        product.backward()


def test_a_bound_op_takes_a_layers_weight_and_passes_a_gradient_on(paddle, leaf):
    layer = paddle.nn.PReLU(2, init=0.25)
    bound, x = et.bind(ops.prelu, alpha=layer._weight, mode="channel"), leaf([[-4, 3]], "float32")
    y = bound(x)
    y.sum().backward()
    assert (type(y), y.tolist(), x.grad.tolist()) == (paddle.Tensor, [[-1, 3]], [[0.25, 1]])
