"""The benchmark's own logic: its choice of cases, and its checks of results. Nothing is timed."""

from functools import partial

import pytest
import torch

from bench import formula_families, formulas, sweep, timing
from bench.case import Case, Data, InPlacePeer, as_list
from bench.formula_case import FormulaCase
from bench.measure import Failures, Machine, Peers


def names(seed):
    return [name for family in sweep.sweep(seed).values() for name in family]


def test_a_seed_fixes_the_sweep():
    assert len(set(names(0))) >= 200
    assert names(0) == names(0) != names(1)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint64, torch.float64, torch.bfloat16])
def test_a_case_with_one_wrong_value_is_refused(dtype):
    big = 2**40 if dtype.itemsize == 8 else 2  # which float32 could not tell from the next
    want, wrong = (torch.tensor([1, big + k]).to(dtype) for k in (0, 1))
    case = Case(lambda: want, {"eager": lambda: want}, 0)
    case.check(want)
    with pytest.raises(ValueError, match="1 of 2 values"):
        case.check(wrong)


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("family", sweep.sweep(0))
def test_small_cases_of_the_sweep_give_the_right_values(family, device, monkeypatch):
    monkeypatch.setattr(sweep, "SMALLEST", 2e5)
    monkeypatch.setattr(sweep, "LARGEST", 2e6)
    monkeypatch.setattr(sweep, "LARGEST_TABLE", 2e6)
    for make_case in list(sweep.sweep(0)[family].values())[:: 1 if device == "cuda" else 3]:
        case = make_case(Data(device))
        case.check(case.ours())


def small(problem):
    """The same op, width and dtype with few rows. The mask needs a whole square of them."""
    rows = problem.width if problem.make is formulas.masked_softmax else 5
    return problem._replace(rows=rows * formula_families.CPU_DIVISOR)


def test_a_seed_fixes_the_widths_and_they_cover_the_range():
    problems = formula_families.draw_widths(0)
    assert problems == formula_families.draw_widths(0) != formula_families.draw_widths(1)
    widths = [problem.width for problem in problems]
    assert 32 <= min(widths) < 64 and 700_000 < max(widths) <= 1_000_001
    assert sum(width % 2 for width in widths) == len(widths) // 3
    for make, rows, width, dtype in problems:
        assert 50e6 <= formula_families.SWEPT_OPS[make] * rows * width * dtype.itemsize <= 200e6


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem", formula_families.REDUCTIONS + formula_families.POINTWISE_AND_MASKED, ids=str
)
def test_a_formula_case_passes_its_check_until_any_result_is_spoiled(problem, device):
    families = formula_families.forward_and_backward_families("formula", [small(problem)])
    for family in families.values():
        for make_case in family.values():
            case = make_case(Data(device))
            results = as_list(case.ours())
            case.check(results)
            for index, result in enumerate(results):
                spoiled = result.to(torch.float64, copy=True)
                spoiled.view(-1)[spoiled.abs().argmax()] *= 0.7
                with pytest.raises(ValueError, match=f"1 of the .* of result {index} "):
                    case.check([*results[:index], spoiled.to(result.dtype), *results[index + 1 :]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "forward", "with_backward"),
    [
        (formulas.rms_norm, 2, 5),
        (formulas.add_rms_norm, 4, 8),
        (formulas.softmax, 2, 5),
        (formulas.cross_entropy, 1, 3),
        (formulas.swiglu, 3, 8),
    ],
)
def test_a_formula_s_limit_counts_the_tensors_that_must_move(make, forward, with_backward):
    data = Data("cpu")
    formula = make(data, (512, 512), torch.float32)
    for backward, tensors in ((False, forward), (True, with_backward)):
        case = FormulaCase(formula, data, backward)
        size = case.compulsory_bytes(as_list(case.ours()))
        assert size / formula.inputs[0].nbytes == pytest.approx(tensors, abs=0.05)


def test_a_peer_that_overwrites_is_restored_and_a_wrong_one_is_left_out(device, monkeypatch):
    monkeypatch.setattr(timing.CpuClock, "__init__", lambda self: None)  # leaves malloc alone
    x = torch.ones(8, device=device)
    own = x.clone()

    def restore():
        own.copy_(x)

    machine = Machine(device, Failures())
    for factor in (2, 3):
        case = Case(lambda: 2 * x, {"eager": lambda: x + x}, x.nbytes)
        case.liger = partial(InPlacePeer, partial(own.mul_, factor), restore)
        result = machine.measure("double", lambda data, case=case: case, Peers.EAGER)
        assert result.eager is not None
        assert (result.outsider is not None) == (factor == 2)
        assert own[0] == factor
    assert machine.failures == Failures(
        peers=["double, Liger: ValueError: its values are 50.0% away from ours"]
    )
