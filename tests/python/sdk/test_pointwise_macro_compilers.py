"""EXT_POINTWISE in each language, with each compiler, flag and instruction set, on the CPU."""

import platform
import re
import subprocess
from pathlib import Path

import ext_tensor as et
import pytest
import torch
from ext_tensor._build import toolchain
from support.asserts import assert_same, assert_within, refused
from support.builds import needs_clang, needs_nvcc, write, write_pointwise
from support.expressions import check_forms, check_menu
from support.formulas import STRICT_FLAGS
from support.instruction_sets import ISAS, skip_unless_the_cpu_has
from support.layouts import LAYOUTS
from support.paths import LIBRARIES, PYTHON_TESTS
from support.processes import run_python
from support.tensors import LaidOut, randn

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error")]

WIDE = ["float32", "float64"]


@pytest.fixture(scope="module")
def source_in(tmp_path_factory):
    """Gives a C file of libraries/ as it is, or as a file in another language."""
    folder = tmp_path_factory.mktemp("languages")

    def source(stem, suffix):
        if suffix == ".c":
            return LIBRARIES / f"{stem}.c"
        return write(folder / f"{stem}{suffix}", f'#include "{LIBRARIES / stem}.c"\n')

    return source


def build_helpers():
    return et.build(LIBRARIES / "helpers.cu", flags=STRICT_FLAGS)


def mixture(x):
    return torch.where(x > 0, x / 2, x.exp() - 1) + (x < 1) * x.erf() + x.tanh().clamp(min=-0.5)


def check_mixture(library):
    for dtype, bound in [("float32", 2e-6), ("float64", 4e-15)]:
        x = torch.linspace(-2, 2, 1000, dtype=getattr(torch, dtype))
        wide = x.double()
        assert_within(library.mixture(x), mixture(wide), bound, dtype)
        derivative = (wide.abs() + 0.5).log() * wide.abs() ** wide
        assert_within(library.mixture_grad(x, -1), -derivative, bound, dtype)


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize(("suffix", "ending"), [(".c", "f"), (".cpp", ""), (".cpp", "f")])
def test_math_names_mean_the_same_in_cpp_and_with_an_f(source_in, suffix, ending, dtype):
    flags = [*STRICT_FLAGS, f"-DSUFFIX={ending}"]
    check_menu(et.build(source_in("menu", suffix), flags=flags, cuda=False), dtype)


@pytest.mark.parametrize("dtype", WIDE)
def test_forms_mean_the_same_in_cpp(source_in, dtype):
    check_forms(et.build(source_in("forms", ".cpp"), flags=STRICT_FLAGS, cuda=False), dtype)


@needs_nvcc
def test_nvcc_takes_each_form_from_a_c_file():
    assert b".nv_fatbin" in Path(et.build(LIBRARIES / "forms.c", cuda=True).path).read_bytes()


@needs_clang
@pytest.mark.parametrize("dtype", WIDE)
def test_clang_gives_the_same_but_for_its_double_literals(dtype, monkeypatch):
    monkeypatch.setenv("CC", "clang")
    check_forms(
        et.build(LIBRARIES / "forms.c", flags=STRICT_FLAGS, cuda=False),
        dtype,
        literal_dtype="float64",
    )
    check_menu(et.build(LIBRARIES / "menu.c", flags=STRICT_FLAGS, cuda=False), dtype)


@pytest.mark.parametrize("suffix", [".c", ".cpp"])
def test_odd_names_and_gradients_compile_without_a_warning(source_in, suffix):
    library = et.build(source_in("lines", suffix), flags=STRICT_FLAGS, cuda=False)
    assert_same(library.shadowing(torch.tensor(-2.0), 1, 7, 4), 3.0)


@pytest.mark.parametrize("level", ["-O0", "-O2"])
@pytest.mark.parametrize(("compiler", "suffix"), [("cc", ".c"), ("c++", ".cpp")])
def test_a_line_is_right_with_none_of_our_flags(source_in, compiler, suffix, level, tmp_path):
    path, sources = tmp_path / "plain.so", [source_in(stem, suffix) for stem in ("vector", "forms")]
    command = [compiler, level, "-shared", "-fPIC", f"-I{et.get_include()}", *sources, "-o", path]
    command += ['-DEXT_LIBRARY="plain"', f"-L{et.get_library_dir()}", "-lext_tensor", "-lm"]
    subprocess.run(command, check=True)
    check_mixture(et.load(path))
    for dtype in WIDE:
        check_forms(et.load(path), dtype)


