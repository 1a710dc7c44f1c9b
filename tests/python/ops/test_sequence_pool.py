"""sequence_pool and sequence_pool_concat against NumPy: pool types, widths, skewed lengths,
layouts, and bad offsets."""

from math import inf, nan

import numpy as np
import pytest
import torch
from ext_tensor import ops
from support import reference
from support.asserts import assert_same, assert_within, refused
from support.layouts import LAYOUTS
from support.reference import FLOATS, HALVES, POOLS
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
    values_of,
)

KINDS = list(POOLS)
PAD = -1.5


def expected(x, lengths, kind):
    """The result and its allowed error: a few roundings of the terms, and one of the total."""
    dtype, values = dtype_of(x), values_of(x)
    want = reference.pool(values, lengths, kind, PAD)
    if kind not in ("sum", "average", "sqrt"):
        return want, np.zeros_like(want)
    eps = np.finfo(np.float64 if dtype == "float64" else np.float32).eps
    terms = reference.pool(np.abs(values), lengths, kind)
    return want, 4 * eps * terms + reference.ulp(want, dtype) / 2


def check(x, lengths, device, kinds=KINDS, index="int64"):
    inputs = x.to(device), offsets_of(lengths, index, device)
    for kind in kinds:
        got = ops.sequence_pool(*inputs, pool_type=kind, pad_value=PAD)
        assert_within(got, *expected(x, lengths, kind), dtype_of(x), note=(kind, x.shape))


