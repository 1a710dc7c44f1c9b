"""Paddle's tensors as the arguments of ops."""

import ext_tensor as et
import numpy as np
import pytest
from ext_tensor import ops
from numpy.testing import assert_array_equal

DTYPES = ["bool", "int8", "int16", "int32", "int64", "uint8", "float8_e4m3fn", "float8_e5m2"]
DTYPES += ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
GRID = np.arange(20.0).reshape(4, 5)
VIEWS = {
    "dense": lambda x: x,
    "reversed": lambda x: x[::-1, ::-2],
    "sliced": lambda x: x[::2, 1::2],
    "transposed": lambda x: x.T,
    "empty": lambda x: x[:0],
    "rank-0": lambda x: x[1, 2, ...],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_view_gives_a_tensor_that_paddle_can_compute_with(paddle, view):
    x = view(paddle.to_tensor(GRID))
    got = ops.elementwise_add(x, x)
    assert (type(got), got.stop_gradient) == (paddle.Tensor, True)
    assert_array_equal((got + x).numpy(), np.asarray(3 * view(GRID)), strict=True)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_view_is_written_through_out(paddle, view):
    want, whole = np.zeros((4, 5)), paddle.zeros([4, 5], "float64")
    view(want)[...] = view(GRID)
    out = view(whole)
    assert ops.elementwise_mul(view(GRID), 1, out=out) is out
    assert_array_equal(whole.numpy(), want)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_view_crosses_by_dlpack_both_ways(paddle, view):
    ours = et.from_dlpack(view(paddle.to_tensor(GRID)))
    assert_array_equal(np.from_dlpack(ours), view(GRID), strict=True)
    assert_array_equal(paddle.from_dlpack(ours).numpy(), view(GRID), strict=True)


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_comes_out_goes_in_and_is_shared(paddle, name):
    x, dtype = paddle.to_tensor([[0.0, 1], [1, 1], [1, 0]]).T, getattr(paddle, name)
    got = ops.cast(x, dtype)
    assert (got.dtype, got.strides) == (dtype, x.strides)
    assert got.cast("float32").tolist() == ops.cast(got, paddle.float32).tolist() == x.tolist()
    ours = et.from_dlpack(got)
    back = paddle.from_dlpack(ours)
    assert (ours.dtype, back.dtype, back.data_ptr()) == (name, dtype, got.data_ptr())


@pytest.mark.parametrize("name", ["uint16", "uint32", "uint64"])
def test_a_dtype_that_paddle_only_borrows_goes_in_but_does_not_come_out(paddle, name):
    x = paddle.from_dlpack(np.array([1, 60000], name))
    assert ops.cast(x, "int32").tolist() == [1, 60000]
    with pytest.raises(TypeError, match=f"add: the result: Paddle can't allocate {name}"):
        ops.elementwise_add(x, x)


def test_a_rank_that_paddle_lacks_is_refused(paddle):
    with pytest.raises(ValueError, match="the rank is 10, but Paddle's is at most 9"):
        ops.elementwise_add(paddle.ones([1], "float64"), np.ones([1] * 10))


def test_a_sparse_tensor_is_refused(paddle):
    with pytest.raises(BufferError, match=r"cast: x: .* sparse"):
        ops.cast(paddle.ones([2]).to_sparse_coo(1), "int32")


def test_the_result_has_the_type_of_the_first_tensor(paddle):
    x = paddle.to_tensor(GRID)
    for other in (GRID, et.from_dlpack(GRID)):
        assert type(ops.elementwise_add(x, other)) is paddle.Tensor
        assert type(ops.elementwise_add(other, x)) is type(other)


def test_a_parameter_is_a_plain_tensor_while_gradients_are_off(paddle):
    weight = paddle.nn.PReLU(2, init=0.5).parameters()[0]
    with paddle.no_grad():
        got = ops.elementwise_mul(weight, 3)
        ops.elementwise_add(got, weight, out=weight)
        assert np.from_dlpack(et.from_dlpack(weight)).tolist() == [2, 2]
    assert (type(got), got.stop_gradient, got.tolist()) == (paddle.Tensor, True, [1.5, 1.5])
    assert not weight.stop_gradient


def test_a_bad_id_is_named(paddle):
    ones = paddle.ones([4])
    with pytest.raises(IndexError, match=r"emb_layernorm: ids\[0\] holds 4"):
        ops.emb_layernorm([paddle.to_tensor([1, 4])], [paddle.eye(4)], ones, ones)


def test_a_third_party_op_writes_two_views_in_place(paddle, shipped):
    rows, cache = paddle.to_tensor([[1.0, 2]]), paddle.zeros([2, 2, 2])
    assert shipped.kv_write(rows, -rows, cache[:, 0], cache[:, 1], paddle.to_tensor([1])) is None
    assert cache.tolist() == [[[0, 0], [0, 0]], [[1, 2], [-1, -2]]]


def test_a_list_of_outputs_comes_back_as_a_list(paddle, shipped):
    pieces = shipped.split(paddle.arange(4), [1, 0, 3])
    assert {type(piece) for piece in pieces} == {paddle.Tensor}
    assert [piece.tolist() for piece in pieces] == [[0], [], [1, 2, 3]]


@pytest.mark.parametrize("length", [0, 50, 40000])
def test_only_the_kernel_knows_how_many_it_keeps(paddle, shipped, rng, length):
    x = rng.standard_normal(length, np.float32)
    kept, values = shipped.positives(paddle.to_tensor(x))
    assert_array_equal(kept.numpy(), np.flatnonzero(x > 0), strict=True)
    assert_array_equal(values.numpy(), x[x > 0], strict=True)
