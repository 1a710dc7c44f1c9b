"""The fixtures of the Paddle tests.

These run in a process of their own, as importing Paddle changes the environment, the signal
handlers and the logging of the process.
"""

import ext_tensor as et
import numpy as np
import pytest
from support.paths import LIBRARIES


@pytest.fixture(scope="session")
def paddle():
    return pytest.importorskip("paddle")


@pytest.fixture(scope="session")
def build(paddle, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EXT_TENSOR_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield lambda name: et.build(LIBRARIES / name, cuda=False)


@pytest.fixture(scope="session")
def shipped(build):
    return build("shipped.c")


@pytest.fixture(scope="session")
def trainable(build):
    return build("trainable.c")


@pytest.fixture(scope="session")
def declared(build):
    return build("declared.cpp")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def leaf(paddle):
    """Makes a tensor that takes a gradient."""
    return lambda values, dtype="float64": paddle.to_tensor(values, dtype, stop_gradient=False)
