"""A library changes nothing in the process, and nothing done to its file changes the library."""

import subprocess

import ext_tensor as et
import pytest
from support.builds import write, write_answer, write_pointwise
from support.processes import run_python

KEEPS_SUBNORMALS = """
import sys
from concurrent.futures import ThreadPoolExecutor
import ext_tensor as et, numpy as np
{}
et.set_num_threads(2)
tiny = np.full(1 << 20, sys.float_info.min)
print(sys.float_info.min / 4 > 0, et.ops.elementwise_div(tiny, 4).all())
"""


@pytest.mark.parametrize("flag", ["-ffast-math", "-Ofast", "-funsafe-math-optimizations"])
def test_building_with_fast_math_flushes_no_subnormals(flag, tmp_path):
    source = write_pointwise(tmp_path / "fast.c", "EXT_POINTWISE(f, (x), x)")
    build = f"et.build({str(source)!r}, flags=[{flag!r}], cuda=False)"
    assert run_python(KEEPS_SUBNORMALS.format(build)) == "True True"


def by_hand(source, *flags):
    library = source.with_suffix(".so")
    command = ["cc", "-shared", "-fPIC", f"-I{et.get_include()}", '-DEXT_LIBRARY="hand"', *flags]
    link = [f"-L{et.get_library_dir()}", "-lext_tensor", "-lm"]
    subprocess.run([*command, source, *link, "-o", library], check=True)
    return str(library)


def test_loading_a_library_that_was_linked_with_fast_math_flushes_none(tmp_path):
    library = by_hand(write_answer(tmp_path / "fast.c", 1), "-ffast-math")
    assert run_python(KEEPS_SUBNORMALS.format(f"et.load({library!r})")) == "True True"


def test_loading_a_library_leaves_the_rounding_mode(tmp_path):
    upward = "__attribute__((constructor)) static void f(void) { fesetround(FE_UPWARD); }"
    library = by_hand(write_answer(tmp_path / "up.c", 1, f"#include <fenv.h>\n{upward}"))
    code = f"import ext_tensor as et; et.load({library!r}); one = 1.0; print(one + 1e-30)"
    assert run_python(code) == "1.0"


@pytest.mark.parametrize("is_emptied", [False, True])
def test_the_old_code_runs_on_when_its_file_is_written_over(is_emptied, tmp_path):
    old, new = (by_hand(write_answer(tmp_path / f"v{n}.c", n)) for n in (1, 2))
    other = str(write(tmp_path / "empty", "")) if is_emptied else new
    code = f"""
import shutil, ext_tensor as et, numpy as np
library = et.load({old!r})
shutil.copy({other!r}, {old!r})
print(np.from_dlpack(library.answer()))
"""
    assert run_python(code) == "1"
