"""Holds the op `f_grad` to finite differences of `f`."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._declaration import Declaration, Param
from .cases import Case, Draws, entries, label_of, map_entries
from .probes import places_of
from .runner import Finding, Refused, Results, Runner, Setup
from .values import EPSILONS, Array, Value

SAMPLES = 4  # elements of each input: the first, the last, and others at random
_FLOAT32 = EPSILONS["float32"]
_FLOAT16_MAX = 65504


def _reals(value: Value) -> Array:
    """Flat. As pairs of reals, complex numbers have the gradients that PyTorch defines."""
    return value.numbers().flatten().view(np.float64)


def _widened(case: Case) -> Case:
    """The same call in the widest floats that the op takes, where differences are least noisy."""

    def widen(param: Param, _: str, each: Any) -> Any:
        dtype = each if param.kind == "dtype" else each.dtype
        allowed = case.op.types.get(param.type_variable or "", [])
        alike = [d for d in EPSILONS if d in allowed and ("complex" in d) == ("complex" in dtype)]
        if dtype not in EPSILONS or dtype not in alike:
            return each
        return alike[-1] if param.kind == "dtype" else Value.of(alike[-1], each.numbers())

    typed = [param for param in case.op.arguments if param.kind in ("input", "dtype")]
    wide = {p.name: map_entries(p, case.arguments[p.name], partial(widen, p)) for p in typed}
    return Case(case.op, case.arguments | wide)


def _with_tensor(case: Case, param: Param, label: str, value: Value) -> Case:
    argument = map_entries(
        param, case.arguments[param.name], lambda k, old: value if k == label else old
    )
    return Case(case.op, case.arguments | {param.name: argument})


class _Element(NamedTuple):
    """One real number of an input, in a call whose results are `centre`."""

    case: Case
    centre: Results
    param: Param
    label: str
    position: int


class Gradient:
    """The loss is the sum of each output times its weights, which are then its `_grad`."""

    def __init__(self, runner: Runner, forward: Case, draws: Draws) -> None:
        self.runner, self.draws, self.forward = runner, draws, forward
        self.setup = Setup(places_of(forward.op)[0])
        self.results = runner.run(forward, self.setup, f"in {forward.op.name}")
        self.counts = {
            name: len(each) for name, each in runner.returned.items() if isinstance(each, list)
        }
        self.weights = {}
        for label, value in self.results.items():
            real, imaginary = draws.generator(f"{label} weights").standard_normal((2, *value.shape))
            numbers = real + 1j * imaginary if "complex" in value.dtype else real
            self.weights[label] = Value.of(value.dtype, numbers * (value.dtype in EPSILONS))

    def case_of(self, op: Declaration) -> Case:
        known = dict(self.forward.arguments)
        for param in self.forward.op.outputs:
            for suffix, values in (("", self.results), ("_grad", self.weights)):
                listed = [
                    values.get(label_of(param.name, k))
                    for k in range(self.counts.get(param.name, 0))
                ]
                known.setdefault(
                    param.name + suffix, listed if param.is_list else values.get(param.name)
                )
        return Case(op, {param.name: known[param.name] for param in op.arguments})

    def check(self, gradients: Results) -> None:
        wide = _widened(self.forward)
        centre = self.runner.run(wide, self.setup, f"in {wide.op.name}")
        for param in wide.op.inputs:
            for label, value in entries(param, wide.arguments[param.name]):
                name = label.replace(param.name, f"{param.name}_grad", 1)
                if name not in gradients or value.dtype not in EPSILONS or value.size == 0:
                    continue
                count = _reals(value).size
                others = self.draws.generator(name).integers(count, size=SAMPLES - 2)
                for position in sorted({0, count - 1, *others.tolist()}):
                    element = _Element(wide, centre, param, label, position)
                    self.check_element(element, name, gradients[name])

    def check_element(self, element: _Element, name: str, gradient: Value) -> None:
        """A step may cross a kink or a pole, so it is enough that one size of step agrees."""
        case, centre, _, label, position = element
        dtypes = [value.dtype for value in (case.tensors()[label], *centre.values())]
        epsilon = max(EPSILONS.get(dtype, 0) for dtype in dtypes)
        steps = (
            [(2**-3, epsilon)] if epsilon > _FLOAT32 else [(2**-8, _FLOAT32), (2**-11, _FLOAT32)]
        )
        steps += [(2**-22, epsilon)] * (epsilon < _FLOAT32)
        got, estimates = _reals(gradient)[position], []
        for step, noise in steps:
            bounds = self.bounds(element, step, noise)
            if bounds is None:
                return
            low, high, slopes, error = bounds
            error += max(4 * EPSILONS[gradient.dtype], 1e-3) * (slopes + 1)
            overflows = np.isinf(got) and gradient.dtype == "float16" and slopes > _FLOAT16_MAX
            if low - error <= got <= high + error or overflows:
                return
            estimates.append((low + high) / 2)
        index = np.unravel_index(position // (1 + ("complex" in gradient.dtype)), gradient.shape)
        where = name + (str([int(i) for i in index]) if index else "")
        raise Finding(
            "wrong gradient",
            f"{where} is {got:.4g}, but finite differences give {estimates[0]:.4g}.",
        )

    def bounds(
        self, element: _Element, step: float, noise: float
    ) -> tuple[float, float, float, float] | None:
        """Each output's slope lies between its slopes to the left and the right, at a kink too.

        Gives the least and greatest derivative, the size of its terms, and its rounding error.
        None means that there is no derivative to be had here.
        """
        case, centre, param, label, position = element
        value = case.tensors()[label]
        labels = [each for each in centre if centre[each].dtype in EPSILONS]
        if not labels or any(centre[each].shape != self.weights[each].shape for each in labels):
            return None
        middle = np.concatenate([_reals(centre[each]) for each in labels])
        weights = np.concatenate([_reals(self.weights[each]) for each in labels])
        sides = []
        for sign in (-1, 1):
            reals = _reals(value)
            reals[position] += sign * step * max(1, abs(reals[position]))
            moved = Value.of(value.dtype, reals.view(value.numbers().dtype).reshape(value.shape))
            try:
                changed_case = _with_tensor(case, param, label, moved)
                results = self.runner.run(changed_case, self.setup, f"in {case.op.name}")
            except Refused:
                return None
            if any(results[each].shape != centre[each].shape for each in labels):
                return None
            outputs = np.concatenate([_reals(results[each]) for each in labels])
            changed = (outputs != middle) & ~(np.isnan(outputs) & np.isnan(middle))
            distance = _reals(moved)[position] - _reals(value)[position]
            sides.append(np.where(changed, weights * (outputs - middle) / distance, 0))
        left, right = sides
        touched = (left != 0) | (right != 0)
        if not np.isfinite([left, right]).all() or not np.isfinite(middle).all():
            return None
        terms = case.size * (not case.op.pointwise)
        sizes = np.abs(weights) * (np.abs(middle) + 1)
        size = sizes[touched].sum() + sizes.max(initial=0)  # a large output may swallow the step
        rounding = (
            4 * noise * size + terms * min(noise, _FLOAT32) * math.sqrt(touched.sum())
        ) / step
        return (
            np.minimum(left, right).sum(),
            np.maximum(left, right).sum(),
            np.abs(left).sum(),
            rounding,
        )
