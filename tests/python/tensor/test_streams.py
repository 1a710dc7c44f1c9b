"""Calls on side streams and in CUDA graphs. Inputs are written late on purpose, so an op that fails
to wait for them reads stale values."""

import time
from concurrent.futures import ThreadPoolExecutor

import ext_tensor as et
import numpy as np
import pytest
import torch
from ext_tensor import ops
from support.asserts import assert_same, refused
from support.catalogue import LARGE_CALLS
from support.processes import run_python
from support.streams import overwrite, stall
from support.tensors import to
from support.torch_calls import large_call

pytestmark = pytest.mark.gpu

SIZE = 1 << 16


@pytest.fixture
def zeros():
    """Loading a kernel can wait for the whole device and hide a race, so load them first."""
    x = torch.zeros(SIZE, device="cuda")
    t = et.from_dlpack(x.fill_(0))
    torch.from_dlpack(t.cast("float64")).clone()
    ops.elementwise_add(t, t).copy_to("cpu")
    torch.cuda.synchronize()
    yield x
    torch.cuda.synchronize()


@pytest.mark.parametrize("name", LARGE_CALLS)
def test_an_op_runs_on_the_current_stream_of_pytorch(name):
    call, make = large_call(name)
    inputs, late = to("cuda", *make()), to("cuda", *make())
    want = call(*late).cpu()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        overwrite(inputs, late)
        got = call(*inputs).cpu()
    assert_same(got, want)


@pytest.mark.parametrize("name", LARGE_CALLS)
def test_a_captured_op_replays_on_new_values(name):
    call, make = large_call(name)
    inputs, graph = to("cuda", *make()), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = call(*inputs)
    for _ in range(2):
        fresh = to("cuda", *make())
        overwrite(inputs, fresh)
        graph.replay()
        assert_same(got, call(*fresh))


def test_a_captured_pool_replays_on_new_offsets_and_a_strided_input():
    x = torch.ones(3, 9000, device="cuda").t()
    offsets, graph = torch.tensor([0, 1, 9000], device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = ops.sequence_pool(x, offsets, "sum")
    for middle in (8999, 0, 4500):
        offsets[1] = middle
        graph.replay()
        assert got.tolist() == [[middle] * 3, [9000 - middle] * 3]


def test_the_first_call_of_a_process_may_be_captured():
    code = """
import torch, ext_tensor as et
x, offsets = torch.ones(6, 1, device="cuda"), torch.tensor([0, 2, 6], device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = et.ops.sequence_pool(et.ops.elementwise_add(x, x), offsets, "sum")
graph.replay()
print(y.tolist())
"""
    assert run_python(code) == "[[4.0], [8.0]]"


def test_an_exported_tensor_may_be_dropped_during_a_capture(zeros):
    exported, graph = torch.from_dlpack(et.empty((SIZE,), place="cuda:0")), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del exported
        got = ops.elementwise_add(zeros, 1)
    graph.replay()
    assert_same(got, np.ones(SIZE))


def test_tensors_of_ours_may_be_made_and_exchanged_during_a_capture(zeros):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = ops.elementwise_mul(et.from_dlpack(zeros + 1), 2).cast("float64")
        got = torch.from_dlpack(doubled) + 1
        del doubled
    for value in 3, 4:
        zeros.fill_(value)
        graph.replay()
        assert_same(got, np.full(SIZE, 2 * value + 3))


@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_another_thread_may_use_us_during_a_capture(mode, zeros):
    def work():
        exported = torch.from_dlpack(et.empty((1 << 27,), "uint8", "cuda"))
        del exported
        time.sleep(0.3)  # in which that memory is taken back
        return np.from_dlpack(et.from_dlpack(np.ones(2)).copy_to("cuda").copy_to("cpu")).tolist()

    graph = torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph, capture_error_mode=mode):
        got = zeros + 1
        assert pool.submit(work).result() == [1, 1]
    graph.replay()
    assert_same(got, np.ones(SIZE))


