"""What a declaration can say of gradients (`nograd`, `saved`, absent and equal ones), in JAX, and
float attributes that change from call to call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ext_tensor import ops
from support.asserts import refused
from support.jax_calls import on_each_device, primitives_of

pytestmark = on_each_device
SCHEDULE = [0.5 + n / 8 for n in range(12)]


@pytest.fixture(params=["eager", "jit"])
def way(request):
    return jax.jit if request.param == "jit" else lambda function: function


def gradient_of(function, way):
    return way(jax.grad(lambda x: function(x).sum()))(jnp.float32([1, -2])).tolist()


def test_an_output_whose_gradient_is_not_taken_may_only_go_unused(declared, way):
    assert gradient_of(lambda x: declared.forgets_square(x)[0], way) == [3, 12]
    with refused(RuntimeError, "forgets_square", "square_grad", "stop_gradient"):
        gradient_of(lambda x: sum(declared.forgets_square(x)), way)


def test_a_nograd_output_is_a_constant(declared, way):
    assert gradient_of(lambda x: sum(declared.freezes_square(x)), way) == [3, 12]


@pytest.mark.parametrize("op", ["saves_square", "may_save_square"])
def test_a_saved_output_reaches_the_gradient_and_not_the_caller(op, declared, way):
    function = getattr(declared, op)
    assert way(function)(jnp.float32([1, -2])).tolist() == [1, -8]
    assert way(jax.vmap(function))(jnp.float32([[1], [-2]])).tolist() == [[1], [-8]]
    assert gradient_of(function, way) == [3, 12]


@pytest.mark.parametrize(("used", "want"), [([0], [3, 12]), ([1], [2, -4]), ([0, 1], [5, 8])])
def test_the_gradient_of_an_unused_output_is_absent_and_not_zeros(used, want, declared, way):
    assert gradient_of(lambda x: sum(declared.powers(x)[i] for i in used), way) == want


def test_equal_gradients_are_computed_once_or_not_at_all(declared, way):
    ones = jnp.ones(2)
    assert gradient_of(lambda x: declared.residual(x, 3 * x, 5 * x), way) == [13, 13]
    _, to_skip = jax.vjp(lambda x: declared.residual(ones, ones, x), ones)
    assert primitives_of(to_skip, ones) == []


def test_an_array_of_numpy_may_be_refilled_before_the_backward():
    array = np.full(64, 2, np.float32)
    _, backward = jax.vjp(lambda x: ops.elementwise_mul(x, array), jnp.ones(64))
    array[:] = 100
    assert backward(jnp.ones(64))[0].tolist() == [2] * 64


@pytest.fixture
def compilations():
    seen = []

    def note(event, *_, **__):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield seen
    jax.monitoring.unregister_event_duration_listener(note)


def test_a_changing_float_compiles_nothing(declared, way, compilations):
    def loss(x, by):
        return ops.elementwise_mul(declared.times(x, by, [by]), by).sum()

    step, x = way(jax.value_and_grad(loss)), jnp.ones(1)
    step(x, 0.25)
    assert compilations
    compilations.clear()
    results = [step(x, by) for by in SCHEDULE]
    assert not compilations
    assert [(y.item(), slope.item()) for y, slope in results] == [(b**3, b**3) for b in SCHEDULE]


def test_a_schedule_may_be_computed_within_a_loop(declared):
    w = jax.new_ref(jnp.zeros(2))
    jax.lax.map(lambda rate: declared.step(w, jnp.ones(2), rate), jnp.float32(SCHEDULE))
    assert w[...].tolist() == [-sum(SCHEDULE)] * 2


def test_each_sample_may_have_its_own_float(declared):
    y = jax.vmap(lambda by: declared.times(jnp.ones(1), by))(jnp.float32([2, 3]))
    assert y.tolist() == [[2], [3]]


def test_an_attribute_has_no_gradient(declared):
    with refused(TypeError, "times", "by", "stop_gradient"):
        jax.grad(lambda by: declared.times(jnp.ones(1), by).sum())(2.0)


def test_a_float_that_decides_a_shape_must_be_known(declared):
    assert declared.head(jnp.arange(8.0), 0.25).tolist() == [0, 1]
    with refused((TypeError, ValueError), "head", "share"):
        jax.jit(declared.head)(jnp.arange(8.0), 0.25)
