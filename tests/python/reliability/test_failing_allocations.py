"""Python's own allocator fails, at every point of every call of the extension."""

import re

import ext_tensor as et
import pytest
from support.processes import run_script


def test_a_call_raises_memory_error_or_gives_the_same_result_and_leaks_nothing(trainable):
    pytest.importorskip("_testcapi", reason="this Python was built without _testcapi")
    done = run_script("reliability.failing_allocations", trainable.path)
    last_line = done.stdout.rstrip().rpartition("\n")[2]
    assert done.returncode == 0, f"status {done.returncode} in {last_line}\n{done.stderr}"
    assert not done.stderr, done.stderr
    allocations, calls = map(int, re.findall(r"\d+", last_line))
    assert allocations > 5 * calls  # or the failures were never injected


class Unreachable:
    @property
    def __dlpack__(self):
        raise MemoryError


def test_a_failure_to_reach_dlpack_is_not_taken_for_its_absence():
    with pytest.raises(MemoryError):
        et.from_dlpack(Unreachable())


class Symbol:
    def __mul__(self, _):
        raise MemoryError

    __rmul__ = __mul__


def test_a_failure_in_the_arithmetic_of_a_symbol_comes_through():
    with pytest.raises(MemoryError):
        et.bind(et.ops.elementwise_add).infer(("float32", (Symbol(), 3)), ("float32", (3,)))
