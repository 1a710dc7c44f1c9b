"""Makers of the tensors that the catalogue's small and large calls take.

A call in the catalogue says `make.leaf(2, 3)`, and the maker decides the framework, the device and
the dtype. NumpyInputs serves JAX and Paddle; TorchInputs, in torch_calls.py, has the same methods.
"""

import numpy as np


class NumpyInputs:
    cast_target = "complex64"  # the dtype that a small call of cast converts to

    def __init__(self):
        self.random = np.random.default_rng(0)

    def floats(self, *shape, dtype="float32", low=None):
        """Values around zero, or else all above `low`, as a divisor or a power's base needs."""
        return self.random.uniform(-1 if low is None else low, 2, shape).astype(dtype)

    def leaf(self, *shape, low=None):
        """Floats whose gradient is taken."""
        return self.floats(*shape, low=low)

    def channels_last(self, batch, channels, height, width):
        """A leaf whose channels are innermost in memory."""
        return self.leaf(batch, height, width, channels).transpose(0, 3, 1, 2)

    def int8s(self, *shape):
        return self.random.integers(-128, 128, shape, np.int8)

    def ids(self, rows, *shape):
        """Indices into a table with that many rows."""
        return self.random.integers(rows, size=shape, dtype=np.int32)

    def offsets(self, *lengths):
        """The offsets of sequences with those lengths."""
        return np.cumsum([0, *lengths], dtype=np.int32)


def map_arrays(function, arguments):
    """A call's arguments, with the function applied to each NumPy array, in lists too."""
    if isinstance(arguments, (list, tuple)):
        return [map_arrays(function, each) for each in arguments]
    return function(arguments) if isinstance(arguments, np.ndarray) else arguments
