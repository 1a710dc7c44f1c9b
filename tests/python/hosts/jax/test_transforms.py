"""grad, vmap, shard_map, remat and scan, against jax.numpy under the same transform."""

import ext_tensor as et
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ext_tensor import ops
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support.catalogue import TRAINABLE_CALLS
from support.jax_calls import (
    CALLS,
    OFFSETS,
    assert_close,
    assert_equal,
    floats,
    ints,
    on_each_device,
    primitives_of,
    run_reference,
)
from support.paths import EXAMPLES

PRELU, PRELU_REFERENCE, (X, ALPHA) = CALLS["prelu_channel"]


def with_gradients(function):
    """Takes the results for their own cotangents."""

    def run(*arguments):
        results, back = jax.vjp(function, *arguments)
        return results, back(results)

    return run


def assert_agree(transform, function, reference, *arguments):
    got = jax.jit(transform(function))(*arguments)
    assert_close(got, run_reference(transform(reference), *arguments))


@on_each_device
@pytest.mark.parametrize("name", [*TRAINABLE_CALLS, "numbers"])
def test_gradients_alone_and_for_each_sample(name):
    function, reference, (first, *rest) = CALLS[name]

    def transform(f):
        batched = lambda f: jax.vmap(f, [0] + [None] * len(rest))  # noqa: E731
        return lambda stack, *rest: (
            with_gradients(f)(stack[0], *rest),
            with_gradients(batched(f))(stack, *rest),
            batched(with_gradients(f))(stack, *rest),
        )

    assert_agree(transform, function, reference, np.stack([first, first[::-1] * 0.75]), *rest)


@on_each_device
def test_gradients_without_jit():
    arguments = jnp.asarray(X), jnp.asarray(ALPHA)
    want = jax.jit(with_gradients(PRELU_REFERENCE))(*arguments)
    assert_close(with_gradients(PRELU)(*arguments), want)
    with jax.disable_jit():
        assert_close(with_gradients(PRELU)(*arguments), want)


@on_each_device
def test_a_scalar_may_be_a_literal_of_the_program():
    def transform(multiply):
        inner = jax.jit(lambda x, s: multiply(multiply(x, np.array(3, "float32")), s))
        return lambda x: with_gradients(jax.vmap(inner, (0, None)))(x, 0.5)

    assert_agree(transform, ops.elementwise_mul, jnp.multiply, X)


@on_each_device
def test_complex_gradients_follow_jax():
    def function(x, y):
        z = ops.elementwise_div(ops.elementwise_mul(x, 2 + 1j), y)
        return z, ops.cast(z, "float32")

    def reference(x, y):
        return x * (2 + 1j) / y, (x * (2 + 1j) / y).real

    x, y = floats(2, 3, dtype="complex64"), floats(3, dtype="complex64", low=0.5)
    assert_agree(with_gradients, function, reference, x, y)


@on_each_device
def test_halves_with_a_float32_weight_and_no_rows():
    for x in X.astype("bfloat16"), X[:0].astype("bfloat16"):
        y, got = jax.jit(with_gradients(PRELU))(x, ALPHA)
        assert_equal(got, ops.prelu_grad(x, ALPHA, y, mode="channel"))
    assert_equal(got[1], np.zeros(3, "float32"))


@on_each_device
def test_a_third_party_op_is_a_line_and_its_gradient(device):
    swiglu = et.build(
        [EXAMPLES / "swiglu.c", EXAMPLES / "swiglu_grad.c"], cuda=device == "cuda"
    ).swiglu
    arguments = floats(2, 3), floats(3)
    assert_agree(with_gradients, swiglu, lambda gate, up: jax.nn.silu(gate) * up, *arguments)
    assert "scan" not in primitives_of(jax.vmap(with_gradients(swiglu), (0, None)), *arguments)


