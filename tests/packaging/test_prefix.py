"""What `cmake --install` gives. The wheel's folder is such a prefix too."""

import re
import shlex

import pytest
from outside import (
    CHECKOUT,
    SOURCES,
    dynamic_entries,
    exported_by,
    halve_by_hand,
    needs,
    run,
    write_cmake_project,
)


@pytest.fixture(params=["prefix", "unpacked"])
def root(request):
    return request.getfixturevalue(request.param)


def test_a_plain_install_has_no_python(prefix):
    assert {path.name for path in prefix.iterdir()} == {"include", "lib"}
    assert (prefix / "lib/libext_tensor.so").resolve() == prefix / "lib/libext_tensor.so.0"


def test_every_header_is_installed(root):
    def headers(folder):
        return {path.relative_to(folder) for path in (folder / "include").rglob("*")}

    assert headers(root) == headers(CHECKOUT)


def test_no_file_names_a_path_of_the_build(root, work):
    for_cmake = [path for path in (root / "lib/cmake").rglob("*") if path.is_file()]
    for path in [*for_cmake, root / "lib/pkgconfig/ext_tensor.pc"]:
        assert str(CHECKOUT) not in path.read_text()
        assert str(work) not in path.read_text()
    for binary in ("libext_tensor.so.0", "ext_tensor/ext_formula"):
        assert dynamic_entries(root / "lib" / binary, "RPATH|RUNPATH") == []


def test_the_library_exports_only_ext_names(root):
    names = exported_by(root / "lib/libext_tensor.so.0")
    assert "ext_tensor_new" in names
    assert [name for name in names if not name.startswith("ext_")] == []


def test_find_package_builds_a_program_and_an_op_library(root, tmp_path):
    run("cmake", "-S", SOURCES, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={root}", "-DEXT_CUDA=OFF")
    run("cmake", "--build", tmp_path, "--parallel", "2")
    assert dynamic_entries(tmp_path / "call_op", "RPATH|RUNPATH") == [str(root / "lib")]
    assert run(tmp_path / "call_op", tmp_path / "libprobe.so", "affine") == "106"


@pytest.mark.parametrize("version", ["0.999", "1.0"])
def test_find_package_refuses_a_newer_version(prefix, tmp_path, version):
    write_cmake_project(tmp_path, f"find_package(ext_tensor {version} REQUIRED)")
    complaint = run("cmake", ".", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path, fails=True)
    assert f'compatible with requested version "{version}"' in complaint


@needs("pkg-config")
def test_pkg_config_gives_what_builds_by_hand(root, tmp_path):
    def ask(option):
        return shlex.split(
            run("pkg-config", option, "ext_tensor", PKG_CONFIG_PATH=root / "lib/pkgconfig")
        )

    header = (root / "include/ext_tensor.h").read_text()
    assert ask("--modversion") == re.findall(r'define EXT_VERSION "(.*)"', header)
    cflags = [*ask("--cflags"), *ask("--variable=op_cflags")]
    assert halve_by_hand(tmp_path, cflags, [*ask("--libs"), f"-Wl,-rpath,{root / 'lib'}"]) == "1"


def test_the_linker_finds_the_library_by_its_short_name(root, tmp_path):
    flags = [f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lext_tensor"]
    run("cc", SOURCES / "call_op.c", *flags, "-o", tmp_path / "call_op")
    assert "libext_tensor.so.0" in dynamic_entries(tmp_path / "call_op", "NEEDED")


def test_the_adapter_for_onnx_runtime_stands_alone(root):
    adapter = root / "lib/libext_tensor_onnx.so"
    assert exported_by(adapter) == {"RegisterCustomOps"}
    assert set(dynamic_entries(adapter, "NEEDED")) == {"libext_tensor.so.0", "libc.so.6"}
    assert dynamic_entries(adapter, "RPATH|RUNPATH") == ["$ORIGIN"]
    assert "ext_tensor::onnx" in (root / "lib/cmake/ext_tensor/ext_tensorTargets.cmake").read_text()
