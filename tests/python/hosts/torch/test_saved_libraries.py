"""A saved op finds its own code again, or says how to get it.

That must hold after its source is edited, after the build cache is deleted, and after a namesake is
loaded, which is another library with the same name.
"""

import io
import pickle
import shutil

import ext_tensor as et
import ext_tensor.torch
import pytest
import torch
from support.asserts import refused
from support.builds import write_pointwise
from support.processes import run_interpreter, run_python

ONE = torch.ones(1)


@pytest.fixture
def build(tmp_path):
    """Builds `<folder>/<stem>.c`, whose stem no other test has."""

    def build(folder, expression, **options):
        path = tmp_path / folder / f"{tmp_path.name}.c"
        write_pointwise(path, f"EXT_POINTWISE(act, (x), {expression})")
        return et.build(path, cuda=False, **options)

    return build


def as_program(library):
    class Model(torch.nn.Module):
        def forward(self, x):
            return library.act(x)

    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(), (ONE,)), file)
    return file


# Each saves a library's op, and opens it again as a function.
FORMS = {
    "bound": (lambda library: et.bind(library.act).to_bytes(), et.Bound.from_bytes),
    "pickled": (lambda library: pickle.dumps(library.act), pickle.loads),
    "exported": (as_program, lambda file: torch.export.load(file).module()),
}


@pytest.mark.parametrize("form", FORMS)
def test_what_was_saved_never_runs_the_code_of_a_namesake(form, build):
    save, restore = FORMS[form]
    first = build("a", "x + 1")
    saved = save(first)
    second = build("b", "x * 100")
    with refused(Exception, "name="):
        restore(saved)(ONE)
    assert (first.act(ONE).item(), second.act(ONE).item()) == (2, 100)


def test_each_namesake_keeps_its_code_when_it_is_traced_or_pickled_whole(build):
    libraries = build("a", "x + 1"), build("b", "x * 100")
    assert [torch.export.load(as_program(each)).module()(ONE) for each in libraries] == [2, 100]
    assert [pickle.loads(pickle.dumps(each)).act(ONE) for each in libraries] == [2, 100]


@pytest.mark.parametrize("form", FORMS)
def test_a_name_tells_them_apart(form, build, tmp_path):
    save, restore = FORMS[form]
    saved = save(build("a", "x + 1"))
    build("b", "x * 100", name=f"{tmp_path.name}_other")
    assert restore(saved)(ONE).item() == 2


@pytest.mark.parametrize("form", FORMS)
def test_an_edited_file_replaces_its_earlier_build(form, build):
    save, restore = FORMS[form]
    saved = save(build("a", "x + 1"))
    build("a", "x + 2")
    assert restore(saved)(ONE).item() == 3


@pytest.mark.parametrize("form", FORMS)
def test_one_file_with_other_macros_is_a_namesake(form, build):
    save, restore = FORMS[form]
    saved = save(build("a", "x + N", flags=["-DN=1"]))
    build("a", "x + N", flags=["-DN=2"])
    with refused(Exception, "-DN=1", "-DN=2", "name="):
        restore(saved)(ONE)


def test_flags_that_come_with_an_edit_or_only_optimise_replace_a_build(build):
    saved = et.bind(build("a", "x + 1").act).to_bytes()
    for flags in ["-DN=2"], ["-DN=2", "-O1", "-g", "-Wextra"]:
        build("a", "x + N", flags=flags)
        assert et.Bound.from_bytes(saved)(ONE).item() == 3


@pytest.mark.parametrize("is_renamed", [False, True])
def test_projects_that_share_their_first_file_are_namesakes(is_renamed, tmp_path):
    shared = tmp_path / f"{tmp_path.name}.c"
    shared.write_text("int helper;\n")
    first = write_pointwise(tmp_path / "first.c", "EXT_POINTWISE(act, (x), x + 1)")
    saved = et.bind(et.build([shared, first], cuda=False).act).to_bytes()
    second = write_pointwise(tmp_path / "second.c", "EXT_POINTWISE(act, (x), x + 2)")
    if is_renamed:
        first.unlink()
    et.build([shared, second], cuda=False)
    if is_renamed:
        assert et.Bound.from_bytes(saved)(ONE).item() == 3
    else:
        with refused(RuntimeError, "first.c", "second.c", "name="):
            et.Bound.from_bytes(saved)


@pytest.fixture
def purged(build, tmp_path, monkeypatch):
    """Code that unpickles a library, whose cache is gone."""
    monkeypatch.setenv("EXT_TENSOR_CACHE", str(tmp_path / "cache"))
    saved = pickle.dumps(build("a", "x + N", flags=["-DN=4"]))
    shutil.rmtree(tmp_path / "cache")
    return f"import pickle, numpy as np; print(pickle.loads({saved!r}).act(np.ones(1))[0])"


def test_a_pickled_library_is_built_again(purged):
    assert run_python(purged) == "5.0"


def test_a_pickled_library_without_its_sources_says_what_to_build(purged, tmp_path):
    moved = shutil.move(tmp_path / "a", tmp_path / "moved") / f"{tmp_path.name}.c"
    assert f"a/{moved.name}'], flags=['-DN=4']" in run_interpreter(["-c", purged]).stderr
    first = f"import ext_tensor as et; et.build({str(moved)!r}, flags=['-DN=4'], cuda=False); "
    assert run_python(first + purged) == "5.0"
