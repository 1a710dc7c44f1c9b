"""What a third party's CUDA kernel relies on: its stream, its errors, its memory, and graphs."""

import threading
import time

import ext_tensor as et
import numpy as np
import pytest
import torch
from support.asserts import assert_same, refused
from support.processes import run_python
from support.streams import stall

pytestmark = pytest.mark.gpu


@pytest.fixture
def x():
    return torch.arange(8.0, device="cuda")


def test_a_bad_launch_fails_that_call_and_no_other(shipped, x):
    with refused(RuntimeError, "add_one: CUDA failed in its kernel: invalid"):
        shipped.add_one(x, threads=4096)
    assert_same(shipped.add_one(x), x + 1)
    assert_same(et.ops.elementwise_add(x, 1), x + 1)


def test_a_bad_launch_in_a_kernel_that_is_left_early_does_not_linger(shipped, x):
    with refused(RuntimeError, "add_one: ext_dim asked for 'misspelt'"):
        shipped.add_one(x, threads=4096, slip=True)
    assert_same(shipped.add_one(x), x + 1)


def test_a_missing_kernel_is_named_with_its_place(shipped, probes, x):
    with refused(ValueError, "add_one: it has no kernel for cpu"):
        shipped.add_one(x.cpu())
    with refused(ValueError, "no kernel for cuda:0, and its library has no CUDA code"):
        probes.converted(x)


CALLS = {
    "scratch": lambda ops, x: ops.add_two_in_scratch(x),
    "copied input": lambda ops, x: ops.add_one(x[::2]),
    "copied output": lambda ops, x: ops.add_one(x, out=x.new_empty(16)[::2]),
    "mut": lambda ops, x: (ops.sgd_step([y := x + 1], [x], 2), y)[1],
    "list": lambda ops, x: ops.chunk(x, 2, out=[False, None])[1],
    "state": lambda ops, x: ops.add_two_in_state(x),
}


@pytest.mark.parametrize(
    "call", [*CALLS.values(), lambda ops, x: ops.positives(x)[1]], ids=[*CALLS, "unknown size"]
)
def test_a_kernel_runs_on_the_side_stream_of_pytorch(shipped, x, call):
    want = call(shipped, x).cpu()  # which also loads the kernels, as that can hide a race
    late = -x
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        got = call(shipped, late.copy_(x)).cpu()
    assert_same(got, want)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_captured_kernel_replays_on_new_values(shipped, x, call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = call(shipped, x)
    for _ in range(2):
        x.mul_(3)
        graph.replay()
        assert_same(got, call(shipped, x))


def test_a_later_entry_of_out_gives_its_stream(shipped, x):
    ours, out = et.from_dlpack(x), torch.zeros(4, device="cuda")
    shipped.chunk(ours, 2, out=[False, out])
    out.fill_(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        shipped.chunk(ours, 2, out=[False, out.fill_(-1)])
        got = out.cpu()
    assert_same(got, [4, 5, 6, 7])


def test_a_capture_refuses_an_unknown_size_and_goes_on(shipped, x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match=r"positives: the size of kept .* can't capture it"):
            shipped.positives(x)
        got = shipped.add_one(x)
    graph.replay()
    assert_same(got, x + 1)


def test_the_first_call_of_a_library_may_be_captured_and_make_its_state(shipped):
    code = f"""
import torch, ext_tensor as et
library, x = et.load({shipped.path!r}), torch.ones(8, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = library.add_two_in_state(x)
x.fill_(5)
graph.replay()
print(set(y.tolist()), torch.from_dlpack(library.workspaces()).tolist())
"""
    assert run_python(code) == "{7.0} [1, 0]"


def test_each_replay_of_a_graph_reports_a_third_party_bad_value(shipped, x):
    rows, cache = x.view(2, 4), torch.zeros(2, 5, 4, device="cuda")
    positions, graph = torch.tensor([0, 1], device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        shipped.kv_write(rows, rows, cache[0], cache[1], positions)
    for bad in (5, -1):
        positions[1] = bad
        with refused(IndexError, f"kv_write: positions[1] is {bad}", "earlier call"):
            graph.replay()
            torch.cuda.synchronize()


def test_scratch_comes_from_the_framework_and_goes_back(shipped):
    x = torch.zeros(1 << 20, device="cuda")
    out = torch.empty_like(x)
    before = torch.cuda.memory_stats()["allocated_bytes.all.allocated"]
    freed = torch.cuda.memory_stats()["allocated_bytes.all.freed"]
    shipped.add_two_in_scratch(x, out=out)
    after = torch.cuda.memory_stats()
    assert after["allocated_bytes.all.allocated"] - before >= x.nbytes
    assert after["allocated_bytes.all.freed"] - freed >= x.nbytes
    assert_same(out, x + 2)


def test_scratch_comes_from_our_pool_for_our_own_tensors(shipped, x):
    assert_same(shipped.add_two_in_scratch(et.from_dlpack(x)), x + 2)


def test_a_thread_makes_its_state_once_and_frees_it_at_its_end(shipped, x):
    def counts():
        return np.from_dlpack(shipped.workspaces())

    def work():
        results.extend(shipped.add_two_in_state(x).cpu() for _ in range(3))

    before, results = counts(), []
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    deadline = time.monotonic() + 60  # join returns a moment before the thread is gone
    while counts()[1] == before[1] and time.monotonic() < deadline:
        time.sleep(0.01)
    assert (counts() - before).tolist() == [1, 1]
    assert_same(torch.stack(results), (x + 2).expand(3, 8))


@pytest.mark.parametrize(("shaped", "read"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_shape_input_elsewhere_does_not_move_the_result(shipped, shaped, read):
    model = torch.nn.Parameter(torch.zeros(2, 3, device=shaped), requires_grad=False)
    y = shipped.ones_like(model, beside=torch.zeros(1, device=read))
    assert y.device.type == read
    assert_same(y, np.ones((2, 3)))
