"""Builds non-maximum suppression, whose output's size depends on the data, and runs it."""

from pathlib import Path

import ext_tensor as et
import torch

here = Path(__file__).parent
lib = et.build([here / "nms.c", here / "nms.cu"])

device = "cuda" if et.gpu_count() else "cpu"
boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30]], device=device)
scores = torch.tensor([0.8, 0.9, 0.7], device=device)

assert lib.nms(boxes, scores).tolist() == [1, 2]  # the first two overlap by 0.68
assert lib.nms(boxes, scores, iou_threshold=0.7).tolist() == [1, 0, 2]
print("nms kept", lib.nms(boxes, scores))
