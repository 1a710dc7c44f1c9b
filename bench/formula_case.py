"""Makes a `Case` of a `Formula`: its forward alone, or its forward and backward together."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .case import (
    FLOAT32_ERROR,
    Call,
    Case,
    Data,
    InPlacePeer,
    Outputs,
    as_list,
    count_wrong,
    nbytes,
)
from .formulas import Formula, Function


def evaluate(
    function: Function, inputs: Sequence[Tensor], output_grads: Sequence[Tensor]
) -> Outputs:
    """Gives the function's outputs, followed by each input's gradient if given `output_grads`.

    The autograd leaves are made anew in each call. That puts them, and so the backward, on the
    stream that `GpuClock` captures.
    """
    if not output_grads:
        return function(*inputs)
    leaves = [each.detach().requires_grad_() for each in inputs]
    outputs = as_list(function(*leaves))
    gradients = torch.autograd.grad(outputs, leaves, output_grads)
    return [each.detach() for each in (*outputs, *gradients)]


class FormulaCase(Case):
    """A formula and its peers. With the backward, the gradients count as further outputs."""

    def __init__(self, formula: Formula, data: Data, with_backward: bool) -> None:
        self.formula = formula
        outputs = as_list(formula.eager(*formula.inputs)) if with_backward else []
        self.output_grads = [data.normal(each.shape, each.dtype) for each in outputs]
        eager = {"eager": formula.eager, **formula.other_eager}
        super().__init__(
            self.bind(formula.ours),
            {name: self.bind(function) for name, function in eager.items()},
            nbytes(*formula.inputs) + formula.constant_bytes,
        )

    def bind(self, function: Function) -> Call:
        """A call of the function on this case's tensors."""
        return partial(evaluate, function, self.formula.inputs, self.output_grads)

    def compiled(self) -> Call:
        # Inductor must not reuse the launch settings that it chose while warm_up.py kept the GPU
        # busy with other cases.
        options: dict[str, Any] = {"autotune_local_cache": False}
        return self.bind(
            torch.compile(self.formula.eager, fullgraph=True, dynamic=False, options=options)
        )

    def liger(self) -> InPlacePeer | None:
        if not self.formula.liger or not self.formula.inputs[0].is_cuda:
            return None
        originals = [*self.formula.inputs, *self.output_grads]
        copies, count = [each.clone() for each in originals], len(self.formula.inputs)

        def restore() -> None:
            for copy, original in zip(copies, originals, strict=True):
                copy.copy_(original)

        return InPlacePeer(
            partial(evaluate, self.formula.liger, copies[:count], copies[count:]), restore
        )

    def compulsory_bytes(self, outputs: Sequence[Tensor]) -> int:
        """A backward also reads the outputs' gradients, and each input or an output instead."""
        size = super().compulsory_bytes(outputs)  # the gradients are among the outputs
        if self.output_grads:
            size += nbytes(*self.output_grads, *self.formula.inputs) - 2 * self.formula.shared_bytes
        return size

    def check(self, outputs: Outputs) -> None:
        """Compares with float64, allowing one unit in the last place, or two with a backward."""
        inputs, output_grads = (
            [each.double() for each in tensors]
            for tensors in (self.formula.inputs, self.output_grads)
        )
        wanted = as_list(
            evaluate(self.formula.reference or self.formula.eager, inputs, output_grads)
        )
        for index, (got, want) in enumerate(zip(as_list(outputs), wanted, strict=True)):
            info = torch.finfo(got.dtype)
            rtol = max((2 if output_grads else 1) * info.eps, FLOAT32_ERROR)
            # A sum whose terms cancel is near zero, but has the rounding error of a typical value.
            # And no result can be more exact than the spacing of its dtype's subnormals.
            typical = float(want.double().square().mean().sqrt())
            atol = max(FLOAT32_ERROR * typical, info.smallest_normal * info.eps)
            if wrong := count_wrong(got, want.to(got.dtype), rtol, atol):
                raise ValueError(f"{wrong} of the {got.numel()} values of result {index} are wrong")
