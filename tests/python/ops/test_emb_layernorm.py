"""emb_layernorm against a float64 reference: widths, table counts, layouts, and bad ids and
shapes."""

from math import inf, nan

import numpy as np
import pytest
import torch
from ext_tensor import ops
from support import reference
from support.asserts import assert_same, assert_within, refused
from support.layouts import LAYOUTS
from support.reference import FLOATS, HALVES
from support.tensors import LaidOut, blank, dtype_of, randn, tensor_of, to

FULL_GPU_WIDTHS = [
    7,
    22,
    64,
    89,
    125,
    126,
    333,
    384,
    501,
    510,
    601,
    766,
    769,
    1022,
    1024,
    2501,
    8192,
]


def make(hidden, dtype="float32", shapes=((2, 5),) * 3):
    tables = [randn((7 + k % 5, hidden), dtype) for k in range(len(shapes))]
    ids = [
        torch.randint(len(table), shape, dtype=(torch.int64, torch.int32)[k % 2])
        for k, (table, shape) in enumerate(zip(tables, shapes, strict=True))
    ]
    return [ids, tables, randn(hidden, dtype), randn(hidden, dtype)]


def assert_normalised(got, inputs, **attributes):
    """The error of the computing type, and one rounding to the result's."""
    dtype = dtype_of(inputs[1][0])
    want = reference.emb_layernorm(*inputs, **attributes)
    computing = 1e-13 if dtype == "float64" else 1e-5
    bound = computing * (1 + np.abs(want)) + reference.ulp(want, dtype) / 2
    assert_within(got, want, bound, dtype, note=want.shape)


def check(inputs, device, **attributes):
    assert_normalised(ops.emb_layernorm(*to(device, *inputs), **attributes), inputs, **attributes)


@pytest.mark.parametrize("dtype", FLOATS)
def test_any_hidden_size_works(dtype, device):
    small = [1, 2, 3, 8, 15, 16, 17, 33, 64, 127, 256, 384, 768, 769, 1024, 1032]
    for hidden in [*small, 2048, 2050, 4096, 4099, 8192, 8200, 16384, 19999, 20000]:
        check(make(hidden, dtype), device)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 8, 9, 32, 33, 64])
@pytest.mark.parametrize(("dtype", "hidden"), [("float32", 77), ("float16", 384)])
def test_from_1_to_64_tables_are_summed(dtype, hidden, count, device):
    check(make(hidden, dtype, [(13,)] * count), device)


@pytest.mark.parametrize(("tokens", "hidden"), [((7, 1001), 24), ((3, 1401), 772)])
def test_many_tokens_each_get_their_own_rows(tokens, hidden, device):
    check(make(hidden, shapes=[tokens, (1, tokens[1])]), device)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_full_gpu_works_at_any_hidden_size(dtype):
    """Only with this many tokens does a thread take several."""
    for hidden in FULL_GPU_WIDTHS:
        ids, tables, scale, bias = to("cuda", *make(hidden, dtype, [(35,)] * 3))
        repeats = 2**23 // (35 * hidden)
        got = ops.emb_layernorm([each.expand(repeats, 35) for each in ids], tables, scale, bias)
        assert torch.equal(got, got[:1].expand_as(got)), hidden
        assert_normalised(got[0], to("cpu", ids, tables, scale, bias))


@pytest.mark.parametrize(("tokens", "hidden"), [((61, 333), 301), ((900, 333), 64)])
def test_a_large_batch_gets_the_rows_of_a_large_table(tokens, hidden, device):
    inputs = make(hidden, shapes=[(5, tokens[1])] * 2)
    inputs[1][1] = randn((2**24 // (3 * hidden), hidden))
    inputs[0][1] = torch.randint(len(inputs[1][1]), (5, tokens[1]))
    ids, *rest = to(device, *inputs)
    picks = torch.arange(tokens[0], device=device) % 5
    got = ops.emb_layernorm([each[picks] for each in ids], *rest)
    assert torch.equal(got, got[picks])
    assert_normalised(got[:5], inputs)


@pytest.mark.parametrize("dtype", [*HALVES, "float64"])
@pytest.mark.parametrize("hidden", [37, 768, 9000])
def test_scale_and_bias_may_each_be_float32(dtype, hidden, device):
    ids, tables, scale, bias = make(hidden, dtype)
    wide = randn(hidden)
    for pair in [(wide, bias), (scale, wide), (wide, randn(hidden))]:
        check([ids, tables, *pair], device)


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 5), (1, 5), (3, 1)],
        [(1, 5), (3, 1)],
        [(5,), (3, 5)],
        [(1,), (6,)],
        [(3, 1)],
        [(0,)],
        [(0, 5), (1, 5)],
        [(3, 0)],
    ],
    ids=str,
)
def test_ids_broadcast(shapes, device):
    check(make(20, shapes=shapes), device)


def test_a_trailing_one_on_ids_of_rank_three_is_dropped(device):
    inputs = make(20, shapes=[(3, 5), (1, 5), (3, 5)])
    ids = [inputs[0][0][..., None], inputs[0][1][..., None], inputs[0][2]]
    assert_normalised(ops.emb_layernorm(*to(device, ids, *inputs[1:])), inputs)


