"""An eager call bypasses PyTorch's dispatcher where it can, and must then lose none of its
checks."""

import ext_tensor.torch  # noqa: F401
import numpy as np
import pytest
import torch
from ext_tensor import ops
from support.asserts import refused
from support.catalogue import TRAINABLE_CALLS
from support.processes import run_python
from support.torch_calls import small_call, value_and_gradients
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

CHECKS = """
import torch, ext_tensor as et
from ext_tensor import _torch
{before}
asked = []
_torch.is_neg = lambda x: asked.append(x) or x.is_neg()
add, x = et.ops.elementwise_add, torch.ones(2)
add(x, x)
asked.clear()
assert add(x, x, out=torch.ones(2))._version == 1
print("in Python" if asked else "natively")

assert add(x._neg_view(), x).tolist() == [0, 0]
assert add(torch.tensor([1j]).conj(), 0).tolist() == [-1j]
assert add(x, torch.ones(2, requires_grad=True)).requires_grad
assert torch.vmap(add)(x, x).tolist() == [2, 2]
if hasattr(torch.jit, "trace"):
    assert "ext_tensor::elementwise_add" in str(torch.jit.trace(lambda x: add(x, x), x).graph)
for mode in torch.overrides.TorchFunctionMode, torch.utils._python_dispatch.TorchDispatchMode:
    seen = []
    def note(self, function, types, args, kwargs=None):
        seen.append(str(function))
        return function(*args, **kwargs or {{}})
    method = "__torch_function__" if "Function" in mode.__name__ else "__torch_dispatch__"
    with type("Mode", (mode,), {{method: note}})():
        add(x, x)
    assert "ext_tensor.elementwise_add.default" in seen
"""


@pytest.mark.parametrize(
    ("before", "way"), [("", "natively"), ("_torch.native_layout = lambda _: None", "in Python")]
)
def test_the_checks_hold_whether_or_not_the_libraries_of_pytorch_can_be_asked(before, way):
    assert run_python(CHECKS.format(before=before)) == way


def test_a_tensor_without_plain_memory_is_refused_with_nothing_printed(capfd):
    x = torch.ones(2, 2)
    ops.elementwise_add(x, x)
    for odd in x.to_sparse(), torch.empty(2, 2, dtype=torch.bits8):
        with refused(BufferError, "elementwise_add: y"):
            ops.elementwise_add(x, odd)
    assert capfd.readouterr() == ("", "")


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("case", TRAINABLE_CALLS)
def test_a_gradient_is_the_same_with_and_without_the_dispatcher(case, device):
    op, arguments = small_call(case, device)
    plain = value_and_gradients(op, arguments)
    with Watching():
        assert_close(value_and_gradients(op, arguments), plain, rtol=0, atol=0)


def test_a_plain_backward_makes_no_stand_in_for_an_unread_input(device):
    xs = [torch.ones(2, 3, device=device, requires_grad=True) for _ in range(3)]
    offsets = [torch.tensor([0, 2], device=device)] * 3
    y = ops.sequence_pool_concat(xs, offsets, ["sum", "max", "mean"])
    y_grad = torch.ones_like(y)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        gradients = torch.autograd.grad(y, xs, y_grad)
    assert [each[:, 0].tolist() for each in gradients] == [[1, 1], [1, 0], [0.5, 0.5]]
    assert not [event for event in profile.events() if event.name.startswith("aten::")]


def test_a_gradient_keeps_the_layout_though_its_input_is_unread(device):
    x = torch.ones(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    z = ops.elementwise_mul(x.requires_grad_(), 2)
    assert torch.autograd.grad(z, x, torch.ones_like(z))[0].stride() == x.stride()


def test_a_list_may_change_between_a_call_and_its_backward():
    x = torch.tensor([1.0, 3], requires_grad=True)
    xs, kinds = [x], ["max"]
    y = ops.sequence_pool_concat(xs, (torch.tensor([0, 2]),), kinds)
    xs[0], kinds[0] = None, "sum"
    y.sum().backward()
    assert x.grad.tolist() == [0, 1]


def test_an_array_of_another_kind_may_go_with_a_tensor_that_requires_grad():
    weight = torch.ones(2, dtype=torch.float64, requires_grad=True)
    ops.elementwise_mul(np.array([2.0, 3]), weight).sum().backward()
    assert weight.grad.tolist() == [2, 3]


def test_autocast_widens_a_call_that_needs_a_gradient(device):
    x = torch.ones(2, dtype=torch.bfloat16, device=device, requires_grad=True)
    y = torch.full((2,), 3.0, device=device)
    with refused(TypeError, "elementwise_mul", "bfloat16"):
        ops.elementwise_mul(x, y)
    with torch.autocast(device):
        ops.elementwise_mul(x, y).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_a_call_from_a_kernel_below_autograd_is_not_recorded():
    with torch._C._AutoDispatchBelowAutograd():
        assert not ops.elementwise_mul(torch.ones(2, requires_grad=True), 2).requires_grad
