"""The ops of libraries/samplewise.c in JAX: `broadcast` inputs, and when vmap needs only one
call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support.asserts import refused
from support.samplewise import (
    CASES,
    Reference,
    batchings,
    every_case,
    inputs_of,
    kernels_run_by,
    loss_of,
    needs_a_loop,
    value_and_gradients,
)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def as_jax(tensors):
    return [jnp.asarray(x.numpy()) for x in tensors]


def assert_close(got, want):
    got = [torch.tensor(np.array(each)) for each in jax.tree.leaves(got)]
    torch.testing.assert_close(got, jax.tree.leaves(want))


def loss_in_jax(function):
    def loss(*inputs):
        results = jax.tree.leaves(function(*inputs))
        return sum(jnp.sin(y).sum() for y in results if y.dtype != bool)

    return loss


def floats_among(inputs):
    return [i for i, x in enumerate(inputs) if x.is_floating_point()]


def assert_matches(function, reference, inputs):
    want, gradients = value_and_gradients(reference, inputs)
    assert_close(jax.jit(function)(*as_jax(inputs)), want)
    got = jax.jit(jax.grad(loss_in_jax(function), floats_among(inputs)))(*as_jax(inputs))
    assert_close(got, gradients or [torch.zeros_like(x) for x in inputs])


def kernel_count(samplewise, function, *arrays):
    return kernels_run_by(samplewise, lambda: jax.block_until_ready(function(*arrays)))


@every_case
def test_values_and_gradients_are_the_references(samplewise, x64, case):
    name, inputs = inputs_of(case)
    assert_matches(getattr(samplewise, name), getattr(Reference, name), inputs)


def test_without_x64_halves_have_float32_statistics_and_a_seed_may_be_int32(samplewise):
    x = jnp.ones((2, 3), jnp.bfloat16)
    assert samplewise.signs(x)[1].dtype == jnp.float32
    assert jax.grad(lambda x: samplewise.norm(x, x[0]).sum())(x).dtype == jnp.bfloat16
    assert jax.jit(samplewise.noisy)(x[0], 1.0, 5).tolist() == [7, 8, 2]


@every_case
def test_vmap_is_one_call_unless_a_weight_is_batched(samplewise, x64, case):
    for name, dims, inputs in batchings(case):
        batched = jax.vmap(getattr(samplewise, name), dims)
        assert_matches(batched, torch.vmap(getattr(Reference, name), dims), inputs)
        assert kernel_count(samplewise, batched, *as_jax(inputs)) == (
            5 if needs_a_loop(name, dims) else 1
        )


@pytest.mark.parametrize("case", [case for case in CASES if case != "signs"])
def test_a_gradient_for_each_sample_is_one_call_unless_it_is_a_weights(samplewise, x64, case):
    for name, dims, inputs in list(batchings(case))[:3]:
        reference = getattr(Reference, name)
        for tracked in floats_among(inputs):
            ours = jax.jit(
                jax.vmap(jax.grad(loss_in_jax(getattr(samplewise, name)), tracked), dims)
            )
            theirs = torch.func.grad(lambda *x, op=reference: loss_of(op(*x)), tracked)
            assert_close(ours(*as_jax(inputs)), torch.vmap(theirs, dims)(*inputs))
            if not needs_a_loop(name, dims):
                is_weight = needs_a_loop(name, [i == tracked for i in range(len(inputs))])
                assert kernel_count(samplewise, ours, *as_jax(inputs)) == (6 if is_weight else 2)


def test_vmap_finds_the_samples_in_lists_and_after_a_first_dim(samplewise):
    batch, x, shift = inputs = torch.randn(5, 2, 3), torch.randn(2, 3), torch.randn(2, 1)
    batched = jax.vmap(
        lambda each, x, shift: samplewise.shift_each([each, x], shift), (0, None, None)
    )
    assert_close(batched(*as_jax(inputs)), [batch + shift, (x + shift).expand(5, 2, 3)])
    assert kernel_count(samplewise, batched, *as_jax(inputs)) == 1


def test_vmap_writes_references_in_one_call(samplewise):
    def step(state, x):
        state, velocity = jax.new_ref(state), jax.new_ref(state * 0)
        samplewise.decay(state, x, jnp.full(4, 2.0))
        samplewise.momentum(state, velocity, x)
        return state[...], velocity[...]

    state, x = torch.randn(3, 2, 4), torch.randn(2, 4)
    batched = jax.jit(jax.vmap(step, (0, None)))
    assert_close(batched(*as_jax([state, x])), (state * 2 + x / 2, x.expand(3, 2, 4)))
    assert kernel_count(samplewise, batched, *as_jax([state, x])) == 2


def test_vmap_gives_each_sample_of_a_positional_op_its_own_indices(samplewise):
    assert (
        jax.vmap(lambda x: samplewise.noisy(x, 0, 1))(jnp.zeros((2, 3))).tolist() == [[1, 2, 3]] * 2
    )


def test_a_broadcast_input_may_have_symbolic_dims(samplewise):
    def shapes(*texts):
        scope = jax.export.SymbolicScope()
        return [
            jax.ShapeDtypeStruct(jax.export.symbolic_shape(t, scope=scope), "float32")
            for t in texts
        ]

    def gated(x, scale, gate):
        return samplewise.gated(x > 0, x, scale, gate)

    assert str(jax.eval_shape(gated, *shapes("b, s, h", "s", "b, 1, h")).shape) == "(b, s, h)"
    with refused(ValueError, "scale has shape [b], but must broadcast to [...], which is [b, s]"):
        jax.eval_shape(gated, *shapes("b, s, h", "b", "h"))
