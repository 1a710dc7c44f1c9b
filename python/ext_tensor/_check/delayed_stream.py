"""Finds a GPU kernel that is launched on the wrong stream.

The call runs on a stream that first sleeps, and only then copies the inputs into their memory:

    the call's stream:   | sleep 20 ms          | copy the inputs | a correct launch
    any other stream:      | a wrong launch

So a launch on any other stream reads inputs that are still zeros, and what it writes is
overwritten.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from .. import _core
from .._streams import stream
from .memory import GuardedTensor

DELAY_MICROSECONDS = 20_000  # far longer than it takes to get from here to the op's last launch
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING, so that the default stream does not wait for ours


def _driver(function: str, *arguments: Any) -> None:
    """Calls a function of CUDA's driver API."""
    if status := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise OSError(f"{function} failed with the status {status}")


@cache
def _stream_of_first_gpu() -> ctypes.c_void_p:
    context, made = ctypes.c_void_p(), ctypes.c_void_p()
    _driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    _driver("cuCtxSetCurrent", context)
    _driver("cuStreamCreate", ctypes.byref(made), _NON_BLOCKING)
    return made


def _alias_on_current_stream(buffer: _core.Tensor) -> _core.Tensor:
    """The same bytes as new storage. With the old storage, its own stream would wait for ours."""
    return _core.view_bytes(buffer, 0, "uint8", buffer.shape, buffer.strides)


@contextmanager
def inputs_arriving_late(tensors: list[GuardedTensor]) -> Iterator[None]:
    """Makes the delayed stream current. The tensors hold zeros until its sleep is over."""
    contents = [each.buffer.copy_to(each.buffer.place) for each in tensors]
    for each in tensors:
        each.buffer.copy_from(np.zeros(each.buffer.shape, np.uint8))
    _core.synchronize()
    delayed = _stream_of_first_gpu()
    with stream(delayed.value):
        pairs = [
            (_alias_on_current_stream(each.buffer), _alias_on_current_stream(c))
            for each, c in zip(tensors, contents, strict=True)
        ]
        _driver(
            "cuLaunchHostFunc",
            delayed,
            ctypes.CDLL(None).usleep,
            ctypes.c_void_p(DELAY_MICROSECONDS),
        )
        for target, source in pairs:
            target.copy_from(source)
        yield
