"""Builds norms.op, and learns RMSNorm's weight with it. A path as argument saves the result."""

import sys
from pathlib import Path

import ext_tensor as et
import torch

lib = et.build(Path(__file__).with_name("norms.op"))

device = "cuda" if et.gpu_count() else "cpu"
x = torch.randn(256, 4, device=device)
wanted = torch.rms_norm(x, (4,), torch.tensor([1.0, 2, 3, 4], device=device), 1e-6)

weight = torch.ones(4, device=device, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.5)
for _ in range(100):
    optimizer.zero_grad()
    (lib.rms_norm(x, weight) - wanted).square().mean().backward()
    optimizer.step()
print("learned", [round(value, 3) for value in weight.tolist()], "on", device)

if len(sys.argv) > 1:  # saves the op with its weight, for a program in C
    layer = et.bind(lib.rms_norm, weight=weight.detach())
    Path(sys.argv[1]).write_bytes(layer.to_bytes())
