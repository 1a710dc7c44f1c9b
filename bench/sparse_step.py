"""Wall-clock cases for a training step of our EmbeddingBag and PyTorch's, with sparse gradients."""

from functools import partial
from typing import Any

import torch
from ext_tensor.torch import EmbeddingBag
from torch import Tensor, nn

from .calls import per_call, repeat
from .case import Data
from .lookups import draw_slot
from .timing import Times, WallClockCases


def sparse_step(device: str, rows: int) -> Times:
    """Times a forward, a backward and a step of SGD, on a table of that many rows.

    The backward waits for the GPU, so a CUDA graph can't capture the step.
    """
    data, width = Data(device), 16
    table = data.normal((rows, width))  # which both layers train, to halve the memory
    slot = draw_slot(data, data.lengths(16384, 1, 79), rows, "sum", skewed=True)
    y_grad = data.normal((len(slot.offsets) - 1, width))
    options: dict[str, Any] = {"mode": "sum", "sparse": True, "include_last_offset": True}
    layers = {
        name: layer_class.from_pretrained(table, freeze=False, **options)
        for name, layer_class in {"ours": EmbeddingBag, "PyTorch": nn.EmbeddingBag}.items()
    }

    def output_and_gradient(layer: nn.EmbeddingBag) -> tuple[Tensor, ...]:
        y = layer(slot.ids, slot.offsets)
        gradient = torch.autograd.grad(y, layer.weight, y_grad)[0].double().coalesce()
        return y, gradient.indices(), gradient.values()

    torch.testing.assert_close(*map(output_and_gradient, layers.values()), rtol=1e-4, atol=1e-3)

    def step(layer: nn.EmbeddingBag, optimizer: torch.optim.SGD) -> None:
        optimizer.zero_grad()
        layer(slot.ids, slot.offsets).backward(y_grad)
        optimizer.step()

    loops = {
        name: repeat(step, layer, torch.optim.SGD(layer.parameters(), lr=1e-3))
        for name, layer in layers.items()
    }
    return per_call(device, loops, 4)


def sparse_step_cases(device: str) -> WallClockCases:
    """Both cases look up about as many ids, so the table's size should hardly show."""
    return {
        "lookup sparse step, 100k rows": partial(sparse_step, device, 100_000),
        "lookup sparse step, 10M rows": partial(sparse_step, device, 10_000_000),
    }
