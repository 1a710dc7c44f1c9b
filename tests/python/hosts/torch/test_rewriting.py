"""Two things that need our rewriting of a traced graph: float attributes that change from call to
call, and writes in place to views."""

import ext_tensor.torch  # noqa: F401
import numpy as np
import pytest
import torch
from ext_tensor import ops
from support.asserts import refused
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("fresh_compiler")
SCHEDULE = [0.5 + n / 8 for n in range(12)]


@pytest.fixture(params=["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def compiled(request):
    return lambda f, **options: torch.compile(f, fullgraph=True, backend=request.param, **options)


def over_a_schedule(step):
    """PyTorch takes the first value for a constant, and compiles once more at the second."""
    results = [step(value) for value in SCHEDULE[:2]]
    with torch.compiler.set_stance("fail_on_recompile"):
        return results + [step(value) for value in SCHEDULE[2:]]


# ---- Floats ----


def test_a_changing_float_compiles_nothing_forward_or_backward(declared, compiled, device):
    x = torch.ones(1, device=device, requires_grad=True)
    scale = compiled(lambda x, by: ops.elementwise_mul(declared.times(x, by, [2.0, by / 2]), by))

    def step(by):
        y = scale(x, by)
        return y.item(), torch.autograd.grad(y, x)[0].item()

    assert over_a_schedule(step) == [(by**3, by**3) for by in SCHEDULE]


def test_an_optimizer_follows_its_schedule(declared, compiled, device):
    w, slope = torch.zeros(2, device=device), torch.ones(2, device=device)
    step = compiled(lambda w, rate: declared.step(w[1:], slope[1:], rate))
    over_a_schedule(lambda rate: step(w, rate))
    assert w.tolist() == [0, -sum(SCHEDULE)]


def test_a_changing_float_keeps_all_its_digits(compiled, device):
    x = torch.ones(1, dtype=torch.float64, device=device)
    scale = compiled(lambda by: ops.elementwise_mul(x, by))
    assert over_a_schedule(lambda by: scale(by / 3).item()) == [by / 3 for by in SCHEDULE]


@pytest.mark.parametrize("make", [np.float32, np.float64, torch.tensor])
@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_schedule_may_give_its_floats_as_scalars_of_numpy_or_pytorch(make, fullgraph, declared):
    def scale(by):
        return ops.elementwise_mul(declared.times(torch.ones(1), by), by)

    step = torch.compile(scale, fullgraph=fullgraph, backend="aot_eager")
    assert over_a_schedule(lambda by: step(make(by)).item()) == [by**2 for by in SCHEDULE]


def test_a_shape_rule_still_checks_a_changing_float(declared, compiled):
    scale = compiled(lambda by: declared.times(torch.ones(1), by))
    over_a_schedule(scale)
    with refused(ValueError, "by is negative"):
        scale(-1.5)


def test_a_float_that_decides_a_shape_is_compiled_for(declared, compiled):
    head = compiled(lambda share: declared.head(torch.arange(8.0), share) + 1)
    assert [head(share).tolist() for share in (0.125, 0.25, 0.375)] == [[1], [1, 2], [1, 2, 3]]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("make", [float, torch.tensor], ids=["float", "tensor on the CPU"])
def test_a_cuda_graph_does_not_keep_a_number(make):
    x = torch.ones(4, device="cuda")
    scale = torch.compile(lambda x, by: ops.elementwise_mul(x + 1, by) + 1, mode="reduce-overhead")
    assert [scale(x, make(by))[0].item() for by in SCHEDULE] == [2 * by + 1 for by in SCHEDULE]


# ---- Views ----

# Each is two views: of a [3, 4, 6] tensor, as the function's argument, and of that, as its target.
VIEWS = {
    "of a view": (lambda cache: cache[1], lambda c: c[:2]),
    "at an offset": (lambda cache: cache[2], lambda c: c[1:3, 2:]),
    "transposed": (lambda cache: cache[1].T, lambda c: c[1::2].T),
    "reshaped": (lambda cache: cache[1:], lambda c: c.view(-1)[5:9]),
    "whole": (lambda cache: cache[1, 1:], lambda c: c),
}


@pytest.mark.parametrize("part", [slice(None), slice(1, None)], ids=["whole", "view"])
def test_a_write_to_the_clone_of_a_slice_starts_from_that_slice(part, declared, compiled, device):
    def step(x):
        table = x.cumsum(0)
        copy = table[2:].clone()
        declared.step(copy[part], x[2:][part], 0.5)
        return copy, table

    x = torch.arange(6.0, device=device)
    assert_close(compiled(step)(x), step(x))


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_write_lands_where_it_does_eagerly(view, dynamic, declared, compiled, device):
    outer, inner = VIEWS[view]

    def write(c):
        part = inner(c)
        declared.step(part, torch.ones_like(part), 1.0)
        return c * 2

    def outcome(function):
        cache = torch.arange(72.0, device=device).view(3, 4, 6)
        return function(outer(cache)), cache

    assert_close(outcome(compiled(write, dynamic=dynamic)), outcome(write))


@pytest.mark.parametrize("view", VIEWS)
def test_a_write_lands_there_in_a_decomposed_program_too(view, declared):
    outer, inner = VIEWS[view]

    class Write(torch.nn.Module):
        def forward(self, c):
            declared.step(inner(c), torch.ones_like(inner(c)), 1.0)
            return c * 2

    def outcome(module):
        cache = torch.arange(72.0).view(3, 4, 6)
        return module(outer(cache)), cache

    program = torch.export.export(Write(), (outer(torch.zeros(3, 4, 6)),)).run_decompositions()
    assert "__viewing" not in program.graph_module.code
    assert_close(outcome(program.module()), outcome(Write()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_one_graph_serves_each_layer_of_a_cache(mode, declared, compiled, device):
    write = compiled(lambda c, slope: declared.step(c[1:], slope, -1.0))
    with mode():
        cache = torch.zeros(3, 2, device=device)
        for layer in 1, 2, 0:
            write(cache[layer], torch.full((1,), layer + 1.0, device=device))
    assert cache.tolist() == [[0, 1], [0, 2], [0, 3]]


def test_a_write_to_a_view_of_an_intermediate_is_seen(declared, compiled, device):
    def count(x):
        totals = torch.stack([x, x]) * 2
        return declared.negate_and_count(x, totals[1]), totals

    x = torch.tensor([1.0, 2], device=device)
    assert_close(compiled(count)(x), count(x))


def test_an_optional_tensor_to_write_may_be_absent(declared, compiled, device):
    negate = compiled(lambda x: declared.negate_and_count(x))
    assert negate(torch.ones(1, device=device)).tolist() == [-1]
