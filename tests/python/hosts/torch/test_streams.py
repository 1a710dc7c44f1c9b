"""Training on side streams and in CUDA graphs. Inputs are written late on purpose, so an op that
fails to wait for them reads stale values."""

import ext_tensor as et
import ext_tensor.torch
import pytest
import torch
from ext_tensor import ops
from support.catalogue import TRAINABLE_CALLS
from support.streams import never_waiting_for, overwrite, stall
from support.torch_calls import TorchInputs, leaves_of, model, small_call, value_and_gradients
from torch._dynamo.utils import counters
from torch.testing import assert_close

pytestmark = pytest.mark.gpu
make = TorchInputs("cuda", torch.float32)


def call_on_gpu(case):
    return small_call(case, "cuda", torch.float32)


@pytest.mark.parametrize("case", TRAINABLE_CALLS)
def test_forward_and_backward_queue_behind_a_slow_producer_and_never_wait(case):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        (op, arguments), (_, late) = call_on_gpu(case), call_on_gpu(case)
        overwrite(late, late)  # loading a kernel or getting memory may wait, so do both first
        value_and_gradients(op, arguments)
        want = value_and_gradients(op, late)
        value_and_gradients(op, arguments)
        torch.cuda.synchronize()

        with never_waiting_for(side):
            overwrite(arguments, late)
            got = value_and_gradients(op, arguments)
        assert_close(got, want, rtol=0, atol=0)


def test_a_backward_waits_for_a_gradient_from_another_stream():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = make.leaf(1000)
        y = ops.elementwise_mul(x, 2)
        torch.autograd.grad(y, x, torch.zeros_like(y), retain_graph=True)
    y_grad = torch.zeros(1000, device="cuda").fill_(0)
    torch.cuda.synchronize()
    stall()
    y.backward(y_grad.fill_(3))
    assert x.grad.tolist() == [6] * 1000


def test_a_write_in_place_is_on_the_stream_of_the_tensor_that_it_changes(shipped):
    rows, positions = (
        et.from_dlpack(torch.ones(1, 4, device="cuda")),
        torch.tensor([0], device="cuda"),
    )
    cache = torch.zeros(2, 1, 4, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        shipped.kv_write(rows, rows, cache[0], cache[1], positions)
        cache.zero_().cpu()
        with torch.cuda.stream(torch.cuda.default_stream()):
            stall()
        shipped.kv_write(rows, rows, cache[0], cache[1], positions)
        assert cache.cpu().all()


@pytest.mark.parametrize("case", TRAINABLE_CALLS)
def test_a_captured_forward_and_backward_replay_on_new_values(case):
    (op, arguments), graph = call_on_gpu(case), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = value_and_gradients(op, arguments)
    for _ in range(2):
        _, fresh = call_on_gpu(case)
        overwrite(arguments, fresh)
        graph.replay()
        assert_close(got, value_and_gradients(op, fresh), rtol=0, atol=0)


@pytest.mark.usefixtures("fresh_compiler")
def test_reduce_overhead_trains_in_cuda_graphs():
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    counters.clear()

    def step(lengths):
        arguments = make.for_model(*lengths)
        want = torch.autograd.grad(model(*arguments).square().sum(), leaves_of(arguments))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            got = torch.autograd.grad(compiled(*arguments).square().sum(), leaves_of(arguments))
        assert_close(got, want)
        return [event.name for event in profile.events() if "ext_tensor::" in event.name]

    dispatched = [
        step(lengths) for lengths in [(3, 0, 8), (5, 5, 1), (0, 0, 11), (1, 9, 1), (4, 4, 3)]
    ]
    assert dispatched[0]
    assert not dispatched[-1]  # the graphs hold every op
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.usefixtures("fresh_compiler")
def test_reduce_overhead_leaves_a_size_from_the_data_out_of_its_graphs(shipped):
    def function(x):
        return ops.elementwise_mul(shipped.positives(ops.elementwise_sub(x, 0.5))[1], 2)

    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(100, device="cuda")
        assert_close(compiled(x), function(x))
