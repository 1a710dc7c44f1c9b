"""The built-in ops as layers. Pickled models name this module and its classes, so they stay."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops


class PReLU(nn.PReLU):
    """torch.nn.PReLU, with the same state, and with the op's other modes and formats.

    `mode` is by default "all" for one parameter, and else "channel".
    """

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: Any = None,
        dtype: Any = None,
        *,
        mode: str | None = None,
        data_format: str = "NCHW",
    ) -> None:
        super().__init__(num_parameters, init, device, dtype)
        self.mode = mode or ("all" if num_parameters == 1 else "channel")
        self.data_format = data_format

    def forward(self, input: Tensor) -> Tensor:
        y: Tensor = ops.prelu(input, self.weight, self.mode, self.data_format)
        return y

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode}, data_format={self.data_format}"


class SequencePool(nn.Module):
    """Pools the sequences of x. Given lists, it pools each and joins the results side by side.

    With lists, `pool_type` may have one for each.
    """

    def __init__(self, pool_type: str | Sequence[str] = "average", pad_value: float = 0.0) -> None:
        super().__init__()
        self.pool_type = pool_type if isinstance(pool_type, str) else list(pool_type)
        self.pad_value = pad_value

    def forward(self, x: Any, offsets: Any) -> Tensor:
        types: Any = self.pool_type
        if isinstance(x, (list, tuple)):
            types = [types] * len(x) if isinstance(types, str) else types
            y: Tensor = ops.sequence_pool_concat(x, offsets, types, self.pad_value)
        else:
            y = ops.sequence_pool(x, offsets, types, self.pad_value)
        return y

    def extra_repr(self) -> str:
        return f"{self.pool_type!r}, pad_value={self.pad_value}"


class EmbLayerNorm(nn.Module):
    """Adds a row from each of several tables, and normalises the sum. Call it with ids for each."""

    def __init__(
        self,
        num_embeddings: Sequence[int],
        embedding_dim: int,
        eps: float = 1e-5,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if isinstance(num_embeddings, int):
            raise TypeError(f"num_embeddings must list each table's rows, as [{num_embeddings}]")
        self.tables = nn.ModuleList(
            nn.Embedding(rows, embedding_dim, device=device, dtype=dtype) for rows in num_embeddings
        )
        self.norm = nn.LayerNorm(embedding_dim, eps, device=device, dtype=dtype)

    def forward(self, *ids: Any) -> Tensor:
        listed = ids[0] if len(ids) == 1 and isinstance(ids[0], (list, tuple)) else ids
        return _embed(listed, [_table_of(layer) for layer in self.tables], self.norm)

    @staticmethod
    def from_bert(embeddings: nn.Module) -> "EmbLayerNorm":
        """Stands in for a Hugging Face BERT's `embeddings`, with its weights and their names."""
        return BertEmbLayerNorm(embeddings)


class BertEmbLayerNorm(EmbLayerNorm):
    _LAYERS = (
        "word_embeddings",
        "position_embeddings",
        "token_type_embeddings",
        "LayerNorm",
        "dropout",
    )
    word_embeddings: nn.Embedding
    position_embeddings: nn.Embedding
    token_type_embeddings: nn.Embedding
    LayerNorm: nn.LayerNorm
    dropout: nn.Dropout

    def __init__(self, stock: nn.Module) -> None:
        nn.Module.__init__(self)
        layers = dict(stock.named_children())
        if set(layers) != set(self._LAYERS):
            raise TypeError(
                f"BERT's embeddings have the layers {', '.join(self._LAYERS)}, but "
                f"{type(stock).__name__} has {', '.join(layers) or 'none'}"
            )
        absolute = getattr(stock, "position_embedding_type", "absolute") == "absolute"
        if not absolute or layers["position_embeddings"].padding_idx is not None:
            raise TypeError(f"{type(stock).__name__} does not count positions from 0, as BERT does")
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.training = stock.training

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache_length: int = 0,
        past_key_values_length: int = 0,  # its name in earlier releases of transformers
    ) -> Tensor:
        if inputs_embeds is not None:  # a table with a row for each token
            words = inputs_embeds.flatten(0, 1)
            input_ids = torch.arange(words.shape[0], device=words.device).view(
                inputs_embeds.shape[:2]
            )
        elif input_ids is None:
            raise TypeError("pass input_ids or inputs_embeds")
        else:
            words = _table_of(self.word_embeddings)
        if position_ids is None:  # one row, which broadcasts over the batch
            first = cache_length or past_key_values_length
            position_ids = torch.arange(first, first + input_ids.shape[1], device=input_ids.device)
        if token_type_ids is None:
            token_type_ids = input_ids.new_zeros(1)
        tables = [words, _table_of(self.token_type_embeddings), _table_of(self.position_embeddings)]
        y: Tensor = self.dropout(
            _embed([input_ids, token_type_ids, position_ids], tables, self.LayerNorm)
        )
        return y


def _embed(ids: Sequence[Tensor], tables: Sequence[Tensor], norm: nn.LayerNorm) -> Tensor:
    y: Tensor = ops.emb_layernorm(ids, tables, norm.weight, norm.bias, norm.eps)
    return y


def _table_of(layer: Any) -> Tensor:
    table: Tensor = layer.weight
    if layer.padding_idx is not None and table.requires_grad and torch.is_grad_enabled():
        table = _FrozenRow.apply(table, layer.padding_idx)  # type: ignore[no-untyped-call]
    return table


class _FrozenRow(torch.autograd.Function):
    """A table as it is, but its padding row gets no gradient, as in torch.nn.Embedding."""

    generate_vmap_rule = True

    @staticmethod
    def forward(table: Tensor, row: int) -> Tensor:
        return table.view_as(table)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.row = inputs[1]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0].select_scatter(grads[0].new_zeros(grads[0].shape[1]), 0, ctx.row), None
