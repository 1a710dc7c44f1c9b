"""Builds one op library, and calls it from NumPy, PyTorch, JAX, ONNX Runtime and C.

Each `in_...` function shows how one host makes the call. The results must have the same bits.
"""

import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ext_tensor as et
import numpy as np

HERE = Path(__file__).parent
EPS = 2.0**-10  # a power of two, so that ONNX's float32 attribute holds it exactly

# Takes the library, and x and weight as NumPy arrays. Gives their RMSNorm as a NumPy array.
Host = Callable[[et.Library, Any, Any], Any]


def in_numpy(library: et.Library, x: Any, weight: Any) -> Any:
    return library.rms_norm(x, weight, eps=EPS)


def in_torch(library: et.Library, x: Any, weight: Any) -> Any:
    import torch

    return library.rms_norm(torch.from_numpy(x), torch.from_numpy(weight), eps=EPS).numpy()


def in_jax(library: et.Library, x: Any, weight: Any) -> Any:
    import jax

    on_cpu = jax.device_put((x, weight), jax.devices("cpu")[0])
    return np.asarray(jax.jit(lambda x, weight: library.rms_norm(x, weight, eps=EPS))(*on_cpu))


def in_onnx_runtime(library: et.Library, x: Any, weight: Any) -> Any:
    import ext_tensor.onnx
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 17, "{library.name}" : 1]>
        norm (float[N, H] x, float[H] weight) => (float[N, H] y) {{
            y = {library.name}.rms_norm<eps = {EPS}>(x, weight)
        }}""")
    options = onnxruntime.SessionOptions()
    ext_tensor.onnx.register(options)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {"x": x, "weight": weight})[0]


def in_c(library: et.Library, x: Any, weight: Any) -> Any:
    """Saves the op with its weight, compiles serve.c, and pipes x through that program."""
    runtime = et.get_library_dir()
    flags = [f"-I{et.get_include()}", f"-L{runtime}", "-lext_tensor", "-lm"]
    flags += ["-Xlinker", f"-rpath={runtime}"]
    with tempfile.TemporaryDirectory() as folder:
        program, saved = Path(folder, "serve"), Path(folder, "norm.bound")
        subprocess.run([os.getenv("CC", "cc"), HERE / "serve.c", "-o", program, *flags], check=True)
        saved.write_bytes(et.bind(library.rms_norm, weight=weight, eps=EPS).to_bytes())
        command = [str(program), library.path, str(saved), str(len(weight))]
        results = subprocess.run(command, input=x.tobytes(), stdout=subprocess.PIPE, check=True)
    return np.frombuffer(results.stdout, np.float32).reshape(x.shape)


HOSTS: dict[str, Host] = {
    "NumPy": in_numpy,
    "PyTorch": in_torch,
    "JAX": in_jax,
    "ONNX Runtime": in_onnx_runtime,
    "C": in_c,
}


def build() -> et.Library:
    return et.build(HERE.parent / "ops" / "norms.op", name="norms", cuda=False)


def main() -> None:
    library, random = build(), np.random.default_rng(0)
    x, weight = random.standard_normal((5, 384), np.float32), random.random(384, np.float32)
    print(library.path)
    results = {name: run(library, x, weight) for name, run in HOSTS.items()}
    for name, y in results.items():
        print(f"{name:<14}{y[0, :4]} ...")
        np.testing.assert_array_equal(y, results["NumPy"])


if __name__ == "__main__":
    main()
