"""PyTorch. The extension reads tensors and streams from its table, and asks here for the rest."""

import ctypes
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.nn import Parameter

from ._adapters import gpu_index

__all__ = ["Parameter", "Tensor", "is_grad_enabled"]

if torch.__version__ < "2.10":
    raise RuntimeError(f"ext_tensor needs PyTorch 2.10 or later, but this is {torch.__version__}")

exchange_table = Tensor.__dlpack_c_exchange_api__
is_neg, is_conj = Tensor.is_neg, Tensor.is_conj
forward_ad_state, dual_level = vars(forward_ad), "_current_level"
# The public forms of these each cost as much as a whole small op. Code that torch.compile
# generates allocates in the same way.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
current_gpu = getattr(torch._C, "_cuda_getDevice", None)  # which a build without CUDA lacks
gpu_of = cache(gpu_index)
increment_versions = torch._C._increment_version
# Each is true while something must see every op on this thread.
interceptors = (
    torch._C._len_torch_dispatch_stack,
    torch._C._is_torch_function_mode_enabled,
    torch._C._are_functorch_transforms_active,
    getattr(torch._C, "_is_tracing", bool),  # torch.jit.trace, which is on its way out
)
is_autocasting = torch._C._is_any_autocast_enabled

_IMPL_BYTES = 208  # c10 asserts that a TensorImpl is no larger


class Unread(tuple[torch.Size, torch.dtype, torch.device]):
    """All that is kept of a tensor whose values a gradient does not read. A plain call takes it."""

    __slots__ = ()

    def stand_in(self) -> Tensor:
        """A tensor of one element, for the dispatcher."""
        shape, dtype, device = self
        return torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=device)


def _key(name: str) -> Any:
    return torch._C._dispatch_key_parse(name)  # type: ignore[arg-type]


def _key_set(*names: str) -> int:
    return sum(torch._C.DispatchKeySet(_key(name)).raw_repr() for name in names)


def _word_at(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def native_layout(example: Tensor) -> tuple[Any, ...] | None:
    """What torch_native.c needs to know of this PyTorch, or None if that is not as expected."""
    try:
        with torch._C.DisableTorchFunction():
            impl, own_keys = example._cdata, torch._C._dispatch_keys(example).raw_repr()
        intercepting = "Tracer", "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"
        keys = [int(_key(name)) for name in intercepting]
        harmless = _key_set(
            "AutogradFunctionality", "ADInplaceOrView", "AutocastCPU", "AutocastCUDA"
        )
        key_sets = _key_set("CPU"), _key_set("CUDA"), harmless
        library = ctypes.CDLL(torch._C.__file__)._handle
    except (AttributeError, OSError, RuntimeError, TypeError):
        return None
    tensor_offset = object.__basicsize__
    if torch.version.hip or _word_at(id(example) + tensor_offset) != impl:
        return None
    offsets = (at for at in range(0, _IMPL_BYTES, 8) if _word_at(impl + at) == own_keys)
    keys_offset = next(offsets, None)
    return None if keys_offset is None else (library, tensor_offset, keys_offset, key_sets, keys)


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


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def resolve(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg()


def refuse(tensor: Tensor) -> NoReturn:
    raise BufferError(
        f"PyTorch can't share the memory of this tensor ({tensor.dtype}, {tensor.layout}, on "
        f"{tensor.device}); pass a plain, strided tensor on the CPU or CUDA"
    )