@needs_nvcc
def test_a_line_in_a_cu_file_may_call_a_template(device):
    x = randn((1000,), "float64")
    series = sum(torch.exp(-k * x.abs()) / k for k in (1, 2, 3))
    want = 3 * series + x.erf() * x.tanh() + x * (x.abs() + 0.5).log()
    assert_within(build_helpers().helped(x.to(device)), want, 1e-14)


def skip_without_vector_math():
    libc, version = platform.libc_ver()
    if platform.machine() != "x86_64" or libc != "glibc" or version.split(".") < ["2", "35"]:
        pytest.skip("vector math needs glibc 2.35 on x86-64")
    compiler = subprocess.check_output([*toolchain.compiler("c"), "--version"], text=True)
    if "clang" in compiler:
        pytest.skip("vector math needs GCC")


def assert_calls_only_vector_math(library, names):
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", library.path], text=True)
    for name in [*names, *(f"{name}f" for name in names)]:
        # The letter is the instruction set: SSE, AVX2 or AVX-512.
        assert set(re.findall(rf" _ZGV(.)N\d+v+_{name}\b", symbols)) == set("bde"), name
        assert not re.search(rf" {name}\b", symbols)


@pytest.mark.parametrize("suffix", [".c", ".cpp", pytest.param(".cu", marks=needs_nvcc)])
def test_the_loops_call_only_vector_math(source_in, suffix):
    skip_without_vector_math()
    if suffix == ".cu":
        library = build_helpers()
    else:
        library = et.build(source_in("vector", suffix), cuda=False)
        check_mixture(library)
    assert_calls_only_vector_math(library, ["exp", "log", "tanh", "erf", "pow"])


@pytest.mark.parametrize("suffix", [".c", ".cpp"])
def test_the_other_vector_functions_vectorise_too(suffix, tmp_path):
    skip_without_vector_math()
    unary = (
        "exp2 expm1 log2 log10 log1p sin tan asin acos atan sinh cosh asinh acosh atanh erfc cbrt"
    )
    calls = [f"{name}(x)" for name in unary.split()] + ["cos(y)", "atan2(x, y)", "hypot(x, y)"]
    text = f"#include <ext_tensor/pointwise.h>\nEXT_POINTWISE(f, (x, y), {' + '.join(calls)})"
    library = et.build(write(tmp_path / f"op{suffix}", text), cuda=False)
    assert_calls_only_vector_math(library, [call.partition("(")[0] for call in calls])


def check_bits_ignore_position_layout_and_threads(library):
    for dtype in WIDE:
        x = randn((301, 257), dtype)
        et.set_num_threads(1)
        dense = library.mixture(x)
        for threads in (2, 5):
            et.set_num_threads(threads)
            assert_same(library.mixture(x), dense, note=threads)
        for layout in LAYOUTS:
            assert_same(library.mixture(LaidOut(x, layout, "cpu")), dense, note=layout)
        for row in range(130):
            assert_same(library.mixture(x[row, row : 2 * row + 1]), dense[row, row : 2 * row + 1])
        assert_same(library.mixture(x, out=x), dense)


@pytest.mark.parametrize("isa", ISAS)
def test_each_instruction_set_is_right_and_gives_one_answer_for_an_element(isa):
    skip_unless_the_cpu_has(isa)
    code = f"""
import sys
sys.path.insert(0, {str(PYTHON_TESTS)!r})
from {__name__} import *
library = et.build(LIBRARIES / "vector.c", cuda=False)
check_mixture(library)
check_bits_ignore_position_layout_and_threads(library)
for dtype in WIDE:
    check_forms(et.build(LIBRARIES / "forms.c", cuda=False), dtype)
print(et.cpu_isa())
"""
    assert run_python(code, EXT_TENSOR_ISA=isa) == isa


