"""A Llama in plain PyTorch, with random weights, whose norms, SwiGLU and loss can be exchanged."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .case import Data

EPS = 1e-5
ROTARY_BASE = 500_000


class Size(NamedTuple):
    """By default Llama-3.2-1B's, with a batch of 4 x 2,048 tokens."""

    hidden: int = 2048
    blocks: int = 16
    heads: int = 32
    kv_heads: int = 8
    mlp: int = 8192
    vocabulary: int = 128256
    batch: int = 4
    length: int = 2048


class Layers(NamedTuple):
    """The functions in which the contestants differ. The rest of the model is shared."""

    rms_norm: Callable[[Tensor, Tensor, float], Any]
    add_rms_norm: Callable[[Tensor, Tensor, Tensor, float], Any]  # gives the norm and the sum
    swiglu: Callable[[Tensor, Tensor], Any]
    mean_loss: Callable[[Tensor, Tensor], Any]
    compiled: bool = False  # whether each block, and the loss, go through torch.compile


def matrix(data: Data, outputs: int, inputs: int) -> nn.Parameter:
    """A linear layer's weight, scaled so that the outputs are about as large as the inputs."""
    return nn.Parameter(data.normal((outputs, inputs)) * inputs**-0.5)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies the rotary position embedding (RoPE)."""
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Block(nn.Module):
    """A decoder layer, cut so that it ends with the norm that the next one would begin with.

    Each residual add then has its norm beside it, and all blocks are alike, so that torch.compile
    compiles one for all.
    """

    def __init__(self, size: Size, data: Data) -> None:
        super().__init__()
        hidden, self.head_width = size.hidden, size.hidden // size.heads
        self.query, self.out = (matrix(data, hidden, hidden) for _ in range(2))
        self.key, self.value = (
            matrix(data, size.kv_heads * self.head_width, hidden) for _ in range(2)
        )
        self.gate, self.up = (matrix(data, size.mlp, hidden) for _ in range(2))
        self.down = matrix(data, hidden, size.mlp)
        self.mlp_norm, self.next_norm = (nn.Parameter(data.positive((hidden,))) for _ in range(2))

    def forward(self, layers: Layers, x: Tensor, residual: Tensor, cos: Tensor, sin: Tensor) -> Any:
        q, k, v = (
            F.linear(x, weight).view(*x.shape[:2], -1, self.head_width).transpose(1, 2)
            for weight in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(
            rotate(q, cos, sin), rotate(k, cos, sin), v, is_causal=True, enable_gqa=True
        )
        x = F.linear(attended.transpose(1, 2).flatten(2), self.out)
        x, residual = layers.add_rms_norm(x, residual, self.mlp_norm, EPS)
        x = F.linear(layers.swiglu(F.linear(x, self.gate), F.linear(x, self.up)), self.down)
        return layers.add_rms_norm(x, residual, self.next_norm, EPS)


def head_loss(layers: Layers, x: Tensor, embedding: Tensor, targets: Tensor) -> Any:
    """Projects x onto the vocabulary, and gives the mean loss of those logits."""
    return layers.mean_loss(F.linear(x.flatten(0, 1), embedding), targets.flatten())


class Llama(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, size: Size, data: Data) -> None:
        super().__init__()
        self.embedding = matrix(data, size.vocabulary, size.hidden)  # also the output projection
        self.first_norm = nn.Parameter(data.positive((size.hidden,)))
        self.blocks = nn.ModuleList(Block(size, data) for _ in range(size.blocks))

        head_width = size.hidden // size.heads
        frequencies = ROTARY_BASE ** -(torch.arange(0, head_width, 2) / head_width)
        angles = torch.outer(torch.arange(size.length), frequencies).repeat(1, 2).to(data.device)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

        self.compiled_block = torch.compile(Block.forward, fullgraph=True, dynamic=False)
        self.compiled_head = torch.compile(head_loss, fullgraph=True, dynamic=False)

    def forward(self, layers: Layers, tokens: Tensor, targets: Tensor) -> Any:
        run_block: Callable[..., Any] = self.compiled_block if layers.compiled else Block.forward
        run_head = self.compiled_head if layers.compiled else head_loss
        residual = F.embedding(tokens, self.embedding)
        x = layers.rms_norm(residual, self.first_norm, EPS)
        for block in self.blocks:
            x, residual = run_block(block, layers, x, residual, self.cos, self.sin)
        return run_head(layers, x, self.embedding, targets)
