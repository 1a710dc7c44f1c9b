from pathlib import Path

import ext_tensor as et
import pytest
import torch

pytest.register_assert_rewrite("support")

OPS = Path(__file__).parent / "ops"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device, and is skipped without one")
    config.addinivalue_line("markers", "huge: needs 45 GB of GPU memory, or 6 GB of RAM")


def pytest_collection_modifyitems(items):
    if et.gpu_count() > 0 and torch.cuda.is_available():
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(scope="session", autouse=True)
def build_cache(tmp_path_factory):
    """Keeps what the tests and their child processes build out of the user's own caches."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EXT_TENSOR_CACHE", str(folder))
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield folder


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["torch", "numpy", "Tensor"])
def share_on_cpu(request):
    """Shows the memory of a PyTorch tensor as each kind of argument."""
    kinds = {"torch": lambda x: x, "numpy": torch.Tensor.numpy, "Tensor": et.from_dlpack}
    return kinds[request.param]


@pytest.fixture(scope="session")
def shipped(build_cache):
    return et.build([OPS / "shipped.c", OPS / "shipped_gpu.cu"], cuda=et.gpu_count() > 0)


@pytest.fixture(scope="session")
def probes(build_cache):
    return et.build(OPS / "probes.c", cuda=False)


@pytest.fixture(scope="session")
def trainable(build_cache):
    return et.build(OPS / "trainable.c", cuda=False)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def isolation():
    """Gives each test the same random numbers, and keeps its settings and errors to itself."""
    torch.default_generator.manual_seed(0)
    threads = et.get_num_threads()
    yield
    et.set_num_threads(threads)
    et.synchronize()
