"""The markers, fixtures and settings of all the Python tests.

    ops/          the built-in ops and their gradient ops
    formulas/     the formula compiler
    sdk/          declaring, building, loading and binding ops, and the command line
    hosts/        PyTorch, JAX and ONNX Runtime
    tensor/       tensors, DLPack, memory and streams
    reliability/  failed allocations, guard pages, huge tensors, threads and fork
    manual/       the code that the manual shows
    support/      what the tests share. A new op's calls go in support/catalogue/
    libraries/    the sources of the op libraries that tests build
    saved/        files that a release wrote, which every later one must read

A test that takes the `device` fixture runs once on the CPU, and once on a GPU if there is one.
"""

import os

# pytest-xdist's workers share the cores, so none may take them all or busy-wait. The libraries read
# these variables as they are imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("OMP_NUM_THREADS", str(min(4, os.cpu_count())))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

# Inductor would spend up to a minute in each process trying out vector instructions.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

import ext_tensor as et
import pytest
import torch

pytest.register_assert_rewrite("support")

from support.builds import build_shipped  # noqa: E402
from support.paths import LIBRARIES  # noqa: E402

MARKERS = {
    "gpu": "needs a CUDA device, and is skipped without one",
    "huge": "takes up to 45 GB of GPU memory or 6 GB of RAM, or starts several PyTorches",
    "slow": "takes seconds, mostly in a compiler or a new process; `make test-quick` leaves it out",
    "alone": "measures the whole GPU, which no other test may be using",
}


def pytest_addoption(parser):
    parser.addoption(
        "--require-torch", metavar="X.Y", help="fail unless this release of PyTorch is imported"
    )


def pytest_configure(config):
    release = config.getoption("--require-torch")
    if release and not torch.__version__.startswith(f"{release}."):
        found = f"{torch.__file__} is {torch.__version__}"
        raise pytest.UsageError(f"PyTorch {release} is required, but {found}")
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    has_gpu = et.gpu_count() > 0 and torch.cuda.is_available()
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="no GPU"))
        elif item.get_closest_marker("huge"):  # one worker takes these, one at a time
            kind = "gpu" if item.get_closest_marker("gpu") else "cpu"
            item.add_marker(pytest.mark.xdist_group(f"huge_{kind}"))
    if "PYTEST_XDIST_WORKER" in os.environ:  # so that no long test is left for the end
        items.sort(key=lambda item: not item.get_closest_marker("slow"))


@pytest.fixture(scope="session", autouse=True)
def build_cache(tmp_path_factory, pytestconfig):
    """Keeps what the tests and their child processes build out of the user's own caches."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if hasattr(pytestconfig, "workerinput") else root  # which workers share
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EXT_TENSOR_CACHE", str(root / "cache"))
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(root / "inductor"))
        yield root / "cache"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["torch", "numpy", "Tensor"])
def share_on_cpu(request):
    """A function from a PyTorch tensor to a view of its memory, once for each kind of argument."""
    kinds = {"torch": lambda x: x, "numpy": torch.Tensor.numpy, "Tensor": et.from_dlpack}
    return kinds[request.param]


@pytest.fixture(scope="session")
def shipped(build_cache):
    """Typical hand-written ops, with kernels for both devices."""
    return build_shipped()


@pytest.fixture(scope="session")
def probes(build_cache):
    """CPU ops that tell what their kernel was given, or that misbehave."""
    return et.build(LIBRARIES / "probes.c", cuda=False)


@pytest.fixture(scope="session")
def trainable(build_cache):
    """CPU ops with gradients, in each form that autograd must follow."""
    return et.build(LIBRARIES / "trainable.c", cuda=False)


@pytest.fixture(scope="session")
def samplewise(build_cache):
    """CPU ops that treat each sample of a batch independently."""
    return et.build(LIBRARIES / "samplewise.c", cuda=False)


@pytest.fixture(scope="session")
def declared(build_cache):
    """Ops with `nograd`, `saved` and equal gradients, and with float attributes."""
    if et.gpu_count():
        return et.build(LIBRARIES / "declared.cu", cuda_flags=["--extended-lambda"])
    return et.build(LIBRARIES / "declared.cpp")


@pytest.fixture
def fresh_compiler():
    """Makes torch.compile forget what other tests compiled."""
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def isolation():
    """Gives each test the same random numbers, and keeps its settings and errors to itself."""
    torch.default_generator.manual_seed(0)
    threads = et.get_num_threads()
    yield
    et.set_num_threads(threads)
    et.synchronize()