def test_gradients_of_lists_and_of_optional_tensors(trainable, probes):
    def function(x):
        y = trainable.grow(x, np.zeros(4))[0]
        twice = trainable.grow(x, np.zeros(4), out=(False, None))[1]
        return y, trainable.two_parts(twice)[1]

    x, bias = floats(4), floats(1)
    assert_agree(with_gradients, function, lambda x: (jnp.exp(x), 2 * x[2:]), x)

    # Its gradient is 1 for each of the list, and 2 for the bias.
    assert_equal(jax.grad(lambda x: probes.total([X, x, x]))(x), np.full_like(x, 2))
    got = jax.grad(lambda xs, bias: probes.total(xs, bias), (0, 1))([x, X], bias)
    assert_equal(got, ([np.ones_like(x), np.ones_like(X)], np.full_like(bias, 2)))


def test_only_what_the_gradient_reads_is_kept():
    def kept(function, *arguments):
        back = jax.eval_shape(lambda *a: jax.vjp(function, *a)[1], *arguments)
        return [each.shape for each in jax.tree.leaves(back) if each.dtype == "float32"]

    x, y = floats(7, 2), floats(2)
    assert kept(ops.elementwise_add, x, y) == []
    assert kept(lambda x: ops.elementwise_mul(x, 2), x) == []
    assert kept(lambda x: ops.elementwise_mul(x, y), x) == [y.shape]
    assert kept(lambda x: ops.sequence_pool(x, OFFSETS, "mean"), x) == []
    assert kept(lambda x: ops.sequence_pool(x, OFFSETS, "MAX"), x) == [x.shape]


