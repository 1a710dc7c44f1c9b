"""et.build's sources, names, flags, paths and messages. test_build_cache.py has its cache."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import ext_tensor as et
import pytest
from support.asserts import refused
from support.builds import (
    answer_of,
    built_answer,
    needs_clang,
    needs_nvcc,
    spy_on,
    write,
    write_answer,
)
from support.paths import LIBRARIES
from support.processes import run_python

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error")]

# A shell that met it would make the file `ran`.
ODD = """a b 'c' "d" $(touch ran) `touch ran` $HOME #e, f:g; é字"""


def failure_of(sources, **options):
    with pytest.raises(RuntimeError, match="can't build") as caught:
        et.build(sources, **options)
    return str(caught.value)


def test_a_rebuild_gives_the_new_code_and_old_handles_keep_the_old(tmp_path):
    libraries = [et.build(write_answer(tmp_path / "op.c", value)) for value in (1, 2, 1)]
    assert [answer_of(library) for library in libraries] == [1, 2, 1]
    assert sys.modules["ext_tensor.ops.op"] is libraries[-1]


def test_a_built_library_loads_from_anywhere_with_no_compiler(tmp_path):
    copy = shutil.copy(et.build(write_answer(tmp_path / "op.c", 1)).path, tmp_path / "other.so")
    code = f"import ext_tensor as et; print(et.load({str(copy)!r}).name)"
    assert run_python(code, PATH="") == "op"


def test_two_sources_may_have_one_base_name(tmp_path):
    first = write_answer(tmp_path / "a/op.c", "part()", "int part(void);")
    second = write(tmp_path / "b/op.c", "int part(void) { return 7; }")
    assert built_answer([first, second, first]) == 7


@pytest.mark.parametrize("suffix", [".cpp", ".cc", ".cxx"])
def test_c_and_cpp_go_into_one_library(suffix, tmp_path):
    first = write_answer(tmp_path / "op.c", "part()", "int part(void);")
    text = '#include <string>\nextern "C" int part() { return std::stoi("7"); }'
    assert built_answer([first, write(tmp_path / f"part{suffix}", text)]) == 7


def test_crlf_and_a_byte_order_mark_are_read(tmp_path):
    source = write_answer(tmp_path / "op.c", "1 + \\\n N", '\ufeff#include "n.h"')
    source.write_bytes(source.read_bytes().replace(b"\n", b"\r\n"))
    write(tmp_path / "n.h", "\ufeff#define N 2\r\n")
    assert built_answer(source) == 3


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has variants")
def test_a_kernel_is_compiled_for_each_instruction_set():
    library = et.build([LIBRARIES / "lanes.c", LIBRARIES / "lanes_cpu.c"])
    code = f"""
import ext_tensor as et, numpy as np
print(et.cpu_isa(), np.from_dlpack(et.load({library.path!r}).lanes()))
"""
    for wanted in ("baseline", ""):
        isa, lanes = run_python(code, EXT_TENSOR_ISA=wanted).split()
        assert int(lanes) == {"baseline": 4, "avx2": 8, "avx512": 16}[isa]


@pytest.mark.parametrize(
    ("stem", "name"),
    [("my_ops", "my_ops"), ("my-ops.v2", "my_ops_v2"), ("3d", "_3d"), ("n" * 250, "n" * 250)],
    ids=lambda text: text[:10],
)
def test_the_name_is_the_first_stem_made_an_identifier(stem, name, tmp_path):
    assert et.build(write_answer(tmp_path / f"{stem}.c", 1)).name == name


def test_one_source_may_be_built_under_two_names(tmp_path):
    source = write_answer(tmp_path / "op.c", "sizeof EXT_LIBRARY - 1")
    assert [built_answer(source, name=name) for name in ("a", "abc")] == [1, 3]


@pytest.mark.parametrize("name", ["", "my-ops", "3d", "../up", "é", 'a"b', "ext_tensor"])
def test_a_bad_name_is_refused(name, tmp_path):
    with refused(ValueError, repr(name)):
        et.build(write_answer(tmp_path / "op.c", 1), name=name)


def test_bad_sources_are_refused(tmp_path):
    with refused(ValueError, "no source"):
        et.build([])
    with refused(FileNotFoundError, "absent.c"):
        et.build(tmp_path / "absent.c")
    with refused(ValueError, "op.h", ".cu"):
        et.build(write(tmp_path / "op.h", ""))
    with refused(ValueError, "cuda is off"):
        et.build(write(tmp_path / "op.cu", ""), cuda=False)
    with refused(ValueError, "declares no op"):
        et.build(write(tmp_path / "empty.c", "int nothing;"))


def test_bad_flags_are_refused(tmp_path):
    source = write_answer(tmp_path / "op.c", 1)
    with refused(TypeError, "flags", "list"):
        et.build(source, flags="-O2 -g")
    with refused(ValueError, "-I", "needs a value"):
        et.build(source, flags=["-I"])
    with refused(ValueError, "cuda_flags", "shell"):
        et.build(source, cuda_flags=["-DX=$(true)"])
    assert "--no-such-flag" in failure_of(source, flags=["--no-such-flag"])


