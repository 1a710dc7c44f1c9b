"""Seeded random cases of each op, in the shapes, layouts and dtypes that the fixed rows lack.

A case is drawn in full when the sweep is made, so that it is the same whichever others run.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

import torch
from torch import Tensor

from .case import BF16, F16, F32, F64, SIGNED, Case, Data, Row, Shape, name_of, signed
from .embeddings import embedding
from .gradients import gradient_of
from .pointwise import binary, cast, prelu
from .pools import Sequences, concatenated, pooled

SMALLEST, LARGEST = 24e6, 300e6  # bytes that a case moves on a GPU, roughly
LARGEST_TABLE = 500e6

FLOATS = [F16, BF16, F32, F64]
COMMON_FLOATS = [F16, BF16, F32] * 2 + [F64]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, *SIGNED]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = [torch.bool, *INTEGERS, torch.float8_e4m3fn, torch.float8_e5m2, *FLOATS, *COMPLEX]

Drawn = tuple[str, Row]  # what it is, in words, and how to make it


def spread(rng: Random, low: float, high: float) -> int:
    """As likely to be in one octave as in another."""
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def width_between(rng: Random, low: int, high: int) -> int:
    """Models mostly have round widths, so half are rounded to their two highest bits."""
    width = spread(rng, low, high)
    return width if rng.random() < 0.5 else width & (-1 << max(0, width.bit_length() - 2))


def count_for(rng: Random, bytes_each: float) -> int:
    return math.ceil(spread(rng, SMALLEST, LARGEST) / bytes_each)


def dims(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


@dataclass
class Layout:
    """Where a tensor's values lie: `skip` elements into a buffer or into wider rows."""

    kind: str
    skip: int
    order: list[int]

    @staticmethod
    def draw(rng: Random, ndim: int, kinds: Sequence[str]) -> "Layout":
        order = list(range(ndim))
        kind = rng.choice(kinds)
        while kind == "permuted" and order == sorted(order):
            rng.shuffle(order)
        return Layout(
            kind, rng.choice([1, 2, 3, 8]) if kind == "sliced" else rng.choice([1, 3]), order
        )

    def __str__(self) -> str:
        detail = "".join(map(str, self.order)) if self.kind == "permuted" else self.skip
        return "" if self.kind == "dense" else f" {self.kind} {detail}"

    def apply(self, x: Tensor) -> Tensor:
        if self.kind == "dense":
            return x
        if self.kind == "permuted":
            view = torch.empty_permuted(x.shape, self.order, dtype=x.dtype, device=x.device)
        elif self.kind == "misaligned":
            view = x.new_empty(x.numel() + self.skip)[self.skip :].view(x.shape)
        else:
            # Gaps are read with the rest, so they are kept to about an eighth of the bytes.
            dim = next((d for d in reversed(range(x.ndim)) if x.shape[d] >= 8 * self.skip), 0)
            wider = [size + self.skip * (d == dim) for d, size in enumerate(x.shape)]
            view = x.new_empty(wider).narrow(dim, self.skip, x.shape[dim])
        signed(view).copy_(signed(x))
        return view


UNPERMUTED = ["dense", "dense", "misaligned", "sliced"]
ANY_LAYOUT = [*UNPERMUTED, "permuted"]


