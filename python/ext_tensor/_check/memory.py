"""Tensors in any layout, surrounded by known bytes, so that a stray write can be seen.

    | guard page | margin | the tensor, perhaps with gaps | margin | guard page |

The margins and the gaps hold a fill byte, and are compared after the call. On the CPU, any access
to a guard page crashes.
"""

import ctypes
import mmap
from collections.abc import Sequence

import numpy as np

from .. import _core
from .values import Array, Value, item_size

MARGIN = 4096  # bytes on each side, which is also a multiple of any alignment that a kernel needs

# The ways in which a tensor may lie in memory, as a report words them. The simplest come first.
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
    """The strides, in elements, of a tensor in that layout."""
    strides, step = [0] * len(shape), 2 if layout == SLICED else 1
    for dim in range(len(shape)) if layout == TRANSPOSED else reversed(range(len(shape))):
        strides[dim] = -step if layout == REVERSED else step
        step = step * max(shape[dim], 1) + 3 * (layout == PADDED)
    return [0, *strides[1:]] if layout == EXPANDED and shape else strides


def _between_guard_pages(size: int) -> Array:
    """At least `size` bytes, with a page on each side that can't be read or written."""
    page = mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, -(-size // page) * page + 2 * page), np.uint8)
    for start in (0, pages.size - page):
        if _libc.mprotect(ctypes.c_void_p(pages.ctypes.data + start), ctypes.c_size_t(page), 0):
            raise OSError(ctypes.get_errno(), "mprotect failed")
    return pages[page:-page]


class GuardedTensor:
    """A `tensor` within a `buffer` of bytes that all start as `fill`, but for its `value` if given.

    With `at_edge` it has no margin at its end, so that even a read past the end hits the guard
    page.
    """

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
        # From each dim's first element to its last, in bytes. It is negative if the stride is.
        dim_offsets = [(n - 1) * stride * size for n, stride in zip(shape, strides, strict=True)]
        self.extent = 0 if 0 in shape else sum(map(abs, dim_offsets)) + size
        self.before = _between_guard_pages(self.extent + size + 2 * MARGIN)
        self.lowest_byte = MARGIN + {OFFSET: size, MISALIGNED: 1}.get(layout, 0)
        if at_edge:
            self.lowest_byte = self.before.size - self.extent
        # Where the first element is. With negative strides, that is not the lowest byte.
        below_first = -sum(min(offset, 0) for offset in dim_offsets) if self.extent else 0
        self.start = self.lowest_byte + below_first

        self.before[:] = fill  # `before` ends up as a record of the buffer before the call
        if value is not None:
            self._elements(self.before)[...] = value.bits
        self.buffer = _core.from_dlpack(self.before)
        if place == "cpu":
            self.before = self.before.copy()
        else:
            self.buffer = self.buffer.copy_to(place)
        self.tensor = _core.view_bytes(self.buffer, self.start, dtype, shape, strides)

    def _elements(self, buffer: Array) -> Array:
        """A view of the tensor's bytes within an array that is laid out as the buffer is."""
        size = item_size(self.dtype)
        strides = [stride * size * bool(self.extent) for stride in self.strides] + [1]
        return np.ndarray((*self.shape, size), buffer.dtype, buffer, self.start, strides)

    def inspect(self) -> tuple[Value, Array, str | None]:
        """Gives its value now, a mask of the changed elements, and words for any stray write."""
        after = np.from_dlpack(self.buffer.copy_to("cpu"))
        changed = after != self.before
        own_changes = np.asarray(self._elements(changed).any(axis=-1))
        self._elements(changed)[...] = False
        return (
            Value(self.dtype, self._elements(after).copy()),
            own_changes,
            self._describe_stray_write(changed),
        )

    def _describe_stray_write(self, changed: Array) -> str | None:
        if not changed.any():
            return None
        positions = np.flatnonzero(changed) - self.lowest_byte
        if positions[-1] >= self.extent:
            return f"up to {positions[-1] - self.extent + 1} bytes past the end of"
        if positions[0] < 0:
            return f"up to {-positions[0]} bytes before the start of"
        return "into the gaps between the elements of"