@pytest.mark.parametrize(
    ("compiler", "suffix"),
    [
        ("cc", ".c"),
        ("cc", ".cpp"),
        pytest.param("clang", ".c", marks=needs_clang),
        pytest.param("cc", ".cu", marks=needs_nvcc),
    ],
)
def test_each_flag_reaches_the_steps_that_take_it(compiler, suffix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CC", compiler)
    write(tmp_path / "lib/part.c", "int part(void) { return 1; }")
    subprocess.run(["cc", "-shared", "-fPIC", "lib/part.c", "-o", "lib/libpart.so"], check=True)
    write(tmp_path / "headers.so/far.h", "EXT_BEGIN_C int part(void); EXT_END_C")
    write(tmp_path / "forced.h", "static int forced(void) { return 20; }")
    before = "#include <ext_tensor.h>\n#include <far.h>\n#ifdef __OPTIMIZE__\n#error\n#endif"
    source = write_answer(tmp_path / f"src/op{suffix}", "part() + forced() + N + sizeof S", before)
    flags = ["-I", "headers.so", "-D", "N=300", """-DS="it's, $a" """, "-include", "forced.h"]
    flags += ["-O0", "-g", "-L", "lib", "-l", "part", "-Xlinker", f"-rpath={tmp_path}/lib"]
    library = et.build(source, flags=flags, cuda_flags=["-std=c++20", "-fmad=true", "-lineinfo"])
    assert answer_of(library) == 321 + len("it's, $a\0")
    assert source.name.encode() in Path(library.path).read_bytes()  # where a debugger looks


def test_a_kernel_may_use_openmp(tmp_path):
    count = """
static int count(void) {
  int threads = 0;
#pragma omp parallel num_threads(3) reduction(+ : threads)
  threads++;
  return threads;
}"""
    assert built_answer(write_answer(tmp_path / "op.c", "count()", count), flags=["-fopenmp"]) == 3


def test_verbose_prints_the_commands_and_nothing_else_does(tmp_path, capfd):
    et.build(write_answer(tmp_path / "quiet.c", 1))
    assert capfd.readouterr() == ("", "")
    et.build(write_answer(tmp_path / "loud.c", 1), verbose=True)
    assert f"{tmp_path}/loud.c" in capfd.readouterr().err


@pytest.mark.parametrize("suffix", [".c", pytest.param(".cu", marks=needs_nvcc)])
def test_a_long_error_arrives_whole_with_the_users_file_and_line(suffix, tmp_path):
    names = [f"missing_{line}_{'x' * 1000}" for line in range(1, 81)]
    lines = [f"int f{line}(void) {{ return {name}; }}" for line, name in enumerate(names)]
    source = write(tmp_path / ODD / f"op{suffix}", "\n".join(lines))
    message = failure_of(source)
    for line, name in enumerate(names, 1):
        assert name in message
        assert (f"{source}:{line}:" if suffix == ".c" else f"{source}({line})") in message


@needs_nvcc
def test_a_pointwise_line_that_only_nvcc_rejects_is_named(tmp_path):
    text = """#include <ext_tensor/pointwise.h>
static double twice(double x) { return 2 * x; }
EXT_POINTWISE(f, (x), twice(x))
"""
    source = write(tmp_path / ODD / "op.c", text)
    et.build(source, cuda=False)
    message = failure_of(source, cuda=True)
    assert f"{source}(3)" in message
    assert '"twice"' in message


@needs_nvcc
def test_a_line_that_both_compilers_reject_gets_the_c_compilers_error(tmp_path):
    text = "#include <ext_tensor/pointwise.h>\nEXT_POINTWISE(f, (x), x + typo)"
    source = write(tmp_path / "op.c", text)
    assert f"{source}:2:" in failure_of(source, cuda=True)


@needs_nvcc
def test_nvcc_sees_only_the_pointwise_lines_of_a_c_file(tmp_path):
    only_c = write(tmp_path / "only_c.h", "static const int class = 7;")
    line = "#include <ext_tensor/pointwise.h>\r\nEXT_POINTWISE(f, (x),\r\n  x * SCALE)\r\n"
    source = write_answer(tmp_path / "op.c", "class", f"\ufeff{line}")
    flags = ["-include", only_c, "-DSCALE=2", "-Wstrict-prototypes"]
    library = et.build(source, flags=flags, cuda=True)
    assert answer_of(library) == 7
    assert b".nv_fatbin" in Path(library.path).read_bytes()


def test_cu_files_are_left_out_where_cuda_is_off(tmp_path):
    source = write_answer(tmp_path / "op.c", "EXT_GPU(undefined) == NULL")
    kernels = write(tmp_path / "kernels.cu", "#error\n/*\nEXT_OP(in_a_comment)\n*/")
    assert built_answer([source, kernels], cuda=False if et.gpu_count() else None) == 1


@needs_nvcc
def test_a_cu_file_that_declares_an_op_turns_cuda_on(tmp_path):
    part = write(tmp_path / "part.c", "#ifdef EXT_WITH_CUDA\nint part(void) { return 7; }\n#endif")
    source = write_answer(tmp_path / "op.cu", "part()", '\ufeffextern "C" int part();\r')
    assert built_answer([part, source]) == 7


def test_a_warning_is_a_python_warning_at_the_callers_line(tmp_path):
    source = write_answer(tmp_path / "op.c", 1, "static int idle;")
    with pytest.warns(UserWarning, match=r"op\.c:1:.*idle") as caught:
        assert built_answer(source) == 1
    assert [Path(warning.filename).name for warning in caught] == ["builds.py"]


def test_a_call_to_an_undeclared_function_is_an_error(tmp_path):
    assert "implicit" in failure_of(write_answer(tmp_path / "op.c", "getpid()"))


def test_a_link_error_names_the_symbol_or_the_library(tmp_path):
    source = write_answer(tmp_path / "op.c", "nowhere()", "int nowhere(void);")
    assert "nowhere" in failure_of(source)
    assert "-labsent" in failure_of(source, flags=["-labsent"])


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("#include <ext_tensor.h>\nEXT_POINTWISE(f, (x), x)", "EXT_POINTWISE needs #include"),
        ("#include <ext_tensor/pointwise.h>\nEXT_POINTWISE(f, x, x)", "go in parentheses"),
        ("#include <ext_tensor.h>\next_kernel k;\nEXT_OP(f) = {.gpu = k};", "pass the file that"),
    ],
)
def test_a_common_mistake_is_named_after_the_compilers_error(text, advice, tmp_path):
    assert advice in failure_of(write(tmp_path / "op.c", text), cuda=False).splitlines()[-1]


