"""The gradient ops of the elementwise family, against PyTorch's autograd in float64."""

import itertools
import math
import random

import ext_tensor as et
import numpy as np
import pytest
import torch
from ext_tensor import ops
from support.asserts import assert_same, assert_within, refused
from support.layouts import LAYOUTS
from support.reference import FLOATS, HALVES, PARTS, ulp
from support.tensors import (
    LaidOut,
    all_pairs,
    blank,
    randn,
    small_integers,
    tensor_of,
    to,
    values_of,
)

FUNCTIONS = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "min": torch.minimum,
    "max": torch.maximum,
    "pow": torch.pow,
}
CASES = [*itertools.product(FUNCTIONS, FLOATS), *itertools.product(list(FUNCTIONS)[:4], PARTS)]

# The shapes of a result and of a broadcast operand. Together they take each path of the reduction.
SUMS = [
    ((70001,), ()),  # one long sum
    ((37, 1000), (37, 1)),  # a sum of each row
    ((301, 49), (301, 1)),  # of rows that start off a vector's alignment
    ((37, 1001), (37, 1)),  # of long rows that do
    ((3, 40001), (3, 1)),
    ((70, 196), (70, 1)),
    ((1500, 3), (1500, 1)),  # of rows shorter than a vector
    ((600, 264), (264,)),  # of columns, in more than one part
    ((3, 9001), (9001,)),  # of few, long rows
    ((40, 9000), (9000,)),
    ((9001, 3), (3,)),  # of rows that are read several at a time
    ((530, 67), (67,)),
    ((5, 6, 64), (6, 1)),  # on both sides of the channel
    ((5, 6, 49), (6, 1)),
    ((300, 6, 49), (6, 1)),  # where the short inner dim is left to a second pass
    ((30, 6, 401), (6, 1)),  # where the outer dim is left to it
    ((7, 300, 5), (7, 1, 5)),  # between two dims that are kept
    ((7, 1001, 3), (7, 1, 3)),
    ((300, 33, 5), (300, 1, 5)),
    ((300, 3, 3), (300, 1, 3)),
    ((3, 49, 1001), (3, 1, 1001)),
    ((2,) * 12, (2, 1) * 6),  # with more dims than a GPU kernel takes
]


def gradient_op(name):
    return getattr(ops, f"elementwise_{name}_grad")


