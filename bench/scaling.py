"""Cases that show how time grows with size: one shape of each kind of op, from 1 MB to 10 GB."""

from collections.abc import Callable
from functools import partial

from .built_in_cases import activation, bert, broadcast, conversion, transposed
from .case import F16, F32, Case, Data, Family
from .gradients import gradient_of
from .pools import Sequences, pooled

MEGABYTES = [1, 3, 10, 30, 100, 300, 1000, 3000, 10_000]  # moved on a GPU, roughly


def multiply_channels(data: Data, moved_bytes: int) -> Case:
    return broadcast(data, "mul", (moved_bytes // (2 * 2 * 128 * 49), 128, 7, 7), (128, 1, 1), F16)


def pool(data: Data, moved_bytes: int) -> Case:
    return pooled(Sequences(data, data.lengths(moved_bytes // (4 * 128 * 50), 1, 99), 128, "sum"))


def prelu_gradient(data: Data, moved_bytes: int) -> Case:
    shape = moved_bytes // (3 * 4 * 16 * 56 * 56), 16, 56, 56
    return gradient_of(lambda d: activation(d, "channel", shape, F32), data)


# Each takes the bytes that the case should move, and divides them by the bytes that one index of
# the first dim moves, to find that dim's size.
MAKERS: dict[str, Callable[..., Case]] = {
    "mul channel 7x7 f16": multiply_channels,
    "add transposed f32": lambda d, moved_bytes: transposed(d, moved_bytes // (3 * 4 * 8192)),
    "cast f32>f16": lambda d, moved_bytes: conversion(d, moved_bytes // 6, F32, F16),
    "emb H768 f32": lambda d, moved_bytes: bert(d, (moved_bytes // (4 * 768 * 64), 64), 768, F32),
    "pool sum w128": pool,
    "grad prelu channel f32": prelu_gradient,
}


SCALING_FAMILIES: dict[str, Family] = {
    name: {
        f"scaling {name} {mb} MB": partial(make_case, moved_bytes=mb * 10**6) for mb in MEGABYTES
    }
    for name, make_case in MAKERS.items()
}
