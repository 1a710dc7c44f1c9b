"""Holds an op on tensors of very many rows against the same op on twins of a dozen rows.

A tall tensor repeats one row, its twin's BACKGROUND. The twin's other rows are put at its start,
at its end, and on each side of the mark and of half the mark. So an index that is cut short reads
another value, or leaves a part of the result unwritten.
"""

import math

import torch
from torch.utils._pytree import tree_leaves, tree_map

from support.asserts import assert_within
from support.tensors import values_of

TWIN_ROWS, BACKGROUND = 12, 2
WIDTH = 251  # a prime, so that an index cut to 32 bits lands in another column
PART = 1 << 28  # elements that PyTorch works on at once
UNWRITTEN = 111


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
    """Errors in float32 are far less than a half's step, so two results are at most one apart."""
    step = torch.finfo(want.dtype).eps if want.is_floating_point() else 0
    assert want.isfinite().all()
    assert_within(got, want, step * (1 + abs(values_of(want))))


class Tall:
    """Tensors with rows of `width` elements, and a few more than `mark` elements in all."""

    def __init__(self, mark, device, width=WIDTH):
        self.device, self.rows = device, mark // width + 1001
        near_marks = [each // width + step for each in (mark // 2, mark) for step in (-1, 0, 1)]
        self.places = [0, 1, 2, *near_marks, *range(self.rows - 3, self.rows)]

    def places_in(self, x):
        """Where the twin's rows are, in a tall tensor or in the twin itself."""
        return self.places if len(x) == self.rows else list(range(TWIN_ROWS))

    def _shape_for(self, x):
        return (self.rows, *x.shape[1:]) if x.shape[:1] == (TWIN_ROWS,) else x.shape

    def grow(self, x):
        """Any tensor but a twin is only moved."""
        x = x.to(self.device)
        if self._shape_for(x) == x.shape:
            return x
        tall = x[BACKGROUND].expand(self._shape_for(x)).contiguous()
        for place, row in zip(self.places, x, strict=True):
            tall[place] = row
        return tall

    def assert_matches(self, got, want):
        assert got.shape == self._shape_for(want)
        if got.shape == want.shape:
            return assert_close(got, want)
        assert_close(torch.stack([got[place] for place in self.places]), want)
        for place in self.places:
            got[place] = got[BACKGROUND].clone()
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
