"""`build`, `define` and the command line, given formulas."""

import pickle
import shutil
import subprocess

import ext_tensor as et
import numpy as np
import pytest
from support.asserts import refused
from support.builds import answer_of, needs_nvcc, spy_on, write, write_answer
from support.command_line import ext_tensor

pytestmark = pytest.mark.slow


def times(factor, name="scaled"):
    return f"op {name}(x: int8[*]) -> (y: int8[*]) {{ y = {factor} * x; }}\n"


def factor_of(op):
    return op(np.ones(1, np.int8)).item()


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EXT_TENSOR_CACHE", str(tmp_path / "cache"))


def test_a_hit_compiles_nothing_and_an_edit_is_built(tmp_path, monkeypatch):
    spy, path = spy_on(monkeypatch, tmp_path, "CC"), write(tmp_path / "edited.op", times(2))
    assert factor_of(et.build(path, cuda=False).scaled) == 2
    assert len(spy.take_commands()) == 1
    assert factor_of(et.build(path, cuda=False).scaled) == 2
    assert spy.take_commands() == []
    write(path, times(3))
    assert factor_of(et.build(path, cuda=False).scaled) == 3
    write(path, "// A new doc.\n" + times(3))
    assert et.build(path, cuda=False).scaled.__doc__.startswith("A new doc.")


@pytest.mark.parametrize("cuda", [False, pytest.param(True, marks=needs_nvcc)])
def test_formulas_share_a_library_with_each_other_and_with_c_and_cuda(cuda, tmp_path):
    sources = [
        write(tmp_path / "one" / "ops.op", times(2, "twice")),
        write(tmp_path / "two" / "ops.op", times(3, "thrice")),
        write_answer(tmp_path / ("answer.cu" if cuda else "answer.c"), 42),
    ]
    library = et.build(sources, name=f"together_{cuda}", cuda=cuda)
    assert [factor_of(library.twice), factor_of(library.thrice), answer_of(library)] == [2, 3, 42]


def test_an_op_that_two_files_define_is_named(tmp_path):
    sources = [write(tmp_path / f"{stem}.op", times(2)) for stem in ("first", "second")]
    with refused(RuntimeError, "scaled"):
        et.build(sources, cuda=False)


def test_define_takes_the_name_of_the_first_op_unless_it_is_given_one():
    before = "// op commented(\ndef top(a) = a;\n/* op hidden( */ "
    text = before + times(2, "/* here */ first") + times(3, "second")
    assert et.define(text, cuda=False).name == "first"
    assert et.define(text, "given", cuda=False).name == "given"


def test_defining_again_replaces_the_library_and_leaves_the_old_ops_working():
    old, new = (et.define(times(factor, "redefined"), cuda=False) for factor in (2, 3))
    assert (factor_of(old.redefined), factor_of(new.redefined)) == (2, 3)
    assert factor_of(pickle.loads(pickle.dumps(new.redefined))) == 3
    assert factor_of(et.Bound.from_bytes(et.bind(old.redefined).to_bytes())) == 3


def test_a_defined_library_unpickles_with_the_cache_gone(tmp_path):
    pickled = pickle.dumps(et.define(times(5), "pickled_formulas", cuda=False))
    shutil.rmtree(tmp_path / "cache")
    restored = pickle.loads(pickled)
    assert (restored.name, factor_of(restored.scaled)) == ("pickled_formulas", 5)


def test_a_defined_library_that_was_unpickled_pickles_with_its_text_again(tmp_path):
    restored = pickle.loads(pickle.dumps(et.define(times(6), "passed_on", cuda=False)))
    pickled = pickle.dumps(restored)
    shutil.rmtree(tmp_path / "cache")
    assert factor_of(pickle.loads(pickled).scaled) == 6


def test_define_points_into_the_text_and_refuses_what_is_no_text(tmp_path):
    with refused(RuntimeError, "text.op:2:5: ", "'z' has no value"):
        et.define("op f(x: T[*]) -> (y: T[*]) {\ny = z; }")
    with refused(TypeError, "must be a str"):
        et.define(tmp_path / "ops.op")
    with refused(RuntimeError, "text.op:1:4: ", "choose another"):
        et.define(times(2, "_f"))


def test_emit_prints_code_that_compiles_against_the_public_headers(tmp_path):
    printed = ext_tensor("build", "--emit", write(tmp_path / "ops.op", times(7)))
    for part in printed.split("/* ==== ")[1:]:
        name, _, text = part.partition(" ==== */\n")
        write(tmp_path / "emitted" / name, text)
    (c_file,) = (tmp_path / "emitted").glob("*.c")
    assert "EXT_ROW_KERNEL(" in c_file.with_suffix(".cu").read_text()
    flags = ["-shared", "-fPIC", "-fopenmp-simd", f"-I{et.get_include()}", '-DEXT_LIBRARY="shown"']
    libraries = [f"-L{et.get_library_dir()}", "-lext_tensor", "-lm"]
    subprocess.run(["cc", *flags, c_file, *libraries, "-o", tmp_path / "shown.so"], check=True)
    assert factor_of(et.load(tmp_path / "shown.so").scaled) == 7
