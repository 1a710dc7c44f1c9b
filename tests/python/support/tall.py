"""Checks an op on huge tensors without a huge reference, to find indices that overflow 32 bits.

The op runs on small tensors of a dozen rows, called twins, and on tall tensors made from them. A
tall tensor repeats its twin's BACKGROUND row. The twin's other rows go at its start, at its end,
and around the mark (2^31 or 2^32 elements) and half of the mark:

    twin:   0 1 B 3 4 5 6 7 8 9 10 11
    tall:   0 1 B B ... B 3 4 5 B ... B 6 7 8 B ... B 9 10 11
                            ^ mark / 2    ^ mark

The results must match in the same way. An index that overflows reads another value, or leaves a
part of the result unwritten.
"""

import math

import torch
from torch.utils._pytree import tree_leaves, tree_map

from support.asserts import assert_within
from support.tensors import UNWRITTEN, values_of

TWIN_ROWS, BACKGROUND = 12, 2
WIDTH = 251  # a prime, so that an index cut to 32 bits lands in another column
PART = 1 << 28  # elements that PyTorch works on at once


def twin(*trailing, dtype=torch.float16, zero_background=False):
    """Values from 1 to 2, so that no sum cancels. A background of zeros adds nothing to one."""
    shape = (TWIN_ROWS, *trailing)
    x = 1 + torch.rand(shape) if dtype.is_floating_point else torch.randint(1, 100, shape)
    x[BACKGROUND] *= not zero_background
    return x.to(dtype)


def count_up(count, step, device):
    result = torch.empty(count, dtype=torch.int64, device=device)
    for start in range(0, count, PART):
        stop = min(start + PART, count)
        torch.arange(start * step, stop * step, step, out=result[start:stop])
    return result


def assert_close(got, want):
    """Errors in float32 are far below one float16 ULP, so two results are at most one apart."""
    step = torch.finfo(want.dtype).eps if want.is_floating_point() else 0
    assert want.isfinite().all()
    assert_within(got, want, step * (1 + abs(values_of(want))))


class Tall:
    """Tensors with rows of `width` elements, and a few more than `mark` elements in all."""

    def __init__(self, mark, device, width=WIDTH):
        self.device, self.rows = device, mark // width + 1001
        near_marks = [each // width + step for each in (mark // 2, mark) for step in (-1, 0, 1)]
        self.positions = [0, 1, 2, *near_marks, *range(self.rows - 3, self.rows)]

    def positions_in(self, x):
        """Where the twin's rows are, in a tall tensor or in the twin itself."""
        return self.positions if len(x) == self.rows else list(range(TWIN_ROWS))

    def _shape_for(self, x):
        return (self.rows, *x.shape[1:]) if x.shape[:1] == (TWIN_ROWS,) else x.shape

    def grow(self, x):
        """The tall tensor for a twin. Any other tensor is only moved to the device."""
        x = x.to(self.device)
        if self._shape_for(x) == x.shape:
            return x
        tall = x[BACKGROUND].expand(self._shape_for(x)).contiguous()
        for position, row in zip(self.positions, x, strict=True):
            tall[position] = row
        return tall

    def assert_matches(self, got, want):
        assert got.shape == self._shape_for(want)
        if got.shape == want.shape:
            return assert_close(got, want)
        assert_close(torch.stack([got[position] for position in self.positions]), want)
        for position in self.positions:
            got[position] = got[BACKGROUND].clone()
        for part in got.split(PART // math.prod(got.shape[1:])):
            assert_close(part.amin(0), want[BACKGROUND])
            assert_close(part.amax(0), want[BACKGROUND])

    def check(self, call, *inputs):
        """`call` takes the inputs and `out`, which may be None."""
        want = call(*inputs, out=None)

        def unwritten(x):
            return torch.full(self._shape_for(x), UNWRITTEN, dtype=x.dtype, device=self.device)

        out = tree_map(unwritten, want)
        call(*tree_map(self.grow, inputs), out=out)
        for pair in zip(tree_leaves(out), tree_leaves(want), strict=True):
            self.assert_matches(*pair)
