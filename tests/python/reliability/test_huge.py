"""Each op and gradient past 2^31 and 2^32 elements on a GPU, and at a small size on the CPU.

"The mark" is the count of elements that a tensor must pass. support/tall.py explains the method.
"""

import gc
import math
import sys
from functools import partial

import ext_tensor as et
import pytest
import torch
from ext_tensor import ops
from support.reference import FNS, POOLS
from support.tall import BACKGROUND, PART, TWIN_ROWS, WIDTH, Tall, count_up, twin
from support.tensors import UNWRITTEN

GPU_BYTES = 45 * 10**9  # five float16 tensors, and scratch
ON_GPU = [pytest.mark.gpu, pytest.mark.huge]
SMALL = pytest.param((2**13, "cpu"), id="small")
PAST_31 = pytest.param((2**31, "cuda"), id="2^31", marks=ON_GPU)
PAST_32 = pytest.param((2**32, "cuda"), id="2^32", marks=ON_GPU)
not_past_32 = pytest.mark.parametrize("size", [SMALL, PAST_31], indirect=True)

# The shapes of a second operand: as the first, and broadcast in each way.
OTHERS = {"full": (TWIN_ROWS, WIDTH), "row": (WIDTH,), "column": (TWIN_ROWS, 1), "scalar": ()}


def give_back_memory():
    for name in ("last_value", "last_traceback", "last_exc"):  # which hold a failed test's tensors
        vars(sys).pop(name, None)
    gc.collect()
    torch.cuda.empty_cache()
    et.release_cached_memory()


@pytest.fixture(params=[SMALL, PAST_31, PAST_32])
def size(request):
    """The mark that tensors must pass, and their device."""
    if request.param[1] == "cpu":
        yield request.param
        return
    give_back_memory()
    if torch.cuda.mem_get_info()[1] < 1.5 * GPU_BYTES:  # other tests are running too
        pytest.skip(f"needs a GPU with {1.5 * GPU_BYTES / 10**9:.0f} GB")
    yield request.param
    give_back_memory()


def other(kind, dtype=torch.float16):
    shape, x = OTHERS[kind], twin(WIDTH, dtype=dtype)
    return x.flatten()[: math.prod(shape)].reshape(shape)


def gradient_beside(kind):
    """Where a gradient is summed down the rows, only the twin's rows may count."""
    return twin(WIDTH, zero_background=kind in ("row", "scalar"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8], ids=str)
@pytest.mark.parametrize("fn", FNS)
def test_elementwise_ops_reach_every_element(fn, dtype, size):
    op = getattr(ops, f"elementwise_{fn}")
    for kind in OTHERS:
        Tall(*size).check(op, twin(WIDTH, dtype=dtype), other(kind, dtype))


@pytest.mark.parametrize("kind", OTHERS)
@pytest.mark.parametrize("fn", FNS)
def test_elementwise_gradients_reach_every_element(fn, kind, size):
    op = getattr(ops, f"elementwise_{fn}_grad")
    Tall(*size).check(op, twin(WIDTH), other(kind), gradient_beside(kind))


@pytest.mark.parametrize("fn", FNS)
def test_quantized_ops_reach_every_element(fn, size):
    # The devices' powers differ a little, which would show at a tie. No square over 16 is one.
    step = 16 if fn == "pow" else 1
    op = partial(ops.quantized_elementwise, fn=fn, x_scale=1, y_scale=1, out_scale=step)
    for kind, dtype in [("full", torch.int8), ("row", torch.float32)]:
        y = other(kind, dtype)
        Tall(*size).check(op, twin(WIDTH, dtype=torch.int8) % 40, y.fill_(2) if fn == "pow" else y)


@pytest.mark.parametrize(
    ("mode", "kind"), [("all", "scalar"), ("channel", "row"), ("element", "row")]
)
def test_prelu_and_its_gradient_reach_every_element(mode, kind, size):
    x, alpha = twin(WIDTH) - 1.5, other(kind)
    Tall(*size).check(partial(ops.prelu, mode=mode), x, alpha)
    Tall(*size).check(partial(ops.prelu_grad, mode=mode), x, alpha, gradient_beside(kind))


