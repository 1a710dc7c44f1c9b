"""ext_add_op_library, from the installed package, and on the GPU where there is one."""

import json
import platform
import shlex
import shutil
import sys
from types import SimpleNamespace

import ext_tensor as et
import numpy as np
import pytest
from ext_tensor._build import toolchain
from outside import (
    SOURCES,
    dynamic_entries,
    exported_by,
    needs,
    run,
    write_cmake_project,
)

FIND_US = f"-Dext_tensor_DIR={et.get_cmake_dir()}"
WITH_CUDA = [
    pytest.param(("Ninja", True), id="ninja-cuda", marks=[needs("ninja"), needs("nvcc")]),
    pytest.param(("Unix Makefiles", True), id="make-cuda", marks=[needs("make"), needs("nvcc")]),
]
WITHOUT_CUDA = pytest.param(("Ninja", False), id="ninja-cpu", marks=needs("ninja"))


@pytest.fixture(scope="module", params=[*WITH_CUDA, WITHOUT_CUDA])
def built(request, tmp_path_factory):
    generator, cuda = request.param
    folder = tmp_path_factory.mktemp("op library")
    source, build = shutil.copytree(SOURCES, folder / "source"), folder / "build"
    settings = ["-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON"]
    settings += [] if cuda else ["-DEXT_CUDA=OFF"]
    run("cmake", "-S", source, "-B", build, "-G", generator, FIND_US, *settings)
    run("cmake", "--build", build, "--parallel", "2")
    return SimpleNamespace(
        source=source, build=build, library=build / "libprobe.so", cuda=cuda, shift=100
    )


def places_of(built):
    return ["cpu", "cuda:0"] if built.cuda and et.gpu_count() else ["cpu"]


def call_on(place, op, *values):
    arrays = (et.from_dlpack(np.array([value], "float32")).copy_to(place) for value in values)
    return np.from_dlpack(op(*arrays).copy_to("cpu")).item()


def test_c_loads_it(built):
    assert run(built.build / "call_op", built.library, "affine") == str(built.shift + 6)


@pytest.mark.parametrize("place", ["cpu", "cuda:0"])
def test_python_loads_it(built, place):
    if place not in places_of(built):
        pytest.skip("no GPU" if built.cuda else "built without CUDA")
    library = et.load(built.library)
    assert (library.name, library.__all__) == ("probe", ["affine", "affine_grad", "halve", "which"])
    assert call_on(place, library.affine, 2) == built.shift + 6
    assert call_on(place, library.affine_grad, 2, 5) == 15
    assert call_on(place, library.halve, 5) == 2.5
    assert (call_on(place, library.which, 0) == -1) == (place != "cpu")


def test_ops_have_gpu_kernels_unless_cuda_is_off(built):
    listed = run(sys.executable, "-m", "ext_tensor", "list", built.library)
    assert listed.count("[cpu, cuda]" if built.cuda else "[cpu]") == 4


def test_each_instruction_set_has_its_own_kernel(built):
    widths = {"baseline": 128, "avx2": 256, "avx512": 512}
    script = (
        "import sys, numpy, ext_tensor\n"
        "print(*ext_tensor.load(sys.argv[1]).which(numpy.zeros(1, 'float32')))"
    )
    for isa, width in widths.items():
        if width <= widths[et.cpu_isa()]:
            assert run(sys.executable, "-c", script, built.library, EXT_TENSOR_ISA=isa) == str(
                width
            )


def test_it_exports_nothing_and_needs_no_framework_or_cuda_library(built):
    assert exported_by(built.library) == set()
    needed = {name.partition(".")[0] for name in dynamic_entries(built.library, "NEEDED")}
    system = {"libc", "libdl", "libgcc_s", "libm", "libmvec", "libpthread", "librt", "libstdc++"}
    assert {name for name in needed - system if not name.startswith("ld-")} == {"libext_tensor"}


def test_the_flags_are_those_of_the_python_builder(built):
    entries = json.loads((built.build / "compile_commands.json").read_text())

    def missing(file, flags):
        (command,) = (each["command"] for each in entries if each["file"].endswith(file))
        words = shlex.split(command.replace("-Xcompiler=", "").replace(",", " "))
        # CMake names a standard only where it is not the compiler's default.
        return {flag for flag in flags if flag not in words and "++17" not in flag}

    assert missing("/ops.c", toolchain.CPU_FLAGS + toolchain.C_FLAGS) == set()
    assert missing("/halve.cpp", toolchain.CPU_FLAGS + toolchain.CXX_FLAGS) == set()
    if built.cuda:
        assert missing("/which_gpu.cu", toolchain.CPU_FLAGS + toolchain.CUDA_FLAGS) == set()


def test_editing_a_header_reaches_both_devices(built):
    built.shift = 4321
    (built.source / "settings/shift.h").write_text(f"#define SHIFT {built.shift}\n")
    run("cmake", "--build", built.build, "--parallel", "2")
    for place in places_of(built):
        assert call_on(place, et.load(built.library).affine, 2) == built.shift + 6
    if built.cuda:
        assert "4321" in (built.build / "probe_pointwise.cu").read_text()


def test_nvcc_runs_again_only_if_a_pointwise_line_changed(built):
    if not built.cuda:
        pytest.skip("built without CUDA")
    ops = built.source / "ops.c"

    def runs_nvcc(added):
        ops.write_text(ops.read_text() + added)
        return "Building CUDA" in run("cmake", "--build", built.build, "--parallel", "2")

    assert not runs_nvcc("int unrelated;\n")
    ops.write_text(ops.read_text().replace("(x * SCALE)", "(SCALE * x)"))
    assert runs_nvcc("")


def project_of(folder, call, **files):
    for stem, text in files.items():
        (folder / f"{stem}.c").write_text(text)
    write_cmake_project(folder, f"find_package(ext_tensor REQUIRED)\next_add_op_library({call})")
    return ["cmake", "-S", folder, "-B", folder / "build", FIND_US]


@needs("nvcc")
def test_a_library_needs_no_pointwise_line(tmp_path):
    declaration = '#include <ext_tensor.h>\nEXT_OP(idle) = {.inputs = "x: float32[]"};\n'
    run(*project_of(tmp_path, "plain ops.c", ops=declaration))
    run("cmake", "--build", tmp_path / "build")
    assert et.load(tmp_path / "build/libplain.so").__all__ == ["idle"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="there is one instruction set")
def test_a_file_that_comes_to_use_ext_isa_name_is_compiled_for_each(tmp_path):
    run(*project_of(tmp_path, "late ops.c", ops="int nothing;\n"), "-DEXT_CUDA=OFF")
    run("cmake", "--build", tmp_path / "build")
    (tmp_path / "ops.c").write_text("#include <ext_tensor/isa.h>\nEXT_API int EXT_ISA_NAME(v);\n")
    run("cmake", "--build", tmp_path / "build")
    assert exported_by(tmp_path / "build/liblate.so") == {"v_baseline", "v_avx2", "v_avx512"}


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("my-ops ops.c", "is an identifier other than ext_tensor, not 'my-ops'"),
        ("ext_tensor ops.c", "is an identifier other than ext_tensor"),
        ("ops kernel.cu", "With EXT_CUDA off, .cu files are left out"),
    ],
)
def test_a_bad_call_is_refused(tmp_path, call, reason):
    assert reason in run(*project_of(tmp_path, call), "-DEXT_CUDA=OFF", fails=True)
