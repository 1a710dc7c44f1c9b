"""The models that click_through.py compares, and synthetic batches for them.

A click-through model predicts whether a user will click. Each sample has 64 features, or slots, and
each slot is a list of ids of any length. The model looks the ids up in tables, pools each list's
rows into one, and feeds the results to an MLP. There are four tables, with 16 slots each.

All the models compute the same thing. `Ours` uses ext_tensor's layers, and is the one to read
first. The others are ways to write it in stock PyTorch.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from ext_tensor.torch import EmbeddingPool, PReLU
from torch import Tensor, nn

WIDTHS = [8, 16, 32, 64]  # of the tables
SUMS, MEANS, MAXES = 6, 5, 5  # how many of a table's slots have each pool type
POOLS = ["sum"] * SUMS + ["mean"] * MEANS + ["max"] * MAXES  # for each slot of a table
LONGEST = 256  # longer lists are cut, as a user's history would be


class Bags(NamedTuple):
    """Several slots joined into one long batch of lists, or bags, for PyTorch to pool at once."""

    ids: Tensor
    offsets: Tensor
    bag_of_id: Tensor  # the index of the bag that each id is in


class Slots:
    """A batch of one table's slots, in the form that each model wants.

    A data loader would prepare these, so the work is not timed. `lengths` is [slots, samples].
    """

    def __init__(self, ids: Tensor, lengths: Tensor) -> None:
        self.ids = ids  # those of the first slot, then those of the second, and so on
        self.sizes: list[int] = lengths.sum(1).tolist()
        self.ids_by_slot = [each.clone() for each in torch.split(ids, self.sizes)]
        self.offsets = [offsets_of(each) for each in lengths]

        # A mean is a sum that is then divided, so a stock model needs only two calls for each
        # table: one for the sums and means, and one for the maxes.
        summed, maxed = lengths[:-MAXES].flatten(), lengths[-MAXES:].flatten()
        summed_ids, maxed_ids = ids.tensor_split([int(summed.sum())])
        self.summed = Bags(summed_ids, offsets_of(summed), torch.repeat_interleave(summed))
        self.maxed = Bags(maxed_ids, offsets_of(maxed), torch.repeat_interleave(maxed))
        self.divisors = summed.clamp(min=1).float()[:, None]
        self.divisors[: SUMS * lengths.shape[1]] = 1  # the sums come first, and are not divided


def offsets_of(lengths: Tensor) -> Tensor:
    """The lengths [3, 0, 2] give the offsets [0, 3, 3, 5]."""
    return F.pad(lengths.cumsum(0), (1, 0))


def random_batch(samples: int, rows: int) -> tuple[list[Slots], Tensor]:
    """Each table's slots, and which samples were clicked. Lengths and ids follow power laws.

    Every batch has the same lengths in another order, so all its tensors have the same shapes, and
    torch.compile needs no dynamic ones.
    """
    ranks = torch.stack([torch.randperm(samples) + 1 for _ in POOLS]) / samples
    scales = 1 + torch.arange(len(POOLS))[:, None] % 8
    lengths = (scales * (ranks**-0.7 - 1)).long().clamp(max=LONGEST)
    count = int(lengths.sum())
    slots = [Slots((rows * torch.rand(count) ** 3).long(), lengths) for _ in WIDTHS]
    return slots, (torch.rand(samples) < 0.2).float()


class ClickModel(nn.Module):
    """The tables, the MLP and the loss. A subclass says how to look the ids up and pool them."""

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
        """Every slot's pooled row, side by side, for each sample."""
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
    """The usual way to write the model in PyTorch: one embedding_bag call for each slot."""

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


# Takes a table and some bags, and gives one pooled row for each bag.
Pool = Callable[[Tensor, Bags], Tensor]


class BatchedByHand(ClickModel):
    """A faster way in stock PyTorch: each table has one call for its sums, and one for maxes."""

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
    return zeros.index_add_(0, bags.bag_of_id, table.index_select(0, bags.ids))


def scatter_max(table: Tensor, bags: Bags) -> Tensor:
    zeros = table.new_zeros(len(bags.offsets) - 1, table.shape[1])
    x = table.index_select(0, bags.ids)
    return zeros.scatter_reduce(
        0, bags.bag_of_id[:, None].expand_as(x), x, "amax", include_self=False
    )


USUAL_MODEL = "a bag for each slot"
# Which stock model is fastest depends on the machine, so all are timed. embedding_bag never stores
# the rows that it looks up. index_add_ and scatter_reduce do, but lists of very different lengths
# don't slow them, and the compiler can fuse them.
MODELS: dict[str, Callable[[int], ClickModel]] = {
    "ours": Ours,
    USUAL_MODEL: BagForEachSlot,
    "embedding_bag": partial(BatchedByHand, sums=partial(bag, "sum"), maxes=partial(bag, "max")),
    "index_add_, bag for max": partial(BatchedByHand, sums=index_add, maxes=partial(bag, "max")),
    "index_add_, scatter_reduce": partial(BatchedByHand, sums=index_add, maxes=scatter_max),
}
