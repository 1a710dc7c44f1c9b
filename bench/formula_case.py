"""Makes a case of a formula: its forward alone, or its forward and backward together."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .case import FLOAT32_ERROR, Call, Case, Data, Outputs, Overwriter, count_wrong, listed, nbytes
from .formulas import Formula, Function


def run(function: Function, inputs: Sequence[Tensor], incoming: Sequence[Tensor]) -> Outputs:
    """The outputs, and then each input's gradient if there are incoming gradients.

    The leaves are made anew in each call. That puts them, and so the backward, on the stream that
    the clock captures.
    """
    if not incoming:
        return function(*inputs)
    leaves = [each.detach().requires_grad_() for each in inputs]
    outputs = listed(function(*leaves))
    gradients = torch.autograd.grad(outputs, leaves, incoming)
    return [each.detach() for each in (*outputs, *gradients)]


class FormulaCase(Case):
    def __init__(self, formula: Formula, data: Data, with_backward: bool) -> None:
        self.formula = formula
        outputs = listed(formula.eager(*formula.inputs)) if with_backward else []
        self.incoming = [data.normal(each.shape, each.dtype) for each in outputs]
        eager = {"eager": formula.eager, **formula.other_eager}
        super().__init__(
            self.call(formula.ours),
            {name: self.call(function) for name, function in eager.items()},
            nbytes(*formula.inputs) + formula.constant_bytes,
        )

    def call(self, function: Function) -> Call:
        return partial(run, function, self.formula.inputs, self.incoming)

    def compiled(self) -> Call:
        # Inductor must not reuse the launch settings that it chose while warm_up.py kept the GPU
        # busy with other rows.
        options: dict[str, Any] = {"autotune_local_cache": False}
        return self.call(
            torch.compile(self.formula.eager, fullgraph=True, dynamic=False, options=options)
        )

    def liger(self) -> Overwriter | None:
        if not self.formula.liger or not self.formula.inputs[0].is_cuda:
            return None
        originals = [*self.formula.inputs, *self.incoming]
        copies, count = [each.clone() for each in originals], len(self.formula.inputs)

        def restore() -> None:
            for copy, original in zip(copies, originals, strict=True):
                copy.copy_(original)

        return Overwriter(partial(run, self.formula.liger, copies[:count], copies[count:]), restore)

    def compulsory_bytes(self, outputs: Sequence[Tensor]) -> int:
        """The backward reads the incoming gradients, and each input or an output in its place."""
        size = super().compulsory_bytes(outputs)  # the gradients are among the outputs
        if self.incoming:
            size += nbytes(*self.incoming, *self.formula.inputs) - 2 * self.formula.shared_bytes
        return size

    def check(self, outputs: Outputs) -> None:
        """Against float64, to one unit in the last place, or two with the backward."""
        inputs, incoming = (
            [each.double() for each in tensors] for tensors in (self.formula.inputs, self.incoming)
        )
        wanted = listed(run(self.formula.reference or self.formula.eager, inputs, incoming))
        for index, (got, want) in enumerate(zip(listed(outputs), wanted, strict=True)):
            info = torch.finfo(got.dtype)
            rtol = max((2 if incoming else 1) * info.eps, FLOAT32_ERROR)
            # A sum that cancels keeps the error of a typical value, and subnormals are coarse.
            typical = float(want.double().square().mean().sqrt())
            atol = max(FLOAT32_ERROR * typical, info.smallest_normal * info.eps)
            if wrong := count_wrong(got, want.to(got.dtype), rtol, atol):
                raise ValueError(f"{wrong} of the {got.numel()} values of result {index} are wrong")
