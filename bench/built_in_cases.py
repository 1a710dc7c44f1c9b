"""The cases of the built-in ops that have fixed shapes, in four families.

Shapes are those on a GPU; `Data` shrinks the first dim for a CPU. In a name, "w128" is a row's
width, and "even" or "zipf" says how the lengths of sequences are distributed.
"""

import torch

from .case import BF16, F16, F32, Case, Data, Family, Shape
from .embeddings import embedding
from .pointwise import binary, cast, prelu, quantized
from .pools import Sequences, concatenated, pooled


def bert(data: Data, shape: Shape, width: int, dtype: torch.dtype) -> Case:
    """BERT's embedding layer on [batch, tokens] ids: tables of words, positions and token types."""
    shape = data.batch(shape)
    tables = [data.normal((rows, width), dtype) for rows in (30522, 512, 2)]
    positions = torch.arange(shape[1], device=data.device).repeat(shape[0], 1)
    ids = [data.integers(0, 30521, shape), positions, data.integers(0, 1, shape)]
    return embedding(ids, tables, data.normal((width,), dtype), data.normal((width,), dtype))


def same_shape(data: Data, name: str) -> Case:
    shape = data.batch((2**26,))
    x = data.positive(shape) if name == "pow" else data.normal(shape)
    return binary(name, x, data.normal(shape))


def broadcast(data: Data, name: str, shape: Shape, weight: Shape, dtype: torch.dtype) -> Case:
    """A binary op whose second operand, of shape `weight`, is broadcast against the first."""
    return binary(name, data.normal(data.batch(shape), dtype), data.normal(weight, dtype))


def divide_by_column(data: Data) -> Case:
    rows = data.scaled(65536)
    return binary("div", data.normal((rows, 1000)), data.positive((rows, 1)))


def attention_mask(data: Data) -> Case:
    """Adds a mask to attention scores. It is broadcast over the heads and the queries."""
    batch, heads, tokens = data.scaled(32), 12, 512
    scores = data.normal((batch, heads, tokens, tokens), F16)
    return binary("add", scores, data.normal((batch, 1, 1, tokens), F16))


def transposed(data: Data, rows: int = 8192) -> Case:
    """Adds two matrices, of which the second is a transposed view."""
    rows = data.scaled(rows)
    return binary("add", data.normal((rows, 8192)), data.normal((8192, rows)).t())


def scaled_int8(data: Data) -> Case:
    x, y = (data.integers(-128, 127, data.batch((2**27,)), torch.int8) for _ in range(2))
    return quantized(x, y)


def activation(
    data: Data, mode: str, shape: Shape, dtype: torch.dtype, channels_last: bool = False
) -> Case:
    """PReLU, with one slope for all of x, for each channel, or for each element of a sample."""
    x = data.normal(data.batch(shape), dtype)
    if channels_last:
        x = x.contiguous(memory_format=torch.channels_last)
    alpha = data.normal({"all": (1,), "channel": shape[1:2], "element": shape[1:]}[mode], dtype)
    return prelu(x, alpha, mode)


def zipf_pool(data: Data) -> Case:
    """Sums sequences whose lengths follow Zipf's law: a few are huge, and most are short."""
    lengths = (data.zipf_shares(data.scaled(16384)) * data.scaled(2_000_000)).long()
    return pooled(Sequences(data, lengths, 64, "sum"))


def concat_64_slots(data: Data) -> Case:
    """Pools 64 slots in one call, with widths of 8, 16, 32 and 64."""
    return concatenated(
        [
            Sequences(data, data.lengths(4096, 1, 19), 8 << k % 4, ("sum", "mean", "max")[k % 3])
            for k in range(64)
        ]
    )


