"""embedding_pool and its dense and sparse gradient ops, against NumPy: pool types, shared tables,
weights, skewed lengths and ids, and bad arguments."""

from dataclasses import dataclass
from itertools import pairwise, product
from math import inf, nan

import ext_tensor as et
import numpy as np
import pytest
import torch
from ext_tensor import ops
from support import reference
from support.asserts import assert_same, assert_within, refused
from support.layouts import LAYOUTS
from support.reference import DIVISORS, FLOATS, PICKED_ROWS, POOLS
from support.tensors import (
    LaidOut,
    bytes_of,
    columns_of_wider,
    dtype_of,
    offsets_of,
    randn,
    to,
    unwritten_like,
    values_of,
)

KINDS = list(POOLS)
PAD = -1.5
SHORT = [0, 1, 2, 0, 0, 3, 9, 17, 0]


@dataclass
class Lookups:
    """The arguments of a call, on the CPU."""

    ids: list
    offsets: list
    tables: list
    weights: list | None
    kinds: list
    table_of: list
    y_grad: torch.Tensor

    def on(self, device):
        weights = self.weights and to(device, self.weights)[0]
        names = {"weights": weights, "pool_types": self.kinds, "table_of": self.table_of}
        return to(device, self.ids, self.offsets, self.tables), names

    def pooled(self, device, **keywords):
        inputs, names = self.on(device)
        return ops.embedding_pool(*inputs, **names, pad_value=PAD, **keywords)

    def gradients(self, device, op=ops.embedding_pool_grad, **keywords):
        inputs, names = self.on(device)
        return op(*inputs, self.y_grad.to(device), **names, **keywords)

    def slots(self):
        """Each slot's ids, its rows before their weights, those weights, and its lengths."""
        for i, (ids, offsets) in enumerate(zip(self.ids, self.offsets, strict=True)):
            weights = values_of(self.weights[i]) if self.weights else np.ones(len(ids))
            rows = values_of(self.tables[self.table_of[i]])[ids.numpy()]
            yield ids.numpy(), rows, weights[:, None], offsets.diff().tolist()


def make(lengths, shapes, kinds, dtype="float32", table_of=None, weighted=False):
    """`lengths` and `kinds` go by slot, and `shapes` by table."""
    table_of = table_of or [i % len(shapes) for i in range(len(kinds))]
    ids = [
        torch.randint(shapes[k][0], (sum(n),), dtype=(torch.int64, torch.int32)[i % 2])
        for i, (k, n) in enumerate(zip(table_of, lengths, strict=True))
    ]
    offsets = [offsets_of(n, ("int32", "int64")[i % 3 == 0]) for i, n in enumerate(lengths)]
    # Each weight is a few bits, so that its products are exact and a max picks one certain row.
    weights = [(randn(len(each), dtype) * 2).round() / 2 for each in ids] if weighted else None
    tables = [randn(shape, "bfloat16").to(getattr(torch, dtype)) for shape in shapes]
    y_grad = randn((len(lengths[0]), sum(shapes[k][1] for k in table_of)), dtype)
    return Lookups(ids, offsets, tables, weights, list(kinds), table_of, y_grad)


def assert_summed(got, want, terms, dtype, note=None):
    """A few roundings of the terms, and one of the total."""
    eps = np.finfo(np.float64 if dtype == "float64" else np.float32).eps
    assert_within(got, want, 8 * eps * terms + reference.ulp(want, dtype) / 2, dtype, note=note)


def assert_pooled(got, case):
    wants, sizes = [], []
    for (_, rows, weights, lengths), kind in zip(case.slots(), case.kinds, strict=True):
        wants.append(reference.pool(rows * weights, lengths, kind, PAD))
        terms = np.abs(rows * weights) if kind in DIVISORS else np.zeros_like(rows)
        sizes.append(reference.pool(terms, lengths, kind))
    assert_summed(got, np.hstack(wants), np.hstack(sizes), dtype_of(case.y_grad), case.kinds[:7])


def expected_gradients(case):
    """For each table and then each weight: its gradient, and the sum of its terms' sizes."""
    tables = [np.zeros((2, *table.shape)) for table in case.tables]
    of_weights, column = [], 0
    for (ids, rows, weights, lengths), kind, k in zip(
        case.slots(), case.kinds, case.table_of, strict=True
    ):
        terms, columns = np.zeros_like(rows), np.arange(rows.shape[1])
        y_grad = values_of(case.y_grad)[:, column + columns]
        column += len(columns)
        for given, (begin, end) in zip(y_grad, pairwise(np.cumsum([0, *lengths])), strict=True):
            if begin < end and kind in DIVISORS:
                terms[begin:end] = given / DIVISORS[kind](end - begin)
            elif begin < end:
                scaled = rows[begin:end] * weights[begin:end]
                terms[begin:end][PICKED_ROWS[kind](scaled), columns] = given
        np.add.at(tables[k][0], ids, terms * weights)
        np.add.at(tables[k][1], ids, np.abs(terms * weights))
        of_weights.append(((terms * rows).sum(1), np.abs(terms * rows).sum(1)))
    return tables + of_weights * bool(case.weights)


