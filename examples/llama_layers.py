"""Puts the ops of ops/llama.op into a Llama model of `transformers`.

The residual stream is the running sum to which each attention and MLP adds its output. A stock
layer ends with such an add, and the next layer begins by normalising the sum. To do both in one op,
our layer returns the two terms without adding them, and the next norm adds them:

    stock:  ... MLP -> add  |  norm -> attention ...
    ours:   ... MLP         |  add_rms_norm -> attention ...

So hooks and `output_hidden_states` can't see the sum between two layers.
"""

from pathlib import Path
from typing import Any

import ext_tensor as et
import torch.nn.functional as F
from torch import Tensor, nn

ops: Any = et.build(Path(__file__).with_name("ops") / "llama.op")

IGNORE_INDEX = -100  # the label of a token that does not count, such as padding

Terms = tuple[Tensor, Tensor]  # a sublayer's output and the residual stream, not yet added


class Norm(nn.Module):
    """Gives the normalised residual stream, and the stream itself."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.weight, self.eps = stock.weight, stock.variance_epsilon

    def forward(self, stream: Tensor | Terms) -> Any:
        if isinstance(stream, Tensor):  # the embeddings, to which nothing is added
            return ops.rms_norm(stream, self.weight, self.eps), stream
        return ops.add_rms_norm(*stream, self.weight, self.eps)


class FinalNorm(Norm):
    """The norm after the last layer, where nothing needs the residual stream any more."""

    def forward(self, stream: Tensor | Terms) -> Any:
        return super().forward(stream)[0]


class Layer(nn.Module):
    """One decoder layer. It shares the stock layer's weights, and keeps their names."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.self_attn, self.mlp = stock.self_attn, stock.mlp
        self.input_layernorm = Norm(stock.input_layernorm)
        self.post_attention_layernorm = Norm(stock.post_attention_layernorm)

    def forward(self, stream: Tensor | Terms, **attention_arguments: Any) -> Terms:
        x, residual = self.input_layernorm(stream)
        x, _ = self.self_attn(hidden_states=x, **attention_arguments)
        x, residual = self.post_attention_layernorm((x, residual))
        x = ops.swiglu(self.mlp.gate_proj(x), self.mlp.up_proj(x))
        return self.mlp.down_proj(x), residual


def next_token_loss(
    logits: Tensor, labels: Tensor, num_items_in_batch: Tensor | int | None = None, **_: Any
) -> Any:
    """The mean cross-entropy of each token's successor, over the labels that are not ignored.

    A trainer that accumulates gradients passes the count of those labels in all its batches.
    """
    # Shifting the labels, and not the logits, saves a copy of the much larger tensor.
    targets = F.pad(labels[..., 1:], (0, 1), value=IGNORE_INDEX)
    count = (targets != IGNORE_INDEX).sum() if num_items_in_batch is None else num_items_in_batch
    return ops.cross_entropy(logits, targets, IGNORE_INDEX).sum() / count


def swap_layers(model: Any) -> Any:
    """Changes a LlamaForCausalLM in place, and returns it."""
    kind, activation = model.config.model_type, getattr(model.config, "hidden_act", None)
    if (kind, activation) != ("llama", "silu"):
        raise ValueError(f"the model is a {kind} with {activation}, but must be a llama with silu")
    model.model.layers = nn.ModuleList(map(Layer, model.model.layers))
    model.model.norm = FinalNorm(model.model.norm)
    model.loss_function = next_token_loss
    return model
