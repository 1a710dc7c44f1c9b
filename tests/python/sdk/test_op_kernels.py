"""Typical hand-written ops (libraries/shipped.c), on each device and with each kind of array:
writes in place, lists of outputs, and sizes that depend on the data."""

import ext_tensor as et
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import capsules
from support.asserts import assert_same, refused
from support.layouts import LAYOUTS
from support.tensors import PLACES, LaidOut, blank, on_cpu, randn, to

FLOATS = ["float16", "bfloat16", "float32"]


@pytest.fixture(params=["torch", "numpy", "Tensor"])
def share(request, device):
    """Shows the memory of a PyTorch tensor as each kind of argument. On a GPU, NumPy's is CuPy."""
    if request.param == "numpy":
        return (np if device == "cpu" else pytest.importorskip("cupy")).from_dlpack
    return et.from_dlpack if request.param == "Tensor" else lambda x: x


def assert_near(got, want):
    """Within a few roundings of a float64 result."""
    got = on_cpu(got)
    slack = 8 * torch.finfo(got.dtype).eps
    torch.testing.assert_close(got.double(), want, rtol=slack, atol=slack)


def test_a_cache_write_fills_the_positions_of_two_views_of_one_buffer(shipped, device, share):
    keys, values, positions = randn((3, 4)), randn((3, 4)), torch.tensor([4, 0, 2])
    want, cache = torch.zeros(5, 2, 4), torch.zeros(5, 2, 4, device=device)
    want[positions, 0], want[positions, 1] = keys, values
    arguments = to(device, keys, values, cache[:, 0], cache[:, 1], positions)
    assert shipped.kv_write(*map(share, arguments)) is None
    assert_same(cache, want)


@pytest.mark.parametrize("layout", [each for each in LAYOUTS if each != "misaligned"])
def test_a_strided_mut_input_is_written_where_it_lies(shipped, device, layout):
    rows, positions = randn((3, 4), "float16"), torch.tensor([2, 0, 1])
    caches = [blank((3, 4), "float16", layout, device) for _ in range(2)]
    shipped.kv_write(*to(device, rows, -rows), *caches, positions.to(device))
    assert_same(caches[0], rows[[1, 2, 0]])
    assert_same(caches[1], -rows[[1, 2, 0]])


def test_a_bad_position_is_reported_by_the_kernel(shipped, device):
    rows, cache, positions = to(device, randn((2, 4)), torch.zeros(2, 5, 4), torch.tensor([1, 7]))
    with refused(IndexError, "kv_write", "positions[1] is 7, but there are 5"):
        shipped.kv_write(rows, rows, cache[0], cache[1], positions)
    assert_same(cache[0, 1], rows[0])


def test_views_that_share_an_element_are_refused_before_any_write(shipped, device, share):
    rows, cache, positions = to(device, torch.ones(1, 4), torch.zeros(5, 8), torch.tensor([0]))
    with refused(ValueError, "kv_write: value_cache is written in place, but overlaps key_cache"):
        shipped.kv_write(*map(share, (rows, rows, cache[:, :4], cache[:, 3:7], positions)))
    with refused(ValueError, "key_cache is written in place, but overlaps keys"):
        shipped.kv_write(*map(share, (cache[:1, :4], rows, cache[:, :4], cache[:, 4:], positions)))
    assert not cache.any()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(5,), (3, 7, 300), (0, 4)])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_fused_norm_writes_both_of_its_inputs(shipped, device, dtype, shape, weighted):
    x, residual, weight = randn(shape, dtype), randn(shape, dtype), randn(shape[-1], dtype)
    total = x + residual
    want = F.rms_norm(total.double(), shape[-1:], weight.double() if weighted else None, 0.5)
    x, residual, weight = to(device, x, residual, weight)
    shipped.add_rms_norm(x, residual, weight if weighted else None, eps=0.5)
    assert_same(residual, total)
    assert_near(x, want)


@pytest.mark.parametrize(
    ("layout", "words"),
    [("transposed", "contiguous"), ("padded", "contiguous"), ("misaligned", "aligned")],
)
def test_a_mut_input_is_refused_rather_than_copied(shipped, device, layout, words):
    residual = LaidOut(randn((3, 4)), layout, device)
    with refused(ValueError, "residual is written in place, so it must be " + words):
        shipped.add_rms_norm(randn((3, 4)).to(device), residual)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(2,), (3, 50, 34), (4, 0), (0, 6)])
def test_silu_and_mul_halves_the_last_dim(shipped, device, dtype, shape):
    x = randn(shape, dtype)
    gate, up = x.double().tensor_split(2, -1)
    assert_near(shipped.silu_and_mul(x.to(device)), F.silu(gate) * up)


def test_an_odd_last_dim_has_no_half(shipped):
    with refused(ValueError, "x has shape [2, 5], but must be [..., 2 * D]"):
        shipped.silu_and_mul(randn((2, 5)))


