"""et.load, on good files and bad ones. They are variants of libraries/variant.c."""

import importlib
import os
import pickle
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ext_tensor as et
import pytest
from support.asserts import refused
from support.builds import answer_of
from support.paths import LIBRARIES

SOURCE = LIBRARIES / "variant.c"


@pytest.fixture
def name(tmp_path):
    """A library name that no other test has, as none is ever unloaded."""
    return tmp_path.name


@pytest.fixture
def make(tmp_path, name):
    """Compiles a variant by hand, as et.build would load it too."""

    def compile_variant(*macros, file="library.so", library=name):
        command = ["cc", "-shared", "-fPIC", f"-I{et.get_include()}", f'-DEXT_LIBRARY="{library}"']
        command += [*(f"-D{macro}" for macro in macros), SOURCE, "-o", tmp_path / "new"]
        subprocess.run([*command, f"-L{et.get_library_dir()}", "-lext_tensor"], check=True)
        return (tmp_path / "new").replace(tmp_path / file)

    return compile_variant


def latest(name):
    """The library in which a pickle would look an op up."""
    return importlib.import_module(f"ext_tensor.ops.{name}")


def test_a_library_has_the_name_that_it_was_built_with(make, name):
    path = make()
    library = et.load(path)
    assert (library.name, library.path, answer_of(library)) == (name, str(path), 1)


def test_one_file_is_one_library_by_any_path(make, tmp_path, monkeypatch):
    path = make(file="a b;$é.so")
    (tmp_path / "link").symlink_to(path)
    monkeypatch.chdir(tmp_path)
    library = et.load(path.name)
    assert library.path == str(path)
    assert et.load("link") is et.load(os.fsencode(path)) is library


def test_a_library_that_was_moved_pickles_by_its_new_path(make, tmp_path):
    library = et.load(make())
    assert et.load(Path(library.path).rename(tmp_path / "moved.so")) is library
    assert pickle.loads(pickle.dumps(library)) is library


def test_a_pickled_library_names_only_the_public_load(make):
    assert pickle.dumps(et.load(make()), protocol=0).startswith(b"cext_tensor\nload\n")


def test_asking_for_an_unknown_built_in_op_lists_the_known_ones():
    with refused(AttributeError, "no op 'relu'", "prelu"):
        et.ops.relu  # noqa: B018


def test_a_missing_file_raises_the_usual_error(tmp_path):
    with refused(FileNotFoundError, "absent.so"):
        et.load(tmp_path / "absent.so")


def test_what_is_not_a_library_is_refused(tmp_path):
    (tmp_path / "empty").touch()
    os.mkfifo(tmp_path / "pipe")
    for path in (SOURCE, tmp_path, tmp_path / "empty", tmp_path / "pipe"):
        with refused(ValueError, f"can't load {path}: it is not a built"):
            et.load(path)


@pytest.mark.parametrize("has_sections", [True, False])
def test_a_file_that_is_cut_short_is_refused(make, has_sections):
    path = make()
    whole = bytearray(path.read_bytes())
    if not has_sections:
        struct.pack_into("Q", whole, 0x28, 0)  # e_shoff
        struct.pack_into("H", whole, 0x3C, 0)  # e_shnum
    for length in (64, 1000, len(whole) // 2):
        path.write_bytes(whole[:length])
        with refused(ValueError, "cut short"):
            et.load(path)
    path.write_bytes(whole)
    assert answer_of(et.load(path)) == 1


@pytest.mark.parametrize(
    ("macro", "error", "words"),
    [
        ("NO_OPS", ValueError, "it declares no op"),
        ("NEWER_ABI", RuntimeError, "built for ABI 1000, but this ext_tensor has ABI 1; upgrade"),
        ("NEWER_SYMBOL", RuntimeError, "ext_from_the_future; it was built for a newer ext_tensor"),
        ("MISTAKE", RuntimeError, 'mistaken: .outputs, at column 15 of "y: float32[N, W]": '),
        ("BAD_GRADIENT", RuntimeError, "answer_grad: .inputs, at column 18 of"),
        ("SECOND_LIBRARY", RuntimeError, "build every file with one EXT_LIBRARY"),
        ("OP_NAMED_PATH", RuntimeError, "the op path would hide Library.path"),
    ],
)
def test_a_broken_library_is_refused_and_replaces_no_good_one(make, name, macro, error, words):
    good, broken = et.load(make()), make("ANSWER=2", macro)
    for _ in range(2):
        with refused(error, f"can't load {broken}: ", words):
            et.load(broken)
    assert latest(name) is good
    assert answer_of(et.load(make("ANSWER=3"))) == 3


def test_no_library_takes_the_name_of_the_built_in_ops(make):
    with refused(RuntimeError, "the library name 'ext_tensor' is the built-in ops'"):
        et.load(make(library="ext_tensor"))
    assert et.load(Path(et.get_library_dir(), "libext_tensor.so.0")).prelu is et.ops.prelu


def test_a_path_that_is_built_anew_gives_new_code_and_old_ops_keep_theirs(make, name):
    versions = [et.load(make(f"ANSWER={answer}")) for answer in range(4)]
    assert [answer_of(library) for library in versions] == [0, 1, 2, 3]
    assert latest(name) is versions[-1]


def test_loading_an_older_version_makes_it_the_latest_again(make, name):
    old, _ = et.load(make(file="old.so")), et.load(make("ANSWER=2"))
    assert et.load(old.path) is old is latest(name)


def test_a_file_that_changed_under_its_mapping_is_refused(make):
    path = make()
    et.load(path)
    os.utime(path, (0, 0))  # really writing to it would crash this process
    with refused(RuntimeError, "changed in place while loaded"):
        et.load(path)


def test_two_libraries_may_have_an_op_of_one_name(make, name):
    first = et.load(make())
    second = et.load(make("ANSWER=2", file="other.so", library=f"{name}_too"))
    assert (answer_of(first), answer_of(second)) == (1, 2)
    for op in (first.answer, second.answer):
        assert pickle.loads(pickle.dumps(op)) is op


def test_threads_that_load_at_once_agree(make, tmp_path):
    built = make()
    paths = [shutil.copy(built, tmp_path / f"{number}.so") for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        libraries = list(pool.map(et.load, [path for path in paths for _ in range(8)]))
    assert len(set(libraries)) == len(paths)
    assert {answer_of(library) for library in libraries} == {1}
