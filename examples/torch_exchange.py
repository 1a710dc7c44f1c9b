"""Shares memory with PyTorch in both directions, and calls an op on its tensors."""

import ext_tensor as et
import torch
from torch.utils.dlpack import from_dlpack as to_torch

place = "cuda:0" if et.gpu_count() and torch.cuda.is_available() else "cpu"

# PyTorch to ext_tensor, with no copy: both sides see a later write.
x = torch.zeros(2, 3, device=place)
shared = et.from_dlpack(x)
x += torch.arange(-3, 3, device=place).reshape(2, 3)
assert to_torch(shared.copy_to("cpu")).tolist() == [[-3, -2, -1], [0, 1, 2]]
assert to_torch(shared).data_ptr() == x.data_ptr()
print(f"from PyTorch: {shared.dtype} {shared.shape} on {shared.place}, in the same memory")

# ext_tensor to PyTorch, with no copy: PyTorch fills memory that we allocated.
ours = et.empty((2, 3), dtype="float32", place=place)
to_torch(ours).fill_(1.5)
as_float16 = to_torch(ours.reshape((-1,)).cast("float16"))
assert as_float16.dtype == torch.float16 and as_float16.tolist() == [1.5] * 6
print(f"to PyTorch:   {as_float16}")

# An op needs no conversion: PyTorch in, PyTorch out, on PyTorch's current stream.
alpha = torch.tensor([0.5, 0.25, 0.125], device=place)
y = et.ops.prelu(x, alpha, mode="channel")
assert torch.equal(y, torch.nn.functional.prelu(x, alpha))
print(f"prelu:        {y.tolist()}")
