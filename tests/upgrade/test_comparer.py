"""Tests the comparer itself: each planted change must be named as a break or as an addition."""

import argparse
import os
from types import ModuleType, SimpleNamespace

import c_interface
import interfaces
import pytest
import python_interface
import record
from comparer import compare

HEADER = """
#include <stdint.h>
#define EXT_ABI_VERSION 1
#define EXT_LIMIT (1 << 5)
#define EXT_TWICE(x) (2 * (x))
#define EXT_HELPER_ 1
typedef enum ext_colour { EXT_RED, EXT_BLUE } ext_colour;
typedef int ext_callback(const char *const *names);
/* Frozen. */
typedef struct ext_fixed { int64_t a; union { int32_t i; } as; /* end of fixed */ } ext_fixed;
/* It may grow
 * at its end. */
typedef struct ext_open { int8_t a; int32_t b; /* end of open */ } ext_open;
int ext_first(int count);
static inline int ext_inlined(int value) { return value; }
"""


def described(folder, header, exports=("ext_first",)):
    (folder / "planted.h").write_text(header)
    return c_interface.describe(folder, set(exports))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return described(tmp_path_factory.mktemp("original"), HEADER)


def assert_breaks(differences, name):
    assert any(each.startswith(f"{name} ") for each in differences.breaks), differences


def assert_only_adds(differences, name):
    assert not differences.breaks
    assert any(each.startswith(f"{name} ") for each in differences.additions), differences


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("int count", "int64_t count", "symbol ext_first"),
        ("int ext_inlined(", "int ext_renamed(", "inline ext_inlined"),
        ("1 << 5", "1 << 6", "constant EXT_LIMIT"),
        ("EXT_TWICE(x)", "EXT_TWICE(x, y)", "macro EXT_TWICE"),
        ("EXT_RED,", "EXT_RED, EXT_GREEN,", "constant EXT_BLUE"),
        ("const char *const *", "const char **", "typedef ext_callback"),
        ("int64_t a", "double a", "field ext_fixed.a"),
        ("/* end of fixed */", "char in_the_padding;", "field ext_fixed.in_the_padding"),
        ("int32_t i;", "int32_t i; char wide[16];", "struct ext_fixed"),
        ("/* Frozen. */", "/* It may grow at its end. */", "struct ext_fixed"),
        ("int8_t a;", "int8_t a, between;", "field ext_open.between"),
        ("/* end of open */", "int64_t more_aligned;", "struct ext_open"),
    ],
)
def test_a_change_to_a_header_is_a_break(original, tmp_path, old, new, name):
    assert_breaks(compare(original, described(tmp_path, HEADER.replace(old, new))), name)


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("EXT_BLUE", "EXT_BLUE, EXT_GREEN", "constant EXT_GREEN"),
        ("EXT_ABI_VERSION 1", "EXT_ABI_VERSION 2", "constant EXT_ABI_VERSION"),
        ("int32_t i;", "int32_t i; float f;", "field ext_fixed.as.f"),
        ("/* end of open */", "int32_t last;", "field ext_open.last"),
    ],
)
def test_what_old_binaries_never_see_is_an_addition(original, tmp_path, old, new, name):
    assert_only_adds(compare(original, described(tmp_path, HEADER.replace(old, new))), name)


def test_a_symbol_counts_where_it_is_exported(original, tmp_path):
    header = HEADER + "void ext_second(void);"
    differences = compare(original, described(tmp_path, header, ["ext_second"]))
    assert differences.breaks == ["symbol ext_first is gone; it was int (int)"]
    assert differences.additions == ["symbol ext_second is new: void (void)"]


def test_spellings_and_internal_names_may_change(original, tmp_path):
    header = HEADER.replace("(1 << 5)", "32").replace("value", "v").replace("HELPER", "OTHER")
    assert described(tmp_path, header) == original


def test_a_struct_must_say_whether_it_may_grow(tmp_path):
    with pytest.raises(AssertionError, match="the comment on ext_fixed must say 'frozen' or"):
        described(tmp_path, HEADER.replace("/* Frozen. */", ""))


MODULE = """
__all__ = ["f", "Thing"]
def f(a, /, b, c=1, *, d=2): ...
class Thing:
    name: str
    def __call__(self, x): ...
    @property
    def size(self): ...
"""