def outputs_like(tensors, device):
    return tensors and [unwritten_like(each, device) for each in tensors]


def assert_gradients(got, case):
    got = [*got[0], *(got[1] or ())]
    for i, (each, (want, sizes)) in enumerate(zip(got, expected_gradients(case), strict=True)):
        if each is not None:
            assert_summed(each, want, sizes, dtype_of(case.y_grad), (i, want.shape))


def assert_sparse_is_dense(case, dense, device):
    rows, values, counts = case.gradients(device, ops.embedding_pool_sparse_grad)
    for k, count in enumerate(counts.tolist()):
        own = [ids.long() for ids, at in zip(case.ids, case.table_of, strict=True) if at == k]
        ids = torch.cat([torch.zeros(0, dtype=torch.int64), *own])
        assert values[k].shape == (len(ids), case.tables[k].shape[1])
        assert (
            rows[k][:count].tolist() == sorted(set(ids.tolist())) == sorted(set(rows[k].tolist()))
        )
        assert_same(values[k][:count], dense[k].cpu()[rows[k][:count].cpu()])
        assert not values[k][count:].cpu().any()


def check(case, device):
    assert_pooled(case.pooled(device), case)
    out = outputs_like(case.tables, device), outputs_like(case.weights, device)
    got = case.gradients(device, out=out)
    assert_gradients(got, case)
    assert_sparse_is_dense(case, got[0], device)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_pool_type_works_at_any_width(dtype, weighted, device):
    for width in (1, 2, 3, 4, 7, 8, 16, 17, 32, 33, 64, 128, 257, 384, 1030, 2048):
        check(make([SHORT] * 7, [(23, width)], KINDS, dtype, weighted=weighted), device)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "width"), [("float16", 5), ("float32", 64)])
def test_one_slot_may_stand_alone(dtype, width, kind, device):
    check(make([[*SHORT, 3000, 1]], [(700, width)], [kind], dtype, weighted=True), device)


@pytest.mark.parametrize(
    ("dtype", "slots"), [("bfloat16", 64), ("float32", 300), ("float64", 4096)]
)
def test_many_slots_share_tables_that_differ_in_all_but_dtype(dtype, slots, device):
    shapes = [(50, 11), (1, 8), (9, 0), (300, 64), (2, 1), (40, 129)]
    lengths = torch.randint(5, (slots, 3)).tolist()
    check(make(lengths, shapes, [KINDS[i % 7] for i in range(slots)], dtype), device)


def test_by_default_each_slot_has_its_own_table(device):
    case = make([[2, 1]] * 300, [(4 + k % 3, 1 + k % 5) for k in range(300)], ["sum"] * 300)
    inputs, _ = case.on(device)
    assert_pooled(ops.embedding_pool(*inputs, pool_types=case.kinds), case)
    got = ops.embedding_pool_grad(*inputs, case.y_grad.to(device), pool_types=case.kinds)
    assert_gradients(got, case)


