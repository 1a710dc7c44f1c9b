"""Wall-clock cases for compiling an op: et.build beside PyTorch's load_inline.

et.build gets sources from examples/ops, and load_inline gets the same ops from bench/inline.
"""

import importlib
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import ext_tensor as et
import torch

from .third_party import EXAMPLES

# Put in front of each source in inline/. It dispatches on float32, float16 and bfloat16.
THREE_FLOATS = """
#define THREE_FLOATS(...) \\
  AT_DISPATCH_CASE(at::kFloat, __VA_ARGS__) AT_DISPATCH_CASE_REDUCED_FLOATING_TYPES(__VA_ARGS__)
"""


class Build(NamedTuple):
    device: str
    op: str
    ours: list[Path]  # the sources for et.build
    inline: str = ""  # the file in inline/ with the same op for load_inline, if there is one
    has_gradient: bool = False


BUILDS = {
    "build rms_norm, CPU": Build("cpu", "rms_norm", [EXAMPLES / "rms_norm.c"], "rms_norm.cpp"),
    "build rms_norm, CUDA": Build(
        "cuda", "rms_norm", [EXAMPLES / "rms_norm.c", EXAMPLES / "rms_norm.cu"], "rms_norm.cu"
    ),
    "build swiglu, CUDA": Build("cuda", "swiglu", [EXAMPLES / "swiglu.c"], "swiglu.cu"),
    "build rms_norm formula with gradient, CPU": Build(
        "cpu", "rms_norm", [EXAMPLES / "norms.op"], has_gradient=True
    ),
    "build rms_norm formula with gradient, CUDA": Build(
        "cuda", "rms_norm", [EXAMPLES / "norms.op"], has_gradient=True
    ),
}


def with_ours(build: Build) -> Any:
    return et.build(build.ours, cuda=build.device == "cuda")


def with_load_inline(build: Build) -> Any:
    load_inline: Any = importlib.import_module("torch.utils.cpp_extension").load_inline
    source = THREE_FLOATS + (Path(__file__).with_name("inline") / build.inline).read_text()
    if build.device == "cpu":
        return load_inline(build.op, source, functions=[build.op])
    # load_inline binds a function from C++, so it needs the declaration of the CUDA source's one.
    prototype = next(line for line in source.splitlines() if line.startswith("torch::Tensor"))
    return load_inline(build.op, prototype.replace(" {", ";"), source, functions=[build.op])


def time_build(builder: Callable[[Build], Any], build: Build, cache: str) -> float:
    """The seconds from calling the builder to having a loaded op, which is then checked."""
    os.environ.update(EXT_TENSOR_CACHE=cache, TORCH_EXTENSIONS_DIR=cache)
    x, weight = torch.randn(5, 64, device=build.device), torch.randn(64, device=build.device)
    started = time.perf_counter()
    library = builder(build)
    elapsed = time.perf_counter() - started
    if build.op == "swiglu":
        torch.testing.assert_close(library.swiglu(x, -x), torch.nn.functional.silu(x) * -x)
    else:
        torch.testing.assert_close(
            library.rms_norm(x, weight, 1e-6), torch.rms_norm(x, (64,), weight, 1e-6)
        )
    if build.has_gradient:
        leaves, y_grad = (x.requires_grad_(), weight.requires_grad_()), torch.randn_like(x)
        ys = library.rms_norm(x, weight, 1e-6), torch.rms_norm(x, (64,), weight, 1e-6)
        torch.testing.assert_close(*(torch.autograd.grad(y, leaves, y_grad) for y in ys))
    return elapsed


def measure_build(name: str, with_peers: bool) -> list[float]:
    """Seconds for our build with an empty cache and a full one, then load_inline's two.

    Each build runs in a new process, so that nothing is already loaded.
    """
    times = []
    builders = [with_ours, with_load_inline] if with_peers and BUILDS[name].inline else [with_ours]
    for builder in builders:
        with tempfile.TemporaryDirectory() as cache:
            for _ in range(2):  # the first build fills the cache, and the second finds it full
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    times.append(process.submit(time_build, builder, BUILDS[name], cache).result())
    return times
