"""NumPy, PyTorch and other producers as the arguments of ops."""

import ext_tensor as et
import numpy as np
import pytest
import torch
from ext_tensor import ops
from support import capsules
from support.asserts import assert_same, refused
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import ShapeEnv

GRID = np.arange(20.0).reshape(4, 5)
NUMPY_VIEWS = {
    "dense": GRID,
    "reversed": GRID[:, ::-1],
    "sliced": GRID[::2, 1::2],
    "fortran": GRID.T,
    "broadcast": np.broadcast_to(GRID[0], (3, 5)),
    "empty": GRID[:0],
    "rank-0": np.array(2.5),
    "misaligned": np.frombuffer(b"\0" + GRID.tobytes(), offset=1),
}


@pytest.mark.parametrize("name", NUMPY_VIEWS)
def test_any_numpy_view_gives_a_writable_numpy_array(name):
    view = NUMPY_VIEWS[name]
    got = ops.elementwise_add(view, view)
    assert type(got) is np.ndarray
    assert got.flags.writeable
    np.testing.assert_array_equal(got, 2 * view, strict=True)


def test_the_result_has_the_type_of_the_first_tensor():
    array, offsets = np.ones(2), np.array([0, 2])
    operands = [array, torch.from_numpy(array), et.from_dlpack(array)]
    for x in operands:
        assert type(ops.elementwise_add(1, x)) is type(x)
        for y in operands:
            assert type(ops.elementwise_add(x, y)) is type(x)
            assert type(ops.elementwise_add(y=y, x=x)) is type(x)
            assert type(ops.sequence_pool_concat([x, y], [offsets] * 2, ["sum"] * 2)) is type(x)


def test_an_unknown_producer_gets_a_tensor_of_ours():
    producer = capsules.Producer(GRID.ctypes.data, GRID.shape, bits=64)
    got = ops.elementwise_mul(producer, 2)
    assert type(got) is et.Tensor
    assert_same(got, 2 * GRID)
    assert producer.was_given_back()


def test_an_array_in_the_other_byte_order_is_refused():
    with refused(BufferError):
        ops.elementwise_add(GRID.astype(GRID.dtype.newbyteorder()), 1)


def test_pytorch_owns_the_memory_of_its_results(device):
    got = ops.elementwise_add(torch.ones(4, device=device), 1)
    assert got.device.type == device
    assert got.resize_(1000)[:4].tolist() == [2] * 4


def test_lazy_conjugates_and_negations_are_honoured_by_ops(device):
    conjugate = torch.tensor([1 + 2j, 3 - 4j], device=device).conj()
    assert conjugate.is_conj()
    assert conjugate.imag.is_neg()
    assert ops.elementwise_add(conjugate, conjugate).tolist() == [2 - 4j, 6 + 8j]
    assert ops.cast(conjugate.imag, "int32").tolist() == [-2, 4]


def test_lazy_conjugates_and_negations_are_written_but_not_shared(device):
    conjugate = torch.tensor([1 + 2j], device=device).conj()
    for lazy in (conjugate, conjugate.imag):
        with refused(BufferError, "resolve_conj", "resolve_neg"):
            et.from_dlpack(lazy)
        want = (lazy + 1).tolist()
        assert ops.elementwise_add(lazy.clone(), 1, out=lazy).tolist() == want


def test_a_tensor_of_ours_cannot_carry_a_gradient(device):
    with refused(RuntimeError, "requires grad", "detach"):
        et.from_dlpack(torch.ones(1, device=device, requires_grad=True))
    x = torch.ones(1, device=device)
    with forward_ad.dual_level(), refused(RuntimeError, "detach"):
        et.from_dlpack(forward_ad.make_dual(x, x))


def test_a_symbol_of_pytorch_is_not_taken_for_a_tensor():
    et.from_dlpack(torch.ones(1))
    with pytest.raises(AttributeError):
        et.from_dlpack(ShapeEnv().create_unbacked_symint())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_parameter_is_a_plain_tensor_while_gradients_are_off(mode, device):
    weight = torch.nn.Parameter(torch.tensor([1.0, 2], device=device))
    with mode():
        got = ops.elementwise_mul(weight, 3)
        ops.elementwise_add(got, weight, out=got)
    assert (type(got), got.requires_grad, got.tolist()) == (torch.Tensor, False, [4, 8])


def test_a_write_through_out_is_seen_by_autograd(device):
    weight, x = torch.ones(3, device=device, requires_grad=True), torch.ones(3, device=device)
    loss = (weight * x).sum()
    version = x._version
    ops.elementwise_add(x, 1)
    assert x._version == version
    ops.elementwise_add(x, 1, out=x)
    assert x._version > version
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tensor_without_plain_memory_is_refused():
    sparse = torch.ones(3).to_sparse()
    with refused(BufferError, "prelu", "alpha", "sparse"):
        ops.prelu(torch.ones(1, 3), sparse, mode="channel")
    for x, word in [(sparse, "sparse"), (torch.ones(3, device="meta"), "meta")]:
        with refused(BufferError, word):
            et.from_dlpack(x)


@pytest.mark.parametrize("start", [0, 5])
def test_a_view_of_storage_that_was_freed_is_refused(start):
    whole = torch.ones(1000)
    view = whole[start:]
    whole.untyped_storage().resize_(0)
    with pytest.raises(BufferError, match="elementwise_add: x"):
        ops.elementwise_add(view, 1)
