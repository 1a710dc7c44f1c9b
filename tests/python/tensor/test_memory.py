"""Huge pages, pinned memory, copy_from, and the return of GPU memory that is no longer in use."""

import re
import time
from pathlib import Path

import ext_tensor as et
import numpy as np
import pytest
import torch
from ext_tensor import ops
from support.asserts import assert_same, refused
from support.streams import stall
from support.tensors import PLACES, randn

HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")


def asks_for_huge_pages(address):
    pattern = r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$"
    mappings = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = [f for low, high, f in mappings if int(low, 16) <= address < int(high, 16)]
    return "hg" in flags.split()


@pytest.mark.skipif(not HUGE_PAGES.exists(), reason="this kernel has no transparent huge pages")
@pytest.mark.parametrize("share", [lambda x: x, et.from_dlpack], ids=["torch", "Tensor"])
def test_a_large_fresh_result_asks_for_huge_pages(share):
    x = torch.ones(2**24)
    y = torch.from_dlpack(et.ops.elementwise_add(share(x), 1))
    assert asks_for_huge_pages(y.data_ptr() + y.nbytes // 2)
    assert y.min() == y.max() == 2


def test_copy_from_writes_across_places_dtypes_and_strides(device):
    source = randn((3, 4)).t()
    target = et.empty((4, 3), "float64", PLACES[device])
    assert target.copy_from(source) is None
    assert_same(torch.from_dlpack(target).cpu(), source.double())
    back = np.zeros((4, 3), np.float32)
    et.from_dlpack(back).copy_from(target)
    assert_same(torch.from_numpy(back), source)


def test_copy_from_refuses_what_does_not_fit():
    target = et.empty((2, 3))
    with refused(ValueError, "[3, 2]", "[2, 3]"):
        target.copy_from(torch.zeros(3, 2))
    with refused(TypeError, "source", "list"):
        target.copy_from([1, 2])
    with refused(BufferError, "read-only"):
        et.from_dlpack(np.frombuffer(bytes(4), np.uint8)).copy_from(torch.zeros(4))


@pytest.mark.gpu
def test_pytorch_sees_a_pinned_tensor_as_pinned():
    x = randn((5, 7)).cuda()
    pinned = et.empty(x.shape, pinned=True)
    pinned.copy_from(x)
    shared = torch.from_dlpack(pinned)
    assert (pinned.place, shared.is_pinned()) == ("cpu", True)
    et.release_cached_memory()
    assert_same(shared.cuda(non_blocking=True), x)


def test_only_cpu_memory_can_be_pinned():
    with refused(ValueError, "pinned", "cuda:0"):
        et.empty(3, place="cuda:0", pinned=True)


@pytest.mark.skipif(et.gpu_count() > 0, reason="there is a GPU")
def test_with_no_gpu_nothing_can_be_pinned_and_nothing_is_cached():
    with refused(RuntimeError, "pinned", "no GPU"):
        et.empty(3, pinned=True)
    assert et.release_cached_memory() is None


def free_bytes_reach(wanted):
    """With no call to us meanwhile."""
    deadline = time.monotonic() + 20
    while torch.cuda.mem_get_info()[0] < wanted and time.monotonic() < deadline:
        torch.cuda.empty_cache()
        time.sleep(0.02)
    return torch.cuda.mem_get_info()[0] >= wanted


def large(size):
    return torch.empty(size // 4, device="cuda")


def mixed_call(size):
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        ops.elementwise_add(et.empty((1,), place="cuda"), large(size)[:1])


HOLDERS = {
    "export": lambda size: torch.from_dlpack(et.empty((size,), "uint8", "cuda")),
    "import": lambda size: (stall(), et.from_dlpack(large(size))),
    "bound op": lambda size: et.bind(ops.elementwise_add, y=large(size)),
    "operand of a mixed call": mixed_call,
}


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("holder", HOLDERS)
def test_dropped_memory_goes_back_by_itself(holder):
    torch.cuda.empty_cache()
    et.release_cached_memory()
    free, total = torch.cuda.mem_get_info()
    HOLDERS[holder](free // 3)
    assert free_bytes_reach(free - total // 8)  # the pool keeps a sixteenth
