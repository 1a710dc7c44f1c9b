"""Cases for embedding_pool and its gradient, beside PyTorch's embedding_bag."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import ext_tensor as et
import torch
import torch.nn.functional as F
from torch import Tensor

from .case import F16, F32, FLOAT32_ERROR, Case, Data, Family, Outputs, nbytes
from .gradients import Forward, GradientCase


class Slot(NamedTuple):
    """One input of embedding_pool: sequences of ids, the table that they index, and a pool type."""

    ids: Tensor
    offsets: Tensor
    pool: str
    table: int = 0  # an index into the call's tables
    weights: Tensor | None = None

    def embedding_bag(self, table: Tensor, weights: Tensor | None = None) -> Tensor:
        return F.embedding_bag(
            self.ids,
            table,
            self.offsets,
            mode=self.pool,
            per_sample_weights=weights,
            include_last_offset=True,
        )


def draw_slot(
    data: Data, lengths: Tensor, rows: int, pool: str, table: int = 0, skewed: bool = False
) -> Slot:
    """A slot of random ids for a table of `rows` rows.

    Skewed ids follow Zipf's law, with the popular rows anywhere in the table. Others are uniform.
    """
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    count = int(offsets[-1])
    if not skewed:
        return Slot(data.integers(0, rows - 1, (count,)), offsets, pool, table)
    draws = torch.rand(count, dtype=torch.float64, device=data.device, generator=data.generator)
    return Slot(data.zipf_ids(draws, rows), offsets, pool, table)


def bag_per_slot(slots: Sequence[Slot], table_count: int) -> Forward:
    """A peer that calls embedding_bag for each slot. It takes the tables, then any weights."""

    def forward(*leaves: Tensor) -> Tensor:
        weights = leaves[table_count:] or [None] * len(slots)
        bags = [s.embedding_bag(leaves[s.table], w) for s, w in zip(slots, weights, strict=True)]
        return torch.cat(bags, dim=1) if len(bags) > 1 else bags[0]

    return forward


def bag_per_table_and_pool(slots: Sequence[Slot]) -> Forward:
    """A peer that calls embedding_bag once for all slots that share a table and a pool type.

    Their ids are joined here, so that is not timed. It takes the tables, and supports no weights.
    """
    groups: dict[tuple[int, str], list[int]] = {}
    for k, s in enumerate(slots):
        groups.setdefault((s.table, s.pool), []).append(k)
    joined = []
    for (table, pool), members in groups.items():
        lengths = torch.cat([slots[k].offsets.diff() for k in members])
        ids = torch.cat([slots[k].ids for k in members])
        joined.append((Slot(ids, F.pad(lengths.cumsum(0), (1, 0)), pool, table), members))

    def forward(*tables: Tensor) -> Tensor:
        columns: dict[int, Tensor] = {}
        for s, members in joined:
            bags = s.embedding_bag(tables[s.table]).chunk(len(members))
            columns.update(zip(members, bags, strict=True))
        return torch.cat([columns[k] for k in range(len(slots))], dim=1)

    return forward


class TableGradientCase(GradientCase):
    def absolute_tolerance(self, want: Tensor) -> float:
        # A popular row sums thousands of terms, and so has far more rounding error than most.
        return FLOAT32_ERROR * float(want.float().square().mean(-1).max().sqrt())


class Lookups:
    """The arguments of one call of embedding_pool, from which its two cases are made."""

    def __init__(self, slots: list[Slot], tables: list[Tensor]) -> None:
        self.slots, self.tables = slots, tables
        self.ids, self.offsets = [s.ids for s in slots], [s.offsets for s in slots]
        self.weights = [s.weights for s in slots if s.weights is not None]
        self.attributes: dict[str, Any] = {
            "pool_types": [s.pool for s in slots],
            "table_of": [s.table for s in slots],
        }
        self.leaves = [*tables, *self.weights]
        self.forwards = {"embedding_bag": bag_per_slot(slots, len(tables))}
        if len(slots) > 1:
            self.forwards["bags, batched"] = bag_per_table_and_pool(slots)

    def bytes_read(self, slots_reading_tables: Sequence[Slot]) -> int:
        """The ids, offsets and weights, plus each distinct row that the given slots look up."""
        total = nbytes(*self.ids, *self.offsets, *self.weights)
        for k, table in enumerate(self.tables):
            if ids := [s.ids for s in slots_reading_tables if s.table == k]:
                total += len(torch.unique(torch.cat(ids))) * table[0].nbytes
        return total

    def pool(self) -> Tensor:
        arguments = self.ids, self.offsets, self.tables, self.weights or None
        y: Tensor = et.ops.embedding_pool(*arguments, **self.attributes)
        return y

    def forward(self) -> Case:
        dtype = self.tables[0].dtype

        def reference() -> Tensor:
            return self.forwards["embedding_bag"](*[x.double() for x in self.leaves]).to(dtype)

        return Case(
            self.pool,
            {name: partial(forward, *self.leaves) for name, forward in self.forwards.items()},
            self.bytes_read(self.slots),
            reference,
            rtol=max(1e-5, torch.finfo(dtype).eps),
            atol=1e-4,
            compilable=False,  # the compiler calls the same kernel
        )

    def gradient(self, data: Data) -> Case:
        y_grad = self.pool().normal_(generator=data.generator)

        def ours() -> Outputs:
            arguments = self.ids, self.offsets, self.tables, y_grad, self.weights or None
            tables_grad, weights_grad = et.ops.embedding_pool_grad(*arguments, **self.attributes)
            return [*tables_grad, *(weights_grad if self.weights else ())]

        # A gradient reads the tables only to find a maximum again, or for the weights' gradients.
        slots_reading_tables = [s for s in self.slots if s.pool == "max" or self.weights]
        bytes_read = self.bytes_read(slots_reading_tables)
        return TableGradientCase(
            ours, self.forwards, self.leaves, y_grad, bytes_read, to_compile=""
        )


def one_table(data: Data, rows: int, width: int, pool: str, weighted: bool = False) -> Lookups:
    table = data.normal(data.batch((rows, width)), F32)
    slot = draw_slot(data, data.lengths(16384, 1, 79), len(table), pool)
    if weighted:
        slot = slot._replace(weights=data.normal((len(slot.ids),)))
    return Lookups([slot], [table])


def skewed(data: Data) -> Lookups:
    """Both the lengths and the ids follow Zipf's law."""
    table = data.normal(data.batch((1_000_000, 128)), F16)
    lengths = (data.zipf_shares(data.scaled(16384)) * data.scaled(1_000_000)).long()
    return Lookups([draw_slot(data, lengths, len(table), "mean", skewed=True)], [table])


