"""Ops made by EXT_POINTWISE and EXT_POINTWISE_GRAD, on both devices.

test_pointwise_macro_compilers.py has what differs between languages, flags and instruction sets.
"""

import itertools
from functools import partial

import ext_tensor as et
import numpy as np
import pytest
import torch
from support import tensors
from support.asserts import assert_same, assert_within, refused
from support.expressions import check_forms, check_menu
from support.layouts import LAYOUTS
from support.paths import LIBRARIES
from support.reference import FLOATS, HALVES, ulp
from support.tensors import LaidOut, blank, randn, to, values_of

WIDE = ["float32", "float64"]


@pytest.fixture(scope="module")
def lines():
    return et.build(LIBRARIES / "lines.c")


def swiglu(gate, up):
    return torch.sigmoid(gate) * gate * up


def multiply_add(a, b, c):
    return a * b + c


def eight(x, y, call, f, t, which, name, target):
    return x + 2 * y + 3 * call + 4 * f + 5 * t + 6 * which + 7 * name + x * target


def doubled(*inputs):
    return [x.double() for x in inputs]


small_integers = partial(tensors.small_integers, most=8)


def assert_near(got, want, dtype, scale=0.0):
    """Within a few units in the computing type's last place, and then rounded once."""
    want = values_of(want)
    bound = 8 * ulp(np.maximum(np.abs(want), scale), "float32" if dtype in HALVES else dtype)
    assert_within(got, want, bound + ulp(want, dtype) / 2, dtype)


def assert_rounded_once(got, exact, dtype):
    assert_same(got, exact.to(getattr(torch, dtype)), dtype, signed_zeros=False)


