"""The gradient ops of sequence_pool and sequence_pool_concat against NumPy, with ties, NaN and bad
offsets."""

from itertools import pairwise
from math import inf, nan

import ext_tensor as et
import numpy as np
import pytest
import torch
from ext_tensor import ops
from support import reference
from support.asserts import assert_same, assert_within, refused
from support.layouts import LAYOUTS
from support.reference import DIVISORS, FLOATS, HALVES, PICKED_ROWS, POOLS
from support.tensors import (
    LaidOut,
    blank,
    columns_of_wider,
    dtype_of,
    mixed_lengths,
    offsets_of,
    randn,
    tensor_of,
    to,
    unwritten_like,
    values_of,
)

KINDS = list(POOLS)


def flat(x):
    return x.reshape(len(x), x.shape[1:].numel())


def expected(x, lengths, y_grad, kind):
    """The gradient and its allowed error, which only a root and a division have."""
    values, gradients = values_of(flat(x)), values_of(flat(y_grad))
    want, columns = np.zeros_like(values), np.arange(values.shape[1])
    for gradient, (begin, end) in zip(gradients, pairwise(np.cumsum([0, *lengths])), strict=True):
        if begin < end and kind in DIVISORS:
            want[begin:end] = gradient / DIVISORS[kind](end - begin)
        elif begin < end:
            want[begin:end][PICKED_ROWS[kind](values[begin:end]), columns] = gradient
    want = want.reshape(x.shape)
    if kind not in ("average", "sqrt"):
        return want, 0
    eps = np.finfo(np.float64 if dtype_of(x) == "float64" else np.float32).eps
    return want, eps * np.abs(want) + reference.ulp(want, dtype_of(x)) / 2


def check(x, lengths, device, kinds=KINDS, index="int64", y_grad=None):
    if y_grad is None:
        y_grad = randn((len(lengths), *x.shape[1:]), dtype_of(x))
    inputs = to(device, x, offsets_of(lengths, index), y_grad)
    for kind in kinds:
        got = ops.sequence_pool_grad(*inputs, pool_type=kind, out=unwritten_like(x, device))
        assert_within(got, *expected(x, lengths, y_grad, kind), dtype_of(x), note=(kind, x.shape))


def check_concat(xs, lengths, kinds, device, unwanted=()):
    offsets = [offsets_of(n, ("int32", "int64")[i % 2]) for i, n in enumerate(lengths)]
    widths = [flat(x).shape[1] for x in xs]
    y_grad = randn((len(lengths[0]), sum(widths)), dtype_of(xs[0]))
    out = [False if i in unwanted else unwritten_like(x, device) for i, x in enumerate(xs)]
    got = ops.sequence_pool_concat_grad(*to(device, xs, offsets, y_grad), kinds, out=out)
    assert len(got) == len(xs)
    for i, part in enumerate(y_grad.split(widths, dim=1)):
        if i in unwanted:
            assert got[i] is None
        else:
            assert_within(got[i], *expected(xs[i], lengths[i], part, kinds[i]), note=(i, kinds[i]))


def few_values(shape, dtype="float32"):
    """Whole numbers, so that the greatest and the least mostly come several times."""
    return randn(shape, dtype).round()


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_pool_type_has_a_gradient_at_any_width(dtype, device):
    lengths = [0, 1, 2, 0, 0, 3, 9, 17, 0]
    for width in (1, 2, 3, 4, 7, 8, 11, 16, 17, 32, 33, 64, 115, 128, 257, 384, 1025, 4096):
        check(randn((sum(lengths), width), dtype), lengths, device)


@pytest.mark.parametrize(
    ("dtype", "width", "index"),
    [
        ("float32", 1, "int32"),
        ("float32", 12, "int64"),
        ("bfloat16", 40, "int32"),
        ("float64", 5, "int64"),
    ],
)
def test_lengths_around_the_sizes_of_blocks_lose_no_row(dtype, width, index, device):
    lengths = [size + step for size in (32, 256, 1024, 4096) for step in (0, -1, 1)] + [0, 16385, 1]
    check(randn((sum(lengths), width), dtype), lengths, device, index=index)


