"""Our ops and their gradients against Paddle's own, on random cases, and where the two differ.

Paddle 3 keeps `axis` and the LoD only in its internal ops. Its CPU wheel has no kernel for the
fused embedding, so that is compared with the ops that it fuses. It has no quantized elementwise op,
which was a TensorRT plugin, and no min pool.
"""

import itertools

import numpy as np
import pytest
from ext_tensor import ops
from numpy.testing import assert_allclose, assert_array_equal

CASES = 25
FLOATS = ["float32", "float64"]
FUNCTIONS = ["add", "sub", "mul", "div", "min", "max", "pow"]
CAST_DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float8_e4m3fn", "float8_e5m2"]
CAST_DTYPES += ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]


def assert_near(got, want):
    """Within the roundings of a sum of a few hundred terms, at the scale of the largest value."""
    got, want = got.numpy(), want.numpy()
    slack = 64 * np.finfo(want.dtype).eps * np.abs(want).max(initial=1)
    assert_allclose(got, want, rtol=0, atol=slack, strict=True)


def assert_same(got, want):
    assert_array_equal(got.numpy(), want.numpy(), strict=True)


@pytest.fixture
def compare(paddle, rng):
    """Compares one function's value, and its gradient for each array, with another's."""

    def compare(ours, theirs, arrays, check_value=assert_near):
        leaves = [paddle.to_tensor(array, stop_gradient=False) for array in arrays]
        got, want = ours(*leaves), theirs(*leaves)
        check_value(got, want)
        grad = paddle.to_tensor(rng.standard_normal(want.shape), want.dtype)
        for pair in zip(*[paddle.grad(y, leaves, grad) for y in (got, want)], strict=True):
            assert_near(*pair)

    return compare


def random_shape(rng, least_rank, most_rank):
    return rng.integers(1, 6, rng.integers(least_rank, most_rank + 1)).tolist()


def broadcast_case(rng):
    """Two shapes that broadcast either way, in either order, and the axis that lines them up."""
    whole = random_shape(rng, 1, 4)
    start, end = sorted(rng.choice(len(whole) + 1, 2, replace=False).tolist())
    axis = -1 if end == len(whole) and rng.random() < 0.5 else start
    shapes = [[n if rng.random() < 0.8 else 1 for n in dims] for dims in (whole, whole[start:end])]
    return shapes[:: rng.choice([1, -1])], axis


def elementwise(paddle, fn):
    op = getattr(paddle._legacy_C_ops, f"elementwise_{fn}")
    return lambda x, y, axis=-1: op(x, y, "axis", axis)


def with_lod(x, offsets):
    x.get_tensor().set_lod([offsets])
    return x


def random_offsets(rng, sequences, shortest):
    return np.cumsum([0, *rng.integers(shortest, 9, sequences - 1), 1]).tolist()


# ---- Where they agree ----


@pytest.mark.parametrize("dtype", ["int32", "int64", *FLOATS])
@pytest.mark.parametrize("fn", FUNCTIONS)
def test_elementwise(paddle, rng, fn, dtype):
    ours, theirs = getattr(ops, f"elementwise_{fn}"), elementwise(paddle, fn)
    for _ in range(CASES):
        shapes, axis = broadcast_case(rng)
        signs = [1] if fn == "pow" else [-1, 1]
        x, y = [
            paddle.to_tensor((rng.uniform(1, 9, shape) * rng.choice(signs, shape)).astype(dtype))
            for shape in shapes
        ]
        got, want = ours(x, y, axis), theirs(x, y, axis)
        if fn == "pow" and dtype in FLOATS:
            np.testing.assert_array_max_ulp(got.numpy(), want.numpy(), 5)  # our 4, and libm's 1
        else:
            assert_same(got, want)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("fn", FUNCTIONS)
def test_elementwise_gradients(paddle, rng, compare, fn, dtype):
    for _ in range(CASES):
        shapes, axis = broadcast_case(rng)
        rank = max(map(len, shapes))

        # Paddle's gradients of min, max and pow ignore `axis`, so it gets its operands lined up.
        def lined_up(x, axis=axis, rank=rank):
            return x if axis < 0 else x.reshape([*x.shape, *[1] * (rank - axis - x.ndim)])

        compare(
            lambda x, y, axis=axis: getattr(ops, f"elementwise_{fn}")(x, y, axis),
            lambda x, y: elementwise(paddle, fn)(lined_up(x), lined_up(y)),
            [(rng.integers(2, 8, shape) / 4).astype(dtype) for shape in shapes],  # with ties
        )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("mode", ["all", "channel", "element"])
def test_prelu(paddle, rng, compare, mode, data_format, dtype):
    for _ in range(CASES):
        x = rng.standard_normal(random_shape(rng, 2, 5)).round(1).astype(dtype)  # with zeros
        channels = x.shape[1 if data_format == "NCHW" else -1]
        shape = {"all": [1], "channel": [channels], "element": [1, *x.shape[1:]]}[mode]
        compare(
            lambda x, alpha: ops.prelu(x, alpha, mode, data_format),
            lambda x, alpha: paddle._C_ops.prelu(x, alpha, data_format, mode),
            [x, rng.standard_normal(shape).astype(dtype)],
            assert_same,
        )


