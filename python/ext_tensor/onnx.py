"""Runs ops in ONNX Runtime. `torch.onnx.export` needs nothing from here."""

from pathlib import Path
from typing import Any

from ._paths import get_library_dir

__all__ = ["register"]


def register(session_options: Any) -> None:
    """Lets the sessions made from these options run every op that is loaded by now, on the CPU.

    A node's domain is the name of its op's library. Call this again after loading another.
    """
    adapter = Path(get_library_dir(), "libext_tensor_onnx.so")
    if not adapter.exists():
        raise RuntimeError(
            "ext_tensor was built without its adapter for ONNX Runtime, as onnxruntime_c_api.h was "
            "not found. That header is in conda-forge's onnxruntime-cpp, and in ONNX Runtime's own "
            "releases. Set ONNXRUNTIME_ROOT to the folder that holds their include/, or run "
            "tools/get-onnxruntime.sh in a checkout, and install ext_tensor again"
        )
    session_options.register_custom_ops_library(str(adapter))
