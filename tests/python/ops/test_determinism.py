"""A result has the same bits in every call, for any thread count or layout, and, for the ops that
promise it, on both devices."""

import ext_tensor as et
import pytest
import torch
from ext_tensor import ops
from support.asserts import assert_same
from support.catalogue import LARGE_CALLS
from support.layouts import LAYOUTS
from support.reference import COMPLEXES, FLOATS, FNS
from support.tensors import LaidOut, all_pairs, randn, random_bits, special_floats, tensor_of, to
from support.torch_calls import large_call


@pytest.mark.parametrize("name", LARGE_CALLS)
def test_every_call_and_thread_count_gives_the_same_bits(name, device):
    call, make = large_call(name)
    inputs = to(device, *make())
    et.set_num_threads(1)
    first = call(*inputs)
    for threads in (1, 2, 5):
        et.set_num_threads(threads)
        assert_same(call(*inputs), first, note=threads)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_pow_gives_the_same_bits_in_tails_and_strided_spans(dtype, device):
    x, y = randn((37, 29), dtype).abs(), randn((37, 29), dtype)
    dense = ops.elementwise_pow(*to(device, x, y))
    for layout in LAYOUTS:
        inputs = LaidOut(x, layout, device), LaidOut(y, layout, device)
        assert_same(ops.elementwise_pow(*inputs), dense, note=layout)
    for row in range(len(x)):
        assert_same(ops.elementwise_pow(*to(device, x[row, :3], y[row, :3])), dense[row, :3])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_cpu_and_the_gpu_agree_bit_for_bit_on_floats(dtype):
    x, y = (
        torch.cat([tensor_of(side, dtype), random_bits(50_000, dtype), randn(50_000, dtype)])[None]
        for side in all_pairs(special_floats(dtype))
    )
    for fn in FNS[:6]:
        op = getattr(ops, f"elementwise_{fn}")
        assert_same(op(x.cuda(), y.cuda()), op(x, y), note=fn)
    assert_same(ops.prelu(x.cuda(), y.cuda(), "element"), ops.prelu(x, y, "element"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", COMPLEXES)
def test_the_cpu_and_the_gpu_agree_bit_for_bit_on_complex_numbers(dtype):
    x, y = (torch.cat([random_bits(20_000, dtype), randn(20_001, dtype)]) for _ in range(2))
    for fn in FNS[:4]:
        op = getattr(ops, f"elementwise_{fn}")
        assert_same(op(x.cuda(), y.cuda()), op(x, y), note=fn)
