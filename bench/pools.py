"""Makes a `Case` of sequence_pool or sequence_pool_concat, from given sequences."""

from collections.abc import Callable, Sequence
from functools import partial

import ext_tensor as et
import torch
import torch.nn.functional as F
from torch import Tensor

from .case import F32, Call, Case, Data, nbytes


class Sequences:
    """One input of a pool: random rows, cut into sequences of the given lengths.

    Its methods are the ways to pool it in PyTorch. The index tensors that they need are made here,
    so that making them is not timed.
    """

    def __init__(
        self, data: Data, lengths: Tensor, width: int, pool: str, dtype: torch.dtype = F32
    ) -> None:
        self.pool = pool  # "sum", "mean", "max" or "min"
        self.offsets = F.pad(lengths.cumsum(0), (1, 0))
        self.x = data.normal((int(self.offsets[-1]), width), dtype)
        self.rows = torch.arange(len(self.x), device=data.device)  # the ids for embedding_bag
        self.sequence_of_row = torch.repeat_interleave(lengths)
        self.counts = lengths.to(dtype)[:, None]  # a column, with each sequence's length

    def reference(self) -> Tensor:
        """The result, computed in float64. An empty sequence gives zeros."""
        if len(self.counts) == 1 and len(self.x):  # `reduce` needs at least one row
            return self.reduce(self.x.double()).to(self.x.dtype)
        exact = torch.segment_reduce(self.x.double(), self.pool, offsets=self.offsets)
        return exact.masked_fill(self.counts == 0, 0).to(self.x.dtype)

    def reduce(self, x: Tensor) -> Tensor:
        """Pools all rows of x as one sequence."""
        pooled = getattr(x, self.pool)(0, keepdim=True)
        return pooled if isinstance(pooled, Tensor) else pooled.values

    def single_sequence(self) -> Tensor:
        """The peer for an input of one sequence, which the others would give to few threads."""
        return self.reduce(self.x)

    def segment_reduce(self) -> Tensor:
        # Its checks would read from the device, which a graph can't capture.
        return torch.segment_reduce(self.x, self.pool, offsets=self.offsets, unsafe=True)

    def embedding_bag(self) -> Tensor:
        return F.embedding_bag(
            self.rows, self.x, self.offsets, mode=self.pool, include_last_offset=True
        )

    def index_add(self) -> Tensor:
        sums = self.x.new_zeros(len(self.counts), self.x.shape[1])
        sums.index_add_(0, self.sequence_of_row, self.x)
        return sums.div_(self.counts) if self.pool == "mean" else sums


Pool = Callable[[Sequences], Tensor]


def pooled(s: Sequences) -> Case:
    eager: dict[str, Call] = {"segment_reduce": s.segment_reduce}
    if s.pool != "min":
        eager["embedding_bag"] = s.embedding_bag
    if s.pool in ("sum", "mean") and s.x.itemsize > 2:  # or it would sum in 16 bits
        eager["index_add_"] = s.index_add
    return Case(
        lambda: et.ops.sequence_pool(s.x, s.offsets, s.pool),
        {"eager": s.single_sequence} if len(s.counts) == 1 else eager,
        nbytes(s.x, s.offsets),
        s.reference,
        rtol=max(1e-4, torch.finfo(s.x.dtype).eps if s.pool in ("sum", "mean") else 0),
        atol=1e-3,  # a sum of 200,000 rows may cancel to near zero
        compilable=False,
        op="pool",
        operands=(s,),
    )


def side_by_side(pool: Pool, slots: Sequence[Sequences]) -> Tensor:
    """Pools each slot, and concatenates the results' columns."""
    return torch.cat([pool(s) for s in slots], dim=1) if len(slots) > 1 else pool(slots[0])


def concatenated(slots: Sequence[Sequences]) -> Case:
    xs, offsets, pools = [s.x for s in slots], [s.offsets for s in slots], [s.pool for s in slots]
    return Case(
        lambda: et.ops.sequence_pool_concat(xs, offsets, pools),
        {
            "segment_reduce": partial(side_by_side, Sequences.segment_reduce, slots),
            "embedding_bag": partial(side_by_side, Sequences.embedding_bag, slots),
        },
        nbytes(*xs, *offsets),
        partial(side_by_side, Sequences.reference, slots),
        rtol=max(1e-5, torch.finfo(xs[0].dtype).eps),
        atol=1e-5,
        compilable=False,
        op="pool",
        operands=tuple(slots),
    )
