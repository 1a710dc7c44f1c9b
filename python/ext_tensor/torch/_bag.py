"""The forward of EmbeddingBag: torch.nn.functional.embedding_bag, as a call of embedding_pool.

A call that the op can't compute in the same way goes to PyTorch. So does a malformed one, for
PyTorch to raise its own error.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _jagged
from ._embedding import is_plain
from ._embedding_pool import Slots, look_up

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_INDICES = torch.int32, torch.int64


class _Options(NamedTuple):
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool
    mode: str
    sparse: bool
    include_last_offset: bool
    padding_idx: int | None


def embedding_bag(ids: Tensor, table: Tensor, offsets: Any, weights: Any, **given: Any) -> Tensor:
    options = _Options(**given)
    if _jagged.is_jagged(ids) and ids.ndim == 2:  # even for PyTorch, which would ignore holes
        ids, offsets, weights = _jagged.unpack("EmbeddingBag: input", ids, weights)
        options = options._replace(include_last_offset=True)
    if not (
        _op_has_options(options, table) and _op_takes_inputs(ids, table, offsets, weights, options)
    ):
        return F.embedding_bag(ids, table, offsets, per_sample_weights=weights, **options._asdict())

    if ids.ndim == 2:
        offsets = torch.arange(0, ids.numel() + 1, ids.shape[1], device=ids.device)
        ids, weights = ids.flatten(), None if weights is None else weights.flatten()
    elif not options.include_last_offset:
        offsets = torch.cat([offsets, offsets.new_full((1,), ids.shape[0])])
    padding = options.padding_idx
    if padding is not None:
        ids, offsets, weights = _with_padding_last(ids, offsets, weights, padding)
    slots = Slots([ids], [offsets], [options.mode])
    y = look_up(slots, [table], None if weights is None else [weights], options.sparse, padding)
    return y if padding is None else y[:-1]


def _op_has_options(options: _Options, table: Tensor) -> bool:
    """Whether the op can serve this table with these options. It can't serve max_norm, which writes
    to the table in each forward, and so would spoil the backward of an earlier call."""
    if options.max_norm is not None or options.scale_grad_by_freq:
        return False
    if not is_plain(table) or table.ndim != 2 or table.dtype not in _FLOATS:
        return False
    return (
        (options.mode in ("sum", "mean") or (options.mode == "max" and not options.sparse))
        and (options.padding_idx is None or 0 <= options.padding_idx < table.shape[0])
        and (table.is_cuda or table.is_cpu)
    )


def _op_takes_inputs(
    ids: Tensor, table: Tensor, offsets: Any, weights: Any, options: _Options
) -> bool:
    """Whether the op takes these ids, offsets and weights."""
    if not _is_index(ids, table):
        return False
    if weights is not None and not (options.mode == "sum" and _can_weigh(weights, ids, table)):
        return False
    if ids.ndim == 2:
        return offsets is None and ids.numel() > 0
    if ids.ndim != 1 or not _is_index(offsets, table) or offsets.ndim != 1:
        return False
    has_bags: bool = offsets.shape[0] > int(options.include_last_offset)
    return has_bags


def _is_beside(x: Any, table: Tensor) -> bool:
    """Whether x is a plain tensor on the table's device."""
    return is_plain(x) and not x.is_nested and x.device == table.device


def _is_index(x: Any, table: Tensor) -> bool:
    return _is_beside(x, table) and x.dtype in _INDICES


def _can_weigh(weights: Any, ids: Tensor, table: Tensor) -> bool:
    if not _is_beside(weights, table) or weights.shape != ids.shape:
        return False
    is_cast = weights.dtype in _FLOATS and torch.is_autocast_enabled(table.device.type)
    return is_cast or weights.dtype == table.dtype


def _with_padding_last(
    ids: Tensor, offsets: Tensor, weights: Tensor | None, padding: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Moves the padding ids into one more bag at the end, which the caller drops.

    The other ids keep their order. As nothing is removed, no shape depends on the ids, and nothing
    waits for the GPU. With 0 as the padding:

        before   ids  5 0 7 | 0 | 0 2    offsets  0 3 4 6
        after    ids  5 7 | | 2 | 0 0 0  offsets  0 2 2 3 6
    """
    count, is_real = ids.shape[0], ids != padding
    real_before = F.pad(is_real.cumsum(0), (1, 0))
    targets = torch.where(is_real, real_before[:-1], count)  # padding goes one past the end

    def moved(values: Tensor, filler: int) -> Tensor:
        return values.new_full((count + 1,), filler).scatter(0, targets, values)[:count]

    # An offset that is out of range, or a wrong last one, is left for the op to report.
    in_range = offsets.clamp(0, count)
    starts = torch.where(offsets == in_range, real_before[in_range], offsets)
    offsets = torch.cat([starts, offsets[-1:]])
    return moved(ids, padding), offsets, None if weights is None else moved(weights, 0)
