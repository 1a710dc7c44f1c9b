"""Compares the op `f_grad` with finite differences of `f`.

Each output y of `f` gets random weights w, which define a loss: the sum of w * y over all outputs.
Called with y_grad = w, `f_grad` must give the gradient of that loss. For a few elements of each
input, that is compared with how much the loss changes when the element is moved a little.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from .._backward import takes_gradient_of
from .._declaration import Declaration, Param
from . import floats
from .cases import Case, kind_of_values
from .differences import Bracket, refuting_line, refuting_slope
from .draws import Draws
from .labels import entries, label_of, map_entries, param_name_of
from .probes import runnable_places
from .runner import Finding, Runner, Setup
from .tolerance import Tolerance, median_size
from .values import EPSILONS, RANGES, Array, Results, Value

SAMPLES = 4  # elements of each input: the first, the last, and others at random
# On these kinds of values finite differences are reliable, so every op's gradient is sampled.
_SUIT_DIFFERENCES = *floats.ORDINARY, floats.ZEROS, floats.WIDE
# On these, only a pointwise op's is, and it is judged only where the op is a straight line; see
# `refuting_line`. Where a gradient is not sampled, its non-finite elements are still checked.
_FAR_FROM_ZERO = floats.LARGE, floats.HIGH, floats.LOW


def _reals(value: Value) -> Array:
    """A flat array, with two reals for a complex number. That is how PyTorch defines gradients."""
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
    """The same call, with the input of that label replaced."""
    argument = map_entries(
        param, case.arguments[param.name], lambda k, old: value if k == label else old
    )
    return Case(case.op, case.arguments | {param.name: argument})


class _Element(NamedTuple):
    """One real number of an input. `centre` has the call's results before it is moved."""

    case: Case
    centre: Results
    param: Param
    label: str
    position: int  # in the `_reals` of that input
    output_sizes: Callable[[], dict[str, float]]  # gives the typical size of each result


