"""Rows for embedding_pool and its gradients, beside PyTorch's embedding_bag."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import ext_tensor as et
import torch
import torch.nn.functional as F
from ext_tensor.torch import EmbeddingBag
from torch import Tensor, nn

from .calls import Times, per_call, repeat
from .case import F16, F32, FLOAT32_ERROR, Case, Data, Outputs, Row, nbytes
from .gradients import Formula, Gradient


class Slot(NamedTuple):
    ids: Tensor
    offsets: Tensor
    pool: str
    table: int = 0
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
    """Skewed ids follow Zipf's law, with the popular rows anywhere in the table."""
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    count = int(offsets[-1])
    if not skewed:
        return Slot(data.integers(0, rows - 1, (count,)), offsets, pool, table)
    draws = torch.rand(count, dtype=torch.float64, device=data.device, generator=data.generator)
    ids = torch.searchsorted(data.zipf_shares(rows).cumsum(0), draws).clamp(max=rows - 1)
    return Slot(ids, offsets, pool, table)


def one_bag_each(slots: Sequence[Slot], table_count: int) -> Formula:
    """Like `batched_by_hand`'s, its arguments are the tables and then any weights."""

    def formula(*leaves: Tensor) -> Tensor:
        weights = leaves[table_count:] or [None] * len(slots)
        bags = [s.embedding_bag(leaves[s.table], w) for s, w in zip(slots, weights, strict=True)]
        return torch.cat(bags, dim=1) if len(bags) > 1 else bags[0]

    return formula


def batched_by_hand(slots: Sequence[Slot]) -> Formula:
    """One bag for all the slots that share a table and a pool type, joined off the clock."""
    groups: dict[tuple[int, str], list[int]] = {}
    for k, s in enumerate(slots):
        groups.setdefault((s.table, s.pool), []).append(k)
    joined = []
    for (table, pool), members in groups.items():
        lengths = torch.cat([slots[k].offsets.diff() for k in members])
        ids = torch.cat([slots[k].ids for k in members])
        joined.append((Slot(ids, F.pad(lengths.cumsum(0), (1, 0)), pool, table), members))

    def formula(*tables: Tensor) -> Tensor:
        columns: dict[int, Tensor] = {}
        for s, members in joined:
            bags = s.embedding_bag(tables[s.table]).chunk(len(members))
            columns.update(zip(members, bags, strict=True))
        return torch.cat([columns[k] for k in range(len(slots))], dim=1)

    return formula


class TablesGradient(Gradient):
    def absolute_tolerance(self, want: Tensor) -> float:
        # A popular row sums thousands of terms, and so has far more rounding error than most.
        return FLOAT32_ERROR * float(want.float().square().mean(-1).max().sqrt())


