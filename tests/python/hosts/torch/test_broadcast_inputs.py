"""The ops of libraries/samplewise.c in PyTorch: `broadcast` inputs, when vmap needs only one call,
and autocast."""

import itertools
from functools import partial

import ext_tensor.torch  # noqa: F401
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
from support.torch_exports import Model, exported
from torch import vmap
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def compiled(function, backend="aot_eager"):
    return torch.compile(
        lambda *args: function(*args), fullgraph=True, dynamic=True, backend=backend
    )


every_way = pytest.mark.parametrize(
    "way", [lambda f: f, compiled, exported], ids=["eager", "compiled", "exported"]
)


@every_way
@every_case
def test_values_and_gradients_are_the_references(samplewise, way, case):
    name, inputs = inputs_of(case)
    got = value_and_gradients(way(getattr(samplewise, name)), inputs)
    assert_close(got, value_and_gradients(getattr(Reference, name), inputs))


@pytest.mark.parametrize("case", ["skip", "blend of equal shapes", "blend by broadcasting"])
def test_a_loss_may_use_one_output_and_track_one_input(samplewise, case):
    name, inputs = inputs_of(case)
    for output, tracked in itertools.product(range(2), range(2)):
        leaves = [x.detach().requires_grad_(i == tracked) for i, x in enumerate(inputs)]
        got, want = (
            torch.autograd.grad(loss_of(getattr(ops, name)(*leaves)[output]), leaves[tracked])
            for ops in (samplewise, Reference)
        )
        assert_close(got, want)


def test_new_sizes_compile_nothing_and_a_wrong_one_is_named(samplewise):
    counter = CompileCounterWithBackend("aot_eager")
    gated = compiled(samplewise.gated, counter)
    for b, s, h in (2, 3, 4), (5, 7, 6):
        inputs = torch.rand(s, h) > 0.5, torch.randn(b, s, h), torch.randn(s), torch.randn(b, 1, h)
        assert_close(gated(*inputs), Reference.gated(*inputs))
    assert counter.frame_count == 1
    with refused(Exception, "gate has shape [5, 2, 6], but must broadcast to [..., H]"):
        gated(*inputs[:3], torch.randn(5, 2, 6))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_step_writes_in_place_and_takes_new_rates_and_sizes(samplewise, backend):
    counter = CompileCounterWithBackend(backend)
    step = compiled(
        lambda p, velocity, g, rate: samplewise.momentum(p[1:], velocity, g, rate), counter
    )
    for rows, rate in (3, 0.5), (4, 0.25), (6, 0.125):
        p, velocity = torch.ones(rows + 1, 8), torch.full((rows, 8), 2.0)
        step(p, velocity, torch.ones(8), rate)
        assert p[:, 0].tolist() == [1] + [1 - 2 * rate] * rows
    assert counter.frame_count == 1


@every_way
def test_a_seed_may_be_a_number_or_a_tensor_and_a_step_is_traced(samplewise, way):
    def function(x, seed, velocity):
        samplewise.momentum(x, velocity, 2)
        return samplewise.noisy(x, 1, seed) + samplewise.noisy(x, x, 5)

    x, velocity = torch.ones(3), torch.zeros(3)
    assert way(function)(x, torch.tensor(2), velocity).tolist() == [8, 10, 5]
    assert (x.tolist(), velocity.tolist()) == ([0] * 3, [2] * 3)


def test_a_written_input_is_not_a_number_or_broadcast(samplewise):
    with refused(Exception, "momentum: p is written in place", "number"):
        compiled(samplewise.momentum)(1.0, torch.ones(()), torch.ones(()))
    with refused(Exception, "momentum: velocity is written in place", "shape [2, 3]", "has [3]"):
        compiled(samplewise.momentum)(torch.ones(2, 3), torch.ones(3), torch.ones(3))


@every_case
def test_vmap_is_one_call_unless_a_weight_is_batched(samplewise, case):
    for name, dims, inputs in batchings(case):
        batched = vmap(getattr(samplewise, name), dims)
        want = value_and_gradients(vmap(getattr(Reference, name), dims), inputs)
        assert_close(value_and_gradients(batched, inputs), want)
        assert kernels_run_by(samplewise, partial(batched, *inputs)) == (
            5 if needs_a_loop(name, dims) else 1
        )


@pytest.mark.parametrize("case", [case for case in CASES if case != "signs"])
def test_a_gradient_for_each_sample_is_one_call_unless_it_is_a_weights(samplewise, case):
    for name, dims, inputs in batchings(case):
        for tracked in [i for i, x in enumerate(inputs) if x.is_floating_point()]:
            ours, theirs = (
                vmap(torch.func.grad(lambda *x, op=op: loss_of(op(*x)), tracked), dims)
                for op in (getattr(samplewise, name), getattr(Reference, name))
            )
            assert_close(ours(*inputs), theirs(*inputs))
            if not needs_a_loop(name, dims):
                is_weight = needs_a_loop(name, [i == tracked for i in range(len(inputs))])
                assert kernels_run_by(samplewise, partial(ours, *inputs)) == (6 if is_weight else 2)


