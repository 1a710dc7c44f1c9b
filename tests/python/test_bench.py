"""The benchmark's own logic. Nothing here is timed."""

import pytest
import torch

from bench import sweep
from bench.case import Case, Data


def names(seed):
    return [name for rows in sweep.sweep(seed).values() for name in rows]


def test_a_seed_fixes_the_sweep():
    assert len(set(names(0))) >= 200
    assert names(0) == names(0) != names(1)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint64, torch.float64, torch.bfloat16])
def test_a_row_with_one_wrong_value_is_refused(dtype):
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
    for row in list(sweep.sweep(0)[family].values())[:: 1 if device == "cuda" else 3]:
        case = row(Data(device))
        case.check(case.ours())
