"""Random formulas, and the gradients derived for them, against PyTorch's autograd.

Each seed of EXT_TEST_SEEDS is another set of formulas.
"""

import functools
import random

import pytest
import torch
from support.asserts import assert_within
from support.formulas import build_formulas
from support.random_cases import SEEDS
from support.random_formulas import HELPERS, Evaluation, random_formula

OPS_IN_A_SET = 12
OPS_IN_A_FILE = 3  # each takes nvcc some ten seconds, so several workers build a set
SHAPES = [(2, 3, 5), (4, 37), (1, 2, 130)]

# The twin is disturbed by this many roundings at each step, and results may then be twice as far
# off as any of the twin's. The C library's vector functions are within 4 units.
ROUNDINGS = 8

pytestmark = pytest.mark.slow


@functools.cache
def built(first):
    formulas = [random_formula(first + i) for i in range(OPS_IN_A_FILE)]
    text = HELPERS + "\n".join(each.text for each in formulas)
    return build_formulas(text, optimised=True), formulas


def shape_for(name, declared, shape, choices):
    dims = declared[declared.index("[") + 1 : declared.index("]")]
    full = {"..., H": shape, "*": shape, "...": shape[:-1], "H": shape[-1:], "": ()}[dims]
    if "broadcast" not in declared and (dims != "*" or name == "x"):
        return full
    return [choices.choice([size, size, 1]) for size in full[choices.randrange(len(full)) :]]


def argument_for(name, declared, shape, dtype, choices):
    if "[" not in declared:
        options = {"float": [-1.25, 0.3], "int": [-2, 3], "bool": [False, True]}
        return choices.choice(options[declared])
    if "optional" in declared and choices.random() < 0.4:
        return None
    size = shape_for(name, declared, shape, choices)
    kind = declared[: declared.index("[")].split()[-1]
    if kind in ("T", "float32"):
        values = torch.randn(size, dtype=torch.float64)
        return values.to(dtype if kind == "T" else torch.float32)
    low, high = (-1, shape[-1]) if name == "t" else (0, 2) if kind == "bool" else (-3, 4)
    return torch.randint(low, high, size).to(getattr(torch, kind))


def is_real(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def with_gradients(outputs, incoming, inputs):
    """The outputs, and then the gradient of each input. An incoming gradient may be None."""
    used = [(y, g) for y, g in zip(outputs, incoming, strict=True) if g is not None]
    used = [(y, g.to(y)) for y, g in used if y.requires_grad]
    if not used:
        return [*outputs, *map(torch.zeros_like, inputs)]
    ys, gs = zip(*used, strict=True)
    return [*outputs, *torch.autograd.grad(ys, inputs, gs, materialize_grads=True)]


def run_twin(formula, arguments, shape, incoming, noise=0.0, trial=0):
    values, inputs = {}, []
    for name, given in arguments.items():
        declared = formula.operands[name].declared
        value = float(declared.split("=")[1]) if given is None else given
        if isinstance(value, float) or is_real(value):
            value = torch.as_tensor(value, dtype=torch.float64).clone()
            inputs += [value.requires_grad_()] if is_real(given) else []
        else:
            value = torch.as_tensor(value, dtype=torch.bool if "bool" in declared else torch.int64)
        values[name] = value.unsqueeze(-1) if "[...]" in declared else value
    generator = torch.Generator().manual_seed(trial)
    outputs = formula.twin(Evaluation(values, shape, arguments["x"].dtype, noise, generator))
    return [each.detach().double() for each in with_gradients(outputs, incoming, inputs)]


def compare_with_twin(op, formula, shape, dtype, device, choices):
    arguments = {
        name: argument_for(name, each.declared, shape, dtype, choices)
        for name, each in formula.operands.items()
    }
    moved = {
        name: each.to(device, copy=True) if isinstance(each, torch.Tensor) else each
        for name, each in arguments.items()
    }
    inputs = {name: each.requires_grad_() for name, each in moved.items() if is_real(each)}
    outputs = op(**moved)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    incoming = [torch.randn(y.shape).to(y.dtype) if is_real(y) else None for y in outputs]
    if sum(map(is_real, incoming)) > 1 and choices.random() < 0.5:
        incoming[choices.choice([i for i, g in enumerate(incoming) if is_real(g)])] = None

    results = with_gradients(outputs, incoming, list(inputs.values()))
    wanted = run_twin(formula, arguments, shape, incoming)
    noise = ROUNDINGS * torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    disturbed = [
        run_twin(formula, arguments, shape, incoming, sign * noise, trial)
        for trial in range(2)
        for sign in (1, -1)
    ]
    names = [*formula.outputs, *(f"{name}_grad" for name in inputs)]
    for name, got, want, *others in zip(names, results, wanted, *disturbed, strict=True):
        assert want.isfinite().all()
        spread = max((other - want).abs().max() for other in others)
        bound = 2 * spread + noise * (1 + want.abs().max())
        if dtype == torch.float64:  # where no formula is excused for being ill-conditioned
            bound = bound.clamp(max=1e-10 * (1 + want.abs().max()))
        if is_real(got):
            bound = bound + torch.finfo(got.dtype).eps / 2 * (want.abs() + bound)
        note = f"in {name}, for {dtype} {shape} of\n{formula.text}"
        assert_within(got.detach().double(), want, bound.numpy(), note=note)


@pytest.mark.parametrize(
    "number",
    [
        pytest.param(n, marks=pytest.mark.xdist_group(f"random_formulas_{n // OPS_IN_A_FILE}"))
        for n in range(OPS_IN_A_SET)
    ],
)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_formula_and_its_gradient_agree_with_autograd(seed, number, device):
    place = number % OPS_IN_A_FILE
    library, formulas = built(seed * OPS_IN_A_SET + number - place)
    formula, choices = formulas[place], random.Random(number)
    for dtype in (torch.float64, getattr(torch, formula.narrow)):
        for shape in SHAPES:
            compare_with_twin(
                getattr(library, formula.name), formula, shape, dtype, device, choices
            )