def autograd(function, inputs, result_grad):
    leaves = [tensor.double().detach().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(function(*leaves), leaves, result_grad.double())


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_dtype_matches_float64(lines, dtype, device):
    gate, up = 3 * randn((37, 129), dtype), randn((37, 129), dtype)
    assert_near(lines.swiglu(*to(device, gate, up)), swiglu(*doubled(gate, up)), dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_eight_inputs_broadcast_whatever_their_names(lines, dtype, device):
    shapes = [(3, 5, 67), (67,), (5, 1), (3, 1, 1), (), (3, 1, 67), (1, 5, 67), (3, 5, 1)]
    inputs = [small_integers(shape, dtype) for shape in shapes]
    assert_rounded_once(lines.eight(*to(device, *inputs)), eight(*doubled(*inputs)), dtype)


def test_an_input_may_be_named_like_a_math_function(lines, device):
    a, b, c, d = inputs = [randn((100,)).abs() for _ in range(4)]
    got = lines.shadowing(
        **dict(zip(["exp", "abs", "gamma", "y1"], to(device, *inputs), strict=True))
    )
    assert_near(got, a.double() * b.double().log() + c - d, "float32", scale=8)


@pytest.mark.parametrize("count", range(1, 9))
def test_any_count_of_inputs_up_to_eight_makes_an_op_and_a_gradient(count, tmp_path):
    names = [f"x{i}" for i in range(count)]
    expression = " + ".join(f"{i + 1} * x{i} * x{i}" for i in range(count))
    derivatives = ", ".join(f"{2 * i + 2} * x{i}" for i in range(count))
    (tmp_path / "op.c").write_text(f"""#include <ext_tensor/pointwise.h>
EXT_POINTWISE(f, ({", ".join(names)}), {expression})
EXT_POINTWISE_GRAD(f, ({", ".join(names)}), {derivatives})
""")
    library = et.build(tmp_path / "op.c", cuda=False)
    *inputs, upstream = [small_integers((70,), "float32") for _ in range(count + 1)]
    assert_same(library.f(*inputs), sum((i + 1) * x * x for i, x in enumerate(inputs)))
    gradients = library.f_grad(*inputs, upstream)
    for i, (x, got) in enumerate(zip(inputs, gradients if count > 1 else [gradients], strict=True)):
        assert_same(got, upstream * ((2 * i + 2) * x))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_python_number_keeps_the_computing_types_precision(lines, dtype, device):
    a, tenth = small_integers((100,), dtype), 0.1
    assert_near(lines.multiply_add(a.to(device), tenth, 3), a.double() * tenth + 3, dtype, scale=3)


@pytest.mark.parametrize("shapes", [[(), ()], [(0,), ()], [(3, 0, 2), (3, 1, 1)], [(1, 1), (1,)]])
def test_empty_and_rank_zero_inputs_work(lines, shapes, device):
    inputs = [randn(shape) for shape in shapes]
    assert_near(lines.swiglu(*to(device, *inputs)), swiglu(*doubled(*inputs)), "float32")


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_bits_are_the_same_in_any_layout_and_in_place(lines, dtype, device):
    gate, up = randn((37, 29), dtype), randn((37, 29), dtype)
    dense = lines.swiglu(*to(device, gate, up))
    for layout, other in zip(LAYOUTS, LAYOUTS[3:] + LAYOUTS[:3], strict=True):
        out = blank(gate.shape, dtype, other, device)
        lines.swiglu(LaidOut(gate, layout, device), LaidOut(up, other, device), out=out)
        assert_same(out, dense, note=layout)
    gate, up = to(device, gate, up)
    assert lines.swiglu(gate, up, out=gate) is gate
    assert_same(gate, dense)


def test_the_declaration_checks_the_arguments(lines):
    with refused(ValueError, "swiglu", "gate", "up", "broadcast"):
        lines.swiglu(randn((3,)), randn((4,)))
    with refused(TypeError, "swiglu", "int64"):
        lines.swiglu(torch.arange(3), torch.arange(3))
    with refused(TypeError, "up", "float64", "float32"):
        lines.swiglu(randn((3,)), randn((3,), "float64"))


def test_the_docstring_shows_the_expression_as_written(lines):
    assert "SIGMOID(gate) * gate * up" in lines.swiglu.__doc__


@pytest.mark.parametrize("dtype", WIDE)
def test_each_math_function_computes_in_the_dtype(dtype, device):
    check_menu(et.build(LIBRARIES / "menu.c"), dtype, device)


@pytest.mark.parametrize("dtype", WIDE)
def test_each_form_of_expression_means_what_it_does_in_c(dtype, device):
    check_forms(et.build(LIBRARIES / "forms.c"), dtype, device)


@pytest.mark.parametrize("dtype", FLOATS)
def test_gradients_match_autograd(lines, dtype, device):
    *inputs, upstream = [randn((37, 29), dtype) for _ in range(3)]
    gradients = lines.swiglu_grad(*to(device, *inputs, upstream))
    for got, want in zip(gradients, autograd(swiglu, inputs, upstream), strict=True):
        assert_near(got, want, dtype, scale=np.abs(values_of(inputs[1] * upstream)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(3, 17, 2, 35), (257, 1, 16, 3)])
def test_a_gradient_is_summed_over_its_broadcast_dims_and_rounded_once(lines, shape, dtype, device):
    b, upstream = small_integers(shape, dtype) * 15, small_integers(shape, dtype) * 15
    for kept in itertools.product(*[(size, 1) for size in shape]):
        inputs = [small_integers(kept, dtype), b, small_integers(kept[2:], dtype)]
        gradients = lines.multiply_add_grad(*to(device, *inputs, upstream))
        for got, want in zip(gradients, autograd(multiply_add, inputs, upstream), strict=True):
            assert_rounded_once(got, want, dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_eight_inputs_get_eight_gradients(lines, dtype, device):
    shapes = [(3, 5, 67), (67,), (5, 1), (3, 1, 1), (), (3, 1, 67), (1, 5, 67), (3, 5, 1)]
    *inputs, upstream = [small_integers(shape, dtype) for shape in [*shapes, shapes[0]]]
    gradients = lines.eight_grad(*to(device, *inputs, upstream))
    for got, want in zip(gradients, autograd(eight, inputs, upstream), strict=True):
        assert_rounded_once(got, want, dtype)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_take_and_fill_any_layout(lines, layout, dtype, device):
    shapes = [(5, 33, 18), (33, 18), (5, 1, 18)]
    *inputs, upstream = [small_integers(shape, dtype) for shape in [*shapes, shapes[0]]]
    outs = tuple(blank(shape, dtype, layout, device) for shape in shapes)
    lines.multiply_add_grad(*(LaidOut(x, layout, device) for x in [*inputs, upstream]), out=outs)
    for got, want in zip(outs, autograd(multiply_add, inputs, upstream), strict=True):
        assert_rounded_once(got, want, dtype)


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3)), ids=str)
def test_an_unwanted_gradient_is_none(lines, wanted, device):
    *inputs, upstream = [small_integers(s, "float32") for s in [(4, 5), (5,), (4, 1), (4, 5)]]
    out = tuple(None if each else False for each in wanted)
    gradients = lines.multiply_add_grad(*to(device, *inputs, upstream), out=out)
    assert tuple(got is not None for got in gradients) == wanted
    for got, want in zip(gradients, autograd(multiply_add, inputs, upstream), strict=True):
        if got is not None:
            assert_rounded_once(got, want, "float32")