def test_int_attributes_give_the_dims_of_an_output(shipped, share_on_cpu):
    image, corners = randn((2, 5, 6)), torch.tensor([[0, 1], [3, 2]])
    arguments = share_on_cpu(image), share_on_cpu(corners)
    want = torch.stack([image[:, 0:2, 1:4], image[:, 3:5, 2:5]])
    assert_same(shipped.roi_crop(*arguments, 2, 3), want)
    assert shipped.roi_crop(*arguments, pooled_h=0).shape == (2, 2, 0, 1)
    with refused(ValueError, "roi_crop", "output y", "[2, 2, -1, 1]"):
        shipped.roi_crop(*arguments, -1)


def test_a_list_of_outputs_comes_back_as_a_list_of_the_same_kind(shipped, device, share):
    x = share(torch.arange(6, device=device))
    pieces = shipped.split(x, [1, 0, 5])
    assert type(pieces) is list
    assert {type(piece) for piece in pieces} == {type(x)}
    assert [on_cpu(piece).tolist() for piece in pieces] == [[0], [], [1, 2, 3, 4, 5]]


def test_a_list_of_outputs_may_be_empty(shipped, device):
    assert shipped.split(torch.zeros(0, device=device), []) == []
    assert shipped.chunk(torch.zeros(0, device=device), 0) == []


def test_a_list_takes_its_length_from_an_attribute_within_its_limit(shipped):
    assert [piece.tolist() for piece in shipped.chunk(np.arange(4), 2)] == [[0, 1], [2, 3]]
    with refused(ValueError, "x has shape [4], but must be [count * L], and count is 3"):
        shipped.chunk(np.arange(4), 3)
    with refused(ValueError, "pieces would have 65 entries", "from 0 to 64"):
        shipped.chunk(np.arange(65), 65)
    with refused(ValueError, "pieces would have -1 entries"):
        shipped.chunk(np.arange(0), -1)


def test_a_shape_rule_refuses_in_its_own_words(shipped):
    with refused(ValueError, "split: the lengths add up to 5, but x has shape [6]"):
        shipped.split(np.arange(6), [2, 3])


def test_entries_of_a_list_are_given_made_or_skipped_singly(shipped, device, share):
    whole = torch.zeros(4, dtype=torch.int64, device=device)
    given = share(whole[::2])
    pieces = shipped.chunk(share(torch.arange(6, device=device)), 3, out=[None, False, given])
    assert on_cpu(pieces[0]).tolist() == [0, 1]
    assert pieces[1] is None
    assert pieces[2] is given
    assert whole.tolist() == [4, 0, 5, 0]


@pytest.mark.parametrize("count", [2, 40])  # overlaps are found pair by pair, or by sorting
class TestOptimizerStep:
    @pytest.fixture
    def flat(self, count, device):
        return torch.arange(count * 3.0, device=device)

    def test_it_updates_adjacent_slices_from_one_shared_gradient(self, shipped, flat, count, share):
        want, grad = flat - 1, share(flat.new_full((3,), 2))
        params = [share(flat[3 * k : 3 * k + 3]) for k in torch.randperm(count).tolist()]
        shipped.sgd_step(params, [grad] * count, 0.5)
        assert_same(flat, want)

    def test_params_that_share_an_element_are_named(self, shipped, flat, count):
        params = [*flat.split(3)[:-1], flat[:1]]
        with refused(ValueError, "params[0]", f"params[{count - 1}]", "overlaps"):
            shipped.sgd_step(params, [torch.zeros_like(param) for param in params], 1)

    def test_a_gradient_that_reaches_back_over_a_param_is_named(self, shipped, flat, count):
        params = [flat[1:2], *(flat.new_zeros(3) for _ in range(count - 1))]
        grads = [torch.zeros_like(param) for param in params]
        kind = capsules.CUDA if flat.is_cuda else capsules.CPU
        grads[-1] = capsules.Producer(
            flat[2:].data_ptr(), [3], [-1], deleter=False, device_type=kind
        )
        with refused(ValueError, f"params[0] is written in place, but overlaps grads[{count - 1}]"):
            shipped.sgd_step(params, grads, 1)

    def test_a_gradient_may_step_over_a_param(self, shipped, flat, count):
        params = [flat[1:3], *(flat.new_zeros(2) for _ in range(count - 1))]
        shipped.sgd_step(params, [flat[0:4:3]] * count, 1)
        assert flat[:4].tolist() == [0, 1, -1, 3]


@pytest.mark.parametrize("length", [0, 1, 50, 40000])
def test_only_the_kernel_knows_how_many_it_keeps(shipped, device, share, length):
    x = randn(length)
    given = share(x.to(device))
    kept, values = shipped.positives(given)
    assert type(kept) is type(values) is type(given)
    assert_same(kept, (x > 0).nonzero()[:, 0], "int64")
    assert_same(values, x[x > 0], "float32")


def test_an_output_of_unknown_size_may_be_skipped_but_not_given(shipped, device):
    x = torch.tensor([1.0, -1, 2], device=device)
    kept, values = shipped.positives(x, out=(None, False))
    assert (kept.tolist(), values) == ([0, 2], None)
    with refused(ValueError, "out for values can't be given, as only the kernel knows its size"):
        shipped.positives(x, out=(None, x.new_empty(2)))


def test_a_shape_input_gives_the_place_when_nothing_else_does(shipped, device):
    y = shipped.ones_like(et.empty((2, 3), "int16", PLACES[device]))
    assert y.place == PLACES[device]
    assert_same(y, np.ones((2, 3)), "int16")
