"""Using the library from C with no Python: plain CMake, FetchContent, and a static library."""

import os
import shutil
from pathlib import Path

import pytest
from outside import (
    CHECKOUT,
    SOURCES,
    copy_checkout,
    dynamic_entries,
    needs,
    run,
    write_cmake_project,
)

QUICK = ["-DEXT_CUDA=OFF", "-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_C_FLAGS_RELEASE=-O0"]
NO_PYTHON = ["-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON"]
WITH_OPS = f"""
    ext_add_op_library(probe twice.op
        "{SOURCES}/ops.c" "{SOURCES}/which_cpu.c" "{SOURCES}/which_gpu.cu")
    target_include_directories(probe PRIVATE "{SOURCES}/settings")
    target_compile_definitions(probe PRIVATE SCALE=3)
    add_executable(program "{SOURCES}/linked_ops.c")
    target_link_libraries(program PRIVATE ext_tensor::ext_tensor)
"""
RESULTS = "4 106 4"  # of a built-in op, a pointwise line and a formula


def build(source, folder, *settings, target="all", **variables):
    run("cmake", "-S", source, "-B", folder, *settings, **variables)
    run("cmake", "--build", folder, "--parallel", os.cpu_count(), "--target", target, **variables)


def project_with_ops(folder, start, end=""):
    project = write_cmake_project(folder, start + WITH_OPS + end)
    (project / "twice.op").write_text("op twice(x: float32[*]) -> (y: float32[*]) { y = 2 * x; }")
    return project


@pytest.fixture(scope="module")
def checkout(work):
    """With no .venv, whose dlpack.h would be found."""
    return copy_checkout(work / "plain checkout")


@pytest.fixture(scope="module")
def static_prefix(checkout, work):
    """It is built as on a new machine, and so downloads dlpack.h. Some have their own."""
    own_header = ["-DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF", "-DCMAKE_INSTALL_LIBDIR=lib"]
    build(checkout, work / "static", *QUICK, *NO_PYTHON, *own_header, "-DBUILD_SHARED_LIBS=OFF")
    run("cmake", "--install", work / "static", "--prefix", work / "static prefix")
    return work / "static prefix"


@pytest.mark.network
def test_cmake_needs_no_python_and_gets_its_own_dlpack_header(static_prefix, work):
    cache = (work / "static/CMakeCache.txt").read_text()
    assert f"DLPACK_HEADER:FILEPATH={work}/static/downloads/" in cache
    assert "on cpu: -1 -1 -1 8" in run(work / "static/examples/example_prelu")


def test_with_no_header_and_no_network_it_says_what_to_pass(checkout, tmp_path):
    settings = [*QUICK, *NO_PYTHON, "-DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF"]
    script = copy_checkout(tmp_path / "checkout") / "cmake/dlpack.cmake"
    script.write_text(script.read_text().replace("https://", f"file://{tmp_path}/absent/"))
    complaint = run(
        "cmake", "-S", script.parents[1], "-B", tmp_path / "build", *settings, fails=True
    )
    assert "could not be downloaded" in complaint
    assert "-DDLPACK_HEADER=/path/to/dlpack.h" in complaint


@pytest.mark.network
def test_a_static_program_has_its_ops_within_it(static_prefix, tmp_path):
    link = "target_link_libraries(program PRIVATE probe)"
    project = project_with_ops(tmp_path / "project", "find_package(ext_tensor REQUIRED)", link)
    build(project, tmp_path / "build", f"-DCMAKE_PREFIX_PATH={static_prefix}", "-DEXT_CUDA=OFF")
    program = tmp_path / "build/program"
    assert run(program) == RESULTS
    assert not [name for name in dynamic_entries(program, "NEEDED") if "ext_tensor" in name]
    assert "linked statically; link that op library" in run(program, "libprobe.so", fails=True)


@pytest.mark.network
def test_the_static_library_defines_only_ext_names(static_prefix):
    listing = ["nm", "--extern-only", "--defined-only", "--format=just-symbols"]
    names = run(*listing, static_prefix / "lib/libext_tensor.a").split()
    assert "ext_tensor_new" in names
    assert [name for name in names if not name.startswith("ext_")] == []


@needs("pkg-config")
@pytest.mark.network
def test_pkg_config_links_the_static_library(static_prefix, tmp_path):
    moved = Path(shutil.copytree(static_prefix, tmp_path / "moved"))
    flags = run(
        "pkg-config", "--cflags", "--libs", "ext_tensor", PKG_CONFIG_PATH=moved / "lib/pkgconfig"
    )
    run("cc", CHECKOUT / "examples/prelu.c", *flags.split(), "-o", tmp_path / "prelu")
    assert "on cpu: -1 -1 -1 8" in run(tmp_path / "prelu")


@pytest.mark.network
def test_fetch_content_gives_the_library_and_ext_add_op_library(checkout, tmp_path):
    fetch = f"""include(FetchContent)
        FetchContent_Declare(ext_tensor GIT_REPOSITORY "{checkout}" GIT_TAG main)
        FetchContent_MakeAvailable(ext_tensor)"""
    project = project_with_ops(tmp_path / "project", fetch)
    build(project, tmp_path / "build", *QUICK, *NO_PYTHON)
    assert run(tmp_path / "build/program", tmp_path / "build/libprobe.so") == RESULTS
    assert not list(tmp_path.rglob("example_*"))


@needs("nvcc")
def test_with_no_gpu_in_sight_an_op_library_is_for_any(prefix, tmp_path):
    project = project_with_ops(tmp_path / "project", "find_package(ext_tensor REQUIRED)")
    settings = ["-S", project, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}"]
    run("cmake", *settings, CUDAARCHS=None, CUDA_VISIBLE_DEVICES="")
    cache = (tmp_path / "build/CMakeCache.txt").read_text()
    assert "CMAKE_CUDA_ARCHITECTURES:STRING=75-real;80-real;90\n" in cache
