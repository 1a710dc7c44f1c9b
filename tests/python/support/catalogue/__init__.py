"""The calls of the built-in ops that the suites share, and what those calls should give.

To have a new op tested everywhere, add a module to this folder whose list ENTRIES describes it.
prelu.py is a short one to copy, and entry.py explains each field. An entry has three kinds of call:

    small calls   a few elements each. Every host runs them: PyTorch's autograd, compile, vmap,
                  DTensor and CUDA graphs, and JAX, ONNX Runtime and Paddle.
    large calls   enough elements for several threads and blocks, for the tests of determinism,
                  streams, CUDA graphs and CuPy.
    random cases  seeded dtypes, shapes, layouts and values, for ops/test_properties.py and for the
                  tests of guard pages, failing allocations and many threads.

Importing this loads no framework, so that a child process starts quickly.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from ext_tensor import ops

from support.catalogue.entry import Entry
from support.random_cases import Draw, flat

ENTRIES = {
    entry.name: entry
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for entry in getattr(importlib.import_module(module.name), "ENTRIES", [])
}


# ---- Small and large calls ----


class SmallCall(NamedTuple):
    entry: Entry
    arguments: Callable  # takes a maker of tensors

    @property
    def op(self):
        return getattr(ops, self.entry.name)

    def plain_gradients(self, arguments, result, result_grad):
        """The gradient of each float tensor among the arguments, from the gradient op itself."""
        name = f"{self.entry.name}_grad"
        keywords = self.gradient_keywords(name, arguments, result, result_grad)
        return [each for each in flat(getattr(ops, name)(**keywords)) if each is not None]

    def gradient_keywords(self, gradient_name, arguments, result, result_grad):
        """What one of the op's gradient ops takes, after a call that gave `result`."""
        known = dict(zip(inspect.signature(self.op).parameters, arguments, strict=False))
        known |= {self.entry.result: result, f"{self.entry.result}_grad": result_grad}
        taken = inspect.signature(getattr(ops, gradient_name)).parameters
        return {name: known[name] for name in taken if name in known}


class LargeCall(NamedTuple):
    function: Callable  # the op, with all but its tensors given
    tensors: Callable  # takes a maker of tensors


def _by_label(pairs):
    calls = dict(pairs)
    assert len(calls) == len(pairs), "two calls in the catalogue have one label"
    return calls


SMALL_CALLS = _by_label(
    [
        (label, SmallCall(entry, arguments))
        for entry in ENTRIES.values()
        for label, arguments in entry.small_calls.items()
    ]
)
TRAINABLE_CALLS = {label: call for label, call in SMALL_CALLS.items() if call.entry.differentiable}
LARGE_CALLS = _by_label(
    [
        (label, LargeCall(partial(getattr(ops, entry.name), **others), tensors))
        for entry in ENTRIES.values()
        for label, (tensors, others) in entry.large_calls.items()
    ]
)


# ---- Random cases ----


def _random_case_functions():
    for entry in ENTRIES.values():
        yield entry.name, (partial(entry.random_case, for_gradient=False), entry.expected)
        yield from entry.gradient_ops().items()


_RANDOM_CASE_FUNCTIONS = dict(_random_case_functions())
OP_NAMES = list(_RANDOM_CASE_FUNCTIONS)  # with the gradient ops


def random_case(op, seed, size):
    """A case of about `size` elements at most. The same arguments always give the same case."""
    make_case, _ = _RANDOM_CASE_FUNCTIONS[op]
    case = make_case(Draw(f"{op} {seed} {size}", size))
    case.op, case.seed = op, f"random_case({op!r}, {seed}, {size})"
    return case


def random_cases(op, seed, counts):
    """`counts` says for each size how many cases to make."""
    for size, count in counts.items():
        for number in range(seed * count, (seed + 1) * count):
            yield random_case(op, number, size)


@np.errstate(all="ignore")
def expected(case):
    """For each output, with lists flattened: an array to match exactly, or a Ball to lie in."""
    _, compute = _RANDOM_CASE_FUNCTIONS[case.op]
    return flat(compute(**case.inputs, **case.attributes))
