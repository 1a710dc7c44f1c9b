"""PyTorch. The extension reads tensors and streams from its table, and asks here for the rest."""

from typing import NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.nn import Parameter

__all__ = ["Parameter", "Tensor", "is_grad_enabled"]

if torch.__version__ < "2.10":
    raise RuntimeError(f"ext_tensor needs PyTorch 2.10 or later, but this is {torch.__version__}")

exchange_table = Tensor.__dlpack_c_exchange_api__
is_neg, is_conj = Tensor.is_neg, Tensor.is_conj
forward_ad_state = vars(forward_ad)
# The public forms of these two each cost as much as a whole small op. Code that torch.compile
# generates allocates in the same way.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
increment_versions = torch._C._increment_version
# Each is true while something must see every op on this thread.
interceptors = (
    torch._C._len_torch_dispatch_stack,
    torch._C._is_torch_function_mode_enabled,
    torch._C._are_functorch_transforms_active,
    getattr(torch._C, "_is_tracing", bool),  # torch.jit.trace, which is on its way out
)
is_autocasting = torch._C._is_any_autocast_enabled


def check_type(cls: type[Tensor]) -> None:
    """A call with a subclass goes through the dispatcher, which knows what to do with it."""


def dtype_keyword(name: str) -> dict[str, torch.dtype]:
    return {"dtype": getattr(torch, name)}


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def resolve(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg()


def refuse(tensor: Tensor) -> NoReturn:
    raise BufferError(
        f"PyTorch can't share the memory of this tensor ({tensor.dtype}, {tensor.layout}, on "
        f"{tensor.device}); pass a plain, strided tensor on the CPU or CUDA"
    )
