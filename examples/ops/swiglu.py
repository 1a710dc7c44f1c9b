"""Builds a pointwise op from one line of C, and calls it from PyTorch and NumPy."""

from pathlib import Path

import ext_tensor as et
import torch

lib = et.build(Path(__file__).with_name("swiglu.c"))

device = "cuda" if et.gpu_count() else "cpu"
gate, up = torch.randn(64, 2048, device=device).chunk(2, dim=1)  # two strided views
y = lib.swiglu(gate, up)
torch.testing.assert_close(y, torch.nn.functional.silu(gate) * up)
print("swiglu matches PyTorch on", y.device)
print("and takes NumPy and numbers:", lib.swiglu(torch.arange(3.0).numpy(), 2))
