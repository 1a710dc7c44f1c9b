"""One shape of each kind of op, at sizes from 1 MB to 10 GB."""

from collections.abc import Callable
from functools import partial

from .case import F16, F32, Case, Data, Row
from .gradients import gradient_of
from .pools import Sequences, pooled
from .rows import activation, bert, broadcast, conversion, transposed

MEGABYTES = [1, 3, 10, 30, 100, 300, 1000, 3000, 10_000]  # moved on a GPU, roughly


def channels(data: Data, size: int) -> Case:
    return broadcast(data, "mul", (size // (2 * 2 * 128 * 49), 128, 7, 7), (128, 1, 1), F16)


def pool(data: Data, size: int) -> Case:
    return pooled(Sequences(data, data.lengths(size // (4 * 128 * 50), 1, 99), 128, "sum"))


def prelu_gradient(data: Data, size: int) -> Case:
    shape = size // (3 * 4 * 16 * 56 * 56), 16, 56, 56
    return gradient_of(lambda d: activation(d, "channel", shape, F32), data)


KINDS: dict[str, Callable[..., Case]] = {
    "mul channel 7x7 f16": channels,
    "add transposed f32": lambda d, size: transposed(d, size // (3 * 4 * 8192)),
    "cast f32>f16": lambda d, size: conversion(d, size // 6, F32, F16),
    "emb H768 f32": lambda d, size: bert(d, (size // (4 * 768 * 64), 64), 768, F32),
    "pool sum w128": pool,
    "grad prelu channel f32": prelu_gradient,
}


SCALING: dict[str, dict[str, Row]] = {
    name: {f"scaling {name} {mb} MB": partial(kind, size=mb * 10**6) for mb in MEGABYTES}
    for name, kind in KINDS.items()
}
