"""Tensors in any layout, with known bytes all around them, so that a stray write shows."""

import ctypes
import mmap
from collections.abc import Sequence

import numpy as np

from .. import _core
from .values import Array, Value, item_size

MARGIN = 4096  # bytes on each side, which is also a multiple of any alignment that a kernel needs

# Each says, in the words of a report, how a tensor lies in memory. The simplest come first.
PLAIN, OFFSET, TRANSPOSED, PADDED, SLICED, REVERSED, EXPANDED, MISALIGNED = LAYOUTS = (
    "contiguous",
    "offset by one element",
    "transposed",
    "with gaps between rows",
    "with a step of 2",
    "with negative strides",
    "with a stride of 0",
    "offset by one byte",
)

_libc = ctypes.CDLL(None, use_errno=True)


def strides_of(shape: Sequence[int], layout: str) -> list[int]:
    strides, step = [0] * len(shape), 2 if layout == SLICED else 1
    for dim in range(len(shape)) if layout == TRANSPOSED else reversed(range(len(shape))):
        strides[dim] = -step if layout == REVERSED else step
        step = step * max(shape[dim], 1) + 3 * (layout == PADDED)
    return [0, *strides[1:]] if layout == EXPANDED and shape else strides


def _between_guard_pages(size: int) -> Array:
    """Bytes that end where a page starts that can't be touched, with another such page below."""
    page = mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, -(-size // page) * page + 2 * page), np.uint8)
    for start in (0, pages.size - page):
        if _libc.mprotect(ctypes.c_void_p(pages.ctypes.data + start), ctypes.c_size_t(page), 0):
            raise OSError(ctypes.get_errno(), "mprotect failed")
    return pages[page:-page]


class Guarded:
    """With `at_edge`, the tensor ends at a guard page, so that a read past it crashes."""

    def __init__(
        self,
        dtype: str,
        shape: Sequence[int],
        strides: Sequence[int],
        place: str,
        fill: int,
        *,
        value: Value | None = None,
        layout: str = PLAIN,
        at_edge: bool = False,
    ) -> None:
        self.dtype, self.shape, self.strides = dtype, shape, strides
        size = item_size(dtype)
        reaches = [(n - 1) * stride * size for n, stride in zip(shape, strides, strict=True)]
        self.span = 0 if 0 in shape else sum(map(abs, reaches)) + size
        self.before = _between_guard_pages(self.span + size + 2 * MARGIN)
        self.low = MARGIN + {OFFSET: size, MISALIGNED: 1}.get(layout, 0)
        if at_edge:
            self.low = self.before.size - self.span
        self.start = self.low - sum(min(reach, 0) for reach in reaches) * bool(self.span)

        self.before[:] = fill
        if value is not None:
            self._elements(self.before)[...] = value.bits
        self.buffer = _core.from_dlpack(self.before)
        if place == "cpu":
            self.before = self.before.copy()
        else:
            self.buffer = self.buffer.copy_to(place)
        self.tensor = _core.view_bytes(self.buffer, self.start, dtype, shape, strides)

    def _elements(self, buffer: Array) -> Array:
        size = item_size(self.dtype)
        strides = [stride * size * bool(self.span) for stride in self.strides] + [1]
        return np.ndarray((*self.shape, size), buffer.dtype, buffer, self.start, strides)

    def inspect(self) -> tuple[Value, Array, str | None]:
        """Its value now, which of its elements changed, and where else a write landed."""
        after = np.from_dlpack(self.buffer.copy_to("cpu"))
        changed = after != self.before
        own_changes = np.asarray(self._elements(changed).any(axis=-1))
        self._elements(changed)[...] = False
        return Value(self.dtype, self._elements(after).copy()), own_changes, self._stray(changed)

    def _stray(self, changed: Array) -> str | None:
        if not changed.any():
            return None
        positions = np.flatnonzero(changed) - self.low
        if positions[-1] >= self.span:
            return f"up to {positions[-1] - self.span + 1} bytes past the end of"
        if positions[0] < 0:
            return f"up to {-positions[0]} bytes before the start of"
        return "into the gaps between the elements of"
