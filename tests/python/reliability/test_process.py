"""The library within a process: importing it, the thread count that it shares with PyTorch, fork,
and the GIL."""

import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ext_tensor as et
import numpy as np
import pytest
import torch
from ext_tensor import ops
from support.asserts import assert_same, refused
from support.catalogue import LARGE_CALLS
from support.processes import run_interpreter, run_python
from support.tensors import to
from support.torch_calls import large_call


def test_the_package_is_imported_and_used_without_any_framework():
    code = """
import sys, ext_tensor as et
et.ops.cast(et.empty((3,)), "int8")
print(sorted({"numpy", "torch", "jax", "cupy", "paddle", "onnxruntime"} & set(sys.modules)))
"""
    assert run_python(code) == "[]"


def test_the_package_says_where_its_header_and_library_are():
    assert (Path(et.get_include()) / "ext_tensor.h").is_file()
    assert (Path(et.get_library_dir()) / "libext_tensor.so").is_file()


def test_the_version_has_three_numbers():
    assert re.match(r"\d+\.\d+\.\d+", et.__version__)


def test_without_a_visible_gpu_the_cpu_works_and_cuda_is_refused():
    code = """
import ext_tensor as et
et.synchronize()
print(et.gpu_count(), et.empty((3,)).cast("int8").dtype)
try:
    et.empty((3,), place="cuda:0")
except ValueError as error:
    print(error)
"""
    state, error = run_python(code, CUDA_VISIBLE_DEVICES="").splitlines()
    assert state == "0 int8"
    assert "cuda:0" in error


def test_the_thread_count_holds_for_every_thread():
    et.set_num_threads(3)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(et.get_num_threads).result() == et.get_num_threads() == 3


def test_a_thread_count_is_a_whole_number():
    with refused(TypeError, "set_num_threads", "count"):
        et.set_num_threads(2.5)


def counts_here_and_on_a_new_thread():
    with ThreadPoolExecutor(1) as pool:
        there = pool.submit(et.get_num_threads).result()
    return et.get_num_threads(), there


def test_the_latest_thread_count_wins_whichever_library_set_it():
    for library, count in [(torch, 3), (et, 5), (torch, 3), (torch, 1), (et, 4), (torch, 2)]:
        library.set_num_threads(count)
        assert counts_here_and_on_a_new_thread() == (count, count)
        assert torch.get_num_threads() == count


def test_a_thread_that_has_made_calls_follows_a_later_count():
    with ThreadPoolExecutor(1) as pool:
        for count in (3, 1, 4):
            et.set_num_threads(count)
            assert pool.submit(et.get_num_threads).result() == count


def test_the_thread_count_follows_the_environment_and_a_pytorch_that_is_imported_later():
    code = """
from concurrent.futures import ThreadPoolExecutor
import ext_tensor as et
def show():
    print(ThreadPoolExecutor(1).submit(et.get_num_threads).result(), et.get_num_threads())
show()
et.set_num_threads(1)
show()
import torch
show()
torch.set_num_threads(3)
show()
"""
    assert run_python(code, OMP_NUM_THREADS="2").splitlines() == ["2 2", "1 1", "1 1", "3 3"]


@pytest.mark.parametrize("library", [et, torch], ids=["ours", "theirs"])
def test_calls_between_those_of_pytorch_keep_the_same_workers(library):
    library.set_num_threads(3)
    x, started = torch.ones(1 << 18), set()
    ops.elementwise_add(x, x)
    before = set(os.listdir("/proc/self/task"))
    for size in (1 << 18, 1 << 16, 1 << 17):
        for add in (torch.add, ops.elementwise_add):
            add(x[:size], x[:size])
            started |= set(os.listdir("/proc/self/task")) - before
    assert not started


@pytest.mark.parametrize("count", [0, -1, 100_000])
def test_a_thread_count_out_of_range_is_named(count):
    with refused(ValueError, str(count)):
        et.set_num_threads(count)


def test_a_forked_child_does_not_wait_for_the_workers_of_its_parent():
    code = """
import os, signal, numpy as np, ext_tensor as et
et.set_num_threads(2)
x = np.arange(2_000_000)
et.ops.elementwise_add(x, 1)
child = os.fork()
if child == 0:
    signal.alarm(60)
    os._exit(0 if np.array_equal(et.ops.elementwise_add(x, 1), x + 1) else 1)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert run_python(code) == "0"


def test_the_first_import_may_be_in_a_child_whose_parent_used_openmp():
    code = """
import os, signal, torch
torch.set_num_threads(2)
x = torch.ones(1 << 22)
x + x
if not os.fork():
    signal.alarm(60)
    import ext_tensor as et
    os._exit(0 if (et.ops.elementwise_add(x.numpy(), x.numpy()) == 2).all() else 1)
print(os.wait()[1])
"""
    assert run_python(code) == "0"


def test_a_worker_of_a_fork_server_keeps_its_threads(tmp_path):
    (tmp_path / "main.py").write_text("""
import multiprocessing, os, numpy as np, ext_tensor as et

def threads_started():
    x, before = np.ones(1 << 22), len(os.listdir("/proc/self/task"))
    assert (et.ops.elementwise_add(x, x) == 2).all()
    return et.get_num_threads(), len(os.listdir("/proc/self/task")) - before >= 2

if __name__ == "__main__":
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ext_tensor"])
    with context.Pool(1) as pool:
        print(pool.apply(threads_started))
""")
    assert run_interpreter([tmp_path / "main.py"], OMP_NUM_THREADS="3").stdout == "(3, True)\n"


def test_a_call_makes_do_with_the_threads_that_it_can_get():
    code = """
import resource, numpy as np, ext_tensor as et
x, y = np.ones(1 << 24, np.float32), np.ones(1 << 24, np.float32)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (48 << 20),) * 2)  # room for a few stacks
et.set_num_threads(200)
print(et.ops.elementwise_add(x, x, out=y).min())
"""
    assert run_python(code) == "2.0"


@pytest.mark.parametrize(
    "work",
    [
        pytest.param(lambda t: ops.elementwise_add(t, t, out=t), id="op"),
        pytest.param(lambda t: t.cast("float32"), id="cast"),
        pytest.param(lambda t: t.copy_to("cpu"), id="copy_to"),
    ],
)
def test_long_work_lets_other_threads_run(work):
    t, events = et.from_dlpack(np.zeros(1 << 21)), []

    def work_until_interrupted():
        for _ in range(500):
            if not events:
                work(t)
        events.append("worker")

    # With no forced switches, this thread runs again only if the worker gives up the lock.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        worker = threading.Thread(target=work_until_interrupted)
        worker.start()
        events.append("main")
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert events == ["main", "worker"]


def test_threads_may_call_ops_at_once(device):
    jobs = [(call, to(device, *make())) for call, make in map(large_call, LARGE_CALLS)]
    alone = [call(*inputs) for call, inputs in jobs]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda job: job[0](*job[1]), jobs * 2))
    for got, want in zip(together, alone * 2, strict=True):
        assert_same(got, want)


def test_each_thread_gets_its_own_error():
    rest = [torch.ones(1, 64)], torch.ones(64), torch.ones(64)

    def look_up(bad):
        ids = torch.zeros(2000, dtype=torch.int64)
        ids[-1] = bad
        with pytest.raises(IndexError) as caught:
            ops.emb_layernorm([ids], *rest)
        return str(caught.value)

    with ThreadPoolExecutor(4) as pool:
        for bad, message in enumerate(pool.map(look_up, range(1, 41)), 1):
            assert f"holds {bad} " in message
