"""What the wheel holds, and each way in which pip installs the package."""

import shlex
import shutil
import sys

import pytest
from outside import (
    CHECKOUT,
    QUICK_BUILD,
    Venv,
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
    assert binaries - {"lib/libext_tensor_onnx.so"} == {
        "_core.abi3.so",
        "lib/ext_tensor/ext_formula",
        "lib/libext_tensor.so.0",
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
@pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="this is not a git checkout")
def test_pip_installs_a_git_url(tmp_path):
    # A repository of the files as they are now, so that what is not committed yet is tested too.
    repository = tmp_path / "repository"
    listed = run(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT
    )
    for name in listed.split("\0"):
        if (CHECKOUT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, repository / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "All"]):
        run("git", *step, cwd=repository)

    venv = Venv(tmp_path / "venv")
    venv.run("pip", "install", "--no-deps", f"git+{repository.as_uri()}", **QUICK_BUILD)
    assert_works(venv)