def widened(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def terms_of(name, x, y, z_grad):
    """What each element of the result gives to the two gradients."""
    leaves = [widened(each).expand(z_grad.shape).clone().requires_grad_() for each in (x, y)]
    return torch.autograd.grad(FUNCTIONS[name](*leaves), leaves, widened(z_grad))


def assert_sum(got, terms, shape, dtype, note=""):
    """Each term is within a few units in the computing type's last place, and rounded once."""
    want, size = (values_of(each.sum_to_size(shape)) for each in (terms, terms.abs()))
    part = PARTS.get(dtype, dtype)
    bound = 16 * ulp(size, "float32" if dtype in HALVES else part) + ulp(np.abs(want), part) / 2
    assert_within(got, want, bound, dtype, note=note)


def operands(name, dtype, *shapes):
    x, y = (randn(shape, dtype) for shape in shapes)
    if name in ("div", "pow") and dtype not in PARTS:
        x, y = (x.abs() + 0.5, y) if name == "pow" else (x, y + y.sign() / 2)
    return x, y, randn(torch.broadcast_shapes(*shapes), dtype)


def assert_exact(gradients, name, x, y, z_grad, note=""):
    for got, terms, like in zip(gradients, terms_of(name, x, y, z_grad), (x, y), strict=True):
        want = terms.sum_to_size(like.shape).to(like.dtype)
        assert_same(got, want, signed_zeros=False, note=note)


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_random_broadcasts_and_layouts_match_autograd(name, dtype, device):
    rng = random.Random(name + dtype)
    for _ in range(12):
        full = [rng.choice([1, 2, 3, 8, 17, 40]) for _ in range(rng.randrange(4))]
        shapes = [[rng.choice([n, n, 1]) for n in full[rng.choice([0, 0, 1]) :]] for _ in "xy"]
        arguments = operands(name, dtype, *shapes)
        layouts = [rng.choice([*LAYOUTS, *["dense"] * 5]) for _ in range(5)]
        outs = tuple(blank(s, dtype, k, device) for s, k in zip(shapes, layouts[3:], strict=True))
        laid_out = [LaidOut(a, k, device) for a, k in zip(arguments, layouts[:3], strict=True)]
        gradient_op(name)(*laid_out, out=outs)
        for got, terms, shape in zip(outs, terms_of(name, *arguments), shapes, strict=True):
            assert_sum(got, terms, shape, dtype, note=(shapes, layouts))


@pytest.mark.parametrize("dtype", [*FLOATS, *PARTS])
def test_every_term_of_a_sum_counts_once(dtype, device):
    for shape, kept in SUMS:
        arguments = [small_integers(each, dtype) for each in (shape, kept, shape)]
        gradients = ops.elementwise_mul_grad(*to(device, *arguments))
        assert_exact(gradients, "mul", *arguments, note=(shape, kept))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32", "complex128"])
@pytest.mark.parametrize("layout", ["dense", "shifted"])
def test_the_devices_add_in_the_same_order_wherever_the_gradients_lie(dtype, layout):
    for shape, kept in SUMS[:-1]:  # a GPU splits a loop of too many dims, and so reorders it
        arguments = operands("mul", dtype, shape, kept)
        outs = blank(shape, dtype, layout, "cuda"), blank(kept, dtype, layout, "cuda")
        ops.elementwise_mul_grad(*to("cuda", *arguments), out=outs)
        for got, want in zip(outs, ops.elementwise_mul_grad(*arguments), strict=True):
            assert_same(got, want, note=(shape, kept))


@pytest.mark.parametrize("shapes", [[(130, 1), (1, 257)], [(130, 257), (130, 257)]], ids=str)
@pytest.mark.parametrize(
    "layouts", [*itertools.product(["dense", "transposed"], repeat=2)], ids=str
)
def test_both_gradients_may_be_sums_or_neither(shapes, layouts, device):
    x, y, z_grad = (small_integers(shape, "float32") for shape in [*shapes, (130, 257)])
    laid_out = LaidOut(y, layouts[0], device), LaidOut(z_grad, layouts[1], device)
    assert_exact(ops.elementwise_max_grad(x.to(device), *laid_out), "max", x, y, z_grad)


@pytest.mark.parametrize("kept", [(1, 9001), (701, 1)], ids=str)
@pytest.mark.parametrize("name", ["add", "mul"])
def test_a_gradient_larger_than_the_cache_is_stored_beside_a_sum(name, kept, device):
    x, y = small_integers((701, 9001), "float16"), small_integers(kept, "float16")
    x_grad, y_grad = gradient_op(name)(*to(device, x, y, x))
    assert torch.equal(x_grad.cpu(), x if name == "add" else x * y)
    assert_same(y_grad, (x if name == "add" else x * x).float().sum_to_size(kept).half())


def test_z_grad_may_be_one_value_expanded(device):
    x, y = small_integers((70, 33), "float32"), small_integers((33,), "float32")
    z_grad = torch.full((), 2.0, device=device).expand(70, 33)
    assert_exact(ops.elementwise_mul_grad(*to(device, x, y), z_grad), "mul", x, y, z_grad.cpu())
    assert_exact(ops.elementwise_sub_grad(*to(device, x, y), z_grad), "sub", x, y, z_grad.cpu())


@pytest.mark.parametrize("name", ["sub", "mul", "max"])
@pytest.mark.parametrize("low_first", [False, True])
def test_axis_lines_the_lower_rank_up(name, low_first, device):
    for high, low, axis, aligned in [
        ((2, 3, 4, 5), (3,), 1, (3, 1, 1)),
        ((2, 3, 4, 5), (3, 4), 1, (3, 4, 1)),
        ((2, 3, 4), (4, 1), 2, (4,)),
        ((2, 1, 4), (3,), 1, (3, 1)),
        ((3, 1, 1), (3,), 0, (3, 1, 1)),
    ]:
        shapes = [high, low, torch.broadcast_shapes(high, aligned)]
        a, b, z_grad = (small_integers(shape, "float32") for shape in shapes)
        step = -1 if low_first else 1
        got = gradient_op(name)(*to(device, *[a, b][::step], z_grad), axis=axis)[::step]
        assert got[1].shape == low
        got = [got[0], got[1].reshape(aligned)]
        assert_exact(got[::step], name, *[a, b.reshape(aligned)][::step], z_grad, note=low)


@pytest.mark.parametrize("name", ["mul", "div", "min", "max", "pow"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_zeros_ties_infinities_and_nan_are_as_in_pytorch(name, dtype, device):
    values = np.array([0, -0.0, 1, -1, 2, -2, 0.5, math.inf, -math.inf, math.nan])
    x, y = (tensor_of(side, dtype) for side in all_pairs(values))
    z_grad = torch.full_like(x, 3)
    gradients = gradient_op(name)(*to(device, x, y, z_grad))
    for got, want in zip(gradients, terms_of(name, x, y, z_grad), strict=True):
        assert_within(got, want, 8 * ulp(values_of(want), dtype), dtype)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("kept", [(50, 67), (67,), (50, 1)], ids=str)
def test_one_gradient_is_the_same_without_the_other(name, kept, device):
    arguments = to(device, *operands(name, "float32", (50, 67), kept))
    both = gradient_op(name)(*arguments)
    assert gradient_op(name)(*arguments, out=(False, False)) == (None, None)
    for side, out in enumerate([(None, False), (False, None)]):
        got = gradient_op(name)(*arguments, out=out)
        assert got[1 - side] is None
        assert_same(got[side], both[side])


@pytest.mark.parametrize(
    ("name", "side", "unread"),
    [("add", 0, "xy"), ("sub", 1, "xy"), ("mul", 0, "x"), ("mul", 1, "y"), ("div", 0, "x")],
)
def test_an_input_that_is_not_read_needs_no_values(name, side, unread, device):
    x, y, z_grad = to(device, *operands(name, "float32", (5, 6, 7), (6, 1)))
    want = gradient_op(name)(x, y, z_grad)[side]
    given = {"x": x, "y": y}
    for key in unread:
        given[key] = torch.full((), math.nan, device=device).expand(given[key].shape)
    out = [(None, False), (False, None)][side]
    assert_same(gradient_op(name)(**given, z_grad=z_grad, out=out)[side], want)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("side", [0, 1])
def test_an_operand_may_be_a_number_or_a_scalar_on_the_cpu(name, dtype, side, device):
    computing = "float32" if dtype in HALVES else dtype
    tensor, z_grad = randn((300,), dtype).abs() + 0.5, randn((300,), dtype)
    scalar, step = tensor_of(1.1, computing), -1 if side == 0 else 1
    terms = terms_of(name, *[tensor, scalar][::step], z_grad)[::step]
    for given in (1.1, scalar):
        got = gradient_op(name)(*[tensor.to(device), given][::step], z_grad.to(device))[::step]
        assert_sum(got[0], terms[0], tensor.shape, dtype)
        assert_sum(got[1], terms[1], (), computing)


@pytest.mark.parametrize("name", ["add", "mul", "pow"])
@pytest.mark.parametrize("shapes", [[(0, 3), (3,)], [(2, 1), (2, 0)], [(0,), ()]], ids=str)
def test_an_empty_result_gives_zeros(name, shapes, device):
    outs = tuple(blank(shape, "float32", "dense", device) for shape in shapes)
    gradient_op(name)(*to(device, *operands(name, "float32", *shapes)), out=outs)
    for got, shape in zip(outs, shapes, strict=True):
        assert_same(got, torch.zeros(shape))


@pytest.mark.parametrize("name", ["add", "mul"])
def test_channels_last_stays_channels_last(name, device):
    x, y, z_grad = to(device, *operands(name, "float32", (2, 8, 5, 5), (8, 1, 1)))
    x, z_grad = (each.contiguous(memory_format=torch.channels_last) for each in (x, z_grad))
    assert gradient_op(name)(x, y, z_grad)[0].stride() == x.stride()


@pytest.mark.parametrize("kept", [(), (700,), (900, 1)], ids=str)
def test_the_bits_do_not_depend_on_the_thread_count(kept, device):
    arguments = to(device, *operands("pow", "float32", (900, 700), kept))
    et.set_num_threads(1)
    first = ops.elementwise_pow_grad(*arguments)
    for threads in (2, 7):
        et.set_num_threads(threads)
        for got, want in zip(ops.elementwise_pow_grad(*arguments), first, strict=True):
            assert_same(got, want)


@pytest.mark.parametrize("shape", [(3,), (1, 3), (1, 2, 3), (4, 2, 3), (2, 4), ()], ids=str)
def test_a_z_grad_of_another_shape_is_refused(shape):
    with refused(ValueError, "elementwise_add_grad", "z_grad", str(list(shape)), "[2, 1]", "[3]"):
        ops.elementwise_add_grad(torch.ones(2, 1), torch.ones(3), torch.ones(shape))


def test_operands_that_the_op_refuses_are_refused():
    with refused(ValueError, "elementwise_mul_grad", "[2]", "[3]", "broadcast"):
        ops.elementwise_mul_grad(torch.ones(2), torch.ones(3), torch.ones(3))
    with refused(TypeError, "elementwise_mul_grad", "int64"):
        ops.elementwise_mul_grad(*[torch.arange(3)] * 3)


@pytest.mark.gpu
def test_a_gradient_can_be_captured_in_a_graph():
    arguments = [small_integers(shape, "float32") for shape in [(600, 40), (40,), (600, 40)]]
    on_gpu = [torch.zeros_like(each, device="cuda") for each in arguments]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gradients = ops.elementwise_mul_grad(*on_gpu)
    for target, source in zip(on_gpu, arguments, strict=True):
        target.copy_(source)
    graph.replay()
    assert_exact(gradients, "mul", *arguments)
