"""The RMSNorm of docs/rows.md, which is written on the row layer with no formula."""

import ext_tensor as et
import pytest
import torch
from manual import EXAMPLES, blocks, not_in_an_example, page

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def by_hand():
    stems = "rms_norm", "rms_norm_grad"
    files = [EXAMPLES / f"{stem}{end}" for stem in stems for end in (".c", ".cu")]
    return et.build(files, name="rms_norm_by_hand")


def with_gradients(norm, x, weight, y_grad):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = norm(x, weight, 1e-6)
    return [
        each.detach().cpu().double() for each in (y, *torch.autograd.grad(y, (x, weight), y_grad))
    ]


def pytorchs(x, weight, eps):
    return torch.rms_norm(x, weight.shape, weight, eps)


def test_the_pages_code_is_the_examples_code():
    shown = blocks(page("rows.md"), "c|cuda")
    assert not_in_an_example(shown) == []
    assert {(EXAMPLES / f"rms_norm{end}").read_text() for end in (".h", ".c", ".cu")} <= set(shown)


@slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("rows", "width"), [(300, 7), (70, 768), (9, 4099), (2, 70001)])
def test_values_and_gradients_are_rounded_once(by_hand, device, dtype, rows, width):
    wider = torch.randn(2 * rows + 1, width + 3).to(device, dtype)
    inputs = wider[:rows, 3:], wider[rows, :width], wider[rows + 1 :, :width]
    exact = with_gradients(pytorchs, *(each.double() for each in inputs))
    for got, want in zip(with_gradients(by_hand.rms_norm, *inputs), exact, strict=True):
        floor = 8 * torch.finfo(torch.float32).eps * want.abs().max().item()
        torch.testing.assert_close(got, want, rtol=torch.finfo(dtype).eps, atol=floor)


@slow
def test_either_gradient_may_be_left_out(by_hand, device):
    x, y_grad = torch.randn(2, 40, 100, device=device)
    x_grad, weight_grad = by_hand.rms_norm_grad(x, x[0], y_grad)
    assert torch.equal(by_hand.rms_norm_grad(x, x[0], y_grad, out=(None, False))[0], x_grad)
    assert torch.equal(by_hand.rms_norm_grad(x, x[0], y_grad, out=(False, None))[1], weight_grad)


@slow
@pytest.mark.parametrize("shape", [(8, 50_000), (50_000, 8)], ids=["along_rows", "down_columns"])
def test_a_sum_of_50000_values_is_as_accurate_as_pytorchs(by_hand, device, shape):
    # Nearly equal terms round the same way, so one float accumulator would pile their errors up.
    x, y_grad = 1.1 + torch.rand(2, *shape) / 1000
    inputs = x, torch.randn(shape[1]), y_grad
    exact = with_gradients(pytorchs, *(each.double() for each in inputs))

    def errors(norm):
        results = with_gradients(norm, *(each.to(device) for each in inputs))
        return torch.stack([(a - b).norm() / b.norm() for a, b in zip(results, exact, strict=True)])

    ours, theirs = errors(by_hand.rms_norm), errors(pytorchs)
    assert (ours <= 2 * theirs.clamp(min=torch.finfo(torch.float32).eps)).all(), (ours, theirs)