@pytest.mark.parametrize("length", [1, 64, 256, 512])
def test_sequences_may_end_just_where_blocks_do(length, device):
    check(few_values((1024, 68)), [length] * (1024 // length), device, ["average", "max", "last"])


@pytest.mark.parametrize(
    ("dtype", "rows", "width"),
    [
        ("float32", 200_003, 1),
        ("float16", 50_001, 8),
        ("float64", 4001, 131),
        ("float32", 1100, 1028),
    ],
)
def test_one_giant_sequence_may_stand_alone_or_among_short_ones(dtype, rows, width, device):
    x = randn((rows, width), dtype)
    check(x, [rows], device, ["sum", "max", "first"])
    check(x, [2, 0, rows - 5, 0, 3], device, ["average", "min", "last"])


@pytest.mark.parametrize(("dtype", "width"), [("float32", 11), ("float16", 16), ("float32", 64)])
def test_lengths_may_be_heavily_skewed(dtype, width, device):
    lengths = (np.random.default_rng(0).zipf(1.7, 1000).clip(max=5000) - 1).tolist()
    check(few_values((sum(lengths), width), dtype), lengths, device, ["sqrt", "max", "first"])


def test_most_sequences_may_be_empty(device):
    lengths = [n for gap in (255, 256, 0, 3000, 511, 1, 700) for n in [0] * gap + [3, 40]]
    check(randn((sum(lengths), 8)), lengths + [0] * 600, device)


@pytest.mark.parametrize("trailing", [(), (3, 5), (2, 1, 4), (0,)])
def test_the_trailing_dims_are_kept(trailing, device):
    check(randn((9, *trailing)), [4, 0, 5], device)


@pytest.mark.parametrize("lengths", [[], [0], [0] * 3000], ids=len)
def test_there_may_be_no_rows_or_no_sequences(lengths, device):
    check(randn((0, 5)), lengths, device, ["sum", "max", "last"])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "width"), [("float16", 24), ("float32", 24), ("float32", 3)])
def test_every_tensor_may_have_any_layout(dtype, width, layout, device):
    lengths = [3, 0, 600, 1]
    x, y_grad = randn((sum(lengths), width), dtype), randn((4, width), dtype)
    inputs = [LaidOut(each, layout, device) for each in (x, offsets_of(lengths), y_grad)]
    for kind in ("sum", "max", "last"):
        out = blank(x.shape, dtype, layout, device)
        ops.sequence_pool_grad(*inputs, kind, out=out)
        assert_within(out, *expected(x, lengths, y_grad, kind), note=kind)


@pytest.mark.parametrize(("before", "after"), [(1, 0), (8, 8), (3, 40)])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_slice_of_columns_has_extremes_of_its_own(dtype, before, after, device):
    lengths = [3, 0, 700, 1, 16, 17]
    for width in (1, 2, 3, 8, 17, 264, 531):
        x, y_grad = randn((sum(lengths), width), dtype), randn((len(lengths), width), dtype)
        inputs = (
            columns_of_wider(x, before, after, device),
            *to(device, offsets_of(lengths), y_grad),
        )
        got = ops.sequence_pool_grad(*inputs, "max", out=unwritten_like(x, device))
        assert_within(got, *expected(x, lengths, y_grad, "max"), note=width)


@pytest.mark.parametrize(("dtype", "width"), [("float16", 1), ("float32", 7), ("bfloat16", 328)])
def test_one_batch_may_hold_every_kind_of_length(dtype, width, device):
    # On a GPU, enough for each block to go through several tiles and windows.
    lengths = mixed_lengths((40_000_000 if device == "cuda" else 400_000) // width).to(device)
    owners, offsets = (
        torch.repeat_interleave(lengths),
        torch.nn.functional.pad(lengths.cumsum(0), (1, 0)),
    )
    x, y_grad = (
        torch.randn(rows, width, device=device).to(getattr(torch, dtype))
        for rows in (len(owners), len(lengths))
    )
    assert torch.equal(ops.sequence_pool_grad(x, offsets, y_grad, "sum"), y_grad[owners])

    def of_each_sequence(values, reduce):
        results, index = values.new_zeros(y_grad.shape), owners[:, None].expand_as(x)
        return results.scatter_reduce(0, index, values, reduce, include_self=False)[owners]

    rows = torch.arange(len(x), device=device)[:, None]
    argmax = of_each_sequence(rows.where(x == of_each_sequence(x.float(), "amax"), len(x)), "amin")
    got = ops.sequence_pool_grad(x, offsets, y_grad, "max", out=unwritten_like(x, device))
    assert torch.equal(got, y_grad[owners].where(rows == argmax, 0))


def test_the_default_is_average_and_y_grad_may_be_one_expanded_number(device):
    x, offsets, one = to(device, torch.ones(5, 1), torch.tensor([0, 4, 4, 5]), torch.ones(()))
    assert_same(ops.sequence_pool_grad(x, offsets, one.expand(3, 1)), [[0.25]] * 4 + [[1]])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("length", "width"), [(5, 19), (130, 16), (4500, 19), (4500, 24)])
