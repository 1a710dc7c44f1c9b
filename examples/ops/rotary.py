"""Builds the rotary op, and compares it with a multiplication of complex numbers."""

from pathlib import Path

import ext_tensor as et
import torch

here = Path(__file__).parent
lib = et.build([here / "rotary.c", here / "rotary_cpu.c", here / "rotary.cu"])

device = "cuda" if et.gpu_count() else "cpu"
qkv = torch.randn(16, 8 + 2 + 2, 64, device=device)  # one projection: 16 tokens of 12 heads
angles = torch.outer(torch.arange(16.0), 10000 ** -torch.linspace(0, 1, 33)[:32]).to(device)
cos, sin = angles.cos(), angles.sin()

wanted = qkv.clone()
first, second = qkv[:, :10].chunk(2, dim=2)
turned = torch.complex(first, second) * torch.complex(cos, sin)[:, None]
wanted[:, :10] = torch.cat([turned.real, turned.imag], dim=2)

q, k = qkv[:, :8], qkv[:, 8:10]
lib.rotary(q, k, cos, sin)
torch.testing.assert_close(qkv, wanted)
print("rotary turned q and k in place, and left v, on", device)

try:
    lib.rotary(q, q[:, :2], cos, sin)
except ValueError as error:
    print(error)
