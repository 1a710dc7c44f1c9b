"""The class Tensor: making, reshaping, copying, casting, comparing and pickling one."""

import copy
import operator
import pickle

import ext_tensor as et
import numpy as np
import pytest
import torch
from support.asserts import assert_same, refused
from support.reference import DTYPES
from support.tensors import PLACES, randn


def test_empty_is_float32_on_the_cpu_by_default():
    t = et.empty((2, 3))
    assert isinstance(t, et.Tensor)
    assert (t.place, t.dtype, t.shape, t.strides, t.size) == ("cpu", "float32", (2, 3), (3, 1), 6)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (4, 5)])
def test_empty_takes_every_dtype_and_place(shape, device):
    for dtype in DTYPES:
        t = et.empty(shape, dtype=dtype, place=PLACES[device])
        assert (t.place, t.dtype, t.shape) == (PLACES[device], dtype, shape)
        x = torch.from_dlpack(t)
        assert (x.device.type, x.dtype, x.numel()) == (device, getattr(torch, dtype), t.size)


@pytest.mark.parametrize(
    ("arguments", "error", "word"),
    [
        ({"shape": (2, -3)}, ValueError, "-3"),
        ({"shape": (1,) * 33}, ValueError, "33"),
        ({"shape": (2**40, 2**40)}, ValueError, str(2**40)),
        ({"shape": (2**50,)}, MemoryError, str(2**52)),
        ({"shape": (2.5,)}, TypeError, "float"),
        ({"shape": (2,), "dtype": "float24"}, TypeError, "float24"),
        ({"shape": (2,), "place": "tpu"}, ValueError, "tpu"),
        ({"shape": (2,), "place": "cuda:99"}, ValueError, "cuda:99"),
    ],
)
def test_empty_names_what_it_cannot_make(arguments, error, word):
    with refused(error, word):
        et.empty(**arguments)


def test_reshape_infers_one_dim_and_gives_a_new_view(device):
    x = torch.arange(12.0, device=device)
    t = et.from_dlpack(x)
    grid = t.reshape((3, -1))
    assert (t.shape, grid.shape, grid.strides) == ((12,), (3, 4), (4, 1))
    assert torch.from_dlpack(grid).data_ptr() == x.data_ptr()


def test_reshape_keeps_the_order_of_a_strided_tensor():
    x = np.arange(48.0).reshape(4, 12)[:, :6]
    assert_same(et.from_dlpack(x).reshape((2, 2, 3, 2)), x.reshape(2, 2, 3, 2))


def test_a_reshape_that_needs_a_copy_advises_contiguous(device):
    x = randn((3, 4)).to(device).t()
    t = et.from_dlpack(x)
    with refused(ValueError, "reshape", "[4, 3]", "contiguous"):
        t.reshape((12,))
    assert_same(t.contiguous().reshape((12,)), x.reshape(12))


@pytest.mark.parametrize("shape", [(5, -1), (-1, -1), (0, -1), (-2, 6), (5, 5)])
def test_a_reshape_that_does_not_fit_is_named(shape):
    for t in (et.empty((3, 4)), et.from_dlpack(np.ones((3, 4)))):
        with refused(ValueError, "reshape", str(list(shape))):
            t.reshape(shape)


def test_copy_to_gives_new_storage_in_every_direction(device):
    x = randn((67, 3))
    original = x.clone()
    there = et.from_dlpack(x).copy_to(PLACES[device])
    x.zero_()
    again = there.copy_to(PLACES[device])
    torch.from_dlpack(there).zero_()
    back = again.copy_to("cpu")
    assert (there.place, again.place, back.place) == (PLACES[device], PLACES[device], "cpu")
    assert_same(back, original)


def test_a_strided_cpu_tensor_is_copied_in_order(device):
    x = np.arange(60.0).reshape(6, 10)[::-1, ::3].T
    assert_same(et.from_dlpack(x).copy_to(PLACES[device]), x)


def test_cast_and_copy_to_chain(device):
    x = randn((3, 4)).to(device).t()
    t = et.from_dlpack(x).cast("float16")
    assert t.place == PLACES[device]
    assert_same(t.copy_to("cpu"), x.half(), "float16")


def test_a_copy_of_a_read_only_tensor_may_be_written():
    frozen = et.from_dlpack(np.broadcast_to(np.ones(3), (2, 3)))
    for twin in (frozen.copy_to("cpu"), frozen.cast("float64"), frozen.contiguous()):
        assert_same(et.ops.elementwise_add(twin, 1, out=twin), np.full((2, 3), 2))


def test_numpy_reads_a_cpu_tensor_as_its_values_and_names_any_other_place(device):
    x = np.arange(6, dtype=np.int32).reshape(2, 3).T
    t = et.from_dlpack(x)
    assert np.shares_memory(np.asarray(t), x)
    assert not np.shares_memory(np.array(t), x)
    assert np.asarray(t, np.float64).tolist() == x.tolist()
    if device == "cuda":
        with refused(TypeError, "cuda:0", "copy_to"):
            np.asarray(t.copy_to(device))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tensor_of_one_element_is_true_unless_that_is_zero(dtype, device):
    values = torch.tensor([0, 1], device=device).to(getattr(torch, dtype))
    assert [bool(et.from_dlpack(each)) for each in values] == [False, True]


@pytest.mark.parametrize("size", [0, 2])
def test_any_other_tensor_has_no_truth(size):
    with refused(ValueError, "one element", f"[{size}]"):
        bool(et.empty((size,)))


@pytest.mark.parametrize("compare", [operator.eq, operator.ne, operator.lt])
def test_a_comparison_is_refused_and_not_answered_by_identity(compare):
    t = et.from_dlpack(torch.zeros(1))
    for pair in (t, 0), (0.0, t), (t, copy.copy(t)):
        with refused(TypeError, "can't be compared", "from_dlpack"):
            compare(*pair)


def test_a_tensor_is_a_key_by_its_identity():
    tensors = [et.empty((1,)) for _ in range(100)]
    numbers = {tensor: i for i, tensor in enumerate(tensors)}
    assert [numbers[tensor] for tensor in tensors] == list(range(100))
    assert tensors[0] not in (None, "text")


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))]
)
@pytest.mark.parametrize("shape", [(3, 2), (0, 2)])
def test_a_copy_has_the_values_and_memory_of_its_own(duplicate, shape, device):
    x = randn(shape, "bfloat16").to(device).T
    want, twin = x.clone(), duplicate(et.from_dlpack(x))
    x.zero_()
    assert twin.place == PLACES[device]
    assert_same(twin, want, "bfloat16")
