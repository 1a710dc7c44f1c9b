"""The sweep: seeded random cases of each op, in shapes, layouts and dtypes that fixed cases lack.

Each `draw_<op>` makes all its random choices at once, and returns a name that lists them with a
function that makes the tensors later. So a case is the same whichever others run. All draw from one
generator, so adding or moving a draw changes every case after it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

import torch
from torch import Tensor

from .case import (
    BF16,
    F16,
    F32,
    F64,
    SIGNED,
    Case,
    CaseMaker,
    Data,
    Family,
    Shape,
    dtype_name,
    signed,
)
from .embeddings import embedding
from .gradients import gradient_of
from .pointwise import binary, cast, prelu
from .pools import Sequences, concatenated, pooled

SMALLEST, LARGEST = 24e6, 300e6  # bytes that a case moves on a GPU, roughly
LARGEST_TABLE = 500e6  # bytes of an embedding table

FLOATS = [F16, BF16, F32, F64]
COMMON_FLOATS = [F16, BF16, F32] * 2 + [F64]  # repeats in a list make those choices likelier
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, *SIGNED]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = [torch.bool, *INTEGERS, torch.float8_e4m3fn, torch.float8_e5m2, *FLOATS, *COMPLEX]

NamedCase = tuple[str, CaseMaker]


def log_uniform(rng: Random, low: float, high: float) -> int:
    """A random integer that is as likely to be in 10..20 as in 100..200."""
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def draw_width(rng: Random, low: int, high: int) -> int:
    """A log-uniform width. Models mostly use round ones, so one in two is rounded.

    Rounding keeps the two highest bits: 1,000 becomes 768.
    """
    width = log_uniform(rng, low, high)
    return width if rng.random() < 0.5 else width & (-1 << max(0, width.bit_length() - 2))


def draw_count(rng: Random, bytes_each: float) -> int:
    """How many items of that size make a case of a random size, from SMALLEST to LARGEST."""
    return math.ceil(log_uniform(rng, SMALLEST, LARGEST) / bytes_each)


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


@dataclass
class Layout:
    """How a tensor's elements lie in memory. The kinds are:

    dense       contiguous
    misaligned  contiguous, but starting `skip` elements into a buffer
    sliced      a slice of a larger tensor, without the first `skip` indices of one dim
    permuted    with no holes, but with its dims stored in `order`
    """

    kind: str
    skip: int  # in elements
    order: list[int]  # the dims, from the outermost in memory to the innermost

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
        """A tensor with the values of x, in this layout."""
        if self.kind == "dense":
            return x
        if self.kind == "permuted":
            view = torch.empty_permuted(x.shape, self.order, dtype=x.dtype, device=x.device)
        elif self.kind == "misaligned":
            view = x.new_empty(x.numel() + self.skip)[self.skip :].view(x.shape)
        else:
            # The skipped elements share cache lines with the rest, but the limit does not count
            # them. So slice the innermost dim in which they are at most an eighth.
            dim = next((d for d in reversed(range(x.ndim)) if x.shape[d] >= 8 * self.skip), 0)
            wider = [size + self.skip * (d == dim) for d, size in enumerate(x.shape)]
            view = x.new_empty(wider).narrow(dim, self.skip, x.shape[dim])
        signed(view).copy_(signed(x))
        return view


UNPERMUTED = ["dense", "dense", "misaligned", "sliced"]
ANY_LAYOUT = [*UNPERMUTED, "permuted"]


def draw_shape(rng: Random, element_bytes: int) -> Shape:
    """A shape of three dims, for an op that moves `element_bytes` for each element."""
    inner = rng.choice([1, 3, 49, draw_width(rng, 64, 8192), draw_width(rng, 64, 8192)])
    middle = draw_width(rng, 2, min(2048, 2**17 // inner))
    return draw_count(rng, middle * inner * element_bytes), middle, inner


def operand(data: Data, shape: Shape, dtype: torch.dtype, name: str, is_first: bool) -> Tensor:
    """Values for which the op is defined, and means the same in PyTorch."""
    if dtype in INTEGERS:
        return data.integers(1, 5 if name == "pow" and not is_first else 100, shape, dtype)
    if name == ("pow" if is_first else "div") and not dtype.is_complex:
        return data.positive(shape).to(dtype)
    return data.normal(shape, dtype)


def draw_binary(rng: Random, dtypes: Sequence[torch.dtype]) -> NamedCase:
    dtype = rng.choice(dtypes)
    name = rng.choice(
        ["add", "sub", "mul", "div", "min", "max", "pow"][: 4 if dtype.is_complex else 7]
    )
    # The dims that each operand has; it is broadcast along the others. With a shape of [A, B, C],
    # "012,1" means that x is [A, B, C] and y is [1, B, 1].
    operand_dims = rng.choice(
        ["012,012"] * 4 + ["012,1", "012,1", "012,2", "012,01", "012,12", "012,02", "0,12"]
    )
    shape = draw_shape(rng, dtype.itemsize * (1 + operand_dims.count("012")))
    layouts = [
        Layout.draw(rng, 3, ANY_LAYOUT if s == "012" else ["dense"])
        for s in operand_dims.split(",")
    ]

    def shapes(whole: Shape) -> list[Shape]:
        return [
            tuple(n if str(d) in s else 1 for d, n in enumerate(whole))
            for s in operand_dims.split(",")
        ]

    def make_case(data: Data) -> Case:
        x, y = (
            layouts[k].apply(operand(data, own, dtype, name, k == 0))
            for k, own in enumerate(shapes(data.batch(shape)))
        )
        return binary(name, x, y)

    operands = (
        f"{format_shape(s)}{layout}" for s, layout in zip(shapes(shape), layouts, strict=True)
    )
    return f"{name} {dtype_name(dtype)} {', '.join(operands)}", make_case


def draw_prelu(rng: Random) -> NamedCase:
    dtype, mode = rng.choice(COMMON_FLOATS), rng.choice(["all", "channel", "channel", "element"])
    shape, layout = draw_shape(rng, 2 * dtype.itemsize), Layout.draw(rng, 3, ANY_LAYOUT)
    alphas = {"all": (1,), "channel": shape[1:2], "element": shape[1:]}[mode]

    def make_case(data: Data) -> Case:
        x = layout.apply(data.normal(data.batch(shape), dtype))
        return prelu(x, data.normal(alphas, dtype), mode)

    return f"prelu {mode} {dtype_name(dtype)} {format_shape(shape)}{layout}", make_case


def draw_cast(rng: Random, source: torch.dtype) -> NamedCase:
    target = rng.choice([dtype for dtype in DTYPES + COMMON_FLOATS if dtype != source])
    shape = draw_shape(rng, source.itemsize + target.itemsize)
    layout = Layout.draw(rng, 3, ANY_LAYOUT)

    def make_case(data: Data) -> Case:
        values = (data.positive(data.batch(shape)) * 150 - 125).relu()  # every dtype holds these
        return cast(layout.apply(values.to(source)), target)

    return (
        f"cast {dtype_name(source)}>{dtype_name(target)} {format_shape(shape)}{layout}",
        make_case,
    )


def draw_embedding(rng: Random) -> NamedCase:
    dtype, width = rng.choice(COMMON_FLOATS), draw_width(rng, 64, 8192)
    id_dtype, skewed = rng.choice([torch.int32, torch.int64]), rng.random() < 0.5
    length = rng.choice([77, 128, 512])
    shape = draw_count(rng, length * width * dtype.itemsize) // 2 + 2, length
    most_words = min(250_000, LARGEST_TABLE / (width * dtype.itemsize))
    words = log_uniform(rng, min(1000, most_words), most_words)
    sizes = [words, length, 2, 100][: rng.choice([1, 2, 3, 3, 4])]
    layout = Layout.draw(rng, 2, UNPERMUTED)

    def make_case(data: Data) -> Case:
        batch = data.batch(shape)
        ids = [data.integers(0, size - 1, batch) for size in sizes]
        if skewed:
            draws = (data.positive(batch) - 0.5).double()
            ids[0] = data.zipf_ids(draws, words)
        if len(ids) > 1:
            ids[1] = torch.arange(length, device=data.device).repeat(batch[0], 1)
        tables = [layout.apply(data.normal((size, width), dtype)) for size in sizes]
        scale, bias = data.normal((width,), dtype), data.normal((width,), dtype)
        return embedding([each.to(id_dtype) for each in ids], tables, scale, bias)

    about = (
        f"{format_shape(shape)} {'zipf ' * skewed}ids, {len(sizes)} tables, {words}x{width}{layout}"
    )
    return f"emb {dtype_name(dtype)} {about}", make_case


def draw_lengths(data: Data, kind: str, rows: int, mean: int) -> Tensor:
    """Lengths of sequences, with about `rows` rows in all.

    "giant" is one sequence, "zipf" is skewed, "sparse" has many empty ones, and "even" is uniform.
    """
    if kind == "giant":
        return torch.tensor([data.scaled(rows)], device=data.device)
    count = max(16, rows // mean)
    if kind == "zipf":
        return (data.zipf_shares(data.scaled(count)) * data.scaled(rows)).round().long()
    if kind == "sparse":  # nine in ten sequences are empty
        return data.lengths(10 * count, 1, 2 * mean - 1) * (data.lengths(10 * count, 0, 9) == 0)
    return data.lengths(count, 1, 2 * mean - 1)


def draw_pool(rng: Random, pools: Sequence[str]) -> NamedCase:
    dtype, width, pool = rng.choice(COMMON_FLOATS), draw_width(rng, 1, 4096), rng.choice(pools)
    kind, mean = rng.choice(["even", "even", "zipf", "giant", "sparse"]), log_uniform(rng, 2, 1000)
    rows, layout = draw_count(rng, width * dtype.itemsize), Layout.draw(rng, 2, UNPERMUTED)

    def make_case(data: Data) -> Case:
        s = Sequences(data, draw_lengths(data, kind, rows, mean), width, pool, dtype)
        s.x = layout.apply(s.x)
        return pooled(s)

    lengths = kind if kind == "giant" else f"{kind} {mean}"
    return f"pool {pool} {dtype_name(dtype)} {rows}x{width}{layout}, {lengths}", make_case


def draw_concat(rng: Random) -> NamedCase:
    dtype, widest = rng.choice(COMMON_FLOATS), rng.choice([4, 16, 32])
    widths = [draw_width(rng, 1, widest) for _ in range(log_uniform(rng, 100, 600))]
    pools = [rng.choice(["sum", "mean", "max"]) for _ in widths]
    shortest, longest = rng.choice([0, 1]), log_uniform(rng, 2, 40)
    batch = draw_count(rng, sum(widths) * dtype.itemsize * (longest / 2 + 1))

    def make_case(data: Data) -> Case:
        return concatenated(
            [
                Sequences(data, data.lengths(batch, shortest, longest), width, pool, dtype)
                for width, pool in zip(widths, pools, strict=True)
            ]
        )

    about = f"{len(widths)} slots up to {widest} wide, {batch} of {shortest}-{longest} rows"
    return f"pool concat {dtype_name(dtype)} {about}", make_case


def gradient(drawn: NamedCase) -> NamedCase:
    return f"grad {drawn[0]}", partial(gradient_of, drawn[1])


def sweep(seed: int) -> dict[str, Family]:
    """The random cases, by family."""
    rng = Random(seed)

    def several(count: int, draw: Callable[[], NamedCase]) -> list[NamedCase]:
        return [draw() for _ in range(count)]

    families = {
        "pointwise": several(36, lambda: draw_binary(rng, COMMON_FLOATS))
        + [draw_binary(rng, [dtype]) for dtype in 2 * (INTEGERS + COMPLEX)]
        + several(10, lambda: draw_prelu(rng)),
        "cast": [draw_cast(rng, dtype) for dtype in 2 * DTYPES],
        "embedding": several(36, lambda: draw_embedding(rng)),
        "pool": several(50, lambda: draw_pool(rng, ["sum", "mean", "max", "min"]))
        + several(6, lambda: draw_concat(rng)),
        "pointwise gradient": several(16, lambda: gradient(draw_binary(rng, COMMON_FLOATS)))
        + several(4, lambda: gradient(draw_prelu(rng))),
        "embedding gradient": several(8, lambda: gradient(draw_embedding(rng))),
        "pool gradient": several(14, lambda: gradient(draw_pool(rng, ["sum", "mean", "max"]))),
    }
    return {
        family: {f"sweep {name}": make_case for name, make_case in cases}
        for family, cases in families.items()
    }
