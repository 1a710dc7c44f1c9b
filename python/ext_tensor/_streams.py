"""`ext_tensor.stream`, which chooses the CUDA stream for work on our own Tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import _core


def _address_of(stream: Any) -> int:
    if stream is None or isinstance(stream, int):
        return stream or 0
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise TypeError(
        f"expected a CUDA stream, such as PyTorch's or CuPy's, or its address; got {type(stream)}"
    )


def _place_of(stream: Any) -> str:
    index = getattr(stream, "device_index", getattr(stream, "device_id", 0))  # PyTorch's, CuPy's
    return f"cuda:{max(index, 0)}"


@contextmanager
def stream(stream: Any, place: object = None) -> Iterator[None]:
    """A context manager in which this thread queues its work on GPU Tensors on the given stream.

        with ext_tensor.stream(torch.cuda.Stream()):
            y = ext_tensor.ops.prelu(x, alpha)  # x and alpha are ext_tensor.Tensors

    `stream` is PyTorch's, CuPy's or any other object with `__cuda_stream__`; or a cudaStream_t as
    an int; or None for the legacy default stream. `place` is the GPU that it is for: by default the
    stream's own, or else cuda:0.
    """
    place = _place_of(stream) if place is None else place
    previous = _core.swap_stream(place, _address_of(stream), stream)
    try:
        yield
    finally:
        _core.swap_stream(place, *previous)
