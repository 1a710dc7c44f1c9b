"""Ops under vmap, torch.func, autocast, inference mode, and other things that intercept calls."""

import ext_tensor.torch  # noqa: F401
import pytest
import torch
from ext_tensor import ops
from support.asserts import refused
from support.catalogue import TRAINABLE_CALLS
from support.torch_calls import (
    TorchInputs,
    leaves_of,
    model,
    small_call,
    value_and_gradients,
    with_leaves,
)
from torch.func import grad, vmap
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode


def looped(function, batches, dims):
    size = next(b.shape[d] for b, d in zip(batches, dims, strict=True) if d is not None)
    samples = [
        [b if d is None else b.select(d, i) for b, d in zip(batches, dims, strict=True)]
        for i in range(size)
    ]
    return torch.stack([function(*sample) for sample in samples])


def calls_in(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    ours = [event for event in profile.events() if event.name.startswith("ext_tensor::")]
    return sum(not any(child in ours for child in event.cpu_children) for event in ours)


@pytest.mark.parametrize("case", TRAINABLE_CALLS)
def test_vmap_equals_a_loop_over_any_of_the_inputs(case, device):
    op, arguments = small_call(case, device)
    leaves = leaves_of(arguments)

    def function(*leaves):
        return op(*with_leaves(arguments, leaves))

    choices = [[0] * len(leaves), *([-1 if x is one else None for x in leaves] for one in leaves)]
    for dims in choices:
        batches = [
            x if d is None else torch.stack([x, x * 1.5, x * 0.5], d)
            for x, d in zip(leaves, dims, strict=True)
        ]
        got = value_and_gradients(vmap(function, tuple(dims)), batches)
        assert_close(
            got, value_and_gradients(lambda *b, dims=dims: looped(function, b, dims), batches)
        )


def test_vmap_of_a_pointwise_op_is_one_call():
    x, y = torch.randn(50, 3), torch.randn(4, 50, 1)
    assert calls_in(lambda: vmap(ops.elementwise_add, (0, 1))(x, y)) == 1
    assert calls_in(lambda: vmap(vmap(lambda x: ops.elementwise_mul(x, 2)))(x)) == 1
    assert calls_in(lambda: vmap(lambda x: ops.prelu(x, y[0, :1, 0]))(x)) == 1


def test_vmap_does_not_take_the_batch_for_a_channel_of_the_same_size():
    x, alpha = torch.randn(3, 3, 3, 3), torch.randn(3)
    for function in (
        lambda x: ops.prelu(x, alpha, "channel"),
        lambda x: ops.elementwise_add(x, alpha, 0),
    ):
        assert_close(vmap(function)(x), looped(function, [x], [0]))


def test_vmap_takes_an_empty_batch_and_batched_offsets():
    offsets = torch.tensor([[0, 1, 4], [0, 3, 4]])
    pool = vmap(lambda x, offsets: ops.sequence_pool(x, offsets, "sum"))
    assert pool(torch.ones(2, 4), offsets).tolist() == [[1, 3], [3, 1]]
    assert pool(torch.ones(0, 4, 5), offsets[:0]).shape == (0, 2, 5)


def test_vmap_serves_lists_and_writes_in_place(shipped):
    x = torch.randn(4, 6)
    assert_close(vmap(lambda x: shipped.chunk(x, 2))(x), list(x.chunk(2, 1)))

    def step(param, gradient):
        shipped.sgd_step([param], [gradient], 1)
        return param

    want = x - 1
    vmap(step, (0, None))(x, torch.ones(6))
    assert_close(x, want)
    with refused(RuntimeError, "sgd_step: params is written in place", "batched"):
        vmap(step, (None, 0))(torch.ones(6), x)
    with refused(RuntimeError, "positives", "depends on the data"):
        vmap(shipped.positives)(x)


def test_per_sample_gradients_and_jacobians_match_autograd(device):
    make = TorchInputs(device)
    _, offsets, table, *rest = make.for_model(2, 3)
    ids = make.ids(7, 4, 5)

    def loss(table, ids):
        return model(ids, offsets, table, *rest).square().sum()

    want = torch.stack([torch.autograd.grad(loss(table, each), table)[0] for each in ids])
    assert_close(vmap(grad(loss), (None, 0))(table, ids), want)

    def function(table):
        return model(ids[0], offsets, table, *rest)

    assert_close(
        torch.func.jacrev(function)(table), torch.autograd.functional.jacobian(function, table)
    )


def test_functionalize_sees_the_call():
    x = torch.ones(3, 4)
    assert_close(torch.func.functionalize(lambda x: ops.elementwise_add(x[1:], 1))(x), x[1:] + 1)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_takes_mixed_floats_to_the_widest(compiled, device):
    def function(x, weight):
        with torch.autocast(device, torch.bfloat16):
            half = x @ x
            return (
                ops.elementwise_mul(half, weight),
                ops.elementwise_add(half, half.half()),
                ops.elementwise_add(half, 0.1),
                ops.elementwise_add(half, torch.tensor(0.1)),
                ops.prelu(half, weight, "channel"),
            )

    x, weight = (TorchInputs(device, torch.float32).leaf(*shape) for shape in [(3, 3), (3,)])
    run = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    results = run(x, weight)
    assert [each.dtype for each in results] == [torch.float32] * 2 + [torch.bfloat16] * 3
    sum(each.sum() for each in results).backward()
    assert x.grad.dtype == weight.grad.dtype == torch.float32
    with torch.no_grad():
        assert_close(run(x, weight), results)


def test_autocast_widens_to_a_dtype_that_the_op_takes(shipped):
    image, corners = torch.randn(1, 4, 4).bfloat16(), torch.zeros(1, 2, dtype=torch.int64)
    with torch.autocast("cpu"):
        got = shipped.roi_crop(image, corners, 2)
    assert_close(got, shipped.roi_crop(image.float(), corners, 2))


def test_autocast_reaches_into_vmap():
    with torch.autocast("cpu"):
        got = vmap(ops.elementwise_add)(torch.ones(2, 3).bfloat16(), torch.ones(2, 3))
    assert_close(got, torch.full((2, 3), 2.0))


def test_autocast_never_casts_an_integer_or_what_is_written(shipped):
    half, full = torch.ones(2, 4).bfloat16(), torch.ones(2, 4)
    with torch.autocast("cpu"):
        with refused(TypeError, "elementwise_add", "int64"):
            ops.elementwise_add(half, full.long())
        with refused(TypeError, "add_rms_norm", "bfloat16"):
            shipped.add_rms_norm(full, half)
        shipped.sgd_step([full], [half], 1)
    assert not full.any()


@pytest.mark.usefixtures("fresh_compiler")
def test_inference_mode_gives_the_same_values(device):
    arguments = TorchInputs(device).for_model(3, 0, 5)
    want = model(*arguments)
    with torch.inference_mode():
        for function in model, torch.compile(model, fullgraph=True, backend="aot_eager"):
            got = function(*arguments)
            assert got.is_inference()
            assert_close(got, want)
        assert torch.ops.ext_tensor.elementwise_add(got, got).is_inference()


def test_a_subclass_gets_its_own_kind_back():
    class Tagged(torch.Tensor):
        pass

    got = ops.elementwise_add(torch.ones(2), torch.ones(2).as_subclass(Tagged))
    assert (type(got), got.tolist()) == (Tagged, [2, 2])


def test_a_default_device_changes_no_result(shipped, probes):
    x, out = torch.ones(4), torch.empty(4)
    with torch.device("meta"):
        assert ops.elementwise_add(x, 1, out=out) is out
        pieces = shipped.chunk(x, 2, out=[False, out[:2]])
        assert probes.converted(x).dtype == torch.float16
        with refused(ValueError, "elementwise_add: out is [2]", "[4]"):
            ops.elementwise_add(x, 1, out=out[:2])
        with refused(TypeError, "elementwise_add: out is torch.float64"):
            ops.elementwise_add(x, 1, out=out.double())
    assert (pieces[0], out.tolist()) == (None, [1, 1, 2, 2])


def test_a_write_to_another_kind_of_array_is_made_or_refused(shipped):
    ones, array = torch.ones(2), torch.zeros(2).numpy()
    with torch.device("cpu"):
        assert ops.elementwise_add(ones, 2, out=array) is array
        shipped.sgd_step([array], [ones], 1)
        with refused(BufferError, "sgd_step: params", "negative strides"):
            shipped.sgd_step([array[::-1]], [ones], 1)
        array.flags.writeable = False
        with refused(BufferError, "elementwise_add: out", "read-only"):
            ops.elementwise_add(ones, 1, out=array)
    assert array.tolist() == [2, 2]


def test_attributes_and_their_defaults_reach_the_kernel_through_the_dispatcher(probes):
    given = {
        "limit": float("-inf"),
        "label": 'a "b"',
        "modes": ["UP", "down"],
        "flags": [True, False],
    }
    for keywords in {}, given:
        got = torch.ops.probes.echo(**keywords)
        assert torch.equal(got, torch.from_dlpack(probes.echo(**keywords)))


def test_the_backward_through_vmap_does_work_in_proportion_to_the_batch():
    class Counting(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            self.elements += result.numel() if isinstance(result, torch.Tensor) else 0
            return result

    def elements_made(samples):
        x, offsets = torch.ones(samples, 3, 2, requires_grad=True), torch.tensor([0, 3])
        y = torch.vmap(lambda rows: ops.sequence_pool(rows, offsets, "sum"))(x)
        with Counting() as counting:
            y.sum().backward()
        return counting.elements

    assert elements_made(40) <= 4 * elements_made(10)
