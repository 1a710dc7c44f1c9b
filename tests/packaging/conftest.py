"""Builds and installs the checkout, for the tests of what a user of the package gets.

Most tests share one build, without CUDA. Each folder has a space in its name, to catch bad quoting.
"""

import os
import zipfile

import pytest

pytest.register_assert_rewrite("outside")

from outside import CHECKOUT, PIP, QUICK_BUILD, Venv, run  # noqa: E402


def pytest_configure(config):
    config.addinivalue_line("markers", "network: needs PyPI, and is skipped with OFFLINE=1")
    if path := os.environ.get("PYTHONPATH"):  # commands run in other folders
        os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))


def pytest_collection_modifyitems(items):
    for item in items:
        if os.environ.get("OFFLINE") and item.get_closest_marker("network"):
            item.add_marker(pytest.mark.skip(reason="needs the network, and OFFLINE is set"))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EXT_TENSOR_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("with space")


@pytest.fixture(scope="session")
def wheel(work):
    options = ["--no-build-isolation", "--no-deps", f"-Cbuild-dir={work / 'build'}", "-w", work]
    run(*PIP, "wheel", *options, CHECKOUT, **QUICK_BUILD)
    (built,) = work.glob("ext_tensor-*.whl")
    return built


@pytest.fixture(scope="session")
def unpacked(wheel, work):
    """The wheel's ext_tensor folder."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(work / "unpacked")
    return work / "unpacked" / "ext_tensor"


@pytest.fixture(scope="session")
def prefix(wheel, work):
    """A plain install, which reuses the wheel's objects, and was moved afterwards."""
    settings = ["-DEXT_PYTHON=OFF", "-DCMAKE_INSTALL_LIBDIR=lib"]
    run("cmake", work / "build", *settings, f"-DCMAKE_INSTALL_PREFIX={work / 'first'}")
    run("cmake", "--build", work / "build")
    run("cmake", "--install", work / "build")
    return (work / "first").rename(work / "moved")


@pytest.fixture(scope="session")
def venv(wheel, work):
    """An environment into which pip installed the wheel, and what the wheel depends on."""
    environment = Venv(work / "venv")
    environment.run("pip", "install", wheel)
    return environment