def three_dims(rng: Random, element_bytes: int) -> Shape:
    inner = rng.choice([1, 3, 49, width_between(rng, 64, 8192), width_between(rng, 64, 8192)])
    middle = width_between(rng, 2, min(2048, 2**17 // inner))
    return count_for(rng, middle * inner * element_bytes), middle, inner


def operand(data: Data, shape: Shape, dtype: torch.dtype, name: str, is_first: bool) -> Tensor:
    """Values for which the op is defined, and means the same in PyTorch."""
    if dtype in INTEGERS:
        return data.integers(1, 5 if name == "pow" and not is_first else 100, shape, dtype)
    if name == ("pow" if is_first else "div") and not dtype.is_complex:
        return data.positive(shape).to(dtype)
    return data.normal(shape, dtype)


def draw_binary(rng: Random, dtypes: Sequence[torch.dtype]) -> Drawn:
    dtype = rng.choice(dtypes)
    name = rng.choice(
        ["add", "sub", "mul", "div", "min", "max", "pow"][: 4 if dtype.is_complex else 7]
    )
    # The dims that each operand has; it is broadcast along the others.
    spans = rng.choice(
        ["012,012"] * 4 + ["012,1", "012,1", "012,2", "012,01", "012,12", "012,02", "0,12"]
    )
    shape = three_dims(rng, dtype.itemsize * (1 + spans.count("012")))
    layouts = [
        Layout.draw(rng, 3, ANY_LAYOUT if s == "012" else ["dense"]) for s in spans.split(",")
    ]

    def shapes(whole: Shape) -> list[Shape]:
        return [
            tuple(n if str(d) in s else 1 for d, n in enumerate(whole)) for s in spans.split(",")
        ]

    def row(data: Data) -> Case:
        x, y = (
            layouts[k].apply(operand(data, own, dtype, name, k == 0))
            for k, own in enumerate(shapes(data.batch(shape)))
        )
        return binary(name, x, y)

    operands = (f"{dims(s)}{layout}" for s, layout in zip(shapes(shape), layouts, strict=True))
    return f"{name} {name_of(dtype)} {', '.join(operands)}", row


def draw_prelu(rng: Random) -> Drawn:
    dtype, mode = rng.choice(COMMON_FLOATS), rng.choice(["all", "channel", "channel", "element"])
    shape, layout = three_dims(rng, 2 * dtype.itemsize), Layout.draw(rng, 3, ANY_LAYOUT)
    alphas = {"all": (1,), "channel": shape[1:2], "element": shape[1:]}[mode]

    def row(data: Data) -> Case:
        x = layout.apply(data.normal(data.batch(shape), dtype))
        return prelu(x, data.normal(alphas, dtype), mode)

    return f"prelu {mode} {name_of(dtype)} {dims(shape)}{layout}", row


def draw_cast(rng: Random, source: torch.dtype) -> Drawn:
    target = rng.choice([dtype for dtype in DTYPES + COMMON_FLOATS if dtype != source])
    shape = three_dims(rng, source.itemsize + target.itemsize)
    layout = Layout.draw(rng, 3, ANY_LAYOUT)

    def row(data: Data) -> Case:
        values = (data.positive(data.batch(shape)) * 150 - 125).relu()  # every dtype holds these
        return cast(layout.apply(values.to(source)), target)

    return f"cast {name_of(source)}>{name_of(target)} {dims(shape)}{layout}", row


def draw_embedding(rng: Random) -> Drawn:
    dtype, width = rng.choice(COMMON_FLOATS), width_between(rng, 64, 8192)
    id_dtype, skewed = rng.choice([torch.int32, torch.int64]), rng.random() < 0.5
    length = rng.choice([77, 128, 512])
    shape = count_for(rng, length * width * dtype.itemsize) // 2 + 2, length
    most_words = min(250_000, LARGEST_TABLE / (width * dtype.itemsize))
    words = spread(rng, min(1000, most_words), most_words)
    sizes = [words, length, 2, 100][: rng.choice([1, 2, 3, 3, 4])]
    layout = Layout.draw(rng, 2, UNPERMUTED)

    def row(data: Data) -> Case:
        batch = data.batch(shape)
        ids = [data.integers(0, size - 1, batch) for size in sizes]
        if skewed:
            draws = (data.positive(batch) - 0.5).double()
            ids[0] = torch.searchsorted(data.zipf_shares(words).cumsum(0), draws).clamp(
                max=words - 1
            )
        if len(ids) > 1:
            ids[1] = torch.arange(length, device=data.device).repeat(batch[0], 1)
        tables = [layout.apply(data.normal((size, width), dtype)) for size in sizes]
        scale, bias = data.normal((width,), dtype), data.normal((width,), dtype)
        return embedding([each.to(id_dtype) for each in ids], tables, scale, bias)

    about = f"{dims(shape)} {'zipf ' * skewed}ids, {len(sizes)} tables, {words}x{width}{layout}"
    return f"emb {name_of(dtype)} {about}", row


def lengths_of(data: Data, kind: str, rows: int, mean: int) -> Tensor:
    if kind == "giant":
        return torch.tensor([data.scaled(rows)], device=data.device)
    count = max(16, rows // mean)
    if kind == "zipf":
        return (data.zipf_shares(data.scaled(count)) * data.scaled(rows)).round().long()
    if kind == "sparse":  # nine in ten are empty
        return data.lengths(10 * count, 1, 2 * mean - 1) * (data.lengths(10 * count, 0, 9) == 0)
    return data.lengths(count, 1, 2 * mean - 1)


def draw_pool(rng: Random, pools: Sequence[str]) -> Drawn:
    dtype, width, pool = rng.choice(COMMON_FLOATS), width_between(rng, 1, 4096), rng.choice(pools)
    kind, mean = rng.choice(["even", "even", "zipf", "giant", "sparse"]), spread(rng, 2, 1000)
    rows, layout = count_for(rng, width * dtype.itemsize), Layout.draw(rng, 2, UNPERMUTED)

    def row(data: Data) -> Case:
        s = Sequences(data, lengths_of(data, kind, rows, mean), width, pool, dtype)
        s.x = layout.apply(s.x)
        return pooled(s)

    lengths = kind if kind == "giant" else f"{kind} {mean}"
    return f"pool {pool} {name_of(dtype)} {rows}x{width}{layout}, {lengths}", row


def draw_concat(rng: Random) -> Drawn:
    dtype, widest = rng.choice(COMMON_FLOATS), rng.choice([4, 16, 32])
    widths = [width_between(rng, 1, widest) for _ in range(spread(rng, 100, 600))]
    pools = [rng.choice(["sum", "mean", "max"]) for _ in widths]
    shortest, longest = rng.choice([0, 1]), spread(rng, 2, 40)
    batch = count_for(rng, sum(widths) * dtype.itemsize * (longest / 2 + 1))

    def row(data: Data) -> Case:
        return concatenated(
            [
                Sequences(data, data.lengths(batch, shortest, longest), width, pool, dtype)
                for width, pool in zip(widths, pools, strict=True)
            ]
        )

    about = f"{len(widths)} slots up to {widest} wide, {batch} of {shortest}-{longest} rows"
    return f"pool concat {name_of(dtype)} {about}", row


def gradient(drawn: Drawn) -> Drawn:
    return f"grad {drawn[0]}", partial(gradient_of, drawn[1])


def sweep(seed: int) -> dict[str, dict[str, Row]]:
    """The rows of each family."""
    rng = Random(seed)

    def drawn(count: int, draw: Callable[[], Drawn]) -> list[Drawn]:
        return [draw() for _ in range(count)]

    families = {
        "pointwise": drawn(36, lambda: draw_binary(rng, COMMON_FLOATS))
        + [draw_binary(rng, [dtype]) for dtype in 2 * (INTEGERS + COMPLEX)]
        + drawn(10, lambda: draw_prelu(rng)),
        "cast": [draw_cast(rng, dtype) for dtype in 2 * DTYPES],
        "embedding": drawn(36, lambda: draw_embedding(rng)),
        "pool": drawn(50, lambda: draw_pool(rng, ["sum", "mean", "max", "min"]))
        + drawn(6, lambda: draw_concat(rng)),
        "pointwise gradient": drawn(16, lambda: gradient(draw_binary(rng, COMMON_FLOATS)))
        + drawn(4, lambda: gradient(draw_prelu(rng))),
        "embedding gradient": drawn(8, lambda: gradient(draw_embedding(rng))),
        "pool gradient": drawn(14, lambda: gradient(draw_pool(rng, ["sum", "mean", "max"]))),
    }
    return {
        family: {f"sweep {name}": row for name, row in rows} for family, rows in families.items()
    }
