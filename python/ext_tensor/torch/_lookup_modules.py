"""The layers EmbeddingBag and EmbeddingPool, which look rows up in tables and pool them.

Pickled models name this module, its classes and their attributes, so those must keep their names.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_private import parameters_in
from . import _jagged
from ._bag import embedding_bag
from ._embedding import fixed_setting
from ._embedding_pool import Slots, look_up


class EmbeddingBag(nn.EmbeddingBag):
    """torch.nn.EmbeddingBag, with the same arguments and state.

    With `max_norm` or `scale_grad_by_freq`, PyTorch's own kernels do the work.
    """

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return embedding_bag(
            input,
            self.weight,
            offsets,
            per_sample_weights,
            max_norm=self.max_norm,
            norm_type=self.norm_type,
            scale_grad_by_freq=self.scale_grad_by_freq,
            mode=self.mode,
            sparse=self.sparse,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )


class EmbeddingPool(nn.Module):
    """Looks up and pools many slots in one op, and joins the results side by side.

    There is a table for each of `num_embeddings`. `table_of` gives each slot's table; by default
    each table has one slot. `embedding_dim` may have a width for each table, and `pool_type` a type
    for each slot. With `sparse`, the tables' gradients hold only the rows that were looked up.
    """

    def __init__(
        self,
        num_embeddings: Sequence[int],
        embedding_dim: int | Sequence[int],
        pool_type: str | Sequence[str] = "average",
        *,
        table_of: Sequence[int] | None = None,
        pad_value: float = 0.0,
        sparse: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if isinstance(num_embeddings, int):
            raise TypeError(f"num_embeddings must list each table's rows, as [{num_embeddings}]")
        count = len(num_embeddings)
        self.table_of = list(range(count) if table_of is None else table_of)
        if not self.table_of:
            raise ValueError("there must be at least one slot")
        for slot, table in enumerate(self.table_of):
            if not 0 <= table < count:
                raise ValueError(f"table_of[{slot}] is {table}, but there are {count} tables")
        widths = _for_each("embedding_dim", embedding_dim, int, count, "tables")
        self.pool_types = _for_each("pool_type", pool_type, str, len(self.table_of), "slots")
        self.pad_value, self.sparse = pad_value, sparse
        self.output_dim = sum(widths[table] for table in self.table_of)
        self.tables = nn.ParameterList(
            torch.empty(rows, width, device=device, dtype=dtype)
            for rows, width in zip(num_embeddings, widths, strict=True)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for table in self.tables:
            nn.init.normal_(table)

    def forward(
        self,
        ids: Sequence[Tensor],
        offsets: Sequence[Tensor] | None = None,
        weights: Sequence[Tensor] | None = None,
    ) -> Tensor:
        """Each list has an entry for each slot. Ids that are jagged tensors need no offsets."""
        settings = self.pool_types, self.table_of, self.pad_value, self.sparse
        return _pool_slots(ids, offsets, weights, parameters_in(self.tables), *settings)

    def extra_repr(self) -> str:
        return f"slots={len(self.table_of)}, pad_value={self.pad_value}, sparse={self.sparse}"


def _for_each(name: str, given: Any, kind: type, count: int, things: str) -> list[Any]:
    """A list of `count` values, from one value of type `kind` or from a list of that length."""
    values = [given] * count if isinstance(given, kind) else list(given)
    if len(values) != count:
        raise ValueError(f"there are {count} {things}, but {name} has {len(values)} entries")
    return values


def _pool_slots(
    ids: Any,
    offsets: Any,
    weights: Any,
    tables: list[Tensor],
    pool_types: list[str],
    table_of: list[int],
    pad_value: float,
    sparse: bool,
) -> Tensor:
    for name, given in ("ids", ids), ("offsets", offsets), ("weights", weights):
        if not isinstance(given, (list, tuple)) and (given is not None or name == "ids"):
            raise TypeError(f"EmbeddingPool: {name} must be a list, with a tensor for each slot")
    if len(ids) != len(table_of):
        raise ValueError(
            f"EmbeddingPool: there are {len(table_of)} slots, but ids has {len(ids)} entries"
        )
    if offsets is None:
        ids, offsets, weights = _jagged.unpack_each("EmbeddingPool: ids", ids, weights)
    slots = Slots(ids, offsets, pool_types, table_of, fixed_setting(pad_value))
    return look_up(slots, tables, weights, sparse)


# These branch on their arguments, so torch.fx must record calls of them, and not trace into them.
torch.fx.wrap("embedding_bag")
torch.fx.wrap("_pool_slots")
