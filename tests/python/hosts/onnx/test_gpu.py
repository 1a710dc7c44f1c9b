"""What is particular to ONNX Runtime's CUDA provider: where nodes run, its stream, memory and
graphs. test_nodes.py and test_export.py check results on both providers."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ext_tensor as et
import numpy as np
import pytest
import torch
from ext_tensor import ops
from support.asserts import refused
from support.builds import write
from support.onnx_models import RUN_MODEL, model_of, new_options, onnxruntime, run, session_of
from support.paths import LIBRARIES
from support.streams import never_waiting_for
from support.tensors import offsets_of
from torch.testing import assert_close

from bench.onnx_sessions import bind_tensors

pytestmark = pytest.mark.gpu

# Stock nodes stand before, between and after ours. The pool takes scratch.
ENCODER = """(int64[T] ids, int64[3] offsets, float[9, 8] table, float[8] w) => (float[2, 8] y) {
    positive = Abs(w)
    rows = ext_tensor.emb_layernorm(ids, table, positive, w)
    turned = Neg(rows)
    normed, total = layers.add_norm(turned, rows, w)
    pooled = ext_tensor.sequence_pool<pool_type = "max">(turned, offsets)
    gated = layers.gated(pooled, w)
    y = Neg(gated)
}"""


@pytest.fixture(autouse=True)
def layers(build_cache):
    return et.build(LIBRARIES / "layers.op")


def encoder_inputs(tokens=5000):
    ids, offsets = torch.randint(9, (tokens,)), offsets_of([7, tokens - 7])
    return [each.cuda() for each in (ids, offsets, torch.randn(9, 8), torch.randn(8))]


def encode(layers, ids, offsets, table, w):
    rows = ops.emb_layernorm([ids], [table], w.abs(), w)
    return -layers.gated(ops.sequence_pool(-rows, offsets, "max"), w)


def providers_by_op(graph, inputs, folder):
    options = new_options()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    session = session_of(graph, options, "cuda")
    results = run(session, *inputs)
    events = json.loads(Path(session.end_profiling()).read_text())
    nodes = [event["args"] for event in events if "provider" in event.get("args", {})]
    return results, {node["op_name"]: node["provider"] for node in nodes}


def test_every_node_runs_on_the_gpu_with_no_copy_between(layers, tmp_path):
    inputs = encoder_inputs()
    (y,), providers = providers_by_op(ENCODER, [each.cpu() for each in inputs], tmp_path)
    assert set(providers.values()) == {"CUDAExecutionProvider"}
    assert {"emb_layernorm", "sequence_pool", "gated"} <= set(providers)
    assert not [name for name in providers if "Memcpy" in name]
    assert_close(torch.from_numpy(y), encode(layers, *inputs).cpu(), rtol=0, atol=0)


def test_an_op_with_no_gpu_kernel_runs_on_the_cpu_between_copies(probes, tmp_path):
    graph = """(float[2] x) => (int64[6] y) {
        a = ext_tensor.elementwise_add(x, x)
        b = probes.presence<one__count = 1, many__count = 0, written__count = 0>(a)
        y = ext_tensor.elementwise_add(b, b)
    }"""
    (y,), providers = providers_by_op(graph, [np.float32([1, 2])], tmp_path)
    assert providers["presence"] == "CPUExecutionProvider"
    assert providers["elementwise_add"] == "CUDAExecutionProvider"
    assert y.tolist() == (2 * probes.presence(torch.ones(2))).tolist()


def test_a_node_is_queued_on_the_session_s_stream(layers):
    graph = "(float[8] x) => (float[8] y) { a = Neg(x) b = layers.gated(a, x) y = Neg(b) }"
    stream = torch.cuda.Stream()
    session = session_of(graph, None, "cuda", user_compute_stream=str(stream.cuda_stream))
    unawaited = onnxruntime.RunOptions()
    unawaited.add_run_config_entry("disable_synchronize_execution_providers", "1")
    x, y, later = (torch.randn(8, device="cuda") for _ in range(3))
    call = bind_tensors(session, [x], [y], unawaited)
    call()  # which loads the kernels
    x.copy_(y)
    torch.cuda.synchronize()
    with never_waiting_for(stream):
        with torch.cuda.stream(stream):
            x.copy_(later)
        call()
    stream.synchronize()
    assert_close(y, -layers.gated(-later, later), rtol=0, atol=0)


def test_a_cuda_graph_replays_on_new_inputs(layers):
    session = session_of(ENCODER, None, "cuda", enable_cuda_graph="1")
    inputs, y = encoder_inputs(), torch.empty(2, 8, device="cuda")
    call = bind_tensors(session, inputs, [y])
    for _ in range(5):
        for target, source in zip(inputs, encoder_inputs(), strict=True):
            target.copy_(source)
        torch.cuda.synchronize()
        call()
        assert_close(y, encode(layers, *inputs), rtol=0, atol=0)
    inputs[0][3] = 9
    torch.cuda.synchronize()
    with refused(IndexError, "emb_layernorm", "in a CUDA graph"):  # which shows that it is one
        call()


def test_a_size_that_depends_on_the_data_is_refused_in_a_cuda_graph(shipped):
    graph = '(float[3] x) => (int64[2] y) { y, "" = shipped.positives(x) }'
    x, y = torch.tensor([1.0, -1, 1], device="cuda"), torch.zeros(2, dtype=torch.int64).cuda()
    call = bind_tensors(session_of(graph, None, "cuda", enable_cuda_graph="1"), [x], [y])
    with refused(Exception, "positives", "a CUDA graph can't capture it"):
        for _ in range(5):
            call()


def test_a_node_with_no_input_runs_on_the_cpu_and_its_result_is_sent(tmp_path):
    declaration = """#include <ext_tensor.h>
        static ext_status fill(ext_call *call) { return ext_tensor_fill(ext_output(call, "y"), 7); }
        EXT_OP(sevens) = {.inputs = "like: optional any[*]", .outputs = "y: float32[3]",
                          .cpu = fill, .gpu = fill};"""
    et.build(write(tmp_path / "inputless.c", declaration), cuda=False)
    graph = "() => (float[3] y) { a = inputless.sevens() y = Neg(a) }"
    (y,), providers = providers_by_op(graph, [], tmp_path)
    assert providers["sevens"] == "CUDAExecutionProvider"
    assert y.tolist() == [-7] * 3

    y = torch.zeros(3, device="cuda")
    call = bind_tensors(session_of(graph, None, "cuda", enable_cuda_graph="1"), [], [y])
    with refused(Exception, "sevens", "a CUDA graph can't capture it"):
        for _ in range(5):
            call()


def test_threads_share_a_session_and_a_bad_id_fails_only_its_own_run(layers):
    session = session_of(ENCODER, None, "cuda")

    def work(inputs, want):
        bad = inputs[0].clone()
        bad[2] = len(bad)
        for _ in range(30):
            assert_close(torch.from_numpy(run(session, *inputs)[0]), want, rtol=0, atol=0)
            with pytest.raises(Exception, match=rf"emb_layernorm: ids\[0\].* {len(bad)}\b"):
                run(session, bad, *inputs[1:])

    batches = [encoder_inputs(tokens) for tokens in (10, 500, 20_000, 70_000)]
    wanted = [encode(layers, *inputs).cpu() for inputs in batches]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [[x.cpu() for x in inputs] for inputs in batches], wanted))


def test_scratch_comes_from_the_session_s_allocator_and_is_used_again():
    """The gradient sorts its ids in scratch of 16 bytes or more for each."""
    graph = """(int32[N] ids, int32[2] offsets, float[3, 1] table, float[1, 1] g)
        => (float[3, 1] y) {
        y = ext_tensor.embedding_pool_grad<pool_types = "sum", ids__count = 1, offsets__count = 1,
            tables__count = 1, weights__count = 0>(ids, offsets, table, g)
    }"""
    limit = {"gpu_mem_limit": str(64 << 20), "arena_extend_strategy": "kSameAsRequested"}
    session = session_of(graph, None, "cuda", **limit)

    def rows_of(count):
        ones = np.ones((3, 1), np.float32)
        return run(session, np.zeros(count, np.int32), np.int32([0, count]), ones, ones[:1])[0]

    with refused(Exception, "embedding_pool_grad", "could not allocate", "bytes of scratch"):
        rows_of(6 << 20)
    for _ in range(50):
        assert rows_of(1 << 18).tolist() == [[1 << 18], [0], [0]]


@pytest.mark.skipif(not RUN_MODEL.exists(), reason=f"{RUN_MODEL} was not built")
def test_a_c_program_runs_a_model_on_the_gpu(layers, tmp_path):
    inputs = encoder_inputs(10)
    kinds = "ids int64", "offsets int64", "table float", "w float"
    text = "\n".join(
        " ".join(map(str, [kind, x.ndim, *x.shape, *x.flatten().tolist()]))
        for kind, x in zip(kinds, inputs, strict=True)
    )
    (tmp_path / "model.onnx").write_bytes(model_of(ENCODER))
    command = [RUN_MODEL, "--cuda", tmp_path / "model.onnx", layers.path]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if "libonnxruntime_providers" in done.stderr:
        pytest.skip(f"the program's ONNX Runtime has no CUDA provider: {done.stderr}")
    assert done.returncode == 0, done.stderr
    y = torch.tensor(list(map(float, done.stdout.split()[5:]))).view(2, 8)
    assert_close(y, encode(layers, *inputs).cpu(), rtol=0, atol=0)
