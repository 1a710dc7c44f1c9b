"""PyTorch's adapter: the Python names and functions that extension/frameworks/torch.c looks up.

That file reads tensors and streams through PyTorch's C functions, and comes here for the rest.
Registering ops with PyTorch is another matter, which is in the package torch/.
"""

from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.nn import Parameter

from ._torch_private import (
    current_gpu,
    dual_level,
    empty_on_cpu,
    empty_on_current_gpu,
    forward_ad_state,
    increment_versions,
    is_autocasting,
    native_layout,
    profiler_event,
)

__all__ = [  # imported only for the extension to look up
    "Parameter",
    "Tensor",
    "current_gpu",
    "dual_level",
    "empty_on_cpu",
    "empty_on_current_gpu",
    "forward_ad_state",
    "increment_versions",
    "is_autocasting",
    "is_grad_enabled",
    "native_layout",
]

exchange_table = Tensor.__dlpack_c_exchange_api__
is_neg, is_conj = Tensor.is_neg, Tensor.is_conj
has_started_cuda = torch.cuda.is_initialized


class Unread(tuple[torch.Size, torch.dtype, torch.device]):
    """The shape, dtype and device of a tensor. Autograd keeps this in place of a tensor whose
    values the gradient op does not read, and an op accepts it for such an input."""

    __slots__ = ()

    def stand_in(self) -> Tensor:
        """A tensor of that shape over one undefined element, as the dispatcher needs a tensor."""
        shape, dtype, device = self
        return torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=device)


@cache
def gpu_of(device: torch.device) -> int:
    """A CUDA device's index; -1 for the CPU; -2 for any other device."""
    return device.index if device.type == "cuda" else -1 if device.type == "cpu" else -2


def lacks_plain_memory(tensor: Tensor) -> bool:
    """Whether a tensor is sparse, nested, on another device, or has no storage. One that is lazily
    conjugated or negated does have plain memory: see `resolve`."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    if not is_dense or gpu_of(tensor.device) < -1:
        return True
    try:
        return not (tensor.is_conj() or tensor.is_neg()) and tensor.data_ptr() == 0 < tensor.numel()
    except RuntimeError:  # a wrapper, which has no storage
        return True


def stays_in_graph(tensor: Tensor) -> bool:
    """Whether autograd is tracking the tensor, in reverse or in forward mode."""
    return isinstance(tensor, Tensor) and (
        (tensor.requires_grad and is_grad_enabled()) or has_tangent(tensor)
    )


def check_type(cls: type) -> None:
    """Every subclass is accepted, as a call with one goes through the dispatcher."""


def dtype_named(name: str) -> Any:
    return getattr(torch, name)


def empty_beside(
    like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """A new tensor on the device of `like`."""
    return like.new_empty_strided(shape, strides, dtype=dtype)


def constant(value: Any) -> Any:
    """An argument of a bound op, with each weight as a PyTorch tensor on the same memory."""
    if isinstance(value, list):
        return [constant(entry) for entry in value]
    with torch.inference_mode(False):  # autograd can't save an inference tensor in a later call
        return torch.from_dlpack(value) if hasattr(value, "__dlpack__") else value  # type: ignore[attr-defined]


def is_capturing(device: Any) -> bool:
    """Whether `device` is a GPU, and the current stream is being captured in a CUDA graph."""
    return getattr(device, "type", "") == "cuda" and torch.cuda.is_current_stream_capturing()


def begin_event(library: str, op: str, arguments: list[Any]) -> Any:
    """Shows a call in the profiler, as the dispatcher would. The extension ends the event."""

    def shown(value: Any) -> Any:
        if isinstance(value, (list, tuple)) and all(isinstance(each, Tensor) for each in value):
            return list(value)
        return value if isinstance(value, (Tensor, int, float)) else None

    event = profiler_event(f"{library}::{op}", list(map(shown, arguments)))
    event.__enter__()
    return event


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def resolve(tensor: Tensor) -> Tensor:
    """A tensor whose memory holds the values of one that is lazily conjugated or negated."""
    return tensor.resolve_conj().resolve_neg()


def refuse(tensor: Tensor) -> NoReturn:
    raise BufferError(
        f"PyTorch can't share the memory of this tensor ({tensor.dtype}, {tensor.layout}, on "
        f"{tensor.device}); pass a plain, strided tensor on the CPU or CUDA"
    )
