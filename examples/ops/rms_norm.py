"""Builds the RMSNorm that is written on the row layer, and compares it with PyTorch's."""

from pathlib import Path

import ext_tensor as et
import torch

here = Path(__file__).parent
lib = et.build([here / "rms_norm.c", here / "rms_norm.cu"])

device = "cuda" if et.gpu_count() else "cpu"
for dtype in (torch.float32, torch.float16, torch.bfloat16):
    x = torch.randn(768, 50, dtype=dtype, device=device).t()  # any layout will do
    weight = torch.randn(768, dtype=dtype, device=device)
    wanted = torch.rms_norm(x.float(), (768,), weight.float(), 1e-5).to(dtype)
    torch.testing.assert_close(lib.rms_norm(x, weight, eps=1e-5), wanted)
print("rms_norm matches PyTorch on", device)

try:
    lib.rms_norm(x, weight[:700])
except ValueError as error:
    print(error)
