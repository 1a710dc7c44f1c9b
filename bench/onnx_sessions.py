"""Opens sessions of ONNX Runtime on either device, and runs them on PyTorch's tensors in place."""

from collections.abc import Callable, Sequence
from typing import Any

import onnxruntime
from torch import Tensor

CUDA = "CUDAExecutionProvider"


def has_cuda_provider() -> bool:
    return CUDA in onnxruntime.get_available_providers()


def open_session(model: bytes, options: Any, device: str, **settings: str) -> Any:
    """A session for a serialized model. `settings` are options of the CUDA provider."""
    if device == "cpu":
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    session = onnxruntime.InferenceSession(model, options, [(CUDA, settings)])
    if CUDA not in session.get_providers():  # it would quietly run on the CPU
        raise RuntimeError("ONNX Runtime has no working CUDA provider; install onnxruntime-gpu")
    session.disable_fallback()
    return session


def bind_tensors(
    session: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor], run_options: Any = None
) -> Callable[[], None]:
    """Binds the tensors to the session, and gives a function that runs it on them.

    Nothing is copied, so the tensors must be contiguous, and the caller must keep them alive.
    """
    binding = session.io_binding()
    for bind, names, tensors in [
        (binding.bind_input, session.get_inputs(), inputs),
        (binding.bind_output, session.get_outputs(), outputs),
    ]:
        for described, tensor in zip(names, tensors, strict=True):
            dtype = tensor.new_empty(0, device="cpu").numpy().dtype
            bind(described.name, tensor.device.type, 0, dtype, tensor.shape, tensor.data_ptr())
    return lambda: session.run_with_iobinding(binding, run_options)
