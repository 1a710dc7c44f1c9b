"""PyTorch. The extension reads tensors and streams from its table, and asks here for the rest."""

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

__all__ = [  # which the extension looks up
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
    """All that is kept of a tensor whose values a gradient does not read. A plain call takes it."""

    __slots__ = ()

    def stand_in(self) -> Tensor:
        """A tensor of one element, for the dispatcher."""
        shape, dtype, device = self
        return torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=device)


@cache
def gpu_of(device: torch.device) -> int:
    """-1 is the CPU, and -2 a device that is neither that nor CUDA."""
    return device.index if device.type == "cuda" else -1 if device.type == "cpu" else -2


def lacks_plain_memory(tensor: Tensor) -> bool:
    """Lazily conjugated and negated tensors do have it: see `resolve`."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    if not is_dense or gpu_of(tensor.device) < -1:
        return True
    try:
        return not (tensor.is_conj() or tensor.is_neg()) and tensor.data_ptr() == 0 < tensor.numel()
    except RuntimeError:  # a wrapper, which has no storage
        return True


def stays_in_graph(tensor: Tensor) -> bool:
    return isinstance(tensor, Tensor) and (
        (tensor.requires_grad and is_grad_enabled()) or has_tangent(tensor)
    )


def check_type(cls: type) -> None:
    """A call with a subclass goes through the dispatcher, which knows what to do with it."""


def dtype_named(name: str) -> Any:
    return getattr(torch, name)


def empty_beside(
    like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    return like.new_empty_strided(shape, strides, dtype=dtype)


def constant(value: Any) -> Any:
    """An argument of a bound op, with tensors over its weights."""
    if isinstance(value, list):
        return [constant(entry) for entry in value]
    with torch.inference_mode(False):  # or autograd could not save them in a later call
        return torch.from_dlpack(value) if hasattr(value, "__dlpack__") else value  # type: ignore[attr-defined]


def is_capturing(device: Any) -> bool:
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
    return tensor.resolve_conj().resolve_neg()


def refuse(tensor: Tensor) -> NoReturn:
    raise BufferError(
        f"PyTorch can't share the memory of this tensor ({tensor.dtype}, {tensor.layout}, on "
        f"{tensor.device}); pass a plain, strided tensor on the CPU or CUDA"
    )
