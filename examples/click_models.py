"""One click-through model, with our layers and in stock PyTorch, and synthetic batches for it.

A sample has 64 slots, each a list of ids of any length. The model looks the ids up, pools each
slot's rows to one, and feeds them all to an MLP. Slots of one width share a table.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from ext_tensor.torch import EmbeddingPool, PReLU
from torch import Tensor, nn

WIDTHS = [8, 16, 32, 64]
SUMS, MEANS, MAXES = 6, 5, 5
POOLS = ["sum"] * SUMS + ["mean"] * MEANS + ["max"] * MAXES  # of each table's slots
LONGEST = 256  # longer lists are cut, as a user's history would be


class Bags(NamedTuple):
    """Several slots as one long batch, for PyTorch to pool in one call."""

    ids: Tensor
    offsets: Tensor
    owners: Tensor  # each id's bag


class Slots:
    """A batch of one table's slots. Every model's indices are made here, as a loader would."""

    def __init__(self, ids: Tensor, lengths: Tensor) -> None:
        self.ids = ids  # slot after slot
        self.sizes: list[int] = lengths.sum(1).tolist()
        self.ids_by_slot = [each.clone() for each in torch.split(ids, self.sizes)]
        self.offsets = [offsets_of(each) for each in lengths]

        # A mean is a scaled sum, so the stock models need only two calls for each table.
        summed, maxed = lengths[:-MAXES].flatten(), lengths[-MAXES:].flatten()
        cut = int(summed.sum())
        self.summed = Bags(ids[:cut], offsets_of(summed), torch.repeat_interleave(summed))
        self.maxed = Bags(ids[cut:], offsets_of(maxed), torch.repeat_interleave(maxed))
        self.divisors = summed.clamp(min=1).float()[:, None]
        self.divisors[: SUMS * lengths.shape[1]] = 1


def offsets_of(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0))


def random_batch(samples: int, rows: int) -> tuple[list[Slots], Tensor]:
    """Each table's slots, and the clicks. Lengths and ids follow power laws.

    Every batch deals out the same lengths anew, so that torch.compile can fix all shapes.
    """
    ranks = torch.stack([torch.randperm(samples) + 1 for _ in POOLS]) / samples
    scales = 1 + torch.arange(len(POOLS))[:, None] % 8
    lengths = (scales * (ranks**-0.7 - 1)).long().clamp(max=LONGEST)
    count = int(lengths.sum())
    slots = [Slots((rows * torch.rand(count) ** 3).long(), lengths) for _ in WIDTHS]
    return slots, (torch.rand(samples) < 0.2).float()


class ClickModel(nn.Module):
    def __init__(self, rows: int, prelu: type[nn.PReLU]) -> None:
        super().__init__()
        self.tables = nn.ParameterList(0.05 * torch.randn(rows, width) for width in WIDTHS)
        self.mlp = nn.Sequential(
            nn.Linear(len(POOLS) * sum(WIDTHS), 256),
            prelu(256),
            nn.Linear(256, 128),
            prelu(128),
            nn.Linear(128, 1),
        )

    def features(self, batch: list[Slots]) -> Tensor:
        raise NotImplementedError

    def forward(self, batch: list[Slots], clicks: Tensor) -> Tensor:
        logits = self.mlp(self.features(batch)).squeeze(1)
        return F.binary_cross_entropy_with_logits(logits, clicks.to(logits.dtype))


class Ours(ClickModel):
    """One call looks up and pools all 64 slots."""

    def __init__(self, rows: int) -> None:
        super().__init__(rows, PReLU)
        table_of = [table for table in range(len(WIDTHS)) for _ in POOLS]
        self.pool = EmbeddingPool(
            [rows] * len(WIDTHS), WIDTHS, POOLS * len(WIDTHS), table_of=table_of
        )
        self.pool.tables = self.tables  # in place of its own, so that every model starts alike

    def features(self, batch: list[Slots]) -> Tensor:
        ids = [each for slots in batch for each in slots.ids_by_slot]
        offsets = [each for slots in batch for each in slots.offsets]
        pooled: Tensor = self.pool(ids, offsets)
        return pooled


class BagForEachSlot(ClickModel):
    """As such a model is mostly written."""

    def __init__(self, rows: int) -> None:
        super().__init__(rows, nn.PReLU)

    def features(self, batch: list[Slots]) -> Tensor:
        columns = [
            F.embedding_bag(ids, table, offsets, mode=mode, include_last_offset=True)
            for table, slots in zip(self.tables, batch, strict=True)
            for ids, offsets, mode in zip(
                torch.split(slots.ids, slots.sizes), slots.offsets, POOLS, strict=True
            )
        ]
        return torch.cat(columns, dim=1)


Pool = Callable[[Tensor, Bags], Tensor]


class Stock(ClickModel):
    def __init__(self, rows: int, sums: Pool, maxes: Pool) -> None:
        super().__init__(rows, nn.PReLU)
        self.sums, self.maxes = sums, maxes

    def features(self, batch: list[Slots]) -> Tensor:
        columns: list[Tensor] = []
        for table, slots in zip(self.tables, batch, strict=True):
            columns += (self.sums(table, slots.summed) / slots.divisors).chunk(SUMS + MEANS)
            columns += self.maxes(table, slots.maxed).chunk(MAXES)
        return torch.cat(columns, dim=1)


def bag(mode: str, table: Tensor, bags: Bags) -> Tensor:
    return F.embedding_bag(bags.ids, table, bags.offsets, mode=mode, include_last_offset=True)


def index_add(table: Tensor, bags: Bags) -> Tensor:
    zeros = table.new_zeros(len(bags.offsets) - 1, table.shape[1])
    return zeros.index_add_(0, bags.owners, table.index_select(0, bags.ids))


def scatter_max(table: Tensor, bags: Bags) -> Tensor:
    zeros = table.new_zeros(len(bags.offsets) - 1, table.shape[1])
    x = table.index_select(0, bags.ids)
    return zeros.scatter_reduce(0, bags.owners[:, None].expand_as(x), x, "amax", include_self=False)


USUAL = "a bag for each slot"
# The rest are batched by hand. A bag never stores the rows that it looks up. The others don't
# mind skew, and the compiler can fuse them. Which wins depends on the machine.
MODELS: dict[str, Callable[[int], ClickModel]] = {
    "ours": Ours,
    USUAL: BagForEachSlot,
    "embedding_bag": partial(Stock, sums=partial(bag, "sum"), maxes=partial(bag, "max")),
    "index_add_, bag for max": partial(Stock, sums=index_add, maxes=partial(bag, "max")),
    "index_add_, scatter_reduce": partial(Stock, sums=index_add, maxes=scatter_max),
}