def test_derivatives_that_ops_lack_are_refused_by_name(shipped, trainable):
    x = floats(4)

    def total(x):
        return ops.elementwise_mul(x, x).sum()

    for function, words in [
        (lambda x: jax.jvp(total, [x], [x]), "elementwise_mul has no forward-mode"),
        (jax.jit(lambda x: jax.jvp(total, [x], [x])), "elementwise_mul has no forward-mode"),
        (jax.jacfwd(total), "elementwise_mul has no forward-mode"),
        (jax.grad(lambda x: jax.grad(total)(x).sum()), "mul_grad is a gradient, and ops have no"),
        (jax.grad(lambda x: shipped.silu_and_mul(x).sum()), "silu_and_mul has no gradient, as"),
        (jax.grad(lambda x: trainable.grow(x, x)[0].sum()), "grow has no gradient for shift"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            function(x)


@on_each_device
def test_an_op_that_the_loss_does_not_depend_on_needs_no_gradient(shipped):
    def loss(x):
        rounded = ops.cast(ops.cast(x, "int32"), "float32")
        return (x * rounded * shipped.ones_like(x)).sum(), shipped.silu_and_mul(x)

    x = floats(4) * 3
    assert_close(jax.jit(jax.grad(loss, has_aux=True))(x)[0], np.trunc(x))


@on_each_device
@pytest.mark.parametrize(
    ("function", "shapes", "axes", "loops"),
    [
        (ops.elementwise_sub, [(3, 4, 2), (4,)], (2, None), False),
        (ops.elementwise_sub, [(3, 4), (2,)], (None, 0), False),
        (lambda x, y: ops.elementwise_sub(x, y, axis=0), [(2, 3, 3), (3, 2)], (0, 1), False),
        (lambda x, y: ops.elementwise_sub(x, y, axis=1), [(3, 3, 3, 3), (3,)], (0, None), False),
        (PRELU, [(3, 3, 3, 3), (3,)], (1, None), False),
        (PRELU, [(0, 2, 3), (3,)], (0, None), False),
        (PRELU, [(2, 2, 3), (2, 3)], (0, 0), True),
        (lambda x, y: ops.prelu(x, y, "element"), [(2, 2, 3), (3,)], (0, None), False),
        (lambda x, y: ops.sequence_pool(x * y, OFFSETS), [(7, 2), (2,)], (1, 0), True),
    ],
)
def test_vmap_loops_only_where_broadcasting_can_not_serve(function, shapes, axes, loops):
    arguments = [floats(*shape) for shape in shapes]
    batched = jax.vmap(function, axes)
    assert ("scan" in primitives_of(batched, *arguments)) == loops
    got = jax.jit(batched)(*arguments)
    for i, sample in enumerate(np.asarray(got)):
        pairs = zip(arguments, axes, strict=True)
        np.testing.assert_array_equal(
            sample, function(*(a if axis is None else a.take(i, axis) for a, axis in pairs))
        )


@on_each_device
def test_vmap_nests_and_takes_offsets_and_references(shipped):
    def twice(f):
        return jax.vmap(jax.vmap(with_gradients(f), (0, None)), (None, 0))

    assert_agree(twice, ops.elementwise_mul, jnp.multiply, floats(2, 3), floats(4, 3))

    x, offsets = floats(7, 2), np.stack([OFFSETS, ints(0, 1, 2, 7)])
    got = jax.vmap(lambda offsets: ops.sequence_pool(x, offsets))(offsets)
    assert_equal(got, np.stack([ops.sequence_pool(x, each) for each in offsets]))

    params = jax.new_ref(jnp.asarray(x))
    jax.vmap(lambda row: shipped.sgd_step([row], [x[0]], 1))(params)
    assert_equal(params[...], x - x[0])


@on_each_device
def test_scan_remat_and_cond():
    def transform(layer):
        def step(x, alpha):
            return jax.lax.cond(alpha[0] > 0, jax.checkpoint(layer), lambda x, _: x, x, alpha), None

        return with_gradients(lambda x, alphas: jax.lax.scan(step, x, alphas)[0])

    alphas = np.float32([[0.5, -1, 2], [-1, 1, 1], [2, 0.25, -0.5]])
    assert_agree(transform, PRELU, PRELU_REFERENCE, X, alphas)


def mesh_of(device, axis_type):
    devices = jax.devices(device)[:2]
    return jax.make_mesh((len(devices),), ("batch",), (axis_type,), devices=devices)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shard_map_sums_the_gradient_of_a_shared_weight(device, axis_type, check_vma):
    def sharded(layer):
        def local(x, alpha):
            return layer(x, alpha) * jax.vmap(layer, (0, None))(x[None], alpha)[0]

        specs = {"in_specs": (P("batch"), P()), "out_specs": P("batch")}
        return with_gradients(jax.shard_map(local, check_vma=check_vma, **specs))

    with jax.set_mesh(mesh_of(device, axis_type)):
        x = jax.device_put(X, P("batch"))
        assert_agree(sharded, PRELU, PRELU_REFERENCE, x, ALPHA)
        bound = et.bind(ops.prelu, alpha=ALPHA, mode="channel").to(device)
        spread = jax.shard_map(bound, in_specs=P("batch"), out_specs=P("batch"))
        assert_equal([bound(x), jax.jit(spread)(x)], [PRELU(X, ALPHA)] * 2)


def test_shard_map_without_jit_and_with_scratch_and_lists(device):
    function, reference, (words, *rest) = CALLS["emb_layernorm"]
    mesh = mesh_of(device, AxisType.Auto)

    def sharded(layer):
        specs = {"in_specs": (P("batch"), P(), P(), P()), "out_specs": P("batch")}
        return jax.shard_map(layer, mesh=mesh, **specs)

    stack = np.concatenate([words, words[::-1]])
    assert_close(sharded(function)(stack, *rest), jax.jit(sharded(reference))(stack, *rest))
    assert_agree(lambda f: with_gradients(sharded(f)), function, reference, stack, *rest)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_outside_shard_map_a_sharded_array_is_gathered(axis_type):
    mesh = mesh_of("cpu", axis_type)
    x = floats(8, 2)
    pool = with_gradients(lambda x: ops.sequence_pool(x, ints(0, 5, 8), "sum"))
    want = jax.device_get(jax.jit(pool)(x))
    sharded = jax.device_put(x, NamedSharding(mesh, P("batch")))
    assert_close(jax.jit(pool)(sharded), want)
    with jax.set_mesh(mesh):
        assert_close(pool(sharded), want)
        assert_agree(
            lambda f: with_gradients(jax.vmap(f)),
            lambda row: ops.elementwise_mul(row, ops.sequence_pool(row, ints(0, 2))),
            lambda row: row * row.mean(),
            sharded,
        )


def test_a_call_runs_on_the_device_of_its_array():
    second = jax.devices("cpu")[1]
    y = PRELU(jax.device_put(X, second), et.from_dlpack(ALPHA))
    assert y.devices() == {second}
    assert_equal(y, PRELU(X, ALPHA))
