"""Registering our ops with ONNX Runtime, the lifetime of sessions, threads, and a C program."""

import gc
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import ext_tensor.onnx
import numpy as np
import pytest
from support.asserts import refused
from support.builds import build_square
from support.onnx_models import RUN_MODEL, assert_equal, model_of, new_options, run, session_of
from support.processes import run_python

pytestmark = pytest.mark.slow

DOUBLE = "(float[N] x) => (float[N] y) { y = ext_tensor.elementwise_add(x, x) }"
X = np.float32([1, 2, 3])


def square(name, factor):
    build_square(name, factor)
    return f"(double[N] x) => (double[N] y) {{ y = {name}.square(x) }}"


def test_without_the_adapter_register_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setattr(ext_tensor.onnx, "get_library_dir", lambda: str(tmp_path))
    with refused(RuntimeError, "EXT_ONNX=OFF", "install it again"):
        new_options()


def test_the_module_imports_no_framework():
    code = "import sys, ext_tensor.onnx; print({'torch', 'onnx', 'onnxruntime'} & set(sys.modules))"
    assert run_python(code) == "set()"


def test_sessions_outlive_one_another_and_their_options():
    options = new_options()
    ext_tensor.onnx.register(options)
    sessions = [session_of(DOUBLE, options), session_of(DOUBLE, options), session_of(DOUBLE)]
    del options
    while sessions:
        gc.collect(0)
        assert_equal(run(sessions.pop(0), X), [2 * X])


def test_a_library_is_registered_as_it_is_at_the_time():
    options = new_options()
    graph = square("late_in_onnx", 2)
    with refused(Exception, "late_in_onnx", "square"):
        session_of(graph, options)
    ext_tensor.onnx.register(options)
    old = session_of(graph, options)

    square("late_in_onnx", 3)
    with refused(Exception, "another build of the library late_in_onnx; register with new ones"):
        ext_tensor.onnx.register(options)
    assert_equal(run(graph, [2.0]), [[12.0]])
    assert_equal(run(old, [2.0]), [[8.0]])


def test_threads_run_one_session_at_once_and_each_gets_its_own_error(shipped):
    session = session_of("""(float[N] x, int64[2] offsets) => (int64[?] kept, float[1] sum) {
        kept, values = shipped.positives(x)
        sum = ext_tensor.sequence_pool<pool_type = "sum">(values, offsets)
    }""")

    def work(count):
        x = np.tile(np.float32([-1, 1]), count)
        for _ in range(20):
            want = [np.arange(1, 2 * count, 2), np.float32([count])]
            assert_equal(run(session, x, [0, count]), want)
            with refused(Exception, f"{count + 1}", f"{count} rows"):
                run(session, x, [0, count + 1])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [3, 500, 20_000, 70_000]))


needs_program = pytest.mark.skipif(not RUN_MODEL.exists(), reason=f"{RUN_MODEL} was not built")
IN_C = """(float[N] x, int64[2] offsets) => (int64[?] kept, float[1, 2] y) {
    doubled = ext_tensor.elementwise_mul<y__number = "2">(x)
    kept, values = shipped.positives(doubled)
    y = ext_tensor.sequence_pool_concat<pool_types = "max,sum">(values, values, offsets, offsets)
}"""


def run_in_c(folder, library, graph, text, *wrapper):
    (folder / "model.onnx").write_bytes(model_of(graph))
    command = [*wrapper, RUN_MODEL, folder / "model.onnx", library.path]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=False)


@needs_program
def test_a_c_program_is_told_why_a_model_fails(shipped, tmp_path):
    done = run_in_c(tmp_path, shipped, IN_C, "x float 1 1 1.5 offsets int64 1 2 0 9")
    assert done.returncode == 1
    assert "sequence_pool_concat: offsets[0]" in done.stderr


@needs_program
@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind")
def test_a_c_program_runs_a_model_with_no_leak(shipped, tmp_path):
    # ONNX Runtime loses a few bytes as it first looks at the CPU.
    (tmp_path / "known").write_text("{\ncpuinfo\nMemcheck:Leak\nfun:calloc\nfun:cpuinfo_*\n}")
    valgrind = ["valgrind", "-q", "--error-exitcode=9", f"--suppressions={tmp_path / 'known'}"]
    valgrind += ["--leak-check=full", "--errors-for-leak-kinds=definite"]
    text = "x float 1 3 1.5 -1 2\noffsets int64 1 2 0 2"
    done = run_in_c(tmp_path, shipped, IN_C, text, *valgrind)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "kept int64 1 2 0 2\ny float 2 1 2 4 7\n"
