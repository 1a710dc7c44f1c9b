"""The dtypes of the microscaling formats: float8_e8m0fnu scales, and packed float4_e2m1fn_x2."""

import pickle
import re
import shutil

import ext_tensor as et
import ext_tensor.torch
import numpy as np
import pytest
import torch
from ext_tensor import ops
from support import reference
from support.asserts import assert_same, refused
from support.builds import write
from support.command_line import ext_tensor as command_line
from support.paths import EXAMPLES, LIBRARIES
from support.tensors import tensor_of, values_of

SCALE, PAIRS = "float8_e8m0fnu", "float4_e2m1fn_x2"
POWERS = np.array([*2.0 ** np.arange(-127, 128), np.nan])  # by code
SOURCES = [LIBRARIES / "microscaling.c", LIBRARIES / "microscaling_gpu.cu"]


def coded(codes, dtype, device="cpu"):
    return torch.as_tensor(codes, dtype=torch.uint8).to(device).view(getattr(torch, dtype))


def codes_of(tensor):
    return torch.from_dlpack(tensor).view(torch.uint8).cpu().numpy()


def nearest_codes(values):
    """By a search among the midpoints. Integers are compared exactly, as Python's own."""
    midpoints = (1.5 * POWERS[:-1]).tolist()
    sizes = [abs(value.real) for value in values.tolist()]
    return np.array([sum(not size < midpoint for midpoint in midpoints) for size in sizes])


