"""An op of a library as a Python function: its signature, its help, and pickling."""

import ast
import copy
import inspect
import math
import pickle
import pydoc

import ext_tensor as et
import pytest
import torch
from support.asserts import refused
from support.processes import run_python


def defaults_of(op):
    return {name: each.default for name, each in inspect.signature(op).parameters.items()}


def test_a_signature_has_inputs_then_attributes_then_out(shipped):
    signature = "(image, corners, pooled_h, pooled_w=1, *, out=None)"
    assert str(inspect.signature(shipped.roi_crop)) == signature


def test_an_op_with_no_output_has_no_out(shipped):
    assert str(inspect.signature(shipped.add_rms_norm)) == "(x, residual, weight=None, eps=1e-06)"


def test_odd_defaults_come_through_as_their_values(probes):
    assert defaults_of(probes.echo) == {
        "flag": True,
        "n": -(2**63),
        "limit": math.inf,
        "label": 'é, "=\\)',
        "dtype": "bfloat16",
        "mode": "average",
        "bounds": [-math.inf, 1.0],
        "words": ["a", "", "b]"],
        "modes": [],
        "flags": [],
        "out": None,
    }


def test_passing_the_defaults_is_the_same_as_leaving_them_out(probes):
    given, left_out = probes.echo(**defaults_of(probes.echo)), probes.echo()
    assert torch.equal(torch.from_dlpack(given), torch.from_dlpack(left_out))


def test_a_required_argument_after_a_default_goes_by_keyword(probes):
    signature = "(bias=None, *, x, fill=nan, count, out=None)"
    assert str(inspect.signature(probes.late_required)) == signature
    assert probes.late_required(x=torch.zeros(2), count=3).shape == (2, 3)
    with refused(TypeError, "late_required: the argument count is missing"):
        probes.late_required(x=torch.zeros(2))


def test_a_docstring_is_the_doc_and_then_the_declaration(shipped):
    assert shipped.add_rms_norm.__doc__.splitlines() == [
        "Adds x to residual, and leaves the normalised sum in x.",
        "",
        "Inputs: x: mut T[..., H], residual: mut T[..., H], weight: optional T[H]",
        "Attributes: eps: float = 1e-6",
        "Types: T: float16 | bfloat16 | float32",
    ]
    assert shipped.silu_and_mul.__doc__.startswith("Inputs: ")


def test_a_doc_may_be_in_any_encoding(probes):
    assert "naïve" in probes.echo.__doc__
    assert "Latin-1: caf\N{REPLACEMENT CHARACTER}." in probes.late_required.__doc__


def test_help_on_a_library_shows_each_op_with_its_signature(shipped):
    text = pydoc.render_doc(shipped, renderer=pydoc.plaintext)
    assert "chunk(x, count, *, out=None)" in text
    assert "Writes each token's key and value to its position." in text


def test_a_library_lists_its_ops(shipped):
    assert "kv_write" in dir(shipped)
    assert all(word in repr(shipped) for word in ("shipped", shipped.path, "kv_write"))
    with refused(AttributeError, "the library shipped has no op 'kv_wirte'", "kv_write"):
        shipped.kv_wirte()


def test_a_stub_is_python_that_names_no_module(probes):
    for op in probes._declarations.values():
        nodes = ast.walk(ast.parse(op.stub()))
        assert not any(isinstance(node, ast.Attribute) for node in nodes), op.stub()
    assert probes._declarations["fill_wanted"].stub().endswith("-> tuple[Any, list[Any], Any]: ...")


@pytest.mark.parametrize("protocol", [0, 2, pickle.HIGHEST_PROTOCOL])
def test_an_op_and_a_library_pickle_as_themselves(shipped, protocol):
    for thing in (shipped, shipped.chunk, et.ops.prelu):
        assert pickle.loads(pickle.dumps(thing, protocol)) is thing
        assert copy.deepcopy(thing) is thing


def test_a_pickled_library_loads_in_a_new_process_and_brings_its_ops(probes):
    pickled = pickle.dumps((probes, probes.windows))
    code = f"""
import pickle
library, op = pickle.loads({pickled!r})
import ext_tensor as et
print(library.name, op(et.empty((3, 4))).shape)
"""
    assert run_python(code) == "probes (1, 2, 9)"
