"""What the wheel holds, and each way in which pip installs the package."""

import re
import shlex
import sys
import zipfile

import pytest
from outside import (
    CHECKOUT,
    QUICK_BUILD,
    Venv,
    copy_checkout,
    dynamic_entries,
    exported_by,
    halve_by_hand,
    needs,
    run,
)

BUILD_AN_OP = """
import ext_tensor
open("twice.c", "w").write("#include <ext_tensor/pointwise.h>\\nEXT_POINTWISE(twice, (x), 2 * x)")
print(ext_tensor.build("twice.c").twice(ext_tensor.empty(42)).size, ext_tensor.__file__)
"""


def files_in(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {str(path) for path in paths if "__pycache__" not in path.parts}


def assert_works(venv):
    result, _, file = venv.run("python", "-c", BUILD_AN_OP).partition(" ")
    assert result == "42"
    assert file.startswith(str(venv.folder))
    venv.run("ext-tensor", "new", "fresh")
    assert len(files_in(venv.folder / "fresh")) == len(
        files_in(CHECKOUT / "python/ext_tensor/_template")
    )


def test_one_wheel_serves_every_python(wheel):
    assert "-cp310-abi3-" in wheel.name


def test_the_wheel_holds_the_whole_package_and_nothing_beside_it(unpacked):
    held = files_in(unpacked)
    assert {"py.typed", "_core.pyi", "ops.pyi", "_template/CMakeLists.txt"} <= held
    assert files_in(CHECKOUT / "python/ext_tensor") - held == set()
    assert sorted(path.suffix for path in unpacked.parent.iterdir()) == ["", ".dist-info"]


def test_the_wheel_bundles_no_other_library(unpacked):
    heads = {name: (unpacked / name).read_bytes()[:4] for name in files_in(unpacked)}
    binaries = {name for name, head in heads.items() if head == b"\x7fELF"}
    assert binaries == {
        "_core.abi3.so",
        "lib/ext_tensor/ext_formula",
        "lib/libext_tensor.so.0",
        "lib/libext_tensor_onnx.so",
        "lib/libext_tensor_xla.so",
    }
    # By this name it shares the OpenMP runtime that PyTorch has loaded.
    needed = dynamic_entries(unpacked / "lib/libext_tensor.so.0", "NEEDED")
    assert [name for name in needed if "omp" in name] == ["libgomp.so.1"]


def test_the_extension_exports_only_its_entry_point(unpacked):
    assert exported_by(unpacked / "_core.abi3.so") == {"PyInit__core"}
    assert dynamic_entries(unpacked / "_core.abi3.so", "RPATH|RUNPATH") == ["$ORIGIN/lib"]


@pytest.mark.network
def test_pip_installs_the_wheel_and_what_check_needs(venv):
    assert_works(venv)
    venv.run("ext-tensor", "check", "twice.c")


@pytest.mark.network
def test_the_script_gives_what_builds_by_hand(venv, tmp_path):
    cflags, libs = (shlex.split(venv.run("ext-tensor", "info", x)) for x in ("--cflags", "--libs"))
    assert halve_by_hand(tmp_path, cflags, libs) == "1"


@pytest.mark.network
def test_pip_installs_the_sdist(tmp_path):
    script = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", script, tmp_path, cwd=CHECKOUT)
    (sdist,) = tmp_path.glob("*.tar.gz")
    venv = Venv(tmp_path / "venv")
    venv.run("pip", "install", "--no-deps", sdist, **QUICK_BUILD)
    assert_works(venv)


@needs("git")
@pytest.mark.network
def test_pip_installs_a_git_url(tmp_path):
    repository, venv = copy_checkout(tmp_path / "repository"), Venv(tmp_path / "venv")
    url = f"git+{repository.as_uri()}"
    venv.run("pip", "install", "--no-deps", url, ONNXRUNTIME_ROOT=None, **QUICK_BUILD)
    assert_works(venv)
    assert list(venv.folder.rglob("libext_tensor_onnx.so"))


@pytest.mark.network
def test_make_wheel_gives_a_manylinux_wheel_with_no_library_bundled(wheel, work):
    """It reuses the quick build, so the GPU code is left out."""
    (work / "release").mkdir()
    options = [f"BUILD={work / 'release'}", f"WHEEL_FLAGS=-Cbuild-dir='{work / 'build'}'"]
    run(
        "make",
        "wheel",
        "OFFLINE=1",
        f"PYTHON={sys.executable}",
        *options,
        cwd=CHECKOUT,
        **QUICK_BUILD,
    )
    (released,) = (work / "release/dist").iterdir()
    assert re.search(r"-cp310-abi3-manylinux_2_\d+_", released.name)
    with zipfile.ZipFile(released) as repaired, zipfile.ZipFile(wheel) as plain:
        names = [{name for name in each.namelist() if ".so" in name} for each in (repaired, plain)]
    assert names[0] == names[1]
