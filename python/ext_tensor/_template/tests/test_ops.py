"""Compares each op with NumPy, on the CPU and on the GPU if there is one."""

import subprocess
import sys

import ext_tensor as et
import my_ops
import numpy as np
import pytest

needs_gpu = pytest.mark.skipif(et.gpu_count() == 0, reason="no GPU")
on_each_place = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda:0", marks=needs_gpu)])


def call_on(place, op, *arrays):
    result = op(*(et.from_dlpack(array).copy_to(place) for array in arrays))
    return np.from_dlpack(result.copy_to("cpu"))


@on_each_place
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 1e-3)])
def test_normalize_gives_rows_of_length_one(place, dtype, tolerance):
    x = np.random.default_rng(0).normal(size=(2, 3, 300)).astype(dtype)
    expected = x / np.linalg.norm(x.astype("float64"), axis=-1, keepdims=True)
    np.testing.assert_allclose(call_on(place, my_ops.normalize, x), expected, atol=tolerance)


@on_each_place
def test_swiglu_broadcasts(place):
    gate = np.linspace(-4, 4, 100, dtype="float32")
    up = np.array([[1], [-2]], dtype="float32")
    expected = gate / (1 + np.exp(-gate)) * up
    np.testing.assert_allclose(call_on(place, my_ops.swiglu, gate, up), expected, rtol=1e-5)


def test_check_finds_no_bug():
    """`ext-tensor check` calls each op in many ways, to find wrong gradients, crashes and so on."""
    subprocess.run([sys.executable, "-m", "ext_tensor", "check", my_ops.library.path], check=True)
