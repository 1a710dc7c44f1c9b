"""The example in which one library file runs in every host."""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest
from support.paths import ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples/hosts/everywhere.py"))
NEEDS = {
    "JAX": "jax",
    "ONNX Runtime": "support.onnx_models",
}  # which skips if the adapter was not built


@pytest.mark.parametrize("host", EXAMPLE["HOSTS"])
def test_one_file_gives_the_same_bits_in_each_host(host):
    pytest.importorskip(NEEDS.get(host, "numpy"))
    library, random = EXAMPLE["build"](), np.random.default_rng(1)
    x, weight = random.standard_normal((70, 771), np.float32), random.random(771, np.float32)
    y = EXAMPLE["HOSTS"][host](library, x, weight)

    np.testing.assert_array_equal(y, library.rms_norm(x, weight, eps=EXAMPLE["EPS"]))
    squares = np.mean(np.float64(x) ** 2, axis=1, keepdims=True)
    np.testing.assert_allclose(y, x / np.sqrt(squares + EXAMPLE["EPS"]) * weight, rtol=1e-6)
    maps = Path("/proc/self/maps").read_text().splitlines()
    files = {line.split(maxsplit=5)[-1] for line in maps if os.path.basename(library.path) in line}
    assert files == {os.path.realpath(library.path)}
