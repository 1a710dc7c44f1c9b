"""What a declaration can say of gradients (`nograd`, `saved`, absent and equal ones), in PyTorch:
eager, compiled and exported."""

import ext_tensor as et
import ext_tensor.torch
import numpy as np
import pytest
import torch
from support.asserts import refused
from support.torch_exports import exported
from torch.library import opcheck

pytestmark = pytest.mark.usefixtures("fresh_compiler")


WAYS = {
    "eager": lambda function: function,
    "aot_eager": lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"),
    "exported": exported,
}


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


@pytest.fixture
def x(device):
    return torch.tensor([1.0, -2], device=device, requires_grad=True)


def gradient_of(y, x):
    return torch.autograd.grad(y.sum(), x)[0].tolist()


def test_an_output_whose_gradient_is_not_taken_may_go_unused(declared, way, x):
    assert gradient_of(way(lambda x: declared.forgets_square(x)[0])(x), x) == [3, 12]


@pytest.mark.parametrize("way", ["eager", "aot_eager"], indirect=True)
def test_a_loss_that_uses_it_is_refused(declared, way, x):
    with refused(RuntimeError, "forgets_square", "square_grad", "nograd"):
        gradient_of(way(lambda x: sum(declared.forgets_square(x)))(x), x)


def test_a_loss_that_uses_it_is_refused_under_torch_func(declared, x):
    with refused(RuntimeError, "square_grad"):
        torch.func.grad(lambda x: sum(declared.forgets_square(x)).sum())(x)


def test_a_nograd_output_is_a_constant(declared, way, x):
    y, square = way(lambda x: declared.freezes_square(x))(x)
    assert (square.tolist(), square.requires_grad) == ([1, 4], False)
    assert gradient_of(y + square, x) == [3, 12]


@pytest.mark.parametrize("op", ["saves_square", "may_save_square"])
def test_a_saved_output_reaches_the_gradient_and_not_the_caller(op, declared, way, x):
    function = getattr(declared, op)
    y = way(lambda x: function(x))(x)
    assert (y.tolist(), gradient_of(y, x)) == ([1, -8], [3, 12])
    assert way(lambda x: function(x))(x.detach()).tolist() == [1, -8]


@pytest.mark.parametrize("op", ["saves_square", "may_save_square"])
def test_a_saved_output_is_hidden_in_every_form_of_call(op, declared, x):
    function, plain = getattr(declared, op), x.detach()
    assert np.from_dlpack(function(np.float32([1, -2]))).tolist() == [1, -8]
    assert function(plain, out=torch.empty_like(plain)).tolist() == [1, -8]
    assert et.bind(function)(plain).tolist() == [1, -8]
    assert gradient_of(et.bind(function)(x), x) == [3, 12]
    rows = torch.stack([plain, plain])
    assert torch.vmap(function)(rows).tolist() == [[1, -8]] * 2
    assert torch.vmap(torch.func.grad(lambda x: function(x).sum()))(rows).tolist() == [[3, 12]] * 2


@pytest.mark.parametrize(("used", "want"), [([0], [3, 12]), ([1], [2, -4]), ([0, 1], [5, 8])])
def test_the_gradient_of_an_unused_output_is_absent_and_not_zeros(used, want, declared, way, x):
    loss = way(lambda x: sum([declared.powers(x)[i] for i in used]))(x)
    assert gradient_of(loss, x) == want


def test_equal_gradients_are_one_tensor(declared, device):
    inputs = [torch.ones(2, device=device, requires_grad=True) for _ in range(3)]
    y_grad = torch.tensor([1.0, 3], device=device)
    a, b, skip = torch.autograd.grad(declared.residual(*inputs), inputs, y_grad)
    assert (a.tolist(), skip.tolist()) == ([2, 6], [1, 3])
    assert (b.data_ptr(), skip.data_ptr()) == (a.data_ptr(), y_grad.data_ptr())


@pytest.mark.parametrize("tracked", [0, 1, 2])
def test_each_of_the_equal_gradients_may_be_asked_for_alone(tracked, declared, way, device):
    inputs = [torch.ones(2, device=device, requires_grad=i == tracked) for i in range(3)]
    y = way(lambda *inputs: declared.residual(*inputs))(*inputs)
    assert gradient_of(y, inputs[tracked]) == [1 if tracked == 2 else 2] * 2


def test_leaves_that_share_a_gradient_accumulate_apart(declared, device):
    a, b, skip = (torch.ones(2, device=device, requires_grad=True) for _ in range(3))
    declared.residual(a, b, skip).sum().backward()
    a.sum().backward()
    assert [each.grad.tolist() for each in (a, b, skip)] == [[3, 3], [2, 2], [1, 1]]


def test_a_direct_call_of_the_gradient_gets_copies(declared, device):
    y_grad = torch.tensor([1.0, 3], device=device)
    results = declared.residual_grad(y_grad)
    assert [each.tolist() for each in results] == [[2, 6], [2, 6], [1, 3]]
    assert len({each.data_ptr() for each in (y_grad, *results)}) == 4


def test_the_gradient_of_a_sum_is_the_incoming_one_unless_it_is_broadcast(device):
    x, y = (torch.ones(shape, device=device, requires_grad=True) for shape in [(2, 3), (3,)])
    z_grad = torch.ones(2, 3, device=device)
    x_grad, y_grad = torch.autograd.grad(et.ops.elementwise_add(x, y), (x, y), z_grad)
    assert (x_grad.data_ptr(), y_grad.tolist()) == (z_grad.data_ptr(), [2, 2, 2])


@pytest.mark.slow
@pytest.mark.parametrize("op", ["freezes_square", "saves_square", "may_save_square", "residual"])
def test_opcheck_passes(op, declared, x):
    inputs = [x.detach().clone().requires_grad_() for _ in range(3 if op == "residual" else 1)]
    opcheck(getattr(torch.ops.declared, op).default, tuple(inputs))


@pytest.mark.slow
def test_inductor_gives_the_same(declared, x):
    def loss(x):
        y = declared.residual(declared.saves_square(x), declared.powers(x)[1], x)
        return y + declared.freezes_square(x)[1]

    assert gradient_of(torch.compile(loss, fullgraph=True)(x), x) == [11, 17]


def test_a_sparse_incoming_gradient_is_taken(device):
    table = torch.ones(3, 2, device=device, requires_grad=True)
    ids = torch.tensor([2, 2], device=device)
    rows = torch.nn.functional.embedding(ids, et.ops.elementwise_mul(table, 3), sparse=True)
    assert gradient_of(rows, table) == [[0, 0], [0, 0], [6, 6]]
