"""The `ext-tensor` commands build, list and info, and how they report a failure."""

import ast
import os
import shlex
import subprocess
from pathlib import Path

import ext_tensor as et
import numpy as np
import pytest
from support.command_line import ext_tensor


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "my ops.c"
    path.write_text("#include <ext_tensor/pointwise.h>\nEXT_POINTWISE(scaled, (x), FACTOR * x)\n")
    return path


def test_build_prints_the_path_of_a_library_that_loads(source):
    path = ext_tensor("build", source, "--flags=-DFACTOR='(1 + 2)'", "--no-cuda").strip()
    library = et.load(path)
    assert library.name == "my_ops"
    assert library.scaled(np.ones(1)) == 3


def test_build_replaces_a_library_that_is_loaded(source, tmp_path):
    loaded = []
    for factor in (2, 5):
        ext_tensor(
            "build",
            source,
            f"--flags=-DFACTOR={factor}",
            "--name=twice",
            "--no-cuda",
            "-o",
            tmp_path,
        )
        loaded.append(et.load(tmp_path / "libtwice.so"))
    assert [library.scaled(np.ones(1)) for library in loaded] == [2, 5]


@pytest.mark.parametrize(("given", "written"), [("a/", "a/libmy_ops.so"), ("a/b.so", "a/b.so")])
def test_build_makes_the_folder_of_its_output(source, tmp_path, given, written):
    said = ext_tensor("build", source, "--flags=-DFACTOR=2", "--no-cuda", "-o", given, cwd=tmp_path)
    assert said.strip() == written
    assert (tmp_path / written).is_file()


def test_check_takes_a_seed_of_zero():
    assert "cast: ok" in ext_tensor("check", "--op=cast", "--calls=2", "--seed=0")


def test_build_does_not_write_over_a_source(source):
    said = ext_tensor("build", source, "--flags=-DFACTOR=2", "--no-cuda", "-o", source, status=2)
    assert "is not a library" in said
    assert "EXT_POINTWISE" in source.read_text()


def test_a_failure_is_a_message_and_not_a_traceback(source, tmp_path):
    for words, cause in [([source, "--no-cuda"], "FACTOR"), ([tmp_path / "absent.c"], "absent.c")]:
        said = ext_tensor("build", *words, status=2)
        assert cause in said
        assert "Traceback" not in said


def test_list_shows_signatures_devices_and_declarations(source):
    said = ext_tensor("list", source, "--flags=-DFACTOR=2", "--no-cuda")
    assert "my_ops.scaled(x, *, out=None)  [cpu]" in said
    assert "Inputs: x: strided T[*]" in said


def test_list_shows_the_built_in_ops_by_default():
    said = ext_tensor("list")
    assert all(f"ext_tensor.{name}(" in said for name in et.ops.__all__)


def test_the_stub_of_the_built_in_ops_is_current():
    shipped = Path(et.ops.__file__).with_suffix(".pyi").read_text()
    assert ast.dump(ast.parse(shipped)) == ast.dump(ast.parse(ext_tensor("list", "--stub")))


def test_info_says_what_is_there():
    said = ext_tensor("info")
    for fact in (et.__version__, et.cpu_isa(), et.get_include(), "-ffp-contract=off"):
        assert fact in said
    assert ("(sm_" in said) == (et.gpu_count() > 0)
    has_gpu_kernels = et._library.builtins._declarations["cast"].has_gpu
    assert ("ext_tensor holds none" not in said) == has_gpu_kernels


def test_info_says_how_to_get_what_is_missing(tmp_path):
    environment = {k: v for k, v in os.environ.items() if k not in ("CC", "CXX")}
    said = ext_tensor("info", env=environment | {"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""})
    assert "missing: no C compiler was found; install gcc" in said
    assert "for a GPU, " in said


def test_the_flags_from_info_build_a_library_by_hand(source, tmp_path):
    flags = shlex.split(ext_tensor("info", "--cflags", "--libs"))
    own = ["-shared", "-DFACTOR=4", '-DEXT_LIBRARY="by_hand"', "-o", tmp_path / "by_hand.so"]
    subprocess.run(["cc", *own, source, *flags], check=True)
    assert et.load(tmp_path / "by_hand.so").scaled(np.ones(1)) == 4
