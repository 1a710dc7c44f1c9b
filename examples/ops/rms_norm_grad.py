from pathlib import Path

import ext_tensor as et
import torch

files = ["rms_norm.c", "rms_norm.cu", "rms_norm_grad.c", "rms_norm_grad.cu"]
lib = et.build([Path(__file__).with_name(file) for file in files])

device = "cuda" if et.gpu_count() else "cpu"
x, y_grad = torch.randn(2, 50, 768, device=device)
weight = torch.randn(768, device=device)
x_grad, weight_grad = lib.rms_norm_grad(x, weight, y_grad)
nothing, weight_grad_alone = lib.rms_norm_grad(x, weight, y_grad, out=(False, None))
assert nothing is None and torch.equal(weight_grad_alone, weight_grad)

y = torch.rms_norm(x.requires_grad_(), (768,), weight.requires_grad_(), 1e-6)
wanted = torch.autograd.grad(y, (x, weight), y_grad)
torch.testing.assert_close((x_grad, weight_grad), wanted, rtol=1e-4, atol=1e-4)
print("rms_norm_grad matches autograd on", device)
