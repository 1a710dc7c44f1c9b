"""The backward sees what the forward saw, whatever the caller changes in between."""

import ext_tensor as et
import numpy as np
import pytest
import torch
from ext_tensor import ops
from support.asserts import refused


@pytest.fixture
def x():
    return torch.ones(1, requires_grad=True)


def gradient_of(y, x):
    return torch.autograd.grad(y, x)[0].item()


@pytest.mark.parametrize("make", [torch.tensor, np.array], ids=["tensor", "array"])
def test_an_attribute_is_read_in_the_forward(make, declared, x):
    by, more = make(2.0), make(3.0)
    y = declared.times(x, by, [more])
    by *= 100
    more *= 100
    assert gradient_of(y, x) == 6


def test_an_attribute_that_requires_grad_is_refused(declared, x):
    for given in x, x.detach():
        with refused(TypeError, "times", "by", "detach"):
            declared.times(given, torch.nn.Parameter(torch.tensor(2.0)))


@pytest.mark.gpu
def test_an_attribute_on_the_gpu_is_refused(declared, x):
    with refused(TypeError, "times", "by", "GPU"):
        declared.times(x.detach(), torch.tensor(2.0, device="cuda"))


@pytest.mark.parametrize("show", [lambda a: a, et.from_dlpack], ids=["array", "Tensor"])
def test_a_foreign_operand_may_be_refilled(show, x):
    array = np.float32([2])
    z = ops.elementwise_mul(x, show(array))
    array[:] = 100
    assert gradient_of(z, x) == 2


def test_a_foreign_entry_of_a_list_may_be_refilled():
    x, offsets = torch.ones(3, 1, requires_grad=True), np.array([0, 1, 3])
    y = ops.sequence_pool_concat([x], [offsets], ["mean"])
    offsets[1] = 2
    assert torch.autograd.grad(y.sum(), x)[0].flatten().tolist() == [1, 0.5, 0.5]


WRITES = {
    "out": lambda t, _: ops.elementwise_add(t, 1, out=t),
    "out, as a view": lambda t, _: ops.elementwise_add(1, t, out=t.reshape([1])),
    "copy_from": lambda t, _: t.copy_from(np.float32([9])),
    "mut": lambda t, declared: declared.step(t, np.float32([1]), 1.0),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_through_an_imported_tensor_is_seen_by_autograd(write, declared, x):
    kept = torch.full((1,), 2.0)
    z = x * kept
    WRITES[write](et.from_dlpack(kept), declared)
    with refused(RuntimeError, "modified by an inplace operation"):
        z.backward()
