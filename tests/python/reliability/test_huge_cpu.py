"""Ops on tensors of more than 2^32 bytes, on the CPU. Only the one result takes real memory."""

import mmap
import re
from pathlib import Path

import ext_tensor as et
import numpy as np
import pytest
from ext_tensor import ops
from support.tall import WIDTH

pytestmark = pytest.mark.huge

ROWS = 2**32 // WIDTH + 1001
ROW = np.arange(WIDTH, dtype=np.uint8)
POSITIONS = [0, 2**31 // WIDTH, 2**31 // WIDTH + 1, 2**32 // WIDTH, 2**32 // WIDTH + 1, ROWS - 1]
NEEDED_BYTES = 6 * 10**9


def available_bytes():
    free = 1024 * int(re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[1])
    limit, used = (Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory.current"))
    if limit.exists() and limit.read_text().strip().isdigit():
        return min(free, int(limit.read_text()) - int(used.read_text()))
    return free


def untouched():
    """Zeros, which take no memory until they are written."""
    memory = mmap.mmap(-1, ROWS * WIDTH, mmap.MAP_PRIVATE)
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        memory.madvise(mmap.MADV_HUGEPAGE)  # or a million page faults take most of the time
    return np.frombuffer(memory, np.uint8).reshape(ROWS, WIDTH)


@pytest.fixture(scope="module")
def out():
    """Every test leaves other values in it, so none can pass on those of the one before."""
    if available_bytes() < NEEDED_BYTES:
        pytest.skip(f"needs {NEEDED_BYTES // 10**9} GB of free memory")
    return untouched()


@pytest.fixture(scope="module")
def x(out):
    """Zeros, but for the rows at POSITIONS."""
    x = untouched()
    x[POSITIONS] = np.arange(1, len(POSITIONS) + 1)[:, None]
    return x


def assert_rows(got, function, x):
    """Each row of `got` is the function of x's, which is the same one but at POSITIONS."""
    assert np.array_equal(got[POSITIONS], function(x[POSITIONS]))
    got[POSITIONS] = function(x[1])
    block = np.tile(function(x[1]), (1024, 1)).tobytes()
    flat = got.reshape(-1).data
    for start in range(0, len(flat), len(block)):
        assert block.startswith(flat[start : start + len(block)]), f"after element {start}"


def test_dense_operands_are_read_to_their_ends(x, out):
    ops.elementwise_sub(x, 9, out=out)
    assert_rows(out, lambda rows: rows - 9, x)


def test_a_broadcast_row_keeps_its_columns(x, out):
    ops.elementwise_add(x, ROW, out=out)
    assert_rows(out, lambda rows: rows + ROW, x)


def test_a_cast_converts_every_element(x, out):
    ops.cast(x, "bool", out=out.view(bool))
    assert_rows(out, lambda rows: np.minimum(rows, 1), x)


def test_a_copy_repeats_a_row_with_a_stride_of_zero(out):
    source = np.broadcast_to(~ROW, out.shape)
    et.from_dlpack(out).copy_from(source)
    assert_rows(out, lambda rows: rows, source)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_stride_past_2_to_the_32_is_kept_whole(sign, x):
    ends = x[:: sign * (ROWS - 1)]
    assert np.array_equal(ops.elementwise_mul(ends, ROW), ends * ROW)
    assert np.array_equal(ops.cast(ends.T, "float32"), ends.T)
