"""What holds for every built-in op: its signature, how it takes arguments, and the rules of
`out=`."""

import inspect
import pickle

import ext_tensor as et
import numpy as np
import pytest
import torch
from ext_tensor import ops
from support.asserts import assert_same, refused
from support.reference import FNS

SIGNATURES = {
    "cast": "x, dtype",
    **{f"elementwise_{fn}": "x, y, axis=-1" for fn in FNS},
    "quantized_elementwise": "x, y, fn, x_scale, y_scale, out_scale, axis=-1",
    "prelu": "x, alpha, mode='all', data_format='NCHW'",
    "sequence_pool": "x, offsets, pool_type='average', pad_value=0.0",
    "sequence_pool_concat": "xs, offsets, pool_types, pad_value=0.0",
    "emb_layernorm": "ids, tables, scale, bias, eps=1e-05",
    "embedding_pool": "ids, offsets, tables, weights=None, *, pool_types, table_of=[], "
    "pad_value=0.0",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_an_op_has_a_name_a_signature_and_a_doc(name):
    op = getattr(ops, name)
    assert op.__name__ == name
    star = "" if "*" in SIGNATURES[name] else " *,"
    assert str(inspect.signature(op)) == f"({SIGNATURES[name]},{star} out=None)"
    assert op.__doc__.strip()


@pytest.mark.parametrize("name", SIGNATURES)
def test_an_op_pickles_by_name(name):
    op = getattr(ops, name)
    assert pickle.loads(pickle.dumps(op)) is op


def test_arguments_go_by_position_or_by_name_in_any_order():
    x, y = torch.zeros(2, 3), torch.tensor([1.0, 2])
    want = [[-1] * 3, [-2] * 3]
    assert ops.elementwise_sub(x, y, 0).tolist() == want
    assert ops.elementwise_sub(axis=0, out=None, y=y, x=x).tolist() == want


def test_a_choice_takes_any_letter_case():
    x, offsets = torch.tensor([1.0, 3]), torch.tensor([0, 2])
    assert [ops.sequence_pool(x, offsets, k).item() for k in ("SUM", "Mean", "mAx")] == [4, 2, 3]


def test_a_tuple_serves_as_a_list():
    x, offsets = torch.tensor([1.0, 3]), torch.tensor([0, 2])
    assert ops.sequence_pool_concat((x, x), (offsets, offsets), ("min", "max")).tolist() == [[1, 3]]


X, OFFSETS = torch.ones(2), torch.tensor([0, 2])


@pytest.mark.parametrize(
    ("name", "arguments", "keywords", "words"),
    [
        ("prelu", [X], {}, ["alpha", "missing"]),
        ("prelu", [X, X], {"slope": 1}, ["slope"]),
        ("prelu", [X, X], {"alpha": X}, ["alpha", "twice"]),
        ("prelu", [X, X, "all", "NCHW", 1], {}, ["5", "4"]),
        ("prelu", [X, "0.25"], {}, ["alpha"]),
        ("prelu", [X, None], {}, ["alpha"]),
        ("prelu", [[X], X], {}, ["x", "list"]),
        ("prelu", [X, X], {"mode": 1}, ["mode"]),
        ("elementwise_add", [X, X], {"axis": 1.5}, ["axis", "int"]),
        ("elementwise_add", [X, X], {"out": 3}, ["out"]),
        ("sequence_pool", [1.0, OFFSETS], {}, ["x", "tensor"]),
        ("sequence_pool", [X, OFFSETS], {"pad_value": "0"}, ["pad_value"]),
        ("sequence_pool_concat", [X, [OFFSETS], ["sum"]], {}, ["xs", "list"]),
        ("sequence_pool_concat", [[X], [OFFSETS], "sum"], {}, ["pool_types", "list"]),
        ("sequence_pool_concat", [[X, None], [OFFSETS] * 2, ["sum"] * 2], {}, ["xs[1]"]),
    ],
)
def test_an_argument_of_the_wrong_kind_or_name_is_named(name, arguments, keywords, words):
    with refused(TypeError, name, *words):
        getattr(ops, name)(*arguments, **keywords)


@pytest.mark.parametrize("wrap", [lambda x: x, torch.from_numpy, et.from_dlpack])
def test_out_is_written_and_returned(wrap):
    memory = np.zeros(3)
    out = wrap(memory)
    assert ops.elementwise_add(np.arange(3.0), 1, out=out) is out
    assert memory.tolist() == [1, 2, 3]


def test_out_may_be_either_input_or_both(device):
    x, y = torch.tensor([5.0, 7], device=device), torch.tensor([1.0, 2], device=device)
    assert ops.elementwise_sub(x, y, out=x).tolist() == [4, 5]
    assert ops.elementwise_sub(x, y, out=y).tolist() == [3, 3]
    assert ops.elementwise_mul(x, x, out=x).tolist() == [16, 25]


def test_out_may_share_a_buffer_with_an_input_that_it_does_not_touch(device):
    grid = torch.arange(8.0, device=device).reshape(2, 4)
    ops.elementwise_add(grid[:, :2], 10, out=grid[:, 2:])
    assert_same(grid, [[0, 1, 10, 11], [4, 5, 14, 15]])
    ops.elementwise_add(grid[:, ::2], 1, out=grid[:, 1::2])
    assert_same(grid, [[0, 1, 10, 11], [4, 5, 14, 15]])


@pytest.mark.parametrize(
    "views",
    [
        pytest.param(lambda g: (g[:3], g[1:]), id="shifted"),
        pytest.param(lambda g: (g.t(), g), id="transposed"),
        pytest.param(lambda g: (g[0], g), id="broadcast"),
        pytest.param(lambda g: (g[:, :3], g[:, 1:]), id="columns"),
    ],
)
def test_any_other_overlap_is_refused_before_a_write(views, device):
    grid = torch.arange(16.0, device=device).reshape(4, 4)
    y, out = views(grid)
    with refused(ValueError, "elementwise_add", "out overlaps y"):
        ops.elementwise_add(torch.ones_like(out), y, out=out)
    assert grid.flatten().tolist() == list(range(16))


def test_only_a_pointwise_op_may_overwrite_its_input(device):
    x = torch.ones(2, 3, device=device)
    with refused(ValueError, "sequence_pool", "out overlaps x"):
        ops.sequence_pool(x, torch.arange(3, device=device), out=x)


def test_an_out_that_overlaps_itself_is_refused(device):
    x = torch.ones(2, 3, device=device)
    with refused(ValueError, "elementwise_add", "out overlaps itself"):
        ops.elementwise_add(x, x, out=torch.ones(3, device=device).expand(2, 3))


def test_out_must_have_the_shape_and_dtype_of_the_result():
    x = torch.ones(2, 3)
    with refused(ValueError, "elementwise_add", "out", "[3, 2]", "[2, 3]"):
        ops.elementwise_add(x, x, out=torch.ones(3, 2))
    with refused(TypeError, "elementwise_add", "out", "float64", "float32"):
        ops.elementwise_add(x, x, out=x.double())


def test_a_read_only_out_is_refused():
    frozen = np.ones(3)
    frozen.flags.writeable = False
    for out in (frozen, et.from_dlpack(frozen)):
        with refused(BufferError, "elementwise_add", "out", "read-only"):
            ops.elementwise_add(frozen, frozen, out=out)
    assert frozen.tolist() == [1, 1, 1]


@pytest.mark.gpu
def test_tensors_on_two_places_are_named():
    here, there = torch.ones(2), torch.ones(2, device="cuda")
    with refused(ValueError, "elementwise_add", "y is on cuda:0", "x is on cpu"):
        ops.elementwise_add(here, there)
    with refused(ValueError, "elementwise_add", "out is on cpu", "cuda:0"):
        ops.elementwise_add(there, there, out=here)
    with refused(ValueError, "sequence_pool", "offsets is on cpu", "x is on cuda:0"):
        ops.sequence_pool(there, torch.tensor([0, 2]))