def many_slots(data: Data) -> Lookups:
    """64 slots with skewed ids, which share four tables of different widths."""
    tables = [data.normal(data.batch((100_000, 8 << k))) for k in range(4)]
    rows, pools = len(tables[0]), ("sum", "mean", "max")
    slots = [
        draw_slot(data, data.lengths(4096, 1, 19), rows, pools[k % 3], k % 4, skewed=True)
        for k in range(64)
    ]
    return Lookups(slots, tables)


LOOKUPS: dict[str, Callable[[Data], Lookups]] = {
    "lookup sum w128": lambda d: one_table(d, 2_000_000, 128, "sum"),
    "lookup zipf mean w128 f16": skewed,
    "lookup weighted w64": lambda d: one_table(d, 1_000_000, 64, "sum", weighted=True),
    "lookup max w64": lambda d: one_table(d, 1_000_000, 64, "max"),
    "lookup 64 slots": many_slots,
}


def forward_case(make_lookups: Callable[[Data], Lookups], data: Data) -> Case:
    return make_lookups(data).forward()


def gradient_case(make_lookups: Callable[[Data], Lookups], data: Data) -> Case:
    return make_lookups(data).gradient(data)


LOOKUP_CASES: Family = {
    name: partial(forward_case, make_lookups) for name, make_lookups in LOOKUPS.items()
}
LOOKUP_GRADIENT_CASES: Family = {
    f"grad {name}": partial(gradient_case, make_lookups) for name, make_lookups in LOOKUPS.items()
}