@pytest.mark.parametrize("suffix", [".c", ".cpp"])
@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("EXT_POINTWISE(f, (a, b, c, d, e, g, h, i, j), a)", "one to eight inputs"),
        ("EXT_POINTWISE(f, (a, b, c, d, e, g, h, i, j, k, l, m), a)", "one to eight inputs"),
        ("EXT_POINTWISE_GRAD(f, (a, b), b)", "one derivative per input"),
        ("EXT_POINTWISE_GRAD(f, (a, b), b, a, 1)", "one derivative per input"),
    ],
    ids=["nine", "twelve", "too few", "too many"],
)
def test_a_wrong_count_is_the_first_error(line, advice, suffix, tmp_path):
    source = write(tmp_path / f"op{suffix}", f"#include <ext_tensor/pointwise.h>\n{line}")
    with pytest.raises(RuntimeError) as caught:
        et.build(source, cuda=False)
    assert advice in re.search(r"error: .*", str(caught.value))[0]
    assert f"{source}:2:" in str(caught.value)


@pytest.mark.parametrize("name", ["result", "out", "lambda"])
def test_a_name_that_an_input_cannot_have_is_refused_by_name(name, tmp_path):
    text = f"#include <ext_tensor/pointwise.h>\nEXT_POINTWISE(f, (x, {name}), x)"
    with refused(RuntimeError, f"'{name}'"):
        et.build(write(tmp_path / "op.c", text), cuda=False)


@pytest.mark.parametrize("suffix", [".c", ".cpp"])
@pytest.mark.parametrize(
    ("expression", "division"),
    [
        ("1/2 * x * x", "1/2"),
        ("pow(x, 1 / 3)", "1 / 3"),
        ("x * (THIRDS)", "2 / 3"),
        ("(x > 0) / 2", "(x > 0) / 2"),
    ],
)
def test_a_division_of_integers_is_refused(expression, division, suffix, tmp_path):
    lines = "#define THIRDS 2 / 3", f"EXT_POINTWISE(f, (x), {expression})"
    with refused(RuntimeError, f"'{division}' divides integers", "1.0 / 2"):
        et.build(write_pointwise(tmp_path / f"divides{suffix}", *lines), cuda=False)


def test_a_division_that_drops_nothing_is_taken(tmp_path):
    expression = "x * 1/2 + 4/2 + 1./4 + 1/4e0 + (double)1/2 + (int)x / 2"
    source = write_pointwise(tmp_path / "quotients.c", f"EXT_POINTWISE(f, (x), {expression})")
    assert et.build(source, cuda=False).f(torch.tensor(3.0)).item() == 1.5 + 2 + 0.5 + 0.5 + 1


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("x / (1 << 31)", "'1 << 31' is too large for an int"),
        ("x * (100000 * 100000 + 1)", "'100000 * 100000' is too large for an int"),
        ("x * ((1 << 31) / 2)", "'1 << 31' is too large for an int"),
        ("x * ((1 << 31) - 1LL)", "'1 << 31' is too large for an int"),
        ("x * ((1 << 31) - 1) - (1 << 32)", "'1 << 32' is too large for an int"),
        ("0 < x < 1 ? x : 0", "'0 < x < 1' would compare"),
        ("6>=x>0", "'6>=x>0' would compare"),
    ],
)
def test_what_c_would_misread_is_refused(expression, words, tmp_path):
    source = write_pointwise(tmp_path / "misread.c", f"EXT_POINTWISE(f, (x), {expression})")
    with refused(RuntimeError, words):
        et.build(source, cuda=False, flags=["-w"])  # the compiler warns of some of these


def test_large_integers_and_comparisons_that_c_reads_rightly_are_taken(tmp_path):
    terms = {
        "x * (1LL << 31)": 2**31,
        "x * (1u << 31)": 2**31,
        "x * ((1 << 31) - 1)": 2**31 - 1,
        "x * 100000 * 100000": 10**10,
        "x * (3000000000 * 2)": 6 * 10**9,
        "(0 < x && x < 2)": 1,
        "(x < 2 == x > 0)": 1,
        "(x < std::numeric_limits<decltype(x)>::max())": 1,
    }
    lines = "#include <limits>", f"EXT_POINTWISE(f, (x), {' + '.join(terms)})"
    f = et.build(write_pointwise(tmp_path / "read.cpp", *lines), cuda=False, flags=["-w"]).f
    assert f(torch.ones(1, dtype=torch.float64)).item() == sum(terms.values())
