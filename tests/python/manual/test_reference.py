"""docs/python.md lists the whole public interface, as the installed package has it.

The page has a table row for each name. The row's first cell is the name, with its signature if it
can be called: `et.empty(shape, ...)`, or `Tensor.shape` for a member of a class.
"""

import argparse
import importlib
import inspect
import re

import pytest
from ext_tensor import _cli
from support.manual import page
from support.paths import ROOT

PAGE = page("python.md")
ROWS = re.findall(r"^\| `((?:et|[A-Z]\w*)\.[\w.]+)(\(.*?\))?` \|", PAGE, re.MULTILINE)
MODULES = ["", ".ops", ".torch", ".jax", ".onnx"]

# Special methods that have a signature of their own, unlike __repr__ or __copy__.
SPECIAL_METHODS = {"__call__", "__dlpack__", "__dlpack_device__"}
# PyTorch calls this to print a layer.
NOT_FOR_USERS = {"extra_repr"}


def members_of(kind):
    """Those that the class itself defines. An attribute that is only annotated gives None."""
    names = {*vars(kind), *inspect.get_annotations(kind)} - NOT_FOR_USERS
    public = [name for name in names if not name.startswith("_") or name in SPECIAL_METHODS]
    return {f"{kind.__name__}.{name}": getattr(kind, name, None) for name in public}


def public_objects(suffix):
    """Everything that one module offers, by the names that the page uses."""
    if suffix == ".jax":
        pytest.importorskip("jax")
    module, found = importlib.import_module(f"ext_tensor{suffix}"), {}
    for name in module.__all__:
        value = getattr(module, name)
        if not inspect.ismodule(value):
            found[f"et{suffix}.{name}"] = value
        if inspect.isclass(value):
            found |= members_of(value)
    return found


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters if each.name != "self"]


def needs_signature(value):
    """A class needs one only if users construct it, and its constructor is not inherited."""
    if inspect.isclass(value):
        return hasattr(value, "forward") and "__init__" in vars(value)
    return callable(value)


@pytest.mark.parametrize("suffix", MODULES, ids="ext_tensor{}".format)
def test_each_public_name_is_listed_with_its_real_signature(suffix):
    shown, public = dict(ROWS), public_objects(suffix)
    assert sorted(public.keys() - shown.keys()) == []
    for name, value in public.items():
        assert bool(shown[name]) == needs_signature(value), name
        if shown[name]:
            as_shown = eval(f"lambda {shown[name][1:-1]}: None")
            assert parameters_of(as_shown) == parameters_of(value), name


def test_nothing_is_listed_twice_or_that_the_package_lacks():
    public = [name for suffix in MODULES for name in public_objects(suffix)]
    assert sorted(name for name, _ in ROWS) == sorted(public)


def options_of(parser):
    return {name for action in parser._actions for name in action.option_strings} - {"-h", "--help"}


def options_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text))


def test_each_command_is_listed_with_its_real_options():
    (commands,) = (
        action.choices
        for action in _cli._parser()._actions
        if isinstance(action, argparse._SubParsersAction)
    )
    rows = dict(re.findall(r"^\| `ext-tensor (\w+)(.*)", PAGE, re.MULTILINE))
    assert rows.keys() == commands.keys()

    for_building = options_in(" ".join(re.findall(r"^\| (`-.*?) \|", PAGE, re.MULTILINE)))
    for name, parser in commands.items():
        shown = options_in(rows[name]) | (for_building if "FILE..." in rows[name] else set())
        assert shown == options_of(parser), name


def test_the_projects_own_environment_variables_are_listed():
    sources = [*ROOT.glob("src/**/*.c"), *ROOT.glob("python/**/*.py")]
    text = "".join(path.read_text() for path in sources)
    used = set(re.findall(r'"(EXT_TENSOR_[A-Z_]+)"', text))
    assert used == set(re.findall(r"^\| `(EXT_TENSOR_\w+)` \|", PAGE, re.MULTILINE)) != set()
