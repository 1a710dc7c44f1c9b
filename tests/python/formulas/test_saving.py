"""Which tensors a derived gradient saves from the forward, and when it reuses a tensor as a
gradient."""

import pytest
import torch
from support.formulas import FormulaFile, gradients_of
from support.torch_calls import kept_by
from torch.testing import assert_close

formulas = FormulaFile()
ROWS, WIDTH = 6, 50


@pytest.fixture
def leaves(device):
    return [torch.randn(ROWS, WIDTH, device=device, requires_grad=True) for _ in range(3)]


def large_tensors_kept_by(function):
    """The function's result, and the address of each tensor of an input's size that it saved."""
    result, kept = kept_by(function)
    sizes = {x.data_ptr(): x.untyped_storage().nbytes() // x.itemsize for x in kept}
    return result, {address for address, size in sizes.items() if size >= ROWS * WIDTH}


def addresses(*tensors):
    return {each.data_ptr() for each in tensors}


deep = formulas.add("""
op deep(x: float32[..., H], gate: float32[..., H], skip: float32[..., H]) -> (y: float32[..., H]) {
  z = tanh(x - mean(x)) * rsqrt(var(x) + 1);
  y = exp(z - logsumexp(z)) * gate + skip;
}""")


def test_nothing_of_an_inputs_size_is_kept_but_the_inputs_that_the_gradient_reads(leaves):
    x, gate, skip = leaves
    assert large_tensors_kept_by(lambda: deep(x, gate, skip))[1] == addresses(x, gate)


def test_an_input_is_kept_only_for_the_gradients_that_are_wanted(leaves):
    x, gate, skip = leaves
    y, kept = large_tensors_kept_by(lambda: deep(x.detach(), gate, skip.detach()))
    assert kept == addresses(x)
    assert_close(torch.autograd.grad(y.sum(), gate), gradients_of(deep, *leaves)[1:2])
    assert large_tensors_kept_by(lambda: deep(x.detach(), gate.detach(), skip))[1] == set()


def test_a_gradient_that_is_the_incoming_one_is_that_very_tensor(leaves):
    incoming = torch.randn_like(leaves[0])
    gradients = torch.autograd.grad(deep(*leaves), leaves, incoming)
    assert gradients[2].data_ptr() == incoming.data_ptr()


SUM_AND_NORM = """
op {}(a: float32[..., H], b: float32[..., H]) -> (y: float32[..., H], total: bfloat16[..., H]) {{
  total = {}(a + b);
  y = total * rsqrt(mean(total * total));
}}"""
rounded_sum = formulas.add(SUM_AND_NORM.format("rounded_sum", "bfloat16"))
unrounded_sum = formulas.add(SUM_AND_NORM.format("unrounded_sum", ""))


def norm(total):
    return total * total.square().mean(-1, keepdim=True).rsqrt()


def test_an_output_is_kept_in_place_of_the_two_inputs_that_it_holds(leaves):
    a, b, _ = leaves
    (y, total), kept = large_tensors_kept_by(lambda: rounded_sum(a, b))
    assert kept == addresses(total)
    assert_close(torch.autograd.grad(y.sum(), a), gradients_of(norm, total.float()))


def test_an_output_that_lost_digits_does_not_stand_in_for_its_inputs(leaves):
    a, b, _ = leaves
    (y, _), kept = large_tensors_kept_by(lambda: unrounded_sum(a, b))
    assert kept == addresses(a, b)
    assert_close(torch.autograd.grad(y.sum(), a), gradients_of(norm, a + b))


def test_two_equal_gradients_are_one_tensor_and_either_may_be_wanted_alone(leaves):
    a, b, _ = leaves
    a_grad, b_grad = torch.autograd.grad(rounded_sum(a, b)[0].sum(), [a, b])
    assert a_grad.data_ptr() == b_grad.data_ptr()
    assert torch.equal(torch.autograd.grad(rounded_sum(a.detach(), b)[0].sum(), b)[0], a_grad)


either_dtype = formulas.add("""
op either_dtype(a: bfloat16 | float32[..., H], b: bfloat16 | float32[..., H])
    -> (y: float32[..., H]) {
  y = (a + b) / 3;
}""")


def test_equal_gradients_of_two_dtypes_are_each_rounded_to_its_own(device):
    ones = torch.ones(2, 3, device=device)
    a_grad, b_grad = gradients_of(either_dtype, ones.bfloat16(), ones)
    assert torch.equal(a_grad, (ones / 3).bfloat16())
    assert torch.equal(b_grad, ones / 3)