@pytest.mark.parametrize(
    ("source", "target"), [("uint8", "int16"), ("float32", "bfloat16"), ("int16", "int16")]
)
def test_casts_reach_every_element(source, target, size):
    Tall(*size).check(partial(ops.cast, dtype=target), twin(WIDTH, dtype=getattr(torch, source)))


def test_the_gradient_of_a_cast_reaches_every_element(size):
    op = partial(ops.cast_grad, dtype="bfloat16")
    Tall(*size).check(op, twin(WIDTH), twin(WIDTH, dtype=torch.bfloat16))


def transposed(x):
    return x.t().contiguous().t()


def padded(x):
    return x.new_empty((len(x), WIDTH + 5))[:, :WIDTH].copy_(x)


@pytest.mark.parametrize("view", [transposed, padded])
def test_strided_operands_are_read_to_their_ends(view, size):
    def add(x, y, out):
        return ops.elementwise_add(view(x), y, out=out)

    def gradient(x, y, z_grad, out):
        return ops.elementwise_mul_grad(x, y, view(z_grad), out=out)

    Tall(*size).check(add, twin(WIDTH), twin(WIDTH))
    Tall(*size).check(gradient, twin(WIDTH), other("row"), gradient_beside("row"))


def rows_of(x):
    """[sequences, length, width] as a pool takes it."""
    return None if x is None else x.flatten(0, 1)


def even_offsets(x):
    return count_up(len(x) + 1, x.shape[1], x.device)


def check_even_pool(tall, pool_type, length, width):
    def pool(x, out):
        return ops.sequence_pool(rows_of(x), even_offsets(x), pool_type, out=out)

    def gradient(x, y_grad, out):
        arguments = rows_of(x), even_offsets(x), y_grad, pool_type
        return ops.sequence_pool_grad(*arguments, out=rows_of(out)).view(x.shape)

    tall.check(pool, twin(length, width))
    tall.check(gradient, twin(length, width), twin(width))


@pytest.mark.parametrize("width", [WIDTH, 256])
@pytest.mark.parametrize("pool_type", POOLS)
def test_both_x_and_the_result_of_a_pool_pass_the_mark(pool_type, width, size):
    check_even_pool(Tall(*size, width), pool_type, 2, width)


@pytest.mark.parametrize("pool_type", POOLS)
def test_the_offsets_of_a_pool_pass_the_mark(pool_type, size):
    check_even_pool(Tall(*size), pool_type, WIDTH, 1)


@not_past_32
@pytest.mark.parametrize("pool_type", ["sum", "max", "last"])
def test_the_count_of_sequences_passes_the_mark(pool_type, size):
    check_even_pool(Tall(*size, 1), pool_type, 1, 1)


@pytest.mark.parametrize("width", [1, WIDTH])
@pytest.mark.parametrize("pool_type", ["sum", "max", "min", "first", "last"])
def test_one_sequence_passes_the_mark(pool_type, width, size):
    tall, x = Tall(*size, width), twin(width, zero_background=True)
    x[-3, ::2] = 3  # the largest value, beyond the mark
    x *= -1 if pool_type == "min" else 1

    def offsets(x):
        return torch.tensor([0, tall.positions_in(x)[-2], len(x)], device=x.device)

    def gradient(x, y_grad, out):
        return ops.sequence_pool_grad(x, offsets(x), y_grad, pool_type, out=out)

    tall.check(lambda x, out: ops.sequence_pool(x, offsets(x), pool_type, out=out), x)
    tall.check(gradient, x, twin(width)[:2])


@pytest.mark.parametrize(("pool_type", "power"), [("average", 1), ("sqrt", 0.5)])
def test_a_pool_divides_by_a_length_past_the_mark(pool_type, power, size):
    rows, device = size[0] + size[0] // 8, size[1]
    x = torch.ones(rows, dtype=torch.bfloat16, device=device)
    offsets = torch.tensor([0, rows], device=device)
    step = torch.finfo(x.dtype).eps
    got = ops.sequence_pool(x, offsets, pool_type)
    assert got.item() == pytest.approx(rows / rows**power, rel=step)
    x_grad = torch.full_like(x, UNWRITTEN)
    ops.sequence_pool_grad(x, offsets, x[:1], pool_type, out=x_grad)
    for part in x_grad.split(PART):
        assert part.min().item() == part.max().item() == pytest.approx(rows**-power, step, abs=0)


