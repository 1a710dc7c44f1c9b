"""CuPy arrays as the arguments of ops: values, streams, memory pools and CUDA graphs."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import ext_tensor as et
import numpy as np
import pytest
import torch
from ext_tensor import ops
from support.asserts import assert_same, refused
from support.catalogue import LARGE_CALLS
from support.processes import run_python
from support.streams import never_waiting_for, stall
from support.tensors import to
from support.torch_calls import large_call
from torch.utils._pytree import tree_leaves, tree_map

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.gpu

SIZE = 1 << 16
DTYPES = ["bool", "float16", "float32", "float64", "complex64", "complex128"]
DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
VIEWS = {
    "dense": lambda x: x,
    "reversed": lambda x: x[::-1, ::-2],
    "one reversed row": lambda x: x[2:1:-1],
    "sliced": lambda x: x[::2, 1::2],
    "transposed": lambda x: x.T,
    "broadcast": lambda x: np.broadcast_to(x[0], (3, 5)),
    "empty": lambda x: x[:0],
    "rank-0": lambda x: x[1, 2, ...],
}
STREAMS = {
    "own": lambda: cupy.cuda.Stream(non_blocking=True),
    "external": lambda: cupy.cuda.Stream.from_external(torch.cuda.Stream()),
    "per-thread": lambda: cupy.cuda.Stream.ptds,
}


def stall_cupy():
    stream = cupy.cuda.get_current_stream()
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        stall()


def cupy_copies(tensors):
    return tree_map(lambda x: cupy.from_dlpack(x).copy("K"), to("cuda", *tensors))


def overwrite(targets, sources):
    for target, source in zip(tree_leaves(targets), tree_leaves(sources), strict=True):
        target[...] = source


def assert_equal(got, want):
    assert type(got) is cupy.ndarray
    np.testing.assert_array_equal(got.get(), cupy.asnumpy(want), strict=True)


@pytest.fixture
def side():
    """Makes current a stream that no other waits for."""
    with cupy.cuda.Stream(non_blocking=True) as stream:
        yield stream
    torch.cuda.synchronize()


@pytest.fixture
def zeros():
    """Loading a kernel can wait for the whole device and hide a race, so load them first."""
    x = cupy.zeros(SIZE, np.float32)
    x.fill(0)
    ops.elementwise_add(x, x), ops.elementwise_add(x, 1)
    torch.zeros(SIZE, device="cuda").fill_(0).clone()
    torch.cuda.synchronize()
    return x


@pytest.fixture
def pool():
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        yield pool
    torch.cuda.synchronize()


@contextlib.contextmanager
def captured(stream):
    """Gives a list that holds the graph once the block has ended."""
    graphs = []
    stream.begin_capture()
    try:
        yield graphs
    finally:
        graphs.append(stream.end_capture())


# ---- Values ----


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64", "complex128"])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_view_is_read_where_it_lies(view, dtype):
    grid = np.arange(20).reshape(4, 5).astype(dtype)
    x, want = view(cupy.asarray(grid)), view(grid)
    assert_equal(ops.elementwise_add(x, x), np.asarray(want + want))
    assert_same(et.from_dlpack(x), want, dtype)


@pytest.mark.parametrize("name", [name for name in VIEWS if name != "broadcast"])
def test_any_view_is_written_through_out(name):
    want, whole = np.zeros((4, 5)), cupy.zeros((4, 5))
    VIEWS[name](want)[...] = values = VIEWS[name](np.arange(20.0).reshape(4, 5))
    out = VIEWS[name](whole)
    assert ops.elementwise_mul(cupy.array(values), 1, out=out) is out
    assert_equal(whole, want)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_comes_out_and_goes_in(dtype):
    values = np.array([0, 1, 1], np.float32)
    got = ops.cast(cupy.asarray(values), getattr(np, dtype))
    assert_equal(got, values.astype(dtype))
    assert_equal(ops.cast(got, cupy.dtype("float32")), values)


def test_bfloat16_is_that_of_ml_dtypes():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    x = ops.cast(cupy.asarray([1.5, -3]), ml_dtypes.bfloat16)
    assert_equal(ops.elementwise_add(x, x), np.array([3, -6], ml_dtypes.bfloat16))


def test_a_dtype_that_cupy_lacks_is_refused():
    with refused(TypeError, "cast: the result: CuPy has no float8_e5m2"):
        ops.cast(cupy.zeros(2), "float8_e5m2")


def test_a_pointwise_result_keeps_the_layout():
    assert ops.elementwise_add(cupy.zeros((3, 4), order="F"), 1).flags.f_contiguous


def test_managed_memory_is_taken_as_on_the_gpu():
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        x = cupy.asarray([1.0, 2])
        got = ops.elementwise_add(x, x)
    assert et.from_dlpack(x).place == "cuda:0"
    assert_equal(got, [2.0, 4])


def test_from_dlpack_shares_memory_both_ways(zeros):
    assert cupy.from_dlpack(et.from_dlpack(zeros)).data.ptr == zeros.data.ptr


def test_an_array_on_the_cpu_does_not_go_with_one_on_the_gpu(zeros):
    with refused(ValueError, "elementwise_add", "cpu", "cuda:0"):
        ops.elementwise_add(zeros, zeros.get())
    assert_equal(ops.elementwise_add(np.array(2, np.float32), zeros), zeros.get() + 2)


def test_a_bad_id_gives_nan_and_a_later_error(side):
    table, ones = cupy.asarray(np.eye(4)), cupy.asarray(np.ones(4))
    with refused(IndexError, "emb_layernorm: ids[0] holds 4", "earlier call"):
        got = ops.emb_layernorm([cupy.asarray([1, 4])], [table], ones, ones)
    assert np.isnan(got.get()).tolist() == [[False] * 4, [True] * 4]


# ---- Streams ----


@pytest.mark.parametrize("name", LARGE_CALLS)
def test_an_op_queues_on_the_current_stream_and_never_waits(name, side):
    call, make = large_call(name)
    tensors = make()
    want, inputs, late = call(*to("cuda", *tensors)), cupy_copies(make()), cupy_copies(tensors)
    overwrite(inputs, inputs)  # loading a kernel or getting memory may wait, so do both first
    call(*inputs)
    torch.cuda.synchronize()
    with never_waiting_for(torch.cuda.ExternalStream(side.ptr)):
        overwrite(inputs, late)
        got = call(*inputs)
    assert type(got) is cupy.ndarray
    assert_same(got, want)


@pytest.mark.parametrize("kind", STREAMS)
def test_any_kind_of_stream_is_the_one_that_runs_the_op(kind, zeros):
    with STREAMS[kind]() as stream:
        stall_cupy()
        zeros.fill(3)
        assert_equal(ops.elementwise_add(zeros, zeros), np.full(SIZE, 6, np.float32))
        # The legacy stream waits for a per-thread one, so only a capture tells those apart.
        with captured(stream) as graphs:
            ops.elementwise_add(zeros, 1, out=zeros)
        for _ in range(2):
            graphs[0].launch()
        assert_equal(zeros, np.full(SIZE, 5, np.float32))


def test_each_thread_has_its_own_current_stream(zeros):
    def work(value):
        with cupy.cuda.Stream(non_blocking=True):
            x = cupy.zeros_like(zeros)
            stall_cupy()
            x.fill(value)
            return set(ops.elementwise_add(x, x).get())

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(work, [1, 2, 3])) == [{2}, {4}, {6}]


def test_from_dlpack_orders_the_streams_both_ways(zeros, side):
    stall_cupy()
    zeros.fill(3)
    ours = ops.elementwise_add(et.from_dlpack(zeros), 1)
    assert_equal(cupy.from_dlpack(ours), np.full(SIZE, 4, np.float32))


# ---- Beside tensors of other kinds, which stay on the default stream ----


@pytest.fixture(params=["torch", "Tensor"])
def other(request, zeros):
    """A PyTorch tensor of zeros, and the same memory as an argument."""
    tensor = torch.zeros(SIZE, device="cuda")
    argument = tensor if request.param == "torch" else et.from_dlpack(tensor)
    torch.cuda.synchronize()
    return tensor, argument


@pytest.mark.parametrize("cupy_leads", [True, False])
@pytest.mark.parametrize("cupy_is_slow", [True, False])
def test_a_mixed_call_comes_between_the_writes_on_both_streams(
    zeros, other, side, cupy_leads, cupy_is_slow
):
    tensor, argument = other
    operands = (zeros, argument) if cupy_leads else (argument, zeros)
    ops.elementwise_add(*operands)
    torch.cuda.synchronize()
    stall_cupy() if cupy_is_slow else stall()
    zeros.fill(1), tensor.fill_(2)
    got = ops.elementwise_add(*operands)
    zeros.fill(10), tensor.fill_(20)
    assert type(got) is type(operands[0])
    assert_same(got, np.full(SIZE, 3))


@pytest.mark.parametrize("cupy_leads", [True, False])
def test_each_stream_waits_for_a_write_in_place(shipped, zeros, other, side, cupy_leads):
    tensor, argument = other
    params, grads = [zeros, argument][:: 1 if cupy_leads else -1], [zeros + 1] * 2
    shipped.sgd_step(params, grads, 1)
    torch.cuda.synchronize()
    stall_cupy() if cupy_leads else stall()
    shipped.sgd_step(params, grads, 1)
    assert set(tensor.tolist() if cupy_leads else zeros.get()) == {-2}


def test_out_gives_the_stream_and_the_kind(zeros, other, side):
    stall_cupy()
    zeros.fill(7)
    assert ops.elementwise_add(other[1], 1, out=zeros) is zeros
    assert_equal(zeros, np.ones(SIZE, np.float32))


def test_a_stream_may_be_destroyed_after_a_mixed_call(zeros, other):
    with cupy.cuda.Stream(non_blocking=True):
        stall_cupy()
        zeros.fill(3)
        got = ops.elementwise_add(other[1], zeros)
    et.synchronize()
    assert_same(got, np.full(SIZE, 3))


def test_a_gradient_of_pytorch_flows_past_an_array(side):
    weight = torch.ones(2, device="cuda", requires_grad=True)
    ops.elementwise_mul(cupy.asarray([2, 3], np.float32)[::-1], weight).sum().backward()
    assert weight.grad.tolist() == [3, 2]


# ---- Memory ----


def test_results_and_scratch_come_from_the_pool_and_go_back(shipped, zeros, pool):
    got = shipped.add_two_in_scratch(zeros)
    assert (pool.used_bytes(), pool.free_bytes()) == (zeros.nbytes, zeros.nbytes)
    assert_equal(got, np.full(SIZE, 2, np.float32))
    del got
    assert pool.used_bytes() == 0


def test_the_limit_of_the_pool_holds(shipped, zeros, pool):
    pool.set_limit(zeros.nbytes)  # enough for the result, but not for the scratch
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        shipped.add_two_in_scratch(zeros)
    assert pool.used_bytes() == 0


# ---- Graphs ----


@pytest.mark.parametrize("name", LARGE_CALLS)
def test_a_captured_op_replays_on_new_values(name, side):
    call, make = large_call(name)
    inputs = cupy_copies(make())
    with captured(side) as graphs:
        got = call(*inputs)
    for _ in range(2):
        fresh = make()
        overwrite(inputs, cupy_copies(fresh))
        graphs[0].launch()
        assert_same(got, call(*to("cuda", *fresh)))


def test_a_replay_does_not_write_its_scratch_over_a_later_array(shipped, zeros, side, pool):
    with captured(side) as graphs:
        got = shipped.add_two_in_scratch(zeros)
    later = cupy.zeros_like(zeros)
    graphs[0].launch()
    assert_equal(got, np.full(SIZE, 2, np.float32))
    assert_equal(later, zeros)


def test_a_replay_does_not_write_a_dropped_result_over_a_later_array(zeros, side, pool):
    with captured(side) as graphs:
        got = ops.elementwise_add(ops.elementwise_add(zeros, 1), 1)
    later = cupy.zeros_like(zeros)
    graphs[0].launch()
    assert_equal(got, np.full(SIZE, 2, np.float32))
    assert_equal(later, zeros)


def test_a_capture_refuses_a_size_from_the_data_and_goes_on(shipped, zeros, side):
    with captured(side) as graphs:
        with pytest.raises(RuntimeError, match=r"positives: the size of kept .* can't capture it"):
            shipped.positives(zeros)
        got = shipped.add_one(zeros)
    graphs[0].launch()
    assert_equal(got, np.ones(SIZE, np.float32))


def test_a_mixed_call_is_captured_on_a_stream_that_both_have_current(zeros, side):
    tensor = torch.ones(SIZE, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)), captured(side) as graphs:
        got = ops.elementwise_add(zeros, tensor)
    zeros.fill(2)
    graphs[0].launch()
    assert_equal(got, np.full(SIZE, 3, np.float32))


def test_the_first_call_of_a_process_without_pytorch_may_be_captured():
    code = """
import sys, cupy, ext_tensor as et
x, offsets = cupy.asarray([[1.0]] * 6), cupy.asarray([0, 2, 6])
with cupy.cuda.Stream() as stream:
    stream.begin_capture()
    y = et.ops.sequence_pool(et.ops.elementwise_add(x, x), offsets, "sum")
    stream.end_capture().launch()
    print(y.tolist(), "torch" in sys.modules)
"""
    assert run_python(code) == "[[4.0], [8.0]] False"
