"""What `ext-tensor check rms_norm.c` compares the op with."""

from typing import Any

import numpy as np


def rms_norm_reference(x: Any, weight: Any, eps: float) -> Any:
    squares = np.sum(x * x, axis=-1, keepdims=True)
    return x / np.sqrt(squares / x.shape[-1] + eps) * weight
