"""What was built against a release's headers runs with today's library.

The builds are by hand, since et.build would use today's headers and flags.
"""

from pathlib import Path

import ext_tensor as et
import numpy as np
import pytest
from c_interface import output_of
from ext_tensor._build import toolchain
from interfaces import BASELINE

PROGRAMS = Path(__file__).with_name("programs")
WINDOWS, POINTWISE, PROGRAM = (
    PROGRAMS / f"{name}.c" for name in ("windows", "pointwise", "program")
)
FLAGS = ["-O2", "-fPIC", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math"]
LINK = [f"-L{et.get_library_dir()}", "-lext_tensor", "-lm"]

needs_gpu = pytest.mark.skipif(
    not (et.gpu_count() and toolchain.find_compiler("cuda")), reason="no GPU, or no nvcc"
)


@pytest.fixture(scope="module", params=sorted(BASELINE.glob("*.tar.gz")), ids=lambda p: p.name)
def release(request, tmp_path_factory):
    """A folder with a release's headers, and room for what is built against them."""
    folder = tmp_path_factory.mktemp("release")
    output_of("tar", "-xzmf", request.param, "-C", folder)
    return folder


@pytest.fixture(scope="module")
def cpu_library(release):
    path = release / "libold.so"
    gcc = ["gcc", *FLAGS, f"-I{release}", '-DEXT_LIBRARY="old"']
    output_of(*gcc, "-shared", WINDOWS, POINTWISE, *LINK, "-o", path)
    return et.load(path)


@pytest.fixture(scope="module")
def gpu_library(release):
    path, objects = release / "libold_gpu.so", [release / f"{i}.o" for i in range(3)]
    common = [f"-I{release}", '-DEXT_LIBRARY="old_gpu"', "-c"]
    output_of("gcc", *FLAGS, *common, "-DEXT_WITH_CUDA", WINDOWS, "-o", objects[0])
    nvcc = [*toolchain.compiler("cuda"), *toolchain.architecture_flags(), "-Xcompiler=-fPIC"]
    for source, built in (POINTWISE, objects[1]), (PROGRAMS / "windows_gpu.cu", objects[2]):
        output_of(*nvcc, "-std=c++17", *common, "-x", "cu", source, "-o", built)
    output_of(*nvcc, "-shared", *objects, *LINK, "-o", path)
    return et.load(path)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def call(request, release):
    """Calls an op of the old library on one device, from and to NumPy arrays."""
    library = request.getfixturevalue("cpu_library" if request.param == "cpu" else "gpu_library")

    def placed(array):
        tensor = et.from_dlpack(array)
        return tensor if request.param == "cpu" else tensor.copy_to("cuda")

    def call(name, *arrays, **attributes):
        results = getattr(library, name)(*map(placed, arrays), **attributes)
        results = results if isinstance(results, tuple) else [results]
        return [np.from_dlpack(each.copy_to("cpu")) for each in results]

    return call


def test_an_op_with_a_shape_rule_and_scratch_gives_its_values(call):
    x = np.random.default_rng(0).integers(100, size=500, dtype=np.int32)
    (y,) = call("window_sums", x, window=7)
    np.testing.assert_array_equal(y, np.convolve(x, np.ones(7, np.int64), "valid"), strict=True)


def test_a_shape_rule_refuses_in_its_own_words(call):
    with pytest.raises(ValueError, match=r"window_sums: \[3\] has no empty window"):
        call("window_sums", np.ones(3, np.int32), window=0)


def test_a_bad_value_is_reported(call):
    with pytest.raises(IndexError, match=r"window_sums: x\[1\] is -5"):
        call("window_sums", np.array([1, -5, 2], np.int32))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "scale_shape"),
    [((5, 7), (5, 7)), ((900, 70), (70,)), ((900, 12), (900, 1)), ((3, 40, 333), (1, 40, 1))],
    ids=["no sum", "columns", "short rows", "channels"],
)
def test_a_pointwise_op_and_its_gradient_give_their_values(call, dtype, shape, scale_shape):
    rng = np.random.default_rng(0)
    x, scale, given = (rng.random(each).astype(dtype) for each in (shape, scale_shape, shape))
    (y,) = call("scaled_exp", x, scale)
    x_grad, scale_grad = call("scaled_exp_grad", x, scale, given)

    exp = np.exp(x.astype(np.float64))
    padded = (1,) * (x.ndim - scale.ndim) + scale_shape
    summed = tuple(dim for dim, size in enumerate(padded) if size == 1)
    tolerance = {"rtol": 16 * np.finfo(dtype).eps, "atol": np.finfo(dtype).tiny}
    np.testing.assert_allclose(y, exp * scale, **tolerance)
    np.testing.assert_allclose(x_grad, given * exp * scale, **tolerance)
    np.testing.assert_allclose(
        scale_grad, (given * exp).sum(summed).reshape(scale_shape), **tolerance
    )


def test_a_program_gets_its_values_from_tensors_typed_calls_and_bound_ops(release, cpu_library):
    program, rpath = release / "program", f"-Wl,-rpath,{et.get_library_dir()}"
    output_of("gcc", f"-I{release}", PROGRAM, *LINK, rpath, "-o", program)
    assert output_of(program, cpu_library.path).splitlines() == [
        "view: float32 -4 -1 -3 0 -2 1",
        "dlpack: float32 -4 -3 -2 -1 0 1",
        "wrapped: int16 1 2 3",
        "deleted",
        "prelu: float32 -2 -6 -6 -0.5 0 1",
        "sub_into: float32 5 4 3 2 1 0",
        "window_sums: int64 6 9",
        "bound: float32 -2 -6 -6 -0.5 0 1",
        "y: int64 [9]",
    ]


def test_the_same_sources_compile_against_the_headers_of_today():
    flags = ["-fsyntax-only", "-fopenmp-simd", "-Wall", "-Werror", f"-I{et.get_include()}"]
    output_of("gcc", *flags, WINDOWS, POINTWISE, PROGRAM)