@pytest.mark.parametrize(("dtype", "width"), [("float32", 11), ("float16", 16), ("float32", 136)])
def test_lengths_and_ids_may_be_heavily_skewed(dtype, width, device):
    lengths = (np.random.default_rng(0).zipf(1.7, (4, 400)).clip(max=3000) - 1).tolist()
    case = make(lengths, [(5000, width)] * 2, ["sum", "max", "sqrt", "last"], dtype, weighted=True)
    case.ids = [4999 // (ids + 1) for ids in case.ids]
    check(case, device)


@pytest.mark.parametrize("segment", [1, 31, 32, 255, 256, 257, 512, 2000])
@pytest.mark.parametrize("width", [2, 68])
def test_a_row_s_ids_may_end_anywhere_among_the_sorted_ones(width, segment, device):
    case = make([[8] * 256], [(2050, width)], ["average"])
    case.ids = [torch.randperm(2048) // segment]
    check(case, device)


def test_the_error_of_a_row_s_gradient_does_not_grow_with_its_ids(device):
    count = 300_000
    inputs = [torch.zeros(count, dtype=torch.int32)], [offsets_of([count])], [torch.ones(1, 4)]
    y_grad = torch.full((1, 4), 0.1, device=device)
    (got,), _ = ops.embedding_pool_grad(*to(device, *inputs), y_grad, pool_types=["sum"])
    want = np.full((1, 4), count * float(np.float32(0.1)))
    assert_within(got, want, 4e-6 * want)


@pytest.mark.parametrize("lengths", [[], [0], [0] * 3000], ids=len)
def test_there_may_be_no_ids_or_no_sequences(lengths, device):
    check(make([lengths] * 3, [(6, 5)], ["sum", "max", "last"], weighted=True), device)


def test_a_table_that_no_slot_uses_gets_zeros(device):
    check(make([SHORT] * 2, [(5, 4), (900, 7), (3, 8)], ["sum", "max"], table_of=[2, 2]), device)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_every_tensor_may_have_any_layout(dtype, layout, device):
    case = make([[3, 0, 600, 1]] * 3, [(30, 24)], ["sum", "max", "last"], dtype, weighted=True)
    *inputs, weights = [
        [LaidOut(each, layout, device) for each in tensors]
        for tensors in (case.ids, case.offsets, case.tables, case.weights)
    ]
    names = {"weights": weights, "pool_types": case.kinds, "table_of": case.table_of}
    assert_pooled(ops.embedding_pool(*inputs, **names, pad_value=PAD), case)
    y_grad = LaidOut(case.y_grad, layout, device)
    assert_gradients(ops.embedding_pool_grad(*inputs, y_grad, **names), case)


@pytest.mark.parametrize(("before", "after"), [(1, 0), (8, 8)])
def test_a_table_may_be_a_slice_of_columns(before, after, device):
    for width in (3, 8, 264):
        case = make([SHORT] * 3, [(9, width)], ["average", "min", "first"], "float16")
        (ids, offsets, _), names = case.on(device)
        tables = [columns_of_wider(case.tables[0], before, after, device)]
        assert_pooled(ops.embedding_pool(ids, offsets, tables, **names, pad_value=PAD), case)
        y_grad = case.y_grad.to(device)
        assert_gradients(ops.embedding_pool_grad(ids, offsets, tables, y_grad, **names), case)


def test_of_equal_rows_the_first_id_wins_a_max(device):
    case = make([[4, 3000]], [(6, 20)], ["max"], weighted=True)
    case.tables[0][:], case.weights[0][:] = case.tables[0][0], 1
    check(case, device)


def test_nan_and_infinity_reach_only_the_sequences_that_pick_them(device):
    case = make([[2] * 20] * 7, [(30, 9)], KINDS)
    case.tables[0][3, 1], case.tables[0][4, 2], case.tables[0][5, 3] = nan, inf, -inf
    assert_pooled(case.pooled(device), case)


def test_any_subset_of_the_gradients_may_be_wanted(device):
    case = make([SHORT] * 3, [(7, 8), (9, 3)], ["max", "sum", "sqrt"], weighted=True)
    for wanted in product([False, True], repeat=5):
        outputs = outputs_like([*case.tables, *case.weights], device)
        out = [want and output for want, output in zip(wanted, outputs, strict=True)]
        got = case.gradients(device, out=(out[:2], out[2:]))
        assert tuple(each is not None for each in (*got[0], *got[1])) == wanted
        assert_gradients(got, case)


def test_the_bits_do_not_depend_on_the_call_or_the_thread_count(device):
    lengths = [[7, 30_000, 0, *range(200)]] * 3
    case, results = make(lengths, [(300, 12)], ["sum", "sqrt", "max"], weighted=True), set()
    for threads in (1, 2, 5):
        et.set_num_threads(threads)
        tables_grad, weights_grad = case.gradients(device)
        results.add(tuple(map(bytes_of, [case.pooled(device), *tables_grad, *weights_grad])))
    assert len(results) == 1


def test_a_sparse_gradient_reads_no_more_of_a_table_than_its_ids_touch(device):
    rows = 2**40  # of which one is in memory
    table = torch.ones(1, 4, device=device).expand(rows, 4)
    ids, offsets = to(device, torch.tensor([rows - 1, 5, rows - 1]), offsets_of([1, 2]))
    y_grad = torch.tensor([[1.0] * 4, [10.0] * 4], device=device)
    got = ops.embedding_pool_sparse_grad([ids], [offsets], [table], y_grad, pool_types=["sum"])
    (touched,), (values,), counts = got
    assert (counts.tolist(), touched.tolist()) == ([2], [5, rows - 1, rows - 1])
    assert values[:, 0].tolist() == [10, 11, 0]


def every_op(case, device):
    yield "embedding_pool", lambda: case.pooled(device)
    for op in (ops.embedding_pool_grad, ops.embedding_pool_sparse_grad):
        yield op.__name__, lambda op=op: case.gradients(device, op)


@pytest.mark.parametrize("bad", [-1, 9, 2**32, 2**62])
@pytest.mark.parametrize(
    ("kind", "width"), [*((kind, 8) for kind in KINDS), ("sum", 3), ("sum", 0)]
)
def test_an_id_out_of_range_is_named_and_work_goes_on(kind, width, bad, device):
    case = make(
        [[5, 20_000, 2]] * 3, [(4, 4), (9, width)], ["sum", "sum", kind], table_of=[0, 0, 1]
    )
    case.ids[2][12_345] = bad
    for name, call in every_op(case, device):
        with refused(IndexError, name, f"ids[2] holds {bad} at 12345", "tables[1] has 9 rows"):
            call()
    case.ids[2][12_345] = 0
    assert_pooled(case.pooled(device), case)


def test_no_id_fits_an_empty_table(device):
    case = make([[1]], [(1, 4)], ["sum"])
    case.tables = [torch.ones(0, 4)]
    for name, call in every_op(case, device):
        with refused(IndexError, name, "ids[0] holds 0", "0 rows"):
            call()


@pytest.mark.parametrize("kind", ["sum", "max", "first"])
@pytest.mark.parametrize(
    ("offsets", "words"),
    [
        ([1, 2, 4], ["must start at 0"]),
        ([0, 1, 2], ["ids[0] has 4 ids", "last entry"]),
        ([0, 9, 4], ["9"]),
        ([0, -3, 4], ["-3"]),
    ],
)
def test_bad_offsets_are_named(offsets, words, kind, device):
    case = make([[1, 3]], [(5, 4)], [kind], weighted=True)
    case.offsets = [torch.tensor(offsets)]
    for name, call in every_op(case, device):
        with refused(ValueError, name, "offsets[0]", *words):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["sum", "max", "last"])
@pytest.mark.parametrize("width", [3, 8])
def test_on_the_gpu_a_bad_id_gives_nan_to_its_sequence_and_its_weight(width, kind):
    case = make([[2, 2, 1]], [(5, width)], [kind], weighted=True)
    want = case.pooled("cpu")
    want[1], case.ids[0][3] = nan, 5
    y, out = outputs_like([want], "cuda")[0], (False, outputs_like(case.weights, "cuda"))
    with refused(IndexError, "holds 5"):
        case.pooled("cuda", out=y)
    assert_within(y, want, 1e-5)
    with refused(IndexError, "holds 5"):
        case.gradients("cuda", out=out)
    assert out[1][0].isnan().tolist() == [False, False, False, True, False]


@pytest.mark.gpu
def test_captured_calls_replay_on_new_ids_and_offsets():
    def draw(middle):
        return make([[middle, 9000 - middle]] * 2, [(300, 20)], ["average", "max"])

    case, graph = draw(1), torch.cuda.CUDAGraph()
    inputs, names = case.on("cuda")
    y_grad = case.y_grad.cuda()
    with torch.cuda.graph(graph):
        y = ops.embedding_pool(*inputs, **names, pad_value=PAD)
        dense = ops.embedding_pool_grad(*inputs, y_grad, **names)
        (rows,), (values,), _ = ops.embedding_pool_sparse_grad(*inputs, y_grad, **names)
    for middle in (8999, 0):
        fresh = draw(middle)
        case.ids, case.offsets = fresh.ids, fresh.offsets
        for given, new in zip(inputs[0] + inputs[1], case.ids + case.offsets, strict=True):
            given.copy_(new)
        graph.replay()
        assert_pooled(y, case)
        assert_gradients(dense, case)
        assert_same(torch.zeros(300, 20).index_add_(0, rows.cpu(), values.cpu()), dense[0][0])


def test_arguments_that_disagree_are_named():
    ids, offsets, table = torch.tensor([0, 1]), offsets_of([2]), torch.ones(3, 4)

    def call(tables=(table,), slots=2, **keywords):
        lists = [ids] * slots, [offsets] * slots, list(tables)
        return ops.embedding_pool(*lists, pool_types=["sum"] * slots, **keywords)

    with refused(ValueError, "embedding_pool", "ids has 2", "tables has 1", "table_of"):
        call()
    with refused(ValueError, "table_of has 1 entries", "ids has 2"):
        call(table_of=[0])
    for bad in (-1, 1):
        with refused(ValueError, f"table_of[1] is {bad}", "1 tables"):
            call(table_of=[0, bad])
    with refused(ValueError, "weights[0]", "[3]", "ids[0]", "[2]"):
        call(slots=1, weights=[torch.ones(3)])
    with refused(ValueError, "weights", "1", "2"):
        call([table] * 2, weights=[torch.ones(2)])
    with refused(TypeError, "tables[1] is float64", "float32"):
        call([table, table.double()])
    with refused(ValueError, "tables[0]", "[4]"):
        call([table[0]], slots=1)
    with refused(ValueError, "embedding_pool_grad", "y_grad", "[1, 5]", "add up to 4"):
        ops.embedding_pool_grad([ids], [offsets], [table], torch.ones(1, 5), pool_types=["sum"])