class GradientCheck:
    """The check of one call of `f`. Making it runs that call, and draws the loss's weights."""

    def __init__(self, runner: Runner, forward: Case, draws: Draws) -> None:
        self.runner, self.draws, self.forward = runner, draws, forward
        self.setup = Setup(runnable_places(forward.op)[0])
        self.results = runner.run(forward, self.setup, f"in {forward.op.name}")
        self.list_lengths = {
            name: len(each) for name, each in runner.returned.items() if isinstance(each, list)
        }
        constant = [param.name for param in forward.op.outputs if param.nograd or param.saved]
        self.weights: Results = {}
        self.differentiable: list[str] = []  # the labels of the outputs that are in the loss
        for label, value in self.results.items():
            real, imaginary = draws.generator(f"{label} weights").standard_normal((2, *value.shape))
            numbers = real + 1j * imaginary if "complex" in value.dtype else real
            is_in_loss = value.dtype in EPSILONS and param_name_of(label) not in constant
            self.weights[label] = Value.of(value.dtype, numbers * is_in_loss)
            self.differentiable += [label] * is_in_loss

    def gradient_case(self, op: Declaration) -> Case:
        """The call of `f_grad`. It takes, by name, f's arguments, f's outputs and the weights."""
        known = dict(self.forward.arguments)
        for param in self.forward.op.outputs:
            for suffix, values in (("", self.results), ("_grad", self.weights)):
                listed = [
                    values.get(label_of(param.name, k))
                    for k in range(self.list_lengths.get(param.name, 0))
                ]
                known.setdefault(
                    param.name + suffix, listed if param.is_list else values.get(param.name)
                )
        return Case(op, {param.name: known[param.name] for param in op.arguments})

    def check_that_none_is_dropped(self, gradient: Declaration) -> None:
        names = {param_name_of(label) for label in self.differentiable}
        for output in self.forward.op.outputs:
            if output.name in names and not takes_gradient_of(gradient, output):
                raise Finding(
                    "drops a gradient",
                    f"It takes no {output.name}_grad, so a loss that uses {output.name} has no "
                    f"gradient. Give it that input, or declare {output.name} nograd or saved.",
                )

    def check(self, gradients: Results, redraw: Callable[[int], Case | None]) -> None:
        """Raises a Finding if `gradients`, the results of `f_grad`, are wrong."""
        values = kind_of_values(self.draws)
        is_finite = all(np.isfinite(each.numbers()).all() for each in self.results.values())
        if values in (floats.INFINITE, floats.NAN) or not (is_finite or values in floats.ORDINARY):
            return
        wide = _widened(self.forward)
        is_sampled = values in _SUIT_DIFFERENCES or (values in _FAR_FROM_ZERO and wide.op.pointwise)
        centre = self.runner.run(wide, self.setup, f"in {wide.op.name}")
        evaluate = partial(self.runner.results_or_none, place=self.setup.place)
        sizes = Tolerance(wide, redraw, evaluate, is_exact=False, is_ordinary=True)
        for param in wide.op.inputs:
            for label, value in entries(param, wide.arguments[param.name]):
                name = label.replace(param.name, f"{param.name}_grad", 1)
                if name not in gradients or value.dtype not in EPSILONS or value.size == 0:
                    continue
                for position in self.positions(name, value, gradients[name], is_sampled):
                    element = _Element(
                        wide, centre, param, label, position, lambda: sizes.typical_sizes
                    )
                    self.check_element(element, name, gradients[name])

    def positions(self, name: str, value: Value, gradient: Value, is_sampled: bool) -> list[int]:
        """The elements of an input to check."""
        non_finite = np.flatnonzero(~np.isfinite(_reals(gradient)))[:2].tolist()
        if not is_sampled:
            return list(non_finite)
        reals = _reals(value)
        others = self.draws.generator(name).integers(reals.size, size=SAMPLES - 2).tolist()
        zeros = np.flatnonzero(reals == 0)[:1].tolist()
        return sorted({0, reals.size - 1, *others, *zeros, *non_finite})

    def check_element(self, element: _Element, name: str, gradient: Value) -> None:
        """Raises a Finding if finite differences prove one element's gradient wrong."""
        dtypes = [element.case.tensors()[element.label].dtype]
        dtypes += [element.centre[label].dtype for label in self.differentiable]
        epsilon = max(EPSILONS[dtype] for dtype in dtypes)
        got = _reals(gradient)[element.position]
        measure = cache(partial(self.bracket, element, max(4 * EPSILONS[gradient.dtype], 1e-3)))
        is_far = kind_of_values(self.draws) in _FAR_FROM_ZERO and np.isfinite(got)
        slope = (refuting_line if is_far else refuting_slope)(got, epsilon, measure)
        # A gradient may overflow if the true slope is near the end of its dtype's range.
        if slope is None or (not np.isfinite(got) and abs(slope) > RANGES[gradient.dtype][1] / 4):
            return
        index = np.unravel_index(
            element.position // (1 + ("complex" in gradient.dtype)), gradient.shape
        )
        where = name + (str([int(i) for i in index]) if index else "")
        raise Finding(
            "wrong gradient", f"{where} is {got + 0:.4g}, but finite differences give {slope:.4g}."
        )

    def slopes(self, element: _Element, middle: Array, step: float) -> Array | None:
        """The difference quotient of every output element, for a move of `element` by `step`."""
        case, centre, param, label, position, _ = element
        value = case.tensors()[label]
        reals = _reals(value)
        reals[position] += step
        moved = Value.of(value.dtype, reals.view(value.numbers().dtype).reshape(value.shape))
        results = self.runner.results_or_none(
            _with_tensor(case, param, label, moved), self.setup.place
        )
        if not results or any(results[k].shape != centre[k].shape for k in self.differentiable):
            return None
        outputs = np.concatenate([_reals(results[each]) for each in self.differentiable])
        return np.asarray((outputs - middle) / (_reals(moved)[position] - _reals(value)[position]))

    def bracket(
        self, element: _Element, precision: float, step: float, noise: float
    ) -> Bracket | None:
        """Measures the loss's slope to both sides of an element, and estimates the errors.

        `step` is relative to the element's size, if that is above 1. `noise` is the relative
        rounding error of the op's results, and `precision` is that of its gradient.
        """
        case, centre, labels = element.case, element.centre, self.differentiable
        if not labels or any(centre[each].shape != self.weights[each].shape for each in labels):
            return None
        value = case.tensors()[element.label]
        size = max(1, abs(_reals(value)[element.position]))
        middle = np.concatenate([_reals(centre[each]) for each in labels])
        weights = np.concatenate([_reals(self.weights[each]) for each in labels])
        sides = [self.slopes(element, middle, sign * step * size) for sign in (-1, 1)]
        if sides[0] is None or sides[1] is None or not np.isfinite(np.array(sides)).all():
            return None
        left, right = weights * sides[0], weights * sides[1]

        typical = [max(median_size(centre[k]), element.output_sizes().get(k, 0)) for k in labels]
        typical_outputs = np.repeat(typical, [_reals(centre[each]).size for each in labels])
        # The rounding errors of the outputs that moved are independent, so they add up as a root
        # sum of squares. The largest output counts too, as its rounding may hide that it moved.
        terms = np.abs(weights) * (np.abs(middle) + typical_outputs)
        output_error = np.linalg.norm(terms[(left != 0) | (right != 0)]) + terms.max(initial=0)
        longest_sum = 0 if case.op.pointwise else case.size
        steepness = np.maximum(np.abs(left), np.abs(right)).sum()
        rounding = (
            noise * ((8 + math.sqrt(longest_sum)) * output_error / size + 4 * steepness) / step
        )

        # A small gradient may be the difference of large terms, and have their rounding errors. A
        # term's size is estimated as a typical output divided by a typical input.
        term_size = np.abs(weights * typical_outputs).max(initial=0) / min(
            1, median_size(value) or 1
        )
        slack = precision * (np.abs(left).sum() + term_size)
        return Bracket(
            np.minimum(left, right).sum(), np.maximum(left, right).sum(), rounding, slack
        )