def concat_300_slots(data: Data) -> Case:
    """Pools 300 narrow slots in one call, most of them of an odd width."""
    widths, pools = (9, 11, 16), ("sum", "mean", "max")
    return concatenated(
        [
            Sequences(data, data.lengths(2048, 1, 19), widths[k % 3], pools[k // 3 % 3])
            for k in range(300)
        ]
    )


def conversion(data: Data, size: int, source: torch.dtype, target: torch.dtype) -> Case:
    """Casts a vector. Integer inputs are small enough for an int32 to hold."""
    shape = data.batch((size,))
    if source.is_floating_point:
        return cast(data.normal(shape, source), target)
    return cast(data.integers(0, min(torch.iinfo(source).max, 2**31 - 1), shape, source), target)


EMBEDDING_CASES: Family = {
    "emb bert-base f16": lambda d: bert(d, (64, 512), 768, F16),
    "emb bert-base f32": lambda d: bert(d, (64, 512), 768, F32),
    "emb bert-large bf16": lambda d: bert(d, (128, 384), 1024, BF16),
    "emb minilm f16": lambda d: bert(d, (512, 256), 384, F16),
    "emb width 312 f16": lambda d: bert(d, (512, 256), 312, F16),
    "emb one sentence f16": lambda d: bert(d, (1, 128), 768, F16),
}
POINTWISE_CASES: Family = {
    "add same f32": lambda d: same_shape(d, "add"),
    "add channel f16": lambda d: broadcast(d, "add", (128, 256, 56, 56), (256, 1, 1), F16),
    "mul channel 7x7 f16": lambda d: broadcast(d, "mul", (1024, 2048, 7, 7), (2048, 1, 1), F16),
    "add row bf16": lambda d: broadcast(d, "add", (32768, 4096), (4096,), BF16),
    "add attention mask f16": attention_mask,
    "div column f32": divide_by_column,
    "max outer f32": lambda d: broadcast(d, "max", (8192, 1), (1, 8192), F32),
    "add transposed f32": transposed,
    "pow same f32": lambda d: same_shape(d, "pow"),
    "add int8 scaled": scaled_int8,
    "prelu channel NCHW f16": lambda d: activation(d, "channel", (128, 64, 112, 112), F16),
    "prelu channel NHWC f16": lambda d: activation(d, "channel", (128, 64, 112, 112), F16, True),
    "prelu all f32": lambda d: activation(d, "all", (2**26,), F32),
    "prelu element f32": lambda d: activation(d, "element", (128, 128, 56, 56), F32),
}
POOL_CASES: Family = {
    "pool even sum w128": lambda d: pooled(Sequences(d, d.lengths(16384, 1, 99), 128, "sum")),
    "pool even max w768 f16": lambda d: pooled(
        Sequences(d, d.lengths(512, 8, 511), 768, "max", F16)
    ),
    "pool narrow mean w8": lambda d: pooled(Sequences(d, d.lengths(524288, 1, 39), 8, "mean")),
    "pool narrow sum w1": lambda d: pooled(Sequences(d, d.lengths(2097152, 1, 39), 1, "sum")),
    "pool zipf sum w64": zipf_pool,
    "pool concat 64 slots": concat_64_slots,
    "pool concat 300 slots": concat_300_slots,
}
CAST_CASES: Family = {
    "cast f32>f16": lambda d: conversion(d, 2**26, F32, F16),
    "cast bf16>f32": lambda d: conversion(d, 2**26, BF16, F32),
    "cast u8>f16": lambda d: conversion(d, 2**27, torch.uint8, F16),
    "cast i64>i32": lambda d: conversion(d, 2**26, torch.int64, torch.int32),
    "cast bf16>e4m3": lambda d: conversion(d, 2**27, BF16, torch.float8_e4m3fn),
}

BUILT_IN_FAMILIES = {
    "pointwise": POINTWISE_CASES,
    "cast": CAST_CASES,
    "embedding": EMBEDDING_CASES,
    "pool": POOL_CASES,
}
BUILT_IN_CASES = {
    name: make_case for cases in BUILT_IN_FAMILIES.values() for name, make_case in cases.items()
}
