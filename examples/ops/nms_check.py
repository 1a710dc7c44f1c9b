"""Valid inputs and a reference, for `ext-tensor check nms.c nms.cu`."""

from typing import Any

import numpy as np


def nms_inputs(rng: np.random.Generator, scores: Any) -> dict[str, Any] | None:
    """Real boxes that often overlap. Their corners are whole, so each area is exact."""
    if len(scores) > 2000:
        return None  # the reference is quadratic
    corners = rng.integers(0, 20, (len(scores), 2))
    return {"boxes": np.hstack([corners, corners + rng.integers(1, 12, corners.shape)])}


def nms_reference(boxes: Any, scores: Any, iou_threshold: float) -> list[int]:
    areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)
    kept, rest = [], np.argsort(-scores, kind="stable")
    while rest.size:
        best, rest = rest[0], rest[1:]
        kept.append(best)
        sides = np.minimum(boxes[rest, 2:], boxes[best, 2:]) - np.maximum(
            boxes[rest, :2], boxes[best, :2]
        )
        both = np.prod(sides.clip(0), axis=1)
        rest = rest[both / (areas[rest] + areas[best] - both) <= iou_threshold]
    return kept
