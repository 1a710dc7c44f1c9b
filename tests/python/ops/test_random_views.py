"""Pointwise ops and casts on seeded random views, whose shapes and strides reach corners of the
loops that no hand-picked case does."""

import math
import random

import pytest
import torch
from ext_tensor import ops

SIDES = [1, 2, 3, 7, 16, 49, 64, 65, 130, 256, 300, 1000, 1025, 4099]
DTYPES = [torch.int8, torch.float16, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


def random_shape(rng):
    while True:
        shape = rng.choices(SIDES, k=rng.randint(1, 4))
        if math.prod(shape) <= 300_000:
            return shape


def random_view(rng, shape, dtype, device):
    """Small whole numbers, so that every dtype subtracts exactly."""
    order = list(range(len(shape)))
    if rng.random() < 0.4:
        rng.shuffle(order)
    strides, extent = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = extent * rng.choice([1, 1, 1, 1, 2]) + rng.choice([0, 0, 0, 0, 3])
        extent = strides[dim] * shape[dim]
    offset = rng.choice([0, 0, 1, 5])
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    memory = torch.randint(-50, 50, (offset + extent,), generator=generator).to(device, dtype)
    return memory.as_strided(shape, strides, offset), memory


@pytest.mark.parametrize("seed", range(4))
def test_any_views_subtract_as_in_pytorch_and_write_nothing_else(seed, device):
    rng = random.Random(seed)
    for _ in range(60):
        shape, dtype = random_shape(rng), rng.choice(DTYPES)
        broadcast = [[side if rng.random() < 0.7 else 1 for side in shape] for _ in range(2)]
        x, y = (random_view(rng, sides, dtype, device)[0] for sides in broadcast)
        want = x - y
        layouts = (dtype, x.shape, x.stride(), y.shape, y.stride())
        assert torch.equal(ops.elementwise_sub(x, y), want), layouts

        out, memory = random_view(rng, want.shape, dtype, device)
        expected = memory.clone()
        expected.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(want)
        ops.elementwise_sub(x, y, out=out)
        assert torch.equal(memory, expected), (*layouts, out.stride())


@pytest.mark.parametrize("seed", range(2))
def test_any_view_casts_into_any_view(seed, device):
    rng = random.Random(seed)
    for _ in range(60):
        shape, source, target = random_shape(rng), *rng.choices(DTYPES[:-1], k=2)
        x = random_view(rng, [rng.choice([side, side, 1]) for side in shape], source, device)[0]
        out = random_view(rng, shape, target, device)[0]
        ops.cast(x.expand(shape), target, out=out)
        assert torch.equal(out, x.expand(shape).to(target)), (source, x.stride(), out.stride())
