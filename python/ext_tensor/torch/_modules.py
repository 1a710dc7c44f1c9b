"""The layers PReLU, SequencePool and EmbLayerNorm.

Pickled models name this module, its classes and their attributes, so those must keep their names.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .. import ops
from . import _bert
from ._embedding import embed, fixed_setting
from ._jagged import unpack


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

    With lists, `pool_type` may have one for each. A jagged nested tensor needs no offsets.
    """

    def __init__(self, pool_type: str | Sequence[str] = "average", pad_value: float = 0.0) -> None:
        super().__init__()
        self.pool_type = pool_type if isinstance(pool_type, str) else list(pool_type)
        self.pad_value = pad_value

    def forward(self, x: Any, offsets: Any = None) -> Tensor:
        types: Any = self.pool_type
        if offsets is None:
            x, offsets = _rows_and_offsets(x)
        if isinstance(x, (list, tuple)):
            types = [types] * len(x) if isinstance(types, str) else types
            y: Tensor = ops.sequence_pool_concat(x, offsets, types, fixed_setting(self.pad_value))
        else:
            y = ops.sequence_pool(x, offsets, types, fixed_setting(self.pad_value))
        return y

    def extra_repr(self) -> str:
        return f"{self.pool_type!r}, pad_value={self.pad_value}"


def _rows_and_offsets(x: Any) -> tuple[Any, Any]:
    """The rows and the offsets of a jagged tensor, or a list of each for a list of those."""
    if not isinstance(x, (list, tuple)):
        parts = unpack("SequencePool: x", x)
        return parts[0], parts[1]  # an fx proxy can be indexed, but not unpacked
    slots = [unpack(f"SequencePool: x[{k}]", each) for k, each in enumerate(x)]
    return [parts[0] for parts in slots], [parts[1] for parts in slots]


class EmbLayerNorm(nn.Module):
    """Adds a row from each of several tables, and normalises the sum. Call it with ids for each.

    It is one op, unless a hook, an option or a wrapper has changed what a table or the norm does.
    """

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
        count = len(self.tables)
        listed = _one_for_each(ids, count)
        return embed(list(self.tables), [listed[k] for k in range(count)], self.norm)

    @staticmethod
    def from_bert(embeddings: nn.Module) -> "EmbLayerNorm":
        """Stands in for the `embeddings` of a Hugging Face BERT, DistilBERT, RoBERTa, MPNet or the
        like, with its weights and their names. One that computes something else is refused."""
        _bert.check_parts(embeddings)
        names = list(map(_bert.current_name, _bert.arguments_of(embeddings)))
        is_in_order = names == list(_bert.ARGUMENTS[: len(names)])
        layer = (BertEmbLayerNorm if is_in_order else ReorderedEmbLayerNorm)(embeddings)
        differences = []  # each way to count positions, and to choose the input, is tried in turn
        for pad in None, getattr(embeddings, "padding_idx", None):
            for ids_come_first in False, True:
                layer.skipped_id, layer.ids_come_first = pad, ids_come_first
                differences.append(_bert.first_difference(layer, embeddings))
                if differences[-1] is None:
                    return layer
        raise TypeError(
            f"{type(embeddings).__name__} does not add and normalise its rows as BERT's or "
            f"RoBERTa's embeddings do: given {differences[0]}, it gives another result"
        )


def _one_for_each(ids: Any, count: int) -> Any:
    """The ids for each table, which may be given one by one or as one list."""
    listed = ids[0] if len(ids) == 1 and isinstance(ids[0], (list, tuple)) else ids
    if len(listed) != count:
        raise ValueError(f"there are {count} tables, but ids has {len(listed)} entries")
    return listed


class BertEmbLayerNorm(EmbLayerNorm):
    """What `from_bert` returns. It has the children of the model's own layer, and its arguments."""

    word_embeddings: nn.Embedding
    position_embeddings: nn.Embedding
    token_type_embeddings: nn.Embedding  # which some lack
    LayerNorm: nn.LayerNorm
    dropout: nn.Dropout

    # RoBERTa's padding id. Such a token has that id as its position too, and is not counted.
    skipped_id: int | None = None
    ids_come_first = False  # whether input_ids overrides inputs_embeds, as in DistilBERT

    def __init__(self, stock: nn.Module) -> None:
        _bert.adopt(self, stock)

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache_length: int = 0,
        past_key_values_length: int = 0,  # its name in earlier releases of transformers
    ) -> Tensor:
        if input_ids is None and inputs_embeds is None:
            raise TypeError("pass input_ids or inputs_embeds")
        # torch.fx makes a proxy even of an argument that will be left out.
        if input_ids is not None and (self.ids_come_first or isinstance(inputs_embeds, Proxy)):
            inputs_embeds = None
        lookups = [(self.word_embeddings, input_ids)] if inputs_embeds is None else []
        if hasattr(self, "token_type_embeddings"):
            types = _token_types(token_type_ids, input_ids, inputs_embeds)
            lookups.append((self.token_type_embeddings, types))
        start = cache_length + past_key_values_length
        positions = _positions(position_ids, input_ids, inputs_embeds, start, self.skipped_id)
        lookups.append((self.position_embeddings, positions))
        layers, ids = [layer for layer, _ in lookups], [each for _, each in lookups]
        y: Tensor = self.dropout(embed(layers, ids, self.LayerNorm, inputs_embeds))  # type: ignore[arg-type]
        return y


class ReorderedEmbLayerNorm(BertEmbLayerNorm):
    """For a model that passes its arguments in another order than BERT's."""

    def __init__(self, stock: nn.Module) -> None:
        super().__init__(stock)
        self.argument_names = _bert.arguments_of(stock)

    def forward(self, *args: Any, **keywords: Any) -> Tensor:  # type: ignore[override]
        given = dict(zip(self.argument_names[: len(args)], args, strict=True)) | keywords
        return super().forward(**{_bert.current_name(name): each for name, each in given.items()})


def _token_types(given: Tensor | None, ids: Any, rows: Any) -> Tensor:
    """The given token types, or else type 0 for every token."""
    if given is not None:
        return given
    tokens = ids if ids is not None else rows
    return torch.zeros((), dtype=torch.int64, device=tokens.device).expand(tokens.shape[:2])


def _positions(
    given: Tensor | None, ids: Any, rows: Any, start: int, skipped: int | None
) -> Tensor:
    """The given positions, or else those that count from `start`. With a `skipped` id they count as
    RoBERTa's do: from one past that id, leaving out the padding."""
    if given is not None:
        return given
    if skipped is not None and ids is not None:
        counts = ids != skipped
        positions: Tensor = (counts.cumsum(1) + start) * counts + skipped
        return positions
    tokens, first = ids if ids is not None else rows, start if skipped is None else skipped + 1
    return torch.arange(first, first + tokens.shape[1], device=tokens.device)[None]


# These branch on their arguments, so torch.fx must record calls of them, and not trace into them.
torch.fx.wrap("unpack")
torch.fx.wrap("_one_for_each")
torch.fx.wrap("_token_types")
torch.fx.wrap("_positions")
