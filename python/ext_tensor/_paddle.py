"""PaddlePaddle, on the CPU."""

import paddle

from ._numpy import Layout
from ._paddle_autograd import call as call

_CPU = paddle.CPUPlace()
_MAX_RANK = 9


def check_type(cls: type) -> None:
    """A Parameter, like any other subclass, is plain memory."""


def _refuse_other_places(place: object) -> None:
    raise BufferError(f"Paddle is supported on the CPU only, but the tensor is on {place}")


def current_stream(gpu: int) -> None:
    _refuse_other_places(f"gpu:{gpu}")


def stays_in_graph(tensor: paddle.Tensor) -> bool:
    return not tensor.stop_gradient and paddle.is_grad_enabled()


def exportable(tensor: paddle.Tensor) -> paddle.Tensor:
    """Paddle won't export a tensor that is marked for a gradient, even while gradients are off."""
    if not tensor.place.is_cpu_place():
        _refuse_other_places(tensor.place)
    return tensor.detach()


def note_write(tensor: paddle.Tensor) -> None:
    tensor._bump_inplace_version()


def empty(like: object, layout: Layout, dtype_name: str) -> tuple[object, int]:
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
