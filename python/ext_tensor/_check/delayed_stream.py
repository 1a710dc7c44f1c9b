"""A stream that is held up, on which a call's inputs arrive late.

Work that an op queues on this stream comes after them. Work on any other stream runs at once: it
reads inputs that are not there yet, and what it writes is overwritten.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from .. import _core
from .._streams import stream
from .memory import Guarded

DELAY_MICROSECONDS = 20_000  # far longer than it takes to get from here to the op's last launch
_NON_BLOCKING = 1  # so the legacy stream does not wait for it


def _driver(function: str, *arguments: Any) -> None:
    if status := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise OSError(f"{function} failed with the status {status}")


@cache
def _stream_of_first_gpu() -> ctypes.c_void_p:
    context, made = ctypes.c_void_p(), ctypes.c_void_p()
    _driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    _driver("cuCtxSetCurrent", context)
    _driver("cuStreamCreate", ctypes.byref(made), _NON_BLOCKING)
    return made


def _bytes_of(buffer: _core.Tensor) -> _core.Tensor:
    """New storage, of the current stream. Using the old would make its own stream wait for this."""
    return _core.view_bytes(buffer, 0, "uint8", buffer.shape, buffer.strides)


@contextmanager
def arriving_late(tensors: list[Guarded]) -> Iterator[None]:
    """Within it that stream is the current one, and the tensors hold zeros until it goes on."""
    contents = [each.buffer.copy_to(each.buffer.place) for each in tensors]
    for each in tensors:
        each.buffer.copy_from(np.zeros(each.buffer.shape, np.uint8))
    _core.synchronize()
    held_up = _stream_of_first_gpu()
    with stream(held_up.value):
        pairs = [
            (_bytes_of(each.buffer), _bytes_of(c))
            for each, c in zip(tensors, contents, strict=True)
        ]
        _driver(
            "cuLaunchHostFunc",
            held_up,
            ctypes.CDLL(None).usleep,
            ctypes.c_void_p(DELAY_MICROSECONDS),
        )
        for target, source in pairs:
            target.copy_from(source)
        yield
