"""`ext-tensor new`, from the installed package, and on the GPU where there is one."""

import os
import re
import sys
from pathlib import Path

import ext_tensor as et
import pytest
from ext_tensor._new import write_project
from outside import PIP, Venv, dynamic_entries, exported_by, run

EXT_TENSOR = [sys.executable, "-m", "ext_tensor"]
NO_CUDA = "-Ccmake.define.EXT_CUDA=OFF"


def texts_of(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def test_the_project_installs_and_passes_its_tests(tmp_path):
    project, site = tmp_path / "a folder" / "fast-ops", tmp_path / "site"
    run(*EXT_TENSOR, "new", project)
    options = [] if et.gpu_count() else [NO_CUDA]  # nvcc is slow, and nothing would run its code
    run(*PIP, "install", "--no-build-isolation", "--no-deps", *options, "--target", site, project)

    path = os.pathsep.join([str(site), *sys.path])
    summary = run(sys.executable, "-m", "pytest", cwd=project, PYTHONPATH=path).splitlines()[-1]
    assert ("7 passed" if et.gpu_count() else "4 passed, 3 skipped") in summary

    library = site / "fast_ops/libfast_ops.so"
    listed = run(*EXT_TENSOR, "list", library)
    assert re.findall(r"^(\S+)\(", listed, re.MULTILINE) == [
        "fast_ops.normalize",
        "fast_ops.normalize_grad",
        "fast_ops.swiglu",
        "fast_ops.swiglu_grad",
    ]
    assert ("[cpu, cuda]" in listed) == bool(et.gpu_count())
    assert exported_by(library) == set()
    assert dynamic_entries(library, "RPATH|RUNPATH") == []


@pytest.mark.network
@pytest.mark.parametrize("options", [[], ["--editable"]], ids=["plain", "editable"])
def test_pip_installs_it_with_build_isolation(venv, tmp_path, options):
    project = tmp_path / "a folder" / "3d ops"
    venv.run("ext-tensor", "new", project)
    venv.run("pip", "install", NO_CUDA, *options, ".[test]", cwd=project)
    assert "4 passed, 3 skipped" in venv.run("pytest", cwd=project)


@pytest.mark.network
def test_the_advice_for_a_missing_ext_tensor_works(tmp_path):
    project, venv = write_project(tmp_path / "ops"), Venv(tmp_path / "venv")
    command = ["pip", "wheel", "--no-deps", NO_CUDA, "-w", tmp_path, project]
    # This machine may have an ext_tensor in /usr/local.
    command += ["-Ccmake.define.CMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF"]
    assert 'export ext_tensor_DIR="$(ext-tensor info --cmake-dir)"' in venv.run(
        *command, fails=True
    )
    venv.run(*command, ext_tensor_DIR=run(*EXT_TENSOR, "info", "--cmake-dir"))
    assert len(list(tmp_path.glob("ops-0.1.0-py3-none-linux_*.whl"))) == 1


def test_pip_is_never_told_to_fetch_ext_tensor(tmp_path):
    project = write_project(tmp_path / "ops")
    lines = (project / "pyproject.toml").read_text().splitlines()
    assert [x for x in lines if re.search("ext.tensor", x.partition("#")[0], re.IGNORECASE)] == []
    without = ["-S", "-c", "import ops"]  # no site-packages
    complaint = run(sys.executable, *without, PYTHONPATH=project / "python", fails=True)
    assert "ops needs ext_tensor, from its repository or its wheel, and not from PyPI" in complaint


@pytest.mark.parametrize(
    ("name", "package", "distribution"),
    [
        ("Fast.Ops", "Fast_Ops", "fast-ops"),
        ("3d", "_3d", "3d"),
        ("my-ops-my_ops", "my_ops_my_ops", "my-ops-my-ops"),
        ('a"); ${b} $(c) \\1\n', "a______b____c___1_", "a-b-c-1"),
    ],
)
def test_the_folder_names_the_package_and_is_written_nowhere(tmp_path, name, package, distribution):
    texts = texts_of(write_project(tmp_path / name))
    assert f'"lib{package}.so"' in texts[f"python/{package}/__init__.py"]
    assert f"ext_add_op_library({package} " in texts["CMakeLists.txt"]
    assert f'name = "{distribution}"' in texts["pyproject.toml"]
    for path in (tmp_path, Path(et.__file__).parent, sys.executable):
        assert str(path) not in "".join(texts.values())


def test_it_fills_the_current_folder_if_that_is_empty(tmp_path):
    (tmp_path / "here").mkdir()
    run(*EXT_TENSOR, "new", ".", cwd=tmp_path / "here")
    assert (tmp_path / "here/python/here/__init__.py").exists()


@pytest.mark.parametrize(
    "name",
    ["class", "ext_tensor", "Ext-Tensor", "_ext_tensor", "numpy", "json", "test", "install", "-"],
)
def test_a_name_that_would_not_work_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="the package can't be named"):
        write_project(tmp_path / name)
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize("mine", ["taken", "taken/README.md"])
def test_nothing_is_written_over(tmp_path, mine):
    (tmp_path / mine).parent.mkdir(exist_ok=True)
    (tmp_path / mine).write_text("mine")
    assert "is not an empty folder" in run(*EXT_TENSOR, "new", tmp_path / "taken", fails=True)
    assert texts_of(tmp_path) == {mine: "mine"}
