"""A GPU kernel that meets a bad value, such as an id out of range, can't fail its call. It writes
NaN or zero, and a later call raises the error."""

from concurrent.futures import ThreadPoolExecutor
from math import nan

import ext_tensor as et
import numpy as np
import pytest
import torch
from ext_tensor import ops
from support.asserts import assert_same, refused
from support.processes import run_interpreter, run_python
from support.tensors import randn, to

pytestmark = pytest.mark.gpu


def divide_by_zero():
    return ops.elementwise_div(*to("cuda", torch.tensor([8, 8, 8]), torch.tensor([2, 0, 4])))


def test_a_zero_divisor_gives_zero_and_is_raised_once():
    assert divide_by_zero().tolist() == [4, 0, 2]
    with pytest.raises(ValueError, match=r"elementwise_div.*zero.*earlier call"):
        et.synchronize()
    et.synchronize()


@pytest.mark.parametrize("hidden", [7, 768, 20000])
def test_a_bad_id_gives_nan_for_its_token_only(hidden):
    rest = to("cuda", [randn((5, hidden))], randn(hidden), randn(hidden))
    want = ops.emb_layernorm([torch.tensor([1, 0, 4], device="cuda")], *rest).cpu()
    want[1] = nan
    assert_same(ops.emb_layernorm([torch.tensor([1, 2**40, 4], device="cuda")], *rest), want)
    with refused(IndexError, "emb_layernorm", "ids[0]", str(2**40), "earlier call"):
        et.synchronize()


@pytest.mark.parametrize("kind", ["sum", "max", "first"])
@pytest.mark.parametrize("width", [2, 128])
def test_bad_offsets_give_nan_for_the_sequences_that_they_bound(width, kind):
    x, offsets = to("cuda", torch.ones(4, width), torch.tensor([0, 1, 2**40, 3, 4]))
    assert_same(ops.sequence_pool(x, offsets, kind), [[each] * width for each in (1, nan, nan, 1)])
    with refused(ValueError, "sequence_pool", "offsets", str(2**40), "earlier call"):
        et.synchronize()


def test_bad_offsets_leave_the_other_slots_of_a_concat_right():
    x, good, bad = to("cuda", torch.ones(4, 1), torch.tensor([0, 4]), torch.tensor([0, 5]))
    assert_same(ops.sequence_pool_concat([x] * 3, [good, bad, good], ["sum"] * 3), [[4, nan, 4]])
    with refused(ValueError, "offsets[1]", "earlier call"):
        et.synchronize()


@pytest.mark.parametrize(
    "next_call",
    [
        pytest.param(lambda t: ops.elementwise_add(t, t), id="op"),
        pytest.param(lambda t: t.copy_to("cpu"), id="copy_to"),
    ],
)
def test_the_next_op_or_copy_to_the_cpu_raises_it_once(next_call):
    t = et.from_dlpack(torch.zeros(2, device="cuda"))
    divide_by_zero()
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=r"elementwise_div.*earlier call"):
        next_call(t)
    assert_same(next_call(t), [0, 0])


def test_only_its_own_stream_hears_of_it():
    ones = torch.ones(1, device="cuda")
    divide_by_zero()
    torch.cuda.synchronize()
    assert ops.elementwise_add(np.ones(1), 1).tolist() == [2]
    with torch.cuda.stream(torch.cuda.Stream()):
        assert ops.elementwise_add(ones, 1).tolist() == [2]
    with pytest.raises(ValueError, match="elementwise_div"):
        ops.elementwise_add(ones, 1)


def test_each_stream_keeps_its_own_error():
    for _ in range(2):
        with torch.cuda.stream(torch.cuda.Stream()):
            divide_by_zero()
    for _ in range(2):
        with pytest.raises(ValueError, match="elementwise_div"):
            et.synchronize()


ENDINGS = {
    "a result is read": "divide().cpu()",
    "nothing waits": "torch.cuda._sleep(10**9); divide()",
    "sys.exit": "divide(); raise SystemExit",
    "a graph is replayed": """
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    divide()
graph.replay()
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
def test_one_that_is_never_raised_fails_the_process(ending):
    code = """
import torch, ext_tensor as et
zeros = torch.zeros(1, dtype=torch.int32, device="cuda")
divide = lambda: et.ops.elementwise_div(zeros, zeros)
print("kept", end="")
"""
    done = run_interpreter(["-c", code + ENDINGS[ending]])
    assert (done.returncode, done.stdout) == (1, "kept")
    assert done.stderr.count("never raised: elementwise_div") == 1


def test_another_thread_may_be_the_one_to_raise_it():
    divide_by_zero()
    torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="elementwise_div"):
        pool.submit(et.synchronize).result()


def test_many_bad_values_in_one_call_are_one_error():
    zeros = torch.zeros(1 << 22, dtype=torch.int32, device="cuda")
    with refused(ValueError, "elementwise_div"):
        ops.elementwise_div(zeros, zeros)
    assert not ops.elementwise_add(zeros, zeros).any()


def test_a_captured_call_leaves_it_for_later():
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    divide_by_zero()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        got = ops.elementwise_add(x, x)
    graph.replay()
    assert got.tolist() == [2, 2]
    with refused(ValueError, "elementwise_div"):
        et.synchronize()


def test_each_replay_of_a_graph_reports_its_own_bad_value():
    x, y = to("cuda", torch.tensor([8]), torch.tensor([2]))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = ops.elementwise_div(x, y)
    for _ in range(2):
        y.fill_(0)
        with refused(ValueError, "elementwise_div", "zero"):
            graph.replay()
            torch.cuda.synchronize()
        y.fill_(2)
        graph.replay()
        assert got.tolist() == [4]
        et.synchronize()


def test_ext_tensor_sync_raises_at_the_call():
    code = """
import numpy as np, ext_tensor as et
zeros = et.from_dlpack(np.zeros(3, np.int32)).copy_to("cuda:0")
try:
    et.ops.elementwise_div(zeros, zeros)
except ValueError as error:
    print(error)
et.synchronize()
"""
    message = run_python(code, EXT_TENSOR_SYNC="1")
    assert message.startswith("elementwise_div")
    assert "earlier" not in message
