"""Runs ops in ONNX Runtime. `torch.onnx.export` needs nothing from here."""

from pathlib import Path
from typing import Any

from ._paths import get_library_dir

__all__ = ["register"]


def register(session_options: Any) -> None:
    """Lets ONNX Runtime sessions run every op that is loaded by now.

        options = onnxruntime.SessionOptions()
        ext_tensor.onnx.register(options)
        session = onnxruntime.InferenceSession("model.onnx", options)

    The ops run on the CPU provider or the CUDA provider. A node's domain is the name of its op's
    library. Call this again after loading another library.
    """
    adapter = Path(get_library_dir(), "libext_tensor_onnx.so")
    if not adapter.exists():
        raise RuntimeError("ext_tensor was built with EXT_ONNX=OFF; install it again without that")
    session_options.register_custom_ops_library(str(adapter))
