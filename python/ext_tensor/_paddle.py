"""The adapter for PaddlePaddle's tensors, on the CPU.

A call that needs a gradient goes to `call`, which is in _paddle_autograd.py.
"""

import paddle

from ._numpy import Layout
from ._paddle_autograd import call as call

_CPU = paddle.CPUPlace()
_MAX_RANK = 9


def check_type(cls: type) -> None:
    """Accepts every subclass, as a Parameter and the like are plain memory too."""


def _refuse_other_places(place: object) -> None:
    raise BufferError(f"Paddle is supported on the CPU only, but the tensor is on {place}")


def current_stream(gpu: int) -> None:
    _refuse_other_places(f"gpu:{gpu}")


def stays_in_graph(tensor: paddle.Tensor) -> bool:
    """Whether a call on this tensor must be recorded for a backward."""
    return not tensor.stop_gradient and paddle.is_grad_enabled()


def exportable(tensor: paddle.Tensor) -> paddle.Tensor:
    """The tensor to ask for DLPack. Paddle refuses if it needs a gradient, even under no_grad."""
    if not tensor.place.is_cpu_place():
        _refuse_other_places(tensor.place)
    return tensor.detach()


def note_write(tensor: paddle.Tensor) -> None:
    """Tells Paddle that an op wrote to the tensor, so that a backward that kept it can tell."""
    tensor._bump_inplace_version()


def empty(like: object, layout: Layout, dtype_name: str) -> tuple[object, int]:
    """Gives a new tensor and its address."""
    shape, strides = layout
    if dtype_name in ("uint16", "uint32", "uint64"):  # paddle.uint16 is bfloat16
        raise TypeError(
            f"Paddle can't allocate {dtype_name}; use ext_tensor.from_dlpack on the input"
        )
    if len(shape) > _MAX_RANK:
        raise ValueError(f"the rank is {len(shape)}, but Paddle's is at most {_MAX_RANK}")
    tensor = paddle._C_ops.empty([*shape], getattr(paddle, dtype_name), _CPU)
    if 0 not in shape and tuple(tensor.strides) != strides:
        tensor = tensor.as_strided(shape, strides)
    return tensor, tensor.data_ptr()
