"""emb_layernorm_grad against autograd in float64: widths, skewed ids, unwanted gradients, bad
ids."""

from itertools import product

import ext_tensor as et
import numpy as np
import pytest
import torch
from ext_tensor import ops
from support import reference
from support.asserts import assert_same, assert_within, refused
from support.layouts import LAYOUTS
from support.processes import run_python
from support.reference import FLOATS, HALVES
from support.tensors import LaidOut, blank, bytes_of, dtype_of, randn, to


def make(hidden, dtype="float32", shapes=((2, 5),) * 3, rows=None):
    rows = rows or [7 + k % 5 for k in range(len(shapes))]
    ids = [
        torch.randint(count, shape, dtype=(torch.int64, torch.int32)[k % 2])
        for k, (count, shape) in enumerate(zip(rows, shapes, strict=True))
    ]
    tables = [randn((count, hidden), dtype) for count in rows]
    y_grad = randn((*np.broadcast_shapes(*shapes), hidden), dtype)
    return [ids, tables, randn(hidden, dtype), randn(hidden, dtype), y_grad]


def flat(gradients):
    return [*gradients[0], *gradients[1:]]


def expected(ids, tables, scale, bias, y_grad, eps=1e-5):
    """Each gradient by float64 autograd, and the root of the sum of its terms' squared sizes."""
    leaves = [x.detach().double().requires_grad_() for x in (*tables, scale, bias)]
    v = sum(table[i.long()] for i, table in zip(ids, leaves, strict=False))
    centred = v - v.mean(-1, keepdim=True)
    factor = (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
    y = leaves[-2] * centred * factor + leaves[-1]

    y_grad = y_grad.double()
    g_squared = (y_grad * scale).square()
    squares = ((g_squared + g_squared.mean(-1, keepdim=True)) * factor**2).detach()
    sizes = torch.autograd.grad(v, leaves[:-2], squares, retain_graph=True)
    sizes += (y_grad.square().flatten(0, -2).sum(0),) * 2
    return zip(torch.autograd.grad(y, leaves, y_grad), map(torch.sqrt, sizes), strict=True)


def assert_gradients(got, inputs, **attributes):
    """The error of the computing type, and one rounding. A row with no terms is exactly zero."""
    computing = 1e-13 if dtype_of(inputs[4]) == "float64" else 1e-5
    wanted = zip(flat(got), flat(inputs[1:4]), expected(*inputs, **attributes), strict=True)
    for k, (gradient, given, (want, size)) in enumerate(wanted):
        if gradient is not None:
            rounding = reference.ulp(want.numpy(), dtype_of(given)) / 2
            bound = computing * (size + want.abs()).numpy() + rounding
            assert_within(gradient, want, bound, dtype_of(given), note=(k, want.shape))


def check(inputs, device, **attributes):
    got = ops.emb_layernorm_grad(*to(device, *inputs), **attributes)
    assert all(gradient is not None for gradient in flat(got))
    assert_gradients(got, inputs, **attributes)


def blanks(inputs, device, layout="dense"):
    *tables, scale, bias = [blank(x.shape, dtype_of(x), layout, device) for x in flat(inputs[1:4])]
    return tables, scale, bias


@pytest.mark.parametrize("dtype", FLOATS)
def test_any_hidden_size_works(dtype, device):
    for hidden in [1, 2, 3, 8, 15, 16, 17, 33, 64, 127, 384, 768, 769, 1032, 4099, 8200]:
        check(make(hidden, dtype), device)


@pytest.mark.parametrize("count", [1, 2, 4, 5, 9, 33, 64])
@pytest.mark.parametrize(("dtype", "hidden"), [("float64", 3), ("float32", 77), ("float16", 64)])
def test_from_1_to_64_tables_each_get_a_gradient(dtype, hidden, count, device):
    check(make(hidden, dtype, [(300,)] * count), device)


@pytest.mark.parametrize("dtype", [*HALVES, "float64"])
@pytest.mark.parametrize("hidden", [37, 768])
def test_scale_and_bias_may_each_be_float32(dtype, hidden, device):
    ids, tables, scale, bias, y_grad = make(hidden, dtype)
    for pair in [(randn(hidden), bias), (scale, randn(hidden)), (randn(hidden), randn(hidden))]:
        check([ids, tables, *pair, y_grad], device)


SKEWS = {
    "one id": torch.zeros_like,
    "two ids": lambda ids: ids % 2,
    "half padding": lambda ids: ids * (torch.rand(ids.shape) < 0.5),
    "zipf": lambda ids: 4999 // (ids + 1),
    "all distinct": lambda ids: torch.randperm(len(ids)),
    "segments of 256": lambda ids: torch.randperm(len(ids)) // 256,
    "segments of 257": lambda ids: torch.randperm(len(ids)) // 257,
}


@pytest.mark.parametrize("skew", SKEWS.values(), ids=SKEWS)
@pytest.mark.parametrize(("dtype", "hidden"), [("bfloat16", 40), ("float32", 5)])
def test_ids_may_have_any_skew(dtype, hidden, skew, device):
    inputs = make(hidden, dtype, [(4500,)] * 2, rows=[5000, 2])
    inputs[0][0] = skew(inputs[0][0])
    assert_gradients(
        ops.emb_layernorm_grad(*to(device, *inputs), out=blanks(inputs, device)), inputs
    )


@pytest.mark.parametrize(("dtype", "hidden"), [("float16", 37), ("float32", 64)])
def test_a_large_table_s_unpicked_rows_are_cleared(dtype, hidden, device):
    inputs = make(hidden, dtype, [(9000,)], rows=[2**23 // (hidden * 2) + 1])
    assert_gradients(
        ops.emb_layernorm_grad(*to(device, *inputs), out=blanks(inputs, device)), inputs
    )


def test_long_segments_may_lie_within_a_chunk(device):
    check(make(3, shapes=[(150_000,)] * 4, rows=[400, 2, 1, 70_000]), device)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_full_gpu_works_at_any_hidden_size(dtype):
    for hidden in [89, 125, 126, 333, 501, 510, 601, 766, 768, 769, 1022, 1024, 2501, 20000]:
        inputs = make(hidden, dtype, [(35,)] * 3, rows=[40, 9, 2])
        ids, tables, scale, bias, y_grad = to("cuda", *inputs)
        repeats = min(2**24 >> (35 * hidden).bit_length(), 512)  # a power of two scales exactly
        ids = [each.expand(repeats, 35) for each in ids]
        got = ops.emb_layernorm_grad(ids, tables, scale, bias, y_grad.expand(repeats, -1, -1))
        assert_gradients(got, [*inputs[:4], inputs[4] * repeats])


@pytest.mark.parametrize("tokens", [1, 7, 8, 9, 255, 256, 257, 512, 513])
def test_a_segment_of_equal_ids_may_end_anywhere_in_a_chunk(tokens, device):
    check(make(12, shapes=[(tokens,)] * 3, rows=[1, 2, 40]), device)


def test_the_error_of_a_long_sum_does_not_grow(device):
    ids, tables, scale, bias, y_grad = make(4, shapes=[(1,)], rows=[1])
    count = 300_000
    got = ops.emb_layernorm_grad(
        *to(device, [ids[0].expand(count)], tables, scale, bias, y_grad.expand(count, 4))
    )
    for gradient, (want, size) in zip(
        flat(got), expected(ids, tables, scale, bias, y_grad), strict=True
    ):
        assert_within(gradient, count * want, 1e-5 * count * size.numpy())


@pytest.mark.parametrize(
    "shapes",
    [[(3, 5), (1, 5), (3, 1)], [(1, 5), (3, 1)], [(5,), (300, 5)], [(1,), (6,)], [(3, 1)]],
    ids=str,
)
def test_ids_that_broadcast_sum_over_their_tokens(shapes, device):
    check(make(20, shapes=shapes), device)


def test_ids_may_be_expanded_or_have_a_trailing_one(device):
    inputs = make(20, shapes=[(3, 5), (1, 5)])
    (words, positions), *rest = to(device, *inputs)
    got = ops.emb_layernorm_grad([words[..., None], positions.expand(3, 5)], *rest)
    assert_gradients(got, inputs)


def test_a_table_that_is_given_twice_gets_two_gradients(device):
    inputs = make(24, rows=[7, 7, 7])
    inputs[1][2] = inputs[1][0]
    ids, tables, *rest = to(device, *inputs)
    assert_gradients(ops.emb_layernorm_grad(ids, [*tables[:2], tables[0]], *rest), inputs)


@pytest.mark.parametrize("shapes", [[(0,)], [(0, 5), (1, 5)], [(3, 0)]], ids=str)
def test_no_tokens_give_zeros(shapes, device):
    inputs = make(20, "float16", shapes)
    inputs[2] = randn(20)
    got = ops.emb_layernorm_grad(*to(device, *inputs), out=blanks(inputs, device))
    for gradient, given in zip(flat(got), flat(inputs[1:4]), strict=True):
        assert_same(gradient, torch.zeros_like(given))


def test_no_columns_give_empty_gradients(device):
    got = ops.emb_layernorm_grad(*to(device, *make(0, shapes=[(3,)])))
    assert [gradient.shape for gradient in flat(got)] == [(7, 0), (0,), (0,)]


@pytest.mark.parametrize("count", [3, 5])
def test_any_subset_of_the_gradients_may_be_wanted(count, device):
    inputs = make(24, "float16", [(2, 150)] * count, rows=[*[7] * (count - 1), 2])
    arguments = to(device, *inputs)
    for wanted in product([False, True], repeat=5):
        wanted = (False,) * (count - 3) + wanted
        out = [each and x for each, x in zip(wanted, flat(blanks(inputs, device)), strict=True)]
        got = ops.emb_layernorm_grad(*arguments, out=(out[:-2], *out[-2:]))
        assert tuple(gradient is not None for gradient in flat(got)) == wanted
        assert_gradients(got, inputs)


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
        assert_gradients(ops.emb_layernorm_grad(*arguments), inputs)
    out = blanks(inputs, device, layout)
    ops.emb_layernorm_grad(*to(device, *inputs), out=out)
    assert_gradients(out, inputs)


@pytest.mark.parametrize("eps", [0, 0.5])
def test_eps_is_added_to_the_variance(eps, device):
    check(make(40), device, eps=eps)


@pytest.mark.parametrize("hidden", [7, 768])
def test_a_large_mean_does_not_swamp_the_variance(hidden, device):
    inputs = make(hidden, shapes=[(9,)])
    inputs[1][0] += 40_000
    check(inputs, device)


@pytest.mark.parametrize("dtype", FLOATS)
def test_tables_of_one_column_get_exact_zeros(dtype, device):
    inputs = make(1, dtype, [(5000,)] * 2, rows=[1, 3])
    tables_grad, _, _ = ops.emb_layernorm_grad(*to(device, *inputs))
    assert not any(gradient.any() for gradient in tables_grad)


def test_the_bits_do_not_depend_on_the_call_or_the_thread_count(device):
    arguments = to(device, *make(72, shapes=[(20, 500), (1, 500), (20, 500)], rows=[3000, 500, 2]))
    results = set()
    for threads in [1, 2, 3, 7]:
        et.set_num_threads(threads)
        results.add(tuple(map(bytes_of, flat(ops.emb_layernorm_grad(*arguments)))))
    assert len(results) == 1


@pytest.mark.parametrize("bad", [-1, 5, 2**32, 2**62])
@pytest.mark.parametrize("count", [2, 6])
def test_an_id_out_of_range_is_named_and_work_goes_on(count, bad, device):
    inputs = make(8, shapes=[(4, 20)] * count, rows=[5] * count)
    inputs[0][0][3, 17] = bad
    words = "emb_layernorm_grad", "ids[0]", str(bad), "(3, 17)", "tables[0]", "5 rows"
    with refused(IndexError, *words):
        ops.emb_layernorm_grad(*to(device, *inputs))
    inputs[0][0][3, 17] = 0
    check(inputs, device)


def test_no_id_fits_an_empty_table(device):
    inputs = make(4, shapes=[(3,)])
    inputs[1] = [torch.ones(0, 4)]
    with refused(IndexError, "emb_layernorm_grad", "ids[0]", "0 rows"):
        ops.emb_layernorm_grad(*to(device, *inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [[7, 8], [2, 8], [7, 2]], ids=str)
@pytest.mark.parametrize("bad_tokens", [1, 40])
def test_on_the_gpu_a_bad_id_gives_nan_to_what_its_token_reaches(bad_tokens, rows):
    inputs = make(16, shapes=[(100,)] * 2, rows=rows)
    ids, tables, scale, bias, y_grad = inputs
    ids[0][:bad_tokens], ids[1][:bad_tokens] = 7, 1
    out = blanks(inputs, "cuda")
    with refused(IndexError, "ids[0] holds 7"):
        ops.emb_layernorm_grad(*to("cuda", *inputs), out=out)

    others = [[each[bad_tokens:] for each in ids], tables, scale, bias, y_grad[bad_tokens:]]
    wants = [want for want, _ in expected(*others)]
    wants[1][1] = wants[2][:] = np.nan
    wants[3] = y_grad.double().sum(0)
    for gradient, want in zip(flat(out), wants, strict=True):
        assert_within(gradient, want, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [100, 20_000])
def test_a_captured_call_replays_on_new_values(tokens):
    arguments = to("cuda", *make(32, shapes=[(tokens,)] * 2, rows=[900, 2]))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = ops.emb_layernorm_grad(*arguments)
    for _ in range(2):
        inputs = make(32, shapes=[(tokens,)] * 2, rows=[900, 2])
        arguments[0][0].copy_(inputs[0][0])
        arguments[4].copy_(inputs[4])
        graph.replay()
        for gradient, want in zip(flat(got), flat(ops.emb_layernorm_grad(*arguments)), strict=True):
            assert_same(gradient, want)


@pytest.mark.gpu
def test_the_first_call_may_be_captured():
    code = """
import torch, ext_tensor as et
ids, table = torch.arange(20_000, device="cuda") % 3, torch.randn(3, 8, device="cuda")
arguments = [ids], [table], table[0], table[1], torch.randn(20_000, 8, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    got = et.ops.emb_layernorm_grad(*arguments)
graph.replay()
print(torch.equal(got[0][0], et.ops.emb_layernorm_grad(*arguments)[0][0]))
"""
    assert run_python(code) == "True"


@pytest.mark.parametrize("shape", [(10, 4), (2, 1, 4), (5, 2, 4), (1, 2, 5, 4), (4,)], ids=str)
def test_y_grad_must_have_the_shape_of_the_result(shape):
    with refused(ValueError, "emb_layernorm_grad", "y_grad", str(list(shape)), "[2, 5, 4]"):
        ops.emb_layernorm_grad(*make(4)[:4], randn(shape))


def test_ids_and_eps_are_checked_as_in_the_forward_op():
    ids, *rest = make(4)
    with refused(ValueError, "emb_layernorm_grad", "ids[2]", "[2, 4]", "don't broadcast"):
        ops.emb_layernorm_grad([*ids[:2], ids[2][:, :4]], *rest)
    with refused(ValueError, "emb_layernorm_grad", "eps is -1"):
        ops.emb_layernorm_grad(ids, *rest, eps=-1)
