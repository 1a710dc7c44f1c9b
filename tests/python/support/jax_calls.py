"""Sets JAX up, and makes the catalogue's calls with its arrays.

Tests compare a call in JAX with a plain call, which is one on our own Tensors, and with jax.numpy.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

import ext_tensor as et
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ext_tensor import ops

from support.catalogue import SMALL_CALLS
from support.inputs import NumpyInputs, map_arrays
from support.random_cases import flat

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # as other tests share the GPU
jax.config.update("jax_num_cpu_devices", 2)

on_each_device = pytest.mark.usefixtures("device")


@pytest.fixture(autouse=True)
def default_device(request):
    """Makes JAX use the test's `device`, or else the GPU if it is so marked, or else the CPU."""
    if "device" in request.fixturenames:
        kind = request.getfixturevalue("device")
    else:
        kind = "cuda" if request.node.get_closest_marker("gpu") else "cpu"
    with jax.default_device(jax.devices(kind)[0]):
        yield


def floats(*shape, dtype="float32", low=-1.0):
    """Values from `low` to 2. The same shape and bound always give the same values."""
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
    """Runs a function of ops on our own Tensors, on the device that JAX is using."""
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


class JaxCall(NamedTuple):
    function: Callable  # of the float arrays alone, which are those that can have a gradient
    reference: Callable | None  # the same in jax.numpy
    arrays: list


def _on_place_of(x, constant):
    """A plain call needs all its tensors on one place. A call in JAX takes NumPy arrays as is."""
    return et.from_dlpack(constant).copy_to(x.place) if isinstance(x, et.Tensor) else constant


def small_call(label):
    """One of the catalogue's small calls, with its integer tensors and attributes filled in."""
    call = SMALL_CALLS[label]
    arguments = call.arguments(NumpyInputs())

    def filled_in(arrays):
        rest = iter(arrays)
        return map_arrays(
            lambda each: next(rest) if each.dtype.kind == "f" else _on_place_of(arrays[0], each),
            arguments,
        )

    in_numpy = call.entry.in_numpy
    return JaxCall(
        lambda *arrays: call.op(*filled_in(arrays)),
        in_numpy and (lambda *arrays: in_numpy(jnp, *filled_in(arrays))),
        [x for x in flat(arguments) if isinstance(x, np.ndarray) and x.dtype.kind == "f"],
    )


def _with_numbers(x):
    return ops.elementwise_sub(2, ops.elementwise_mul(x, 0.25))


CALLS = {label: small_call(label) for label in SMALL_CALLS}
CALLS["numbers"] = JaxCall(_with_numbers, lambda x: 2 - x * 0.25, [floats(5)])


def run_reference(function, *arguments):
    """Under jit. On the CPU it is not optimised, as compiling takes far longer than running."""
    is_on_cpu = jax.config.jax_default_device.platform == "cpu"
    options = {"xla_backend_optimization_level": 0} if is_on_cpu else None
    return jax.jit(function, compiler_options=options)(*arguments)