def test_another_mistake_in_a_pointwise_line_gets_no_advice(tmp_path):
    source = write(tmp_path / "op.c", "#include <ext_tensor/pointwise.h>\nEXT_POINTWISE(f, (x), y)")
    assert not re.search("needs #include|in parentheses, even", failure_of(source, cuda=False))


def test_a_compiler_that_dies_silently_is_named(tmp_path, monkeypatch):
    cc = spy_on(monkeypatch, tmp_path, "CC", after="exit 3")
    assert f"{cc.path} ended with status 3" in failure_of(write_answer(tmp_path / "op.c", 1))


@pytest.mark.parametrize(("variable", "suffix"), [("CC", "c"), ("CXX", "cpp"), ("CUDACXX", "cu")])
def test_a_variable_that_names_no_compiler_is_named(variable, suffix, tmp_path, monkeypatch):
    monkeypatch.setenv(variable, "no-such-compiler -O2")
    with refused(RuntimeError, variable, "no-such-compiler"):
        et.build(write_answer(tmp_path / f"op.{suffix}", 1))


def test_a_missing_compiler_comes_with_advice(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with refused(RuntimeError, "no C compiler", "install gcc"):
        et.build(write_answer(tmp_path / "op.c", 1), cuda=False)


@needs_nvcc
def test_bad_architectures_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDAARCHS", "sm_90")
    with refused(ValueError, "CUDAARCHS", "80;90"):
        et.build(write_answer(tmp_path / "op.cu", 1))


@pytest.mark.parametrize("suffix", [".c", pytest.param(".cu", marks=needs_nvcc)])
def test_odd_paths_stay_text_and_still_hit_the_cache(suffix, tmp_path, monkeypatch):
    if not Path(et.get_include()).is_relative_to(Path(et.__file__).parent):
        pytest.skip("an editable install can't be moved")
    odd = tmp_path / ODD
    includes = '#include "near.h"\n#include <far.h>'
    source = write_answer(odd / "src" / f"{ODD}{suffix}", "NEAR + FAR", includes)
    write(odd / "src/near.h", "#define NEAR 1")
    far = write(odd / "far/far.h", "#define FAR 10")
    shutil.copytree(Path(et.__file__).parent, odd / "site/ext_tensor")
    cc = spy_on(monkeypatch, odd, "CUDACXX" if suffix == ".cu" else "CC")
    monkeypatch.chdir(tmp_path)
    code = f"""
import sys
sys.path.insert(0, {str(odd / "site")!r})
import ext_tensor as et, numpy as np
assert et.get_include().startswith(sys.path[0])
print(np.from_dlpack(et.build({str(source)!r}, flags=["-I", {str(far.parent)!r}]).answer()))
"""
    environment = {"EXT_TENSOR_CACHE": str(odd / "cache"), "TMPDIR": str(odd)}
    assert run_python(code, **environment) == "11"
    assert cc.take_commands()
    assert run_python(code, **environment) == "11"
    assert not cc.take_commands()
    write(far, "#define FAR 20")
    assert run_python(code, **environment) == "21"
    assert os.listdir(tmp_path) == [ODD]


@pytest.mark.parametrize("folder", ["plain", "a:b", "a#b", "a,b", "é"])
def test_any_temporary_folder_serves_and_is_left_empty(folder, tmp_path, monkeypatch):
    (tmp_path / folder).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / folder))
    cc = spy_on(monkeypatch, tmp_path, "CC")
    source = write_answer(tmp_path / "op.c", 1)
    et.build(source)
    cc.take_commands()
    et.build(source)
    assert not cc.take_commands()
    assert not os.listdir(tmp_path / folder)
