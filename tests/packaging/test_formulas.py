"""ext_add_op_library with a .op file, from the installed package."""

import ext_tensor as et
import pytest
from outside import SOURCES, dynamic_entries, exported_by, needs, run, write_cmake_project

PROJECT = f"""
find_package(ext_tensor REQUIRED)
ext_add_op_library(served "my ops.OP" more/ops.op)
add_executable(call_op "{SOURCES / "call_op.c"}")
target_link_libraries(call_op PRIVATE ext_tensor::ext_tensor)
"""


def power(name, exponent):
    return f"op {name}(x: float32[*]) -> (y: nograd float32[*]) {{ y = pow(x, {exponent}); }}\n"


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(["-G", "Ninja"], id="ninja-cuda", marks=[needs("ninja"), needs("nvcc")]),
        # Naming the system makes it a cross build, which compiles the installed sources of the
        # formula compiler. `make test-aarch64` does so for another processor.
        pytest.param(["-DEXT_CUDA=OFF", "-DCMAKE_SYSTEM_NAME=Linux"], id="make-cross"),
    ],
)
def test_a_c_program_serves_formulas_and_an_edit_or_a_mistake_is_seen(settings, tmp_path):
    folder = write_cmake_project(tmp_path / "with space", PROJECT)
    build, edited = folder / "build", folder / "my ops.OP"
    library = build / "libserved.so"
    edited.write_text(power("raised", 2))
    (folder / "more").mkdir()
    (folder / "more/ops.op").write_text(power("inverse", -1))
    options = [f"-Dext_tensor_DIR={et.get_cmake_dir()}", "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON"]
    run("cmake", "-S", folder, "-B", build, *options, *settings)

    def result_of(op):
        run("cmake", "--build", build, "--parallel", "2")
        return run(build / "call_op", library, op)

    assert (result_of("raised"), result_of("inverse")) == ("4", "0.5")
    is_cross = "Ninja" not in settings
    assert (build / "ext_formula_for_host").exists() == is_cross
    assert exported_by(library) == set()
    assert not [name for name in dynamic_entries(library, "NEEDED") if "cud" in name]

    if is_cross:  # as make prints a step's complaint apart from its progress, and needs no nvcc
        edited.write_text(power("raised", "three"))
        for _ in range(2):  # a failed step must leave nothing that passes for its result
            assert "my ops.OP:1:65: 'three' has no" in run("cmake", "--build", build, fails=True)
        edited.write_text(power("raised", 3))
        assert result_of("raised") == "8"
