"""Builds RMSNorm with its hand-written gradient, and compares it with PyTorch's."""

from pathlib import Path

import ext_tensor as et
import torch

files = ["rms_norm.c", "rms_norm.cu", "rms_norm_grad.c", "rms_norm_grad.cu"]
lib = et.build([Path(__file__).with_name(file) for file in files])

device = "cuda" if et.gpu_count() else "cpu"
x = torch.randn(50, 768, device=device, requires_grad=True)
weight = torch.randn(768, device=device, requires_grad=True)
y_grad = torch.randn_like(x)
lib.rms_norm(x, weight).backward(y_grad)  # autograd finds rms_norm_grad by its name

wanted = torch.autograd.grad(torch.rms_norm(x, (768,), weight, 1e-6), (x, weight), y_grad)
torch.testing.assert_close((x.grad, weight.grad), wanted, rtol=1e-4, atol=1e-4)
print("rms_norm's gradients match PyTorch's on", device)