class Lookups:
    """The arguments of one call, and PyTorch's ways to give the same."""

    def __init__(self, slots: list[Slot], tables: list[Tensor]) -> None:
        self.slots, self.tables = slots, tables
        self.ids, self.offsets = [s.ids for s in slots], [s.offsets for s in slots]
        self.weights = [s.weights for s in slots if s.weights is not None]
        self.attributes: dict[str, Any] = {
            "pool_types": [s.pool for s in slots],
            "table_of": [s.table for s in slots],
        }
        self.leaves = [*tables, *self.weights]
        self.formulas = {"embedding_bag": one_bag_each(slots, len(tables))}
        if len(slots) > 1:
            self.formulas["bags, batched"] = batched_by_hand(slots)

    def bytes_read(self, reading_rows: Sequence[Slot]) -> int:
        """Each distinct row that those slots look up counts once."""
        total = nbytes(*self.ids, *self.offsets, *self.weights)
        for k, table in enumerate(self.tables):
            if ids := [s.ids for s in reading_rows if s.table == k]:
                total += len(torch.unique(torch.cat(ids))) * table[0].nbytes
        return total

    def pool(self) -> Tensor:
        arguments = self.ids, self.offsets, self.tables, self.weights or None
        y: Tensor = et.ops.embedding_pool(*arguments, **self.attributes)
        return y

    def forward(self) -> Case:
        dtype = self.tables[0].dtype

        def reference() -> Tensor:
            return self.formulas["embedding_bag"](*[x.double() for x in self.leaves]).to(dtype)

        return Case(
            self.pool,
            {name: partial(formula, *self.leaves) for name, formula in self.formulas.items()},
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

        reading_rows = [s for s in self.slots if s.pool == "max" or self.weights]
        bytes_read = self.bytes_read(reading_rows)
        return TablesGradient(ours, self.formulas, self.leaves, y_grad, bytes_read, to_compile="")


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
    tables = [data.normal(data.batch((100_000, 8 << k))) for k in range(4)]
    rows, pools = len(tables[0]), ("sum", "mean", "max")
    slots = [
        draw_slot(data, data.lengths(4096, 1, 19), rows, pools[k % 3], k % 4, skewed=True)
        for k in range(64)
    ]
    return Lookups(slots, tables)


KINDS: dict[str, Callable[[Data], Lookups]] = {
    "lookup sum w128": lambda d: one_table(d, 2_000_000, 128, "sum"),
    "lookup zipf mean w128 f16": skewed,
    "lookup weighted w64": lambda d: one_table(d, 1_000_000, 64, "sum", weighted=True),
    "lookup max w64": lambda d: one_table(d, 1_000_000, 64, "max"),
    "lookup 64 slots": many_slots,
}


def forward_of(kind: Callable[[Data], Lookups], data: Data) -> Case:
    return kind(data).forward()


def gradient_of(kind: Callable[[Data], Lookups], data: Data) -> Case:
    return kind(data).gradient(data)


LOOKUP_ROWS: dict[str, Row] = {name: partial(forward_of, kind) for name, kind in KINDS.items()}
LOOKUP_GRADIENT_ROWS: dict[str, Row] = {
    f"grad {name}": partial(gradient_of, kind) for name, kind in KINDS.items()
}


def sparse_step(device: str, rows: int) -> Times:
    """A forward, a backward and a step of SGD. By the host's clock, as the backward waits."""
    data, width = Data(device), 16
    table = data.normal((rows, width))  # which both layers train, to halve the memory
    slot = draw_slot(data, data.lengths(16384, 1, 79), rows, "sum", skewed=True)
    y_grad = data.normal((len(slot.offsets) - 1, width))
    options: dict[str, Any] = {"mode": "sum", "sparse": True, "include_last_offset": True}
    layers = {
        name: kind.from_pretrained(table, freeze=False, **options)
        for name, kind in {"ours": EmbeddingBag, "PyTorch": nn.EmbeddingBag}.items()
    }

    def outcome(layer: nn.EmbeddingBag) -> tuple[Tensor, ...]:
        y = layer(slot.ids, slot.offsets)
        gradient = torch.autograd.grad(y, layer.weight, y_grad)[0].double().coalesce()
        return y, gradient.indices(), gradient.values()

    torch.testing.assert_close(*map(outcome, layers.values()), rtol=1e-4, atol=1e-3)

    def step(layer: nn.EmbeddingBag, optimizer: torch.optim.SGD) -> None:
        optimizer.zero_grad()
        layer(slot.ids, slot.offsets).backward(y_grad)
        optimizer.step()

    loops = {
        name: repeat(step, layer, torch.optim.SGD(layer.parameters(), lr=1e-3))
        for name, layer in layers.items()
    }
    return per_call(device, loops, 4)


def step_rows(device: str) -> dict[str, Callable[[], Times]]:
    """The two have equally many ids, so the table's size should hardly show."""
    return {
        "lookup sparse step, 100k rows": partial(sparse_step, device, 100_000),
        "lookup sparse step, 10M rows": partial(sparse_step, device, 10_000_000),
    }