def test_the_first_extreme_or_the_first_nan_takes_the_gradient(dtype, length, width, device):
    x = few_values((2 * length, width), dtype)
    for column, row in enumerate([0, length // 2, length - 1]):
        x[length + row :: 2, column] = nan
        x[length + row, 3 + column] = inf
        x[length + row, 6 + column] = -inf
    x[length, 1] = inf
    x[:, 9], x[:, 10], x[:, 11], x[:, 12] = -inf, inf, nan, 0.0
    x[::2, 12] = -0.0
    check(x, [length] * 2, device, ["max", "min"])


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize("width", [1, 2, 3, 8])
def test_the_first_extreme_takes_it_among_rows_that_share_a_vector(dtype, width, device):
    lengths = [*range(40), 700] * 3
    values = np.random.default_rng(0).choice(
        [-inf, -0.0, 0.0, 1, inf, nan], (sum(lengths), width), p=[0.5, 0.2, 0.2, 0.04, 0.03, 0.03]
    )
    check(tensor_of(values, dtype), lengths, device, ["max", "min"])


def test_a_gradient_that_is_not_finite_reaches_only_its_own_rows(device):
    y_grad = torch.tensor([[nan, inf, -inf, 1]] * 3)
    check(randn((3003, 4)), [3, 0, 3000], device, y_grad=y_grad)


@pytest.mark.parametrize("dtype", HALVES)
def test_halves_are_divided_in_float32_and_rounded_once(dtype, device):
    rows = 70_001  # which float16 can't hold, and bfloat16 would round
    x, y_grad = torch.zeros(rows, 8), randn((1, 8), dtype) * 4096
    got = ops.sequence_pool_grad(*to(device, x.to(y_grad.dtype), offsets_of([rows]), y_grad))
    assert_same(got, (y_grad.float() / rows).to(y_grad.dtype).expand(rows, 8), dtype)


@pytest.mark.parametrize("kind", [*DIVISORS, "first", "last"])
def test_only_max_and_min_read_x(kind, device):
    x, y_grad = randn((7, 3)), randn((2, 3))
    stand_in = torch.full((), nan, device=device).expand(7, 3)
    got = ops.sequence_pool_grad(stand_in, *to(device, offsets_of([3, 4]), y_grad), kind)
    assert_within(got, *expected(x, [3, 4], y_grad, kind))

    offsets, both = to(device, offsets_of([3, 4]), y_grad.repeat(1, 2))
    got = ops.sequence_pool_concat_grad(
        [stand_in, x.to(device)], [offsets] * 2, both, [kind, "max"]
    )
    for each, its_kind in zip(got, [kind, "max"], strict=True):
        assert_within(each, *expected(x, [3, 4], y_grad, its_kind))


@pytest.mark.parametrize("kind", ["sqrt", "max", "last"])
@pytest.mark.parametrize("width", [3, 40])
def test_every_call_and_thread_count_gives_the_same_bits(kind, width, device):
    lengths = [7, 30_000, 0, *range(200)]
    x, y_grad = few_values((sum(lengths), width)), randn((len(lengths), width))
    inputs = to(device, x, offsets_of(lengths), y_grad)
    et.set_num_threads(1)
    first = ops.sequence_pool_grad(*inputs, kind)
    for threads in (1, 2, 5):
        et.set_num_threads(threads)
        assert_same(ops.sequence_pool_grad(*inputs, kind), first, note=threads)


BAD_OFFSETS = [
    ([1, 4], ["1", "must start at 0"]),
    ([1, 2, 1], ["lengths"]),
    ([0, 2], ["2", "4 rows", "last entry"]),
    ([0], ["4 rows"]),
    ([0, 3, 1, 4], ["from 3 to 1"]),
    ([0, 9, 4], ["9"]),
    ([0, -3, 4], ["-3"]),
    ([0, 2, 2**31 - 1], [str(2**31 - 1), "4 rows"]),
]


@pytest.mark.parametrize("index", ["int32", "int64"])
@pytest.mark.parametrize(("offsets", "words"), BAD_OFFSETS)
def test_bad_offsets_are_named_and_on_a_gpu_give_nan(offsets, words, index, device):
    x, y_grad = to(device, torch.ones(4, 3), torch.ones(len(offsets) - 1, 3))
    for kind in ("sum", "max", "first"):
        out = blank((4, 3), "float32", "dense", device)
        with refused(ValueError, "sequence_pool_grad", "offsets", *words):
            ops.sequence_pool_grad(x, tensor_of(offsets, index, device), y_grad, kind, out=out)
        assert_same(out, np.full((4, 3), 111 if device == "cpu" else nan))


@pytest.mark.parametrize("bad", [2**32 + 12_345, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("width", [0, 4])
def test_one_bad_offset_among_many_is_found(bad, width, device):
    x, offsets = torch.ones(20_000, width), torch.arange(20_001)
    offsets[12_345] = bad
    out = unwritten_like(x, device)
    with refused(ValueError, "sequence_pool_grad", "offsets", f" {bad} "):
        ops.sequence_pool_grad(*to(device, x, offsets, x), "max", out=out)
    assert device == "cpu" or out.isnan().all()


def test_a_y_grad_of_the_wrong_shape_or_dtype_is_named():
    x, offsets = torch.ones(4, 3), torch.tensor([0, 4])
    for shape in ([2, 3], [1, 4], [1, 3, 1]):
        with refused(ValueError, "sequence_pool_grad", "y_grad", str(shape)):
            ops.sequence_pool_grad(x, offsets, torch.ones(shape))
    with refused(TypeError, "sequence_pool_grad", "y_grad is float64"):
        ops.sequence_pool_grad(x, offsets, torch.ones(1, 3).double())
    for shape, words in (([1, 5], ["add up to 6"]), ([2, 6], []), ([1, 2, 3], [])):
        with refused(ValueError, "sequence_pool_concat_grad", "y_grad", str(shape), *words):
            ops.sequence_pool_concat_grad([x, x], [offsets] * 2, torch.ones(shape), ["sum", "max"])


@pytest.mark.parametrize(
    ("dtype", "slots"),
    [*((dtype, 64) for dtype in FLOATS), ("float32", 1), ("float16", 300), ("float32", 4096)],
)
def test_concat_splits_y_grad_among_slots_that_differ_in_all_but_dtype(dtype, slots, device):
    trailing = [(11,), (), (8,), (2, 3), (64,), (0,), (1,), (129,)]
    lengths = torch.randint(5, (slots, 3)).tolist()
    xs = [randn((sum(n), *trailing[i % 8]), dtype) for i, n in enumerate(lengths)]
    check_concat(xs, lengths, [KINDS[i % 7] for i in range(slots)], device)


@pytest.mark.parametrize("unwanted", [(), (0, 2), (0, 1, 2, 3), (0, 1, 2, 3, 4)], ids=str)
@pytest.mark.parametrize("widths", [(8, 16, 32, 8, 64), (3, 16, 1, 40, 65)])
def test_concat_mixes_long_short_absent_and_unwanted_slots(widths, unwanted, device):
    lengths = [[9000, 0, 1], [1, 2, 3], [0, 0, 0], [513, 4097, 0], [700, 1, 1300]]
    xs = [randn((sum(n), width)) for n, width in zip(lengths, widths, strict=True)]
    check_concat(xs, lengths, ["min", "sqrt", "sum", "max", "max"], device, unwanted)


def test_concat_names_the_slot_with_bad_offsets_and_spoils_no_other(device):
    xs, offsets = to(device, [torch.ones(4, 3)] * 300, [torch.tensor([0, 1, 4])] * 300)
    offsets[271] = torch.tensor([0, 7, 4], device=device)
    y_grad, out = (
        torch.ones(2, 900, device=device),
        [False, *(unwritten_like(x, device) for x in xs[1:])],
    )
    with refused(ValueError, "sequence_pool_concat_grad", "offsets[271]", "7", "xs[271]"):
        ops.sequence_pool_concat_grad(xs, offsets, y_grad, ["sum"] * 300, out=out)
    if device == "cuda":
        assert out.pop(271).isnan().all()
        assert (torch.stack(out[1:]) == 1).all()


@pytest.mark.gpu
def test_a_captured_gradient_replays_on_new_values_and_offsets():
    kinds, graph = ["average", "max"], torch.cuda.CUDAGraph()
    x, offsets, y_grad = to("cuda", randn((9000, 20)), offsets_of([1, 8999]), randn((2, 40)))
    with torch.cuda.graph(graph):
        alone = ops.sequence_pool_grad(x, offsets, y_grad[:, 20:], "max")
        joined = ops.sequence_pool_concat_grad([x, x], [offsets] * 2, y_grad, kinds)
    for middle in (8999, 0, 4500):
        offsets[1] = middle
        x.copy_(randn(x.shape))
        graph.replay()
        for got, part, kind in zip(joined, y_grad.split(20, dim=1), kinds, strict=True):
            assert_within(got, *expected(x, [middle, 9000 - middle], part, kind))
        assert_same(alone, joined[1])
