"""Sets JAX up, and gives a call of each built-in op. The tests' measure is the plain call."""

import os

import ext_tensor as et
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ext_tensor import ops

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # as other tests share the GPU
jax.config.update("jax_num_cpu_devices", 2)

everywhere = pytest.mark.usefixtures("device")


@pytest.fixture(autouse=True)
def default_device(request):
    """Where it is imported, a test runs on its `device`, on the GPU if so marked, or on the CPU."""
    if "device" in request.fixturenames:
        kind = request.getfixturevalue("device")
    else:
        kind = "cuda" if request.node.get_closest_marker("gpu") else "cpu"
    with jax.default_device(jax.devices(kind)[0]):
        yield


def floats(*shape, dtype="float32", low=-1.0):
    """Arrays of one shape differ by their lower bound alone."""
    random = np.random.default_rng([*shape, int(abs(low) * 100)])
    values = random.uniform(low, 2, shape)
    return (values + 1j * random.uniform(low, 2, shape) if "complex" in dtype else values).astype(
        dtype
    )


def ints(*values):
    return np.array(values, np.int32)


def as_jax(tree):
    return jax.tree.map(jnp.asarray, tree)


def plainly(function, *arguments):
    """Runs a function of ops with no JAX in the calls, on the device that JAX is using."""
    given = jax.tree.map(et.from_dlpack, as_jax(arguments))
    return jax.tree.map(lambda each: np.asarray(jnp.from_dlpack(each)), function(*given))


def assert_equal(got, want):
    def check(array, expected):
        assert isinstance(array, jax.Array)
        np.testing.assert_array_equal(np.asarray(array), np.asarray(expected), strict=True)

    jax.tree.map(check, got, want)


def assert_close(got, want):
    def check(array, expected):
        assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(array, expected, rtol=2e-5, atol=2e-5)

    jax.tree.map(check, got, want)


def primitives_of(function, *arguments):
    return [equation.primitive.name for equation in jax.make_jaxpr(function)(*arguments).eqns]


OFFSETS, IDS = ints(0, 3, 3, 7), ints([4, 0, 4], [1, 2, 3])
BAG_IDS = ints(3, 0, 2, 1, 3, 3, 0)
BOUNDS = (0, 3), (3, 3), (3, 7)
BINARY = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "min": jnp.minimum,
    "max": jnp.maximum,
    "pow": jnp.power,
}


def _pool(x, reduce):
    return jnp.stack([reduce(x[a:b], 0) if b > a else jnp.zeros(x.shape[1:]) for a, b in BOUNDS])


def _emb_layernorm(words, places, scale, bias):
    v = words[IDS] + places[IDS[1:]]
    return (
        scale * (v - v.mean(-1, keepdims=True)) / jnp.sqrt(v.var(-1, keepdims=True) + 1e-5) + bias
    )


def _embedding_pool(words, places, weights):
    def slots(count):
        return [beside(words, BAG_IDS)] * count, [beside(words, OFFSETS)] * count

    shared = {"pool_types": ["sum", "mean", "sum"], "table_of": [1, 0, 1]}
    return [
        ops.embedding_pool(*slots(2), [words, places], pool_types=["max", "mean"]),
        ops.embedding_pool(*slots(3), [words, places], [weights] * 3, **shared),
    ]


def _embedding_pool_in_jax(words, places, weights):
    words, places, weights = words[BAG_IDS], places[BAG_IDS], weights[:, None]
    of_places = _pool(places * weights, jnp.sum)
    return [
        jnp.concatenate([_pool(words, jnp.max), _pool(places, jnp.mean)], 1),
        jnp.concatenate([of_places, _pool(words * weights, jnp.mean), of_places], 1),
    ]


# Each is a function of ops, the same in jax.numpy, and the floats that both take.
CASES = {
    "elementwise": (
        lambda x, y: [getattr(ops, f"elementwise_{name}")(x, y, axis=1) for name in BINARY],
        lambda x, y: [function(x, y[:, None]) for function in BINARY.values()],
        (floats(2, 3, 4, low=0.5), floats(3, low=0.5)),
    ),
    "numbers": (
        lambda x: ops.elementwise_sub(2, ops.elementwise_mul(x, 0.25)),
        lambda x: 2 - x * 0.25,
        (floats(5),),
    ),
    "prelu": (
        lambda x, alpha: ops.prelu(x, alpha, mode="channel"),
        lambda x, alpha: jnp.where(x > 0, x, x * alpha[:, None]),
        (floats(2, 3, 4), floats(3)),
    ),
    "cast": (
        lambda x: ops.cast(x, jnp.complex64),
        lambda x: x.astype(jnp.complex64),
        (floats(3, 2),),
    ),
    "sequence_pool": (
        lambda x: [ops.sequence_pool(x, beside(x, OFFSETS), kind) for kind in ("max", "mean")],
        lambda x: [_pool(x, jnp.max), _pool(x, jnp.mean)],
        (floats(7, 2, 3),),
    ),
    "sequence_pool_concat": (
        lambda x, y: ops.sequence_pool_concat([x, y], [beside(x, OFFSETS)] * 2, ["sum", "MIN"]),
        lambda x, y: jnp.concatenate([_pool(x, jnp.sum), _pool(y, jnp.min)], 1),
        (floats(7, 2), floats(7, 3)),
    ),
    "emb_layernorm": (
        lambda words, places, scale, bias: ops.emb_layernorm(
            [beside(words, IDS), beside(words, IDS[1:])], [words, places], scale, bias
        ),
        _emb_layernorm,
        (floats(5, 6), floats(4, 6), floats(6), floats(6, low=0)),
    ),
    "embedding_pool": (
        _embedding_pool,
        _embedding_pool_in_jax,
        (floats(5, 2), floats(4, 3), floats(7)),
    ),
}


def beside(x, constant):
    """A plain call wants one place. A call in JAX takes the NumPy array as it is."""
    return et.from_dlpack(constant).copy_to(x.place) if isinstance(x, et.Tensor) else constant
