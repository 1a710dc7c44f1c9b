"""Calls the op embedding_pool for the layers, with dense or sparse gradients for its tables."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from .._torch import is_capturing


class Slots(NamedTuple):
    """The arguments of embedding_pool that get no gradient."""

    ids: Sequence[Tensor]
    offsets: Sequence[Tensor]
    pool_types: Sequence[str]
    table_of: Sequence[int] = ()
    pad_value: float = 0.0


def look_up(
    slots: Slots,
    tables: Sequence[Tensor],
    weights: Sequence[Tensor] | None,
    sparse: bool,
    padding_row: int | None = None,  # which a sparse gradient leaves out
) -> Tensor:
    """Pools each slot's rows. With `sparse`, the tables' gradients are sparse COO tensors."""
    if weights and torch.is_autocast_enabled("cuda" if tables[0].is_cuda else "cpu"):
        # Autocast would choose the wider dtype, and so might copy every table.
        weights = [each.to(tables[0].dtype) for each in weights]
    is_trained = sparse and torch.is_grad_enabled() and any([t.requires_grad for t in tables])
    if is_trained and not _is_exported():
        y: Tensor = _with_sparse_gradients(slots, tables, weights or (), padding_row)
        return y
    return _pool(slots, tables, weights)


def _is_exported() -> bool:
    """Whether torch.export is tracing. Its programs can't hold a backward that is written in
    Python, so they get dense gradients. Dynamo is left out, as in some releases it claims to be
    exporting whenever it traces."""
    return torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()


def _pool(slots: Slots, tables: Sequence[Tensor], weights: Sequence[Tensor] | None) -> Tensor:
    y: Tensor = ops.embedding_pool(
        slots.ids,
        slots.offsets,
        tables,
        weights,
        pool_types=slots.pool_types,
        table_of=slots.table_of,
        pad_value=slots.pad_value,
    )
    return y


@torch.compiler.disable(reason="torch.compile does not support sparse gradients")  # type: ignore[no-untyped-call, untyped-decorator]
def _with_sparse_gradients(
    slots: Slots, tables: Sequence[Tensor], weights: Sequence[Tensor], padding_row: int | None
) -> Any:
    return SparseEmbeddingPool.apply(slots, padding_row, len(tables), *tables, *weights)  # type: ignore[no-untyped-call]


class SparseEmbeddingPool(torch.autograd.Function):
    """embedding_pool, with sparse gradients. `tensors` has the tables, and then any weights."""

    @staticmethod
    def forward(
        ctx: Any, slots: Slots, padding_row: int | None, table_count: int, *tensors: Tensor
    ) -> Tensor:
        y = _pool(slots, tensors[:table_count], tensors[table_count:] or None)
        ctx.save_for_backward(*slots.ids, *slots.offsets, *tensors)
        # Copies, as the caller's lists may change before the backward.
        ctx.attributes = {"pool_types": tuple(slots.pool_types), "table_of": tuple(slots.table_of)}
        ctx.counts, ctx.padding_row = (len(slots.ids), table_count), padding_row
        return y

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        (slot_count, table_count), saved = ctx.counts, ctx.saved_tensors
        ids, offsets = saved[:slot_count], saved[slot_count : 2 * slot_count]
        tensors, needed = saved[2 * slot_count :], ctx.needs_input_grad[3:]
        tables, weights = tensors[:table_count], tensors[table_count:]
        arguments = ids, offsets, tables, incoming[0].to_dense(), weights or None

        weights_grad = [None] * len(weights)
        if any(needed[table_count:]):  # first, so that it is queued before the wait below
            out = False, [None if each else False for each in needed[table_count:]]
            _, weights_grad = ops.embedding_pool_grad(*arguments, **ctx.attributes, out=out)

        rows, values, counts = ops.embedding_pool_sparse_grad(*arguments, **ctx.attributes)
        # A CUDA graph can't wait for the counts. The rows past them are valid too, and hold zeros.
        keeps_spare_rows = is_capturing(counts.device)
        if not keeps_spare_rows:
            rows, values = _distinct_rows(rows, values, counts, ctx.padding_row)
        tables_grad = [
            _as_sparse(rows[k], values[k], tables[k], not keeps_spare_rows) if needed[k] else None
            for k in range(table_count)
        ]
        return None, None, None, *tables_grad, *weights_grad


def _distinct_rows(
    rows: list[Tensor], values: list[Tensor], counts: Tensor, padding_row: int | None
) -> tuple[list[Tensor], list[Tensor]]:
    """Cuts each table's gradient down to its first `counts[k]` rows, which are the distinct ones,
    and drops a padding row. It waits once for the GPU."""
    kept: list[Any]
    if padding_row is None:
        kept = [slice(count) for count in counts.tolist()]
    else:
        (only,) = rows  # as only EmbeddingBag has a padding row
        is_counted = torch.arange(len(only), device=only.device) < counts
        kept = [(is_counted & (only != padding_row)).nonzero()[:, 0]]
    return (
        [each[part] for each, part in zip(rows, kept, strict=True)],
        [each[part] for each, part in zip(values, kept, strict=True)],
    )


def _as_sparse(rows: Tensor, values: Tensor, table: Tensor, is_coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        rows[None], values, table.shape, check_invariants=False, is_coalesced=is_coalesced
    )