def module_differences(old, new):
    def entries(source):
        module = ModuleType("m")
        exec(source, vars(module))
        return python_interface.describe_module(module)

    return compare(entries(MODULE), entries(MODULE.replace(old, new)))


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ('"f", ', "", "function m.f"),
        ("b, c=1", "renamed, c=1", "function m.f"),
        ("c=1", "c=3", "function m.f"),
        ("c=1", "c", "function m.f"),
        ("c=1", "between=0, c=1", "function m.f"),
        ("c=1, *", "*, c=1", "function m.f"),
        ("/, b", "b, /", "function m.f"),
        ("d=2", "d=2, needed", "function m.f"),
        ("self, x", "self", "function m.Thing.__call__"),
        ("size", "length", "attribute m.Thing.size"),
        ("name: str", "", "attribute m.Thing.name"),
    ],
)
def test_a_python_call_that_would_fail_or_differ_is_a_break(old, new, name):
    assert_breaks(module_differences(old, new), name)


@pytest.mark.parametrize(
    ("old", "new"), [("d=2", "d=2, e=0"), ("c=1", "c=1, e=0"), ("b,", "b=0,"), ("a, /", "a")]
)
def test_a_signature_that_takes_every_old_call_is_an_addition(old, new):
    assert_only_adds(module_differences(old, new), "function m.f")


def op_differences(**changes):
    def entries(inputs="x: T[N, H]", attrs="mode: a | b = a", dtypes=("float32", "float64")):
        fields = {"Inputs": inputs, "Attributes": attrs, "Outputs": "y: T[N, H]"}
        op = SimpleNamespace(name="f", deterministic=True, fields=fields, types={"T": dtypes})
        return python_interface.describe_ops([op])

    return compare(entries(), entries(**changes))


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"inputs": "x: T[N, 4]"}, "input f.x"),
        ({"inputs": "x: T[N, H], bias: optional T[H]"}, "input f.bias"),
        ({"attrs": "mode: a | b = b"}, "attr f.mode"),
        ({"attrs": "mode: a | c = a"}, "attr f.mode"),
        ({"attrs": "n: int = 0, mode: a | b = a"}, "attr f.mode"),
        ({"attrs": "mode: a | b = a, n: int"}, "attr f.n"),
        ({"dtypes": ["float32"]}, "dtypes f.T"),
    ],
)
def test_an_op_that_takes_less_is_a_break(changes, name):
    assert_breaks(op_differences(**changes), name)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"attrs": "mode: a | b | c = a"}, "attr f.mode"),
        ({"attrs": "mode: a | b = a, n: int = 0"}, "attr f.n"),
        ({"dtypes": ["float16", "float32", "float64"]}, "dtypes f.T"),
    ],
)
def test_an_op_that_takes_more_is_an_addition(changes, name):
    assert_only_adds(op_differences(**changes), name)


def command_with(flag, **options):
    parser = argparse.ArgumentParser(prog="tool")
    parser.add_subparsers().add_parser("run").add_argument(flag, **options)
    return python_interface.describe_command(parser)


def test_a_flag_may_be_added_but_not_removed_changed_or_required():
    old = command_with("--n", default=1)
    assert_only_adds(compare(old, old | command_with("--m")), "argument tool run --m")
    assert_breaks(compare(old, command_with("--m")), "argument tool run --n")
    assert_breaks(compare(old, command_with("--n", default=2)), "argument tool run --n")
    assert_breaks(compare(old, old | command_with("--m", required=True)), "argument tool run --m")


@pytest.fixture
def recorder(tmp_path):
    """Records one part in a baseline that has the symbol `a`."""
    include = tmp_path / "include"
    include.mkdir()

    def run(entries, header="first", afresh=False):
        (include / "only.h").write_text(header)
        return record.record(tmp_path, {"c": entries}, include, afresh)

    run({"symbol a": "int (void)"}, afresh=True)
    return run


def test_recording_keeps_an_addition_and_the_frozen_headers(recorder, tmp_path):
    frozen = interfaces.headers_archive(tmp_path).read_bytes()
    more = {"symbol a": "int (void)", "symbol b": "int (void)"}
    assert recorder(more, header="second") == []
    assert interfaces.read(tmp_path, "c") == more
    assert interfaces.headers_archive(tmp_path).read_bytes() == frozen


def test_recording_refuses_a_break_unless_it_starts_afresh(recorder, tmp_path):
    other = {"symbol b": "int (void)"}
    assert recorder(other) == ["symbol a is gone; it was int (void)"]
    assert list(interfaces.read(tmp_path, "c")) == ["symbol a"]

    frozen = interfaces.headers_archive(tmp_path).read_bytes()
    assert recorder(other, header="second", afresh=True) == []
    assert interfaces.read(tmp_path, "c") == other
    assert interfaces.headers_archive(tmp_path).read_bytes() != frozen


def test_the_same_headers_freeze_to_the_same_bytes(recorder, tmp_path):
    os.utime(tmp_path / "include/only.h", (1, 1))
    record.freeze(tmp_path / "include", tmp_path / "again.gz")
    assert (tmp_path / "again.gz").read_bytes() == interfaces.headers_archive(tmp_path).read_bytes()