def check_concat(xs, lengths, kinds, device, out=None):
    offsets = [offsets_of(n, ("int32", "int64")[i % 2]) for i, n in enumerate(lengths)]
    got = ops.sequence_pool_concat(*to(device, xs, offsets), kinds, PAD, out=out)
    flat = [x.reshape(len(x), x.shape[1:].numel()) for x in xs]
    wants, bounds = zip(*map(expected, flat, lengths, kinds), strict=True)
    assert_within(got, np.hstack(wants), np.hstack(bounds), dtype_of(xs[0]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_pool_type_works_at_any_width(dtype, device):
    lengths = [0, 1, 2, 0, 0, 3, 9, 17, 0]
    for width in (1, 2, 3, 4, 7, 8, 11, 16, 17, 32, 33, 64, 115, 128, 257, 384, 1030, 4999, 5000):
        check(randn((sum(lengths), width), dtype), lengths, device)


@pytest.mark.parametrize("index", ["int32", "int64"])
@pytest.mark.parametrize(
    ("dtype", "width"), [("float32", 1), ("float32", 12), ("bfloat16", 40), ("float64", 5)]
)
def test_lengths_around_the_sizes_of_blocks_lose_no_row(dtype, width, index, device):
    lengths = [size + step for size in (32, 128, 512, 4096) for step in (-1, 0, 1)] + [0, 8193, 1]
    check(randn((sum(lengths), width), dtype), lengths, device, index=index)


@pytest.mark.parametrize(("rows", "width"), [(200_003, 1), (50_001, 8), (9001, 131), (9001, 132)])
def test_one_giant_sequence_may_stand_alone_or_among_short_ones(rows, width, device):
    x = randn((rows, width))
    check(x, [rows], device)
    check(x, [2, 0, rows - 5, 0, 3], device, ["average", "min", "last"])


@pytest.mark.parametrize(("dtype", "width"), [("float32", 11), ("float16", 16), ("float32", 136)])
def test_lengths_may_be_heavily_skewed(dtype, width, device):
    lengths = (np.random.default_rng(0).zipf(1.7, 1500).clip(max=6000) - 1).tolist()
    check(randn((sum(lengths), width), dtype), lengths, device, ["sum", "sqrt", "max", "first"])


@pytest.mark.parametrize("trailing", [(), (3, 5), (2, 1, 4), (0,)])
def test_the_trailing_dims_are_kept(trailing, device):
    check(randn((9, *trailing)), [4, 0, 5], device)


@pytest.mark.parametrize("lengths", [[], [0], [0] * 3000], ids=len)
def test_there_may_be_no_rows_or_no_sequences(lengths, device):
    check(randn((0, 5)), lengths, device, ["sum", "max", "last"])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_x_offsets_and_out_may_have_any_layout(dtype, layout, device):
    lengths = [3, 0, 600, 1]
    x = randn((sum(lengths), 24), dtype)
    inputs = LaidOut(x, layout, device), LaidOut(offsets_of(lengths), layout, device)
    for kind in ("sum", "max", "last"):
        out = blank((4, 24), dtype, layout, device)
        ops.sequence_pool(*inputs, kind, PAD, out=out)
        assert_within(out, *expected(x, lengths, kind), note=kind)


@pytest.mark.parametrize(("before", "after"), [(1, 0), (8, 8), (3, 40)])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_slice_of_columns_takes_in_none_of_its_neighbours(dtype, before, after, device):
    lengths = [3, 0, 700, 1, 16, 17]
    for width in (1, 2, 3, 8, 17, 264, 531):
        x = randn((sum(lengths), width), dtype)
        inputs = columns_of_wider(x, before, after, device), offsets_of(lengths, device=device)
        for kind in ("average", "max", "last"):
            got = ops.sequence_pool(*inputs, kind, PAD)
            assert_within(got, *expected(x, lengths, kind), note=(kind, width))


@pytest.mark.parametrize(("dtype", "width"), [("float16", 1), ("float32", 7), ("bfloat16", 328)])
def test_one_batch_may_hold_every_kind_of_length(dtype, width, device):
    # On a GPU, enough for each block to go through several tiles and windows.
    lengths = mixed_lengths((40_000_000 if device == "cuda" else 400_000) // width).to(device)
    x = torch.randint(-2, 3, (int(lengths.sum()), width), device=device)  # so that sums are exact
    owners = torch.repeat_interleave(lengths)[:, None].expand_as(x)
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    for kind, theirs in (("sum", "sum"), ("min", "amin")):
        want = x.new_zeros(len(lengths), width).scatter_reduce(
            0, owners, x, theirs, include_self=False
        )
        got = ops.sequence_pool(x.to(getattr(torch, dtype)), offsets, kind)
        assert torch.equal(got, want.to(got.dtype)), kind


def test_an_empty_sequence_gives_the_pad_value(device):
    x, offsets = to(device, torch.arange(5.0)[:, None], torch.tensor([0, 1, 1, 5, 5]))
    assert_same(ops.sequence_pool(x, offsets, "mean", -1), [[0], [-1], [2.5], [-1]])
    assert_same(ops.sequence_pool(x, offsets, "sum", nan), [[0], [nan], [10], [nan]])


def test_the_defaults_are_average_and_a_pad_of_zero(device):
    x, offsets = to(device, torch.tensor([1.0, 2]), torch.tensor([0, 2, 2]))
    assert ops.sequence_pool(x, offsets).tolist() == [1.5, 0]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("length", [3, 130, 4500])
def test_nan_and_infinity_reach_only_their_own_results(dtype, length, device):
    x = randn((3 * length, 19), dtype)
    for column, row in enumerate([0, length // 2, length - 1]):
        x[length + row, [column, 18 - column]] = nan
        x[length + row, 4 + column] = inf
    x[:, 8], x[:, 9] = -inf, inf
    check(x, [length] * 3, device)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize("width", [1, 3, 8])
def test_a_nan_stays_in_its_sequence_among_rows_that_share_a_vector(dtype, width, device):
    lengths = [*range(40)] * 2
    x = randn((sum(lengths), width), dtype)
    x[::37, -1] = nan
    check(x, lengths, device)


@pytest.mark.parametrize(("dtype", "rows"), [("float16", 3000), ("bfloat16", 3008)])
def test_halves_are_summed_in_float32(dtype, rows, device):
    x = tensor_of(np.ones((rows, 115)), dtype, device)
    got = ops.sequence_pool(x, offsets_of([rows], device=device), "sum")
    assert_same(got, np.full((1, 115), rows), dtype)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_sum_past_the_range_of_float16_still_has_an_average(dtype, device):
    x = tensor_of(np.full((1024, 3), 49152.0), dtype, device)
    assert ops.sequence_pool(x, offsets_of([1024], device=device)).tolist() == [[49152] * 3]


@pytest.mark.parametrize("rows", [1000, 100_000, 2_000_000])
def test_the_error_of_a_sum_does_not_grow_with_its_length(rows, device):
    x = torch.full((rows, 2), 0.1, device=device)  # a running total is off by 1% at the end
    want = np.full((1, 2), rows * float(np.float32(0.1)))
    got = ops.sequence_pool(x, offsets_of([rows], device=device), "sum")
    assert_within(got, want, 4e-6 * want)


@pytest.mark.parametrize("index", ["int32", "int64"])
@pytest.mark.parametrize(
    ("offsets", "words"),
    [
        ([1, 4], ["1", "must start at 0"]),
        ([1, 2, 1], ["lengths"]),
        ([0, 2], ["2", "4 rows", "last entry"]),
        ([0], ["4 rows"]),
        ([0, 3, 1, 4], ["from 3 to 1"]),
        ([0, 9, 4], ["9"]),  # on a GPU, either sequence beside a bad entry may report it
        ([0, -3, 4], ["-3"]),
        ([0, 1, 2, 3, 4, 9], ["9 at 5", "4 rows"]),
        ([0, 2, 2**31 - 1], [str(2**31 - 1), "4 rows"]),
    ],
)
def test_bad_offsets_are_named_and_work_goes_on(offsets, words, index, device):
    x = torch.ones(4, 3, device=device)
    for kind in ("sum", "first"):
        with refused(ValueError, "sequence_pool", "offsets", *words):
            ops.sequence_pool(x, tensor_of(offsets, index, device), kind)
    assert ops.sequence_pool(x, offsets_of([4], index, device), "sum").tolist() == [[4, 4, 4]]


@pytest.mark.parametrize("bad", [2**32 + 12_345, 2**63 - 1, -(2**63)])
def test_one_bad_offset_among_many_is_found(bad, device):
    offsets = torch.arange(20_001)
    offsets[12_345] = bad
    with refused(ValueError, "sequence_pool", "offsets", f" {bad} "):
        ops.sequence_pool(*to(device, torch.ones(20_000, 4), offsets))


@pytest.mark.parametrize("offsets", [[0, 9000, 0, 9000], [5, 9000], [0, 20, 30], [0] * 9000])
@pytest.mark.parametrize("width", [16, 128])
def test_offsets_are_checked_wherever_the_work_is_cut(width, offsets, device):
    with refused(ValueError, "sequence_pool", "offsets"):
        ops.sequence_pool(*to(device, torch.ones(9000, width), torch.tensor(offsets)))


def test_offsets_are_checked_even_if_rows_have_no_width(device):
    with refused(ValueError, "sequence_pool", "offsets", "9"):
        ops.sequence_pool(*to(device, torch.ones(4, 0), torch.tensor([0, 9, 4])))


def test_wrong_shapes_dtypes_and_pool_types_are_named():
    x, offsets = torch.ones(4, 3), torch.tensor([0, 4])
    with refused(TypeError, "sequence_pool", "x is int32"):
        ops.sequence_pool(x.int(), offsets)
    with refused(TypeError, "sequence_pool", "offsets is float32", "int64"):
        ops.sequence_pool(x, offsets.float())
    with refused(ValueError, "sequence_pool", "offsets", "[1, 2]"):
        ops.sequence_pool(x, offsets[None])
    with refused(ValueError, "sequence_pool", "offsets", "[0]"):
        ops.sequence_pool(x, offsets[:0])
    with refused(ValueError, "sequence_pool", "x", "[]"):
        ops.sequence_pool(x[0, 0], offsets)
    with refused(ValueError, "sequence_pool", "pool_type", "median", "sqrt"):
        ops.sequence_pool(x, offsets, "median")


@pytest.mark.parametrize(
    ("dtype", "slots"),
    [*((dtype, 64) for dtype in FLOATS), ("float32", 1), ("float16", 300), ("float32", 4096)],
)
def test_concat_joins_slots_that_differ_in_all_but_dtype(dtype, slots, device):
    trailing = [(11,), (), (8,), (2, 3), (64,), (0,), (1,), (129,)]
    lengths = torch.randint(5, (slots, 3)).tolist()
    xs = [randn((sum(n), *trailing[i % 8]), dtype) for i, n in enumerate(lengths)]
    check_concat(xs, lengths, [KINDS[i % 7] for i in range(slots)], device)


@pytest.mark.parametrize("layout", ["dense", "shifted", "padded"])
@pytest.mark.parametrize("widths", [(8, 16, 32, 8), (3, 16, 1, 40)])
def test_concat_mixes_long_short_and_absent_sequences(widths, layout, device):
    lengths = [[5000, 0, 1], [1, 2, 3], [0, 0, 0], [513, 4097, 0]]
    xs = [randn((sum(n), width)) for n, width in zip(lengths, widths, strict=True)]
    out = blank((3, sum(widths)), "float32", layout, device)
    check_concat(xs, lengths, ["sqrt", "min", "sum", "max"], device, out)


# A GPU has a method for narrow rows, one for aligned rows, and one for any.
CONCAT_WIDTHS = [(1, 3, 8, 2, 5, 17, 4), (8, 16, 32, 8, 136, 0, 8), (1, 3, 8, 2, 5, 131, 4)]


@pytest.mark.parametrize("widths", CONCAT_WIDTHS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_slots_of_a_concat_may_be_heavily_skewed(dtype, widths, device):
    drawn = np.random.default_rng(0).zipf(1.7, (len(widths), 1500)).clip(max=6000)
    lengths = (drawn - 1).tolist()
    xs = [randn((sum(n), width), dtype) for n, width in zip(lengths, widths, strict=True)]
    check_concat(xs, lengths, ["sum", "max", "sqrt", "last", "average", "min", "min"], device)


@pytest.mark.parametrize("widths", CONCAT_WIDTHS)
@pytest.mark.parametrize("bad", [-1, 0, 150_000, 2**40])
def test_a_bad_offset_is_found_among_long_sequences_of_a_concat(bad, widths, device):
    offsets = [offsets_of([50_000, *[2] * 9000, 90_000], device=device) for _ in widths]
    xs = [torch.ones(158_000, width, device=device) for width in widths]
    offsets[1][8999] = bad
    with refused(ValueError, "sequence_pool_concat", "offsets[1]"):
        ops.sequence_pool_concat(xs, offsets, ["sum"] * len(widths))


@pytest.mark.parametrize("widths", CONCAT_WIDTHS)
def test_a_large_concat_and_its_gradient_match_those_of_each_slot(widths, device):
    # A result this large is written in several rounds.
    sequences = 70_000 if device == "cuda" else 3000
    lengths = [torch.randint(1 + i % 3 * 2, (sequences,)) for i in range(len(widths))]
    for i, each in enumerate(lengths):
        each[400 * i] = 3000 * (i % 4)
    offsets = [offsets_of(n.tolist(), device=device) for n in lengths]
    xs = [randn((int(n.sum()), w)).round().to(device) for n, w in zip(lengths, widths, strict=True)]
    y = ops.sequence_pool_concat(xs, offsets, KINDS, PAD)
    gradients = ops.sequence_pool_concat_grad(xs, offsets, y, KINDS)
    for i, part in enumerate(y.split(widths, dim=1)):
        assert torch.equal(part, ops.sequence_pool(xs[i], offsets[i], KINDS[i], PAD)), i
        assert torch.equal(gradients[i], ops.sequence_pool_grad(xs[i], offsets[i], part, KINDS[i]))


def test_concat_names_the_slot_with_bad_offsets(device):
    xs, offsets = to(device, [torch.ones(4, 3)] * 300, [torch.tensor([0, 1, 4])] * 300)
    offsets[271] = torch.tensor([0, 7, 4], device=device)
    with refused(ValueError, "sequence_pool_concat", "offsets[271]", "7", "xs[271]", "4 rows"):
        ops.sequence_pool_concat(xs, offsets, ["sum"] * 300)


@pytest.mark.parametrize("slots", [0, 4097])
def test_concat_takes_from_1_to_4096_slots(slots):
    lists = [torch.ones(1, 1)] * slots, [torch.tensor([0, 1])] * slots, ["sum"] * slots
    with refused(ValueError, "sequence_pool_concat", "xs", f"{slots} entries", "4096"):
        ops.sequence_pool_concat(*lists)


def test_concat_names_lists_that_disagree():
    x, offsets = torch.ones(4, 3), torch.tensor([0, 4])
    with refused(ValueError, "sequence_pool_concat", "offsets", "1", "2"):
        ops.sequence_pool_concat([x, x], [offsets], ["sum", "sum"])
    with refused(ValueError, "sequence_pool_concat", "pool_types", "1", "2"):
        ops.sequence_pool_concat([x, x], [offsets, offsets], ["sum"])
    with refused(ValueError, "sequence_pool_concat", "offsets[1]", "[3]"):
        ops.sequence_pool_concat([x, x], [offsets, torch.tensor([0, 1, 4])], ["sum", "sum"])
    with refused(TypeError, "sequence_pool_concat", "xs[1] is float64", "float32"):
        ops.sequence_pool_concat([x, x.double()], [offsets, offsets], ["sum", "sum"])
    with refused(ValueError, "sequence_pool_concat", "pool_types[1]", "median"):
        ops.sequence_pool_concat([x, x], [offsets, offsets], ["sum", "median"])