@pytest.mark.parametrize("source", CAST_DTYPES)
def test_cast_of_values_in_range(paddle, rng, source):
    values = np.concatenate([rng.uniform(0, 120, 500), rng.uniform(0, 0.1, 100), [0]])
    for target, sign in itertools.product(CAST_DTYPES, [1, -1]):
        if sign < 0 and "uint8" in (source, target):
            continue
        x = paddle.to_tensor(sign * values, "float32").cast(source)
        got, want = ops.cast(x, target), x.cast(target)
        assert got.dtype == want.dtype
        assert got.numpy().tobytes() == want.numpy().tobytes(), target


def test_the_gradient_of_cast(rng, compare):
    for source, target in itertools.permutations(FLOATS):
        x = rng.standard_normal(100).astype(source)
        compare(lambda x, t=target: ops.cast(x, t), lambda x, t=target: x.cast(t), [x], assert_same)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("pool", ["SUM", "AVERAGE", "SQRT", "MAX", "FIRST", "LAST"])
def test_sequence_pool(paddle, rng, compare, pool, dtype):
    for _ in range(CASES):
        offsets = random_offsets(rng, rng.integers(1, 9), shortest=0)
        x = rng.standard_normal([offsets[-1], *random_shape(rng, 1, 2)]).round(1)  # with ties
        compare(
            lambda x, o=offsets: ops.sequence_pool(x, paddle.to_tensor(o), pool, 1.5),
            lambda x, o=offsets: paddle._C_ops.sequence_pool(with_lod(x, o), False, pool, 1.5),
            [x.astype(dtype)],
        )


@pytest.mark.parametrize("pool", ["SUM", "AVERAGE", "SQRT"])
def test_sequence_pool_concat(paddle, rng, pool):
    for _ in range(CASES):
        count, sequences, width = rng.integers(1, 9, 3).tolist()
        offsets = [random_offsets(rng, sequences, shortest=1) for _ in range(count)]
        xs = [paddle.to_tensor(rng.standard_normal((o[-1], width), np.float32)) for o in offsets]
        got = ops.sequence_pool_concat(xs, list(map(paddle.to_tensor, offsets)), [pool] * count)
        want = paddle._C_ops.fusion_seqpool_concat(list(map(with_lod, xs, offsets)), pool, 1)
        assert_near(got, want)


@pytest.mark.parametrize("dtype", FLOATS)
def test_emb_layernorm(paddle, rng, compare, dtype):
    functional, eps = paddle.nn.functional, 2**-17  # which Paddle's float32 attribute holds exactly
    for _ in range(CASES):
        shape, width = [*random_shape(rng, 2, 2), 1], int(rng.integers(16, 100))
        rows = rng.integers(1, 30, rng.integers(1, 5)).tolist()
        ids = [paddle.to_tensor(rng.integers(count, size=shape)) for count in rows]

        def theirs(scale, bias, *tables, ids=ids):
            total = sum(map(functional.embedding, ids, tables)).squeeze(2)
            return functional.layer_norm(total, scale.shape, scale, bias, eps)

        shapes = [width, width, *[(count, width) for count in rows]]
        compare(
            lambda scale, bias, *tables, ids=ids: ops.emb_layernorm(ids, tables, scale, bias, eps),
            theirs,
            [rng.standard_normal(each).astype(dtype) for each in shapes],
        )


# ---- Where they differ, as docs/paddle.md says ----


@pytest.mark.parametrize(
    ("value", "dtype", "ours", "theirs"),
    [
        (300, "uint8", 255, 44),
        (1000, "float8_e4m3fn", np.nan, 448),
        (1e6, "float8_e5m2", np.inf, 57344),
        (1 + 2**-11 + 2**-40, "float16", 1 + 2**-10, 1),
    ],
)
def test_casts_differ_out_of_range_and_in_rounding_once(paddle, value, dtype, ours, theirs):
    x = paddle.to_tensor(value, "float64")
    results = [y.cast("float32").item() for y in (ops.cast(x, dtype), x.cast(dtype))]
    assert_array_equal(results, [ours, theirs])


def test_only_our_integer_power_is_exact(paddle):
    x, y = paddle.to_tensor([3]), paddle.to_tensor([39])
    assert ops.elementwise_pow(x, y).item() == 3**39 != elementwise(paddle, "pow")(x, y).item()


def test_only_our_max_pool_gives_nan_for_a_nan_in_any_row(paddle):
    x = with_lod(paddle.to_tensor([[1], [np.nan], [2]]), [0, 3])
    assert ops.sequence_pool(x, paddle.to_tensor([0, 3]), "max").isnan().item()
    assert paddle._C_ops.sequence_pool(x, False, "MAX", 0).item() == 2


def test_only_our_fused_pool_pads_an_empty_sequence(paddle):
    x = with_lod(paddle.to_tensor([[5.0]]), [0, 0, 1])
    got = ops.sequence_pool_concat([x], [paddle.to_tensor([0, 0, 1])], ["sum"])
    assert got.tolist() == [[0], [5]]
    assert paddle._C_ops.fusion_seqpool_concat([x], "SUM", 1).tolist() == [[5], [5]]
