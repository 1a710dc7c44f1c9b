"""The NVTX ranges that a profiler sees. They need a build with CUDA, but no GPU."""

import subprocess

from ext_tensor import _info, build
from ext_tensor._build import toolchain
from support.builds import needs_nvcc, write_answer
from support.paths import LIBRARIES
from support.processes import run_python


@needs_nvcc
def test_each_call_is_a_range_named_after_its_library_and_op(tmp_path):
    tool = tmp_path / "tool.so"
    flags = ["-shared", "-Xcompiler=-fPIC", "-cudart=none", "-o", tool]
    subprocess.run([*toolchain.compiler("cuda"), LIBRARIES / "nvtx_tool.c", *flags], check=True)
    library = build(write_answer(tmp_path / "mine.c", 1))
    code = f"""
import contextlib, ext_tensor as et
x = et.load({library.path!r}).answer()
with contextlib.suppress(TypeError):
    et.ops.prelu(x, x.cast("int8"))
"""
    events = ["push mine.answer", "pop", "push ext_tensor.prelu", "pop"]
    wanted = [] if "built without CUDA" in _info._gpus() else events
    printed = run_python(code, NVTX_INJECTION64_PATH=str(tool))
    assert printed.splitlines() == [f"ext_tensor: {event}" for event in wanted]