@pytest.mark.parametrize(
    "pool_types", [["sum", "max"], ["min", "average"], ["last", "sqrt"]], ids=str
)
def test_both_a_slot_and_the_result_of_a_concat_pass_the_mark(pool_types, size):
    def arguments(xs):
        return [rows_of(x) for x in xs], [even_offsets(x) for x in xs]

    def concat(xs, out):
        return ops.sequence_pool_concat(*arguments(xs), pool_types, out=out)

    def gradient(xs, y_grad, out):
        out = out and [rows_of(each) for each in out]
        got = ops.sequence_pool_concat_grad(*arguments(xs), y_grad, pool_types, out=out)
        return [each.view(x.shape) for each, x in zip(got, xs, strict=True)]

    xs = [twin(2, WIDTH), twin(3, 1)]
    Tall(*size).check(concat, xs)
    Tall(*size).check(gradient, xs, twin(WIDTH + 1))


def check_embedding(tall, ids_for, tables, y_grad):
    def forward(tables, scale, bias, out):
        return ops.emb_layernorm(ids_for(tables[0]), tables, scale, bias, out=out)

    def gradient(tables, scale, bias, y_grad, out):
        return ops.emb_layernorm_grad(ids_for(tables[0]), tables, scale, bias, y_grad, out=out)

    scale, bias = twin(y_grad.shape[1])[:2]
    tall.check(forward, tables, scale, bias)
    tall.check(gradient, tables, scale, bias, y_grad)


@pytest.mark.parametrize("hidden", [WIDTH, 256])
def test_both_a_table_and_the_result_of_an_embedding_pass_the_mark(hidden, size):
    tall, picks = Tall(*size, hidden), [twin(dtype=torch.int32) % rows for rows in (2, 5)]

    def ids_for(table):
        small = [tall.grow(each) for each in picks] if len(table) == tall.rows else picks
        return [count_up(len(table), 1, table.device), *small]

    tables = [twin(hidden), twin(hidden)[:2], twin(hidden)[:5]]
    check_embedding(tall, ids_for, tables, twin(hidden, zero_background=True))


@pytest.mark.parametrize("hidden", [WIDTH, 256])
def test_a_few_tokens_pick_rows_beyond_the_mark(hidden, size):
    tall = Tall(*size, hidden)

    def ids_for(table):
        return [torch.tensor(tall.positions_in(table)[BACKGROUND + 1 :], device=table.device)]

    check_embedding(tall, ids_for, [twin(hidden)], twin(hidden)[BACKGROUND + 1 :])


@not_past_32
def test_the_count_of_tokens_passes_the_mark(size):
    table, scale, bias = torch.eye(3).half(), *twin(3)[:2]
    ids = torch.arange(TWIN_ROWS, dtype=torch.int32) % 3
    Tall(*size, 1).check(ops.emb_layernorm, [ids], [table], scale, bias)


@pytest.mark.parametrize(("pool_type", "width"), [("sum", WIDTH), ("max", 256)])
def test_both_a_table_and_the_result_of_an_embedding_pool_pass_the_mark(pool_type, width, size):
    def arguments(table):
        """Each row is a sequence of its own."""
        offsets = count_up(len(table) + 1, 1, table.device)
        return [offsets[:-1]], [offsets], [table]

    def forward(table, weights, out):
        return ops.embedding_pool(*arguments(table), [weights], pool_types=[pool_type], out=out)

    def gradient(table, weights, y_grad, out):
        inputs = *arguments(table), y_grad, [weights]
        return ops.embedding_pool_grad(*inputs, pool_types=[pool_type], out=out)

    tall = Tall(*size, width)
    tall.check(forward, twin(width), twin())
    tall.check(gradient, twin(width), twin(), twin(width))