def test_a_graph_keeps_the_tensors_of_ours_that_it_reads(zeros):
    threes, graph = ops.elementwise_add(et.from_dlpack(zeros), 3), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = ops.elementwise_add(zeros, threes)
    del threes
    et.synchronize()
    sevens = [ops.elementwise_add(et.from_dlpack(zeros), 7) for _ in range(4)]
    graph.replay()
    assert_same(got, np.full(SIZE, 3))
    assert_same(sevens[0], np.full(SIZE, 7))


def test_python_sets_the_stream_of_our_tensors(zeros):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side), et.stream(side):
        t = et.from_dlpack(zeros)
        stall()
        zeros.fill_(3)
        got = ops.elementwise_add(t, 1)
    assert_same(got.copy_to("cpu"), np.full(SIZE, 4))


def test_a_stream_is_one_of_a_framework_or_an_address():
    with refused(TypeError, "CUDA stream", "str"), et.stream("side"):
        pass


def test_an_import_waits_for_the_stream_of_its_producer(zeros):
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        t = et.from_dlpack(zeros.fill_(3))
    assert_same(t.cast("float64").copy_to("cpu"), np.full(SIZE, 3))


def test_the_stream_of_a_consumer_waits_for_an_export(zeros):
    stall()
    t = et.from_dlpack(zeros.fill_(3)).cast("float64")
    with torch.cuda.stream(torch.cuda.Stream()):
        got = torch.from_dlpack(t).cpu()
    assert_same(got, np.full(SIZE, 3))


def test_an_op_on_a_side_stream_waits_for_a_tensor_of_ours(zeros):
    other = torch.zeros_like(zeros)
    torch.cuda.synchronize()
    stall()
    t = ops.elementwise_add(et.from_dlpack(zeros.fill_(3)), 1)
    with torch.cuda.stream(torch.cuda.Stream()):
        got = ops.elementwise_add(other, t).cpu()
    assert_same(got, np.full(SIZE, 4))


def test_an_export_is_not_reused_while_another_stream_reads_it(zeros):
    t, side = ops.elementwise_add(et.from_dlpack(zeros), 3), torch.cuda.Stream()
    with torch.cuda.stream(side):
        exported = torch.from_dlpack(t)
        got = torch.empty_like(exported)
        stall()
        got.copy_(exported)
    del t, exported
    others = [ops.elementwise_add(et.from_dlpack(zeros), 7) for _ in range(4)]
    side.synchronize()
    assert_same(got, np.full(SIZE, 3))
    assert_same(others[-1], np.full(SIZE, 7))


def test_an_import_is_not_given_back_while_our_work_reads_it(zeros):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        t = et.from_dlpack(torch.full_like(zeros, 3))
    stall()
    got = t.cast("float64")
    del t
    with torch.cuda.stream(side):
        torch.full_like(zeros, 7)  # takes the same memory, if PyTorch has it back
    assert_same(got, np.full(SIZE, 3))


def test_copy_to_has_finished_with_pinned_memory_when_it_returns():
    source = torch.ones(SIZE).pin_memory()
    stall()
    t = et.from_dlpack(source).copy_to("cuda:0")
    source.zero_()
    assert_same(t, np.ones(SIZE))


def test_synchronize_waits_for_our_work(zeros):
    stall()
    ops.elementwise_add(zeros, 1, out=zeros)
    et.synchronize()
    assert torch.cuda.current_stream().query()


@pytest.mark.parametrize("stream", [None, 1, 2, -1])
def test_an_export_takes_the_special_stream_numbers(stream, zeros):
    capsule = et.from_dlpack(zeros).__dlpack__(stream=stream)
    assert torch.from_dlpack(capsule).data_ptr() == zeros.data_ptr()


def test_stream_zero_is_refused(zeros):
    with refused(ValueError, "stream", "0"):
        et.from_dlpack(zeros).__dlpack__(stream=0)
