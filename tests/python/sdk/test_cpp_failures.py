"""When a C++ kernel throws, or an accessor fails within it, the call fails and destructors run."""

import ext_tensor as et
import numpy as np
import pytest
from support.asserts import refused
from support.paths import LIBRARIES

FAILURES = {
    "throws": (RuntimeError, "100% broken"),
    "overruns": (RuntimeError, "range_check"),
    "exhausts": (MemoryError, "bad_alloc"),
    "throws_int": (RuntimeError, "not a std::exception"),
    "misspells": (RuntimeError, "misspelt"),
}


@pytest.fixture(scope="module")
def throwing():
    return et.build(LIBRARIES / "throwing.cpp", cuda=False)


@pytest.mark.parametrize("how", FAILURES)
@pytest.mark.parametrize("op", ["in_kernel", "in_loop", "in_state", "in_shape_rule"])
def test_the_call_fails_with_the_cause_and_the_lock_is_let_go(op, how, throwing):
    et.set_num_threads(3)
    error, cause = FAILURES[how]
    for _ in range(2):
        with refused(error, op, cause):
            getattr(throwing, op)(np.ones(1, np.float32), how)


@pytest.mark.gpu
@pytest.mark.slow
def test_thrust_may_run_out_of_memory():
    exhausts, x = et.build(LIBRARIES / "throwing_gpu.cu").exhausts, et.empty((1,), place="cuda")
    with refused(MemoryError, "exhausts", "out of memory"):
        exhausts(x)
    assert et.ops.cast(x, "int8").shape == (1,)