def test_ids_may_be_expanded(device):
    inputs = make(20, shapes=[(3, 5), (1, 5), (1, 1)])
    ids, *rest = to(device, *inputs)
    assert_normalised(ops.emb_layernorm([i.expand(3, 5) for i in ids], *rest), inputs)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_any_one_argument_may_have_any_layout(dtype, layout, device):
    inputs = make(64, dtype)
    for position, given in enumerate(inputs):
        arguments = to(device, *inputs)
        if isinstance(given, list):
            arguments[position][1] = LaidOut(given[1], layout, device)
        else:
            arguments[position] = LaidOut(given, layout, device)
        assert_normalised(ops.emb_layernorm(*arguments), inputs)
    out = blank((2, 5, 64), dtype, layout, device)
    ops.emb_layernorm(*to(device, *inputs), out=out)
    assert_normalised(out, inputs)


@pytest.mark.parametrize("eps", [0, 1e-12, 0.5])
def test_eps_is_added_to_the_variance(eps, device):
    check(make(40), device, eps=eps)


@pytest.mark.parametrize("repeats", [1, 16])
def test_a_large_mean_does_not_swamp_the_variance(repeats, device):
    table = (40_000 + torch.arange(4.0)).repeat(1, repeats)
    inputs = [[torch.tensor([0])], [table], torch.ones(4 * repeats), torch.zeros(4 * repeats)]
    want = np.tile(np.array([[-1.5, -0.5, 0.5, 1.5]]) / np.sqrt(1.25 + 1e-5), repeats)
    assert_within(ops.emb_layernorm(*to(device, *inputs)), want, 1e-5, "float32")


def test_an_eps_too_small_for_float16_still_keeps_zeros_finite(device):
    inputs = [[torch.tensor([0])], [torch.zeros(1, 10).half()], torch.ones(10), torch.ones(10)]
    assert_same(ops.emb_layernorm(*to(device, *inputs), eps=1e-12), np.ones((1, 10)), "float16")


def test_rows_may_sum_past_the_range_of_float16(device):
    ids, _, scale, bias = make(4, "float16")
    table = tensor_of([[60000, 30000, -60000, 0]] * 12, "float16")
    check([ids, [table] * 3, scale, bias], device)


def test_a_nan_in_a_table_reaches_only_the_tokens_that_use_it(device):
    _, tables, scale, bias = make(33, shapes=[(1,)])
    tables[0][2, 32] = nan
    check([[torch.arange(7)], tables, scale, bias], device)


@pytest.mark.parametrize(
    ("index", "bad"),
    [("int32", -2), ("int32", 5), ("int64", -1), ("int64", 5), ("int64", 2**32), ("int64", 2**62)],
)
@pytest.mark.parametrize("hidden", [8, 5001])
def test_an_id_out_of_range_is_named_and_work_goes_on(hidden, index, bad, device):
    inputs = make(hidden, shapes=[(4, 20)] * 2)
    inputs[1][1], inputs[0][1] = randn((5, hidden)), tensor_of(np.full((4, 20), 4), index)
    inputs[0][1][3, 17] = bad
    with refused(IndexError, "emb_layernorm", "ids[1]", str(bad), "(3, 17)", "tables[1]", "5 rows"):
        ops.emb_layernorm(*to(device, *inputs))
    inputs[0][1][3, 17] = 0
    check(inputs, device)


def test_of_several_bad_ids_the_cpu_names_the_first_token_s():
    inputs = make(8, shapes=[(40,)] * 2)
    inputs[0][0][9], inputs[0][1][5] = 99, 88
    with refused(IndexError, "ids[1] holds 88 at 5"):
        ops.emb_layernorm(*inputs)


def test_no_id_fits_an_empty_table(device):
    inputs = [[torch.tensor([0])], [torch.ones(0, 4)], torch.ones(4), torch.ones(4)]
    with refused(IndexError, "emb_layernorm", "ids[0]", "0 rows"):
        ops.emb_layernorm(*to(device, *inputs))


@pytest.mark.parametrize("count", [0, 65])
def test_the_lists_hold_from_1_to_64_entries(count):
    with refused(ValueError, "emb_layernorm", "ids", f"{count} entries", "64"):
        ops.emb_layernorm(*make(4, shapes=[(2,)] * count))


@pytest.mark.parametrize("shapes", [[()], [(2, 3, 2)], [(2, 3, 1, 1)], [(2, 3), (2, 4)]], ids=str)
def test_ids_of_the_wrong_shape_are_named(shapes):
    with refused(ValueError, "emb_layernorm", "ids[0]", *(str(list(shape)) for shape in shapes)):
        ops.emb_layernorm(*make(4, shapes=shapes))


@pytest.mark.parametrize("eps", [-1, inf, nan])
def test_eps_must_be_finite_and_not_negative(eps):
    with refused(ValueError, "emb_layernorm", f"eps is {eps}"):
        ops.emb_layernorm(*make(4), eps=eps)


def test_arguments_that_disagree_are_named():
    ids, tables, scale, bias = make(6, shapes=[(3,)] * 2)
    with refused(ValueError, "emb_layernorm", "tables", "1", "2"):
        ops.emb_layernorm(ids, tables[:1], scale, bias)
    with refused(ValueError, "emb_layernorm", "tables[1]", "[8, 5]", "6"):
        ops.emb_layernorm(ids, [tables[0], tables[1][:, :5]], scale, bias)
    with refused(ValueError, "emb_layernorm", "bias", "[5]", "6"):
        ops.emb_layernorm(ids, tables, scale, bias[:5])
    with refused(TypeError, "emb_layernorm", "tables[1] is float16", "float32"):
        ops.emb_layernorm(ids, [tables[0], tables[1].half()], scale, bias)
    with refused(TypeError, "emb_layernorm", "scale is float64"):
        ops.emb_layernorm(ids, tables, scale.double(), bias)
    with refused(TypeError, "emb_layernorm", "ids[1] is int16"):
        ops.emb_layernorm([ids[0], ids[1].short()], tables, scale, bias)
