from typing import Any

import numpy as np


def nms_inputs(rng: np.random.Generator, scores: Any) -> dict[str, Any]:
    """Real boxes that often overlap. Their corners are whole, so each area is exact."""
    corners = rng.integers(0, 20, (len(scores), 2))
    return {"boxes": np.hstack([corners, corners + rng.integers(1, 12, corners.shape)])}


def nms_reference(boxes: Any, scores: Any, iou_threshold: float) -> list[int]:
    areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)
    kept: list[int] = []
    for i in np.argsort(-scores, kind="stable"):
        sides = np.minimum(boxes[kept, 2:], boxes[i, 2:]) - np.maximum(
            boxes[kept, :2], boxes[i, :2]
        )
        both = np.prod(sides.clip(0), axis=1)
        if not np.any(both / (areas[kept] + areas[i] - both) > iou_threshold):
            kept.append(i)
    return kept
