"""Float8, random numbers and maxima, as a hand-written kernel uses them."""

import ext_tensor as et
import pytest
import torch
from support.asserts import assert_same
from support.paths import LIBRARIES
from support.philox import philox, uniform


@pytest.fixture(scope="module")
def dither():
    return et.build([LIBRARIES / "dither.c", LIBRARIES / "dither_gpu.cu"]).dither


def test_the_reference_gives_the_known_words_of_philox():
    assert philox(0, [[0]] * 4).tolist() == [[0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]]


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("seed", [3, -(2**40)])
def test_noisy_values_round_to_float8_as_in_a_cast(dither, device, dtype, seed):
    x = torch.randn(20, 96) * torch.logspace(-2, 6, 20)[:, None]
    x[0, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    noise = torch.from_numpy(uniform(seed, x.numel(), stream=1)).view_as(x)
    codes, decoded, _, _ = dither(x.to(device), seed, dtype)
    want = et.ops.cast(x + noise, dtype)
    assert_same(codes, want, dtype)
    assert_same(decoded, want, "float32")


def test_a_maximum_may_be_negative_and_keeps_nan(dither, device):
    x = torch.randn(200, 96) - 10
    x[3, 70], x[4] = torch.nan, -torch.inf
    _, _, of_row, of_eight = dither(x.to(device), 0, "float8_e5m2")
    assert_same(of_row, x.amax(1))
    assert_same(of_eight, x.view(200, 12, 8).amax(2))
