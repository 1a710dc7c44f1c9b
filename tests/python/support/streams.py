"""Delays work on a CUDA stream, so that a call which fails to wait for it reads stale values."""

import contextlib
import ctypes
import threading

import torch


def stall():
    """Keeps the current stream busy until the host has queued all that follows."""
    torch.cuda._sleep(400_000_000)


@contextlib.contextmanager
def never_waiting_for(stream):
    """Holds the stream up until the block ends, however slow the host is, and then stalls it. A
    block that waits for the stream fails, once a timer has let it through."""
    torch.cuda._sleep(0)  # loads the kernel of the stall, which would else wait for the gate
    gate = torch.zeros(1, dtype=torch.int32, pin_memory=True)
    timer = threading.Timer(30, gate.fill_, [1])
    handles = map(ctypes.c_void_p, (stream.cuda_stream, gate.data_ptr()))
    assert ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2(*handles, 1, 0) == 0  # for gate >= 1
    passed = stream.record_event()
    timer.start()
    try:
        with torch.cuda.stream(stream):
            stall()
        yield
        assert not passed.query(), "it waited for the stream"
    finally:
        timer.cancel()
        gate.fill_(1)
        passed.synchronize()  # the GPU reads the gate until then


def overwrite(targets, sources):
    flat = torch.utils._pytree.tree_leaves
    with torch.no_grad():
        for target, source in zip(flat(targets), flat(sources), strict=True):
            if isinstance(target, torch.Tensor):
                target.copy_(source)
