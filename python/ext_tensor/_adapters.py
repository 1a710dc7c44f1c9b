"""What the C extension asks of Python: which framework an object is from, and some conversions.

Each framework has an *adapter*, a small module that is imported when one of its objects is first
seen. So importing ext_tensor imports no framework. An adapter has those of these that it needs:

    check_type(cls)              raises if a subclass of its array can't be taken. Required
    empty(like, layout, dtype)   a new array beside `like`, and its address (or None, to have that
                                 read through DLPack). `layout` is a shape and strides in elements
    scratch(like, size)          the owner of that many bytes on a GPU, and their address
    current_stream(gpu)          the address of the framework's current stream
    exportable(array)            the object to ask for a DLPack capsule, if not the array itself
    note_write(array)            increments the array's version counter
    stays_in_graph(array)        whether the framework is tracking its gradient
    call(op, arguments, out)     runs a call in which that holds for some array
    TAKES_EVERY_CALL             sends every call with one of its objects to `call`, as JAX needs

PyTorch's adapter, _torch.py, has other functions, as extension/frameworks/torch.c does much of
this.
"""

import importlib
import re
from types import ModuleType
from typing import Any

# The key is a class's top-level package and its name, as its module changes between releases.
_ADAPTERS = {
    ("torch", "Tensor"): "._torch",
    ("torch", "SymInt"): "._torch",  # this and the next three send a call to the dispatcher
    ("torch", "SymFloat"): "._torch",
    ("torch", "SymBool"): "._torch",
    ("torch", "Proxy"): "._torch",
    (__package__, "Unread"): "._torch",
    ("numpy", "ndarray"): "._numpy",
    ("cupy", "ndarray"): "._cupy",
    **{("jax", name): ".jax._adapter" for name in ("Array", "Tracer", "Ref")},
    ("jaxlib", "ArrayImpl"): ".jax._adapter",
    ("paddle", "Tensor"): "._paddle",
}


def adapter_for(cls: type) -> ModuleType | None:
    """The adapter for objects of a class, or None if it is no known framework's."""
    for base in cls.__mro__:
        if name := _ADAPTERS.get((str(base.__module__).partition(".")[0], base.__name__)):
            adapter = importlib.import_module(name, __package__)
            adapter.check_type(cls)
            return adapter
    return None


def torch_adapter(_: None) -> ModuleType | None:
    """PyTorch's adapter, or None if that PyTorch is too old. The extension always passes a helper
    one argument."""
    try:
        return importlib.import_module("._torch", __package__)
    except RuntimeError:
        return None


def dtype_name(dtype: object) -> str:
    """Takes "float32", torch.float32, paddle.float32, numpy.float32 or numpy.dtype("float32")."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    return name.removeprefix("torch.").removeprefix("paddle.")


def gpu_index(place: object) -> int:
    """Takes "cpu", for which it gives -1, "cuda", "cuda:1" or a torch.device."""
    match = re.fullmatch(r"cpu|(cuda)(?::(\d{1,9}))?", str(place), re.IGNORECASE)
    if not match:
        raise ValueError(f"the place is {place!r}, but must be 'cpu', or a GPU such as 'cuda:0'")
    return int(match[2] or 0) if match[1] else -1


def to_numpy(call: tuple[Any, tuple[Any, ...], dict[str, Any] | None]) -> object:
    """Tensor.__array__. `call` holds the tensor, and the method's arguments and keywords."""
    import numpy as np

    tensor, arguments, keywords = call
    if tensor.place != "cpu":
        raise TypeError(f"NumPy can't read a tensor on {tensor.place}; use copy_to('cpu') first")
    return np.asarray(np.from_dlpack(tensor), *arguments, **(keywords or {}))


def plain_number(value: Any) -> object:
    """A NumPy scalar as a Python number. Any other value is returned as it is."""
    return value.item() if type(value).__module__ == "numpy" and hasattr(value, "item") else value


def plain_float(value: Any) -> float:
    """The value of a float attribute, which may be given as any framework's scalar."""
    adapter = adapter_for(type(value))
    if adapter and hasattr(adapter, "stays_in_graph") and adapter.stays_in_graph(value):
        raise TypeError(
            "it requires a gradient, which an attribute can't have; detach it, or declare it as an "
            "input of the op"
        )
    # Not __dlpack_device__: torch.compile may trace this function, and fails on what that returns.
    where = str(getattr(value, "place", None) or getattr(value, "device", "")).lower()
    if "cuda" in where or "gpu" in where:
        raise TypeError(
            "it is on a GPU, so reading it would wait for all queued work; pass a Python number, "
            "such as its .item(), or declare it as an input of the op"
        )
    if not hasattr(value, "__float__") and not hasattr(value, "__index__"):
        raise TypeError(f"expected a float, but got {type(value)}")
    return float(value)
