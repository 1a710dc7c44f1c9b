"""The ways in which tests lay a tensor out in memory."""

LAYOUTS = [
    "dense",
    "shifted",  # by one element, off the alignment of a vector
    "misaligned",  # by one byte, off the alignment of an element
    "padded",  # a slice of longer rows
    "stepped",  # every other element
    "reversed",  # all strides negative
    "flipped",  # the first stride negative
    "transposed",  # the dims in reverse order
    "rotated",  # the last dim outermost
]


def strides_of(shape, layout):
    """In elements."""
    inner_first = list(reversed(range(len(shape))))
    if layout == "transposed":
        inner_first.reverse()
    if layout == "rotated":
        inner_first = inner_first[1:] + inner_first[:1]
    strides, stride = [0] * len(shape), 2 if layout == "stepped" else 1
    for d in inner_first:
        negative = layout == "reversed" or (layout == "flipped" and d == 0)
        strides[d] = -stride if negative else stride
        stride *= max(shape[d], 1) + (3 if layout == "padded" and d == len(shape) - 1 else 0)
    return strides


def reach_of(shape, strides):
    """How many elements lie before the first one, and how many after it."""
    reaches = [max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True)]
    return -sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)


def broadcast_strides(strides, stored_shape, shape):
    """The strides that repeat a tensor's dims of size 1 to fill `shape`."""
    return [s if n == m else 0 for s, n, m in zip(strides, stored_shape, shape, strict=True)]
