"""What `ext-tensor check rotary.c ...` compares the op with. It too works in place."""

from typing import Any

import numpy as np


def rotary_reference(q: Any, k: Any, cos: Any, sin: Any) -> None:
    cos, sin = cos[:, None], sin[:, None]
    for heads in (q, k):
        a, b = np.split(heads, 2, axis=2)
        heads[...] = np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=2)
