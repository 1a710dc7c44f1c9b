"""Takes a jagged nested tensor apart into what a pool reads: its rows, and their offsets.

Such a tensor may have *holes*: rows that are in none of its sequences. It then has `lengths()`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def is_jagged(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.jagged


def unpack(label: str, x: Any, weights: Any = None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The rows of x, their offsets, and the weights' values. `label` names x in an error."""
    if not is_jagged(x):
        raise TypeError(
            f"{label} needs offsets; pass them, or a nested tensor with layout=torch.jagged"
        )
    rows, offsets, lengths = x.values(), x.offsets(), x.lengths()
    if x.shape[2:] != rows.shape[1:]:
        raise ValueError(f"{label} must be ragged in dim 1, as [B, j, ...]; transpose it to that")
    if weights is not None:
        # Two ragged dims are equal only if they come from the very same offsets or lengths.
        if not is_jagged(weights) or weights.shape != x.shape:
            raise ValueError(
                f"{label} is nested, so its weights must be nested on the same offsets; make them "
                "with torch.nested.nested_tensor_from_jagged(values, ids.offsets(), ids.lengths())"
            )
        weights = weights.values()
    if lengths is None:
        return rows, offsets, weights
    used, offsets = _without_holes(offsets, lengths)
    return rows.index_select(0, used), offsets, None if weights is None else weights[used]


def unpack_each(
    label: str, xs: Sequence[Any], weights: Sequence[Any] | None = None
) -> tuple[list[Tensor], list[Tensor], list[Any] | None]:
    """`unpack`, for a list of slots."""
    if weights and len(weights) != len(xs):
        raise ValueError(f"{label} has {len(xs)} entries, but weights has {len(weights)}")
    slots = [unpack(f"{label}[{k}]", x, weights[k] if weights else None) for k, x in enumerate(xs)]
    rows, offsets, values = ([slot[part] for slot in slots] for part in range(3))
    return rows, offsets, values if weights else None  # type: ignore[return-value]


def _without_holes(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The positions of the rows that are in a sequence, and the sequences' offsets among those
    rows.

    A hole is never read, so it may hold NaN or a bad id. Only the device knows how many rows are
    left, so this waits for it.
    """
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    sequence_of = torch.repeat_interleave(lengths)
    skipped = starts[: lengths.shape[0]] - offsets[:-1]  # the holes' rows before each sequence
    return torch.arange(sequence_of.shape[0], device=sequence_of.device) + skipped[
        sequence_of
    ], offsets