def around_the_ties(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in reference.INTEGERS:
        near = [3 * 2**power + step for power in range(63) for step in (-1, 0, 1)]
        return reference.wrap([0, 1, *near, *(-each for each in near)], dtype)
    ties = np.concatenate([1.5 * POWERS, POWERS, [0, 1e-300, 1e300, np.inf]])
    near = np.concatenate([ties * (1 + step * 2.0**-k) for k in (7, 22, 50) for step in (-1, 0, 1)])
    return reference.round_to(np.concatenate([near, -near]), reference.PARTS.get(dtype, dtype))


@pytest.mark.parametrize("source", reference.DTYPES)
def test_a_cast_to_a_scale_rounds_once_to_the_nearest_power_of_two(source, device):
    x = tensor_of(around_the_ties(source), source)
    got = ops.cast(x.to(device), SCALE)
    assert got.dtype == torch.float8_e8m0fnu
    np.testing.assert_array_equal(codes_of(got), nearest_codes(values_of(x)))


@pytest.mark.parametrize("target", reference.DTYPES)
def test_every_scale_casts_exactly_to_every_dtype(target, device):
    got = ops.cast(coded(range(256), SCALE, device), target)
    assert_same(got, reference.cast(POWERS, target), target)


def test_scales_agree_with_pytorch_s_own_conversions():
    x = torch.randn(10_000) * 10.0 ** torch.randint(-30, 30, (10_000,))
    theirs = x.to(torch.float8_e8m0fnu)
    np.testing.assert_array_equal(codes_of(ops.cast(x, SCALE)), codes_of(theirs))
    assert torch.equal(ops.cast(theirs, "float32"), theirs.float())


@pytest.mark.parametrize("dtype", [SCALE, PAIRS])
def test_they_cross_to_and_from_pytorch_with_no_copy(dtype, device):
    x = coded(np.arange(24).reshape(4, 6), dtype, device)
    ours = et.from_dlpack(x)
    assert (ours.dtype, ours.shape) == (dtype, (4, 6))
    back = torch.from_dlpack(ours)
    assert (back.dtype, back.shape, back.data_ptr()) == (x.dtype, x.shape, x.data_ptr())


@pytest.mark.parametrize("dtype", [SCALE, PAIRS])
def test_copies_and_pickles_keep_every_bit_whatever_the_strides(dtype, device):
    codes = np.arange(256).reshape(16, 16)
    view = coded(codes, dtype, device).t()[1::2]
    ours = et.from_dlpack(view)
    copies = ours.contiguous(), ours.copy_to("cpu"), pickle.loads(pickle.dumps(ours))
    for copy in (*copies, ops.cast(view, dtype)):
        np.testing.assert_array_equal(codes_of(copy), codes.T[1::2])


def test_a_cast_of_packed_pairs_is_refused_by_name(device):
    with refused(TypeError, PAIRS, "packs two values"):
        ops.cast(coded([1, 2], PAIRS, device), "float32")
    with refused(TypeError, PAIRS, "packs two values"):
        ops.cast(torch.ones(2, device=device), PAIRS)
    with refused(TypeError, PAIRS, "packs two values"):
        et.from_dlpack(coded([1, 2], PAIRS, device)).cast("uint8")


@pytest.mark.parametrize("dtype", [SCALE, PAIRS])
def test_arithmetic_on_them_is_refused(dtype):
    x = coded([1, 2], dtype)
    with refused(TypeError, f"x is {dtype}, but must be"):
        ops.elementwise_add(x, x)


def test_a_plain_number_still_casts_from_the_widest_dtype():
    assert np.from_dlpack(ops.cast(0.1 + 2j, "complex128")) == 0.1 + 2j


def test_unpaired_4_bit_floats_are_refused_by_name():
    jnp = pytest.importorskip("jax.numpy")
    with refused(BufferError, "must come in pairs", PAIRS):
        et.from_dlpack(jnp.ones(6, jnp.float4_e2m1fn))


@pytest.mark.slow
def test_jax_takes_scales_under_jit():
    jax = pytest.importorskip("jax")
    pytest.importorskip("ext_tensor.jax")
    scales = jax.jit(lambda x: ops.cast(x, SCALE))(jax.numpy.array([0.3, 1.0, 7.0]))
    assert scales.dtype == jax.numpy.float8_e8m0fnu
    assert jax.jit(lambda x: ops.cast(x, "float32"))(scales).tolist() == [0.25, 1, 8]


@pytest.fixture(scope="module")
def dequantize(build_cache):
    return et.build(SOURCES, cuda=et.gpu_count() > 0).dequantize


@pytest.fixture
def weights(device):
    """Packed pairs, their scales, and the values that they stand for."""
    rng = np.random.default_rng(0)
    pairs, scales = rng.integers(256, size=(5, 48)), rng.integers(100, 150, (5, 3))
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = np.concatenate([sizes, -sizes])[np.stack([pairs & 15, pairs >> 4], -1)]
    values = values.reshape(5, 96) * POWERS[scales].repeat(32, -1)
    return coded(pairs, PAIRS, device), coded(scales, SCALE, device), values


def test_an_op_of_one_s_own_reads_them(dequantize, weights):
    q, scale, values = weights
    assert_same(dequantize(q, scale), values, "float32")
    assert_same(dequantize(q[::2, 16:], scale[::2, 1:]), values[::2, 32:], "float32")


@pytest.mark.slow
def test_that_op_compiles(dequantize, weights, fresh_compiler):
    q, scale, values = weights
    compiled = torch.compile(lambda q, scale: 2 * dequantize(q, scale), fullgraph=True)
    assert_same(compiled(q, scale), 2 * values, "float32")


def test_they_are_saved_as_the_weights_of_a_bound_op(dequantize, weights, device):
    q, scale, values = weights
    restored = et.Bound.from_bytes(et.bind(dequantize, q=q).to_bytes(), device)
    assert_same(restored(scale), values, "float32")


@pytest.mark.slow
def test_the_checker_draws_them():
    assert "dequantize" in command_line("check", *SOURCES)


@pytest.mark.slow
def test_the_row_layer_refuses_what_it_cannot_compute_with(tmp_path):
    source = (EXAMPLES / "rms_norm.c").read_text()
    widened, count = re.subn(r'"T: [^"]*"', '"T: any"', source)
    assert count == 1
    shutil.copy(EXAMPLES / "rms_norm.h", tmp_path)
    rms_norm = et.build(write(tmp_path / "any_norm.c", widened), cuda=False).rms_norm
    for x in coded([1, 2], SCALE), coded([1, 2], PAIRS), torch.ones(2, dtype=torch.complex64):
        with refused(TypeError, "x is", "the row layer can't compute with"):
            rms_norm(x, x)
