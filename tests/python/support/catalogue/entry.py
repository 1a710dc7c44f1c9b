"""The form of an op's entry in the catalogue."""

from collections.abc import Callable
from dataclasses import dataclass, field

from support.random_cases import each


@dataclass(kw_only=True)
class Entry:
    """A built-in op, with the calls that the suites make of it and what those should give."""

    name: str
    result: str = "y"  # the name of its output
    differentiable: tuple = ()  # the inputs that `<name>_grad` gives gradients for, in its order

    # By a label that is unique in the catalogue, a function from a maker of tensors (see
    # support/inputs.py) to the op's arguments in their declared order.
    small_calls: dict
    # Likewise a function that gives the leading tensors, paired with the other arguments by name.
    large_calls: dict = field(default_factory=dict)
    # The op written in plain array operations, for small calls. It takes `xp`, which is numpy or
    # jax.numpy, and then the op's arguments. JAX differentiates it to check the op's gradient.
    in_numpy: Callable | None = None

    # Takes a Draw and whether the case is for the gradient, and gives a Case of the op itself.
    random_case: Callable
    # Each takes a case's operands and attributes by name. It gives for each output an array to
    # match in every bit, or a Ball to lie in.
    expected: Callable
    expected_gradients: Callable | None = None

    # Takes a Draw, and gives a Case of `<name>_grad`. The default suits most ops.
    random_gradient_case: Callable | None = None
    # Any other gradient op, by its name: its two functions for a random case and what that gives.
    other_gradients: dict = field(default_factory=dict)

    def gradient_ops(self):
        """Each of the op's gradient ops, in the form of `other_gradients`."""
        if not self.differentiable:
            return {}
        random_case = self.random_gradient_case or self.case_with_optional_gradients
        return {f"{self.name}_grad": (random_case, self.expected_gradients), **self.other_gradients}

    def case_with_optional_gradients(self, draw):
        return gradient_case(self.random_case, self.differentiable, draw, self.result)


def gradient_case(random_case, differentiable, draw, result="y"):
    """Turns a random case of an op into one of its gradient op, with some gradients unwanted."""
    case = random_case(draw, True)
    (y,) = case.outputs
    case.outputs = [each(draw.gradient_of, case.inputs.get(name, [])) for name in differentiable]
    case.inputs[f"{result}_grad"] = draw.input(y.dtype, y.shape)
    case.attributes.pop("pad_value", None)  # which no gradient depends on
    return case
