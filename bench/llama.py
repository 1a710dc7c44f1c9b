"""Times a Llama's training step with PyTorch's layers, Liger's, and examples/ops/llama.op's."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import ext_tensor as et
import torch
import torch.nn.functional as F
from torch import Tensor

from . import liger
from .case import BF16, Data, nbytes
from .llama_model import Layers, Llama, Size
from .measure import Failures, Peers, describe_error
from .third_party import EXAMPLES
from .timing import wall_times

LLAMA_CASE = "llama 1B, 4x2048 tokens, bf16"
ROUNDS = 9
LEARNING_RATE = 1e-5

# Both are relative to eager's. Random weights give much the same loss whatever the layers compute,
# so the gradients are compared too. Their tolerance is loose because they have passed through every
# block, and were rounded to bfloat16 in each.
LOSS_TOLERANCE = 1e-3
GRADIENT_TOLERANCE = 0.1


class Step(NamedTuple):
    """What is measured of one contestant's training step."""

    loss: float  # before any training
    gradient_error: float  # the norm of the difference from eager's, relative to the norm of those
    microseconds: float
    peak_bytes: int  # 0 on a CPU


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps), total


EAGER = Layers(
    rms_norm,
    add_rms_norm,
    lambda gate, up: F.silu(gate) * up,
    lambda logits, targets: F.cross_entropy(logits.float(), targets),
)
LIGER = Layers(liger.rms_norm, liger.add_rms_norm, liger.swiglu, liger.mean_cross_entropy)


def contestants(device: str, peers: Peers) -> dict[str, Layers]:
    ops: Any = et.build(EXAMPLES / "llama.op")
    ours = Layers(
        ops.rms_norm,
        ops.add_rms_norm,
        ops.swiglu,
        lambda logits, targets: ops.cross_entropy(logits, targets).mean(),
    )
    chosen = {"ours": ours}
    if peers >= Peers.EAGER:
        chosen |= {"eager": EAGER} | ({"Liger": LIGER} if device == "cuda" else {})
    if peers >= Peers.COMPILED:
        chosen["torch.compile"] = EAGER._replace(compiled=True)
    return chosen


def norm(tensors: Sequence[Tensor]) -> float:
    """The Euclidean norm of all the tensors' elements together."""
    return float(torch.stack([each.float().norm() for each in tensors]).norm())


class Training:
    """One model, batch and optimizer, on which the contestants take turns."""

    def __init__(self, size: Size, device: str) -> None:
        data = Data(device)
        self.on_gpu = device == "cuda"
        self.model = Llama(size, data).to(BF16)
        text = data.integers(0, size.vocabulary - 1, (size.batch, size.length + 1))
        self.batch = text[:, :-1].contiguous(), text[:, 1:].contiguous()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), LEARNING_RATE, fused=True)

    def gradients(self, layers: Layers) -> tuple[float, Sequence[Tensor]]:
        """The loss, and each parameter's gradient. The weights stay as they are."""
        loss = self.model(layers, *self.batch)
        return loss.item(), torch.autograd.grad(loss, list(self.model.parameters()))

    def check(
        self, layers: Layers, loss: float, gradients: Sequence[Tensor]
    ) -> tuple[float, float]:
        """Gives these layers' loss and gradient error. Raises if far from the given reference."""
        own_loss, own = self.gradients(layers)
        error = norm([a - b for a, b in zip(own, gradients, strict=True)]) / norm(gradients)
        if not (abs(own_loss / loss - 1) <= LOSS_TOLERANCE and error <= GRADIENT_TOLERANCE):
            raise ValueError(f"loss {own_loss:.4f} for {loss:.4f}, and gradients {error:.1%} off")
        return own_loss, error

    def step(self, layers: Layers) -> None:
        self.model(layers, *self.batch).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.on_gpu:
            torch.cuda.synchronize()

    def peak_bytes(self, layers: Layers) -> int:
        """The peak memory of a step, including the weights and the optimizer's state."""
        if not self.on_gpu:
            return 0
        state = [
            each
            for parameter_state in self.optimizer.state.values()
            for each in parameter_state.values()
        ]
        kept = nbytes(*self.model.parameters(), *state)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()  # which includes what earlier cases have left
        self.step(layers)
        return kept + torch.cuda.max_memory_allocated() - before


def measure_steps(
    size: Size, device: str, layers: Mapping[str, Layers], failures: Failures
) -> dict[str, Step]:
    """Checks and times each contestant. One that fails or disagrees with eager is left out."""
    training = Training(size, device)
    reference, checked = training.gradients(EAGER), {}
    for name, each in layers.items():
        try:
            checked[name] = training.check(each, *reference)
        except Exception as error:
            blamed = failures.ours if name == "ours" else failures.peers
            blamed.append(describe_error(f"{LLAMA_CASE}, {name}", error))
    del reference

    training.step(EAGER)  # makes the optimizer's state
    peaks = {name: training.peak_bytes(layers[name]) for name in checked}
    # By the wall clock, as Liger's loss waits for the GPU and so can't be captured in a graph.
    times = wall_times({name: partial(training.step, layers[name]) for name in checked}, ROUNDS)
    return {name: Step(*checked[name], times[name], peaks[name]) for name in checked}


def measure_llama(peers: Peers, failures: Failures) -> dict[str, Step]:
    return measure_steps(Size(), "cuda", contestants("cuda", peers), failures)