@pytest.mark.parametrize("shapes", [[(0, 3), (3,), ()], [(), (), ()], [(1,), (1, 1), ()]], ids=str)
def test_gradients_of_empty_and_single_elements_work(lines, shapes, device):
    inputs = [small_integers(shape, "float32") for shape in shapes]
    upstream = small_integers(torch.broadcast_shapes(*shapes), "float32")
    outs = tuple(blank(shape, "float32", "dense", device) for shape in shapes)
    lines.multiply_add_grad(*to(device, *inputs, upstream), out=outs)
    for got, want in zip(outs, autograd(multiply_add, inputs, upstream), strict=True):
        assert_rounded_once(got, want, "float32")


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_gradient_takes_python_numbers(lines, dtype, device):
    a, upstream = small_integers((100,), dtype), small_integers((100,), dtype)
    a_grad, b_grad, _ = lines.multiply_add_grad(a.to(device), 0.5, 3, upstream.to(device))
    assert_rounded_once(a_grad, upstream / 2, dtype)
    assert values_of(b_grad) == a.double() @ upstream.double()


def test_a_gradient_may_not_overwrite_what_the_next_one_reads(lines):
    gate, up, upstream = (randn((5,)) for _ in range(3))
    with refused(ValueError, "overlaps", "result_grad"):
        lines.swiglu_grad(gate, up, upstream, out=(upstream, None))


@pytest.mark.parametrize(
    ("shape", "kept"), [((1 << 22,), ()), ((1 << 20, 3), (3,)), ((3, 10**6), (3, 1))]
)
def test_a_long_sum_keeps_its_accuracy_and_its_bits(lines, shape, kept, device):
    upstream, c = torch.rand(shape) + 1, torch.zeros(kept)
    arguments = to(device, c, c, c, upstream)
    et.set_num_threads(1)
    first = lines.multiply_add_grad(*arguments, out=(False, False, None))[2]
    assert_near(first, upstream.double().sum_to_size(kept), "float32")
    et.set_num_threads(5)
    assert_same(lines.multiply_add_grad(*arguments, out=(False, False, None))[2], first)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_cpu_and_the_gpu_sum_to_the_same_bits(lines, dtype):
    inputs = [randn(shape, dtype) for shape in [(300, 1, 7), (41, 1), (), (300, 41, 7)]]
    on_cpu, on_gpu = (lines.multiply_add_grad(*to(each, *inputs)) for each in ("cpu", "cuda"))
    for got, want in zip(on_gpu, on_cpu, strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_zero_derivative_gives_zero_under_any_gradient(dtype, lines, device):
    x = torch.tensor([-1, -1, -1, 1, 1] * 9, dtype=getattr(torch, dtype), device=device)
    result_grad = x.new_tensor([np.inf, -np.inf, np.nan, np.inf, np.nan] * 9)
    assert_same(lines.relu_grad(x, result_grad), [0, 0, 0, np.inf, np.nan] * 9, signed_zeros=False)


def test_constants_are_worked_out_in_float64(lines, device):
    got = lines.remainder_of_decay(torch.ones(40, device=device))
    assert_same(got, np.full(40, np.float32(1 - 0.99999), np.float64), "float32")