def test_vmap_nests_takes_an_empty_batch_and_checks_a_sample(samplewise):
    x, weight = torch.randn(2, 3, 4), torch.randn(4)
    twice = vmap(vmap(lambda row: samplewise.norm(row, weight)))
    assert_close(twice(x), Reference.norm(x, weight))
    assert kernels_run_by(samplewise, lambda: twice(x)) == 1
    assert twice(x[:0]).shape == (0, 3, 4)
    with refused(ValueError, "norm: x has shape [], but must be [..., H]"):
        vmap(samplewise.norm, (0, None))(weight, weight)
    with refused(ValueError, "keep has shape [3, 4], but must broadcast"):
        vmap(lambda row: samplewise.gated(x[0] > 0, row, weight[0]))(x[0])


def test_vmap_finds_the_samples_in_lists_and_after_a_first_dim(samplewise):
    batch, x, shift = torch.randn(5, 2, 3), torch.randn(2, 3), torch.randn(2, 1)
    batched = vmap(lambda each: samplewise.shift_each([each, x], shift))
    assert_close(batched(batch), [batch + shift, (x + shift).expand(5, 2, 3)])
    assert kernels_run_by(samplewise, lambda: batched(batch)) == 1


def test_vmap_writes_in_place_in_one_call(samplewise):
    def step(state, velocity, x):
        samplewise.decay(state, x, torch.full((4,), 2.0))
        samplewise.momentum(state, velocity, x)
        return x

    state, velocity, x = torch.randn(2, 3, 4), torch.zeros(3, 2, 4), torch.randn(2, 4)
    want = state * 2 + x[:, None] / 2
    assert kernels_run_by(samplewise, lambda: vmap(step, (1, 0, None))(state, velocity, x)) == 2
    assert_close((state, velocity), (want, x.expand(3, 2, 4)))


def test_vmap_gives_each_sample_of_a_positional_op_its_own_indices(samplewise):
    assert vmap(lambda x: samplewise.noisy(x, 0, 1))(torch.zeros(2, 3)).tolist() == [[1, 2, 3]] * 2


@pytest.mark.parametrize("way", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_under_autocast_a_float32_weight_follows_the_activations(samplewise, way):
    x, weight = torch.randn(3, 4).bfloat16(), torch.randn(4, requires_grad=True)
    narrow = weight.detach().bfloat16().requires_grad_()
    for function in (
        lambda x, weight: samplewise.norm(x, weight),
        lambda x, weight: samplewise.gated(x > 0, x, weight[:3], weight.expand(3, 4)),
        lambda x, weight: samplewise.blend(x, weight, 2)[0],
    ):
        with torch.autocast("cpu"):
            got = way(function)(x, weight)
        want = function(x, narrow)
        assert_close(got, want, rtol=0, atol=0)
        assert torch.autograd.grad(got.sum(), weight)[0].dtype == torch.float32


def test_under_autocast_the_widest_activation_or_a_written_input_decides(samplewise):
    half, full = torch.ones(3, 4).bfloat16(), torch.ones(3, 4)
    with torch.autocast("cpu"):
        assert samplewise.skip(half, full, half[0])[0].dtype == torch.float32
        assert samplewise.blend(half, full, 1)[0].dtype == torch.float32
        assert (
            samplewise.add_many(None, full[0], *[half] * 10).dtype == torch.float32
        )  # not ROWWISE
        samplewise.momentum(half, full.clone(), full)
        samplewise.decay(half, full, full[0])
    assert_close(half, torch.full_like(half, 1.25))


def test_under_autocast_and_vmap_the_ranks_of_a_sample_decide(samplewise):
    x, biases = torch.ones(3, 4).bfloat16(), torch.ones(5, 4)
    batched = vmap(lambda bias: samplewise.blend(x, bias, 2)[0])
    with torch.autocast("cpu"):
        assert_close(batched(biases), torch.full((5, 3, 4), 4).bfloat16())
        assert kernels_run_by(samplewise, lambda: batched(biases)) == 1
        # A float32 scalar keeps its digits. As a bfloat16 this one would be -1.
        assert batched(torch.tensor([-1.001]))[0].flatten()[0] < 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*The axis name")
def test_a_model_exports_to_onnx_with_a_dynamic_batch(samplewise):
    pytest.importorskip("onnxscript")
    from support.onnx_models import assert_equal, run, session_of

    def function(x, gate, weight):
        y = samplewise.norm(samplewise.gated(weight > 0, x, weight[0], gate), weight)
        return tree_leaves(
            [
                samplewise.signs(y),
                samplewise.blend(y, weight, 0.1),
                samplewise.blend(y.float(), 1, 2, x.shape[0]),
                samplewise.noisy(y, weight, 3),
                samplewise.gated_grad(weight > 0, x, weight[:3], gate, y),
            ]
        )

    def inputs(batch):
        return tuple(torch.randn(shape).double() for shape in [(batch, 3, 4), (batch, 1, 4), (4,)])

    batch = {0: torch.export.Dim.DYNAMIC}
    program = torch.onnx.export(
        Model(function), inputs(2), dynamic_shapes={"inputs": (batch, batch, None)}, verbose=False
    )
    given = inputs(5)
    assert_equal(run(session_of(program.model_proto.SerializeToString()), *given), function(*given))
