"""The kinds of values that float inputs are filled with.

Many numerical bugs show in only one kind. A softmax that does not subtract the maximum, for
example, is right on values of about 1, and overflows on values near 1000.
"""

import numpy as np

from .values import Array

# Each completes the words "It takes values ..." in a report. The simplest come first.
NORMAL, POSITIVE, ZEROS, WIDE, LARGE, HIGH, LOW, TINY, INFINITE, NAN = KINDS = (
    "of about 1",
    "that are positive",
    "with zeros",
    "of about 10",
    "that are large",
    "near 1000",
    "near -1000",
    "that are tiny",
    "with infinities",
    "with NaN",
)
ORDINARY = NORMAL, POSITIVE


def draw(kind: str, rng: np.random.Generator, shape: list[int]) -> Array:
    """A float64 array of random values of that kind."""
    numbers = np.asarray(rng.standard_normal(shape))
    if kind == POSITIVE:
        return np.asarray(np.abs(numbers) + 0.25)
    if kind in (ZEROS, INFINITE, NAN):
        # Infinities and NaNs are rare, so that some rows have none. There is always at least one.
        share = 0.3 if kind == ZEROS else min(0.3, 2 / max(numbers.size, 1))
        chosen = np.asarray(rng.random(shape) < share)
        chosen.flat[:1] |= not chosen.any()
        infinities = rng.choice([-np.inf, -np.inf, np.inf], shape)  # -inf is commoner, as in masks
        special = infinities if kind == INFINITE else np.full(shape, np.nan if kind == NAN else 0)
        return np.where(chosen, special, numbers)
    scale = {WIDE: 10, LARGE: 10 ** rng.uniform(2, 3.5), TINY: 10 ** rng.uniform(-6, -3)}
    return np.asarray(numbers * scale.get(kind, 1) + {HIGH: 1000, LOW: -1000}.get(kind, 0))
