"""What is measured: each row's data, our call, its peers and its compulsory bytes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ext_tensor as et
import torch
import torch.nn.functional as F
from torch import Tensor

Outputs = Tensor | Sequence[Tensor]
Call = Callable[[], Outputs]
Shape = tuple[int, ...]
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def listed(outputs: Outputs) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


@dataclass
class Case:
    """One row, with its data in place."""

    ours: Call
    eager: dict[str, Call]  # every good way to say it in PyTorch; the fastest counts
    input_bytes: int  # each input once, and each distinct table row once
    reference: Call | None = None  # where eager is not precise enough to be the reference
    rtol: float = 0.0
    atol: float = 0.0
    compilable: bool = True
    operands: tuple[Any, ...] = ()  # for the row of its gradient

    def compiled(self) -> Call:
        return torch.compile(self.eager["eager"], fullgraph=True, dynamic=False)

    def absolute_tolerance(self, want: Tensor) -> float:
        return self.atol

    def check(self, outputs: Outputs) -> None:
        wanted = (self.reference or self.eager["eager"])()
        for got, want in zip(listed(outputs), listed(wanted), strict=True):
            self.compare(got, want)

    def compare(self, got: Tensor, want: Tensor) -> None:
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise ValueError(f"got {got.dtype} {got.shape}, wanted {want.dtype} {want.shape}")
        if got.dtype != torch.int32:  # float32 holds every other result exactly
            got, want = got.float(), want.float()
        wrong = int((~torch.isclose(got, want, self.rtol, self.absolute_tolerance(want))).sum())
        if wrong:
            raise ValueError(f"{wrong} of {got.numel()} values are wrong")


class Data:
    """Seeded random tensors, made on the device."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.generator = torch.Generator(device).manual_seed(0)

    def scaled(self, first_dim: int) -> int:
        """A CPU runs an eighth of the first dim."""
        return max(1, first_dim // 8) if self.device == "cpu" else first_dim

    def batch(self, shape: Shape) -> Shape:
        return (self.scaled(shape[0]), *shape[1:])

    def normal(self, shape: Shape, dtype: torch.dtype = F32) -> Tensor:
        return torch.randn(shape, device=self.device, generator=self.generator).to(dtype)

    def positive(self, shape: Shape) -> Tensor:
        return torch.rand(shape, device=self.device, generator=self.generator) + 0.5

    def integers(
        self, low: int, high: int, shape: Shape, dtype: torch.dtype = torch.int64
    ) -> Tensor:
        """Uniform, with both ends included."""
        return torch.randint(
            low, high + 1, shape, dtype=dtype, device=self.device, generator=self.generator
        )

    def lengths(self, sequences: int, shortest: int, longest: int) -> Tensor:
        return self.integers(shortest, longest, (self.scaled(sequences),))


def nbytes(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def embed(ids: list[Tensor], tables: Sequence[Tensor], scale: Tensor, bias: Tensor) -> Tensor:
    word, position, kind = [F.embedding(ids[k], tables[k]) for k in range(3)]
    return F.layer_norm(word + position + kind, scale.shape, scale, bias)


def embedding(data: Data, shape: Shape, width: int, dtype: torch.dtype) -> Case:
    shape = data.batch(shape)
    tables = [data.normal((rows, width), dtype) for rows in (30522, 512, 2)]
    positions = torch.arange(shape[1], device=data.device).repeat(shape[0], 1)
    ids = [data.integers(0, 30521, shape), positions, data.integers(0, 1, shape)]
    scale, bias = data.normal((width,), dtype), data.normal((width,), dtype)
    distinct_rows = sum(len(torch.unique(each)) for each in ids)
    return Case(
        lambda: et.ops.emb_layernorm(ids, tables, scale, bias),
        {"eager": lambda: embed(ids, tables, scale, bias)},
        nbytes(*ids, scale, bias) + distinct_rows * width * dtype.itemsize,
        lambda: embed(ids, [t.float() for t in tables], scale.float(), bias.float()).to(dtype),
        rtol=2 * torch.finfo(dtype).eps,
        atol=1e-4,
        operands=(ids, tables, scale, bias),
    )


def binary(name: str, x: Tensor, y: Tensor) -> Case:
    ours = getattr(et.ops, f"elementwise_{name}")
    theirs = torch.maximum if name == "max" else getattr(torch, name)
    rtol = 1e-6 if name == "pow" else 0.0  # each side may be 4 ULP off
    return Case(
        lambda: ours(x, y),
        {"eager": lambda: theirs(x, y)},
        nbytes(x, y),
        rtol=rtol,
        operands=(x, y),
    )


def same(data: Data, name: str) -> Case:
    shape = data.batch((2**26,))
    x = data.positive(shape) if name == "pow" else data.normal(shape)
    return binary(name, x, data.normal(shape))


def broadcast(data: Data, name: str, shape: Shape, weight: Shape, dtype: torch.dtype) -> Case:
    return binary(name, data.normal(data.batch(shape), dtype), data.normal(weight, dtype))


def column(data: Data) -> Case:
    rows = data.scaled(65536)
    return binary("div", data.normal((rows, 1000)), data.positive((rows, 1)))


def transposed(data: Data) -> Case:
    rows = data.scaled(8192)
    return binary("add", data.normal((rows, 8192)), data.normal((8192, rows)).t())


def quantized(data: Data) -> Case:
    x, y = (data.integers(-128, 127, data.batch((2**27,)), torch.int8) for _ in range(2))
    x_scale, y_scale, out_scale = 0.02, 0.03, 0.04

    def eager() -> Tensor:
        total = (x.float() * x_scale + y.float() * y_scale) / out_scale
        return total.round().clamp(-128, 127).to(torch.int8)

    return Case(
        lambda: et.ops.quantized_elementwise(x, y, "add", x_scale, y_scale, out_scale),
        {"eager": eager},
        nbytes(x, y),
        atol=1,
    )


def prelu(
    data: Data, mode: str, shape: Shape, dtype: torch.dtype, channels_last: bool = False
) -> Case:
    x = data.normal(data.batch(shape), dtype)
    if channels_last:
        x = x.contiguous(memory_format=torch.channels_last)
    alpha = data.normal({"all": (1,), "channel": shape[1:2], "element": shape[1:]}[mode], dtype)

    def eager() -> Tensor:
        return torch.where(x > 0, x, alpha * x) if mode == "element" else F.prelu(x, alpha)

    return Case(
        lambda: et.ops.prelu(x, alpha, mode=mode),
        {"eager": eager},
        nbytes(x, alpha),
        operands=(x, alpha),
    )


class Sequences:
    """One input of a pool. The peers' index tensors are made here, outside the timing."""

    def __init__(
        self, data: Data, lengths: Tensor, width: int, pool: str, dtype: torch.dtype = F32
    ) -> None:
        self.pool = pool
        self.offsets = F.pad(lengths.cumsum(0), (1, 0))
        self.x = data.normal((int(self.offsets[-1]), width), dtype)
        self.rows = torch.arange(len(self.x), device=data.device)
        self.owners = torch.repeat_interleave(lengths)
        self.counts = lengths.to(dtype)[:, None]

    def reference(self) -> Tensor:
        exact = torch.segment_reduce(self.x.double(), self.pool, offsets=self.offsets)
        return exact.to(self.x.dtype)

    def segment_reduce(self) -> Tensor:
        # Its checks would read from the device, which a graph can't capture.
        return torch.segment_reduce(self.x, self.pool, offsets=self.offsets, unsafe=True)

    def embedding_bag(self) -> Tensor:
        return F.embedding_bag(
            self.rows, self.x, self.offsets, mode=self.pool, include_last_offset=True
        )

    def index_add(self) -> Tensor:
        sums = self.x.new_zeros(len(self.counts), self.x.shape[1])
        sums.index_add_(0, self.owners, self.x)
        return sums.div_(self.counts) if self.pool == "mean" else sums


def pooled(s: Sequences) -> Case:
    eager: dict[str, Call] = {"segment_reduce": s.segment_reduce, "embedding_bag": s.embedding_bag}
    if s.pool != "max":
        eager["index_add_"] = s.index_add
    return Case(
        lambda: et.ops.sequence_pool(s.x, s.offsets, s.pool),
        eager,
        nbytes(s.x, s.offsets),
        s.reference,
        rtol=1e-4,
        atol=1e-3,  # a sum of 200,000 rows may cancel to near zero
        compilable=False,
        operands=(s,),
    )


def zipf(data: Data) -> Case:
    ranks = 1 + torch.randperm(data.scaled(16384), device=data.device, generator=data.generator)
    shares = 1 / ranks.double()
    lengths = (shares / shares.sum() * data.scaled(2_000_000)).long()
    return pooled(Sequences(data, lengths, 64, "sum"))


def concat(data: Data) -> Case:
    slots = [
        Sequences(data, data.lengths(4096, 1, 19), 8 << k % 4, ("sum", "mean", "max")[k % 3])
        for k in range(64)
    ]
    xs, offsets, pools = [s.x for s in slots], [s.offsets for s in slots], [s.pool for s in slots]

    def each(pool: Callable[[Sequences], Tensor]) -> Call:
        return lambda: torch.cat([pool(s) for s in slots], dim=1)

    return Case(
        lambda: et.ops.sequence_pool_concat(xs, offsets, pools),
        {
            "segment_reduce": each(Sequences.segment_reduce),
            "embedding_bag": each(Sequences.embedding_bag),
        },
        nbytes(*xs, *offsets),
        each(Sequences.reference),
        rtol=1e-5,
        atol=1e-5,
        compilable=False,
        operands=tuple(slots),
    )


def cast(data: Data, size: int, source: torch.dtype, target: str) -> Case:
    shape = data.batch((size,))
    if source.is_floating_point:
        x = data.normal(shape, source)
    else:
        x = data.integers(0, min(torch.iinfo(source).max, 2**31 - 1), shape, source)
    dtype = getattr(torch, target)
    return Case(
        lambda: et.ops.cast(x, target), {"eager": lambda: x.to(dtype)}, nbytes(x), operands=(x,)
    )


ROWS: dict[str, Callable[[Data], Case]] = {
    "emb bert-base f16": lambda d: embedding(d, (64, 512), 768, F16),
    "emb bert-base f32": lambda d: embedding(d, (64, 512), 768, F32),
    "emb bert-large bf16": lambda d: embedding(d, (128, 384), 1024, BF16),
    "emb minilm f16": lambda d: embedding(d, (512, 256), 384, F16),
    "emb one sentence f16": lambda d: embedding(d, (1, 128), 768, F16),
    "add same f32": lambda d: same(d, "add"),
    "add channel f16": lambda d: broadcast(d, "add", (128, 256, 56, 56), (256, 1, 1), F16),
    "mul channel 7x7 f16": lambda d: broadcast(d, "mul", (1024, 2048, 7, 7), (2048, 1, 1), F16),
    "add row bf16": lambda d: broadcast(d, "add", (32768, 4096), (4096,), BF16),
    "div column f32": column,
    "max outer f32": lambda d: broadcast(d, "max", (8192, 1), (1, 8192), F32),
    "add transposed f32": transposed,
    "pow same f32": lambda d: same(d, "pow"),
    "add int8 scaled": quantized,
    "prelu channel NCHW f16": lambda d: prelu(d, "channel", (128, 64, 112, 112), F16),
    "prelu channel NHWC f16": lambda d: prelu(d, "channel", (128, 64, 112, 112), F16, True),
    "prelu all f32": lambda d: prelu(d, "all", (2**26,), F32),
    "prelu element f32": lambda d: prelu(d, "element", (128, 128, 56, 56), F32),
    "pool even sum w128": lambda d: pooled(Sequences(d, d.lengths(16384, 1, 99), 128, "sum")),
    "pool even max w768 f16": lambda d: pooled(
        Sequences(d, d.lengths(512, 8, 511), 768, "max", F16)
    ),
    "pool narrow mean w8": lambda d: pooled(Sequences(d, d.lengths(524288, 1, 39), 8, "mean")),
    "pool zipf sum w64": zipf,
    "pool concat 64 slots": concat,
    "cast f32>f16": lambda d: cast(d, 2**26, F32, "float16"),
    "cast bf16>f32": lambda d: cast(d, 2**26, BF16, "float32"),
    "cast u8>f16": lambda d: cast(d, 2**27, torch.uint8, "float16"),
    "cast i64>i32": lambda d: cast(d, 2**26, torch.int64, "int32"),
    "cast bf16>e4m3": lambda d: cast(d, 2**27, BF16, "float8_e4m3fn"),
}
